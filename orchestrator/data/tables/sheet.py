"""A sheet: a few megabytes of rows from one file, as the reader of any format gives them.

The rules for column names, the limits on columns and classes, and the joining of schemas hold for all formats too.
"""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow.parquet import ParquetFile

from orchestrator.errors import InputError

ArrowColumns = Mapping[str, pa.ChunkedArray]

SHEET_BYTES = 1 << 23  # of text or of values; working on a sheet takes several times as much
_COLUMNS_PER_SHEET, _MAX_WIDENING = 1000, 10
# Both are checked before the memory is spent.
MAX_COLUMNS = 100_000
MAX_CLASSES = 100_000

_PANDAS_INDEX = re.compile(r"Unnamed: 0(\.\d+)?|__index_level_\d+__")
_UNSEEN = dict.fromkeys([0x200B, 0x200E, 0x200F, 0x2060, 0xFEFF])  # spaces of no width, and marks of direction


@dataclass(frozen=True)
class Sheet:
    """Consecutive rows of one file."""

    path: str
    columns: ArrowColumns
    """The values in the file's own types, which for CSV means text."""
    size: int
    place: Callable[[int], str]
    """Where a row is, for a message. It may read the file again."""
    notes: Sequence[str] = ()
    """What the reader decided or left out."""
    point_is_usual: bool = True
    """Whether 1.234 is a decimal unless other cells say otherwise."""
    index: ArrowColumns = field(default_factory=dict)
    """The saved row index, which is no column to learn from."""
    originals: Callable[[], Mapping[str, list[Any]]] | None = None
    """The values as written, where `columns` had to turn them into text."""
    text_bytes: int = 0
    """The size of the text that it was read from."""
    rows_in_file: int = 0
    """The height of the worksheet that it was read from."""
    delimiter: str | None = None
    has_quoting: bool = True
    misreads_utf8: bool = False
    """Whether the file is plainly UTF-8, and was read in another encoding."""
    warnings: Sequence[str] = ()
    """What the reader may have misread."""
    with_floats: Collection[str] = ()
    """The columns of text in which the reader has written a workbook's numbers."""

    def take(self, rows: NDArray[np.intp]) -> "Sheet":
        """The sheet with only these rows, which keep their places in the file."""

        @cache
        def originals() -> dict[str, list[Any]]:
            assert self.originals is not None
            return {name: [values[row] for row in rows] for name, values in self.originals().items()}

        return replace(
            self,
            columns={name: values.take(rows) for name, values in self.columns.items()},
            index={name: values.take(rows) for name, values in self.index.items()},
            size=len(rows),
            place=lambda row: self.place(int(rows[row])),
            originals=originals if self.originals else None,
        )

    def values(self, name: str) -> list[Any]:
        originals = self.originals() if self.originals else {}
        return originals[name] if name in originals else list(self.columns[name].to_pylist())

    def as_arrow(self) -> pa.Table:
        columns = {**self.index, **self.columns}
        for name, values in (self.originals() if self.originals else {}).items():
            kinds = set(map(type, values)) - {NoneType}
            if len(kinds) == 1 or kinds == {int, float}:
                with suppress(pa.ArrowException, OverflowError):
                    columns[name] = pa.array(values)
        return pa.table(columns)


