# Tell handwritten digits apart from their 8 x 8 pixels:
#
#     python -m orchestrator run examples/digits/config.yaml

task:
  name: tabular

data:
  train: digits.csv        # paths are relative to this file
  validation: 0.2          # a fraction held out of train, or a path
  target: label

training:
  duration: 20 epochs
  global_batch_size: 64    # examples per optimizer step, on any number of workers
  micro_batch_size: 16     # examples per forward pass

optimizer:
  name: adamw
  lr: 3e-3
  warmup: 1 epoch
  schedule: cosine

evaluation:
  every: 1 epoch
  monitor: val_accuracy    # the weights that score best on this are the ones saved

resources:
  workers: 2               # changes how long the run takes, and not its result

output: runs/digits
