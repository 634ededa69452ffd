task: {name: "task.py:Curve"}
training: {duration: 2 epochs, global_batch_size: 2, precision: float64}
optimizer: {lr: 0.05}
resources: {gpus: none}
tune:
  space: {optimizer.lr: {log_uniform: [0.01, 0.2]}}
  budget: 4 trials
output: space
