#     python -m orchestrator run examples/dict-batches/config.yaml --in-process

task: {name: task.py:Ratings}

training:
  duration: 40 epochs
  global_batch_size: 256
  log_every: 1 epoch

optimizer:
  lr: 4e-3
  options: {weight_decay: 0.01}

evaluation: {monitor: val_ordered, mode: max}
output: runs/ratings
