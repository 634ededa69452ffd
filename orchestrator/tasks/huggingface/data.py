"""Tokenized rows: written once to the cache, and read from there as memory-mapped files."""

import hashlib
import json
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import BaseModel

from orchestrator.config.data import DataConfig
from orchestrator.data.cache import CacheEntry, Progress, fingerprint
from orchestrator.data.files import find_files, stored_size
from orchestrator.data.sampler import Indices
from orchestrator.data.splits import held_out_fractions, split_rows
from orchestrator.data.tables import IN_FOLDERS, Conventions, Labels, Table, read_pieces, read_schema, sheet
from orchestrator.data.tables.reader import estimate_rows
from orchestrator.errors import InputError, did_you_mean
from orchestrator.formatting import abbreviated_list
from orchestrator.tasks.huggingface.conversations import tool_cells
from orchestrator.tasks.huggingface.encoding import EncodedRow, Encoder, canonical_cell

LAYOUT_VERSION = 2
SAMPLE_ROWS = 2000
_ARRAYS = {"tokens": "<i4", "marks": "u1", "ends": "<i8", "codes": "<i4"}
_QUICK_BYTES = 1 << 24
_READER_SETTINGS = {"encoding", "delimiter", "header_line", "missing"}


class Example(NamedTuple):
    """One item of a dataset: a row's tokens and marks, and its class index."""

    tokens: Any
    marks: Any
    label: int = 0


class RowStats(BaseModel):
    """Counts over a file's tokenized rows, stored beside them."""

    rows: int = 0
    tokens: int = 0
    scored: int = 0
    longest: int = 0
    largest_token: int = 0
    cut: int = 0
    blank: int = 0
    first_blank: str = ""
    labels: list[str] = []
    """The label that each code stands for."""
    notes: list[str] = []
    warnings: list[str] = []
    checksum: str = ""

    def count(self, row: EncodedRow) -> None:
        self.rows += 1
        self.tokens += len(row.tokens)
        self.scored += sum(row.marks)
        self.longest = max(self.longest, len(row.tokens))
        self.largest_token = max(self.largest_token, *row.tokens)
        self.cut += row.is_cut
        self.blank += row.is_blank


@dataclass(frozen=True)
class TokenizedRows:
    """The memory-mapped arrays of one cache entry."""

    summary: RowStats
    tokens: NDArray[np.int32]
    marks: NDArray[np.uint8]
    ends: Indices
    codes: NDArray[np.int32]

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
        return Example(rows.tokens[span], rows.marks[span], int(self.class_of_code[rows.codes[row]]))

    @property
    def lengths(self) -> Indices:
        """Each example's number of tokens, without reading any."""
        return np.diff(self.rows.ends, prepend=0).take(self.chosen, mode="wrap")

    def divide(self, data: DataConfig, seed: int) -> dict[str, "TokenizedSplit"]:
        """Divide the rows of `data.train` between training and the splits that are given as fractions."""
        if not (fractions := held_out_fractions(data)):
            return {"train": self}
        chosen = split_rows(self.class_of_code[self.rows.codes], fractions, seed)
        return {split: TokenizedSplit(self.rows, self.class_of_code, rows) for split, rows in chosen.items()}


