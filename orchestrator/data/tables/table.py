"""A table from one or more files, and its labels, which stay the same however a program spells them."""

import re
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from itertools import groupby, islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from orchestrator.data.sampler import Indices
from orchestrator.data.tables.cells import Cells, are_codes, are_signed_amounts, mostly_numbers, sample_places
from orchestrator.data.tables.conventions import Conventions
from orchestrator.data.tables.sheet import Names, conformed, loosely, tidy
from orchestrator.errors import Fix, InputError, did_you_mean
from orchestrator.storage.paths import StoragePath

Label = str | None  # None is a missing value

_NAMES_SHOWN = 8
_FLOAT_SPELLING = re.compile(r"-?\d+[.,](?!000$)0+|-?\d[.,]\d+e\+\d\d")  # exactly three zeros may be thousands
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")

# Beside MIN, SQLite takes the other columns from the row of the minimum: the label's first spelling.
_TOTALS = """CREATE TABLE totals AS SELECT rank, meaning, spelling, MIN(rowid), SUM(rows) AS rows
    FROM counts GROUP BY meaning HAVING SUM(rows)"""
_SIZES = "SELECT COUNT(*), TOTAL(rows) FILTER (WHERE spelling IS NOT NULL) FROM totals"
_FIRST = "SELECT spelling FROM totals ORDER BY rank, meaning LIMIT 1"
_COMMONEST = """SELECT spelling, rows FROM (SELECT * FROM totals ORDER BY rows DESC, rank, meaning LIMIT ?)
    ORDER BY rank, meaning"""


