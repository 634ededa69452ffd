"""An MLP and a CNN on Fashion-MNIST."""

import functools
import gzip
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from orchestrator import Loss, Task

TRAIN, VALIDATION = 51_200, 2_048


@functools.cache
def split(folder, name):
    """Both are cut from the data set's training images."""
    with gzip.open(Path(folder, "train-images-idx3-ubyte.gz")) as file:
        images = np.frombuffer(file.read(), np.uint8, offset=16).reshape(-1, 784)
    with gzip.open(Path(folder, "train-labels-idx1-ubyte.gz")) as file:
        labels = np.frombuffer(file.read(), np.uint8, offset=8)
    rows = slice(TRAIN) if name == "train" else slice(-VALIDATION, None)
    return torch.tensor(images[rows]) / 255 - 0.286, torch.tensor(labels[rows]).long()


def network():
    return nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10))


class Fashion(Task):
    def __init__(self, folder="/usr/share/datasets/fashion-mnist"):
        self.folder = folder

    def model(self):
        return network()

    def dataset(self, name):
        return None if name == "test" else TensorDataset(*split(self.folder, name))

    def loss(self, model, batch):
        return Loss(nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="sum"), len(batch[1]))


class FashionConvolutions(Fashion):
    """On a quarter of the training images."""

    def model(self):
        blocks = [
            layer
            for inputs, outputs in ((1, 16), (16, 32))
            for layer in (nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.BatchNorm2d(outputs), nn.ReLU())
        ]
        return nn.Sequential(nn.Unflatten(1, (1, 28, 28)), *blocks, nn.Flatten(), nn.Linear(32 * 7 * 7, 10))

    def dataset(self, name):
        return None if name == "test" else TensorDataset(*(rows[: TRAIN // 4] for rows in split(self.folder, name)))
