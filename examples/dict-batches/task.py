"""A recommender with dict batches, parameter groups, a metric of its own and a stopping rule of its own."""

import csv
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import StackDataset

from orchestrator import Loss, Task

USERS, ITEMS = 200, 100


def ratings():
    """Made-up ratings from 3 hidden tastes, for a random half of all pairs."""
    generator = torch.Generator().manual_seed(0)
    tastes, traits = torch.randn(USERS, 3, generator=generator), torch.randn(ITEMS, 3, generator=generator)
    pairs = torch.randperm(USERS * ITEMS, generator=generator)[: USERS * ITEMS // 2]
    user, item = pairs // ITEMS, pairs % ITEMS
    noise = 0.1 * torch.randn(len(pairs), generator=generator)
    return {"user": user, "item": item, "rating": 3 + 0.5 * (tastes[user] * traits[item]).sum(1) + noise}


class TwoTowers(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.users, self.items = nn.Embedding(USERS, width), nn.Embedding(ITEMS, width)
        self.head = nn.Linear(width, 1)
        for table in (self.users, self.items):
            nn.init.normal_(table.weight, std=0.1)
        nn.init.constant_(self.head.bias, 3)

    def forward(self, user, item):
        return self.head(self.users(user) * self.items(item))[:, 0]


class Ratings(Task):
    def __init__(self, width=8, good_enough=0.98):
        self.width, self.good_enough = width, good_enough

    def model(self):
        return TwoTowers(self.width)

    def optimizer(self, model, lr):
        # Each row of a table is seldom seen, so it needs larger steps than the head does.
        tables = {"params": [model.users.weight, model.items.weight], "lr": 5 * lr}
        return [tables, {"params": model.head.parameters(), "weight_decay": 0.0}]

    def dataset(self, split):
        rows = {"train": slice(8000), "validation": slice(8000, None)}.get(split)
        return rows and StackDataset(**{name: column[rows] for name, column in ratings().items()})

    def dataset_at(self, path):
        """For `evaluate --data` and `predict`: a CSV with the columns user, item and, if known, rating."""
        with Path(path).open(newline="") as file:
            return [
                {"user": int(row["user"]), "item": int(row["item"]), "rating": float(row.get("rating") or "nan")}
                for row in csv.DictReader(file)
            ]

    def loss(self, model, batch):
        predicted = model(batch["user"], batch["item"])
        return Loss((predicted - batch["rating"]).square().sum(), len(predicted), {**batch, "predicted": predicted})

    def metrics(self, outputs):
        """How often two items of one user are put in the right order. No batch could tell this alone."""
        user, rating, predicted = outputs["user"], outputs["rating"], outputs["predicted"]
        pairs = (user[:, None] == user) & (rating[:, None] > rating + 0.5)
        ordered = (predicted[:, None] > predicted)[pairs].double().mean()
        if ordered >= self.good_enough and (predicted - rating).abs().max() < 1:
            self.request_stop("the order is good, and no rating is off by a star")
        return {"ordered": ordered}

    def predict(self, model, batch):
        return {"user": batch["user"], "item": batch["item"], "prediction": model(batch["user"], batch["item"])}