class Table:
    """The rows of several sheets, one after another. Columns are found by name, in any order or case."""

    def __init__(self, sheets: Sequence[Cells], passed_over: Sequence[StoragePath], notes: Sequence[str] = ()) -> None:
        self._sheets, self._passed_over, self._notes = sheets, passed_over, notes
        self.paths = list(dict.fromkeys(cells.sheet.path for cells in sheets))

    @cached_property
    def names(self) -> list[str]:
        names: list[str] = []
        for own in dict.fromkeys(cells.names for cells in self._sheets):
            known = set(map(loosely, names))
            names += [name for name in own.all if loosely(name) not in known]
        return names

    @cached_property
    def _names(self) -> Names:
        return Names(self.names)

    def pieces(self) -> Iterator[tuple[slice, "Table"]]:
        """Yield each sheet as a table of its own, with its place in this one."""
        start = 0
        for cells in self._sheets:
            yield slice(start, start + cells.sheet.size), Table([cells], [])
            start += cells.sheet.size

    def __len__(self) -> int:
        return sum(cells.sheet.size for cells in self._sheets)

    @property
    def text_bytes(self) -> int:
        return sum(cells.sheet.text_bytes for cells in self._sheets)

    @property
    def rows_in_file(self) -> int:
        """About how many rows the first file has in all, if it is a workbook."""
        return self._sheets[0].sheet.rows_in_file

    def by_file(self) -> list["Table"]:
        return [Table(list(own), []) for _, own in groupby(self._sheets, lambda cells: cells.sheet.path)]

    def notes(self) -> list[str]:
        """What was decided or left out in reading it so far."""
        notes = list(dict.fromkeys(note for cells in self._sheets for note in cells.sheet.notes))
        notes += self._notes
        if any(cells.has_decimal_commas for cells in self._sheets):
            notes.append("numbers have a decimal comma")
        if self._passed_over:
            notes.append(f"{len(self._passed_over):,} file(s) gave no rows, such as {self._passed_over[0].path}")
        return notes

    def warnings(self) -> list[str]:
        """What may have been misread so far. The pieces of one file repeat each other's."""
        warnings: dict[str, str] = {}
        for cells in self._sheets:
            warnings = cells.marks.warnings | warnings | {warning: warning for warning in cells.sheet.warnings}
            if cells.sheet.misreads_utf8:
                advice = "If letters with accents come out garbled, set it to utf-8."
                warnings.setdefault("encoding", f"{cells.sheet.path} is UTF-8, but is read in data.encoding. {advice}")
        return list(warnings.values())

    def conventions(self, numbers: Iterable[str] = ()) -> Conventions:
        """How the files are written. `numbers` names the columns that a model takes as numbers, once they are read."""
        sheets = [cells.sheet for cells in self._sheets]
        shown = {
            name: {cells.marks.decided[own].mark for cells, own in self._parts(name) if own in cells.marks.decided}
            for name in numbers
        }
        of_all = set().union(*shown.values())  # stands in for a column of whole numbers
        return Conventions(
            delimiter=_the_only({sheet.delimiter for sheet in sheets}),
            has_quoting=all(sheet.has_quoting for sheet in sheets),
            misreads_utf8=any(sheet.misreads_utf8 for sheet in sheets),
            decimal_marks={name: _the_only(marks or of_all) for name, marks in shown.items()},
        )

    def find(self, wanted: str, key: str) -> str:
        """The name of the column that the setting `key` asks for."""
        return _find(wanted, self._names, self.paths[0], key)

    def holds_numbers(self, name: str) -> bool:
        """Whether the column is meant to be numbers, even if some cells are not."""
        return all(cells.is_typed(own) for cells, own in self._parts(name)) or mostly_numbers(self._sample(name))

    def holds_signed_amounts(self, name: str) -> bool:
        """Whether the column is amounts, even if too many are written (5) or 5- for `holds_numbers`."""
        return are_signed_amounts(self._sample(name))

    def holds_codes(self, name: str) -> bool:
        """Whether the column is codes such as ticket numbers, of which many are digits alone."""
        return are_codes(self._sample(name))

    def has_leading_zeros(self, name: str) -> bool:
        """Whether some cells are written as postcodes are: five digits or more, of which the first is 0."""
        return bool(pc.any(pc.match_substring_regex(self._sample(name), r"^0\d{4,}$")).as_py())

    def _sample(self, name: str) -> pa.Array:
        sizes = [len(text) for text in self._filled_cells(name)]
        places, sample = sample_places(sum(sizes)), []
        for text, size in zip(self._filled_cells(name), sizes, strict=True):
            sample.append(text.take(places[(places >= 0) & (places < size)]))
            places -= size
        return pa.concat_arrays(sample)

    def unit(self, name: str) -> str:
        """The currency or percent sign of a column of numbers, or nothing."""
        return next(filter(None, (cells.unit(own) for cells, own in self._parts(name))), "")

    def numbers(self, name: str, advice: str = "", unit: str | None = None) -> NDArray[np.float64]:
        """The column with NaN for a missing value. Text is refused, with the advice, and so is another unit."""
        unit = self.unit(name) if unit is None else unit
        return np.concatenate([cells.numbers(own, advice, unit) for cells, own in self._parts(name)])

    def labels(self, name: str) -> "Labels":
        return Labels.of(pa.concat_arrays([cells.text(own) for cells, own in self._parts(name)]))

    def has_more_labels_than(self, name: str, limit: int) -> bool:
        """Whether a column has over `limit` labels. It stops at the first rows that show so, and may miss a few."""
        seen = pa.array([], pa.large_string())
        for cells, own in self._parts(name):
            seen = pc.unique(pa.concat_arrays([seen, cells.text(own).drop_null()]))
            if len(seen) > limit:
                return len(Labels.of(seen[: limit + limit // 10]).values) > limit  # two spellings may be one label
        return False

    def values(self, name: str) -> list[Any]:
        """The cells just as the file has them, for free text and nested values."""
        values: list[Any] = []
        for cells, own in self._parts(name):
            values += cells.sheet.values(own) if own in cells.sheet.columns else [None] * cells.sheet.size
        return values

    def last_texts(self, count: int) -> dict[str, list[str | None]]:
        """The last cells of each column of text."""
        columns = self._sheets[-1].sheet.columns.items()
        return {name: values[-count:].to_pylist() for name, values in columns if values.type == pa.string()}

    def as_arrow(self, schema: pa.Schema | None = None) -> pa.Table:
        """All columns just as the files have them, or under the schema that `read_schema` found for all pieces."""
        tables = [cells.sheet.as_arrow() for cells in self._sheets]
        if schema is not None:
            tables = [conformed(table, schema) for table in tables]
        return pa.concat_tables(tables, promote_options="permissive")

    def place(self, row: int) -> str:
        """A row's file and line, for a message."""
        number, row = self._locate(row)
        return self._sheets[number].sheet.place(row)

    def error(self, name: str, row: int, problem: str) -> InputError:
        """An error that names a cell's file, line and column, and then the problem."""
        number, row = self._locate(row)
        cells, own = next(islice(self._parts(name), number, None))
        return cells.error(own, row, problem)

    def no_target(self, name: str, row: int, more: int = 0) -> InputError:
        """The refusal of a row without a target. `more` counts the others."""
        others = f", as in {more:,} more row(s)" if more else ""
        error = self.error(
            name,
            row,
            f"is the target and has no value here{others}. Fill it in, or set data.unlabelled to skip such rows. "
            "If the cell holds a word such as NA that is a class, set data.missing to [].",
        )
        note = f"Rows without a value for {name!r}, such as {self.place(row)}, are left out, by data.unlabelled."
        error.fix = Fix({"data.unlabelled": "skip"}, note)
        return error

    def _locate(self, row: int) -> tuple[int, int]:
        """The number of the sheet that holds a row, and the row's number there."""
        for number, cells in enumerate(self._sheets):
            if row < cells.sheet.size:
                return number, row
            row -= cells.sheet.size
        raise IndexError(row)

    def _filled_cells(self, name: str) -> Iterator[pa.Array]:
        return (cells.text(own, among_numbers=True).drop_null() for cells, own in self._parts(name))

    def _parts(self, name: str) -> Iterator[tuple[Cells, str]]:
        for cells in self._sheets:
            if not cells.names.matching(name) and cells.has_elsewhere(name):
                yield cells, name
            else:
                yield cells, _find(name, cells.names, cells.sheet.path, key=None)


def _the_only(values: set[str | None]) -> str | None:
    return next(iter(values)) if len(values) == 1 else None


def _find(wanted: str, among: Names, path: str, key: str | None) -> str:
    found, names = among.matching(wanted), among.all
    if len(found) == 1:
        return found[0]
    if found:
        raise InputError(f"{path}: {wanted!r} could be {' or '.join(found)}. Match its letter case.", key=key)
    shown = ", ".join(repr(name[:60]) for name in islice(names, _NAMES_SHOWN))
    if len(names) > _NAMES_SHOWN:
        shown += f" and {len(names) - _NAMES_SHOWN:,} more"
    advice = did_you_mean(wanted, names) or (
        " If the file has no row of column names, give them in data.columns. "
        "If it was misread, set data.delimiter or data.header_line."
    )
    raise InputError(f"{path} has no column {wanted!r}. It has {shown}.{advice}", key=key)


@dataclass(frozen=True)
class Labels:
    """A column as its different values, in sorted order, and each row's place among them."""

    values: list[Label]
    codes: Indices

    @classmethod
    def of(cls, text: pa.Array) -> "Labels":
        encoded = text.dictionary_encode(null_encoding="encode")
        spellings = encoded.dictionary.to_pylist()
        meanings = [_meaning(spelling) for spelling in spellings]
        first_spellings = dict(zip(reversed(meanings), reversed(spellings), strict=True))
        places = {meaning: place for place, meaning in enumerate(sorted(first_spellings, key=_sort_key))}
        codes = np.array([places[meaning] for meaning in meanings], np.int64)[encoded.indices.to_numpy()]
        return cls([first_spellings[meaning] for meaning in places], codes)

    def places_in(self, known: Sequence[Label]) -> Indices:
        """Each row's place among the known values, or -1."""
        places = {_meaning(value): place for place, value in enumerate(known)}
        exact = {value: place for place, value in enumerate(known)}  # an older run may keep two spellings apart
        found = [exact[value] if value in exact else places.get(_meaning(value), -1) for value in self.values]
        return np.array(found, np.int64)[self.codes]


def _meaning(label: Label) -> str:
    """A label's canonical spelling. Excel writes TRUE for true; for 1, pandas writes 1.0 and NumPy 1.000e+00."""
    if label is None:
        return ""
    if label.lower() in ("true", "false"):
        return label.lower()
    if _FLOAT_SPELLING.fullmatch(label):
        return f"{Decimal(label.replace(',', '.')).normalize():f}"
    return tidy(label)


def _sort_key(meaning: str) -> tuple[float, str]:
    """Order numbers by value, and then words by code point."""
    return float(meaning) if _NUMBER.fullmatch(meaning) else np.inf, meaning


class LabelCounts(NamedTuple):
    """How often the labels of a column occur."""

    different: int
    filled: int
    """The number of rows that have a value."""
    first: Label
    commonest: dict[Label, int]
    """The labels in sorted order, with their numbers of rows."""


def count_labels(pieces: Iterable[tuple[Labels, Indices | slice]], limit: int | None) -> LabelCounts:
    """Count the labels in the given rows of each piece. Keep the `limit` commonest; in a tie, those that sort first."""
    with closing(sqlite3.connect("")) as database:  # in memory while it is small, and then in a temporary file
        database.execute("CREATE TABLE counts (rank, meaning, spelling, rows)")
        for labels, rows in pieces:
            counts = np.bincount(labels.codes[rows], minlength=len(labels.values)).tolist()
            pairs = zip(labels.values, counts, strict=True)
            entries = ((*_sort_key(_meaning(label)), label, count) for label, count in pairs)
            database.executemany("INSERT INTO counts VALUES (?, ?, ?, ?)", entries)
        database.execute(_TOTALS)
        different, filled = database.execute(_SIZES).fetchone()
        commonest = dict(database.execute(_COMMONEST, [different if limit is None else limit]))
        return LabelCounts(different, int(filled), database.execute(_FIRST).fetchone()[0], commonest)
