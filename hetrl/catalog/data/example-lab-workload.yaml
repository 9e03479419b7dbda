# PPO holds four models: the actor, its reference, a critic
# and a reward model.
algorithm: ppo
actor: Qwen/Qwen2.5-3B
critic: Qwen/Qwen2.5-1.5B
reward: Qwen/Qwen2.5-7B

prompts_per_step: 512
responses_per_prompt: 1
updates_per_step: 2

prompt_tokens: {mean: 400, max: 1024}
response_tokens: {mean: 500, max: 1024}
