"""A model's gradients in flat memory, cut into buckets that the ranks share in equal slices."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from orchestrator import compat
from orchestrator.maths.batching import ceil_divide

_ALIGNMENT = 64  # numbers. A kernel then takes the same path as for a tensor with memory of its own
# Four buckets are held beside the gradients, so a model has many. Smaller ones would cost more in latency.
_MIN_BUCKETS, _MIN_BUCKET_BYTES, _MAX_BUCKET_BYTES = 16, 4 << 20, 25 << 20


class Piece(NamedTuple):
    """The part of one tensor that lies in one bucket."""

    tensor: int
    in_tensor: slice | None
    """None for the whole of it."""
    in_bucket: slice
    dimensions: list[int] | None
    """In the order in which they lie in memory, unless that is their own."""
    is_last: bool


@dataclass
class Bucket:
    total: Tensor
    """Its part of the flat memory."""
    pieces: list[Piece] = field(default_factory=list)
    _places: dict[int, list[Tensor]] = field(default_factory=dict)

    def pack(self, gradients: Sequence[Tensor | None], into: Tensor) -> None:
        """Copy each piece from its gradient. A missing one is -0.0, which unlike 0.0 leaves every sum as it is."""
        if (address := into.data_ptr()) not in self._places:
            self._places[address] = [into[piece.in_bucket] for piece in self.pieces]
        places, sources = [], []
        for piece, place, gradient in zip(self.pieces, self._places[address], gradients, strict=True):
            if gradient is None:
                place.zero_().neg_()
                continue
            flat = (gradient.permute(piece.dimensions) if piece.dimensions else gradient).reshape(-1)
            places.append(place)
            sources.append(flat[piece.in_tensor] if piece.in_tensor else flat)
        if places:
            compat.copy_all(places, sources)


class FlatGradients:
    """Memory for a gradient of each of these tensors, of which the last always ends the last bucket.

    A large tensor spans several buckets. No sum depends on the order of the tensors or on where the buckets are cut.
    """

    def __init__(self, tensors: Sequence[Tensor], workers: int) -> None:
        self._tensors, self._workers = tensors, workers
        wanted = sum(tensor.nbytes for tensor in tensors) // _MIN_BUCKETS
        self._bucket_bytes = min(max(wanted, _MIN_BUCKET_BYTES), _MAX_BUCKET_BYTES)
        sizes = dict.fromkeys(reversed(dict.fromkeys(tensor.dtype for tensor in reversed(tensors))), 0)
        for tensor in tensors:
            sizes[tensor.dtype] += _aligned(tensor.numel())
        self._memory = {
            dtype: tensors[-1].new_zeros(_rounded_up(size, workers * _ALIGNMENT), dtype=dtype)
            for dtype, size in sizes.items()
        }
        self.arrange(range(len(tensors) - 1)[::-1])  # which is about the order of a backward pass

    def arrange(self, first: Sequence[int]) -> None:
        """Lay the tensors out with these at the front, since a bucket cannot be sent before all earlier ones."""
        tensors = self._tensors
        order = dict.fromkeys([*first, *range(len(tensors))])
        self.buckets: list[Bucket] = []
        self.buckets_of: dict[int, range] = {}
        views = {}
        for dtype, memory in self._memory.items():
            size = _rounded_up(self._bucket_bytes // dtype.itemsize, self._workers * _ALIGNMENT)
            before, start = len(self.buckets), 0
            self.buckets += map(Bucket, memory.split(size))
            for index in (index for index in order if tensors[index].dtype == dtype):
                views[index] = self._place(index, memory, start, size, before)
                start += _aligned(tensors[index].numel())
        self.views = [views[index] for index in range(len(tensors))]

    def _place(self, index: int, memory: Tensor, start: int, size: int, before: int) -> Tensor:
        like = torch.empty_like(self._tensors[index], device="meta")
        stop = start + like.numel()
        dimensions = None if like.is_contiguous() else sorted(range(like.ndim), key=like.stride, reverse=True)
        numbers = range(start // size, max(ceil_divide(stop, size), start // size + 1))
        for number in numbers:
            offset = number * size
            low, high = max(start, offset), min(stop, offset + size)
            in_tensor = slice(low - start, high - start) if len(numbers) > 1 else None
            piece = Piece(index, in_tensor, slice(low - offset, high - offset), dimensions, high == stop)
            self.buckets[before + number].pieces.append(piece)
        self.buckets_of[index] = range(before + numbers.start, before + numbers.stop)
        return memory[start:stop].as_strided(like.shape, like.stride())


def _aligned(size: int) -> int:
    return _rounded_up(max(size, 1), _ALIGNMENT)


def _rounded_up(size: int, multiple: int) -> int:
    return ceil_divide(size, multiple) * multiple
