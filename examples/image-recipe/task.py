"""A BatchNorm classifier of shapes, with mixup, label smoothing and a moving average of its weights."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy, one_hot
from torch.utils.data import TensorDataset, default_collate

import orchestrator
from orchestrator import Loss, Task, WeightAverage

SIDE, SHAPES = 16, ("disc", "square", "diamond", "cross")


def shapes(count, seed):
    """Made-up noisy pictures, each of one shape at a random place and size, and their labels."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(len(SHAPES), (count,), generator=generator)
    row, column, size = torch.rand(3, count, 1, 1, 1, generator=generator)
    pixels = torch.arange(SIDE)
    y, x = (pixels[:, None] - (6 + 3 * row)).abs(), (pixels - (6 + 3 * column)).abs()
    distances = torch.stack([y.hypot(x), y.maximum(x), y + x, y.maximum(x).maximum(3 * y.minimum(x))])
    pictures = (4 + 2 * size - distances[labels, torch.arange(count)]).clamp(0, 1)
    return pictures + 0.3 * torch.randn(pictures.shape, generator=generator), labels


class Shapes(Task):
    def __init__(self, width=8, mixup=0.2, smoothing=0.1, decay=0.9):
        self.width, self.mixup, self.smoothing, self.decay = width, mixup, smoothing, decay

    def model(self):
        def block(inputs, outputs):
            return nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()

        width = self.width
        body = *block(1, width), *block(width, 2 * width), *block(2 * width, 4 * width)
        return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4 * width, len(SHAPES)))

    def callbacks(self):
        return [WeightAverage(self.decay)]  # this is what is evaluated and saved, BatchNorm's statistics included

    def dataset(self, split):
        count, seed = {"train": (4000, 1), "validation": (1000, 2), "test": (1000, 3)}[split]
        return TensorDataset(*shapes(count, seed))

    def collate(self, examples):
        pictures, labels = default_collate(examples)
        targets = one_hot(labels, len(SHAPES)).float()
        if self.mixup and orchestrator.context().split == "train":
            weight = torch.distributions.Beta(self.mixup, self.mixup).sample()
            pictures, targets = (one.lerp(one.roll(1, 0), weight) for one in (pictures, targets))
        return pictures, targets

    def loss(self, model, batch):
        pictures, targets = batch
        logits = model(pictures)
        # A mixed picture counts as its larger part. This is logged as train_accuracy, val_accuracy and test_accuracy.
        orchestrator.log("accuracy", (logits.argmax(1) == targets.argmax(1)).sum(), count=len(targets))
        smoothing = self.smoothing if model.training else 0.0
        return Loss(cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing), len(targets))

    def predict(self, model, batch):
        return [SHAPES[label] for label in model(batch[0]).argmax(1)]
