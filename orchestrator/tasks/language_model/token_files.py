"""Streams of token ids in memory-mapped files, and the examples that are cut from them."""

import hashlib
import mmap
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from orchestrator.data.files import reading
from orchestrator.errors import InputError
from orchestrator.storage.paths import StoragePath
from orchestrator.tasks.language_model.model import NO_TARGET

Batch = tuple[Tensor, Tensor]
"""Tokens, and the token after each."""

_HEADER_BYTES = 1024
_WIDTH_BY_MAGIC = {20240520: 2, 20240801: 4}  # llm.c's headers for GPT-2 and for Llama 3
_MAX_MAPPED = 128  # each map holds a file open
# A resume compares the samples, so these can never change.
_SAMPLES, _SAMPLE_BYTES = 64, 1 << 16


@dataclass(frozen=True)
class TokenStream:
    """All the tokens at one location."""

    length: int
    read: Callable[[int, NDArray[np.int64]], None]
    """Fills an array with the tokens from a position on."""
    source: str
    """A phrase for the plan: where the tokens are from, and how sure the length is."""
    checksum: str = ""
    warnings: list[str] = field(default_factory=list)
    width: int | None = None
    """The bytes of one id in the first of its token files."""

    @classmethod
    def placeholder(cls, length: int, source: str) -> "TokenStream":
        """A stream of zeros for a plan, which needs only the length."""
        return cls(length, lambda _, tokens: tokens.fill(0), source)


class Windows:
    """A span of a stream as a dataset. Example i predicts the `context` tokens after position i × `context`."""

    def __init__(self, stream: TokenStream, span: range, context: int, keeps_rest: bool) -> None:
        self._stream, self._stop, self._context = stream, span.stop, context
        self._starts = range(span.start, span.stop - (1 if keeps_rest else context), context)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> Batch:
        tokens, targets = self.__getitems__([index])
        return tokens[0], targets[0]

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        rows = np.full((len(indices), self._context + 1), NO_TARGET, np.int64)
        for row, index in zip(rows, indices, strict=True):
            start = self._starts[index]
            self._stream.read(start, row[: self._stop - start])
        return torch.from_numpy(rows[:, :-1].clip(min=0)), torch.from_numpy(rows[:, 1:].copy())


@dataclass(frozen=True)
class Shard:
    """One file of token ids."""

    path: str
    offset: int
    width: int
    """The bytes of one id."""
    length: int


def narrowest_width(vocabulary_size: int) -> int:
    return 2 if vocabulary_size <= 1 << 16 else 4


class Shards:
    """The ids of several files, one after another."""

    def __init__(self, shards: Sequence[Shard], vocabulary_size: int) -> None:
        self._shards, self._vocabulary_size = shards, vocabulary_size
        *self._starts, self.length = accumulate((shard.length for shard in shards), initial=0)
        self._mapped = lru_cache(_MAX_MAPPED)(_map)

    def read(self, position: int, tokens: NDArray[np.int64]) -> None:
        while len(tokens):
            number = bisect_right(self._starts, position) - 1
            shard, start = self._shards[number], position - self._starts[number]
            ids = self._mapped(shard)[start : start + len(tokens)]
            _check_ids(shard, start, ids, self._vocabulary_size)
            tokens[: len(ids)] = ids
            position, tokens = position + len(ids), tokens[len(ids) :]


