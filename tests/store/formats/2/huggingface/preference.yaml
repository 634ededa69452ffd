task:
  name: huggingface
  options: {model: llama}
data: {train: pairs.jsonl}
training: {duration: 3 steps, global_batch_size: 4, precision: float64, log_every: 1 step}
evaluation: {every: 3 steps}
resources: {gpus: none, workers: 1}
output: preference
