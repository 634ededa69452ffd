"""The workers of a run, as one of them sees it.

Signs of life that another thread can read, at the cost of an addition for each batch.
"""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

import torch
import torch.distributed as dist

from orchestrator.events import Event, WorkerInfo

Value = TypeVar("Value")


class Heartbeat:
    """Enter it for as long as batches are expected."""

    def __init__(self) -> None:
        self.step = self.beats = 0
        self.excuse: str | None = "starting"
        """What this rank is doing that may take any time, if anything."""
        self.is_evaluating = False
        self.ended_on_a_batch = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.excuse, self.ended_on_a_batch = "saving for the last time", self.excuse is None

    def beat(self) -> None:
        """A batch is at hand. From the first on, the next is expected soon."""
        self.beats += 1
        self.excuse = None

    @contextmanager
    def excused(self, doing: str) -> Iterator[None]:
        self.excuse = doing
        yield
        self.beat()


class DriverLink(Protocol):
    """Whoever started the loop. Only rank 0 talks to it."""

    def report(self, event: Event) -> None: ...

    def stop_requested(self) -> bool: ...


@dataclass(frozen=True)
class World:
    """With more than one worker, torch's default process group must be up."""

    rank: int
    size: int
    device: torch.device
    device_name: str = "CPU"
    group: str = "no process group"
    heartbeat: Heartbeat = field(default_factory=Heartbeat, compare=False)

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    @property
    def may_wait(self) -> bool:
        """Whether reading a tensor is free. On a GPU it would drain the queue of work."""
        return self.device.type == "cpu"

    @property
    def worker(self) -> WorkerInfo:
        return WorkerInfo(self.rank, socket.gethostname(), os.getpid(), self.device_name)

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Add up over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def any(self, is_so: bool = False) -> bool:
        """Whether it is so on any rank. It returns once all have got here."""
        return bool(self.sum(torch.tensor(int(is_so), device=self.device))) if self.size > 1 else is_so

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        """Overwrite the tensor with rank 0's."""
        if self.size > 1:
            dist.broadcast(tensor, src=0)
        return tensor

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value on rank 0, and nothing on the others."""
        if self.size == 1:
            return [value]
        values = [value] * self.size if self.is_rank_zero else []
        dist.gather_object(value, values or None, dst=0)
        return values

    def all_gather_object(self, value: Value) -> list[Value]:
        """Every rank's value on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast_object(self, value: Value) -> Value:
        """Rank 0's value on every rank."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0)
        return box[0]