def sheet_bytes(columns: int) -> int:
    """The size in bytes of a sheet with this number of columns.

    Each column of each sheet has a fixed cost. At one size, a table ten times as wide would pay it a hundred times.
    """
    return SHEET_BYTES * min(max(columns // _COLUMNS_PER_SHEET, 1), _MAX_WIDENING)


def tidy(name: str) -> str:
    """Even out what nobody can see in a name or label: spacing, and how accents are composed."""
    return " ".join(unicodedata.normalize("NFC", name.translate(_UNSEEN)).split())


def loosely(name: str) -> str:
    """A column's name without regard to letter case, spacing, or the # with which NumPy starts a header."""
    return tidy(name).casefold().removeprefix("# ")


def group_by_loose_name(names: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[loosely(name)].append(name)
    return groups


class Names:
    """Column names in order, each of which is found in constant time."""

    def __init__(self, names: Iterable[str]) -> None:
        self.all = dict.fromkeys(names)

    def matching(self, wanted: str) -> list[str]:
        """The names that `wanted` may mean: itself, or else those that differ from it only in letter case."""
        return [exact] if (exact := tidy(wanted)) in self.all else self._by_loose_name.get(loosely(wanted), [])

    @cached_property
    def _by_loose_name(self) -> dict[str, list[str]]:
        return group_by_loose_name(self.all)


def matching(wanted: str, names: Iterable[str]) -> list[str]:
    return Names(names).matching(wanted)


def named_columns(table: pa.Table, place: str) -> tuple[ArrowColumns, ArrowColumns, list[str]]:
    """Key the columns by their tidied names. Set a saved row index apart, with a note."""
    columns, index, notes = {}, {}, []
    for number, (name, values) in enumerate(zip(map(tidy, table.column_names), table.columns, strict=True), 1):
        if _PANDAS_INDEX.fullmatch(name) or (not name and number == 1):
            index[name] = values
            notes.append(f"column {number} is left out as a row index, since it has no name of its own")
        elif not name:
            raise InputError(
                f"{place}: column {number} has values but no name. Name it or remove it. If each row starts with a "
                "name of its own, as R writes them, put a delimiter at the start of the header."
            )
        elif name in columns:
            raise InputError(f"{place}: two columns are called {name!r}. Rename or remove one.")
        else:
            columns[name] = values
    return columns, index, notes


def check_columns(count: int, place: str) -> None:
    if count > MAX_COLUMNS:
        raise _too_wide(place)


def check_classes(count: int, place: str, advice: str, key: str) -> None:
    if count > MAX_CLASSES:
        raise InputError(f"{place} has more than the limit of {MAX_CLASSES:,} classes. {advice}", key=key)


def parquet_file(source: Any, path: str, **options: Any) -> ParquetFile:
    """Open a Parquet file, unless it has too many columns."""
    # A footer that lists a million columns takes gigabytes to read. Each level of a nested column is an entry.
    max_entries = 3 * MAX_COLUMNS
    try:
        parquet = ParquetFile(source, thrift_container_size_limit=max_entries, **options)
    except OSError as error:
        if "Exceeded size limit" not in str(error):
            raise
        raise _too_wide(path, f", or of {max_entries:,} row groups") from None
    check_columns(parquet.metadata.num_columns, path)
    return parquet


def _too_wide(place: str, other_limit: str = "") -> InputError:
    return InputError(
        f"{place}: the table has more than the limit of {MAX_COLUMNS:,} columns{other_limit}. "
        "If each example is a column, transpose it, so that each is a row."
    )


def common_schema(known: pa.Schema, new: pa.Schema) -> pa.Schema:
    """A schema with the columns of both. Where no type holds the values of both, text does."""
    types = dict(zip(known.names, known.types, strict=True))
    present = set(new.names)
    unclaimed = Names(name for name in types if name not in present)
    for column in new:
        name = column.name if column.name in types else next(iter(unclaimed.matching(column.name)), column.name)
        pair = [pa.schema([(name, kind)]) for kind in (types.get(name, column.type), column.type)]
        try:
            types[name] = pa.unify_schemas(pair, promote_options="permissive").types[0]
        except pa.ArrowException:
            types[name] = pa.string()
    return pa.schema(types)


def conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """The table cast to a common schema, with nulls for the columns that it lacks."""
    wanted, present = set(schema.names), set(table.column_names)
    unclaimed = Names(name for name in table.column_names if name not in wanted)
    columns = []
    for column in schema:
        names = [column.name] if column.name in present else unclaimed.matching(column.name)
        columns.append(_cast(table[names[0]], column.type) if names else pa.nulls(len(table), column.type))
    return pa.table(columns, schema=schema)


def as_text(values: Sequence[Any]) -> pa.Array:
    texts = [value if value is None or isinstance(value, str) else json.dumps(value, default=str) for value in values]
    return pa.array(texts, pa.string())


def _cast(values: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray | pa.Array:
    with suppress(pa.ArrowException):
        return values.cast(kind, safe=False)
    return as_text(values.to_pylist()) if kind == pa.string() else pa.array(values.to_pylist(), kind)
