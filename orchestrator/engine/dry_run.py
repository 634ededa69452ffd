"""Running a task's code for a check before training, without the user noticing."""

import io
import math
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stdout

from torch import nn

from orchestrator.config.schema import Config
from orchestrator.data.seeding import preserve_rng_state
from orchestrator.engine.model_init import start_training
from orchestrator.engine.unfreezing import FrozenParts
from orchestrator.planning.schedule import context_at
from orchestrator.run_context import Scope
from orchestrator.store.records import Plan
from orchestrator.tasks.traces import diverting_writes


@contextmanager
def dry_run(config: Config, plan: Plan) -> Iterator[None]:
    """Run as if in step 1, discard prints and warnings, and restore the CPU's generators afterwards."""
    with (
        preserve_rng_state(),
        redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")),
        warnings.catch_warnings(action="ignore"),
        Scope(context_at(1, config, plan)),
    ):
        yield


def discarding_appends() -> AbstractContextManager[None]:
    """Discard what is appended to files, or the task's own log would show the batches of a check."""
    return diverting_writes(lambda _, mode: "a" in mode)


def set_up_for_dry_run(model: nn.Module, config: Config, plan: Plan) -> None:
    """Put the model in training mode, with `task.freeze` and all of `task.unfreeze` applied.

    What a check finds must hold for the whole run.
    """
    start_training(model)
    FrozenParts(model, config, plan).unfreeze(math.inf)
