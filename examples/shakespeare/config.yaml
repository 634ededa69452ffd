# A character model of Shakespeare on CPUs, with the settings of nanoGPT's CPU recipe:
#
#     python -m orchestrator run examples/shakespeare/config.yaml data.train=tinyshakespeare.txt
#     python -m orchestrator generate examples/shakespeare/runs/shakespeare --prompt "ROMEO:"

task:
  name: language-model
  options:
    tokenizer: character
    layers: 4
    heads: 4
    width: 128
    context: 64

data:
  validation: 0.1          # the last tenth of the text

training:
  duration: 2000 steps
  global_batch_size: 12
  micro_batch_size: 6      # one for each of 2 workers
  clip_grad_norm: 1
  log_every: 50 steps

optimizer:
  name: adamw
  lr: 1e-3
  options: {betas: [0.9, 0.99], weight_decay: 0.1}
  warmup: 100 steps
  schedule: cosine
  final_lr_ratio: 0.1

evaluation:
  every: 500 steps

resources:
  workers: 2

output: runs/shakespeare
