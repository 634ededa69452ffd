"""The few numbers that travel with a step's gradients: its summed loss, its count, and the flags that stop or save.

They are added up over the ranks, so a signal or a clock on one rank becomes a decision of all, at the same step.
"""

import math
import operator
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from orchestrator.config.schema import Config
from orchestrator.engine.distributed import DriverLink
from orchestrator.engine.logged_values import StepLog
from orchestrator.engine.noise_scale import GradientSums, Noise, estimate_noise
from orchestrator.task import Task, stop_reason

TOTAL, COUNT, NEEDS_GATHER, FIRST_FLAG = range(4)
"""`NEEDS_GATHER` says that a rank has logged an image, a text, or a name that the others do not know yet."""


class ControlFlags(NamedTuple):
    """What a rank asks for. After the reduction, what any rank has asked for."""

    interrupt: bool = False
    save: bool = False
    out_of_time: bool = False
    task_stops: bool = False

    def joined(self, other: "ControlFlags") -> "ControlFlags":
        return ControlFlags(*map(operator.or_, self, other)) if any(other) else self


NO_FLAGS = ControlFlags()


class StopMonitor:
    """Watches this rank's clocks, its task and the driver for a reason to save or stop."""

    def __init__(self, config: Config, task: Task, driver: DriverLink, seconds_so_far: float) -> None:
        stopping = config.evaluation.early_stopping
        self._time_limit = stopping.time_limit.seconds if stopping and stopping.time_limit else None
        self._save_interval = config.checkpoints.every.seconds
        self._task, self._driver = task, driver
        self._last_save = time.monotonic()
        self._start = self._last_save - seconds_so_far

    @property
    def seconds(self) -> float:
        """The training time, earlier starts of this run included."""
        return time.monotonic() - self._start

    def flags(self) -> ControlFlags:
        now = time.monotonic()
        return ControlFlags(
            interrupt=self._driver.stop_requested(),
            save=self._save_interval is not None and now - self._last_save >= self._save_interval,
            out_of_time=self._time_limit is not None and now - self._start >= self._time_limit,
            task_stops=stop_reason(self._task) is not None,
        )

    def note_save(self) -> None:
        self._last_save = time.monotonic()


SIZE = FIRST_FLAG + len(ControlFlags._fields)


class StepStats:
    """One rank's sums for a step. Numbers on the host are added there; those on a GPU stay there, so nothing waits."""

    def __init__(self) -> None:
        self._on_host = [0.0] * FIRST_FLAG
        self._on_device: list[tuple[int, Tensor]] = []

    def add(self, place: int, number: int | float | Tensor) -> None:
        if not isinstance(number, Tensor):
            self._on_host[place] += float(number)
        elif number.is_cpu:
            self._on_host[place] += number.item()
        else:
            self._on_device.append((place, number.detach().reshape(())))

    def as_tensor(self, flags: ControlFlags, dtype: torch.dtype, device: torch.device) -> Tensor:
        numbers = np.array([*self._on_host, *flags], np.float64 if dtype == torch.float64 else np.float32)
        tensor = torch.from_numpy(numbers)  # several times quicker than torch.tensor
        if device.type == "cuda":
            tensor = tensor.pin_memory().to(device, non_blocking=True)
        for place, number in self._on_device:
            tensor[place].add_(number)
        return tensor


class StepResult(NamedTuple):
    """A step's reduced statistics, on the host."""

    step: int
    loss: float
    """NaN for a step whose count was 0."""
    flags: ControlFlags
    not_finite: str | None
    """Either "loss" or "gradient", if that was not finite and the weights were left alone."""
    lr: float
    """The learning rate that was used. NaN for an optimizer that has none."""
    noise: Noise | None
    """This step's own estimate, where it made one."""
    metrics: dict[str, float]
    """In a step that is logged, the rest of its row."""


class StepOutput(NamedTuple):
    """What a step returns, with its tensors still on the device."""

    stats: Tensor
    is_unusable: Tensor | bool
    lr: float
    log: StepLog | None


class StepResultQueue:
    """Reads each step's statistics on the host. On a GPU it does so one step late, so the device never idles."""

    def __init__(self, may_wait: bool) -> None:
        self.lag = 0 if may_wait else 1
        self._pending: deque[tuple[int, StepOutput, Callable[[], dict[str, float]], torch.cuda.Event | None]] = deque()

    def add(self, step: int, output: StepOutput) -> None:
        stats, is_unusable, lr, log = output
        copied = torch.cuda.Event() if stats.is_cuda else None
        if self.lag:
            stats = stats.to("cpu", non_blocking=True, copy=True)  # DDP is about to reuse its memory
        if isinstance(is_unusable, Tensor):
            is_unusable = is_unusable.to("cpu", non_blocking=True)
        read_log = log.start_copy() if log else dict
        if copied is not None:
            copied.record()
        self._pending.append((step, StepOutput(stats, is_unusable, lr, log), read_log, copied))

    def take(self, wait: bool) -> list[StepResult]:
        """The results that are due, and all of them if `wait` is set or one calls for action. Every rank calls this."""
        results = []
        while len(self._pending) > (0 if wait else self.lag):
            result = _read(*self._pending.popleft())
            results.append(result)
            wait = wait or any(result.flags)
        return results


def _read(
    step: int, output: StepOutput, read_log: Callable[[], dict[str, float]], copied: torch.cuda.Event | None
) -> StepResult:
    if copied is not None:
        copied.synchronize()
    numbers = output.stats.tolist()
    total, count = numbers[TOTAL], numbers[COUNT]
    not_finite = "loss" if not math.isfinite(total + count) else "gradient" if output.is_unusable else None
    votes = numbers[FIRST_FLAG:SIZE]
    flags = ControlFlags(*(total > 0 for total in votes)) if any(votes) else NO_FLAGS
    noise = estimate_noise(GradientSums(*numbers[SIZE:])) if numbers[SIZE:] else None
    metrics = (output.log.rest() if output.log and numbers[NEEDS_GATHER] > 0 else {}) | read_log()
    return StepResult(step, total / count if count else math.nan, flags, not_finite, output.lr, noise, metrics)
