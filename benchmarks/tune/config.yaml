task: {name: task.py:Fashion}
training: {duration: 20 epochs, global_batch_size: 128}
optimizer: {lr: 1e-3, schedule: cosine}
resources: {workers: 2, gpus: none}
output: runs/fashion
