#     python -m orchestrator run examples/ema/config.yaml --in-process

task: {name: task.py:Rings}

training:
  duration: 15 epochs
  global_batch_size: 256
  micro_batch_size: 64     # what BatchNorm sees, on any number of workers
  log_every: 1 epoch

optimizer: {lr: 1e-2, warmup: 1 epoch}
evaluation: {monitor: val_accuracy}
output: runs/rings
