"""Exact evaluation: every example once, with no padding, whatever the batch size and the workers."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch

from orchestrator.data.examples import Examples, NamedExamples
from orchestrator.data.loader import BatchLoader
from orchestrator.data.sampler import Indices
from orchestrator.data.seeding import seed_from
from orchestrator.engine import task_state
from orchestrator.engine.buffers import Snapshot, stored_buffers
from orchestrator.engine.distributed import Alone, World
from orchestrator.engine.global_batch import checked_embeddings, joint_loss, unequal_rows
from orchestrator.engine.logged_values import LoggedValues, NumberedMedia, SumRow, add_rows, first_of_each, means_of
from orchestrator.engine.losses import ONLY_TERM, as_scalar, has_terms, loss_terms
from orchestrator.engine.model_init import evaluating
from orchestrator.engine.outputs import Outputs
from orchestrator.engine.precision import Precision
from orchestrator.engine.strategy import Strategy
from orchestrator.errors import InputError
from orchestrator.formatting import abbreviated_list
from orchestrator.maths.batching import ceil_divide
from orchestrator.run_context import Scope
from orchestrator.store.media import Media
from orchestrator.task import GlobalBatchTask, Loss, Task

_TRAINING_HOOKS = ("collate", "counts", "loss", "after_step")


@dataclass(frozen=True)
class _RankResult:
    """What one rank found in its part of a split."""

    sums: list[SumRow]
    """Those of each term of each batch."""
    outputs: Outputs
    logged: list[SumRow]
    media: list[NumberedMedia]
    changed: Sequence[str] = ()
    """The task's attributes that its batches changed, unless it is rank 0."""


@dataclass
class _SetResult:
    metrics: dict[str, float] = field(default_factory=dict)
    sums: dict[str, list[float]] = field(default_factory=dict)
    """The total and count of each term of the loss."""


def _losses(sums: Mapping[str, Sequence[float]]) -> dict[str, float]:
    means = means_of(sums)
    metrics = {"loss": sum(means.values()) if means else math.nan}
    return metrics | {f"loss_{name}": mean for name, mean in means.items() if name != ONLY_TERM}


