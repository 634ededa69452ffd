"""Data of any size, and a config that trains a small model on it."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet

ROW_GROUP_BYTES = 10**8
COLOURS = pa.array([f"colour {number}" for number in range(12)])


def table(folder, size, columns):
    """A Parquet file of about `size` bytes: random float64 columns, a category and two classes."""
    path, generator = folder / "table.parquet", np.random.default_rng(0)
    rows = ROW_GROUP_BYTES // (8 * columns)

    def row_group():
        numbers = {f"x{number}": generator.normal(size=rows) for number in range(columns)}
        colours = COLOURS.take(generator.integers(len(COLOURS), size=rows))
        return pa.table({**numbers, "colour": colours, "label": (numbers["x0"] > numbers["x1"]).astype(np.int8)})

    first = row_group()
    with pyarrow.parquet.ParquetWriter(path, first.schema, use_dictionary=["colour", "label"]) as writer:
        for number in range(size // ROW_GROUP_BYTES):
            writer.write_table(row_group() if number else first, row_group_size=rows)
    return {
        "task": {"name": "tabular"},
        "data": {"train": str(path), "target": "label"},
        "training": {"global_batch_size": 1024},
    }


def tokens(folder, size):
    """A sparse file of `size` uint16 ids, which takes no disk, and a small one to validate on."""
    for name, count in {"train": size, "validation": 20_000}.items():
        with (folder / f"{name}.bin").open("wb") as file:
            np.random.default_rng(0).integers(512, size=20_000, dtype=np.uint16).tofile(file)
            file.truncate(2 * count)
    options = {"layers": 1, "heads": 2, "width": 32, "context": 64, "vocabulary_size": 512}
    return {
        "task": {"name": "language-model", "options": options},
        "data": {"train": str(folder / "train.bin"), "validation": str(folder / "validation.bin")},
        "training": {"global_batch_size": 8},
    }
