"""Reading the table files at a location, of any format: piece by piece, as one table, or to estimate their size."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, reduce
from itertools import chain, islice
from typing import IO
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow.parquet import ParquetFile

from orchestrator.config.data import DataConfig
from orchestrator.data.compression import decompressed, open_data
from orchestrator.data.files import COLUMNAR, JSON, PARQUET, WORKBOOKS, find_files, reading, whole_of
from orchestrator.data.layouts import ARROW
from orchestrator.data.progress import Progress
from orchestrator.data.sampler import Indices
from orchestrator.data.tables import arrow
from orchestrator.data.tables import sheet as sheets
from orchestrator.data.tables.cells import Cells, DecimalMarks, TextColumn, are_signed_amounts, mostly_numbers
from orchestrator.data.tables.conventions import Conventions
from orchestrator.data.tables.delimited import read_delimited
from orchestrator.data.tables.header import expects_target
from orchestrator.data.tables.json_lines import read_json_lines
from orchestrator.data.tables.sheet import Names, Sheet, check_columns, named_columns, sheet_bytes, tidy
from orchestrator.data.tables.table import Table
from orchestrator.data.text import TextBlock, marked_encoding, plain_encoding, read_blocks
from orchestrator.errors import InputError
from orchestrator.storage.paths import StoragePath

# A folder's .txt and .json files tend to describe the data, so those are read only where they are named.
IN_FOLDERS = (".csv", ".tsv", *COLUMNAR, ".jsonl", ".ndjson")
_NOT_READ = (".numbers", ".7z", ".rar", ".tar", ".tgz", ".feather", ".npy", ".pkl")

_HEAD_BYTES = 1 << 23  # that an estimate is made from
_MIN_ROW_BYTES = 32  # a row also costs memory in what is made of it, however narrow it is
_BATCHES_PER_SHEET = 4
_PROBED_ROWS = 8


def read_table(
    location: str,
    data: DataConfig,
    expected: Sequence[str],
    scratch: IO[bytes] | None = None,
    trained: Conventions | None = None,
) -> Table:
    """Read a file, folder, glob or URI. A header is known by having one of the `expected` names.

    Given a `scratch` file, the table keeps its rows there and not in memory. `trained` is for all but a run's training
    files, here and below.
    """
    files, passed_over = find_files(location, IN_FOLDERS)
    spool, progress = scratch and _Spool(scratch), Progress(f"Reading {location}", "rows")
    filled: list[Cells] = []
    unlabelled = 0
    for file in files:
        source, before = _TableFile(file, location, data, expected, trained), len(filled)
        for number, sheet in enumerate(source.sheets()):
            filled.append(source.cells(spool.store(sheet, source, number) if spool else sheet))
            progress.advance(sheet.size)
        if len(filled) == before:
            passed_over.append(file)
        unlabelled += sum(source.unlabelled.values())
    if not filled:
        raise InputError(f"{location} has no rows {f'with a value for {data.target!r}' if unlabelled else 'of data'}.")
    return Table(filled, passed_over, [f"{unlabelled:,} row(s) without a target are left out"] if unlabelled else [])


def read_pieces(
    files: Sequence[StoragePath],
    location: str,
    data: DataConfig,
    expected: Sequence[str],
    trained: Conventions | None = None,
) -> Iterator[Table]:
    """The rows of the files at a location, in order, as tables of a few megabytes of which none is empty."""
    for file in files:
        source = _TableFile(file, location, data, expected, trained)
        for sheet in source.sheets():
            yield Table([source.cells(sheet)], [], ["rows without a target are left out"] if source.unlabelled else [])


def read_schema(
    files: Sequence[StoragePath],
    location: str,
    data: DataConfig,
    expected: Sequence[str],
    trained: Conventions | None = None,
) -> pa.Schema:
    """The columns and types that `Table.as_arrow` can give every piece."""
    schema = pa.schema([])
    for file in files:
        source = _TableFile(file, location, data, expected, trained)
        for sheet in islice(source.sheets(), 1 if source.has_a_schema else None):
            schema = sheets.common_schema(schema, sheet.as_arrow().schema)
    return schema


def estimate_rows(file: StoragePath, first_piece: Table, encoding: str) -> float:
    """Estimate a file's number of rows from its first piece. Parquet and Arrow state it exactly."""
    if file.extension in ARROW:
        return float(arrow.count_rows(file))
    if file.extension in WORKBOOKS:
        return float(first_piece.rows_in_file)
    if file.extension in PARQUET:
        with reading(file.path), _open_parquet(file) as parquet:
            return float(parquet.metadata.num_rows)
    return estimate_text_bytes(file, encoding) * len(first_piece) / first_piece.text_bytes


