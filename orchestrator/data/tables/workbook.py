"""Reading a table from an Excel or OpenDocument workbook, through calamine, which holds a worksheet in memory."""

import io
import re
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, time
from itertools import chain, islice
from typing import Any
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    MergedCellsNotLoaded,
    MergedCellsNotSupported,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from orchestrator.config.data import DataConfig
from orchestrator.data.compression import open_data
from orchestrator.data.files import reading
from orchestrator.data.tables import header as headers
from orchestrator.data.tables.header import SAMPLE_ROWS, Row
from orchestrator.data.tables.sheet import Sheet, loosely, named_columns, sheet_bytes, tidy
from orchestrator.errors import Fix, InputError
from orchestrator.formatting import abbreviated_list
from orchestrator.storage.paths import StoragePath

_CELL_BYTES = 32  # as a Python object
_XML_BYTES = 1 << 20
_MAX_CELLS = 200_000_000  # calamine sets 32 bytes aside for each, the empty ones too
_RANGE = re.compile(rb'<dimension ref="([A-Z]+)(\d+):([A-Z]+)(\d+)"')
_FORMULA = re.compile(rb'<c r="(\w+)"[^<]*<f(?:[^<]*/>|[^<]*</f>)(?:<v>([^<]*))?')

Values = tuple[int, list[Any]]
"""A row's number, from 1, and its cells. An empty cell is ""."""


@dataclass(frozen=True)
class _Found:
    """A worksheet, and where its table starts."""

    name: str
    height: int
    sample: list[Row]
    header: Row
    fit: tuple[bool, bool]
    """Whether the header has an expected name, and is the first wide row, unlike in a list of the columns."""


