"""One rank's view of the run: its collectives, its heartbeat, and its link to the driver."""

import os
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Protocol, TypeVar

import torch
import torch.distributed as dist

from orchestrator import compat
from orchestrator.engine.heartbeat import Heartbeat as Heartbeat
from orchestrator.events import Event, WorkerInfo
from orchestrator.shards import as_bytes, as_integers, local

Value = TypeVar("Value")

COLLECTIVE_TIMEOUT = timedelta(hours=1)
"""The other ranks wait in a collective while rank 0 saves. NCCL would allow 10 minutes."""

_PIECE = 1 << 22  # numbers cast to int64 at a time


class DriverLink(Protocol):
    """The connection to whoever started the loop. Only rank 0 reports to it."""

    def report(self, event: Event) -> None: ...

    def stop_requested(self) -> bool: ...


def checksum(tensor: torch.Tensor) -> int:
    """The sum of a tensor's bits, taken as integers, and of their squares.

    Unlike a sum of floats, it is the same in any order. Without the squares, a shift of all numbers could cancel out.
    """
    tensor = local(tensor)
    values = tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_sparse().coalesce().values()
    try:
        bits = as_integers(values.resolve_conj().contiguous())
        sums = [part.sum(dtype=torch.int64) for piece in bits.split(_PIECE) for part in (piece, piece * piece)]
        return int(torch.stack(sums).sum())
    except RuntimeError:  # a quantised tensor may have no bits to show
        return 0


def start_swap(own: torch.Tensor, into: torch.Tensor) -> dist.Work:
    """Of two ranks, have each receive the other's flat tensor."""
    sizes = [len(own) * (rank != dist.get_rank()) for rank in range(2)]
    work: dist.Work = dist.all_to_all_single(into, own, sizes, sizes, async_op=True)
    return work


@dataclass(frozen=True)
class World:
    """A rank, its device and its collectives. With more than one worker, torch's default process group must be up."""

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

    def nodes(self) -> list[list[int]]:
        """The ranks on each host. Every rank calls this."""
        hosts = self.all_gather_object(self.worker.host)
        return [[rank for rank, its in enumerate(hosts) if its == host] for host in dict.fromkeys(hosts)]

    def equal_nodes(self) -> list[list[int]]:
        """The ranks on each host, if there are several hosts with the same number above one. Otherwise empty."""
        first, *others = nodes = self.nodes()
        return nodes if others and len(first) > 1 and all(len(other) == len(first) for other in others) else []

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """Add up over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def any(self, flag: bool) -> bool:
        """Logical OR over all ranks."""
        return bool(self.all_reduce(torch.tensor(int(flag), device=self.device))) if self.size > 1 else flag

    def barrier(self) -> None:
        self.any(False)

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        """Overwrite the tensor with rank 0's."""
        if self.size > 1:
            dense = (own := tensor.detach()).resolve_conj().contiguous()
            dist.broadcast(as_bytes(dense), src=0)
            if dense is not own:
                own.copy_(dense)
        return tensor

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value on rank 0, and nothing on the others."""
        if self.size == 1:
            return [value]
        values = [value] * self.size if self.is_rank_zero else []
        dist.gather_object(value, values or None, dst=0)
        return values

    def all_gather_object(self, value: Value, group: dist.ProcessGroup | None = None) -> list[Value]:
        """Every rank's value on every rank. A `group` must have all ranks."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group)
        return values

    def broadcast_object(self, value: Value) -> Value:
        """Rank 0's value on every rank."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0)
        return box[0]


Alone = Callable[[], AbstractContextManager[object]]


def as_only_rank(world: World) -> Alone:
    """A context in which torch.distributed shows a world of this rank alone. Every rank calls this.

    In it, a collective in the task's code, such as those of torchmetrics, needs no other rank.
    """
    if world.size == 1:
        return nullcontext
    group = dist.new_group([world.rank], backend="gloo", use_local_synchronization=True)
    return lambda: compat.as_default_group(group)
