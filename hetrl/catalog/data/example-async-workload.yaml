# Long reasoning, where rollout is most of the work.
# Set mode to sync to see what async gains.
algorithm: grpo
mode: async
actor: Qwen/Qwen3-8B
reference: none

prompts_per_step: 256
responses_per_prompt: 8
updates_per_step: 4

prompt_tokens: {mean: 300, max: 1024}
response_tokens: {mean: 3000, max: 8192}
