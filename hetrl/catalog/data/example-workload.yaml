# GRPO on a 4B model, with a reward that a function computes.
# Copy this file and describe your own job.
algorithm: grpo            # or ppo, which adds a critic
mode: sync                 # or async: rollout runs one step ahead

# A model is a name from `hetrl show model`. On the command line it
# may also be a hub id or a path.
actor: Qwen/Qwen3-4B
reward: function           # or a model

prompts_per_step: 256
responses_per_prompt: 8
updates_per_step: 4        # optimizer steps, each with a sync

# A number, or the mean and the longest. The mean sets the work, and
# the longest the memory.
prompt_tokens: {mean: 300, max: 1024}
response_tokens: {mean: 1200, max: 4096}
