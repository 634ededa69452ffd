"""A residual network with BatchNorm, drop-path, mixup, label smoothing and a weight average."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy, one_hot
from torch.utils.data import TensorDataset, default_collate

from orchestrator import Loss, WeightAverage, context, log
from tests.ports.classifier import CLASSES, SIZES, Classifier, points

DECAY = 0.6


def images(split):
    x, y = points(split)
    return (x[:, None, :3, None] + x[:, None, None, 3:]).sigmoid(), y


def convolution(inputs):
    return nn.Sequential(nn.Conv2d(inputs, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = convolution(4)

    def forward(self, x):
        change = self.branch(x)
        if self.training:
            change = change * (torch.rand(len(x), 1, 1, 1, device=x.device) < 0.8) / 0.8
        return (x + change).relu()


def resnet():
    return nn.Sequential(convolution(1), nn.ReLU(), Residual(), nn.Flatten(), nn.Linear(36, CLASSES))


def mixup(x, targets):
    weight = torch.distributions.Beta(0.8, 0.8).sample().item()
    return x.lerp(x.flip(0), weight), targets.lerp(targets.flip(0), weight)


class ImageRecipe(Classifier):
    def model(self):
        return resnet()

    def dataset(self, split):
        return TensorDataset(*images(split)) if split in SIZES else None

    def collate(self, examples):
        x, y = default_collate(examples)
        targets = one_hot(y, CLASSES).float()
        return mixup(x, targets) if context().split == "train" else (x, targets)

    def loss(self, model, batch):
        x, targets = batch
        log("inputs", x)
        logits = model(x)
        total = cross_entropy(logits, targets, reduction="sum", label_smoothing=0.1)
        return Loss(total, len(x), {"logits": logits, "y": targets.argmax(1)})

    def callbacks(self):
        return [WeightAverage(DECAY)]
