# An agent that calls a tool between its turns.
algorithm: grpo
mode: async
max_staleness: 4
actor: Qwen/Qwen3-8B
reference: none

prompts_per_step: 64
responses_per_prompt: 8

prompt_tokens: {mean: 1000, max: 2048}
response_tokens: {mean: 2000, max: 8192}
turns: {mean: 6, max: 16}
tool_seconds: {mean: 2, max: 30}
tool_tokens: 300
