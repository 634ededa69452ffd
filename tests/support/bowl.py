"""A noisy quadratic, on which SGD's expected loss has a closed form."""

import os
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from orchestrator import Loss, Task

SIZE, NOISE = 200, 0.75
CURVATURES = np.geomspace(1, 1 / 40, SIZE)


def expected_steps(batch_size, target):
    """The fewest steps, over all constant rates, in which the expected loss reaches the target."""
    rates, steps = np.geomspace(1e-3, 1.99, 300)[:, None], np.unique(np.geomspace(1, 2e4, 400).astype(int))
    floor = rates * NOISE**2 / (batch_size * (2 - rates * CURVATURES))  # of each weight's square
    for step in steps:
        squares = floor + (1 - rates * CURVATURES) ** (2 * step) * (1 - floor)
        if (squares @ CURVATURES).min() / 2 <= target:
            return step
    raise AssertionError("out of reach")


def expected_loss(batch_size, lr, steps):
    """After so many steps, over which the rate decays linearly."""
    squares = np.ones(SIZE)
    for rate in lr * (1 - np.arange(steps) / steps):
        squares = (1 - rate * CURVATURES) ** 2 * squares + rate**2 * NOISE**2 * CURVATURES / batch_size
    return squares @ CURVATURES / 2


class Bowl(Task):
    """Each example's gradient is the true one plus noise whose variance goes with the curvature."""

    def __init__(self, examples=60_000, trouble=None, marks=None, dawdle=0.0):
        self.examples, self.trouble, self.marks, self.dawdle = examples, trouble, marks, dawdle
        self.curvatures = torch.tensor(CURVATURES, dtype=torch.float32)

    def model(self):
        self.mark("model")
        return nn.ParameterDict({"weights": nn.Parameter(torch.ones(SIZE))})

    def dataset(self, split):
        self.mark(split)
        noise = NOISE * self.curvatures.sqrt() * torch.randn(self.examples, SIZE) if split == "train" else None
        return {"train": TensorDataset(noise) if noise is not None else None, "validation": [torch.zeros(SIZE)]}.get(
            split
        )

    def loss(self, model, batch):
        noise, weights = batch[0] if model.training else batch, model["weights"]
        if self.trouble == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.trouble == "raise":
            raise RuntimeError("a typo in the task")
        if self.dawdle:
            time.sleep(self.dawdle)
        total = len(noise) * (self.curvatures * weights**2).sum() / 2 + noise.sum(0) @ weights
        is_spoilt = self.trouble == "nan" or (self.trouble == "nan in validation" and not model.training)
        return Loss(total * torch.nan if is_spoilt else total, len(noise))

    def mark(self, call):
        if self.marks:
            with Path(self.marks).open("a") as file:
                print(call, os.getpid(), file=file)


def bowl(output, options=None, tune=None, **sections):
    """A config for it."""
    defaults = {
        "task": {"name": f"{__file__}:Bowl", "options": options or {}},
        "training": {"duration": "2000 steps", "global_batch_size": 32},
        "optimizer": {"name": "sgd", "lr": 0.1},
        "resources": {"gpus": "none"},
        "tune": tune or {},
    }
    merged = {name: defaults.get(name, {}) | sections.get(name, {}) for name in defaults | sections}
    return merged | {"output": str(output)}
