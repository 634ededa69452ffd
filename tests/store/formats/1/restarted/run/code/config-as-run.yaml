# The run's config, with its overrides and defaults. Format version 1.
task:
  name: /tmp/project/restarted/task.py:Cramped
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
  duration: 4 epochs
  global_batch_size: 8
  per_worker_batch_size: null
  micro_batch_size: auto
  shuffle: true
  seed: 0
  precision: float64
  clip_grad_norm: null
  on_non_finite: skip
  log_every: 1 step
  noise_scale: 2 steps
  find_unused_parameters: true
  compile: false
  tf32: null
  gradient_compression: null
  group_by_length: auto
  loader_processes: auto
optimizer:
  name: adamw
  lr: 0.05
  options: {}
  scale_lr: null
  warmup: 2 steps
  schedule: cosine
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
  accelerator: null
  cpus_per_worker: 1
  placement: pack
  max_failures: 3
  hang_timeout: 10 minutes
output: /tmp/project/restarted/run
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
tracking:
  trackers:
  - tensorboard
  project: null
  name: null
  tags: []
  mlflow_uri: null
  wandb_entity: null
  wandb_offline: false
  wait_seconds: 10.0
