# Teach a base model ChatML and calls, from ShareGPT rows.
# For the full size: mistralai/Mistral-7B-v0.1, hf://datasets/teknium/OpenHermes-2.5, a learning rate of 5e-6 and bfloat16.
# The sample rows are made from templates.

task:
  name: huggingface
  options:
    model: distilbert/distilgpt2
    new_tokens: ["<|im_start|>"]
    eos_token: "<|im_end|>"
    chat_template: |-
      {% for m in messages %}<|im_start|>{{ m.role }}
      {{ m.content }}{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|im_end|>
      {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
      {% endif %}
    packing: true

data:
  train: data/sharegpt.jsonl
  validation: 0.1

training:
  duration: 4 epochs
  global_batch_size: 4
  micro_batch_size: 2    # set, so that dropout is the same on any number of workers
  clip_grad_norm: 1

optimizer: {lr: 3e-4, schedule: cosine, warmup: 10%, options: {weight_decay: 0}}

output: runs/sharegpt-chatml
