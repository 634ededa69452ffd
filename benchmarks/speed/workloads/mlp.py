"""A 784-256-128-10 MLP on Fashion-MNIST, with a global batch of 256. A step is so short that overhead shows."""

import gzip
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from benchmarks.speed.workloads.workload import Workload


def network():
    return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10))


def examples(path):
    pixels, labels = torch.load(path)
    return TensorDataset(pixels / 255 - 0.286, labels)


class Mlp(Workload):
    title, global_batch_size = "MLP", 256

    def __init__(self, folder, options, device, workers):
        self.device, self.micro_batch_size = device, self.global_batch_size // workers
        self.adamw, self._path = {"lr": 1e-3, "options": {}}, folder / "examples.pt"
        pixels = _read_idx(options.fashion_mnist / "train-images-idx3-ubyte.gz", header=16).reshape(-1, 784)
        labels = _read_idx(options.fashion_mnist / "train-labels-idx1-ubyte.gz", header=8)
        self.size = self.in_whole_batches(len(labels))
        torch.save((torch.tensor(pixels[: self.size]), torch.tensor(labels[: self.size]).long()), self._path)

    def config(self):
        task = Path(__file__).resolve().parents[1] / "contestants/own_tasks.py"
        return {"task": {"name": f"{task}:MlpTask", "options": {"path": str(self._path)}}}

    def model(self):
        return network()

    def loss(self, model, batch):
        return cross_entropy(model(batch[0]), batch[1])

    def dataset(self):
        return examples(self._path)


def _read_idx(path, header):
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)
