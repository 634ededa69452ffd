"""Why a task fails `verify`, found by running parts of it in this process."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from orchestrator.compat import tensors_in
from orchestrator.config.loading import source_folders
from orchestrator.config.schema import Config
from orchestrator.data.object_state import are_equal
from orchestrator.data.sampler import make_sampler
from orchestrator.data.seeding import seed_from
from orchestrator.engine.losses import loss_terms
from orchestrator.engine.precision import Precision
from orchestrator.planning.schedule import context_at
from orchestrator.run_context import Scope, context
from orchestrator.store.records import Plan
from orchestrator.tasks.loading import LoadedTask

_UNSEEDED = (
    "an unseeded source, such as numpy.random.default_rng(), random.Random(), os.urandom or the clock. Draw from "
    "torch's, NumPy's or Python's global generator, which are seeded for you"
)


def likely_cause(config: Config, plan: Plan, data_state: dict[str, Any] | None) -> str:
    """Why the result depends on the worker count, found by doing each thing twice."""
    with Scope(context_at(1, config, plan)):
        first, second = _Replay(config, plan, data_state), _Replay(config, plan, data_state)
    if not _same(first.weights, second.weights):
        return f"model() gives other initial weights each time, so it draws from {_UNSEEDED}."
    if not _same(first.batches[0], second.batches[0]):
        return f"dataset() or collate() gives other examples each time, so it draws from {_UNSEEDED}."
    if not _same(first.losses[0], second.losses[0]):
        return f"the loss of one batch differs each time, so loss() or the model draws from {_UNSEEDED}."
    if not _same(*first.batches):
        return (
            "an example changes with what was fetched before it, so the dataset keeps state, such as a random "
            "generator of its own. Draw from the global generators, which are seeded for each example."
        )
    if not _same(*first.losses):
        return (
            "the loss of one batch changes with the batches before it, so the task or model keeps state between "
            "micro-batches: a random generator of its own, a counter, or a buffer that the loss reads."
        )
    return (
        "the task repeats itself within one process, so look for what differs between processes: code that reads "
        "the rank or world size, or an order that comes from hash(), a set of strings or a directory listing."
    )


def returns_a_mean(config: Config, plan: Plan, data_state: dict[str, Any] | None) -> bool:
    """Whether the loss is a mean, which equal micro-batches would hide. A sum doubles with each example twice."""
    loaded = LoadedTask(config, source_folders(config), data_state)
    with (scope := Scope(context_at(1, config, plan))):
        examples, model = loaded.examples("train"), loaded.model().eval()
    assert examples is not None
    precision, indices = Precision.of(config.training, torch.device("cpu")), np.arange(min(len(examples), 2))
    with scope, torch.no_grad(), precision.autocast(), suppress(Exception):  # its `collate` may need more examples
        once, twice = (
            loss_terms(loaded.task, model, precision.place(examples.batch(np.tile(indices, times), epoch=0)))
            for times in (1, 2)
        )
        return any(
            term.total != 0 and math.isclose(term.total, twice[name].total, rel_tol=0.05) for name, term in once.items()
        )
    return False


class _Replay:
    """Imports the task again, and takes the first micro-batch and its loss twice under one seed."""

    def __init__(self, config: Config, plan: Plan, data_state: dict[str, Any] | None) -> None:
        loaded, training = LoadedTask(config, source_folders(config), data_state), config.training
        examples, model = loaded.examples("train"), loaded.model().train()
        assert examples is not None
        precision = Precision.of(training, torch.device("cpu"))
        size = min(plan.micro_batch_size, len(examples))
        indices = make_sampler(len(examples), training.seed, training.shuffle and not examples.is_stream).indices(
            0, 0, size
        )
        self.weights = [parameter.detach() for parameter in model.parameters()]
        self.batches = [examples.batch(indices, epoch=0) for _ in range(2)]
        self.losses, optimizers = [], loaded.task.optimizer(model, plan.lr)
        now = context()._replace(phase=next(iter(optimizers)) if isinstance(optimizers, Mapping) else None)
        for _ in range(2):
            batch = precision.place(examples.batch(indices, epoch=0))
            seed_from(training.seed, "probe")
            with precision.autocast(), Scope(now):
                self.losses.append([term.total.detach() for term in loss_terms(loaded.task, model, batch).values()])


def _same(first: Any, second: Any) -> bool:
    ours, theirs = (tensors_in(tree) for tree in (first, second))
    return len(ours) == len(theirs) and all(map(are_equal, ours, theirs))
