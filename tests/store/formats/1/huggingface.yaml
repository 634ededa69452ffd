task: {name: huggingface, options: {model: bert, method: lora, lora: {rank: 1}}}
data: {train: reviews.jsonl, target: label}
training: {duration: 8 steps, global_batch_size: 4, micro_batch_size: 2, precision: float64, log_every: 1 step}
optimizer: {name: sgd, lr: 0.05}
resources: {gpus: none}
output: huggingface
