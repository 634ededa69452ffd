#     python -m orchestrator run examples/potential/config.yaml --in-process
#     python -m orchestrator predict examples/potential/runs/clusters validation --out forces.parquet

task: {name: task.py:Clusters}

training:
  duration: 30 epochs
  global_batch_size: 32
  clip_grad_norm: 10
  log_every: 1 epoch

optimizer: {lr: 2e-2, warmup: 1 epoch, schedule: cosine}
evaluation: {monitor: val_forces_mae, mode: min}
output: runs/clusters
