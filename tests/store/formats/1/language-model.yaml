task: {name: language-model, options: {tokenizer: character, layers: 1, heads: 2, width: 4, context: 8}}
data: {train: corpus.txt}
training: {duration: 8 steps, global_batch_size: 4, micro_batch_size: 2, precision: float64, log_every: 1 step}
optimizer: {name: sgd, lr: 0.05}
resources: {gpus: none}
output: language-model
