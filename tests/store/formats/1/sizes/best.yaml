# The config with what the search found.
task:
  name: /tmp/project/task.py:Curve
training:
  duration: 100 epochs
  global_batch_size: 2
  precision: float64
optimizer:
  lr: 0.2
resources:
  gpus: none
output: /tmp/project/sizes/best
