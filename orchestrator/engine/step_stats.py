"""A step's summed loss, count and votes, as the one small tensor that travels with the gradients.

How a signal, a clock or the task on one rank becomes a decision of all.

Votes are added up inside the gradients' all-reduce, so every rank reads the same answer at the same step.

Reading each step's tally on the host. On a GPU it is read one step late, so the device never idles.
"""

import math
import time
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from orchestrator.config.schema import Config
from orchestrator.engine.distributed import DriverLink
from orchestrator.engine.noise_scale import GradientSums, Noise, estimate_noise
from orchestrator.task import Task, stop_reason

TOTAL, COUNT, FIRST_VOTE = 0, 1, 2


class Votes(NamedTuple):
    interrupt: bool = False
    save: bool = False
    out_of_time: bool = False
    task_stops: bool = False

    def joined(self, other: "Votes") -> "Votes":
        return Votes(*(mine or theirs for mine, theirs in zip(self, other, strict=True)))


class Voter:
    def __init__(self, config: Config, task: Task, host: DriverLink, seconds_so_far: float) -> None:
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


SIZE = FIRST_VOTE + len(Votes._fields)


class Tally:
    """Numbers on the host are added there, which is quicker. Those on a GPU stay there, so nothing waits."""

    def __init__(self) -> None:
        self._on_host = [0.0, 0.0]
        self._on_device: list[tuple[int, Tensor]] = []

    def add(self, place: int, number: int | float | Tensor) -> None:
        if not isinstance(number, Tensor):
            self._on_host[place] += float(number)
        elif number.is_cpu:
            self._on_host[place] += number.item()
        else:
            self._on_device.append((place, number.detach().reshape(())))

    def as_tensor(self, votes: Votes, like: Tensor) -> Tensor:
        numbers = np.array([*self._on_host, *votes], np.float64 if like.dtype == torch.float64 else np.float32)
        tensor = torch.from_numpy(numbers)  # several times quicker than torch.tensor
        if like.is_cuda:
            tensor = tensor.pin_memory().to(like.device, non_blocking=True)
        for place, number in self._on_device:
            tensor[place].add_(number)
        return tensor


@dataclass(frozen=True)
class Outcome:
    step: int
    loss: float
    """NaN for a step whose count was 0."""
    votes: Votes
    not_finite: str | None
    """Either "loss" or "gradient", where training cannot go on."""
    noise: Noise | None = None
    """This step's own estimate, where it made one."""


class Outcomes:
    def __init__(self, may_wait: bool) -> None:
        self._lag = 0 if may_wait else 1
        self._pending: deque[tuple[int, Tensor, Tensor | bool, torch.cuda.Event | None]] = deque()

    def add(self, step: int, tally: Tensor, is_unusable: Tensor | bool) -> None:
        copied = torch.cuda.Event() if tally.is_cuda else None
        if self._lag:
            tally = tally.to("cpu", non_blocking=True, copy=True)  # DDP is about to reuse its memory
        if isinstance(is_unusable, Tensor):
            is_unusable = is_unusable.to("cpu", non_blocking=True)
        if copied is not None:
            copied.record()
        self._pending.append((step, tally, is_unusable, copied))

    def take(self, wait: bool) -> list[Outcome]:
        """The outcomes that are due, and all of them if `wait` is set or one calls for action."""
        outcomes = []
        while len(self._pending) > (0 if wait else self._lag):
            outcome = _read(*self._pending.popleft())
            outcomes.append(outcome)
            wait = wait or any(outcome.votes)
        return outcomes


def _read(step: int, tally: Tensor, is_unusable: Tensor | bool, copied: torch.cuda.Event | None) -> Outcome:
    if copied is not None:
        copied.synchronize()
    numbers = tally.tolist()
    total, count = numbers[TOTAL], numbers[COUNT]
    not_finite = "loss" if not math.isfinite(total + count) else "gradient" if is_unusable else None
    votes = Votes(*(share > 0 for share in numbers[FIRST_VOTE:SIZE]))
    noise = estimate_noise(GradientSums(*numbers[SIZE:])) if numbers[SIZE:] else None
    return Outcome(step, total / count if count else math.nan, votes, not_finite, noise)