def estimate_text_bytes(file: StoragePath, encoding: str) -> float:
    """Estimate a file's size, uncompressed and in UTF-8, from its start."""
    with reading(file.path), file.filesystem.open_input_file(file.path) as stored, decompressed(file, stored) as stream:
        head = stream.read(_HEAD_BYTES)
        text = head.decode(marked_encoding(head, encoding), "ignore").encode()
        return float(len(text) if len(head) < _HEAD_BYTES else len(text) * stored.size() / stored.tell())


class _TableFile:
    """One file as a series of sheets, and what only the whole file can tell about them."""

    def __init__(
        self, file: StoragePath, location: str, data: DataConfig, expected: Sequence[str], trained: Conventions | None
    ) -> None:
        self._file, self._location, self._data, self._expected = file, location, data, expected
        self._trained, self._marks = trained, DecimalMarks(self._texts, trained or Conventions())
        self._keys: dict[str, None] = {}
        self._names: dict[tuple[str, ...], Names] = {}  # shared, since a table may be very wide
        self.has_a_schema = file.extension not in (*JSON, *WORKBOOKS)
        """Whether every sheet has the columns and types of the first."""
        self.unlabelled: dict[int, int] = {}
        """How many rows `data.unlabelled` has left out of each sheet so far."""
        self._is_target_numbers: bool | None = None

    def sheets(self) -> Iterator[Sheet]:
        """The sheets that have rows. Each call reads the file again."""
        skips = self._data.unlabelled == "skip" and expects_target(self._data, self._expected)
        for number, sheet in enumerate(self._all_sheets()):
            if skips and (gaps := self._target_gaps(self.cells(sheet))).any():
                self.unlabelled[number] = int(gaps.sum())
                sheet = sheet.take(np.flatnonzero(~gaps))
            if sheet.size:
                yield sheet

    def _all_sheets(self) -> Iterator[Sheet]:
        for sheet in self._read():
            if sheet.size:
                self._keys |= dict.fromkeys(sheet.columns)
                check_columns(len(self._keys), sheet.path)
                yield _with_partitions(sheet, self._location)

    def _target_gaps(self, cells: Cells) -> NDArray[np.bool]:
        """Which rows have no target. If the file lacks the column, that is for the task to refuse."""
        target = str(self._data.target)
        if not (names := cells.names.matching(target)):
            return np.full(cells.sheet.size, self._has_elsewhere(target))
        # A ? is a gap among numbers, and a class among words. The first sheet that shows which decides for the file.
        for other in chain([cells], map(self.cells, self._all_sheets())):
            if self._is_target_numbers is not None:
                break
            if len(text := other.text(names[0], among_numbers=True).drop_null()):
                self._is_target_numbers = mostly_numbers(text) or are_signed_amounts(text)
        self._is_target_numbers = bool(self._is_target_numbers)
        return cells.gaps(names[0], among_numbers=self._is_target_numbers)

    def cells(self, sheet: Sheet) -> Cells:
        names = self._names.setdefault(tuple(sheet.columns), Names(sheet.columns))
        return Cells(sheet, names, self._data, self._marks, self._has_elsewhere)

    def _has_elsewhere(self, name: str) -> bool:
        """Whether any sheet has this column. A key of JSON Lines may be absent from every row of one."""
        if self.has_a_schema:
            return False
        return name in self._keys or bool(self._all_keys.matching(name))

    @cached_property
    def _all_keys(self) -> Names:
        return Names(name for sheet in self._all_sheets() for name in sheet.columns)

    def _texts(self) -> Iterator[TextColumn]:
        for cells in map(self.cells, self._all_sheets()):
            for name, values in cells.sheet.columns.items():
                if not cells.is_typed(name):
                    with suppress(InputError):  # nested values, which matter only if they are asked for
                        text = cells.text(name, among_numbers=True)
                        yield TextColumn(name, text, values.type == pa.string(), _has_floats(cells.sheet, name))

    @cached_property
    def _plain_encoding(self) -> str | None:
        return plain_encoding(self._file, self._data.encoding)

    def _read(self) -> Iterator[Sheet]:
        file = self._file
        if file.extension in PARQUET:
            return _read_parquet(file)
        if file.extension in ARROW:
            return _read_arrow(file)
        if file.extension in WORKBOOKS:
            from orchestrator.data.tables.workbook import read_workbook  # a cluster needs calamine only for these

            return read_workbook(file, self._data, self._expected, is_later=self._trained is not None)
        if file.extension in _NOT_READ:
            advice = "Unpack it, or save the table as CSV, Parquet or JSON Lines."
            raise InputError(f"{file.path}: {file.extension} is not read. {advice}")
        return self._read_text(file)

    def _read_text(self, file: StoragePath) -> Iterator[Sheet]:
        plain, trained = self._plain_encoding, self._trained
        misreads_utf8 = plain == "utf-8" and (trained is None or trained.misreads_utf8)
        encoding = plain if plain and trained and not misreads_utf8 else self._data.encoding
        width = 0
        blocks = _widened(read_blocks(file, encoding, sheets.SHEET_BYTES), lambda: width)
        if file.extension in JSON:
            found = read_json_lines(file.path, blocks)
        else:
            found = read_delimited(file.path, blocks, self._data, self._expected, trained)
        for sheet in found:
            width = len(sheet.columns)
            yield replace(sheet, misreads_utf8=misreads_utf8)


