#     python examples/stream/prepare.py s3://your-bucket/text    # or a folder
#     python -m orchestrator run examples/stream/config.yaml task.options.location=s3://your-bucket/text

task:
  name: task.py:Languages
  options: {location: text}

training:
  duration: 500 steps      # about one pass
  global_batch_size: 64
  log_every: 50 steps

optimizer: {lr: 0.1}

evaluation: {every: 250 steps}

output: runs/languages
