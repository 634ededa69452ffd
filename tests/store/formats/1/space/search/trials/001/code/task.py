import torch
from torch.utils.data import TensorDataset

from orchestrator import Loss, Task


class Curve(Task):
    def model(self):
        return torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))

    def dataset(self, split):
        x = torch.arange(-5, 6, dtype=torch.float64)[:, None] / (4 if split == "train" else 5)
        return None if split == "test" else TensorDataset(x, x * x)

    def loss(self, model, batch):
        x, y = batch
        x = x + 0.1 * torch.rand_like(x)
        return Loss((model(x) - y).square().sum(), len(y))
