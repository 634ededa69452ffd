"""What `init` writes for a task: a first config, sized to its data, and sample files."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

from orchestrator.errors import InputError
from orchestrator.formatting import counted

Settings = dict[str, tuple[Any, str]]
"""By dotted key, the value and the comment beside it."""

_MAX_STEPS = 20_000  # of a first try, however large the data
_FEW_EPOCHS = 5


@dataclass(frozen=True)
class InitRequest:
    """The settings that the user gave, by dotted key."""

    given: Mapping[str, Any]

    @property
    def has_data(self) -> bool:
        return "data.train" in self.given


@dataclass(frozen=True)
class Starter:
    """A task's first config, and the limits within which its batch and duration follow the data."""

    settings: Settings
    steps: int
    """About how many steps the model needs."""
    max_epochs: int
    max_batch_size: int
    sample_examples: int = 0
    """About how many training examples the made-up data has."""
    files: Callable[[], dict[str, bytes]] = field(default=dict)
    """Makes the files of the sample project, by their paths."""

    def sized(self, examples: int) -> Settings:
        """The duration, batch size and evaluation interval for this many training examples."""
        # The power of two nearest the square root, so that the batch and the steps of an epoch grow alike.
        batch = min(max(2 ** round(math.log2(examples) / 2), 8), self.max_batch_size, examples)
        epoch = math.ceil(examples / batch)
        epochs = min(math.ceil(self.steps / epoch), self.max_epochs)
        duration = counted(epochs, "epoch") if epoch <= _MAX_STEPS else f"{_MAX_STEPS} steps"
        return {
            "training.duration": (duration, "or steps, examples or tokens"),
            "training.global_batch_size": (batch, "examples per step on any number of GPUs; `tune` measures the best"),
            "evaluation.every": ("1 epoch" if epochs >= _FEW_EPOCHS else "10%", ""),
        }


def default_settings(lr: float) -> Settings:
    """The settings that every starter has."""
    return {
        "training.reproducible": (False, "true gives the same bits on any number of GPUs, and a checksum"),
        "training.log_every": ("5%", "of the run"),
        "optimizer.name": ("adamw", "or sgd, adam, package.module:Class"),
        "optimizer.lr": (lr, "never scaled by hand for the number of GPUs"),
        "optimizer.warmup": ("5%", ""),
        "optimizer.schedule": ("cosine", "or constant, linear, wsd"),
        "evaluation.monitor": ("val_loss", "the weights that do best on this are kept"),
        "resources.workers": ("auto", "one per GPU, or else 1; it changes the time, not the result"),
        "output": ("runs/first", "the same command resumes a run that was stopped"),
    }


def data_settings(path: str, kinds: str, validation: float = 0.2) -> Settings:
    """The settings of the training and validation data. `kinds` says what the task reads."""
    return {
        "data.train": (path, f"{kinds}; paths start from this file"),
        "data.validation": (validation, "a fraction held out of train, or a path"),
    }


def own_task_starter(request: InitRequest) -> Starter:
    """The starter for a user's own task, with a skeleton task.py."""
    if request.has_data:
        raise InputError("Your own task reads its data itself, in task.py. Leave out --data, or choose another --task.")
    settings: Settings = {
        "task.name": ("task.py:MyTask", "the class in the file beside this one"),
        "task.options.width": (64, "keyword arguments of that class"),
        **default_settings(lr=1e-2),
    }
    return Starter(settings, steps=500, max_epochs=15, max_batch_size=64, sample_examples=2000, files=_skeleton)


def _skeleton() -> dict[str, bytes]:
    return {"task.py": files(__package__).joinpath("task.py.template").read_bytes()}
