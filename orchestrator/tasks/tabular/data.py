"""From a table's cells to the tensors that training reads.

The table at a location, and its examples: in memory if it is small, and otherwise mapped from the cache.

Noticing the row of totals or averages that a spreadsheet has below its data, which would be an example.

The examples of a labelled table, under columns that are fitted already.
"""

import os
import sqlite3
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from orchestrator.config.data import DataConfig
from orchestrator.data.cache import IN_MEMORY, CacheEntry, Progress, Scratch, cache_folder, fingerprint, log, stretches
from orchestrator.data.files import find_files, stored_size
from orchestrator.data.sampler import Indices
from orchestrator.data.splits import shares_of, split_rows
from orchestrator.data.tables import IN_FOLDERS, Table, read_table
from orchestrator.errors import InputError
from orchestrator.tasks.builtin import ChangedData
from orchestrator.tasks.tabular.columns import ClassColumn, Columns, Fitted, NumberColumn, Reader, read_target
from orchestrator.tasks.tabular.model import NumberInputs, Scaling

Batch = tuple[Tensor, Tensor, Tensor]

_LAST_ROWS, _MIN_ROWS = 6, 3
_WORDS = {
    *("total", "totals", "grand total", "sum", "average", "avg", "mean"),
    *("summe", "gesamt", "mittelwert", "moyenne", "totale", "totaal", "promedio", "合計", "合计", "итого"),
}

LARGEST_IN_MEMORY = 1 << 22  # bytes of files, which take about a second to read
_LAYOUT_VERSION = 2  # of the cache: raise it when the same files would be fitted, encoded or stored otherwise


@dataclass(frozen=True)
class Examples:
    """Rows that are standardised already: once, and before a cast to float32 can cost them precision."""

    inputs: NDArray[np.float64]
    categories: Indices
    targets: NDArray[Any]
    rows: Indices | None = None
    """Those that are in this split, if not all."""

    @classmethod
    def of(cls, table: Table, columns: Columns, targets: NDArray[Any], scratch: Scratch) -> Self:
        """`targets` has each row's class number, or its amount in the column's own units."""
        standardise, size = NumberInputs(columns.numbers), len(table)
        examples = cls(
            scratch.empty((size, standardise.width), np.float64, "inputs"),
            scratch.empty((size, len(columns.categories)), np.int64, "categories"),
            scratch.empty(size, targets.dtype, "targets"),
        )
        scaling = Scaling([columns.target]) if isinstance(columns.target, NumberColumn) else None
        progress = Progress("Encoding the table", "rows")
        for rows, piece in table.pieces():
            numbers = np.empty((len(columns.numbers), len(piece)), np.float64)
            for place, column in enumerate(columns.numbers):
                numbers[place] = piece.numbers(column.name, unit=column.unit)
            examples.inputs[rows] = standardise(torch.from_numpy(numbers.T)).numpy()
            for place, category in enumerate(columns.categories):
                examples.categories[rows, place] = piece.labels(category.name).places_in(category.categories) + 1
            examples.targets[rows] = scaling(torch.from_numpy(targets[rows])).numpy() if scaling else targets[rows]
            progress.advance(len(piece))
        return examples

    def __len__(self) -> int:
        return len(self.targets if self.rows is None else self.rows)

    def __getitem__(self, index: int) -> Batch:
        inputs, categories, targets = self.__getitems__([index])
        return inputs[0], categories[0], targets[0]

    def __getitems__(self, indices: Sequence[int] | Indices) -> Batch:
        rows = np.asarray(indices, np.int64) if self.rows is None else self.rows.take(indices)
        return (
            torch.from_numpy(self.inputs.take(rows, axis=0)),
            torch.from_numpy(self.categories.take(rows, axis=0)),
            torch.from_numpy(self.targets.take(rows)),
        )

    def subset(self, rows: Indices) -> Self:
        return replace(self, rows=rows)

    def unknown_categories(self) -> Indices:
        """For each category column, the number of rows whose category the model lacks."""
        if self.rows is None:
            counts = [np.count_nonzero(part == 0, axis=0) for part in stretches(self.categories)]
        else:
            columns = self.categories.T
            counts = [np.array([(column[rows] == 0).sum() for column in columns]) for rows in stretches(self.rows)]
        return np.asarray(np.sum(counts, axis=0), np.int64)

    def checksum(self) -> int:
        """Of all the table's rows. Run folders hold it, so its definition must never change."""
        checksum = 0
        for array in (self.inputs, self.categories, self.targets):
            checksum = zlib.crc32(array.ravel().data, checksum)
        return checksum