def _widened(blocks: Iterator[TextBlock], width: Callable[[], int]) -> Iterator[TextBlock]:
    """Join as many blocks as make a sheet of the table's width, once that is known."""
    for block in blocks:
        yield reduce(TextBlock.joined, islice(blocks, sheet_bytes(width()) // sheets.SHEET_BYTES - 1), block)


def _has_floats(sheet: Sheet, name: str) -> bool:
    """Whether a column of text was made from numbers of JSON or of a workbook."""
    return name in sheet.with_floats or (sheet.originals is not None and float in map(type, sheet.values(name)))


def _with_partitions(sheet: Sheet, location: str) -> Sheet:
    """Put back the columns that a partitioned table keeps in its folders' names, such as year=2024."""
    columns = dict(sheet.columns)
    for folder in sheet.path.split("/")[:-1]:
        if "=" in folder and folder not in unquote(whole_of(location)).split("/"):
            name, value = map(unquote, folder.split("=", 1))
            cells = pa.repeat("" if value == "__HIVE_DEFAULT_PARTITION__" else value, sheet.size)
            columns.setdefault(tidy(name), pa.chunked_array([cells]))
    return replace(sheet, columns=columns)


def _read_parquet(file: StoragePath) -> Iterator[Sheet]:
    with reading(file.path), _open_parquet(file) as parquet:
        yield from _sheets_of(file.path, _parquet_batches(parquet))


def _read_arrow(file: StoragePath) -> Iterator[Sheet]:
    with arrow.open_arrow(file) as (schema, batches):
        check_columns(len(schema), file.path)
        classes, max_bytes = arrow.class_columns(schema), sheet_bytes(len(schema)) // _BATCHES_PER_SHEET
        pieces = (
            arrow.with_class_names(piece, classes)
            for batch in filter(len, batches)
            for piece in arrow.slices(batch, max(max_bytes * len(batch) // _cost(batch), 1))
        )
        yield from _sheets_of(file.path, pieces)


def _sheets_of(path: str, batches: Iterator[pa.RecordBatch]) -> Iterator[Sheet]:
    held: list[pa.RecordBatch] = []
    first_row = size = 0
    for batch in batches:
        if size >= sheet_bytes(batch.num_columns):
            yield (full := _columnar_sheet(path, held, first_row))
            first_row, size, held = first_row + full.size, 0, []
        held.append(batch)
        size += _cost(batch)
    if held:
        yield _columnar_sheet(path, held, first_row)


@contextmanager
def _open_parquet(file: StoragePath) -> Iterator[ParquetFile]:
    # Without these options, pyarrow holds a whole row group, which may be the whole file.
    options = {"pre_buffer": False, "buffer_size": 1 << 16}
    if file.codec is None:
        with file.filesystem.open_input_file(file.path) as source:
            yield sheets.parquet_file(source, file.path, **options)
    else:  # the footer comes first, and a compressed stream cannot seek to it
        with open_data(file) as stream, tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(stream, copy)
            yield sheets.parquet_file(copy, file.path, **options)


def _parquet_batches(parquet: ParquetFile) -> Iterator[pa.RecordBatch]:
    # The footer counts a repeated value once, so a few rows are measured too.
    probe = next(parquet.iter_batches(_PROBED_ROWS, use_threads=False), None)
    if probe is None or not len(probe):
        return
    probed_width = _cost(probe) // len(probe)
    for number in range(parquet.num_row_groups):
        if (group := parquet.metadata.row_group(number)).num_rows:
            width = max(probed_width, group.total_byte_size // group.num_rows)
            rows = max(1, sheet_bytes(probe.num_columns) // _BATCHES_PER_SHEET // width)
            yield from parquet.iter_batches(rows, row_groups=[number], use_threads=False)


def _cost(batch: pa.RecordBatch) -> int:
    """The bytes that the rows take, counting each cell as a float64 at least."""
    sizes = (max(getattr(column, "indices", column).nbytes, 8 * len(batch)) for column in batch.columns)
    return max(sum(sizes), _MIN_ROW_BYTES * len(batch))


def _columnar_sheet(path: str, batches: list[pa.RecordBatch], first_row: int) -> Sheet:
    table = pa.Table.from_batches(batches)
    table.validate(full=True)
    columns, index, notes = named_columns(table, path)
    return Sheet(path, columns, len(table), lambda row: f"{path}, row {first_row + row + 1}", notes, index=index)


class _Spool:
    """Keeps sheets in a file, so that a table bigger than memory is parsed once and then read column by column."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._places: dict[tuple[str, ...], dict[str, int]] = {}  # shared, since a table may be very wide

    def store(self, sheet: Sheet, source: _TableFile, number: int) -> Sheet:
        """Write a sheet out, and return one that reads from the spool. `number` is its place in the source."""
        offsets = [self._file.tell()]
        for values in sheet.columns.values():
            table = pa.table([values], [""])
            with pa.ipc.new_stream(self._file, table.schema) as writer:
                writer.write_table(table)
            offsets.append(self._file.tell())
        self._file.flush()
        names = tuple(sheet.columns)
        places = self._places.setdefault(names, {name: place for place, name in enumerate(names)})
        return replace(
            sheet,
            columns=_SpooledColumns(self._file, places, np.array(offsets)),
            place=lambda row: next(islice(source.sheets(), number, None)).place(row),
            index={},
            originals=None,
        )


class _SpooledColumns(Mapping[str, pa.ChunkedArray]):
    def __init__(self, file: IO[bytes], places: dict[str, int], offsets: Indices) -> None:
        self._file, self._places, self._offsets = file, places, offsets

    def __getitem__(self, name: str) -> pa.ChunkedArray:
        place = self._places[name]
        start, stop = self._offsets[place : place + 2]
        return pa.ipc.open_stream(os.pread(self._file.fileno(), stop - start, start)).read_all()[0]

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)
