"""The `Loss.outputs` that one rank has seen in an evaluation."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from orchestrator.task import Task
from orchestrator.tasks.builtin import BuiltInTask

_MOST_HELD_BYTES, _MOST_HELD_PIECES = 1 << 18, 1024  # before they are added to the totals


class Outputs:
    """They lie in one buffer, since small tensors kept between a model's large ones fragment the heap."""

    def __init__(self, task: Task, examples: int) -> None:
        self._totals = task.totals(examples) if isinstance(task, BuiltInTask) else None
        self._buffer = bytearray()
        self._places: list[tuple[int, str, slice, torch.dtype, torch.Size]] = []

    def add(self, batch_number: int, outputs: Mapping[str, Any]) -> None:
        for name, given in outputs.items():
            rows = torch.atleast_1d(torch.as_tensor(given).detach()).cpu()
            rows = rows.float() if rows.dtype in (torch.bfloat16, torch.float16) else rows  # NumPy may lack these
            self._buffer += bytes(-len(self._buffer) % 16)  # aligned for any type
            start = len(self._buffer)
            self._buffer += rows.numpy(force=True).tobytes()
            self._places.append((batch_number, name, slice(start, len(self._buffer)), rows.dtype, rows.shape))
        if len(self._buffer) > _MOST_HELD_BYTES or len(self._places) > _MOST_HELD_PIECES:
            self._add_to_totals()

    @staticmethod
    def metrics(task: Task, of_all_ranks: Sequence["Outputs"]) -> Mapping[str, float]:
        first, *others = of_all_ranks
        if first._totals is None:
            return task.metrics(Outputs._in_order(of_all_ranks))
        for outputs in of_all_ranks:
            outputs._add_to_totals()
        return first._totals.metrics([outputs._totals for outputs in others])

    def _add_to_totals(self) -> None:
        if self._totals is not None and self._places:
            self._totals.add(Outputs._in_order([self]))
            self._buffer, self._places = bytearray(), []

    @staticmethod
    def _in_order(of_ranks: Sequence["Outputs"]) -> dict[str, torch.Tensor]:
        batches = []
        for outputs in of_ranks:
            whole = torch.from_numpy(np.frombuffer(outputs._buffer or bytearray(16), np.uint8))
            batches += [
                (n, name, whole[span].view(kind).reshape(shape)) for n, name, span, kind, shape in outputs._places
            ]
        pieces = defaultdict(list)
        for _, name, rows in sorted(batches, key=lambda batch: batch[0]):
            pieces[name].append(rows)
        for name, rows_of_batches in pieces.items():
            if len({rows.shape[1:] for rows in rows_of_batches}) > 1:
                raise ValueError(
                    f"The output {name!r} has rows of differing shapes. Flatten it, or pad it to one shape."
                )
        return {name: torch.cat(rows_of_batches) for name, rows_of_batches in pieces.items()}
