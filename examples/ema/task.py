"""A BatchNorm classifier that is evaluated, and used, through a moving average of its weights."""

import copy

import torch
from torch import nn
from torch.utils.data import TensorDataset

from orchestrator import Loss, Task

RINGS = 4


def rings(count, seed):
    generator = torch.Generator().manual_seed(seed)
    ring = torch.randint(RINGS, (count,), generator=generator)
    radius = 1 + ring + 0.15 * torch.randn(count, generator=generator)
    angle = 2 * torch.pi * torch.rand(count, generator=generator)
    return torch.view_as_real(torch.polar(radius, angle)), ring


class Averaged(nn.Module):
    """The average is a frozen part of the model, so every checkpoint has it."""

    def __init__(self, network):
        super().__init__()
        self.network, self.average = network, copy.deepcopy(network).requires_grad_(False)

    def forward(self, points):
        return self.network(points) if self.training else self.average(points)


class Rings(Task):
    def __init__(self, width=64, decay=0.98):
        self.width, self.decay = width, decay

    def model(self):
        def block(inputs):
            return nn.Linear(inputs, self.width, bias=False), nn.BatchNorm1d(self.width), nn.GELU()

        return Averaged(nn.Sequential(*block(2), *block(self.width), nn.Linear(self.width, RINGS)))

    def dataset(self, split):
        count, seed = {"train": (4096, 1), "validation": (1024, 2), "test": (1024, 3)}[split]
        return TensorDataset(*rings(count, seed))

    def loss(self, model, batch):
        points, ring = batch
        logits = model(points)
        total = nn.functional.cross_entropy(logits, ring, reduction="sum")
        return Loss(total, len(ring), {"correct": logits.argmax(1) == ring})

    def after_step(self, model, step):
        decay = min(self.decay, step / (step + 9))  # a young average soon forgets the random start
        for average, new in zip(model.average.state_dict().values(), model.network.state_dict().values(), strict=True):
            if average.is_floating_point():  # BatchNorm's running statistics too
                average.lerp_(new, 1 - decay)

    def metrics(self, outputs):
        return {"accuracy": outputs["correct"].double().mean()}

    def predict(self, model, batch):
        return model(batch[0]).argmax(1)
