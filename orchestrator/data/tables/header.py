"""Finding the header among the first rows of a text file or a worksheet, and noticing that there is none."""

import re
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import median_low, mode
from typing import NamedTuple

from orchestrator.config.data import DataConfig
from orchestrator.data.tables.cells import NO_NUMBER
from orchestrator.data.tables.sheet import loosely
from orchestrator.errors import Fix, InputError
from orchestrator.formatting import abbreviated_list

SAMPLE_ROWS = 100

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")


class Row(NamedTuple):
    line: int
    last_line: int
    cells: list[str]

    @property
    def reach(self) -> int:
        """The number of cells up to the last that is filled."""
        return next((n for n in range(len(self.cells), 0, -1) if self.cells[n - 1].strip()), 0)


def naming_one_of(expected: Sequence[str]) -> Callable[[Row], bool]:
    """A test of whether a row has one of these names."""
    wanted = set(map(loosely, expected))
    return lambda row: any(loosely(cell) in wanted for cell in row.cells)


def find_header(sample: Sequence[Row], names_one: Callable[[Row], bool]) -> Row:
    """The row that has an expected name; failing that, the first that is as wide as the table."""
    # A title may mention the name too, but it does not reach as far across as the table.
    usual_reach = median_low(row.reach for row in sample)
    wide_first = sorted(sample, key=lambda row: row.reach < usual_reach)
    return next(filter(names_one, wide_first), wide_first[0])


def has_names(row: Row, columns: Sequence[str]) -> bool:
    """Whether a row is a header with the names in `data.columns`. One alone may be a value, as spam is."""
    found = set(map(loosely, row.cells)) & set(map(loosely, columns))
    return len(found) >= min(len(row.cells), 2)


def given_names(sample: Sequence[Row], data: DataConfig, expected: Sequence[str]) -> list[str] | None:
    """The names of `data.columns` for rows without a header, or None if the rows have another number of cells.

    A file to predict for may lack the target.
    """
    columns, width = list(data.columns or ()), mode(len(row.cells) for row in reversed(sample))
    inputs = [name for name in columns if loosely(name) != loosely(data.target or "")]
    # Cells that are empty in every row come from a delimiter at the end of each line.
    if len(columns) == width or max(row.reach for row in sample) <= len(columns) < width:
        return columns + [""] * (width - len(columns))
    return inputs if width == len(inputs) and not expects_target(data, expected) else None


def expects_target(data: DataConfig, expected: Sequence[str]) -> bool:
    """Whether a file is read for its targets too, as it is for all but predictions."""
    return bool(data.target) and loosely(data.target or "") in map(loosely, expected)


def wrong_width(path: str, sample: Sequence[Row], data: DataConfig) -> InputError:
    width = mode(len(row.cells) for row in reversed(sample))
    row = next(row for row in sample if len(row.cells) == width)
    return InputError(
        f"{path}:{row.line}: this row has {width} cell(s), but data.columns has {len(data.columns or ())} name(s). "
        "Give one name for each column, in order.",
        key="data.columns",
    )


def check_header(path: str, header: Row, rows: Sequence[Row], data: DataConfig, expected: Sequence[str]) -> list[str]:
    """Refuse a header that is plainly a row of data. Return a warning if it may be one."""
    if data.header_line != "auto" or data.columns:
        return []
    cells = [cell.strip() for cell in header.cells[: header.reach]]
    rows = [row for row in rows if len(row.cells) >= len(cells) and row.cells != header.cells]
    wanted, numbers, recurs, is_name = set(map(loosely, expected)) - {""}, [], False, False
    for place, cell in enumerate(cells):
        values = [value for row in rows if not _is_missing(value := row.cells[place].strip())]
        if 2 * sum(bool(_NUMBER.fullmatch(value)) for value in values) <= len(values):
            recurs |= cell in values
            is_name |= loosely(cell) in wanted and cell not in values
        elif _NUMBER.fullmatch(cell):
            numbers.append(float(cell.replace(",", ".")))
        elif not _is_missing(cell):
            return []  # a word above numbers
    # Columns may be named by numbers, such as years, wavelengths or the positions that pandas writes.
    steps = [after - before for before, after in pairwise(numbers)]
    is_unordered = bool(steps) and min(steps) <= 0 <= max(steps)
    is_numbered = set(steps) == {1} or (len(steps) > 1 and min(steps) > 0 and not any(one % 1 for one in numbers))
    if not (is_unordered if is_name else recurs or (numbers and not is_numbered)):
        return []

    width = max(row.reach for row in (header, *rows))
    names = [f"column_{number}" for number in range(1, width + 1)]
    shown = f"{path}:{header.line}: {abbreviated_list([repr(cell[:30]) for cell in cells], 4)}"
    advice = (
        f"If the file has no header, give its {width} column names in data.columns. "
        f"If this is the header, set data.header_line to {header.line}."
    )
    lacks_target = expects_target(data, expected) and not wanted & set(map(loosely, cells))
    if is_name or not (is_unordered or lacks_target):
        return [f"{shown} is read as the header, but looks like a row of data. {advice}"]
    note = f"{path} has no header, so data.columns calls its columns column_1 to {names[-1]}."
    problem = f"{shown} looks like a row of data, and not like column names. {advice}"
    if data.target and loosely(data.target) not in names:
        raise InputError(f"{problem} Or let init number the columns, with a target such as --target {names[-1]}.")
    raise InputError(problem, fix=Fix({"data.columns": names}, note))


def _is_missing(cell: str) -> bool:
    return not cell or cell.lower() in NO_NUMBER
