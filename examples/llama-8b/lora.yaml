# LoRA on Llama 3.1 8B, on one 24 GB card or any number of them. See what it needs before you rent one:
#
#     python -m orchestrator plan examples/llama-8b/lora.yaml resources.accelerator=L4
#     python -m orchestrator run examples/llama-8b/lora.yaml data.train=your-rows.jsonl
#     python -m orchestrator export runs/llama-8b-lora --out my-adapter --adapter
#
# The model is gated: accept its licence on the Hub, and run `hf auth login`.
# With task.options.quantize=nf4 this is QLoRA. For 70B, name that model, and take 8 cards.

task:
  name: huggingface
  options:
    model: meta-llama/Llama-3.1-8B-Instruct
    method: lora
    lora: {rank: 8, alpha: 16}
    activation_checkpointing: true

data:
  train: ../fine-tune/commands.jsonl   # a few short rows to try it with; yours may be chats
  validation: 0.15

training:
  duration: 2 epochs
  global_batch_size: 16
  micro_batch_size: 2
  precision: bfloat16
  frozen_dtype: bfloat16
  clip_grad_norm: 1

optimizer:
  lr: 2e-4
  warmup: 5%
  schedule: cosine

output: runs/llama-8b-lora
