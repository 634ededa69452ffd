"""Three noisy clusters of points, and the classifier that most recipes start from."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from orchestrator import Loss, Task

FEATURES, CLASSES = 6, 3
SIZES = {"train": 44, "validation": 17}


def points(split, size=None, noise=1.0):
    generator = torch.Generator().manual_seed(len(split))
    labels = torch.randint(CLASSES, (size or SIZES[split],), generator=generator)
    centres = torch.eye(CLASSES).repeat(1, FEATURES // CLASSES)
    return centres[labels] + noise * torch.randn(len(labels), FEATURES, generator=generator), labels


def network():
    return nn.Sequential(nn.Linear(FEATURES, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, CLASSES))


class Classifier(Task):
    def model(self):
        return network()

    def dataset(self, split):
        return TensorDataset(*points(split)) if split in SIZES else None

    def loss(self, model, batch):
        x, y = batch
        logits = model(x)
        return Loss(cross_entropy(logits, y, reduction="sum"), len(y), {"logits": logits, "y": y})

    def metrics(self, outputs):
        return {"accuracy": (outputs["logits"].argmax(1) == outputs["y"]).double().mean()}
