"""A table's rows as the arrays that training reads: in memory if the table is small, or else mapped from the cache."""

import copy
import json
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
from orchestrator.data import scratch as arrays
from orchestrator.data.cache import CacheEntry, cache_folder, fingerprint
from orchestrator.data.files import find_files, stored_size
from orchestrator.data.progress import Progress, log
from orchestrator.data.sampler import Indices
from orchestrator.data.scratch import IN_MEMORY, Scratch, chunks
from orchestrator.data.splits import held_out_fractions, split_rows
from orchestrator.data.tables import IN_FOLDERS, Conventions, Table, read_table
from orchestrator.errors import InputError
from orchestrator.tasks.builtin import ChangedData
from orchestrator.tasks.tabular.columns import ColumnReader, read_numbers, read_target
from orchestrator.tasks.tabular.drift import Drift
from orchestrator.tasks.tabular.model import NumberInputs, Scaling
from orchestrator.tasks.tabular.state import ClassColumn, NumberColumn, TableColumns, TabularState

Batch = tuple[Tensor, Tensor, Tensor]

MAX_BYTES_IN_MEMORY = 1 << 22  # bytes of files, which take about a second to read
_LAYOUT_VERSION = 3  # of the cache: raise it when the same files would be fitted, encoded or stored otherwise

_FOOTER_ROWS, _MIN_ROWS_ABOVE_FOOTER = 6, 3
_FOOTER_WORDS = {
    *("total", "totals", "grand total", "sum", "average", "avg", "mean"),
    *("summe", "gesamt", "mittelwert", "moyenne", "totale", "totaal", "promedio", "合計", "合计", "итого"),
}


@dataclass(frozen=True)
class EncodedRows:
    """A dataset of encoded rows. They are standardised once, before a cast to float32 can cost them precision."""

    inputs: NDArray[np.float64]
    categories: Indices
    targets: NDArray[Any]
    rows: Indices | None = None
    """The numbers of the rows that are in this split, or None for all."""

    @classmethod
    def of(cls, table: Table, columns: TableColumns, targets: NDArray[Any], scratch: Scratch, drift: Drift) -> Self:
        """Encode a table, and add its inputs to `drift`.

        `targets` has each row's class number, or its amount in the column's own units.
        """
        standardise, size = NumberInputs(columns.numbers), len(table)
        examples = cls(
            scratch.empty((size, standardise.width), np.float64, "inputs"),
            scratch.empty((size, len(columns.categories)), np.int64, "categories"),
            scratch.empty(size, targets.dtype, "targets"),
        )
        scaling = Scaling([columns.target]) if isinstance(columns.target, NumberColumn) else None
        progress = Progress("Encoding the table", "rows")
        for rows, piece in table.pieces():
            numbers = read_numbers(piece, columns.numbers)
            examples.inputs[rows] = standardise(torch.from_numpy(numbers.T)).numpy()
            for place, category in enumerate(columns.categories):
                examples.categories[rows, place] = piece.labels(category.name).places_in(category.categories) + 1
            examples.targets[rows] = scaling(torch.from_numpy(targets[rows])).numpy() if scaling else targets[rows]
            drift.add(numbers, examples.categories[rows])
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

    def unknown_categories(self) -> Indices:
        """For each category column, the number of rows whose category the model lacks."""
        if self.rows is None:
            counts = [np.count_nonzero(part == 0, axis=0) for part in chunks(self.categories)]
        else:
            columns = self.categories.T
            counts = [np.array([(column[rows] == 0).sum() for column in columns]) for rows in chunks(self.rows)]
        return np.asarray(np.sum(counts, axis=0), np.int64)

    def checksum(self) -> int:
        """A CRC of all the table's rows. Run folders hold it, so its definition must never change."""
        checksum = 0
        for array in (self.inputs, self.categories, self.targets):
            checksum = zlib.crc32(array.ravel().data, checksum)
        return checksum


class EncodedTable(NamedTuple):
    """A whole table's examples, and how they divide into splits."""

    examples: EncodedRows
    checksum: int
    rows: dict[str, Indices]
    """The rows of each split. Empty unless the table is `data.train`."""
    warnings: list[str]
    """What may have been misread, and how the rows differ from those that the columns were fitted on."""

    def splits(self) -> dict[str, EncodedRows]:
        return {split: replace(self.examples, rows=rows) for split, rows in self.rows.items()}


