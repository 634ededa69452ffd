# DPO with LoRA, which needs no second copy of the model.
# For the full size: Qwen/Qwen2-0.5B-Instruct, hf://datasets/trl-lib/ultrafeedback_binarized and a learning rate of 5e-6.
# The sample rows are made from templates.

task:
  name: huggingface
  options:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    objective: preference
    beta: 0.1
    method: lora
    lora: {rank: 32, alpha: 16}
    packing: true

data:
  train: data/preferences.jsonl
  validation: 0.1

training:
  duration: 1 epoch
  global_batch_size: 4
  clip_grad_norm: 1

optimizer: {lr: 2e-4, schedule: linear, options: {weight_decay: 0}}

output: runs/dpo
