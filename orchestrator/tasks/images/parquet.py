"""Images in Parquet or Arrow files, as `datasets` writes them, and the choice between those and a folder."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from orchestrator.config.schema import Config
from orchestrator.data.cache import fingerprint
from orchestrator.data.files import COLUMNAR, find_files, reading, stored_size, whole_of
from orchestrator.data.layouts import ARROW
from orchestrator.data.tables.arrow import class_names, count_rows, open_arrow, slices
from orchestrator.data.tables.sheet import check_classes, parquet_file
from orchestrator.errors import InputError, did_you_mean
from orchestrator.formatting import abbreviated_list
from orchestrator.storage.buckets import is_uri
from orchestrator.storage.paths import StoragePath
from orchestrator.tasks.images.framing import EXTENSIONS, BadImage
from orchestrator.tasks.images.sources import (
    UNLABELLED,
    ImageChunk,
    ImageFolder,
    ImageLabels,
    ImageSource,
    Label,
    ParquetColumns,
    refuse_mixed_files,
)

_IMAGE_KEY, _LABEL_KEY = "task.options.image_column", "data.target"
_IF_AN_ID = f"If it is an ID, name another column in {_LABEL_KEY}."
_BATCH_ROWS = 64
_CHUNK_ROWS, _CHUNK_BYTES = 8192, 32 << 20


def locate(location: str, image_column: str | None, trained: ParquetColumns | None = None) -> ImageSource:
    """The images at a file, folder, glob or URI. `trained` is for all but a run's training files."""
    if re.match(r"\w+://", location):
        files, others = find_files(location, (*COLUMNAR, *EXTENSIONS))
        if not (tables := [file for file in files if file.extension in COLUMNAR]):
            raise InputError(
                f"Only Parquet and Arrow are read from a URI. Copy {location} to a disk that every node sees."
            )
        return ParquetFiles(
            location, tables, others + [f for f in files if f.extension not in COLUMNAR], image_column, trained
        )
    folder = ImageFolder(whole_of(location))
    # Beside image files, a Parquet file may be mere metadata or earlier predictions.
    if folder.parquet_files and (location.lower().endswith(COLUMNAR) or not folder.size or _has_images(folder)):
        files, others = find_files(location, COLUMNAR)
        others += [file for file in files if file.extension not in COLUMNAR]
        return ParquetFiles(
            location, [file for file in files if file.extension in COLUMNAR], others, image_column, trained
        )
    if folder.size:
        return folder
    find_files(location, (*COLUMNAR, *EXTENSIONS))  # says what is wrong with the path, and suggests another
    raise InputError(f"{location} holds no images. {folder.unread or ''}".strip())


def data_files(config: Config, location: str) -> Iterable[StoragePath]:
    """The files that hosts compare."""
    if is_uri(location):
        return find_files(location, COLUMNAR)[0]
    return locate(location, config.task.options.get("image_column")).files()


