"""About how many rows some files have, from the start of the first."""

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet

from orchestrator.data.tables import Table
from orchestrator.data.tables.files import File, reading

_SAMPLE_BYTES = 1 << 24


def estimate_rows(files: Sequence[File], pieces: Iterator[Table]) -> int:
    """Files that are quick to read are counted exactly."""
    sizes: list[int] = [file.filesystem.get_file_info(file.path).size for file in files]
    first, size = next((file, size) for file, size in zip(files, sizes, strict=True) if size)
    if sum(sizes) <= _SAMPLE_BYTES:
        return sum(map(len, pieces))
    with reading(first.path), first.filesystem.open_input_file(first.path) as raw:
        if first.extension in (".parquet", ".pq"):
            return round(int(pyarrow.parquet.read_metadata(raw).num_rows) * sum(sizes) / size)
        stream = pa.CompressedInputStream(raw, first.codec) if first.codec else raw
        lines = bytes(stream.read(_SAMPLE_BYTES)).count(b"\n") * sum(sizes) / int(raw.tell())
    is_json = first.extension in (".jsonl", ".ndjson", ".json")
    return round(lines / (1 if is_json else _lines_per_row(next(pieces))))


def _lines_per_row(table: Table) -> float:
    """A quoted cell may span lines."""
    return 1 + sum(str(cell).count("\n") for name in table.names for cell in table.values(name)) / len(table)
