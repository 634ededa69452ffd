"""The table files at a location, tokenized once into the cache."""

import hashlib
import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.config.data import DataConfig
from orchestrator.config.schema import Config
from orchestrator.data.cache import CacheEntry, fingerprint
from orchestrator.data.files import find_files, stored_size
from orchestrator.data.layouts import is_about_the_data
from orchestrator.data.sampler import Indices
from orchestrator.data.tables import IN_FOLDERS, Conventions, Labels, Table, read_pieces, read_schema, sheet
from orchestrator.data.tables.reader import estimate_rows
from orchestrator.errors import InputError, did_you_mean
from orchestrator.formatting import abbreviated_list
from orchestrator.storage.paths import StoragePath
from orchestrator.tasks.huggingface.encoding import Encoder
from orchestrator.tasks.huggingface.forms import optional_cells, optional_columns
from orchestrator.tasks.huggingface.messages import parsed, without_nulls
from orchestrator.tasks.huggingface.rows import RowStats, RowWriter, TokenizedRows, TokenizedSplit

LAYOUT_VERSION = 3
SAMPLE_ROWS = 2000
_QUICK_BYTES = 1 << 24
_READER_SETTINGS = {"encoding", "delimiter", "header_line", "missing", "columns", "sheet", "unlabelled"}


def files_in(location: str) -> tuple[list[StoragePath], list[StoragePath]]:
    """The files to read, and those passed over. A folder without tables gives its .json, .txt or .md files."""
    try:
        return find_files(location, IN_FOLDERS)
    except InputError:
        for extension in (".json", ".txt", ".md"):
            with suppress(InputError):
                files, others = find_files(location, [extension])
                if wanted := [file for file in files if not is_about_the_data(file.path)]:
                    return wanted, others
        raise


def data_files(_: Config, location: str) -> list[StoragePath]:
    return files_in(location)[0]


class TableSource:
    """The table files at one location. `trained` is for all but a run's training files."""

    def __init__(
        self, location: str, data: DataConfig, expected: Sequence[str], trained: Conventions | None = None
    ) -> None:
        self.location, self._data, self._expected, self._trained = location, data, expected, trained
        self.files, self.passed_over = files_in(location)

    def pieces(self) -> Iterator[Table]:
        pieces = read_pieces(self.files, self.location, self._data, self._expected, self._trained)
        if (first := next(pieces, None)) is None:
            raise InputError(f"{self.location} has no rows of data.")
        return chain([first], pieces)

    def schema(self) -> pa.Schema:
        return read_schema(self.files, self.location, self._data, self._expected, self._trained)

    def rows(self, encoder: Encoder) -> TokenizedRows:
        """All the rows, which are tokenized now unless they are in the cache."""

        def build(folder: Path) -> None:
            with RowWriter.into(folder, f"Tokenizing {self.location}") as writer:
                self.write(writer, encoder, is_sample=False)

        return TokenizedRows.at(self._entry(encoder).ensure_built(build))

    def sample(self, encoder: Encoder) -> tuple[TokenizedRows, int | None]:
        """The first rows, and an estimate of how many there are. That is None where these are all the rows."""
        if self._entry(encoder).exists:
            return self.rows(encoder), None
        with tempfile.TemporaryDirectory() as folder:
            with RowWriter.into(Path(folder), f"Sampling {self.location}") as writer:
                is_whole = self.write(writer, encoder, is_sample=True)
            rows = TokenizedRows.at(Path(folder))  # a mapping outlives its file
        return rows, None if is_whole else max(self._estimate_rows(rows.summary), rows.summary.rows)

    def split(self, rows: TokenizedRows, classes: list[str], target: str | None) -> TokenizedSplit:
        """All the rows, with their labels as class numbers."""
        labels = rows.summary.labels
        known = class_indices(labels, classes) if classes else np.zeros(1, np.int64)
        if (known < 0).any():
            row = int((known[rows.codes] < 0).argmax())
            label = labels[rows.codes[row]]
            problem = (
                f"has the class {label!r}, which the model lacks: it has {abbreviated_list(classes)}."
                f"{did_you_mean(label, classes)} Correct or remove the row, or train on that class too."
            )
            for table in self.pieces():
                if row < len(table):
                    raise table.error(str(target), row, problem)
                row -= len(table)
        return TokenizedSplit(rows, known, range(rows.summary.rows))

    def write(self, writer: RowWriter, encoder: Encoder, *, is_sample: bool) -> bool:
        """Tokenize the rows, holding one piece at a time. Return whether that was all of them."""
        columns, summary, labels, checksum = encoder.columns, writer.summary, LabelCodes(), _Checksum(encoder)
        maximum = SAMPLE_ROWS if is_sample else None
        for table in self.pieces():
            checksum.add(table, summary.rows)
            codes = labels.of(table, columns.target) if columns.kind == "classification" and columns.target else None
            for number, row in enumerate(encoder.examples(table)):
                writer.add(row, 0 if codes is None else codes[number])
                if row.is_blank and not summary.first_blank:
                    summary.first_blank = table.place(number)
                if summary.rows == maximum:
                    break
            summary.notes = list(dict.fromkeys([*summary.notes, *table.notes()]))
            summary.warnings = summary.warnings or table.warnings()
            if summary.rows == maximum:
                break
        summary.labels, summary.checksum = labels.values, str(checksum)
        return summary.rows != maximum

    def _estimate_rows(self, sampled: RowStats) -> int:
        """Estimate the number of rows. Files that are quick to read are counted exactly."""
        sizes = {file.path: stored_size(file) for file in self.files}
        if sum(sizes.values()) <= _QUICK_BYTES:
            return sum(map(len, self.pieces()))
        piece = next(self.pieces())
        first = next(file for file in self.files if file.path in piece.paths)
        return round(estimate_rows(first, piece, self._data.encoding) * sum(sizes.values()) / sizes[first.path])

    def _entry(self, encoder: Encoder) -> CacheEntry:
        settings = self._data.model_dump(include=_READER_SETTINGS)
        key = [
            LAYOUT_VERSION,
            fingerprint(self.files),
            settings,
            encoder.settings.model_dump(),
            self._trained and self._trained.model_dump(),
        ]
        return CacheEntry(self._data, "huggingface", key)