class ParquetFiles(ImageSource):
    """Parquet files with a column of image bytes."""

    def __init__(
        self,
        location: str,
        files: Sequence[StoragePath],
        others: Sequence[StoragePath],
        column: str | None,
        trained: ParquetColumns | None,
    ) -> None:
        self.location, self.bytes_stored, self._trained = location, 0, trained
        self._files: list[tuple[StoragePath, pa.Schema, str]] = []
        sizes = []
        for file in files:
            schema, rows = _schema_and_rows(file)
            if rows:
                known = trained.image if trained and trained.image in _image_columns(schema) else None
                self._files.append((file, schema, _image_column(schema, column or known, file.path)))
                sizes.append(rows)
                self.bytes_stored += stored_size(file)
        if not sizes:
            raise InputError(f"{location} has no rows of data.")
        self._starts = list(accumulate(sizes, initial=0))
        self.size = self._starts[-1]
        if others:
            names = abbreviated_list(others, 3)
            self.unread = f"{len(others):,} file(s) beside the Parquet files are not read: {names}."

    def key(self) -> list[object]:
        return [fingerprint(file for file, _, _ in self._files), [column for _, _, column in self._files]]

    def files(self) -> Iterator[StoragePath]:
        return (file for file, _, _ in self._files)

    def labels(self, target: str | None) -> ImageLabels:
        # Where the names are numbers themselves, a bare number may be the name.
        names = self._trained.class_names if self._trained else []
        return _read_labels(self._label_columns(target), [] if any(str(name).isdecimal() for name in names) else names)

    def columns(self, target: str | None) -> ParquetColumns:
        file, schema, image = self._files[0]
        known = self._trained.label if self._trained and self._trained.label in schema.names else None
        label = _label_column(schema, target or known, file.path)
        return ParquetColumns(image=image, label=label, class_names=[*class_names(schema, label)])

    def layout(self, target: str | None) -> str:
        columns = self.columns(target)
        kind = "Arrow" if self._files[0][0].extension in ARROW else "Parquet"
        return f"the columns {columns.image!r} and {columns.label!r} of {len(self._files):,} {kind} file(s)"

    def check_for_training(self, labels: ImageLabels) -> None:
        refuse_mixed_files([file.path for file, _, _ in self._files])

    def chunks(self, *, with_columns: bool = False) -> Iterator[ImageChunk]:
        start = 0
        for file, _, column in self._files:
            for table in _tables(file, None if with_columns else [column]):
                rows, others = range(start, start + len(table)), table.drop_columns(column)
                yield ImageChunk(rows, partial(_content, table[column], start), others if others.num_columns else None)
                start = rows.stop

    def place(self, row: int) -> str:
        number = bisect_right(self._starts, row) - 1
        return f"{self._files[number][0]}, row {row - self._starts[number] + 1}"

    def _label_columns(self, target: str | None) -> Iterator[tuple[str, pa.Table]]:
        name = self.columns(target).label
        for file, schema, _ in self._files:
            # Copies, since a batch of an Arrow file would keep its images in memory.
            batches = _batches(file, [_label_column(schema, name, file.path)], _CHUNK_ROWS)
            table = pa.Table.from_batches(batch.take(np.arange(len(batch))) for batch in batches)
            yield file.path, table.replace_schema_metadata(schema.metadata)


@contextmanager
def _open_parquet(file: StoragePath) -> Iterator[pyarrow.parquet.ParquetFile]:
    with reading(file.path), file.filesystem.open_input_file(file.path) as stream:
        # Without a buffer pyarrow reads a row group whole, and that may be the whole file.
        yield parquet_file(stream, file.path, buffer_size=1 << 20, pre_buffer=False)


def _has_images(folder: ImageFolder) -> bool:
    return bool(_image_columns(_schema_and_rows(StoragePath(folder.parquet_files[0]))[0]))


def _schema_and_rows(file: StoragePath) -> tuple[pa.Schema, int]:
    if file.extension in ARROW:
        with open_arrow(file) as (schema, _):
            return schema, count_rows(file)
    with _open_parquet(file) as parquet:
        return parquet.schema_arrow, parquet.metadata.num_rows


def _batches(file: StoragePath, columns: list[str] | None, rows: int) -> Iterator[pa.RecordBatch]:
    if file.extension in ARROW:
        with open_arrow(file) as (schema, batches):
            for batch in batches:
                yield from slices(batch.select(columns or schema.names), rows)
    else:
        with _open_parquet(file) as parquet:
            yield from parquet.iter_batches(rows, columns=columns, use_threads=False)


def _tables(file: StoragePath, columns: list[str] | None) -> Iterator[pa.Table]:
    batches, held = [], 0
    for batch in _batches(file, columns, _BATCH_ROWS):
        batches.append(batch)
        held += batch.nbytes
        if held >= _CHUNK_BYTES or len(batches) * _BATCH_ROWS >= _CHUNK_ROWS:
            yield pa.Table.from_batches(batches)
            batches, held = [], 0
    if batches:
        yield pa.Table.from_batches(batches)


def _content(column: pa.ChunkedArray, first_row: int, row: int) -> bytes:
    cell = column[row - first_row].as_py()
    if isinstance(cell, dict):
        if cell["bytes"] is None and cell.get("path"):
            raise BadImage(f"it has only the path {cell['path']}, and the image's bytes were not embedded")
        cell = cell["bytes"]
    return cell or b""


def _image_columns(schema: pa.Schema) -> list[str]:
    return [field.name for field in schema if _holds_bytes(field.type)]


def _holds_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind))


