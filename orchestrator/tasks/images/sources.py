"""Sources of images: their interface, and the one that reads image files from a folder for each class."""

import glob
import hashlib
import io
import os
import re
import stat
import unicodedata
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import takewhile
from os.path import commonpath
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import BaseModel

from orchestrator.data.files import COLUMNAR
from orchestrator.data.tables.sheet import check_classes
from orchestrator.errors import InputError
from orchestrator.formatting import abbreviated_list
from orchestrator.storage.paths import StoragePath
from orchestrator.tasks.images.framing import EXTENSIONS, BadImage

Label = str | bool | int
_Entry = tuple[str, os.stat_result]

UNLABELLED = -1
HELD_OUT = {"test", "testing", "val", "valid", "validation", "dev", "eval"}
_TRAINING = {"train", "training"}
# Not every name with an underscore, as for tables: cameras write _DSC0001.JPG.
_SYSTEM_FILES = ("thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "__macosx", "__pycache__", "@eadir", "lost+found")
_WHOLE = re.compile(r"-?\d+")
_CHUNK_IMAGES = 8192
_ONE_FOR_EACH_CLASS = "Each folder is taken for a class, so put the images of one class into one folder."


@dataclass(frozen=True)
class ImageLabels:
    """The classes of a source, and which one each image has."""

    names: list[Label]
    """The classes, in the order that a new model gives them."""
    codes: NDArray[np.int32]
    """Each image's index among the names, or UNLABELLED."""

    @classmethod
    def with_sorted_names(cls, names: Sequence[Label], codes: NDArray[np.int32]) -> "ImageLabels":
        """The labels with their names sorted: whole numbers first, by value, and then text by code point."""
        ordered = sorted(set(names), key=lambda name: (int(name) if _WHOLE.fullmatch(str(name)) else np.inf, str(name)))
        return cls(ordered, cls(list(names), codes).places_in(ordered))

    def places_in(self, known: Sequence[Label]) -> NDArray[np.int32]:
        """Each image's index among the known names, or UNLABELLED. A folder called 3 is the label 3."""
        places = {str(name): place for place, name in enumerate(known)}
        table = [places.get(str(name), UNLABELLED) for name in self.names]
        return np.array([*table, UNLABELLED], np.int32)[self.codes]


@dataclass(frozen=True)
class ImageChunk:
    """Consecutive images, with the columns that `predict` writes beside them."""

    rows: range
    content: Callable[[int], bytes]
    """Reads the image of one of these rows."""
    columns: pa.Table | None


class ParquetColumns(BaseModel):
    """What the first training file showed, which decides what a later Parquet file leaves open."""

    image: str
    label: str
    class_names: list[Label]
    """What the label's numbers stand for, where the file says so."""


class ImageSource(ABC):
    """Images in a fixed order. It holds no Python object for each, as every loader process would copy them."""

    location: str
    size: int
    bytes_stored: int
    unread: str | None = None
    """A sentence on the files that are passed over."""
    content: Callable[[int], bytes] | None = None
    """Reads one image's bytes. None where that is slow, so that the images are copied to the cache."""

    @abstractmethod
    def key(self) -> Any:
        """A cache key, as JSON values, that changes whenever the images may have changed."""

    @abstractmethod
    def files(self) -> Iterator[StoragePath]: ...

    @abstractmethod
    def labels(self, target: str | None) -> ImageLabels: ...

    @abstractmethod
    def layout(self, target: str | None) -> str:
        """Where the labels come from, for the plan."""

    @abstractmethod
    def chunks(self, *, with_columns: bool = False) -> Iterator[ImageChunk]:
        """All the images, in bounded memory."""

    @abstractmethod
    def place(self, row: int) -> str:
        """Where the user finds an image."""

    def columns(self, target: str | None) -> ParquetColumns | None:
        return None

    def check_for_training(self, labels: ImageLabels) -> None:  # noqa: B027
        """Refuse a layout that would give the wrong classes."""


class ImageFolder(ImageSource):
    """The image files at a path or glob on this machine, with a folder for each class."""

    def __init__(self, location: str) -> None:
        self.location, self._root = location, _fixed_part(location)
        self._paths, self._ends, self._codes = bytearray(), array("q", [0]), array("i")
        self._classes: dict[str, int] = {}
        self._others: dict[str | None, tuple[int, str]] = {}
        """For each class folder, how many of its files are not images, and the first of them."""
        self.parquet_files: list[str] = []
        self.bytes_stored, digest = 0, hashlib.blake2b(os.fsencode(self._root), digest_size=16)
        is_one_file = Path(location).is_file()
        for path, status in _walk(location):
            is_folder = stat.S_ISDIR(status.st_mode)
            folder = path.partition("/")[0] if is_folder or "/" in path else None
            code = UNLABELLED if folder is None else self._classes.setdefault(folder, len(self._classes))
            if is_folder:
                continue
            if path.lower().endswith(COLUMNAR):
                self.parquet_files.append(f"{self._root}/{path}")
            if is_one_file or path.lower().endswith(EXTENSIONS):
                self._paths += os.fsencode(path)
                self._ends.append(len(self._paths))
                self._codes.append(code)
                self.bytes_stored += status.st_size
                # Images are read in place, and one that is replaced may keep its size and its time of modification.
                digest.update(repr((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
            else:
                count, first = self._others.get(folder, (0, _printable(path)))
                self._others[folder] = count + 1, first
        self.size, self._key, self.content = len(self._codes), digest.hexdigest(), self._read
        if self._others:
            counts, firsts = zip(*self._others.values(), strict=True)
            examples = abbreviated_list(firsts, 3)
            self.unread = f"{sum(counts):,} file(s) in {location} are not read as images, such as {examples}."

    def key(self) -> str:
        return self._key

    def files(self) -> Iterator[StoragePath]:
        """The image files, except those whose names are not UTF-8, which pyarrow cannot open."""
        paths = (str(self._path(row)) for row in range(self.size))
        return (StoragePath(path) for path in paths if path == _printable(path))

    def labels(self, target: str | None) -> ImageLabels:
        codes = np.frombuffer(self._codes, np.int32)
        if (codes == UNLABELLED).all():
            raise InputError(
                f"The images at {self.location} are not in a folder for each class. "
                "Give the folder that holds the class folders, as in pets/ for pets/cat/1.jpg."
            )
        check_classes(len(self._classes), self.location, _ONE_FOR_EACH_CLASS, "data.train")
        return ImageLabels.with_sorted_names([_normalized(_printable(folder)) for folder in self._classes], codes)

    def layout(self, target: str | None) -> str:
        return "a folder for each class"

    def check_for_training(self, labels: ImageLabels) -> None:
        _refuse_mixed_folders(self._root, [_printable(folder) for folder in self._classes])
        sizes = np.bincount(np.frombuffer(self._codes, np.int32) + 1, minlength=len(self._classes) + 1)[1:]
        for folder, code in self._classes.items():
            if not sizes[code]:
                others = self._others.get(folder)
                holds = f", only {others[0]:,} other file(s) such as {others[1]}" if others else ""
                raise InputError(
                    f"The class folder {_printable(str(self._root / folder))} has no images{holds}. "
                    "Add some as JPEG or PNG, or move the folder away.",
                    key="data.train",
                )

    def chunks(self, *, with_columns: bool = False) -> Iterator[ImageChunk]:
        for start in range(0, self.size, _CHUNK_IMAGES):
            rows = range(start, min(start + _CHUNK_IMAGES, self.size))
            columns = pa.table({"path": [self.place(row) for row in rows]}) if with_columns else None
            yield ImageChunk(rows, self._read, columns)

    def place(self, row: int) -> str:
        return _printable(str(self._path(row)))

    def _path(self, row: int) -> Path:
        return self._root / self._name(row)

    def _name(self, row: int) -> str:
        return os.fsdecode(bytes(self._paths[self._ends[row] : self._ends[row + 1]]))

    def _read(self, row: int) -> bytes:
        try:
            with io.FileIO(f"{self._root}/{self._name(row)}") as file:  # a Path and a buffer would take twice as long
                return file.readall()
        except OSError as error:
            raise BadImage(str(error.strerror).lower()) from None


def refuse_mixed_files(paths: Sequence[str]) -> None:
    """Refuse training files among which are held-out ones, as the Hub keeps train-0.parquet beside test-0.parquet."""
    names = [path.removeprefix(commonpath(paths)).lstrip("/") for path in paths]
    training, held_out = _mentioning(_TRAINING, names), _mentioning(HELD_OUT, names)
    trained = [name for name in training if name not in held_out]
    others = [name for name in held_out if name not in training]
    if trained and others:
        raise InputError(
            f"{commonpath(paths)} holds both {trained[0]} and {others[0]}, so held-out images would be trained on. "
            "Give data.train only the training files, with a glob such as train-*.parquet.",
            key="data.train",
        )


def _refuse_mixed_folders(root: Path, folders: Sequence[str]) -> None:
    """Refuse class folders that are really splits.

    One such name is not enough: a train is also a vehicle, and ImageNet has a "bullet train" and a "test tube".
    """
    training, held_out = _mentioning(_TRAINING, folders), _mentioning(HELD_OUT, folders)
    exact = {folder.lower() for folder in folders}
    are_most = 2 * len({*training, *held_out}) > len(folders)
    if training and held_out and (are_most or (exact & _TRAINING and exact & HELD_OUT)):
        raise InputError(
            f"{root} holds the folders {training[0]} and {held_out[0]}, which are splits and not classes. Set "
            f"data.train to {root / training[0]}, and data.validation or data.test to {root / held_out[0]}. "
            "If they are classes, rename one.",
            key="data.train",
        )


def _mentioning(words: set[str], names: Sequence[str]) -> list[str]:
    return [name for name in names if words & set(re.findall("[a-z]+", name.lower()))]


def _fixed_part(location: str) -> Path:
    """The folder itself, a file's folder, or the part of a glob before its first wildcard."""
    path = Path(location).absolute()
    if path.exists():
        return path if path.is_dir() else path.parent
    return Path(*takewhile(lambda part: not re.search(r"[*?[]", part), path.parts))


def _walk(location: str) -> Iterator[_Entry]:
    """Yield the paths below `_fixed_part`, in an order that no file system decides. Links are followed."""
    path, root = Path(location).absolute(), _fixed_part(location)
    with _listing(location):
        if path.is_dir():
            yield from _contents(root, "", frozenset([_identity(path.stat())]))
        elif path.exists():
            yield path.name, path.stat()
        elif path != root:
            matches = glob.iglob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
            walked = "/"
            for match in sorted(matches, key=lambda match: _normalized(match).replace("/", "\0")):
                if not match.startswith(walked) and not any(map(_is_system_file, match.split("/"))):
                    walked = f"{match}/"
                    yield from _entry(root, match, frozenset())


def _normalized(name: str) -> str:
    """A name in Unicode's composed form: macOS stores an é as two characters, and other systems as one."""
    return unicodedata.normalize("NFC", name)


def _printable(path: str) -> str:
    """A path as valid UTF-8, which JSON and Arrow need and a name from an old archive may not be."""
    return os.fsencode(path).decode(errors="backslashreplace")


def _contents(root: Path, prefix: str, above: frozenset[tuple[int, int]]) -> Iterator[_Entry]:
    for name in sorted(os.listdir(root / prefix), key=lambda name: (_normalized(name), name)):  # noqa: PTH208
        if not _is_system_file(name):
            yield from _entry(root, prefix + name, above)


def _entry(root: Path, path: str, above: frozenset[tuple[int, int]]) -> Iterator[_Entry]:
    status = os.stat(f"{root}/{path}")  # noqa: PTH116 (a Path for each file would double the time)
    if stat.S_ISREG(status.st_mode):
        yield path, status
    elif stat.S_ISDIR(status.st_mode) and _identity(status) not in above:
        yield path, status
        yield from _contents(root, f"{path}/", above | {_identity(status)})


def _is_system_file(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_FILES


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


@contextmanager
def _listing(location: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        path = str(error.filename or location)
        if isinstance(error, FileNotFoundError) and Path(path).is_symlink():
            raise InputError(f"{path} links to {Path(path).readlink()}, which is gone. Mend or remove it.") from None
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
