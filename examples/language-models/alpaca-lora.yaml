# Instruction tuning with LoRA and packing.
# For the full size: meta-llama/Llama-3.2-1B, hf://datasets/yahma/alpaca-cleaned, max_length 2048 and bfloat16.
# The sample rows are made from templates.

task:
  name: huggingface
  options:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    method: lora
    lora: {rank: 16, alpha: 32, dropout: 0.05}
    packing: true
    max_length: 256

data:
  train: data/alpaca.jsonl
  validation: 0.1

training:
  duration: 3 epochs
  global_batch_size: 256 tokens
  micro_batch_tokens: 256
  clip_grad_norm: 1

optimizer: {lr: 1e-3, schedule: cosine, warmup: 10%, options: {weight_decay: 0}}

output: runs/alpaca-lora
