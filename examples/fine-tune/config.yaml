# Teach distilgpt2 to turn requests into the commands of a made-up smart home, with LoRA:
#
#     python -m orchestrator run examples/fine-tune/config.yaml
#     python -m orchestrator generate runs/fine-tune --temperature 0 --prompt $'Request: Switch off the attic lights.\nCommand:'
#     python -m orchestrator export runs/fine-tune --out smart-home
#
# The first run downloads the model (350 MB). A language model wrote the rows for this example.

task:
  name: huggingface
  options:
    model: distilbert/distilgpt2   # a name on the Hugging Face Hub, or a folder
    method: lora                   # or full, or head
    lora: {rank: 8, alpha: 16}

data:
  train: commands.jsonl    # prompt and completion columns, so only the completion is scored
  validation: 0.15

training:
  duration: 8 epochs
  global_batch_size: 8
  micro_batch_size: 4      # with dropout, this must be set for equal weights on any number of workers
  clip_grad_norm: 1

optimizer:
  name: adamw
  lr: 3e-3
  warmup: 4 steps
  schedule: cosine

resources:
  workers: 2

output: runs/fine-tune
