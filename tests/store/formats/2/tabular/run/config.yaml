# The run's config, with its overrides and defaults. Format version 1.
task:
  name: tabular
  options:
    objective: auto
    categorical: []
    ignore: []
    dates: parts
    bins: 3
    hidden_sizes:
    - 4
    dropout: 0.0
  import_from: null
  init_from: null
  freeze: []
  unfreeze: []
data:
  train: /tmp/dated/sales.csv
  validation: 0.2
  test: null
  subset: null
  splits:
    train: null
    validation: null
    test: null
  target: sold
  cache: null
  encoding: utf-8
  delimiter: auto
  decimal: auto
  header_line: auto
  columns: null
  sheet: null
  unlabelled: refuse
  missing: null
training:
  duration: 3 steps
  global_batch_size: 4
  per_worker_batch_size: null
  micro_batch_size: auto
  micro_batch_tokens: null
  shuffle: true
  drop_last: false
  seed: 0
  precision: float64
  reproducible: false
  sharding: auto
  frozen_dtype: null
  clip_grad_norm: null
  on_non_finite: stop
  log_every: 1 step
  noise_scale: null
  find_unused_parameters: true
  compile: false
  tf32: null
  gradient_compression: null
  group_by_length: auto
  loader_processes: auto
optimizer:
  name: adamw
  lr: 0.001
  options: {}
  scale_lr: null
  warmup: null
  schedule: constant
  decay: null
  final_lr_ratio: 0.0
  milestones: null
  factor: null
  patience: null
evaluation:
  every: 3 steps
  intervals: {}
  batch_size: auto
  global_batch_size: null
  keep: best
  monitor: val_loss
  mode: auto
  early_stopping: null
checkpoints:
  every: 10 minutes
  keep: 2
resources:
  workers: 1
  gpus: none
  address: null
  accelerator: null
  cpus_per_worker: 1
  placement: pack
  max_failures: 3
  hang_timeout: 10 minutes
output: /tmp/dated/run
tune:
  goal: auto
  batch_sizes: null
  target: null
  budget: auto
  start_from: null
  space: {}
  repeat: {}
  search: random
  prune: true
  trial_workers: 1
  concurrency: auto
tracking:
  trackers: []
  project: null
  name: null
  tags: []
  mlflow_uri: null
  wandb_entity: null
  wandb_offline: false
  wait_seconds: 10.0
