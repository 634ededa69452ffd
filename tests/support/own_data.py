"""Tasks whose data or model keeps state, or has a layout that a plain loop takes."""

import functools
import itertools
import os
import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset, default_collate, get_worker_info

from orchestrator import Loss, Task

ROWS = torch.arange(8.0)[:, None] / 8


class Squares(Task):
    def model(self):
        return nn.Linear(1, 1)

    def dataset(self, split):
        return self.examples() if split == "train" else None

    def loss(self, model, batch):
        return Loss(model(batch).square().sum(), len(batch))


class Handle:
    """Stands for a file that is opened at the first fetch, and that no two processes may share."""

    opened_by = None

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        self.opened_by = self.opened_by or os.getpid()
        assert self.opened_by == os.getpid() and get_worker_info() is not None
        return ROWS[index]


cached_handle = functools.cache(Handle)


class OpensLate(Squares):
    def __init__(self, kept):
        self.kept, self.handle = kept, Handle()

    def examples(self):
        return {"nowhere": Handle(), "by the task": self.handle, "in a global": cached_handle()}[self.kept]


class Once(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        yield from self.rows


GLOBAL_ROWS = (torch.tensor([number / 8]) for number in itertools.count())


class ReadsOnce(Squares):
    def __init__(self, is_global=False):
        self.streams = {"train": Once(GLOBAL_ROWS if is_global else iter(ROWS)), "validation": Once(iter(-ROWS))}

    def dataset(self, split):
        return self.streams.get(split)


class Gaps(Squares):
    def __init__(self, missing):
        self.missing = missing

    def examples(self):
        return [None if number in self.missing else row for number, row in enumerate(ROWS)]

    def collate(self, examples):
        return default_collate([row for row in examples if row is not None])


class Ragged(Squares):
    def examples(self):
        return [ROWS[:length] for length in range(1, 9)]


class Graph:
    def __init__(self, x):
        self.x = x

    def to(self, device):
        self.x = self.x.to(device)


class Graphs(Squares):
    """Its batch stays float32, and so does a tensor that its loss makes."""

    def examples(self):
        return ROWS

    def collate(self, examples):
        return Graph(torch.stack(examples))

    def loss(self, model, batch):
        return Loss((model(batch.x) @ torch.ones(1, 1)).square().sum(), len(batch.x))


def normed():
    return nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1))


GLOBAL_MODEL = normed()


class KeepsItsModel(Squares):
    def __init__(self, kept):
        self.network, self.calls = GLOBAL_MODEL if kept == "in a global" else normed(), 0

    def model(self):
        return self.network

    def dataset(self, split):
        return {"train": ROWS, "validation": -ROWS}.get(split)

    def loss(self, model, batch):
        self.calls += 1
        return super().loss(model, batch)


class FarTargets(Squares):
    """There is room for 1,024 examples once the optimizer has stepped. Their summed gradient overflows float16."""

    def examples(self):
        return torch.ones(2048, 1)

    def loss(self, model, batch):
        total = -torch.distributions.Normal(model(batch).float(), 1).log_prob(100 * batch).sum()
        if model.bias.grad is not None and len(batch) > 1024:
            torch.empty(2**60, dtype=torch.uint8)
        return Loss(total, len(batch))


GLOBAL_GENERATOR = np.random.RandomState(0)


class Drawing:
    def __init__(self, draw):
        self.draw, self.calls = draw, 0
        self.numpy, self.torch, self.steps = np.random.default_rng(0), torch.Generator(), [random.Random(0).random]

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.calls += 1
        return torch.tensor([float(DRAWS[self.draw](self, index))])


DRAWS = {
    "numpy": lambda self, index: self.numpy.random(),
    "torch": lambda self, index: torch.rand((), generator=self.torch),
    "in a transform": lambda self, index: self.steps[0](),
    "rarely": lambda self, index: index == 5 and self.numpy.random() < 1e-9,
    "in a global": lambda self, index: GLOBAL_GENERATOR.rand(),
    "a counter": lambda self, index: self.calls,
    "seeded for each example": lambda self, index: torch.rand((), generator=self.torch.manual_seed(index)),
    "the global ones": lambda self, index: np.random.rand() + random.random() + torch.rand(()),
}


class Draws(Squares):
    def __init__(self, draw):
        self.draw = draw

    def examples(self):
        return Drawing(self.draw)


def _times(draw):
    return 1.7e9 + draw.uniform(0, 3e7, 64)


FLOAT64 = {
    "seconds apart": lambda draw: [1.7e9 + np.arange(64)],
    "start and end": lambda draw: [start := _times(draw), draw.normal(size=64), start + 30],
    "two columns": lambda draw: [np.column_stack([start := _times(draw), draw.normal(size=64), start + 30])],
    "too large": lambda draw: [np.full(64, 1e40)],
    "too fine": lambda draw: [1 + 1e-9 * draw.normal(size=64)],
    "normal": lambda draw: [draw.normal(size=(64, 3, 32, 32)), draw.normal(size=64)],
    "amounts": lambda draw: [draw.lognormal(18, 2, (64, 40)).round(2), draw.normal(1e5, 1e3, (64, 40))],
    "times far apart": lambda draw: [_times(draw), np.full(64, 1.7e9 + 0.1)],
    "probabilities": lambda draw: [np.column_stack([1 - 1e-10 * draw.random(64), draw.random(64)])],
    "the same twice": lambda draw: [amounts := draw.lognormal(25, 1, 64), amounts / 3 * 3, np.full(64, np.nan)],
}


class Float64(Squares):
    def __init__(self, kind):
        self.kind = kind

    def examples(self):
        return TensorDataset(*map(torch.from_numpy, FLOAT64[self.kind](np.random.default_rng(0))))


class Layouts(Squares):
    def __init__(self, layout):
        self.layout = layout

    def dataset(self, split):
        return ROWS + len(split)

    def collate(self, examples):
        if self.layout == "nested":
            return torch.nested.nested_tensor(examples, layout=torch.jagged)
        return torch.stack(examples).double().to_sparse_csr()
