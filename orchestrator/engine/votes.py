"""How a signal, a clock or the task on one rank becomes a decision of all.

Votes are added up inside the gradients' all-reduce, so every rank reads the same answer at the same step.
"""

import time
from typing import NamedTuple

from orchestrator.config.schema import Config
from orchestrator.engine.world import Host
from orchestrator.task import Task, stop_reason


class Votes(NamedTuple):
    interrupt: bool = False
    save: bool = False
    out_of_time: bool = False
    task_stops: bool = False

    def joined(self, other: "Votes") -> "Votes":
        return Votes(*(mine or theirs for mine, theirs in zip(self, other, strict=True)))


class Voter:
    def __init__(self, config: Config, task: Task, host: Host, seconds_so_far: float) -> None:
        stopping = config.evaluation.early_stopping
        self._time_limit = stopping.time_limit.seconds if stopping and stopping.time_limit else None
        self._save_interval = config.checkpoints.every.seconds
        self._task, self._host = task, host
        self._last_save = time.monotonic()
        self._start = self._last_save - seconds_so_far

    @property
    def seconds(self) -> float:
        """The training time, earlier starts of this run included."""
        return time.monotonic() - self._start

    def cast(self) -> Votes:
        now = time.monotonic()
        return Votes(
            interrupt=self._host.stop_requested(),
            save=self._save_interval is not None and now - self._last_save >= self._save_interval,
            out_of_time=self._time_limit is not None and now - self._start >= self._time_limit,
            task_stops=stop_reason(self._task) is not None,
        )

    def note_save(self) -> None:
        self._last_save = time.monotonic()