def _batches_of_rank(examples: Examples, numbers: range, rank: int, workers: int) -> range:
    """A rank's batches. Those of a sharded stream follow one another, so that it opens only their shards."""
    if not examples.sharded:
        return numbers[rank::workers] if rank < workers else range(0)
    return numbers[ceil_divide(rank * len(numbers), workers) : ceil_divide((rank + 1) * len(numbers), workers)]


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
    joint_batch_size: int | None = None
    costly_sets: Sequence[str] = ()
    """The named sets that are not in every evaluation, and so not in the whole split's loss."""
    strategy: Strategy | None = None
    """In training. If it shards the model, a rank with fewer batches than another makes passes that count nothing."""

    def evaluate(
        self,
        examples: Examples,
        prefix: str = "",
        left_out: Sequence[str] = (),
        keep: Callable[[list[Media]], None] = lambda _: None,
    ) -> dict[str, float]:
        """The loss and the task's metrics, with `prefix` in their names. Rank 0 gives `keep` the images and text."""
        if not isinstance(examples, NamedExamples):
            found = self._evaluate_set(examples, prefix, keep)
            return {prefix + name: value for name, value in found.metrics.items()}
        due = {name: one for name, one in examples.sets.items() if name not in left_out}
        sets = {name: self._evaluate_set(one, f"{prefix}{name}_", keep) for name, one in due.items()}
        usual = [one.sums for name, one in sets.items() if name not in self.costly_sets]
        metrics = _losses(add_rows((0, term, pair) for sums in usual for term, pair in sums.items()))
        metrics |= {f"{name}_{key}": value for name, one in sets.items() for key, value in one.metrics.items()}
        return {prefix + name: value for name, value in metrics.items()}

    def _evaluate_set(self, examples: Examples, prefix: str, keep: Callable[[list[Media]], None]) -> _SetResult:
        """Rank 0 works the metrics out for all, so that no two ranks can disagree."""
        world, numbers = self.world, range(ceil_divide(len(examples), self.batch_size))
        sharing = world.size if self.is_shared else 1
        own_numbers = _batches_of_rank(examples, numbers, world.rank, sharing)
        with self._evaluating(), Scope(examples.context()):
            world.heartbeat.is_evaluating, before = True, self._state()
            buffers = Snapshot(self.model, stored_buffers(self.model) if self.guards_buffers else ())
            with nullcontext() if self.is_shared else self.alone():
                own = self._evaluate_batches(examples, own_numbers, prefix)
                if self._is_sharded:
                    self._evaluate_batches(examples, numbers[::sharing][len(own_numbers) :], prefix)
            if buffers.copies and world.any(bool(buffers.changed())):
                buffers.restore()
                if sharing > 1:
                    return replace(self, is_shared=False)._evaluate_set(examples, prefix, keep)
            if not world.is_rank_zero:
                changed = task_state.changed_or_new(before, self._state())
                own = replace(own, changed=[path for path in changed if path.startswith("self.")])
            parts, found = world.gather(own), _SetResult()
            elsewhere = [path for part in parts for path in part.changed]
            needs_all = bool(elsewhere and task_state.named_in(self.task, ["metrics"], elsewhere))
            needs_all = world.broadcast_object(needs_all) if self._is_sharded else needs_all
            with self.alone():
                if needs_all:
                    # The probe missed what `loss` adds up for `metrics`, so this rank's must see the other batches too.
                    seen = _batches_of_rank(examples, numbers, 0, world.size)
                    self._evaluate_batches(examples, [number for number in numbers if number not in seen], prefix)
                world.heartbeat.is_evaluating = False
                with world.heartbeat.phase("working out the metrics"):
                    if world.is_rank_zero:
                        found = self._watched_metrics(self._with_joint_loss(parts, prefix), before, prefix, keep)
            return world.broadcast_object(found)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        # Not in inference mode, under which a loss could not take gradients.
        with evaluating(self.model), torch.no_grad(), self.strategy.evaluating() if self.strategy else nullcontext():
            yield

    @property
    def _is_sharded(self) -> bool:
        return self.strategy is not None and self.strategy.is_sharded

    def _run(self, function: Callable[..., Mapping[str, Loss]], *arguments: Any) -> Mapping[str, Loss]:
        return self.strategy.evaluate(partial(function, *arguments)) if self.strategy else function(*arguments)

    def evaluate_parts(self, examples: Examples, count: int, name: str) -> list[float]:
        """One metric on each of `count` interleaved parts of the split, or NaN where it cannot be had there.

        Rank 0 does all of it, since `metrics` may refuse a part, such as one with a single class. So does every rank of
        a sharded model.
        """
        values = []
        with self._evaluating(), self.alone(), Scope(examples.context()):
            for part in range(count if self.world.is_rank_zero or self._is_sharded else 0):
                rows = np.arange(part, len(examples), count)
                try:
                    with warnings.catch_warnings(action="ignore"):
                        numbers = range(ceil_divide(len(rows), self.batch_size))
                        found = self._with_joint_loss([self._evaluate_batches(examples, numbers, "", rows)], "")
                        metrics = _losses(add_rows(found[0].sums)) if name == "loss" else self._metrics(found).metrics
                        values.append(metrics[name])
                except Exception:  # the whole split has been evaluated, so the fault is the part's
                    values.append(math.nan)
        return self.world.broadcast_object(values)

    def examples_with_bad_loss(self, examples: Examples, indices: list[int], epoch: int) -> list[int]:
        """The examples whose loss is not finite, each taken by itself."""

        def is_bad(index: int) -> bool:
            batch = self.precision.place(examples.batch(np.array([index]), epoch))
            return not all(one.total.isfinite() for one in self._run(loss_terms, self.task, self.model, batch).values())

        with self._evaluating(), self.precision.autocast():
            return list(filter(is_bad, indices))

    def _evaluate_batches(
        self, examples: Examples, numbers: Sequence[int], prefix: str, rows: Indices | None = None
    ) -> _RankResult:
        """A `GlobalBatchTask` is only embedded, and its embeddings stand in for the outputs."""
        task, size, count = self.task, self.batch_size, len(examples if rows is None else rows)
        places = (np.arange(number * size, min((number + 1) * size, count)) for number in numbers)
        requests = ((indices if rows is None else rows[indices], 0) for indices in places)
        batches, outputs = map(self.precision.place, self.loader.batches(examples, requests)), Outputs(task, count)

        def terms_of(number: int) -> Mapping[str, Loss]:
            batch = next(batches)
            self.world.heartbeat.beat()
            seed_from(self.seed, "evaluation", number, device=self.world.device)
            with self.precision.autocast():
                if not isinstance(task, GlobalBatchTask):
                    return self._run(loss_terms, task, self.model, batch)
                embeddings = checked_embeddings(task, task.embed(self.model, batch), min(size, count - number * size))
            outputs.add(number, embeddings)
            return {}

        found = self._add_up(numbers, terms_of, outputs, prefix)
        next(batches, None)  # which ends the loader's processes
        return found

    def _with_joint_loss(self, parts: list[_RankResult], prefix: str) -> list[_RankResult]:
        """Take a `GlobalBatchTask`'s loss over the embeddings, in batches that no worker count or micro-batch moves."""
        if not isinstance(task := self.task, GlobalBatchTask):
            return parts
        whole, size = Outputs.in_order([part.outputs for part in parts]), cast(int, self.joint_batch_size)
        if len(set(map(len, whole.values()))) > 1 or not all(map(torch.is_tensor, whole.values())):
            raise unequal_rows(task)
        count = len(next(iter(whole.values())))

        def terms_of(number: int) -> Mapping[str, Loss]:
            batch = self.precision.place({name: rows[number * size :][:size] for name, rows in whole.items()})
            seed_from(self.seed, "joint loss in evaluation", number, device=self.world.device)
            with self.precision.autocast():
                return {ONLY_TERM: joint_loss(task, self.model, batch)}

        found = self._add_up(range(ceil_divide(count, size)), terms_of, Outputs(task, count), prefix)
        for part in parts:
            found.logged.extend(part.logged)
            found.media.extend(part.media)
        return [found]

    def _add_up(
        self, numbers: Sequence[int], terms_of: Callable[[int], Mapping[str, Loss]], outputs: Outputs, prefix: str
    ) -> _RankResult:
        device, logged = self.world.device, self._logged_values(prefix)
        sums: dict[str, torch.Tensor] = defaultdict(partial(torch.empty, len(numbers), 2, dtype=float, device=device))
        seen: list[tuple[int, str, int]] = []
        for row, number in enumerate(numbers):
            logged.number = number
            with Scope(Scope.active.context, logged):
                terms = terms_of(number)
            for name, term in terms.items():
                sums[name][row] = torch.stack([as_scalar(n, torch.float64, device) for n in (term.total, term.count)])
                seen.append((number, name, row))
            outputs.add(number, {key: rows for term in terms.values() for key, rows in term.outputs.items()})
        pairs = {name: table.tolist() for name, table in sums.items()}
        rows = [(number, name, pairs[name][row]) for number, name, row in seen]
        return _RankResult(rows, outputs, logged.rows(), list(logged.media.values()))

    def _logged_values(self, prefix: str) -> LoggedValues:
        return LoggedValues(self.world.device, prefix, has_terms=has_terms(self.task))

    def _state(self) -> task_state.Fingerprints:
        return task_state.fingerprints(self.task, self.model) if self.warn else {}

    def _watched_metrics(
        self,
        parts: list[_RankResult],
        before: task_state.Fingerprints,
        prefix: str,
        keep: Callable[[list[Media]], None],
    ) -> _SetResult:
        given, metrics, after = self._state(), self._metrics(parts, prefix, keep), self._state()
        kept = set(task_state.changed_or_new(before, after))  # a running total that was reset is as before
        paths = [path for path in task_state.changed_or_new(given, after) if path in kept]
        if self.warn and (names := task_state.named_in(self.task, _TRAINING_HOOKS, paths)):
            self.warn(
                f"metrics() changes {abbreviated_list(names)}, on rank 0 alone. If training reads that, each worker "
                "trains with its own value. Set resources.workers to 1, or decide from the step in after_step."
            )
        return metrics

    def _metrics(
        self, parts: list[_RankResult], prefix: str = "", keep: Callable[[list[Media]], None] = lambda _: None
    ) -> _SetResult:
        sums, logged = add_rows(row for part in parts for row in part.sums), self._logged_values(prefix)
        metrics = _losses(sums)
        seed_from(self.seed, "metrics")
        with Scope(Scope.active.context, logged), self.strategy.outside_loss() if self.strategy else nullcontext():
            returned = Outputs.metrics(self.task, [part.outputs for part in parts])
        for name, value in returned.items():
            if name in metrics:
                raise InputError(f"metrics() returned {name!r}, which is the loss's own name. Choose another.")
            try:
                metrics[name] = float(value)
            except (TypeError, ValueError, RuntimeError):
                raise InputError(f"metrics() must return one number for each name, and {name!r} is not.") from None
        keep(first_of_each([*(one for part in parts for one in part.media), *logged.media.values()]))
        means = means_of(add_rows(row for part in parts for row in part.logged) | add_rows(logged.rows()))
        return _SetResult(metrics | {name: means[name] for name in sorted(means.keys() - metrics.keys())}, sums)
