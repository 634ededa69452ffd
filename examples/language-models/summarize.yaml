# Teach T5 to summarize.
# For the full size: hf://datasets/abisee/cnn_dailymail with data.subset 3.0.0, max_length 1024 and a learning rate of 5e-5.
# The sample rows are made from templates.

task:
  name: huggingface
  options:
    model: google-t5/t5-small
    prefix: "summarize: "
    max_new_tokens: 32

data:
  train: data/summaries.jsonl    # article and highlights
  validation: 0.1

training:
  duration: 4 epochs
  global_batch_size: 4
  micro_batch_size: 2    # set, so that dropout is the same on any number of workers
  clip_grad_norm: 1

optimizer: {lr: 1e-3, schedule: linear, options: {weight_decay: 0}}

output: runs/summarize
