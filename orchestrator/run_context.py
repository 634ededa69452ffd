"""`context` and `log`, through which a task's code sees where the run stands, and reports to it."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from orchestrator.errors import InputError

Recorder = Callable[[str, Any, Any], None]
"""Takes the arguments of `log`."""


class Context(NamedTuple):
    """Where a run stands. It is the same on any number of workers, and after a resume."""

    step: int
    """The optimizer step in progress, from 1. Between steps it is the last one, and 0 before the first."""
    epoch: int
    """That step's epoch, from 0."""
    total_steps: int
    steps_per_epoch: int
    """Where the global batch has stages, the last one's."""
    split: str = "train"
    """Either "train", "validation" or "test"."""
    phase: str | None = None
    """In a training pass, the optimizer's name, if `Task.optimizer` returns a dict."""
    dataset: str | None = None
    """In an evaluation, the dataset's name, if the split is a dict."""

    def at(self, step: int, epoch: int) -> "Context":
        return Context(step, epoch, self.total_steps, self.steps_per_epoch)


FOR_A_SAMPLE = Context(step=1, epoch=0, total_steps=100, steps_per_epoch=100)
"""For the examples that are fetched to check the data. The run's length is not known before the data is."""


class Scope:
    """While it is entered, `context` and `log` go by it. Autograd's threads must see it, so it is not thread-local."""

    active: "Scope"

    def __init__(self, context: Context | None, recorder: Recorder | None = None) -> None:
        self.context, self.recorder = context, recorder

    def __enter__(self) -> None:
        self._outer, Scope.active = Scope.active, self

    def __exit__(self, *_: object) -> None:
        Scope.active = self._outer


Scope.active = Scope(None)


def context() -> Context:
    """Return where the run stands: its `step`, `epoch`, `split` and more."""
    if (now := Scope.active.context) is None:
        raise InputError(
            "orchestrator.context() has no step to tell of here. Call it in loss(), collate(), __getitem__ or a later "
            "hook, and not in __init__, dataset(), a stream's __iter__ or outside a run."
        )
    return now


def log(name: str, value: Any, count: Any = None) -> None:
    """Log a number, an image or a text as `train_<name>`, `val_<name>` or `test_<name>`. Outside a run, do nothing.

    With `count`, `value` is a sum over `count` items. Both are added over micro-batches and workers, and then divided.
    """
    compiler = sys.modules.get("torch.compiler")
    # Compiled code leaves its graph for the call, so that one graph serves the steps that are logged and the others.
    (compiler.disable(_record) if compiler and compiler.is_compiling() else _record)(name, value, count)


def _record(name: str, value: Any, count: Any) -> None:
    if (recorder := Scope.active.recorder) is not None:
        recorder(name, value, count)
