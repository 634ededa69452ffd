task:
  name: huggingface
  options: {model: llama, method: lora, packing: true, max_length: 24, eos_token: "<stop>"}
data:
  train: [{path: books.txt, weight: 1}, {path: chats.jsonl, weight: 3}]
training: {duration: 3 steps, global_batch_size: 4, precision: float64, log_every: 1 step}
evaluation: {every: 3 steps}
resources: {gpus: none, workers: 1}
output: mixture