def refuse_footers(table: Table) -> None:
    """A word such as Total is not enough, as it may be a company or a grade."""
    for file in table.by_file():
        *_, (span, last) = file.pieces()
        for name, row in _headed_rows(last):
            others = [other for other in last.names if other != name]
            if span.start + row >= _MIN_ROWS and _sums_up(file, others, span.start + row):
                word = last.values(name)[row].strip()
                raise last.error(name, row, f"has {word!r}, and this row sums up those above. Remove it.")


def _headed_rows(piece: Table) -> list[tuple[str, int]]:
    """The last rows that have one of the words, in a column that has it nowhere else."""
    found = []
    for name, cells in piece.last_texts(_LAST_ROWS).items():
        for row, cell in enumerate(cells, len(piece) - len(cells)):
            if cell and cell.strip(" :").casefold() in _WORDS and piece.values(name).count(cell) == 1:
                found.append((name, row))
    return sorted(found, key=lambda place: place[1])


def _sums_up(file: Table, names: list[str], row: int) -> bool:
    """Whether at least half of its numbers are the sum or the mean of the column above."""
    verdicts = []
    for name in names:
        with suppress(InputError):  # not numbers
            numbers = file.numbers(name)
            above = numbers[:row][~np.isnan(numbers[:row])]
            if len(above) and np.ptp(above) and not np.isnan(numbers[row]):
                verdicts.append(any(_shows(numbers[row], figure) for figure in (above.sum(), above.mean())))
    return bool(verdicts) and 2 * sum(verdicts) >= len(verdicts)


def _shows(shown: float, figure: float) -> bool:
    """A sheet saves a figure rounded. A small whole number would too often match by chance."""
    rounded = [round(figure, places) for places in range(0 if abs(figure) >= 100 else 1, 7)]
    return bool(np.isclose([figure, *rounded], shown, rtol=1e-6, atol=0).any())


class Encoded(NamedTuple):
    examples: Examples
    checksum: int
    rows: dict[str, Indices]
    """Those of each split, where the table is shared out."""

    def splits(self) -> dict[str, Examples]:
        return {split: self.examples.subset(rows) for split, rows in self.rows.items()}


class Location:
    def __init__(self, data: DataConfig, location: str) -> None:
        self._data, self._location = data, location
        self._files, _ = find_files(location, IN_FOLDERS)
        self.is_cached = sum(map(stored_size, self._files)) > LARGEST_IN_MEMORY
        if self.is_cached and _lacks_a_cache(data):
            log(f"{cache_folder(data)} is not writable, so {location} is held in memory. Set data.cache to avoid that.")
            self.is_cached = False

    @cached_property
    def key(self) -> Any:
        """All that decides what is read."""
        settings = self._data.model_dump(mode="json", exclude={"train", "validation", "test", "cache"})
        return [_LAYOUT_VERSION, self._location, fingerprint(self._files), settings]

    @contextmanager
    def opened(self, scratch: Scratch) -> Iterator[Reader]:
        if self.is_cached:
            log(f"Preparing {self._location} in {scratch.folder and scratch.folder.parent}. Later runs reuse it.")
        with tempfile.TemporaryFile(dir=scratch.folder) if self.is_cached else nullcontext() as parking:
            table = read_table(self._location, self._data, [self._data.target or ""], parking)
            refuse_footers(table)
            yield Reader(table, scratch if self.is_cached else IN_MEMORY, Progress("Studying the columns", "cells"))

    def encoded(self, columns: Columns, dealing: Any, encode: Callable[[Scratch], Encoded]) -> Encoded:
        """What `encode` returns, unless it is cached. `dealing` is JSON that decides the rows of the splits."""
        if not self.is_cached:
            return encode(IN_MEMORY)
        key = [self.key, columns.model_dump(mode="json"), dealing]
        return _load(built(self._data, "table", key, lambda folder: _save(encode(Scratch(folder)), folder)))


