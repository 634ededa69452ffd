"""The part of a tensor that a rank holds, as rows or as raw memory.

FSDP cuts each weight along its first dimension, so a rank's shard is a range of rows.
"""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from orchestrator.maths.batching import ceil_divide


class Shard(NamedTuple):
    """What one rank saves of a tensor."""

    rows: Tensor | None
    """None where other ranks save all of it."""
    first_row: int
    whole_shape: tuple[int, ...]


def is_sharded(value: object) -> bool:
    """Whether it is a DTensor. Importing that class takes a second, which only a sharded run should pay."""
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local(tensor: Any) -> Tensor:
    """The rows that this rank holds, which share their memory with the tensor. Of a plain one, that is all."""
    if not is_sharded(tensor):
        return tensor  # type: ignore[no-any-return]
    with torch.no_grad():
        return tensor.to_local()  # type: ignore[no-any-return]


def own_rows(mesh: Any, rows: int) -> slice:
    """The range of a tensor's rows that this rank holds. The mesh's last dimension is the one that shards."""
    each = ceil_divide(rows, mesh.size(-1))
    start = min(mesh.get_coordinate()[-1] * each, rows)
    return slice(start, min(start + each, rows))


def is_first_replica(mesh: Any) -> bool:
    """Whether this rank's rows are the ones that count and are saved, where each node has all shards."""
    return not any(mesh.get_coordinate()[:-1])


def shard_of(sharded: Any, rows: Tensor | None = None) -> Shard:
    """This rank's shard of a DTensor, or of a tensor like it of which it has these `rows`."""
    mesh, rows = sharded.device_mesh, local(sharded) if rows is None else rows
    return Shard(rows if is_first_replica(mesh) else None, own_rows(mesh, len(sharded)).start, tuple(sharded.shape))


def sharded_like(like: Any, whole: Any) -> Tensor:
    """A DTensor on the mesh of `like`. Only this rank's rows of `whole`, which may lie in a file, are read."""
    shape = torch.Size(whole.shape)
    rows = whole[own_rows(like.device_mesh, shape[0])].to(like.device, copy=isinstance(whole, Tensor))
    stride = torch.empty(shape, device="meta").stride()
    return type(like).from_local(rows, like.device_mesh, like.placements, shape=shape, stride=stride)  # type: ignore[no-any-return]


def as_bytes(contiguous: Tensor) -> Tensor:
    """A flat view of a contiguous tensor's bytes, which gloo, NCCL and NumPy take whatever its type."""
    return _flat(contiguous).view(torch.uint8)


def as_integers(contiguous: Tensor) -> Tensor:
    """A flat view of a contiguous tensor's bits, as integers of up to 32 bits. Stored checksums depend on the types."""
    return _flat(contiguous).view({1: torch.uint8, 2: torch.int16}.get(contiguous.itemsize, torch.int32))


def _flat(contiguous: Tensor) -> Tensor:
    return contiguous.as_strided((contiguous.numel(),), (1,))  # `view` would keep a lone number's stride
