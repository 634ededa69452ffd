"""The micro-batches that one rank gets in each step."""

import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, cast

import numpy as np

from orchestrator.config.schema import Config, TrainingConfig
from orchestrator.data.examples import Examples
from orchestrator.data.loader import BatchLoader, Request
from orchestrator.data.mixture import Mixture
from orchestrator.data.sampler import Indices, assign_by_length, assign_by_tokens, assign_packed, make_sampler
from orchestrator.data.shard_reader import unpack
from orchestrator.data.sketches import exact_digest
from orchestrator.engine.distributed import World
from orchestrator.engine.strategy import Assigner, Parts, Strategy
from orchestrator.engine.stream_exchange import StreamExchange
from orchestrator.errors import InputError
from orchestrator.machine import core_count
from orchestrator.maths.batching import Step, assign_micro_batches
from orchestrator.planning.schedule import NoiseSteps, context_at
from orchestrator.store.records import Plan
from orchestrator.task import Task
from orchestrator.tasks.builtin import traits_of
from orchestrator.tasks.loading import LoadedTask

_MAX_LOADERS = 8
_LARGE_BATCH = 4096  # from which a rank is quicker to work out only its own part of the order


class RankShare(NamedTuple):
    """One rank's micro-batches of one step, and their numbers within the global batch."""

    parts: Parts
    numbers: list[int]
    sizes: list[int]
    are_usual: list[bool]
    """Whether each has a size that is worth compiling for."""
    order: list[int]
    """The numbers of the step's micro-batches over all ranks, as a single worker would take them."""
    examples_in_step: int
    is_idle: bool
    """DDP expects a backward pass from every rank, so an idle one gets micro-batch 0 to replay at weight 0."""
    padding: Parts
    """FSDP expects as many passes from every rank, so one that is short first replays another's, at weight 0."""

    def logged_as(self, number: int) -> int | None:
        """The number under which a micro-batch's values are logged. None for a replay, whose values do not count."""
        return None if self.is_idle or number in self.padding else number

    def positions(self) -> list[Indices]:
        return [np.arange(self.examples_in_step)[part] for part in self.parts.values()]


