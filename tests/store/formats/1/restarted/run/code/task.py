import os
import signal

import torch
from torch.utils.data import TensorDataset

from orchestrator import Loss, Task


class Cramped(Task):
    """More than 2 examples do not fit in memory, and example 3 gives a loss that is not finite."""

    def model(self):
        return torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))

    def dataset(self, split):
        x = torch.arange(-12, 12, dtype=torch.float64)[:, None] / (8 if split == "train" else 9)
        y = x * x
        if split == "train":
            y[3] = torch.nan
        return TensorDataset(x, y)

    def loss(self, model, batch):
        x, y = batch
        if model.training and len(x) > 2:
            torch.empty(2**60, dtype=torch.uint8)
        return Loss((model(x) - y).square().sum(), len(y))

    def after_step(self, model, step):
        if step == 4 and "INTERRUPT" in os.environ:
            os.kill(os.getpid(), signal.SIGINT)
