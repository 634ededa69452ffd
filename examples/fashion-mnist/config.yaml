# Tell ten kinds of clothing apart with the built-in CNN. README.md says how to get the data.
#
#     python -m orchestrator run examples/fashion-mnist/config.yaml

task:
  name: images

data:
  train: train.parquet
  validation: 0.05         # picks the weights that are saved
  test: test.parquet       # scored once, at the end

training:
  duration: 3 epochs
  global_batch_size: 128

optimizer:
  name: adamw
  lr: 2e-3
  warmup: 100 steps
  schedule: linear

evaluation:
  every: 1 epoch
  monitor: val_accuracy

resources:
  workers: 2

output: runs/fashion-mnist
