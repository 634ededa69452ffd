#     python -m orchestrator run examples/contrastive/config.yaml --in-process

task: {name: task.py:Clip}

training:
  duration: 10 epochs
  global_batch_size: 256   # each picture is told apart from 255 other captions
  micro_batch_size: 64     # changes the memory that a step needs, and not its result
  drop_last: true          # a short batch would have fewer negatives
  log_every: 1 epoch

optimizer:
  lr: 5e-3
  options: {weight_decay: 0.1}
  warmup: 1 epoch
  schedule: cosine

evaluation: {monitor: val_recall_at_1, mode: max}
output: runs/numbers