class TableSource:
    """The table at a location, which is read through the cache if it is large."""

    def __init__(self, data: DataConfig, location: str, trained: Conventions | None = None) -> None:
        self._data, self._location, self._trained = data, location, trained
        self._files, _ = find_files(location, IN_FOLDERS)
        self.is_cached = sum(map(stored_size, self._files)) > MAX_BYTES_IN_MEMORY
        if self.is_cached and _lacks_a_cache(data):
            log(f"{cache_folder(data)} is not writable, so {location} is held in memory. Set data.cache to avoid that.")
            self.is_cached = False

    def read_with(self, trained: Conventions) -> "TableSource":
        other = copy.copy(self)
        other._trained = trained
        return other

    @cached_property
    def _fingerprint(self) -> str:
        return fingerprint(self._files)

    @property
    def key(self) -> Any:
        """The part of a cache key that covers all that decides what is read."""
        settings = self._data.model_dump(mode="json", exclude={"train", "validation", "test", "cache"})
        trained = self._trained and self._trained.model_dump()
        return [_LAYOUT_VERSION, self._location, self._fingerprint, settings, trained]

    @contextmanager
    def open(self, scratch: Scratch) -> Iterator[ColumnReader]:
        if self.is_cached:
            log(f"Preparing {self._location} in {scratch.folder and scratch.folder.parent}. Later runs reuse it.")
        with tempfile.TemporaryFile(dir=scratch.folder) if self.is_cached else nullcontext() as spool:
            table = read_table(self._location, self._data, [self._data.target or ""], spool, self._trained)
            _refuse_footers(table)
            is_long = self.is_cached and len(table) > arrays.CHUNK_LENGTH  # else a file for each column only takes time
            yield ColumnReader(table, scratch if is_long else IN_MEMORY, Progress("Studying the columns", "cells"))

    def encoded(self, columns: TableColumns, split_key: Any, encode: Callable[[Scratch], EncodedTable]) -> EncodedTable:
        """Call `encode`, or load what it returned before. `split_key` is JSON that decides the rows of the splits."""
        if not self.is_cached:
            return encode(IN_MEMORY)
        key = [self.key, columns.model_dump(mode="json"), split_key]
        return _load(build_cache_entry(self._data, "table", key, lambda folder: _save(encode(Scratch(folder)), folder)))


def build_cache_entry(data: DataConfig, kind: str, key: Any, build: Callable[[Path], None]) -> Path:
    try:
        return CacheEntry(data, kind, key).ensure_built(build)
    except sqlite3.OperationalError as error:
        raise InputError(f"Counting a column's labels failed: {error}. Set TMPDIR to a folder with room.") from None


def _lacks_a_cache(data: DataConfig) -> bool:
    """Whether no cache was asked for and the default cannot be written, as with a read-only home folder."""
    if data.cache or os.environ.get("ORCHESTRATOR_CACHE"):
        return False
    folder = cache_folder(data).absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
    return not (nearest.is_dir() and os.access(nearest, os.W_OK))


def _save(encoded: EncodedTable, folder: Path) -> None:
    """Complete a cache entry, whose examples `Scratch` has written already."""
    (folder / "checksum").write_text(str(encoded.checksum))
    (folder / "warnings.json").write_text(json.dumps(encoded.warnings))
    for split, rows in encoded.rows.items():
        np.save(folder / f"{split}.rows.npy", rows)


def _load(folder: Path) -> EncodedTable:
    def mapped(path: Path) -> Any:
        return np.asarray(np.load(path, mmap_mode="r"))  # a plain array, since indexing a memmap is slower

    try:
        examples = EncodedRows(*(mapped(folder / f"{name}.npy") for name in ("inputs", "categories", "targets")))
        rows = {path.name.split(".")[0]: mapped(path) for path in folder.glob("*.rows.npy")}
        warnings = json.loads((folder / "warnings.json").read_text())
        return EncodedTable(examples, int((folder / "checksum").read_text()), rows, warnings)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"The cached table in {folder} is damaged: {error}. Delete that folder.") from None