def open_token_files(files: Sequence[StoragePath], vocabulary_size: int, usual_width: int | None = None) -> TokenStream:
    """Open .bin files as one stream. Only samples are read: to learn the width of the ids, and for the checksum.

    A file that is too short to show its width takes `usual_width`, or else that of the first file.
    """
    shards, digest = [], hashlib.blake2b(digest_size=16)
    for file in files:
        if file.codec or file.bucket:
            problem = "a token file is read in place, so it must be uncompressed and on a mounted disk"
            raise InputError(f"{file.path}: {problem}.")
        with reading(file.path):
            shard, samples = _inspect(file.path, max(_SAMPLES // len(files), 2), vocabulary_size, usual_width)
        usual_width = usual_width or shard.width
        digest.update(str(shard.length).encode())
        for start, sample in samples.items():
            ids = np.frombuffer(sample, f"<u{shard.width}")
            _check_ids(shard, start // shard.width, ids, vocabulary_size)
            digest.update(sample)
        shards.append(shard)
    bits = " and ".join(f"{8 * width}-bit" for width in sorted({shard.width for shard in shards}))
    header = " behind llm.c's header" if any(shard.offset for shard in shards) else ""
    joined = Shards(shards, vocabulary_size)
    source = f"{bits} ids{header}, read in place"
    return TokenStream(joined.length, joined.read, source, digest.hexdigest(), width=shards[0].width)


def _inspect(
    path: str, sample_count: int, vocabulary_size: int, usual_width: int | None
) -> tuple[Shard, dict[int, bytes]]:
    with Path(path).open("rb") as file:
        header = file.read(12)
        magic, stated = (int.from_bytes(header[at : at + 4], "little") for at in (0, 8))
        offset = _HEADER_BYTES if magic in _WIDTH_BY_MAGIC else 0
        size, samples = max(file.seek(0, 2) - offset, 0), {}
        last = max(size - _SAMPLE_BYTES + 7, 0)
        for start in sorted({last * number // (sample_count - 1) // 8 * 8 for number in range(sample_count)}):
            file.seek(offset + start)
            samples[start] = file.read(_SAMPLE_BYTES)
    if header.startswith((b"\x93NUMPY", b"PK\x03\x04")):
        raise InputError(
            f"{path} was written by numpy.save or torch.save. Write the bare ids, with array.tofile(path)."
        )
    width = _WIDTH_BY_MAGIC.get(magic) or _apparent_width(b"".join(samples.values()), vocabulary_size, usual_width)
    if offset and size != stated * width:
        raise InputError(f"{path} holds {size // width:,} tokens, but its header says {stated:,}. Copy it again.")
    if size % width:
        raise InputError(
            f"{path} has {size:,} bytes, which is no whole number of {8 * width}-bit ids. Is it cut short?"
        )
    return Shard(path, offset, width, size // width), samples


def _apparent_width(sample: bytes, vocabulary_size: int, usual: int | None) -> int:
    """The bytes of one id, judged by a sample. Wide ids that are read as narrow ones would pass every other check."""
    for width in (8, 4):
        ids = np.frombuffer(sample, f"<u{width}", len(sample) // width)
        ids = ids[ids > 0]
        is_enough = len(ids) >= 16 or (len(ids) > 0 and width == usual and not len(sample) % width)
        if is_enough and np.mean(ids < max(vocabulary_size, 1 << 16)) > 0.9:
            return width
    return narrowest_width(vocabulary_size)


def _map(shard: Shard) -> NDArray[Any]:
    with reading(shard.path), Path(shard.path).open("rb") as file:
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    pages.madvise(mmap.MADV_RANDOM)  # reading ahead would fetch many times what a shuffled example needs
    return np.frombuffer(pages, f"<u{shard.width}", shard.length, shard.offset)


def _check_ids(shard: Shard, start: int, ids: NDArray[Any], vocabulary_size: int) -> None:
    """Refuse an id outside the vocabulary, which on a GPU would be an assertion that names nothing."""
    if len(ids) and int(ids.max()) >= vocabulary_size:
        at = int(np.argmax(ids >= vocabulary_size))
        raise InputError(
            f"{shard.path}: token {start + at + 1:,}, read as {8 * shard.width} bits, has the id {ids[at]:,}, but the "
            f"vocabulary ends at {vocabulary_size - 1:,}. Set task.options.tokenizer to the one that made the file, "
            "or give task.options.vocabulary_size."
        )
