#     python -m orchestrator run examples/gan/config.yaml --in-process
#     python -m orchestrator report examples/gan/runs/rings    # has a slider through the samples

task: {name: task.py:Rings}

training:
  duration: 1500 steps
  global_batch_size: 64
  micro_batch_size: 32     # set, so that the noise is the same on any number of workers
  log_every: 50 steps

optimizer: {lr: 2e-3}

evaluation:
  every: 250 steps
  monitor: val_real_to_fake
  mode: min
  keep: last               # no one number says which generator is best

output: runs/rings
