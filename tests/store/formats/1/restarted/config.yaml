task: {name: "task.py:Cramped"}
training:
  duration: 4 epochs
  global_batch_size: 8
  precision: float64
  log_every: 1 step
  noise_scale: 2 steps
  on_non_finite: skip
optimizer: {lr: 0.05, warmup: 2 steps, schedule: cosine}
tracking: {trackers: [tensorboard]}
resources: {gpus: none}
output: run
