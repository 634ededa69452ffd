# The run's config, with its overrides and defaults. Format version 1.
task:
  name: huggingface
  options:
    model: /tmp/project/bert
    revision: null
    objective: auto
    text: []
    prompt: null
    completion: null
    messages: null
    chat_template: null
    max_length: auto
    max_new_tokens: 256
    method: lora
    lora:
      rank: 1
      alpha: 16.0
      dropout: 0.0
      modules: []
    activation_checkpointing: false
  import_from: null
  init_from: null
  freeze: []
data:
  train: /tmp/project/reviews.jsonl
  validation: 0.2
  test: null
  target: label
  cache: null
  encoding: utf-8
  delimiter: auto
  decimal: auto
  header_line: auto
  missing: null
training:
  duration: 8 steps
  global_batch_size: 4
  per_worker_batch_size: null
  micro_batch_size: 2
  shuffle: true
  seed: 0
  precision: float64
  clip_grad_norm: null
  log_every: 1 step
  noise_scale: null
  find_unused_parameters: true
  compile: false
  loader_processes: auto
optimizer:
  name: sgd
  lr: 0.05
  options: {}
  scale_lr: null
  warmup: null
  schedule: constant
  decay: null
  final_lr_ratio: 0.0
evaluation:
  every: 1 epoch
  batch_size: auto
  monitor: val_loss
  mode: auto
  early_stopping: null
checkpoints:
  every: 10 minutes
  keep: 2
resources:
  workers: auto
  gpus: none
  address: null
  max_failures: 3
output: /tmp/project/huggingface
tune:
  batch_sizes: null
  target: null
  budget: auto
  start_from: null
  space: {}
  search: random
  prune: true
  trial_workers: 1
  concurrency: auto
