"""Configs and marks for the tests on GPUs, which are the same tests on real cards and on pretend ones."""

import os
import subprocess
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from orchestrator.engine.distributed import World
from orchestrator.engine.entry import choose_strategy
from orchestrator.engine.reproducibility import deterministic
from orchestrator.engine.step_stats import ControlFlags, StepResultQueue
from orchestrator.engine.train_module import TrainModule
from orchestrator.maths.batching import Step
from orchestrator.tasks.loading import LoadedTask
from tests.support.runs import job_for, toy

ARE_PRETEND = "PRETEND_GPUS" in os.environ
GPUS = {"gpus": "auto"}

needs_two = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def on_a_gpu(task, output, options=None, **sections):
    """`toy`, on one GPU."""
    return toy(task, output, options, **sections | {"resources": GPUS | {"workers": 1} | sections.get("resources", {})})


def step_without_waiting(config):
    """The result of a second step, which is logged, and fails if it makes the host wait."""
    job, world = job_for(config, 1, "cuda"), World(0, 1, torch.device("cuda", 0))
    loaded, results = LoadedTask(job.config, job.folders), StepResultQueue(may_wait=False)
    with deterministic() if job.config.training.reproducible else nullcontext():  # or it would stay switched on
        module = TrainModule(loaded, job.config, job.plan, world, choose_strategy(job.config, job.plan, world))
        module.start(0)
        module.step(Step(1, 0, 0, 8), 1.0, ControlFlags)
        torch.cuda.set_sync_debug_mode("error")
        try:
            results.add(2, module.step(Step(2, 0, 8, 16), 1.0, ControlFlags, is_logged=True))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return results.take(wait=True)[0]


def last_cards(count):
    """nvidia-smi's numbers and the UUIDs of some usable cards, last first, so that none is GPU 0 by chance."""
    listed = subprocess.check_output(["nvidia-smi", "--query-gpu=index,uuid", "--format=csv,noheader"], text=True)
    rows = [line.split(", ") for line in listed.splitlines()]
    usable = {f"GPU-{torch.cuda.get_device_properties(index).uuid}" for index in range(torch.cuda.device_count())}
    cards = [(int(number), uuid.strip()) for number, uuid in reversed(rows) if uuid.strip() in usable]
    return dict(cards[1::2][:count] if len(cards) >= 2 * count else cards[:count])


def private_bytes():
    """This process's memory that no file backs."""
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("RssAnon"))
    return int(line.split()[1]) << 10
