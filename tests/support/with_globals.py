"""A task that changes its module's state as it is set up, which a plain script does once."""

import functools
import random

import numpy as np
import pandas
import torch
from torch import nn

from orchestrator import Loss, Task

GENERATOR, TORCH_GENERATOR, PYTHON_GENERATOR = np.random.default_rng(0), torch.Generator(), random.Random(0)
ROWS = np.linspace(0, 255, 8 * 2).reshape(8, 2)
FRAME = pandas.DataFrame({"weight": range(8), "unused": 0})
ORDER, OFFSET = list(range(8)), 0
BACKBONE = nn.Sequential(*(nn.Linear(2, 2) for _ in range(4)))


@functools.cache
def targets():
    return torch.arange(8.0)


class Scripted(Task):
    warm_up = 0

    def __init__(self):
        global OFFSET
        OFFSET += 1
        np.divide(ROWS, 255, out=ROWS)
        PYTHON_GENERATOR.shuffle(ORDER)
        FRAME.pop("unused")
        self.targets = targets().div_(8) + OFFSET + torch.tensor(FRAME["weight"].tolist())

    def dataset(self, split):
        if split == "train":
            return list(zip(torch.tensor(ROWS[ORDER]) + GENERATOR.normal(), self.targets, strict=True))
        return None

    def model(self):
        del BACKBONE[-1]
        nn.init.normal_(BACKBONE[0].weight, generator=TORCH_GENERATOR)
        return BACKBONE

    def loss(self, model, batch):
        Scripted.warm_up += 1
        return Loss((model(batch[0]).sum(1) - batch[1]).square().sum() * self.warm_up / 100, len(batch[0]))
