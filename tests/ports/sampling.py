"""Weighted sampling, folds, a dataset of columns, and a last batch that BatchNorm cannot take."""

import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset

from orchestrator import log
from tests.ports.classifier import CLASSES, FEATURES, SIZES, Classifier, points

FOLDS = 4


def imbalanced():
    x, y = points("train", 90)
    is_kept = (y == 0) | (torch.arange(len(y)) % 8 == 0)
    return x[is_kept], y[is_kept]


class Balanced(Classifier):
    def dataset(self, split):
        return TensorDataset(*imbalanced()) if split == "train" else super().dataset(split)

    def example_weights(self, dataset):
        labels = dataset.tensors[1]
        return 1 / labels.bincount()[labels]

    def loss(self, model, batch):
        log("rare", batch[1] != 0)
        return super().loss(model, batch)


class Fold(Classifier):
    def __init__(self, fold):
        self.fold = fold

    def dataset(self, split):
        whole = super().dataset("train")
        indices = [index for index in range(len(whole)) if (index % FOLDS == self.fold) == (split == "validation")]
        return Subset(whole, indices) if split in SIZES else None


class Table:
    """Indexed as a Hugging Face `Dataset` is: by a column's name, a row's number, or a list of those numbers."""

    def __init__(self, **columns):
        self.columns = columns

    def __len__(self):
        return len(self.columns["label"])

    def __getitem__(self, key):
        return self.columns[key] if isinstance(key, str) else {name: one[key] for name, one in self.columns.items()}

    def __getitems__(self, indices):
        found = self[indices]
        return [dict(zip(found, row, strict=True)) for row in zip(*found.values(), strict=True)]

    def __iter__(self):
        return (self[index] for index in range(len(self)))


class FromTable(Classifier):
    def dataset(self, split):
        if split not in SIZES:
            return None
        x, y = points(split)
        return Table(features=x, label=y)

    def loss(self, model, batch):
        return super().loss(model, (batch["features"], batch["label"]))


def normalised():
    return nn.Sequential(nn.Linear(FEATURES, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, CLASSES))


class OneLeftOver(Classifier):
    def model(self):
        return normalised()

    def dataset(self, split):
        return TensorDataset(*points(split, 37)) if split == "train" else super().dataset(split)
