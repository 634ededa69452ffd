"""What the contestants share. Creating a workload writes its data to a folder, and the peers get it as a pickle."""

import pickle
from abc import ABC, abstractmethod
from pathlib import Path

import torch
from torch.utils.data import DataLoader, default_collate


class Workload(ABC):
    title: str
    device: str
    size: int
    """A whole number of global batches, so that every step of every contestant has as many examples."""
    global_batch_size: int
    micro_batch_size: int
    adamw: dict
    """Its `lr`, and its other `options`."""
    clip_grad_norm = None
    loader_processes = 0

    @abstractmethod
    def config(self):
        """The sections of our config that say what the task and the data are."""

    @abstractmethod
    def model(self):
        """The peers' model."""

    @abstractmethod
    def loss(self, model, batch):
        """The mean."""

    @abstractmethod
    def dataset(self):
        """What a tutorial gives to a DataLoader."""

    def collate_function(self):
        return default_collate

    def loader(self):
        return DataLoader(
            self.dataset(),
            self.micro_batch_size,
            shuffle=True,
            collate_fn=self.collate_function(),
            num_workers=self.loader_processes,
            pin_memory=self.device == "cuda",
        )

    def tuned_batches(self, epochs, device):
        """The hand-tuned loop's batches. Each epoch is a tensor with a row of examples' numbers for each batch."""
        tensors = [tensor.to(device) for tensor in self.dataset().tensors]
        for epoch in epochs:
            for rows in epoch.to(device):
                yield [tensor.index_select(0, rows) for tensor in tensors]

    def optimizer(self, model):
        return torch.optim.AdamW(model.parameters(), self.adamw["lr"], **self.adamw["options"])

    def accumulation(self, workers):
        return self.global_batch_size // (workers * self.micro_batch_size)

    def in_whole_batches(self, examples):
        return examples - examples % self.global_batch_size


class Objective(torch.nn.Module):
    """From a batch to its loss, so that one loop serves every workload."""

    def __init__(self, workload):
        super().__init__()
        self.model, self._loss = workload.model().train(), workload.loss

    def forward(self, batch):
        return self._loss(self.model, batch)


def load(path):
    return pickle.loads(Path(path).read_bytes())
