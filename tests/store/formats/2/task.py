import os
import signal
import time

import torch
from torch import nn
from torch.utils.data import TensorDataset

from orchestrator import Loss, Task


class Features(Task):
    def model(self):
        frozen = nn.Embedding(1400, 3).requires_grad_(False)
        blocks = nn.ModuleList(nn.Sequential(nn.Linear(3, 3), nn.Tanh()) for _ in range(2))
        return nn.ModuleDict({"frozen": frozen, "blocks": blocks, "head": nn.Linear(3, 1)})

    def dataset(self, split):
        ids = torch.arange(11) * 100
        return None if split == "test" else TensorDataset(ids, ids[:, None] / (1000 if split == "train" else -1000))

    def loss(self, model, batch):
        ids, y = batch
        hidden = model["frozen"](ids)
        for block in model["blocks"]:
            hidden = hidden + block(hidden + 0.1 * torch.rand_like(hidden))
        return Loss((model["head"](hidden) - y).square().sum(), len(y))

    def after_step(self, model, step):
        if step == 4 and "DRIVER_TO_STOP" in os.environ and torch.distributed.get_rank() == 0:
            os.kill(int(os.environ["DRIVER_TO_STOP"]), signal.SIGTERM)
            time.sleep(5)
