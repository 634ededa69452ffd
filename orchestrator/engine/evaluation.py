"""Exact evaluation: every example once, with no padding, whatever the batch size and the workers."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from orchestrator import compat
from orchestrator.data.examples import Examples
from orchestrator.data.loader import BatchLoader
from orchestrator.data.sampler import Indices
from orchestrator.data.seeding import seed_from
from orchestrator.engine import task_state
from orchestrator.engine.buffers import Snapshot, stored_buffers
from orchestrator.engine.distributed import World
from orchestrator.engine.losses import ONLY_TERM, as_scalar, loss_terms
from orchestrator.engine.model_init import evaluating
from orchestrator.engine.precision import Precision
from orchestrator.errors import InputError
from orchestrator.formatting import abbreviated_list
from orchestrator.maths.batching import ceil_divide
from orchestrator.task import Task
from orchestrator.tasks.builtin import traits_of

_MAX_HELD_BYTES, _MAX_HELD_PIECES = 1 << 18, 1024  # before they are added to the totals
_TRAINING_HOOKS = ("collate", "counts", "loss", "after_step")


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
            try:
                rows = torch.atleast_1d(torch.as_tensor(given).detach()).cpu()
            except (TypeError, ValueError, RuntimeError):  # text, or rows of differing lengths
                is_rows = isinstance(given, list | tuple | np.ndarray)
                self._lists.append((batch_number, name, compat.on_cpu(list(given) if is_rows else [given])))
                continue
            rows = rows.float() if rows.dtype in (torch.bfloat16, torch.float16) else rows  # NumPy may lack these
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
            return task.metrics(Outputs._in_order(of_all_ranks))
        for outputs in of_all_ranks:
            outputs._add_to_totals()
        return first._totals.metrics([outputs._totals for outputs in others])

    def _add_to_totals(self) -> None:
        if self._totals is not None and self._places:
            self._totals.add(Outputs._in_order([self]))
            self._buffer, self._places = bytearray(), []

    @staticmethod
    def _in_order(of_ranks: Sequence["Outputs"]) -> dict[str, Any]:
        """Each output's rows: a tensor, or a list if any batch's were not one."""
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
        return {name: _joined(name, rows_of_batches) for name, rows_of_batches in pieces.items()}


def _joined(name: str, rows_of_batches: list[Any]) -> torch.Tensor | list[Any]:
    if any(isinstance(rows, list) for rows in rows_of_batches):
        return [row for rows in rows_of_batches for row in rows]
    if len({rows.shape[1:] for rows in rows_of_batches}) > 1:
        raise InputError(f"The output {name!r} has rows of differing shapes. Flatten it, or pad it to one shape.")
    return torch.cat(rows_of_batches)


@dataclass(frozen=True)
class _RankResult:
    """What one rank found in its part of a split."""

    sums: list[tuple[int, str, list[float]]]
    """For each term of each batch: the batch's number, the term's name, and its total and count."""
    outputs: Outputs
    changed: Sequence[str] = ()
    """The task's attributes that its batches changed, unless it is rank 0."""


Alone = Callable[[], AbstractContextManager[object]]


def as_only_rank(world: World) -> Alone:
    """A context in which torch.distributed shows a world of this rank alone. Every rank calls this.

    In it, a collective in the task's code, such as those of torchmetrics, needs no other rank.
    """
    if world.size == 1:
        return nullcontext
    group = dist.new_group([world.rank], backend="gloo", use_local_synchronization=True)
    return lambda: compat.as_default_group(group)


