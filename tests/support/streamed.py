"""Tasks on a `ShardedStream`, which note each row that they read, and the order that the manual gives for it."""

import os
from collections import Counter, deque
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import default_collate

from orchestrator import GlobalBatchTask, Loss, ShardedStream, Task, context

HELD_OUT = [9, 0, 14, 3, 11, 12]


def interleaved(shards, lanes):
    waiting = deque(map(iter, shards))
    opened = deque(waiting.popleft() for _ in range(min(lanes, len(shards))))
    while opened:
        rows = opened.popleft()
        if (row := next(rows, None)) is not None:
            yield row
            opened.append(rows)
        elif waiting:
            opened.append(waiting.popleft())


def point(shard, row):
    inputs = torch.tensor([shard + 0.3 * row, 1.7 * row, shard * row], dtype=torch.float64).sin()
    return inputs, inputs.prod(0, keepdim=True) + shard % 3


def rows_read(folder, split="train"):
    """The count for each process, which then starts again from 0."""
    counts = Counter()
    for file in Path(folder).glob(f"{split}-*.log"):
        counts[file.stem] = file.stat().st_size
        file.unlink()
    return counts


class Points(Task):
    """The sizes are in a file, so that they can change under one config."""

    def __init__(self, folder, noise=None, held_out=False, fault=None, **stream):
        self.folder, self.noise, self.held_out, self.fault, self.stream = Path(folder), noise, held_out, fault, stream

    def dataset(self, split):
        if split != "train" and not self.held_out:
            return None
        sizes = list(map(int, (self.folder / "sizes").read_text().split())) if split == "train" else HELD_OUT
        shards = [f"data/{split}-{number}" for number in range(len(sizes))]
        if self.fault == "by rank" and torch.distributed.is_initialized():
            shards = shards[torch.distributed.get_rank() :: torch.distributed.get_world_size()]

        def read(name):
            shard = int(name.split("-")[1])
            for row in range(sizes[shard]):
                # Not with `open`, whose appends the probe diverts.
                log = os.open(self.folder / f"{split}-{os.getpid()}.log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
                os.write(log, b".")
                os.close(log)
                yield self.example(shard, row)

        return ShardedStream(shards, read, **self.stream if split == "train" else {})

    def example(self, shard, row):
        inputs, target = point(shard, row)
        if self.fault and (shard, row) == (2, 5):
            if self.fault == "exit":
                os._exit(1)
            target = {"nan": target * torch.nan, "by rank": target}[self.fault]
        if self.noise:
            generator = torch.Generator() if self.noise == "unseeded" else torch.default_generator
            if self.noise == "unseeded":
                generator.seed()
            inputs = inputs + torch.rand(3, generator=generator)
        return inputs, target

    def model(self):
        return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))

    def loss(self, model, batch):
        inputs, targets = batch
        return Loss((model(inputs) - targets).square().sum(), len(targets), {"target": targets})

    def metrics(self, outputs):
        return {"weighted": outputs["target"][:, 0] @ torch.arange(len(outputs["target"])).double()}


class Listed(Points):
    def dataset(self, split):
        return list(super().dataset(split)) if split == "train" else None


class Cramped(Points):
    def loss(self, model, batch):
        if context().step > 3 and len(batch[0]) > 2:
            torch.empty(2**60, dtype=torch.uint8)
        return super().loss(model, batch)


class Picky(Points):
    def collate(self, examples):
        return default_collate([one for one in examples if not one[0].equal(point(2, 5)[0])])


class InTurns(Points):
    def optimizer(self, model, lr):
        return {name: torch.optim.SGD(model[place].parameters(), lr) for name, place in (("first", 0), ("last", 2))}


class Contrasted(GlobalBatchTask):
    __init__, dataset, example, model = Points.__init__, Points.dataset, Points.example, Points.model

    def embed(self, model, batch):
        return {"left": model(batch[0]), "right": batch[1]}

    def joint_loss(self, model, embeddings):
        logits = embeddings["left"] @ embeddings["right"].T
        return Loss(cross_entropy(logits, torch.arange(len(logits)), reduction="sum"), len(logits))
