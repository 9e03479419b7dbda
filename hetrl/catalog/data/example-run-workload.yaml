# For `make train`. With no data, a run learns the built-in task.
# A model given by its keys starts at random.
algorithm: grpo
actor:
  name: tiny-llama
  num_hidden_layers: 2
  hidden_size: 64
  num_attention_heads: 4
  num_key_value_heads: 2
  intermediate_size: 128
  vocab_size: 32
  tie_word_embeddings: false
prompts_per_step: 16
responses_per_prompt: 8
prompt_tokens: {mean: 2, max: 3}
response_tokens: {mean: 7, max: 8}
precision: fp32
training: {steps: 60, learning_rate: 0.003, checkpoint_every: 20}
