"""Tokenized rows as memory-mapped files, and the datasets that are made of them."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from orchestrator.config.data import DataConfig
from orchestrator.data.cache import cache_folder
from orchestrator.data.mixture import Mixture
from orchestrator.data.progress import Progress
from orchestrator.data.sampler import Indices
from orchestrator.data.scratch import CHUNK_LENGTH, IN_MEMORY, Scratch
from orchestrator.data.splits import held_out_fractions, source_name_of, split_rows
from orchestrator.tasks.huggingface.batches import Example
from orchestrator.tasks.huggingface.encoding import EncodedRow

_ARRAYS = {"tokens": "<i4", "marks": "u1", "ends": "<i8", "codes": "<i4", "boundaries": "<i4"}
_MANY_ROWS = 1 << 20  # from which an array with a number for each is kept in a file


class RowStats(BaseModel):
    """Counts over a file's tokenized rows, stored beside them."""

    rows: int = 0
    tokens: int = 0
    scored: int = 0
    longest: int = 0
    largest_token: int = 0
    cut: int = 0
    lost: int = 0
    """The tokens that the cut rows lose."""
    blank: int = 0
    first_blank: str = ""
    documents: int = 0
    text_bytes: int = 0
    """This and `documents` are counted where the rows are windows of raw text."""
    labels: list[str] = []
    """The label that each code stands for."""
    notes: list[str] = []
    warnings: list[str] = []
    checksum: str = ""


class RowWriter:
    """Appends rows to the files of a folder."""

    def __init__(self, files: Mapping[str, BinaryIO], title: str) -> None:
        self.summary, self._files, self._progress = RowStats(), files, Progress(title, "rows")

    @classmethod
    @contextmanager
    def into(cls, folder: Path, title: str) -> Iterator["RowWriter"]:
        with ExitStack() as stack:
            yield (writer := cls({name: stack.enter_context((folder / name).open("wb")) for name in _ARRAYS}, title))
        (folder / "summary.json").write_text(writer.summary.model_dump_json(), encoding="utf-8")

    def add(self, row: EncodedRow, code: int = 0) -> None:
        summary = self.summary
        summary.rows += 1
        summary.tokens += len(row.tokens)
        summary.scored += sum(row.marks)
        summary.longest = max(summary.longest, row.boundary, len(row.tokens) - row.boundary)
        summary.largest_token = max(summary.largest_token, *row.tokens)
        summary.cut += row.lost > 0
        summary.lost += row.lost
        summary.blank += row.is_blank
        values = (row.tokens, row.marks, summary.tokens, code, row.boundary)
        for (name, kind), value in zip(_ARRAYS.items(), values, strict=True):
            self._files[name].write(np.asarray(value, kind).tobytes())
        self._progress.advance(1)


@dataclass(frozen=True)
class TokenizedRows:
    """The memory-mapped arrays of one cache entry."""

    summary: RowStats
    tokens: NDArray[np.int32]
    marks: NDArray[np.uint8]
    ends: Indices
    codes: NDArray[np.int32]
    boundaries: NDArray[np.int32]

    @classmethod
    def at(cls, folder: Path) -> "TokenizedRows":
        arrays: dict[str, Any] = {name: np.memmap(folder / name, kind, "r") for name, kind in _ARRAYS.items()}
        return cls(RowStats.model_validate_json((folder / "summary.json").read_bytes()), **arrays)


@dataclass(frozen=True)
class TokenizedSplit:
    """A dataset of some of the rows."""

    rows: TokenizedRows
    class_of_code: Indices
    chosen: Indices | range
    """Row indices. Past the last row they wrap around, so that a sample can stand in for a whole file."""

    def __len__(self) -> int:
        return len(self.chosen)

    def __getitem__(self, index: int) -> Example:
        rows = self.rows
        row = self.chosen[index] % len(rows.ends)
        span = slice(rows.ends[row - 1] if row else 0, rows.ends[row])
        label, boundary = int(self.class_of_code[rows.codes[row]]), int(rows.boundaries[row])
        return Example(rows.tokens[span], rows.marks[span], label, boundary)

    def lengths_in_chunks(self) -> Iterator[Indices]:
        """Each example's number of tokens, without reading any."""
        ends = self.rows.ends
        for start in range(0, len(self), CHUNK_LENGTH):
            rows = np.asarray(self.chosen[start : start + CHUNK_LENGTH]) % len(ends)
            yield ends[rows] - np.where(rows > 0, ends[rows - 1], 0)

    def labels_in_chunks(self) -> Iterator[Indices]:
        for start in range(0, len(self), CHUNK_LENGTH):
            yield self.class_of_code[self.rows.codes.take(self.chosen[start : start + CHUNK_LENGTH], mode="wrap")]

    def divide(self, data: DataConfig, seed: int) -> dict[str, "TokenizedSplit"]:
        """Divide the rows of `data.train` between training and the splits that are given as fractions."""
        if not (fractions := held_out_fractions(data)):
            return {"train": self}
        if len(self) > len(self.rows.ends):  # a sample's splits need only their sizes
            sizes = {split: max(1, round(fraction * len(self))) for split, fraction in fractions.items()}
            sizes["train"] = len(self) - sum(sizes.values())
            return {split: replace(self, chosen=range(size)) for split, size in sizes.items()}
        scratch = _scratch(data, len(self))
        classes = self.class_of_code.take(self.rows.codes, out=scratch.empty(len(self), np.int64), mode="clip")
        return {
            split: replace(self, chosen=rows) for split, rows in split_rows(classes, fractions, seed, scratch).items()
        }


def divide_training_rows(wholes: Mapping[str, TokenizedSplit], data: DataConfig, seed: int) -> dict[str, Any]:
    """The splits that come from `data.train`. `wholes` has the rows under each of its keys of `locations_of`."""
    if "train" in wholes:
        return wholes["train"].divide(data, seed)
    divided = {source_name_of(key): whole.divide(data, seed) for key, whole in wholes.items()}
    splits = {
        split: {name: own[split] for name, own in divided.items()} for split in ("train", *held_out_fractions(data))
    }
    return {**splits, "train": Mixture(splits["train"], data)}


def parts_of(dataset: TokenizedSplit | Mixture) -> list[tuple[str, TokenizedSplit, float]]:
    """Each source's name, its rows, and its fraction of the examples drawn."""
    if isinstance(dataset, Mixture):
        return [(name, part, dataset.fractions[name]) for name, part in dataset.parts.items()]
    return [("", dataset, 1.0)]


def lengths_of(dataset: TokenizedSplit | Mixture, data: DataConfig) -> Indices:
    lengths, done = _scratch(data, len(dataset)).empty(len(dataset), np.int64), 0
    for _, part, _ in parts_of(dataset):
        for chunk in part.lengths_in_chunks():
            lengths[done : (done := done + len(chunk))] = chunk
    return lengths


def _scratch(data: DataConfig, rows: int) -> Scratch:
    return Scratch(cache_folder(data)) if rows > _MANY_ROWS and cache_folder(data).is_dir() else IN_MEMORY
