"""safetensors files that are written a tensor at a time, and read by ranges of rows, on a disk or in a bucket.

A tensor may be spread over several files. Each one's metadata then has the first row and whole shape of its shard.
The library itself wants all tensors in memory at once, and a local file.
"""

import json
import math
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save
from torch import Tensor

from orchestrator.compat import map_leaves
from orchestrator.shards import Shard, as_bytes
from orchestrator.storage.paths import BLOCK_BYTES, StoragePath
from orchestrator.store.formats import DamagedFile
from orchestrator.store.packing import PACKED, is_held, is_plain, pack, unpack

_SIZE_BYTES = 8  # before the header, whose own length is also a multiple of it
_SHARDS = "shards"


class _Piece(NamedTuple):
    file: StoragePath
    offset: int
    rows: range


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in one or more files. Slicing it reads those rows."""

    shape: torch.Size
    dtype: torch.dtype
    is_sharded: bool
    pieces: list[_Piece] = field(default_factory=list)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0] if self.shape else 1

    def __getitem__(self, rows: slice) -> Tensor:
        wanted, size = range(len(self))[rows], _row_bytes(self)
        tensor = torch.empty(len(wanted), *self.shape[1:], dtype=self.dtype)
        memory, found = as_bytes(tensor).numpy().data, 0
        for file, offset, held in self.pieces:
            start, stop = max(wanted.start, held.start), min(wanted.stop, held.stop)
            if start < stop:
                part = memory[(start - wanted.start) * size : (stop - wanted.start) * size]
                found += file.read_into(part, offset + (start - held.start) * size)
        if found != len(memory):
            raise DamagedFile(f"{self.pieces[0].file} is cut short, or a file beside it is missing")
        return tensor

    def read(self) -> Tensor:
        return self[:].reshape(self.shape)


def read_stored(tree: Any) -> Any:
    """The same nesting, with each `StoredTensor` read whole."""
    return map_leaves(StoredTensor, StoredTensor.read, tree)


@dataclass(frozen=True)
class TensorFiles:
    values: dict[str, Any]
    """Each is a `StoredTensor`, or what had to be packed."""
    metadata: dict[str, str]


def open_tensors(files: Iterable[StoragePath]) -> TensorFiles:
    """Read the files' headers."""
    values: dict[str, Any] = {}
    metadata: dict[str, str] = {}
    for file in files:
        header, start = _read_header(file)
        metadata |= (own := header.pop("__metadata__", {}))
        shards = json.loads(own.get(_SHARDS, "{}"))
        for key, entry in header.items():
            first_row, shape = shards.get(key, (0, entry["shape"]))
            stored = values.setdefault(key, StoredTensor(torch.Size(shape), _dtypes()[entry["dtype"]], key in shards))
            rows = range(first_row, first_row + (entry["shape"] or [1])[0])
            stored.pieces.append(_Piece(file, start + entry["data_offsets"][0], rows))
        if PACKED in values:
            values |= unpack({PACKED: values.pop(PACKED).read()}, file)
    return TensorFiles(values, metadata)


def write_tensors(values: Mapping[str, Any], path: Path, metadata: Mapping[str, str]) -> dict[str, int]:
    """Write tensors, `Shard`s and `StoredTensor`s as safetensors itself would. Return the file's size and CRC-32."""
    shards = {key: one for key, one in values.items() if isinstance(one, Shard)}
    values = {**values, **{key: one.rows for key, one in shards.items()}}
    tensors = {key: one for key, one in values.items() if isinstance(one, StoredTensor) or is_plain(one)}
    tensors |= pack({key: one for key, one in values.items() if key not in tensors})
    if places := {key: one[1:] for key, one in shards.items() if key in tensors}:
        metadata = {**metadata, _SHARDS: json.dumps(places)}
    names = {dtype: name for name, dtype in _dtypes().items()}
    order = list(names)
    header: dict[str, Any] = {"__metadata__": dict(sorted(metadata.items()))}
    keys, size = sorted(tensors, key=lambda key: (order.index(tensors[key].dtype), key)), 0
    for key in keys:
        shape, dtype = tensors[key].shape, tensors[key].dtype
        start, size = size, size + math.prod(shape) * dtype.itemsize
        header[key] = {"dtype": names[dtype], "shape": list(shape), "data_offsets": [start, size]}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % _SIZE_BYTES)
    with path.open("wb") as file:
        file.write(beginning := len(text).to_bytes(_SIZE_BYTES, "little") + text)
        checksum = zlib.crc32(beginning)
        for block in (block for key in keys for block in _blocks(tensors[key])):
            file.write(block)
            checksum = zlib.crc32(block, checksum)
    return {"bytes": len(beginning) + size, "crc32": checksum}


def _blocks(tensor: Tensor | StoredTensor) -> Iterable[memoryview]:
    rows = torch.atleast_1d(tensor.detach()) if isinstance(tensor, Tensor) else tensor
    step = max(BLOCK_BYTES // max(_row_bytes(rows), 1), 1)
    for start in range(0, len(rows), step):
        yield as_bytes(rows[start : start + step].cpu().resolve_conj().contiguous()).numpy().data


def _row_bytes(tensor: Tensor | StoredTensor) -> int:
    return math.prod(tensor.shape[1:]) * tensor.dtype.itemsize


def _read_header(file: StoragePath) -> tuple[dict[str, Any], int]:
    """The header, and where the tensors' bytes begin."""
    file.read_into(memoryview(length := bytearray(_SIZE_BYTES)), 0)
    size, whole = int.from_bytes(length, "little"), file.size()
    file.read_into(memoryview(text := bytearray(min(size, whole))), _SIZE_BYTES)
    with suppress(ValueError, TypeError, AttributeError):
        header = json.loads(text)
        if _SIZE_BYTES + size + max((one.get("data_offsets", [0])[-1] for one in header.values()), default=0) == whole:
            return header, _SIZE_BYTES + size
    raise DamagedFile(f"{file} is cut short or damaged")


@cache
def _dtypes() -> dict[str, torch.dtype]:
    """The types by safetensors' names for them, in the order in which it lays tensors out."""
    held = {str(one): one for one in vars(torch).values() if isinstance(one, torch.dtype) and is_held(one)}
    file = save({name: torch.zeros(16, dtype=torch.uint8).view(dtype) for name, dtype in held.items()})
    header = json.loads(file[_SIZE_BYTES:][: int.from_bytes(file[:_SIZE_BYTES], "little")])
    return {entry["dtype"]: held[name] for name, entry in header.items()}
