"""Distributed PyTorch training on Ray: one config, any number of GPUs, the same result."""

from orchestrator.api import load_model, plan, report, run, tune
from orchestrator.callback import Callback, WeightAverage
from orchestrator.errors import InputError, TrainingError
from orchestrator.run_context import context, log
from orchestrator.task import GlobalBatchTask, Loss, Task, companion

__all__ = [
    "Callback",
    "GlobalBatchTask",
    "InputError",
    "Loss",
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
