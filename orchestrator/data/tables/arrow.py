"""Reading Arrow files in pieces, and the class names that Hugging Face's `datasets` keeps in a schema."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data.files import reading
from orchestrator.errors import InputError
from orchestrator.storage.paths import StoragePath

_FILE_MAGIC = b"ARROW1"


@contextmanager
def open_arrow(file: StoragePath) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
    """Yield the schema and the batches of a file in either of Arrow's formats. `save_to_disk` writes a stream."""
    if file.codec:
        raise InputError(f"{file.path}: an Arrow file is read in place, so it must be uncompressed.")
    # One batch may be the whole file. A map leaves it on the disk.
    with (
        reading(file.path),
        file.filesystem.open_input_file(file.path) if file.bucket else pa.memory_map(file.path) as source,
    ):
        is_stream = source.read(len(_FILE_MAGIC)) != _FILE_MAGIC
        source.seek(0)
        reader = pa.ipc.open_stream(source) if is_stream else pa.ipc.open_file(source)
        yield reader.schema, iter(reader) if is_stream else map(reader.get_batch, range(reader.num_record_batches))


def count_rows(file: StoragePath) -> int:
    with open_arrow(file) as (_, batches):
        return sum(map(len, batches))


def slices(batch: pa.RecordBatch, rows: int) -> Iterator[pa.RecordBatch]:
    return (batch.slice(start, rows) for start in range(0, len(batch), rows))


def class_names(schema: pa.Schema, column: str) -> list[str]:
    """The column's ClassLabel names, or none."""
    try:
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]
        names = [str(name) for name in feature["names"]]
    except (TypeError, KeyError, ValueError):
        return []
    uses = Counter(names)  # a crane is a bird and a machine
    return [name if uses[name] == 1 else f"{name} ({number})" for number, name in enumerate(names)]


def class_columns(schema: pa.Schema) -> dict[int, Sequence[str]]:
    """The names of each ClassLabel column, by its position."""
    if b"ClassLabel" not in (schema.metadata or {}).get(b"huggingface", b""):
        return {}
    whole = (place for place, column in enumerate(schema) if pa.types.is_integer(column.type))
    return {place: names for place in whole if (names := class_names(schema, schema.field(place).name))}


def with_class_names(batch: pa.RecordBatch, columns: dict[int, Sequence[str]]) -> pa.RecordBatch:
    """The batch with names in place of numbers. A label of -1 is missing."""
    for place, names in columns.items():
        numbers = pc.if_else(pc.less(batch[place], 0), None, batch[place])
        batch = batch.set_column(place, batch.schema.field(place).name, pa.array(names).take(numbers))
    return batch
