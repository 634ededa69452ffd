"""A ResNet trained as ImageNet recipes do it: with BatchNorm, mixup, drop-path and an average of its weights."""

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy, one_hot, relu
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import TensorDataset

from orchestrator import Loss, Task

CLASSES, WIDTH = 3, 8


class Block(nn.Module):
    def __init__(self, drop_path):
        super().__init__()
        self.drop_path = drop_path
        halves = [(nn.Conv2d(WIDTH, WIDTH, 3, padding=1, bias=False), nn.BatchNorm2d(WIDTH)) for _ in range(2)]
        self.branch = nn.Sequential(*halves[0], nn.ReLU(), *halves[1])

    def forward(self, x):
        branch = self.branch(x)
        if self.training and self.drop_path:
            branch = branch * (torch.rand(len(x), 1, 1, 1, device=x.device) > self.drop_path) / (1 - self.drop_path)
        return relu(x + branch)


class ResNet(Task):
    def __init__(self, is_random=True, size=45):
        self.is_random, self.size = is_random, size

    def model(self):
        blocks = [Block(0.2 * self.is_random) for _ in range(2)]
        head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTH, CLASSES)]
        net = nn.Sequential(nn.Conv2d(3, WIDTH, 3), *blocks, *head).to(memory_format=torch.channels_last)
        average = AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.8)).requires_grad_(False)
        return nn.ModuleDict({"net": net, "average": average})

    def dataset(self, split):
        generator = torch.Generator().manual_seed(len(split))
        pictures = torch.randn(self.size if split == "train" else 13, 3, 6, 6, generator=generator)
        return TensorDataset(pictures, pictures.mean((2, 3)).argmax(1))

    def loss(self, model, batch):
        pictures, labels = batch
        targets = one_hot(labels, CLASSES).to(pictures.dtype)
        if model.training and self.is_random:
            share, partners = float(np.random.beta(0.8, 0.8)), torch.randperm(len(labels), device=labels.device)
            pictures, targets = pictures.lerp(pictures[partners], share), targets.lerp(targets[partners], share)
        logits = model["net" if model.training else "average"](pictures)
        return Loss(cross_entropy(logits, targets, reduction="sum"), len(labels), {"logits": logits})

    def after_step(self, model, step):
        model["average"].update_parameters(model["net"])

    def metrics(self, outputs):
        return {"spread": outputs["logits"].std()}
