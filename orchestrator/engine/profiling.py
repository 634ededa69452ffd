"""Measuring where a run's time and memory go, naming its bottleneck, and tracing steps with torch's profiler."""

import resource
import shutil
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Literal, get_args

import torch
from torch import profiler

from orchestrator.engine.distributed import World
from orchestrator.events import WorkerInfo
from orchestrator.formatting import counted
from orchestrator.maths.flops import peak_flops
from orchestrator.storage.paths import StoragePath
from orchestrator.store.records import Usage

Activity = Literal["starting", "data", "compute", "waiting", "evaluation", "saving"]

_IN_A_STEP = ("data", "compute", "waiting")
_MIN_SECONDS = 2  # before which any verdict would be noise
_SLOW_LOADING, _SLOW_RANK = 0.3, 1.25

_SKIPPED_STEPS, _TRACED_STEPS = 10, 5


class Stopwatch:
    """Adds up one rank's time by activity."""

    def __init__(self) -> None:
        self._seconds = dict.fromkeys(get_args(Activity), 0.0)
        self.is_starting = True
        """The first step also compiles, allocates and starts the loaders, so it stands apart."""
        self._last = time.perf_counter()

    def restart(self) -> None:
        """Count nothing of the time since the last lap."""
        self._last = time.perf_counter()

    def lap(self, activity: Activity) -> None:
        """Put all the time since the last lap down to this activity."""
        now = time.perf_counter()
        self._seconds["starting" if self.is_starting else activity] += now - self._last
        self._last = now

    def seconds(self) -> dict[str, float]:
        return dict(self._seconds)


class DeviceStopwatch(Stopwatch):
    """The stopwatch for a GPU, whose host runs ahead of it.

    Its marks are events in the device's queue, read once the device has passed them. So time counts as "data" only
    while the device has nothing else to do.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._stream = torch.cuda.current_stream(device)
        self._last_read = self._mark()
        self._unread: deque[tuple[Activity, torch.cuda.Event]] = deque()

    def restart(self) -> None:
        self._last_read = self._mark()

    def lap(self, activity: Activity) -> None:
        self._unread.append(("starting" if self.is_starting else activity, self._mark()))
        self._read()

    def seconds(self) -> dict[str, float]:
        self._stream.synchronize()
        self._read()
        return super().seconds()

    def _mark(self) -> torch.cuda.Event:
        mark = torch.cuda.Event(enable_timing=True)
        mark.record(self._stream)
        return mark

    def _read(self) -> None:
        while self._unread and self._unread[0][1].query():
            activity, mark = self._unread.popleft()
            self._seconds[activity] += self._last_read.elapsed_time(mark) / 1000
            self._last_read = mark


def stopwatch_for(device: torch.device) -> Stopwatch:
    return DeviceStopwatch(device) if device.type == "cuda" else Stopwatch()


@dataclass(frozen=True)
class RankUsage:
    """One rank's time and memory since it started."""

    worker: WorkerInfo
    seconds: dict[str, float]
    micro_batches: int
    peak_memory_bytes: int
    peak_gpu_memory_bytes: int | None

    @property
    def busy_seconds(self) -> float:
        return self.seconds["data"] + self.seconds["compute"]


def rank_usage(world: World, stopwatch: Stopwatch, micro_batches: int) -> RankUsage:
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    gpu_memory = torch.cuda.max_memory_allocated(world.device) if world.device.type == "cuda" else None
    return RankUsage(world.worker, stopwatch.seconds(), micro_batches, memory, gpu_memory)


def usage_of(
    ranks: Sequence[RankUsage], examples: int, flops_per_example: float | None, earlier: Usage | None
) -> Usage:
    """The run's usage: that of the ranks over the timed examples, and that from before these workers started."""
    if earlier and not examples:
        return earlier
    seconds = {activity: fmean(one.seconds[activity] for one in ranks) for activity in ranks[0].seconds}
    peaks = [peak_flops(one.worker.device) for one in ranks]
    can_tell = flops_per_example and all(peaks) and _in_steps(seconds)
    achieved = (flops_per_example or 0) * examples / (_in_steps(seconds) or 1)
    utilization = achieved / sum(filter(None, peaks)) if can_tell else None

    all_examples = float(examples)
    holders: list[RankUsage | Usage] = [*ranks]
    if earlier:
        holders.append(earlier)
        all_examples += earlier.examples_per_second * _in_steps(earlier.seconds)
        seconds = {activity: own + earlier.seconds.get(activity, 0) for activity, own in seconds.items()}
    return Usage(
        seconds=seconds,
        examples_per_second=all_examples / (_in_steps(seconds) or 1),
        peak_memory_bytes=max(one.peak_memory_bytes for one in holders),
        peak_gpu_memory_bytes=max(one.peak_gpu_memory_bytes or 0 for one in holders) or None,
        flops_utilization=utilization,
        bottleneck=bottleneck(ranks),
    )


