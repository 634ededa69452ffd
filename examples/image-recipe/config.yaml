#     python -m orchestrator run examples/image-recipe/config.yaml --in-process

task:
  name: task.py:Shapes
  options: {mixup: 0.2, smoothing: 0.1}

training:
  duration: 10 epochs
  global_batch_size: 128
  micro_batch_size: 64     # what BatchNorm and mixup see, on any number of workers
  drop_last: true
  log_every: 10 steps

optimizer:
  name: sgd
  lr: 0.2
  options: {momentum: 0.9, nesterov: true, weight_decay: 5e-4}
  schedule: onecycle

evaluation: {monitor: val_accuracy}
output: runs/shapes
