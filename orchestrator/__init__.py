"""Distributed PyTorch training on Ray: one config, any number of GPUs, the same result."""

from typing import TYPE_CHECKING

from orchestrator.api import load_model, plan, report, run, tune
from orchestrator.callback import Callback, WeightAverage
from orchestrator.errors import InputError, TrainingError
from orchestrator.run_context import context, log
from orchestrator.task import GlobalBatchTask, Loss, Task, companion

if TYPE_CHECKING:
    from orchestrator.data.sharded_stream import ShardedStream

__all__ = [
    "Callback",
    "GlobalBatchTask",
    "InputError",
    "Loss",
    "ShardedStream",
    "Task",
    "TrainingError",
    "WeightAverage",
    "companion",
    "context",
    "load_model",
    "log",
    "plan",
    "report",
    "run",
    "tune",
]


def __getattr__(name: str) -> object:
    if name != "ShardedStream":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from orchestrator.data.sharded_stream import ShardedStream  # only now, since it imports torch

    return ShardedStream
