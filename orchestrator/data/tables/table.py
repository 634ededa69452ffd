"""One table from one or more files."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from orchestrator.config.data import DataConfig
from orchestrator.data.tables.cells import Cells
from orchestrator.data.tables.delimited import read_delimited
from orchestrator.data.tables.files import File, find_files
from orchestrator.data.tables.json_lines import read_json_lines
from orchestrator.data.tables.labels import Labels
from orchestrator.data.tables.numbers import mostly_numbers
from orchestrator.data.tables.parquet import read_parquet
from orchestrator.data.tables.sheet import Sheet, matching, tidy
from orchestrator.errors import InputError, did_you_mean

# A folder's .txt and .json files tend to describe the data, so those are read only where they are named.
IN_FOLDERS = (".csv", ".tsv", ".parquet", ".pq", ".jsonl", ".ndjson")
_NOT_READ = (".xlsx", ".xls", ".ods", ".numbers", ".zip", ".xz", ".tar", ".arrow", ".feather", ".npy", ".pkl")
_NAMES_SHOWN = 8


class Table:
    """The rows of its files, one file after another. Columns are found by name, in any order or case."""

    def __init__(self, files: Sequence[Cells], passed_over: Sequence[File]) -> None:
        self._files, self._passed_over = files, passed_over
        self.paths = [file.sheet.path for file in files]
        self.names: list[str] = []
        for file in files:
            known = {name.casefold() for name in self.names}
            self.names += [name for name in file.sheet.columns if name.casefold() not in known]

    def __len__(self) -> int:
        return sum(file.sheet.size for file in self._files)

    def notes(self) -> list[str]:
        """What was decided or left out in reading it so far."""
        notes = list(dict.fromkeys(note for file in self._files for note in file.sheet.notes))
        if any(file.has_decimal_commas for file in self._files):
            notes.append("numbers have a decimal comma")
        if self._passed_over:
            notes.append(f"{len(self._passed_over):,} file(s) gave no rows, such as {self._passed_over[0]}")
        return notes

    def find(self, wanted: str, key: str) -> str:
        """The name of the column that the setting `key` asks for."""
        return _find(wanted, self.names, self.paths[0], key)

    def holds_numbers(self, name: str) -> bool:
        """Whether the column is meant to be numbers, even if some cells are not."""
        if all(file.is_typed(own) for file, own in self._parts(name)):
            return True
        return mostly_numbers(pa.concat_arrays([file.text(own, among_numbers=True) for file, own in self._parts(name)]))

    def numbers(self, name: str, advice: str = "") -> NDArray[np.float64]:
        """The column with NaN for a missing value. Text is refused, with the advice."""
        return np.concatenate([file.numbers(own, advice) for file, own in self._parts(name)])

    def labels(self, name: str) -> Labels:
        return Labels.of(pa.concat_arrays([file.text(own) for file, own in self._parts(name)]))

    def values(self, name: str) -> list[Any]:
        """The cells just as the file has them, for free text and nested values."""
        return [value for file, own in self._parts(name) for value in file.sheet.columns[own].to_pylist()]

    def as_arrow(self) -> pa.Table:
        """All columns just as the files have them."""
        return pa.concat_tables([pa.table(file.sheet.columns) for file in self._files], promote_options="permissive")

    def error(self, name: str, row: int, problem: str) -> InputError:
        """An error that names a cell's file, line and column, and then the problem."""
        for file, own in self._parts(name):
            if row < file.sheet.size:
                return file.error(own, row, problem)
            row -= file.sheet.size
        raise IndexError(row)

    def _parts(self, name: str) -> Iterator[tuple[Cells, str]]:
        for file in self._files:
            yield file, _find(name, file.sheet.columns, file.sheet.path, key=None)


def read_table(location: str, data: DataConfig, expected: Sequence[str]) -> Table:
    """Read a file, folder, glob or URI. A header is known by having one of the `expected` names."""
    files, passed_over = find_files(location, IN_FOLDERS)
    filled = []
    for file in files:
        if (sheet := _read(file, data, expected)).size:
            filled.append(Cells(_with_partitions(sheet, location), data))
        else:
            passed_over.append(file)
    if not filled:
        raise InputError(f"{location} has no rows of data.")
    return Table(filled, passed_over)


def read_pieces(files: Sequence[File], location: str, data: DataConfig, expected: Sequence[str]) -> Iterator[Table]:
    """The rows of the files at a location, in order, as tables of which none is empty."""
    for file in files:
        if (sheet := _read(file, data, expected)).size:
            yield Table([Cells(_with_partitions(sheet, location), data)], [])


def _with_partitions(sheet: Sheet, location: str) -> Sheet:
    """Put back the columns that a partitioned table keeps in its folders' names, such as year=2024."""
    columns = dict(sheet.columns)
    for folder in sheet.path.split("/")[:-1]:
        if "=" in folder and folder not in unquote(location).split("/"):
            name, value = map(unquote, folder.split("=", 1))
            cells = pa.repeat("" if value == "__HIVE_DEFAULT_PARTITION__" else value, sheet.size)
            columns.setdefault(tidy(name), pa.chunked_array([cells]))
    return replace(sheet, columns=columns)


def _read(file: File, data: DataConfig, expected: Sequence[str]) -> Sheet:
    if file.extension in (".parquet", ".pq"):
        return read_parquet(file)
    if file.extension in (".jsonl", ".ndjson", ".json"):
        return read_json_lines(file, data.encoding)
    if file.extension in _NOT_READ:
        raise InputError(f"{file}: {file.extension} is not read. Save the table as CSV, Parquet or JSON Lines.")
    return read_delimited(file, data, expected)


def _find(wanted: str, names: Collection[str], path: str, key: str | None) -> str:
    found = matching(wanted, names)
    if len(found) == 1:
        return found[0]
    if found:
        raise InputError(f"{path}: {wanted!r} could be {' or '.join(found)}. Match its letter case.", key=key)
    shown = ", ".join(repr(name[:60]) for name in islice(names, _NAMES_SHOWN))
    if len(names) > _NAMES_SHOWN:
        shown += f" and {len(names) - _NAMES_SHOWN:,} more"
    advice = did_you_mean(wanted, names) or (
        " A text file needs a row of column names. If it was misread, set data.delimiter or data.header_line."
    )
    raise InputError(f"{path} has no column {wanted!r}. It has {shown}.{advice}", key=key)
