"""A multilayer perceptron that takes a table's raw values."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.tasks.tabular.state import ClassColumn, NumberColumn, TableColumns

_EMBEDDING_WIDTH = 16


class Scaling(nn.Module):
    """Standardises columns, always in float64. A constant column becomes 0."""

    mean: Tensor
    mean_remainder: Tensor
    deviation: Tensor

    def __init__(self, columns: Sequence[NumberColumn]) -> None:
        super().__init__()
        # float32 rounds a Unix time to two minutes, so the mean is kept as the sum of two.
        mean = torch.tensor([column.mean for column in columns], dtype=torch.float64)
        self.register_buffer("mean", mean.float())
        self.register_buffer("mean_remainder", (mean - mean.float()).float())
        self.register_buffer("deviation", torch.tensor([c.deviation for c in columns], dtype=torch.float32))

    def forward(self, values: Tensor) -> Tensor:
        centred = values.double() - self.mean - self.mean_remainder
        return centred * torch.where(self.deviation > 0, 1 / self.deviation.double(), 0)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any, **named: Any) -> None:
        # Weights to start from may bring another run's scaling, but the examples are standardised with this one.
        own = {prefix + name: values for name, values in self.named_buffers()}
        super()._load_from_state_dict({**state_dict, **own}, prefix, *rest, **named)

    def undo(self, standardised: Tensor) -> Tensor:
        return standardised.double() * self.deviation + self.mean_remainder + self.mean


class NumberInputs(nn.Module):
    """Standardises, puts the mean for NaN, and adds a 0/1 flag for each column that had gaps in training."""

    flagged: Tensor

    def __init__(self, columns: Sequence[NumberColumn]) -> None:
        super().__init__()
        self.scaling = Scaling(columns)
        flagged = [place for place, column in enumerate(columns) if column.has_gaps]
        self.register_buffer("flagged", torch.tensor(flagged, dtype=torch.int64), persistent=False)
        self.width = len(columns) + len(flagged)

    def forward(self, numbers: Tensor) -> Tensor:
        gaps = numbers.isnan()
        return torch.cat([self.scaling(numbers).masked_fill(gaps, 0), gaps[:, self.flagged]], dim=1)


class Bins(nn.Module):
    """Piecewise linear encoding (Gorishniy et al. 2022): an input for each bin, which rises across it from -1 to 1."""

    places: Tensor
    middles: Tensor
    slopes: Tensor

    def __init__(self, columns: Sequence[NumberColumn]) -> None:
        super().__init__()
        places, middles, slopes = [], [], []
        for place, column in enumerate(columns):
            # Edges that float32 cannot tell apart would make a bin of no width.
            edges = np.array([(edge - column.mean) / column.deviation for edge in column.edges], np.float32)
            for low, high in pairwise(np.unique(edges).tolist()):
                places.append(place)
                middles.append((low + high) / 2)
                slopes.append(2 / (high - low))
        self.register_buffer("places", torch.tensor(places, dtype=torch.int64), persistent=False)
        self.register_buffer("middles", torch.tensor(middles, dtype=torch.float32), persistent=False)
        self.register_buffer("slopes", torch.tensor(slopes, dtype=torch.float32), persistent=False)
        self.width = len(places)

    def forward(self, standardised: Tensor) -> Tensor:
        return ((standardised.index_select(1, self.places) - self.middles) * self.slopes).clamp(-1, 1)


class TabularModel(nn.Module):
    """A perceptron over standardised numbers and embedded categories."""

    def __init__(self, columns: TableColumns, hidden_sizes: Sequence[int], dropout: float) -> None:
        super().__init__()
        self.number_inputs = NumberInputs(columns.numbers)
        counts = [len(column.categories) for column in columns.categories]
        widths = [min(count, _EMBEDDING_WIDTH) for count in counts]
        # Row 0 stays zero. It stands for every category that training did not see.
        self.embeddings = nn.ModuleList(
            nn.Embedding(count + 1, width, padding_idx=0) for count, width in zip(counts, widths, strict=True)
        )
        self.bins = Bins(columns.numbers) if any(column.edges for column in columns.numbers) else None
        sizes = [self.number_inputs.width + (self.bins.width if self.bins else 0) + sum(widths), *hidden_sizes]
        self.hidden = nn.Sequential()
        for inputs, outputs in pairwise(sizes):
            self.hidden.extend([nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(dropout)])
        target = columns.target
        self.head = nn.Linear(sizes[-1], len(target.classes) if isinstance(target, ClassColumn) else 1)
        self.target_scaling = None if isinstance(target, ClassColumn) else Scaling([target])

    def forward(self, numbers: Tensor, categories: Tensor | None = None) -> Tensor:
        """Return a logit for each class, or one float64 value a row in the target's own units.

        `numbers` has the raw values of the number columns, with NaN for a missing one. `categories` has
        each category's place in its column's list, counted from 1, or 0 for one that is not there.
        """
        width = len(self.number_inputs.scaling.mean)
        if numbers.shape[1:] != (width,):
            raise ValueError(f"numbers must have the shape [rows, {width}], not {list(numbers.shape)}.")
        outputs = self.from_inputs(self.number_inputs(numbers).to(self.head.weight.dtype), categories)
        return outputs if self.target_scaling is None else self.target_scaling.undo(outputs[:, 0])

    def from_inputs(self, inputs: Tensor, categories: Tensor | None) -> Tensor:
        """The part that is trained, from standardised inputs to standardised outputs."""
        if bins := getattr(self, "bins", None):  # a model that an older version pickled has no such attribute
            inputs = torch.cat([inputs, bins(inputs)], dim=1)
        if self.embeddings:
            if categories is None:
                raise TypeError("This model has category columns. Call it as model(numbers, categories).")
            embedded = [embed(categories[:, place]) for place, embed in enumerate(self.embeddings)]
            inputs = torch.cat([inputs, *embedded], dim=1)
        outputs: Tensor = self.head(self.hidden(inputs))
        return outputs