@dataclass(frozen=True)
class Evaluator:
    """Evaluates a model on a split, shared among the ranks."""

    task: Task
    model: torch.nn.Module
    batch_size: int
    seed: int
    precision: Precision
    loader: BatchLoader
    world: World
    alone: Alone = nullcontext
    is_shared: bool = True
    """False where the task adds up state of its own over the batches, all of which rank 0 must then see."""
    warn: Callable[[str], None] | None = None
    """If given, the state that a task keeps for or from `metrics`, which rank 0 runs alone, is watched."""
    guards_buffers: bool = False
    """Whether to put back any buffer that the batches write. Rank 0 then takes them all, so that each sees the same."""

    def evaluate(self, examples: Examples) -> dict[str, float]:
        """The loss and the task's metrics. Rank 0 works them out for all, so that no two ranks can disagree."""
        world, numbers = self.world, range(ceil_divide(len(examples), self.batch_size))
        sharing = world.size if self.is_shared else 1
        own_numbers = [number for number in numbers if number % sharing == world.rank]
        with evaluating(self.model), torch.no_grad():  # not inference mode, under which a loss could not take gradients
            world.heartbeat.is_evaluating, before = True, self._state()
            buffers = Snapshot(self.model, stored_buffers(self.model) if self.guards_buffers else ())
            with nullcontext() if self.is_shared else self.alone():
                own = self._evaluate_batches(examples, own_numbers)
            if buffers.copies and world.any(bool(buffers.changed())):
                buffers.restore()
                if sharing > 1:
                    return replace(self, is_shared=False).evaluate(examples)
            if not world.is_rank_zero:
                changed = task_state.changed_or_new(before, self._state())
                own = replace(own, changed=[path for path in changed if path.startswith("self.")])
            parts = world.gather(own)
            with self.alone():
                elsewhere = [path for part in parts for path in part.changed] if world.is_rank_zero else []
                if elsewhere and task_state.named_in(self.task, ["metrics"], elsewhere):
                    # The probe missed what `loss` adds up for `metrics`, so this rank's must see the other batches too.
                    self._evaluate_batches(examples, [number for number in numbers if number % world.size])
                world.heartbeat.is_evaluating = False
                with world.heartbeat.phase("working out the metrics"):
                    metrics = self._watched_metrics(parts, before) if world.is_rank_zero else {}
            return world.broadcast_object(metrics)

    def evaluate_parts(self, examples: Examples, count: int, name: str) -> list[float]:
        """One metric on each of `count` interleaved parts of the split, or NaN where it cannot be had there.

        Rank 0 does all of it, since `metrics` may refuse a part, such as one with a single class.
        """
        values = []
        with evaluating(self.model), torch.no_grad(), self.alone():
            for part in range(count if self.world.is_rank_zero else 0):
                rows = np.arange(part, len(examples), count)
                try:
                    with warnings.catch_warnings(action="ignore"):
                        found = self._evaluate_batches(examples, range(ceil_divide(len(rows), self.batch_size)), rows)
                        values.append((self._losses if name == "loss" else self._metrics)([found])[name])
                except Exception:  # the whole split has been evaluated, so the fault is the part's
                    values.append(math.nan)
        return self.world.broadcast_object(values)

    def examples_with_bad_loss(self, examples: Examples, indices: list[int], epoch: int) -> list[int]:
        """The examples whose loss is not finite, each taken by itself."""

        def is_bad(index: int) -> bool:
            batch = self.precision.place(examples.batch(np.array([index]), epoch))
            return not all(term.total.isfinite() for term in loss_terms(self.task, self.model, batch).values())

        with evaluating(self.model), torch.no_grad(), self.precision.autocast():
            return list(filter(is_bad, indices))

    def _evaluate_batches(self, examples: Examples, numbers: Sequence[int], rows: Indices | None = None) -> _RankResult:
        device, count = self.world.device, len(examples if rows is None else rows)
        sums: dict[str, torch.Tensor] = defaultdict(partial(torch.empty, len(numbers), 2, dtype=float, device=device))
        seen: list[tuple[int, str, int]] = []
        size, outputs = self.batch_size, Outputs(self.task, count)
        places = (np.arange(number * size, min((number + 1) * size, count)) for number in numbers)
        requests = ((indices if rows is None else rows[indices], 0) for indices in places)
        batches = map(self.precision.place, self.loader.batches(examples, requests))
        for row, (number, batch) in enumerate(zip(numbers, batches, strict=True)):
            self.world.heartbeat.beat()
            seed_from(self.seed, "evaluation", number, device=device)
            with self.precision.autocast():
                terms = loss_terms(self.task, self.model, batch)
            for name, term in terms.items():
                sums[name][row] = torch.stack([as_scalar(n, torch.float64, device) for n in (term.total, term.count)])
                seen.append((number, name, row))
            outputs.add(number, {key: rows for term in terms.values() for key, rows in term.outputs.items()})
        pairs = {name: table.tolist() for name, table in sums.items()}
        return _RankResult([(number, name, pairs[name][row]) for number, name, row in seen], outputs)

    def _state(self) -> task_state.Fingerprints:
        return task_state.fingerprints(self.task, self.model) if self.warn else {}

    def _watched_metrics(self, parts: list[_RankResult], before: task_state.Fingerprints) -> dict[str, float]:
        given, metrics, after = self._state(), self._metrics(parts), self._state()
        kept = set(task_state.changed_or_new(before, after))  # a running total that was reset is as before
        paths = [path for path in task_state.changed_or_new(given, after) if path in kept]
        if self.warn and (names := task_state.named_in(self.task, _TRAINING_HOOKS, paths)):
            self.warn(
                f"metrics() changes {abbreviated_list(names)}, on rank 0 alone. If training reads that, each worker "
                "trains with its own value. Set resources.workers to 1, or decide from the step in after_step."
            )
        return metrics

    def _losses(self, parts: list[_RankResult]) -> dict[str, float]:
        sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        # In the batches' order, so that no bit depends on which rank had which.
        for _, name, (total, count) in sorted((row for part in parts for row in part.sums), key=lambda row: row[0]):
            sums[name][0] += total
            sums[name][1] += count
        means = {name: total / count for name, (total, count) in sums.items() if count}
        metrics = {"loss": sum(means.values()) if means else math.nan}
        return metrics | {f"loss_{name}": mean for name, mean in means.items() if name != ONLY_TERM}

    def _metrics(self, parts: list[_RankResult]) -> dict[str, float]:
        metrics = self._losses(parts)
        seed_from(self.seed, "metrics")
        for name, value in Outputs.metrics(self.task, [part.outputs for part in parts]).items():
            if name in metrics:
                raise InputError(f"metrics() returned {name!r}, which is the loss's own name. Choose another.")
            try:
                metrics[name] = float(value)
            except (TypeError, ValueError, RuntimeError):
                raise InputError(f"metrics() must return one number for each name, and {name!r} is not.") from None
        return metrics