def read_workbook(file: StoragePath, data: DataConfig, expected: Sequence[str], *, is_later: bool) -> Iterator[Sheet]:
    """Yield the rows of the worksheet whose header has one of the `expected` names."""
    with reading(file.path), open_data(file) as stream:
        content = stream.read()
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        with reading(file.path):
            names = _names_to_try(book, file.path, data, is_later)
            warnings = {name: _inspect(content, name, file.path) for name in names}
        found = _choose([one for name in names if (one := _find_table(book, name, data, expected))], file.path)
        worksheet = _load(book, found.name)
    except CalamineError as error:
        advice = "If it has a password, save it without. If it is really text, rename it to .csv."
        raise InputError(f"{file.path} cannot be read as a workbook: {error}. {advice}") from None

    place, header = f"{file.path}, sheet {found.name!r}", found.header
    if not header.cells:
        raise headers.wrong_width(place, found.sample, data)
    below = [row for row in found.sample if row.line > header.line]
    doubts = [*headers.check_header(place, header, below, data, expected), *warnings[found.name]]
    notes = [f"the sheet is {found.name!r}"] if len(book.sheet_names) > 1 else []
    if header.line > found.sample[0].line:
        notes.append(f"the table starts in row {header.line}, and what stands above it is left out")
    names = header.cells + [""] * (worksheet.width - len(header.cells))
    used = _used_columns(worksheet, names, header.last_line)
    may_repeat = len(used) > 1 and any(map(str.isalpha, "".join(names)))
    rows = (row for row in _rows(worksheet) if row[0] > header.last_line and not (may_repeat and row[1] == names))
    while part := list(islice(rows, max(sheet_bytes(len(used)) // _CELL_BYTES // len(used), 1))):
        sheet = _sheet(file.path, place, part, {column: names[column] for column in used}, data.decimal)
        yield replace(sheet, notes=[*notes, *sheet.notes], warnings=doubts, rows_in_file=found.height)


def _names_to_try(book: CalamineWorkbook, path: str, data: DataConfig, is_later: bool) -> list[str]:
    """The sheet in `data.sheet`, or all that are visible. That setting describes the training files."""
    if data.sheet and (named := [name for name in book.sheet_names if loosely(name) == loosely(data.sheet)]):
        return named
    if data.sheet and not is_later:
        has = abbreviated_list(list(map(repr, book.sheet_names)))
        raise InputError(f"{path} has no sheet {data.sheet!r}. It has {has}.", key="data.sheet")
    shown = (SheetTypeEnum.WorkSheet, SheetVisibleEnum.Visible)
    return [sheet.name for sheet in book.sheets_metadata if (sheet.typ, sheet.visible) == shown]


def _load(book: CalamineWorkbook, name: str) -> CalamineSheet:
    try:
        return book.get_sheet_by_name(name, load_merged_cells=True)
    except MergedCellsNotSupported:  # in .ods
        return book.get_sheet_by_name(name, load_merged_cells=False)


def _find_table(book: CalamineWorkbook, name: str, data: DataConfig, expected: Sequence[str]) -> _Found | None:
    worksheet, names_one = (
        _load(book, name),
        headers.naming_one_of([*filter(None, expected)]),
    )
    rows = (Row(number, number, list(map(_text, cells))) for number, cells in _rows(worksheet))
    first = list(islice(rows, SAMPLE_ROWS))
    if not first:
        return None
    if isinstance(data.header_line, int):
        named = [row for row in islice(chain(first, rows), data.header_line) if row.line == data.header_line]
        if named and (names_one(named[0]) or not any(map(names_one, first))):
            return _Found(name, worksheet.height, first, named[0], (names_one(named[0]), True))
    header = headers.find_header(first, names_one)
    if data.columns and not headers.has_names(header, data.columns):
        start = next((row for row in first if sum(map(bool, row.cells)) > 1 or len(data.columns) <= 2), first[0])
        body = [row for row in first if row.line >= start.line]
        given = headers.given_names(body, data, expected)
        return _Found(name, worksheet.height, body, Row(start.line, start.line - 1, given or []), (bool(given), True))
    is_first = header == headers.find_header(first, lambda _: False)
    # In a header of two rows, a name without a group above it is merged down.
    bottoms = [end[0] + 1 for start, end in _merges(worksheet) if start[0] + 1 == header.line]
    header = next((row for row in first if row.line == max(bottoms, default=0) and names_one(row)), header)
    return _Found(name, worksheet.height, first, header, (names_one(header), is_first))


def _choose(found: list[_Found], path: str) -> _Found:
    if not found:
        raise InputError(f"{path} is empty.")
    fit = max(one.fit for one in found)
    best = [one for one in found if one.fit == fit]
    largest = max(best, key=lambda one: one.height)
    if len(best) > 1 and fit[0]:
        names = abbreviated_list([repr(one.name) for one in best])
        note = f"The sheets {names} all have the columns. The longest, {largest.name!r}, is read, by data.sheet."
        raise InputError(
            f"{path}: the sheets {names} all have the columns. Name one in data.sheet.",
            key="data.sheet",
            fix=Fix({"data.sheet": largest.name}, note),
        )
    return largest


def _rows(worksheet: CalamineSheet) -> Iterator[Values]:
    """The rows that hold anything, from the first column that does. A cell that is merged down fills its rows."""
    if worksheet.start is None:
        return
    left = worksheet.start[1]
    merges: dict[int, list[tuple[int, int]]] = {}
    for (top, column), (bottom, _) in _merges(worksheet):
        if bottom > top and 0 <= column - left < worksheet.width:
            merges.setdefault(top, []).append((column - left, bottom))
    carried: dict[int, tuple[Any, int]] = {}
    for number, row in enumerate(worksheet.iter_rows()):
        cells = list(row[-worksheet.width :])
        is_filled = any(cell != "" and not (isinstance(cell, str) and cell.isspace()) for cell in cells)
        carried = {column: held for column, held in carried.items() if held[1] >= number}
        for column, (value, _) in carried.items():
            cells[column] = value
        carried |= {column: (cells[column], bottom) for column, bottom in merges.get(number, ())}
        if is_filled:
            yield number + 1, cells


def _merges(worksheet: CalamineSheet) -> list[tuple[tuple[int, int], tuple[int, int]]]:
    try:
        return worksheet.merged_cell_ranges
    except (MergedCellsNotSupported, MergedCellsNotLoaded):
        return []


def _used_columns(worksheet: CalamineSheet, names: list[str], last_line: int) -> list[int]:
    """The columns that have a name, or a value below the header."""
    unused = {column for column, name in enumerate(names) if not name.strip()}
    for number, cells in _rows(worksheet) if unused else ():
        if number > last_line:
            unused = {column for column in unused if not _text(cells[column]).strip()}
    return [column for column in range(len(names)) if column not in unused]


def _sheet(path: str, place: str, rows: list[Values], names: dict[int, str], decimal: str) -> Sheet:
    lines = np.array([number for number, _ in rows])
    cells = [[row[column] for _, row in rows] for column in names]
    table = pa.table([_column(values, decimal) for values in cells], names=list(names.values()))
    columns, index, notes = named_columns(table, place)
    with_floats = {
        tidy(name) for name, values in zip(names.values(), cells, strict=True) if any(map(_has_fraction, values))
    }
    return Sheet(
        path,
        columns,
        len(rows),
        lambda row: f"{place}, row {lines[row]}",
        notes,
        point_is_usual=False,  # a number that is kept as text is written as its author's country does
        index=index,
        with_floats=with_floats,
    )


def _column(cells: list[Any], decimal: str) -> pa.Array:
    """Numbers if all the filled cells are, so that no decimal mark is in doubt. Otherwise text."""
    filled = [cell for cell in cells if cell != ""]
    kinds = set(map(type, filled))
    if filled and kinds <= {int, float}:
        numbers = pa.array([None if cell == "" else float(cell) for cell in cells], pa.float64())
        return numbers if any(map(_has_fraction, filled)) else numbers.cast(pa.int64())
    if datetime in kinds:  # calamine gives midnight as a date
        cells = [datetime.combine(cell, time()) if type(cell) is date else cell for cell in cells]
    mark = "," if decimal == "comma" else "."
    return pa.array(
        [_text(cell).replace(".", mark) if type(cell) is float else _text(cell) for cell in cells], pa.string()
    )


def _has_fraction(cell: Any) -> bool:
    """Whether a cell is a number that cannot be written as an integer."""
    return type(cell) is float and not (cell.is_integer() and abs(cell) <= 2**53)


def _text(cell: Any) -> str:
    if type(cell) is float and not _has_fraction(cell):
        return str(int(cell))
    return str(cell).lower() if type(cell) is bool else str(cell)


def _inspect(content: bytes, name: str, path: str) -> list[str]:
    """Look at an .xlsx worksheet for what calamine does not tell. Refuse a vast range, and warn of bare formulas.

    Libraries write formulas with no result, or with 0, and leave it to Excel to calculate them.
    """
    if not zipfile.is_zipfile(io.BytesIO(content)):
        return []
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if (part := _part_of(archive, name)) is None:
            return []
        is_uncalculated = b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
        first, rest = None, b""
        with archive.open(part) as xml:
            while block := xml.read(_XML_BYTES):
                if not rest and (used := _RANGE.search(block)):
                    _check_range(used, f"{path}, sheet {name!r}")
                if not is_uncalculated:
                    return []
                whole, _, rest = (rest + block).rpartition(b"</c>")
                for formula in _FORMULA.finditer(whole):
                    if formula[2] not in (None, b"", b"0"):
                        return []
                    first = first or formula[1].decode()
    advice = "Open the workbook in a spreadsheet program, and save it."
    problem = f"has formulas that were never calculated, such as {first}, which are read as empty or 0"
    return [f"{path}, sheet {name!r} {problem}. {advice}"] if first else []


def _part_of(archive: zipfile.ZipFile, name: str) -> str | None:
    """The file in an .xlsx archive that holds a worksheet."""
    files = set(archive.namelist())
    if not files >= {"xl/workbook.xml", "xl/_rels/workbook.xml.rels"}:
        return None
    sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
    ids = {
        value for sheet in sheets if sheet.get("name") == name for key, value in sheet.items() if key.endswith("}id")
    }
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = (link.get("Target", "") for link in links if link.get("Id") in ids)
    return next((part for target in targets if (part := f"xl/{target.removeprefix('/xl/')}") in files), None)


def _check_range(used: re.Match[bytes], place: str) -> None:
    left, right = (sum((letter - 64) * 26**power for power, letter in enumerate(used[n][::-1])) for n in (1, 3))
    if (right - left + 1) * (int(used[4]) - int(used[2]) + 1) > _MAX_CELLS:
        raise InputError(
            f"{place} reaches to {(used[3] + used[4]).decode()}, which is over the limit of {_MAX_CELLS:,} cells. "
            "Delete the rows and columns beyond the table, or save it as CSV."
        )
