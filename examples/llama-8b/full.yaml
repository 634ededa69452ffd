# A full fine-tune of Llama 3.1 8B, for eight cards of 40 GB or four of 80. See what it needs before you rent them:
#
#     python -m orchestrator plan examples/llama-8b/full.yaml resources.accelerator=H100 resources.workers=8
#     python -m orchestrator run examples/llama-8b/full.yaml data.train=your-rows.jsonl
#     python -m orchestrator export runs/llama-8b-full --out my-llama --dtype bfloat16
#
# The model is gated: accept its licence on the Hub, and run `hf auth login`.

task:
  name: huggingface
  options:
    model: meta-llama/Llama-3.1-8B-Instruct
    activation_checkpointing: true

data:
  train: ../fine-tune/commands.jsonl   # a few short rows to try it with; yours may be chats
  validation: 0.15

training:
  duration: 2 epochs
  global_batch_size: 32
  micro_batch_size: 2
  precision: bfloat16
  sharding: auto      # which is full here, since no card holds this model with its optimizer
  clip_grad_norm: 1

optimizer:
  lr: 1e-5
  warmup: 5%
  schedule: cosine

checkpoints:
  every: 30 minutes   # each is 96 GB

output: runs/llama-8b-full
