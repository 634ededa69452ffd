# Pre-train a small Llama from random weights, here on this project's own manual.
# For the full size: meta-llama/Llama-3.1-8B without config and tokenizer, and hf://datasets/allenai/c4/en.

task:
  name: huggingface
  options:
    model: llama
    pretrained: false
    config: {hidden_size: 64, intermediate_size: 176, num_hidden_layers: 2, num_attention_heads: 4, tie_word_embeddings: true}
    tokenizer: distilbert/distilgpt2
    concatenate: true
    max_length: 128

data:
  train:
    - {name: manual, path: ../../docs/*.md, weight: 0.95}
    - {name: readme, path: ../../README.md, weight: 0.05}
  validation: 0.02

training:
  duration: 40k tokens
  global_batch_size: 1024 tokens
  clip_grad_norm: 1

optimizer: {lr: 8e-3, schedule: wsd, warmup: 10%, options: {betas: [0.9, 0.95], weight_decay: 0.1}}

output: runs/pretrain
