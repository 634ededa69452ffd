# Pre-train GPT-2 medium on 8 GPUs. `plan` needs neither the GPUs nor the corpus:
#
#     python -m orchestrator plan examples/gpt2-medium/config.yaml
#     python -m orchestrator run examples/gpt2-medium/config.yaml data.train='corpus/*.parquet'

task:
  name: language-model
  options:
    preset: medium           # 355M parameters, and a context of 1,024
    tokenizer: gpt2

data:                        # train may be text, JSON Lines, Parquet or .bin tokens
  validation: 0.0005         # the last 7.5M of 15B tokens

training:
  duration: 15B tokens
  global_batch_size: 524288 tokens
  micro_batch_size: 8        # sized for a 40 GB card; try 16 or 32 on 80 GB
  precision: bfloat16
  compile: true
  clip_grad_norm: 1

optimizer:
  name: adamw
  lr: 3e-4
  options: {betas: [0.9, 0.95], weight_decay: 0.1}   # norms and biases do not decay
  warmup: 375M tokens
  schedule: cosine
  final_lr_ratio: 0.1

evaluation:
  every: 250M tokens

checkpoints:
  every: 30 minutes

resources:
  workers: 8

output: runs/gpt2-medium
