"""The rows that an evaluation's batches give for the task's `metrics`, kept on each rank and joined in order."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from orchestrator import compat
from orchestrator.task import Task
from orchestrator.tasks.builtin import traits_of

_MAX_HELD_BYTES, _MAX_HELD_PIECES = 1 << 18, 1024  # before they are added to the totals


class Outputs:
    """The `Loss.outputs` that one rank has seen in an evaluation.

    They are kept in one buffer, since small tensors kept between a model's large ones fragment the heap.
    """

    def __init__(self, task: Task, examples: int) -> None:
        self._totals = traits_of(task).totals(examples)
        self._buffer = bytearray()
        self._places: list[tuple[int, str, slice, torch.dtype, torch.Size]] = []
        self._lists: list[tuple[int, str, list[Any]]] = []

    def add(self, batch_number: int, outputs: Mapping[str, Any]) -> None:
        for name, given in outputs.items():
            # Whether a list's rows have one length shows only over the whole split.
            is_nested = isinstance(given, list | tuple) and bool(given) and _has_dimensions(given[0])
            if is_nested or (rows := _as_tensor(given)) is None:
                is_rows = isinstance(given, list | tuple | np.ndarray)
                self._lists.append((batch_number, name, compat.on_cpu(list(given) if is_rows else [given])))
                continue
            self._buffer += bytes(-len(self._buffer) % 16)  # aligned for any type
            start = len(self._buffer)
            self._buffer += rows.numpy(force=True).tobytes()
            self._places.append((batch_number, name, slice(start, len(self._buffer)), rows.dtype, rows.shape))
        if len(self._buffer) > _MAX_HELD_BYTES or len(self._places) > _MAX_HELD_PIECES:
            self._add_to_totals()

    @staticmethod
    def metrics(task: Task, of_all_ranks: Sequence["Outputs"]) -> Mapping[str, float]:
        first, *others = of_all_ranks
        if first._totals is None:
            return task.metrics(Outputs.in_order(of_all_ranks))
        for outputs in of_all_ranks:
            outputs._add_to_totals()
        return first._totals.metrics([outputs._totals for outputs in others])

    def _add_to_totals(self) -> None:
        if self._totals is not None and self._places:
            self._totals.add(Outputs.in_order([self]))
            self._buffer, self._places = bytearray(), []

    @staticmethod
    def in_order(of_ranks: Sequence["Outputs"]) -> dict[str, Any]:
        """Each output's rows: a tensor, or a list if they are text or differ in shape."""
        batches: list[tuple[int, str, Any]] = []
        for outputs in of_ranks:
            batches += outputs._lists
            whole = torch.from_numpy(np.frombuffer(outputs._buffer or bytearray(16), np.uint8))
            batches += [
                (n, name, whole[span].view(kind).reshape(shape)) for n, name, span, kind, shape in outputs._places
            ]
        pieces = defaultdict(list)
        for _, name, rows in sorted(batches, key=lambda batch: batch[0]):
            pieces[name].append(rows)
        return {name: _joined(rows_of_batches) for name, rows_of_batches in pieces.items()}


def _has_dimensions(row: Any) -> bool:
    return isinstance(row, list | tuple) or getattr(row, "ndim", 0) > 0


def _as_tensor(given: Any) -> torch.Tensor | None:
    try:
        rows: torch.Tensor = torch.atleast_1d(torch.as_tensor(given).detach()).cpu()
    except (TypeError, ValueError, RuntimeError):  # text, or rows of differing lengths
        return None
    return rows.float() if rows.dtype in (torch.bfloat16, torch.float16) else rows  # NumPy may lack these


def _joined(rows_of_batches: list[Any]) -> torch.Tensor | list[Any]:
    tensors = [rows for rows in map(_as_tensor, rows_of_batches) if rows is not None]
    if len(tensors) == len(rows_of_batches) and len({rows.shape[1:] for rows in tensors}) == 1:
        return torch.cat(tensors)
    return [row for rows in rows_of_batches for row in rows]