def built(data: DataConfig, kind: str, key: Any, build: Callable[[Path], None]) -> Path:
    try:
        return CacheEntry(data, kind, key).built(build)
    except sqlite3.OperationalError as error:
        raise InputError(f"Counting a column's labels failed: {error}. Set TMPDIR to a folder with room.") from None


def _lacks_a_cache(data: DataConfig) -> bool:
    """A config that never asked for a cache must also run with a read-only home folder."""
    if data.cache or os.environ.get("ORCHESTRATOR_CACHE"):
        return False
    folder = cache_folder(data).absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
    return not (nearest.is_dir() and os.access(nearest, os.W_OK))


def _save(encoded: Encoded, folder: Path) -> None:
    """The examples are in the folder already."""
    (folder / "checksum").write_text(str(encoded.checksum))
    for split, rows in encoded.rows.items():
        np.save(folder / f"{split}.rows.npy", rows)


def _load(folder: Path) -> Encoded:
    def mapped(path: Path) -> Any:
        return np.asarray(np.load(path, mmap_mode="r"))  # a plain array, since indexing a memmap is slower

    try:
        examples = Examples(*(mapped(folder / f"{name}.npy") for name in ("inputs", "categories", "targets")))
        rows = {path.name.split(".")[0]: mapped(path) for path in folder.glob("*.rows.npy")}
        return Encoded(examples, int((folder / "checksum").read_text()), rows)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"The cached table in {folder} is damaged: {error}. Delete that folder.") from None


def deal_rows(reader: Reader, classes: ClassColumn | None, data: DataConfig, seed: int) -> dict[str, Indices]:
    """Share the rows of `data.train` out among the splits."""
    strata = read_target(reader, classes) if classes else np.broadcast_to(np.int64(0), len(reader.table))
    return split_rows(strata, shares_of(data), seed, reader.scratch)


def encode(reader: Reader, columns: Columns, rows: dict[str, Indices], scratch: Scratch) -> Encoded:
    examples = Examples.of(reader.table, columns, read_target(reader, columns.target), scratch)
    return Encoded(examples, examples.checksum(), rows)


def encoded_at(path: str, data: DataConfig, columns: Columns) -> Encoded:
    location = Location(data, path)

    def read(scratch: Scratch) -> Encoded:
        with location.opened(scratch) as reader:
            return encode(reader, columns, {}, scratch)

    return location.encoded(columns, None, read)


def splits_of_train(data: DataConfig, fitted: Fitted, seed: int) -> dict[str, Examples]:
    location, columns = Location(data, str(data.train)), fitted.columns

    def unchanged(encoded: Encoded) -> Encoded:
        if encoded.checksum != fitted.checksum:
            raise ChangedData("rows", str(data.train), "train")
        return encoded

    def read(scratch: Scratch) -> Encoded:
        with location.opened(scratch) as reader:
            encoded = unchanged(encode(reader, columns, {}, scratch))
            classes = columns.target if isinstance(columns.target, ClassColumn) else None
            return encoded._replace(rows=deal_rows(reader, classes, data, seed))

    return unchanged(location.encoded(columns, [shares_of(data), seed], read)).splits()
