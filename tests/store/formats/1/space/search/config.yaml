# The search's config, with its overrides and defaults. Format version 1.
task:
  name: /tmp/project/task.py:Curve
  options: {}
  import_from: null
  init_from: null
  freeze: []
data:
  train: null
  validation: 0.2
  test: null
  target: null
  cache: null
  encoding: utf-8
  delimiter: auto
  decimal: auto
  header_line: auto
  missing: null
training:
  duration: 2 epochs
  global_batch_size: 2
  per_worker_batch_size: null
  micro_batch_size: auto
  shuffle: true
  seed: 0
  precision: float64
  clip_grad_norm: null
  log_every: 10 steps
  noise_scale: null
  find_unused_parameters: true
  compile: false
  loader_processes: auto
optimizer:
  name: adamw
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
output: /tmp/project/space
tune:
  batch_sizes: null
  target: null
  budget: 4 trials
  start_from: null
  space:
    optimizer.lr:
      log_uniform:
      - 0.01
      - 0.2
  search: random
  prune: true
  trial_workers: 1
  concurrency: auto
