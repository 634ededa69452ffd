"""The file of predictions: CSV or Parquet, written as the rows come, and visible only once it is whole."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from orchestrator.errors import InputError
from orchestrator.storage.paths import StoragePath

_FORMULA = r"^[=+\-@\t\r]"
_HARMLESS = r"(?i)^[+-]+([\d.,\s\p{Zs}\p{Sc}]*(e[+-]?\d+)?%?|inf)$"  # an amount, or a dash for no value


def check_destination(path: Path) -> None:
    if path.suffix.lower() not in (".csv", ".parquet") or path.is_dir():
        raise InputError(f"--out: {path} must be a file that ends in .csv or .parquet.")


def write_rows(path: Path, tables: Iterable[pa.Table]) -> tuple[int, list[str]]:
    """Write the tables in the first one's columns. Return the number of rows, and notes for the user."""
    pieces = iter(tables)
    if (first := next(pieces, None)) is None:
        raise InputError("There are no rows to predict for.")
    writer = _PredictionWriter(first.schema)
    path.parent.mkdir(parents=True, exist_ok=True)
    with StoragePath.of(path).atomic_write() as partial:
        write = writer.write_csv if path.suffix.lower() == ".csv" else writer.write_parquet
        write(partial, writer.aligned(chain([first], pieces)))
    return writer.rows, list(writer.notes)


class _PredictionWriter:
    def __init__(self, schema: pa.Schema) -> None:
        # A column that is empty so far could hold anything later, so it becomes text.
        self._schema = pa.schema([(f.name, pa.string() if pa.types.is_null(f.type) else f.type) for f in schema])
        self.rows = 0
        self.notes: dict[str, None] = {}

    def aligned(self, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        names = self._schema.names
        for table in tables:
            present, own = set(table.column_names), {name.casefold(): name for name in table.column_names}
            found = [name if name in present else own.get(name.casefold()) for name in names]
            for name in sorted(present.difference(found)):
                self.notes[f"The input's column {name!r} is left out, since its first rows lack it."] = None
            self.rows += len(table)
            yield pa.table([pa.nulls(len(table)) if name is None else table[name] for name in found], names)

    def write_parquet(self, path: Path, tables: Iterable[pa.Table]) -> None:
        with pyarrow.parquet.ParquetWriter(path, self._schema) as writer:
            for table in tables:
                try:
                    writer.write_table(table.cast(self._schema))
                except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
                    message = f"--out: a column changes its type, which Parquet cannot hold ({error}). Write a .csv."
                    raise InputError(message) from None

    def write_csv(self, path: Path, tables: Iterable[pa.Table]) -> None:
        header = io.StringIO()
        csv.writer(header, lineterminator="\n").writerow(self._as_cells(pa.array(self._schema.names)).to_pylist())
        with path.open("wb") as file:
            file.write(header.getvalue().encode())
            for table in tables:
                cells = pa.table([self._as_cells(column) for column in table.columns], table.column_names)
                texts = [column for column in cells.columns if column.type == pa.large_string()]
                # pyarrow quotes either all text or none, and a CSV's numbers are text here.
                is_plain = not any(pc.any(pc.match_substring_regex(text, '[,"\r\n]')).as_py() for text in texts)
                options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none" if is_plain else "needed")
                pyarrow.csv.write_csv(cells, file, options)

    def _as_cells(self, column: pa.Array) -> pa.Array:
        if pa.types.is_primitive(column.type):
            return column
        try:
            text = column.cast(pa.large_string())
        except pa.ArrowException:  # lists, structs and bytes
            values = [v if v is None else json.dumps(v, ensure_ascii=False, default=str) for v in column.to_pylist()]
            return pa.array(values, pa.large_string())
        is_formula = pc.and_not(pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _HARMLESS))
        if not pc.any(is_formula).as_py():
            return text
        self.notes["Text that a spreadsheet would run as a formula now starts with '. Parquet keeps it as is."] = None
        return pc.if_else(is_formula, pc.utf8_replace_slice(text, 0, 0, "'"), text)