def bottleneck(ranks: Sequence[RankUsage]) -> str | None:
    slowest = max(ranks, key=lambda one: one.busy_seconds)
    if (in_steps := _in_steps(slowest.seconds)) < _MIN_SECONDS:
        return None
    others = [one for one in ranks if one is not slowest]
    usual = median(one.busy_seconds for one in others) if others else slowest.busy_seconds
    if slowest.busy_seconds > _SLOW_RANK * usual:
        return _slow_rank(slowest, others, usual)
    if (fraction := slowest.seconds["data"] / in_steps) > _SLOW_LOADING:
        return (
            f"Loading is the bottleneck: {fraction:.0%} of a step is spent waiting for data. "
            "Raise training.loader_processes where there are cores to spare, or prepare the examples beforehand."
        )
    return None


def _slow_rank(slowest: RankUsage, others: Sequence[RankUsage], usual: float) -> str:
    excess = slowest.busy_seconds - usual
    if slowest.micro_batches > 1.1 * median(one.micro_batches for one in others):
        cause = "It gets more micro-batches. Choose a training.micro_batch_size that gives each worker as many."
    elif slowest.seconds["data"] - median(one.seconds["data"] for one in others) > excess / 2:
        cause = "It waits longer for its data. Check that host's disk and network."
    else:
        cause = "It computes more slowly. Check what else runs there, and the device's clock."
    fraction = excess / _in_steps(slowest.seconds)
    return (
        f"Rank {slowest.worker.rank} on {slowest.worker.host} is the bottleneck: "
        f"the others wait for it {fraction:.0%} of the time. {cause}"
    )


def _in_steps(seconds: Mapping[str, float]) -> float:
    return sum(seconds[activity] for activity in _IN_A_STEP)


class Throughput:
    """How quickly examples go by, leaving out the pauses for evaluating and saving."""

    def __init__(self, examples: int) -> None:
        self._examples = examples
        self._since = self._last_seen = time.perf_counter()

    def note_step(self) -> None:
        self._last_seen = time.perf_counter()

    def note_pause(self) -> None:
        """Leave out all the time since the last note."""
        now = time.perf_counter()
        self._since, self._last_seen = self._since + now - self._last_seen, now

    def examples_per_second(self, examples: int) -> float:
        """The speed since the last call, given the run's examples so far."""
        rate = (examples - self._examples) / (self._last_seen - self._since)
        self._examples, self._since = examples, self._last_seen
        return rate


def tracer(file: StoragePath, steps_left: int, log: Callable[[str], None]) -> profiler.profile:
    """A profiler that writes a few steps to `file`. Enter it, and call its `step` after each of ours."""
    traced = min(_TRACED_STEPS, max(steps_left - 1, 1))
    skipped = min(_SKIPPED_STEPS, max(steps_left - traced, 0))

    def write(trace: profiler.profile) -> None:
        try:
            with tempfile.TemporaryDirectory() as scratch, file.atomic_write() as partial:
                trace.export_chrome_trace(str(Path(scratch, file.name)))  # which goes by the name's ending
                shutil.copyfile(Path(scratch, file.name), partial)
        except OSError as error:
            log(f"Warning: the trace could not be written: {error}")
        else:
            log(f"A trace of {counted(traced, 'step')} is in {file}. Perfetto and chrome://tracing open it.")

    return profiler.profile(
        schedule=profiler.schedule(wait=skipped - 1, warmup=1, active=traced, repeat=1) if skipped else None,
        on_trace_ready=write,
        record_shapes=True,
        acc_events=True,  # or torch warns of later cycles, of which there are none
    )