class _Checksum:
    """Of the cells that are read. It is the same however the file is cut into pieces with their own types."""

    def __init__(self, encoder: Encoder) -> None:
        self._ignored = encoder.ignored
        self._digests = {name: hashlib.blake2b(digest_size=16) for name in encoder.columns.names}
        self._optional: dict[str, Any] = dict.fromkeys(optional_columns(encoder.columns, bool(encoder.chat)))

    def add(self, table: Table, first_row: int) -> None:
        for name, digest in self._digests.items():
            digest.update(b"".join(map(_cell_bytes, table.values(name))))
        for name in self._optional:
            for place, cell in enumerate(optional_cells(table, name, self._ignored), first_row):
                if cell:
                    self._optional[name] = self._optional[name] or hashlib.blake2b(digest_size=16)
                    self._optional[name].update(b"%d%b" % (place, _cell_bytes(cell)))

    def __str__(self) -> str:
        return "-".join(one.hexdigest() for one in (*self._digests.values(), *self._optional.values()) if one)


def _cell_bytes(cell: Any) -> bytes:
    """A cell in a form that depends neither on the file's format nor on the types of its neighbours."""
    cell = parsed(cell) if isinstance(cell, str) and cell.startswith("[{") and cell[2:3] != "'" else cell
    plain = without_nulls(cell) if isinstance(cell, list | dict) else str(cell)
    return json.dumps(plain, sort_keys=True, default=str).encode()


class LabelCodes:
    """Numbers the labels as they come, since the classes are known only after the last row."""

    def __init__(self) -> None:
        self.values: list[str] = []

    def of(self, table: Table, name: str) -> Indices:
        labels = table.labels(name)
        if None in labels.values:
            raise table.no_target(name, int((labels.codes == labels.values.index(None)).argmax()))
        own = [str(value) for value in labels.values]
        self.values += [label for label, place in zip(own, class_indices(own, self.values), strict=True) if place < 0]
        advice = "If it is an ID, name another column in data.target."
        sheet.check_classes(len(self.values), repr(name), advice, "data.target")
        return labels.places_in(self.values)


def class_indices(labels: Sequence[str], classes: Sequence[str]) -> Indices:
    """Each label's index among the classes, or -1."""
    return Labels(list(labels), np.arange(len(labels))).places_in(classes)
