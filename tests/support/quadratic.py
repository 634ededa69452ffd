"""Tasks whose gradient noise is known, and some that make it hard to measure."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from orchestrator import Loss, Task


class Quadratic(Task):
    """The loss ½|w − x|² for x ~ N(0, 2²I) in 20 dimensions. At its first w, of norm 1, the noise scale is 80."""

    def __init__(self, size=65_536, tokens_per_example=None):
        self.size, self.tokens_per_example = size, tokens_per_example

    def model(self):
        return nn.ParameterDict({"weight": nn.Parameter(torch.full((20,), 20**-0.5))})

    def dataset(self, split):
        return TensorDataset(2 * torch.randn(self.size, 20)) if split == "train" else None

    def loss(self, model, batch):
        repeats = self.tokens_per_example or 1
        return Loss(repeats * (model["weight"] - batch[0]).square().sum() / 2, repeats * len(batch[0]))


class SplitQuadratic(Quadratic):
    """The same loss, as two terms with different counts."""

    def counts(self, batch):
        return {"first": len(batch[0]), "second": 3 * len(batch[0])}

    def loss(self, model, batch):
        squares, counts = (model["weight"] - batch[0]).square() / 2, self.counts(batch)
        totals = {"first": squares[:, :5].sum(), "second": 3 * squares[:, 5:].sum()}
        return {name: Loss(totals[name], count) for name, count in counts.items()}


class Checkpointed(Quadratic):
    """The same loss, in two halves that are each computed again in the backward pass."""

    def __init__(self, reentrant, **options):
        super().__init__(**options)
        self.reentrant = reentrant

    def loss(self, model, batch):
        def half(points):
            return (model["weight"] - points).square().sum() / 4

        points = batch[0].requires_grad_()
        return Loss(sum(checkpoint(half, points, use_reentrant=self.reentrant) for _ in range(2)), len(points))