def split_table(
    reader: ColumnReader, target: ClassColumn | NumberColumn | None, data: DataConfig, seed: int
) -> dict[str, Indices]:
    """Divide the rows of `data.train` among the splits, stratified if the target has classes."""
    one_stratum = np.broadcast_to(np.int64(0), len(reader.table))
    strata = read_target(reader, target) if isinstance(target, ClassColumn) else one_stratum
    return split_rows(strata, held_out_fractions(data), seed, reader.scratch)


def encode(reader: ColumnReader, columns: TableColumns, rows: dict[str, Indices], scratch: Scratch) -> EncodedTable:
    table, targets, drift = reader.table, read_target(reader, columns.target), Drift(columns)
    examples = EncodedRows.of(table, columns, targets, scratch, drift)
    drift.add_targets(targets)
    return EncodedTable(examples, examples.checksum(), rows, [*table.warnings(), *drift.warnings()])


def encoded_at(path: str, data: DataConfig, columns: TableColumns, trained: Conventions | None) -> EncodedTable:
    location = TableSource(data, path, trained)

    def read(scratch: Scratch) -> EncodedTable:
        with location.open(scratch) as reader:
            return encode(reader, columns, {}, scratch)

    return location.encoded(columns, None, read)


def splits_of_train(data: DataConfig, state: TabularState, seed: int) -> dict[str, EncodedRows]:
    """Read `data.train` again for a worker or a resume, and refuse it if it has changed."""
    location, columns = TableSource(data, str(data.train), state.origin_conventions), state.columns

    def unchanged(encoded: EncodedTable) -> EncodedTable:
        if encoded.checksum != state.checksum:
            raise ChangedData("rows", str(data.train), "train")
        return encoded

    def read(scratch: Scratch) -> EncodedTable:
        with location.open(scratch) as reader:
            encoded = unchanged(encode(reader, columns, {}, scratch))
            return encoded._replace(rows=split_table(reader, columns.target, data, seed))

    return unchanged(location.encoded(columns, [held_out_fractions(data), seed], read)).splits()


def _refuse_footers(table: Table) -> None:
    """Refuse a spreadsheet's row of totals or averages. Its word is not enough: Total may be a company or a grade."""
    for file in table.by_file():
        *_, (span, last) = file.pieces()
        for name, row in _footer_words(last):
            others = [other for other in last.names if other != name]
            if span.start + row >= _MIN_ROWS_ABOVE_FOOTER and _sums_up(file, others, span.start + row):
                word = last.values(name)[row].strip()
                raise last.error(name, row, f"has {word!r}, and this row sums up those above. Remove it.")


def _footer_words(piece: Table) -> list[tuple[str, int]]:
    """The column and row of each word such as Total in the last rows, where the column has it nowhere else."""
    found = []
    for name, cells in piece.last_texts(_FOOTER_ROWS).items():
        for row, cell in enumerate(cells, len(piece) - len(cells)):
            if cell and cell.strip(" :").casefold() in _FOOTER_WORDS and piece.values(name).count(cell) == 1:
                found.append((name, row))
    return sorted(found, key=lambda place: place[1])


def _sums_up(file: Table, names: list[str], row: int) -> bool:
    """Whether at least half of a row's numbers are the sum or the mean of the column above."""
    verdicts = []
    for name in names:
        with suppress(InputError):  # not numbers
            numbers = file.numbers(name)
            above = numbers[:row][~np.isnan(numbers[:row])]
            if len(above) and np.ptp(above) and not np.isnan(numbers[row]):
                verdicts.append(any(_is_rounding_of(numbers[row], exact) for exact in (above.sum(), above.mean())))
    return bool(verdicts) and 2 * sum(verdicts) >= len(verdicts)


def _is_rounding_of(shown: float, exact: float) -> bool:
    # A small whole number would too often match by chance.
    rounded = [round(exact, places) for places in range(0 if abs(exact) >= 100 else 1, 7)]
    return bool(np.isclose([exact, *rounded], shown, rtol=1e-6, atol=0).any())
