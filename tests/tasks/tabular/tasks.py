"""Opening the task without a run."""

import numpy as np
import torch

from orchestrator.config.data import DataConfig
from orchestrator.tasks.tabular.task import TabularTask

X = np.random.default_rng(0).normal(size=60).round(4)
PETS = ["cat", "dog"] * 30
KINDS = ["a", "b", "c"] * 20


def open_task(train, options=None, data_state=None, origin=None, seed=0, **data):
    config = DataConfig(train=train, **{"target": "label", **data})
    return TabularTask(config, options or {}, seed, data_state, origin=origin)


def batch_of(task, split, rows=None, dtype=torch.float32):
    examples = task.dataset(split)
    batch = task.collate(examples.__getitems__(list(range(len(examples))) if rows is None else rows))
    return [part.to(dtype) if part.is_floating_point() else part for part in batch]
