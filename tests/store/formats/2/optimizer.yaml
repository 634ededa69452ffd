task: {name: "task.py:Features"}
training: {duration: 4 epochs, global_batch_size: 4, micro_batch_size: 2, precision: float64, log_every: 1 step, sharding: optimizer}
optimizer: {lr: 0.05, warmup: 2 steps, schedule: cosine}
resources: {gpus: none, workers: 2}
output: optimizer
