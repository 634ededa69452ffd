task: {name: tabular, options: {hidden_sizes: [4], bins: 3, dates: parts}}
data: {train: sales.csv, target: sold}
training: {duration: 3 steps, global_batch_size: 4, precision: float64, log_every: 1 step}
evaluation: {every: 3 steps}
resources: {gpus: none, workers: 1}
output: run
