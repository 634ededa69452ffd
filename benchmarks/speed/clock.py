"""A file in shared memory through which the benchmark grants a contestant steps, and learns how long they took.

A hook after every optimizer step counts, in each contestant alike. At the last step granted, all ranks wait for
more. So none is frozen half-way through a collective, whose kernel would spin on a GPU during the others' turns.
"""

import os
import time

import numpy as np

PATH = "SPEED_CLOCK"
_MAX_RANKS = 8
_LAYOUT = np.dtype(
    [
        ("timed_from", "i8"),
        ("granted", "i8"),
        ("seconds", "f8"),
        ("process", "i8"),
        ("waiting_at", "i8", _MAX_RANKS),
    ]
)


class Clock:
    """The benchmark's side."""

    def __init__(self, path, ranks):
        self._shared, self._ranks = np.memmap(path, _LAYOUT, "w+", shape=1)[0], ranks

    def grant(self, untimed, timed):
        self._shared["timed_from"] = self._shared["granted"] + untimed
        self._shared["granted"] += untimed + timed

    def all_are_waiting(self):
        return (self._shared["waiting_at"][: self._ranks] == self._shared["granted"]).all()

    @property
    def steps_per_second(self):
        return float((self._shared["granted"] - self._shared["timed_from"]) / self._shared["seconds"])

    @property
    def process(self):
        """Rank 0's, from its first timed step on. Until then, 0."""
        return int(self._shared["process"])


def count_steps():
    """A worker's side. Call it once in each."""
    import torch
    import torch.distributed as dist
    from torch.optim.optimizer import register_optimizer_step_post_hook

    shared = np.memmap(os.environ[PATH], _LAYOUT, "r+")[0]
    step, started, timed_from, granted = 0, 0.0, int(shared["timed_from"]), int(shared["granted"])

    def after_step(*_):
        nonlocal step, started, timed_from, granted
        step += 1
        if step != timed_from and step != granted:
            return
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # the step has only been queued
        now, rank = time.perf_counter(), dist.get_rank() if dist.is_initialized() else 0
        if rank == 0:
            shared["seconds"], shared["process"] = now - started, os.getpid()
        started = now
        if step == granted:
            shared["waiting_at"][rank] = step
            while shared["granted"] == step:
                time.sleep(0.01)
            timed_from, granted = int(shared["timed_from"]), int(shared["granted"])

    return register_optimizer_step_post_hook(after_step)
