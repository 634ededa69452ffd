task: {name: "task.py:Curve"}
training: {duration: 100 epochs, global_batch_size: 2, precision: float64}
optimizer: {lr: 0.05}
resources: {gpus: none}
tune: {batch_sizes: [2, 4], budget: 4 trials}
output: sizes
