"""The micro-batches that one rank gets in each step."""

import os
import pickle
import zlib
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, cast

import numpy as np

from orchestrator.config.schema import Config, TrainingConfig
from orchestrator.data.examples import Examples
from orchestrator.data.loader import BatchLoader, Request
from orchestrator.data.sampler import Indices, make_sampler
from orchestrator.data.sketches import Contents
from orchestrator.engine.distributed import World
from orchestrator.engine.strategy import Strategy
from orchestrator.errors import InputError
from orchestrator.maths.batching import Step
from orchestrator.planning.devices import core_count
from orchestrator.planning.schedule import NoiseSteps
from orchestrator.store.records import Plan
from orchestrator.task import Task
from orchestrator.tasks.builtin import traits_of

_MAX_LOADERS = 8
_LARGE_BATCH = 4096  # from which a rank is quicker to work out only its own part of the order


@dataclass(frozen=True)
class RankBatches:
    """One rank's micro-batches of one step, and their numbers within the global batch."""

    numbers: list[int]
    batches: Iterator[Any]
    is_idle: bool
    """DDP expects a backward pass from every rank, so an idle one gets micro-batch 0 to replay at weight 0."""


class MicroBatches:
    """Loads a rank's micro-batches ahead. Steps must be asked for in order, from any first one."""

    def __init__(self, examples: Examples, config: Config, plan: Plan, loader: BatchLoader, strategy: Strategy) -> None:
        self._examples, self._plan, self._loader, self._strategy = examples, plan, loader, strategy
        self._lengths = examples.lengths if plan.groups_by_length else None
        training, self._noise_steps = config.training, NoiseSteps(config, plan)
        self.taken = 0
        self._sampler = make_sampler(plan.train_examples, training.seed, training.shuffle and not examples.is_stream)
        self._batches: Generator[Any] | None = None
        if examples.is_stream:
            _check_same_stream(examples, strategy.world)

    def of(self, step: Step) -> RankBatches:
        if self._batches is None:
            self._batches = self._loader.batches(self._examples, self._requests(step.number))
            if not self._examples.is_stream:  # which must first be read up to this step, however long that takes
                self._strategy.world.heartbeat.beat()
        numbers = list(self._assigned(step))
        self.taken += len(numbers)
        return RankBatches(numbers or [0], islice(self._batches, len(numbers) or 1), is_idle=not numbers)

    def indices_of(self, step: Step) -> Indices:
        """The examples of a step's whole global batch."""
        return self._sampler.indices(step.epoch, step.start, step.stop)

    def close(self) -> None:
        if self._batches is not None:
            self._batches.close()

    def _assigned(self, step: Step) -> Mapping[int, slice | Indices]:
        """The positions within the global batch of each of this rank's micro-batches, by number."""
        size = step.stop - step.start
        # The noise scale compares micro-batches that are random samples.
        if self._lengths is None or size <= self._plan.micro_batch_size or self._noise_steps.is_due(step.number):
            return self._strategy.assign(size, None)
        return self._strategy.assign(size, self._lengths[self.indices_of(step)])

    def _requests(self, first: int) -> Iterator[Request]:
        for step in map(self._plan.batching.step, range(first, self._plan.total_steps + 1)):
            parts = self._assigned(step).values() or [slice(self._plan.micro_batch_size)]
            for indices in self._indices_in(step, parts):
                yield indices, step.epoch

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


def _check_same_stream(examples: Examples, world: World) -> None:
    """Refuse a stream that shards itself, which would be shared out twice, so that most of it is never seen."""
    contents = Contents()
    with suppress(pickle.PicklingError, TypeError, AttributeError):  # what was found until then will do
        contents.dump(examples.batch(np.arange(1), epoch=0))
    values = [part.tolist() for part in contents.numbers] or sorted(map(repr, contents.plain))
    if len(set(world.all_gather_object(zlib.crc32(repr(values).encode())))) > 1:
        raise InputError(
            "The training stream starts with other examples on each worker. It must be the same in every process, "
            "as it is shared out for you: do not split it by rank, and shuffle it with the global generators."
        )