class TableSource:
    """The table files at one location. `trained` is for all but a run's training files."""

    def __init__(
        self, location: str, data: DataConfig, expected: Sequence[str], trained: Conventions | None = None
    ) -> None:
        self.location, self._data, self._expected, self._trained = location, data, expected, trained
        self.files, self.passed_over = find_files(location, IN_FOLDERS)

    def pieces(self) -> Iterator[Table]:
        pieces = read_pieces(self.files, self.location, self._data, self._expected, self._trained)
        if (first := next(pieces, None)) is None:
            raise InputError(f"{self.location} has no rows of data.")
        return chain([first], pieces)

    def schema(self) -> pa.Schema:
        return read_schema(self.files, self.location, self._data, self._expected, self._trained)

    def rows(self, encoder: Encoder) -> TokenizedRows:
        """All the rows, which are tokenized now unless they are in the cache."""
        title = f"Tokenizing {self.location}"
        return TokenizedRows.at(
            self._entry(encoder).ensure_built(lambda folder: write_rows(folder, self.pieces(), encoder, title))
        )

    def sample(self, encoder: Encoder) -> tuple[TokenizedRows, int | None]:
        """The first rows, and an estimate of how many there are. That is None where these are all the rows."""
        if self._entry(encoder).exists:
            return self.rows(encoder), None
        with tempfile.TemporaryDirectory() as folder:
            write_rows(Path(folder), self.pieces(), encoder, f"Sampling {self.location}", maximum=SAMPLE_ROWS)
            rows = TokenizedRows.at(Path(folder))  # a mapping outlives its file
        return rows, None if rows.summary.rows < SAMPLE_ROWS else max(self._estimate_rows(), SAMPLE_ROWS)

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

    def _estimate_rows(self) -> int:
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
            encoder.reading.model_dump(),
            self._trained and self._trained.model_dump(),
        ]
        return CacheEntry(self._data, "huggingface", key)


def write_rows(folder: Path, pieces: Iterable[Table], encoder: Encoder, title: str, maximum: int | None = None) -> None:
    """Tokenize the rows, or the first `maximum` of them, holding one piece at a time."""
    columns, summary, labels, progress = encoder.columns, RowStats(), LabelCodes(), Progress(title, "rows")
    digests = {name: hashlib.blake2b(digest_size=16) for name in columns.names}
    tools_digest, has_tools = hashlib.blake2b(digest_size=16), False
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in _ARRAYS}
        for table in pieces:
            first_row = summary.rows
            codes = labels.of(table, columns.target) if columns.kind == "classification" and columns.target else None
            for number, row in enumerate(encoder.examples(table)):
                summary.count(row)
                values = (row.tokens, row.marks, summary.tokens, 0 if codes is None else codes[number])
                for (name, kind), value in zip(_ARRAYS.items(), values, strict=True):
                    files[name].write(np.asarray(value, kind).tobytes())
                if row.is_blank and not summary.first_blank:
                    summary.first_blank = table.place(number)
                progress.advance(1)
                if summary.rows == maximum:
                    break
            for name, digest in digests.items():
                digest.update(b"".join(map(_cell_bytes, table.values(name))))
            for place, tools in enumerate(tool_cells(table, encoder.ignored) if encoder.chat else (), first_row):
                if tools:
                    tools_digest.update(b"%d%b" % (place, _cell_bytes(tools)))
                    has_tools = True
            summary.notes = list(dict.fromkeys([*summary.notes, *table.notes()]))
            summary.warnings = summary.warnings or table.warnings()
            if summary.rows == maximum:
                break
    summary.labels = labels.values
    summary.checksum = "-".join(digest.hexdigest() for digest in (*digests.values(), *[tools_digest] * has_tools))
    (folder / "summary.json").write_text(summary.model_dump_json(), encoding="utf-8")


def _cell_bytes(cell: Any) -> bytes:
    """A cell's bytes for the checksum, the same however the file is cut into pieces with their own types."""
    return json.dumps(canonical_cell(cell), sort_keys=True, default=str).encode()


class LabelCodes:
    """Numbers the labels as they come, since the classes are known only after the last row."""

    def __init__(self) -> None:
        self.values: list[str] = []

    def of(self, table: Table, name: str) -> Indices:
        labels = table.labels(name)
        if None in labels.values:
            advice = "Fill it in or remove the row. If a word such as NA is a class, set data.missing to []."
            row = int((labels.codes == labels.values.index(None)).argmax())
            raise table.error(name, row, f"is the target and has no value here. {advice}")
        own = [str(value) for value in labels.values]
        self.values += [label for label, place in zip(own, class_indices(own, self.values), strict=True) if place < 0]
        advice = "If it is an ID, name another column in data.target."
        sheet.check_classes(len(self.values), repr(name), advice, "data.target")
        return labels.places_in(self.values)


def class_indices(labels: Sequence[str], classes: Sequence[str]) -> Indices:
    """Each label's index among the classes, or -1."""
    return Labels(list(labels), np.arange(len(labels))).places_in(classes)
