"""Exact evaluation: every example once, with no padding, whatever the batch size and the workers."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from orchestrator.data.examples import Examples
from orchestrator.data.feed import Feed
from orchestrator.data.seeding import seed_from
from orchestrator.engine.losses import ONLY_TERM, as_scalar, loss_terms
from orchestrator.engine.modes import evaluating
from orchestrator.engine.precision import Precision
from orchestrator.engine.world import World
from orchestrator.maths.batching import deal
from orchestrator.task import Task


@dataclass
class _Outputs:
    """Each batch's outputs in one buffer. Small tensors kept between a model's large ones fragment the heap."""

    buffer: bytearray = field(default_factory=bytearray)
    places: list[tuple[int, str, slice, torch.dtype, torch.Size]] = field(default_factory=list)

    def add(self, number: int, name: str, rows: torch.Tensor) -> None:
        self.buffer += bytes(-len(self.buffer) % 16)  # aligned for any type
        start = len(self.buffer)
        self.buffer += rows.numpy().tobytes()
        self.places.append((number, name, slice(start, len(self.buffer)), rows.dtype, rows.shape))

    def batches(self) -> list[tuple[int, str, torch.Tensor]]:
        whole = torch.from_numpy(np.frombuffer(self.buffer or bytearray(1), np.uint8))
        return [(n, name, whole[span].view(dtype).reshape(shape)) for n, name, span, dtype, shape in self.places]


@dataclass(frozen=True)
class _Share:
    """One rank's part of a split."""

    sums: dict[str, list[float]]
    """Each term's total and count."""
    outputs: _Outputs


@dataclass(frozen=True)
class Evaluator:
    task: Task
    model: torch.nn.Module
    batch_size: int
    seed: int
    precision: Precision
    feed: Feed
    world: World

    def evaluate(self, examples: Examples) -> dict[str, float]:
        """The same figures on every rank: rank 0 works them out, so that no rank can see others."""
        with evaluating(self.model), torch.no_grad():  # not inference mode, under which a loss could not take gradients
            shares = self.world.gather(self._score_share(examples))
            return self.world.first_ranks(self._figures(shares) if self.world.is_first else {})

    def _score_share(self, examples: Examples) -> _Share:
        device = self.world.device
        sums: dict[str, torch.Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64, device=device))
        outputs = _Outputs()
        parts = deal(len(examples), self.batch_size, self.world.rank, self.world.size)
        batches = self.feed.batches(examples, ((np.arange(part.start, part.stop), 0) for part in parts.values()))
        for number, batch in zip(parts, map(self.precision.place, batches), strict=True):
            seed_from(self.seed, "evaluation", number, device=device)
            with self.precision.autocast():
                terms = loss_terms(self.task, self.model, batch)
            for name, term in terms.items():
                sums[name] += torch.stack([as_scalar(n, torch.float64, device) for n in (term.total, term.count)])
                for key, rows in term.outputs.items():
                    outputs.add(number, key, self._on_host(rows))
        return _Share({name: pair.tolist() for name, pair in sums.items()}, outputs)

    def _on_host(self, rows: Any) -> torch.Tensor:
        # Not 16 bits, which NumPy may lack.
        tensor: torch.Tensor = torch.atleast_1d(torch.as_tensor(rows).detach())
        is_half = tensor.dtype in (torch.bfloat16, torch.float16)
        return tensor.to("cpu", torch.float32 if is_half else tensor.dtype)

    def _figures(self, shares: list[_Share]) -> dict[str, float]:
        means = {}
        for name in shares[0].sums:
            total, count = np.sum([share.sums[name] for share in shares if share.sums], axis=0).tolist()
            if count:
                means[name] = total / count
        figures = {"loss": sum(means.values()) if means else math.nan}
        figures |= {f"loss_{name}": mean for name, mean in means.items() if name != ONLY_TERM}
        seed_from(self.seed, "metrics")
        for name, value in self.task.metrics(_in_order(shares)).items():
            if name in figures:
                raise ValueError(f"metrics() returned {name!r}, which is the loss's own name. Choose another.")
            figures[name] = float(value)
        return figures


def _in_order(shares: list[_Share]) -> dict[str, torch.Tensor]:
    batches = [batch for share in shares for batch in share.outputs.batches()]
    pieces = defaultdict(list)
    for _, name, rows in sorted(batches, key=lambda batch: batch[0]):
        pieces[name].append(rows)
    for name, rows_of_batches in pieces.items():
        if len({rows.shape[1:] for rows in rows_of_batches}) > 1:
            raise ValueError(f"The output {name!r} has rows of differing shapes. Flatten it, or pad it to one shape.")
    return {name: torch.cat(rows_of_batches) for name, rows_of_batches in pieces.items()}
