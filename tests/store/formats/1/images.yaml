task: {name: images, options: {model: vit, augment: {flip: true, shift: 1}}}
data: {train: pictures}
training: {duration: 8 steps, global_batch_size: 4, micro_batch_size: 2, precision: float64, log_every: 1 step}
optimizer: {name: sgd, lr: 0.05}
resources: {gpus: none}
output: images