class MicroBatches:
    """Loads a rank's micro-batches ahead. Steps must be asked for in order, from any first one."""

    def __init__(
        self,
        examples: Examples,
        config: Config,
        plan: Plan,
        loader: BatchLoader,
        strategy: Strategy,
        needs_pairs: bool = False,
    ) -> None:
        """With `needs_pairs`, a single example that is left over joins the micro-batch before it."""
        self._needs_pairs = needs_pairs and not plan.micro_batch_tokens
        self._examples, self._plan, self._loader, self._strategy = examples, plan, loader, strategy
        self._lengths = examples.lengths if plan.groups_by_length else None
        training, self._noise_steps = config.training, NoiseSteps(config, plan)
        self._context = context_at(0, config, plan)
        self.taken = 0
        shuffles = training.shuffle and not examples.is_stream
        self._sampler = (
            examples.dataset.sampler(training.seed, shuffles)
            if isinstance(examples.dataset, Mixture)
            else make_sampler(plan.train_examples, training.seed, shuffles, examples.weights)
        )
        self._usual_sizes = {plan.micro_batch_size, *(size % plan.micro_batch_size for size in plan.full_batch_sizes)}
        self._batches: Generator[Any] | None = None
        # A share is needed twice, to load it and to train on it. Without lengths, the step's size alone decides it.
        self._by_size: dict[int, RankShare] = {}
        self._by_step: dict[int, RankShare] = {}
        self.exchange: StreamExchange | None = None
        if examples.sharded:
            self.exchange = StreamExchange(examples.sharded.source, training.shuffle, loader.processes, strategy.world)

    def of(self, step: Step) -> tuple[RankShare, Iterator[Any]]:
        if self._batches is None and self.exchange:
            self._batches = self._exchanged(self.exchange, step.number)
        elif self._batches is None:
            self._batches = self._loader.batches(self._examples, self._requests(step.number))
            if not self._examples.is_stream:  # which must first be read up to this step, however long that takes
                self._strategy.world.heartbeat.beat()
        own = self._share_of(step)
        self.taken += 0 if own.is_idle else len(own.numbers)
        return own, islice(self._batches, len(own.padding) + len(own.numbers))

    def _share_of(self, step: Step) -> RankShare:
        size, by_tokens = step.stop - step.start, bool(self._plan.micro_batch_tokens)
        if share := self._by_size.get(size) or self._by_step.pop(step.number, None):
            return share
        own = self._strategy.assign(assigner := self._assigner(step))
        parts = own or self._replay(assigner, size)
        sizes = [part.stop - part.start if isinstance(part, slice) else len(part) for part in parts.values()]
        are_usual = [by_tokens or one in self._usual_sizes for one in sizes]
        order = list(of_all := assigner(0, 1))
        is_short = self._strategy.is_sharded and len(parts) * self._strategy.world.size < len(order)
        padding = {order[0]: of_all[order[0]]} if is_short else {}
        share = RankShare(parts, list(parts), sizes, are_usual, order, size, not own, padding)
        if self._lengths is None:
            self._by_size[size] = share
        else:
            self._by_step[step.number] = share
        return share

    def indices_of(self, step: Step) -> Indices:
        """The examples of a step's whole global batch."""
        return self._sampler.indices(step.epoch, step.start, step.stop)

    def state_dict(self) -> dict[str, Any]:
        """Only a sharded stream has state. For all other data, the step says what comes next."""
        return {"stream": self.exchange.state_dict()} if self.exchange else {}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        if ("stream" in stored) != bool(self.exchange):
            raise InputError(
                f"The training data was {'no' if self.exchange else 'a'} ShardedStream when this run began, so the run "
                "cannot resume exactly. Put the earlier dataset back, or start again with --restart."
            )
        if self.exchange:
            self.exchange.load_state_dict(stored["stream"])

    def close(self) -> None:
        if self._batches is not None:
            self._batches.close()
        if self.exchange:
            self.exchange.close()

    def _exchanged(self, exchange: StreamExchange, first: int) -> Generator[Any]:
        """All ranks take a step's examples together, as each asks for its first micro-batch."""
        plan, batching = self._plan, self._plan.batching
        for step in map(batching.step, range(first, plan.total_steps + 1)):
            share, now = self._share_of(step), self._context.at(step.number, step.epoch)
            parts = [
                np.arange(share.examples_in_step)[part] for part in [*share.padding.values(), *share.parts.values()]
            ]
            left = plan.total_examples - batching.examples_after(step.number)
            rows = exchange.take(step, np.unique(np.concatenate(parts)).tolist(), left)
            for part in parts:
                examples = [unpack(rows[position]) for position in part.tolist()]
                yield self._examples.batch_of(examples, step.start + part, step.epoch, now)

    def _assigner(self, step: Step) -> Assigner:
        size, plan = step.stop - step.start, self._plan
        if self._lengths is None:
            return partial(self._assign, size, None)
        # The noise scale compares micro-batches that are random samples.
        lengths, sorts = self._lengths[self.indices_of(step)], not self._noise_steps.is_due(step.number)
        if plan.micro_batch_tokens:
            assign = assign_packed if plan.packs else assign_by_tokens
            return partial(assign, lengths, plan.micro_batch_tokens, sorts=sorts)
        return partial(self._assign, size, lengths if sorts and size > plan.micro_batch_size else None)

    def _assign(self, size: int, lengths: Indices | None, rank: int, workers: int) -> Parts:
        micro_batch_size, left_over = self._plan.micro_batch_size, self._joins_last(size)
        parts: dict[int, Any] = (
            assign_micro_batches(size - left_over, micro_batch_size, rank, workers)
            if lengths is None
            else assign_by_length(lengths[: size - left_over], micro_batch_size, rank, workers)
        )
        if left_over and (last := parts.get(number := size // micro_batch_size - 1)) is not None:
            parts[number] = slice(last.start, size) if isinstance(last, slice) else np.append(last, size - 1)
        return parts

    def _joins_last(self, size: int) -> bool:
        return self._needs_pairs and size > 1 and size % self._plan.micro_batch_size == 1

    def _replay(self, assigner: Assigner, size: int) -> Parts:
        if self._plan.micro_batch_tokens:
            return {0: assigner(0, 1)[0]}
        return {0: slice(0, min(self._plan.micro_batch_size, size))}

    def _requests(self, first: int) -> Iterator[Request]:
        is_weighted = self._examples.weights is not None
        for step in map(self._plan.batching.step, range(first, self._plan.total_steps + 1)):
            share, now = self._share_of(step), self._context.at(step.number, step.epoch)
            parts = [*share.padding.values(), *share.parts.values()]
            for part, indices in zip(parts, self._indices_in(step, parts), strict=True):
                yield indices, step.epoch, now, np.arange(step.start, step.stop)[part] if is_weighted else None

    def _indices_in(self, step: Step, parts: Iterable[slice | Indices]) -> list[Indices]:
        if step.stop - step.start < _LARGE_BATCH or self._lengths is not None:
            whole = self.indices_of(step)
            return [whole[part] for part in parts]
        spans = [range(step.start, step.stop)[cast(slice, part)] for part in parts]
        own = self._sampler.indices_at(step.epoch, np.concatenate([np.arange(one.start, one.stop) for one in spans]))
        return np.split(own, np.cumsum([len(span) for span in spans[:-1]], dtype=int))


def loader_for(task: Task, training: TrainingConfig, world: World) -> BatchLoader:
    """The loader for `training.loader_processes`. With `auto`, only a task that decodes its examples gets any."""
    processes = training.loader_processes
    if processes == "auto":
        spare_cores = core_count() // int(os.environ.get("LOCAL_WORLD_SIZE", world.size)) - 1
        wanted = 1 if world.device.type == "cpu" else min(max(spare_cores, 1), _MAX_LOADERS)
        processes = wanted if traits_of(task).decodes else 0
    return BatchLoader(processes, pins_memory=world.device.type == "cuda")


def check_same_stream(loaded: LoadedTask, world: World) -> None:
    """Refuse a stream that shards itself, which would be shared out twice, so that most of it is never seen."""
    digest = None
    # A collate may need two examples, and a real fault is for training to report.
    with loaded.scratch() as scratch, suppress(Exception):
        if examples := scratch.examples("train"):
            digest = exact_digest(examples.batch(np.arange(1), epoch=0))
    if len(set(world.all_gather_object(digest))) > 1:
        raise InputError(
            "The training stream starts with other examples on each worker. It must be the same in every process, "
            "as it is shared out for you: do not split it by rank, and shuffle it with the global generators. To have "
            "each worker read only a part, return an orchestrator.ShardedStream."
        )