def _image_column(schema: pa.Schema, wanted: str | None, path: str) -> str:
    candidates = _image_columns(schema)
    if not candidates:
        raise InputError(
            f"{path} has no column of image bytes, only {abbreviated_list(schema.names)}. "
            "Store each image file's bytes, as binary or as a struct with the field bytes."
        )
    return _choose_column(wanted, candidates, candidates, f"{path}: the images", _IMAGE_KEY)


def _label_column(schema: pa.Schema, wanted: str | None, path: str) -> str:
    images = _image_columns(schema)
    others = [name for name in schema.names if name not in images]
    if not others:
        raise InputError(f"{path} has only images. Add a column called label.")
    usual = [name for name in others if name.lower() in ("label", "labels")]
    declared = [name for name in others if class_names(schema, name)]
    return _choose_column(wanted, usual or declared, others, f"{path}: the labels", _LABEL_KEY)


def _choose_column(wanted: str | None, likely: list[str], possible: list[str], what: str, key: str) -> str:
    if wanted is None and len(likely) != 1:
        message = f"{what} could be in {abbreviated_list(likely or possible)}. Name their column in {key}."
        raise InputError(message, key=key)
    if wanted is not None and wanted not in possible:
        advice = did_you_mean(wanted, possible) or f" Set {key}."
        message = f"{what} are not in {wanted!r}. They could be in {abbreviated_list(possible)}.{advice}"
        raise InputError(message, key=key)
    return wanted or likely[0]


def _read_labels(files: Iterable[tuple[str, pa.Table]], usual_names: list[Label]) -> ImageLabels:
    """Combine the files' labels, given each one's path and label column. Bare numbers stand for the `usual_names`."""
    places: dict[Label, int] = {}
    first_of_kind: dict[str, str] = {}
    codes = []
    for path, table in files:
        declared: list[Label] = [*class_names(table.schema, table.column_names[0])] or usual_names
        own = _labels_of(table, declared, path)
        if (own.codes != UNLABELLED).any():
            first_of_kind.setdefault("ClassLabel names" if declared else type(own.names[0]).__name__, path)
        for name in own.names:
            places.setdefault(name, len(places))
        check_classes(len(places), f"{path}: with the files before it, the label", _IF_AN_ID, _LABEL_KEY)
        codes.append(own.places_in(list(places)))
    if len(first_of_kind) > 1:
        kinds = " and ".join(f"{kind} in {path}" for kind, path in first_of_kind.items())
        raise InputError(f"The labels are {kinds}. Write all the files in one way.")
    in_order = ImageLabels if "ClassLabel names" in first_of_kind else ImageLabels.with_sorted_names
    return in_order(list(places), np.concatenate(codes))


def _labels_of(table: pa.Table, declared: list[Label], path: str) -> ImageLabels:
    column = table.column(0)
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_nested(column.type):
        raise InputError(f"{path}: {table.column_names[0]!r} holds {column.type}. An image needs exactly one class.")
    encoded = column.combine_chunks().dictionary_encode(null_encoding="encode")
    check_classes(len(encoded.dictionary.drop_null()), f"{path}: {table.column_names[0]!r}", _IF_AN_ID, _LABEL_KEY)
    rows = encoded.indices.to_numpy()
    places, codes = {name: place for place, name in enumerate(declared)}, []
    for number, value in enumerate(encoded.dictionary.to_pylist()):
        try:
            label = _parse_label(value, declared)
        except ValueError as error:
            raise InputError(f"{path}, row {(rows == number).argmax() + 1}: the label {value!r} {error}") from None
        codes.append(UNLABELLED if label is None else places.setdefault(label, len(places)))
    return ImageLabels(list(places), np.array(codes, np.int32)[rows])


def _parse_label(value: object, declared: list[Label]) -> Label | None:
    if value in (None, "", UNLABELLED) or value != value:
        return None
    if isinstance(value, float) and value.is_integer():  # pandas makes floats of whole numbers beside a gap
        value = int(value)
    if not isinstance(value, Label):
        raise ValueError(f"is not a class. Use text or whole numbers, or set {_LABEL_KEY} to another column.")
    if isinstance(value, str) or not declared:
        return value
    if not 0 <= value < len(declared):
        raise ValueError(f"has no name: the file's ClassLabel names are numbered from 0 to {len(declared) - 1}.")
    return declared[value]
