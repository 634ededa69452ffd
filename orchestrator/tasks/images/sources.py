"""What a folder of images and a set of Parquet files have in common.

The files and folders at a path or glob on this machine, in an order that no file system decides.

Noticing a location that holds the held-out images as well as the training ones.

Image files, with a folder for each class.
"""

import glob
import hashlib
import os
import re
import stat
import unicodedata
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from os.path import commonpath
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from orchestrator.data.files import PARQUET
from orchestrator.data.tables.sheet import check_classes
from orchestrator.errors import InputError
from orchestrator.formatting import abbreviated_list
from orchestrator.storage.paths import StoragePath
from orchestrator.tasks.images.framing import EXTENSIONS, BadImage

Label = str | bool | int
UNLABELLED = -1

# Not every name with an underscore, as for tables: cameras write _DSC0001.JPG.
_LITTER = ("thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "__macosx", "__pycache__", "@eadir", "lost+found")

Found = tuple[str, os.stat_result]

_TRAINING = {"train", "training"}
HELD_OUT = {"test", "testing", "val", "valid", "validation", "dev", "eval"}

_STRETCH = 8192
_ONE_FOR_EACH_CLASS = "Each folder is taken for a class, so put the images of one class into one folder."


@dataclass(frozen=True)
class Labels:
    names: list[Label]
    """In the order that the classes of a new model take."""
    codes: NDArray[np.int32]
    """Each image's place among the names, or UNLABELLED."""

    @classmethod
    def sorting(cls, names: Sequence[Label], codes: NDArray[np.int32]) -> "Labels":
        """Whole numbers come first, by value, and then text by code point."""
        ordered = sorted(
            set(names),
            key=lambda name: (int(name) if str(name).removeprefix("-").isdecimal() else np.inf, str(name)),
        )
        return cls(ordered, cls(list(names), codes).places_in(ordered))

    def places_in(self, known: Sequence[Label]) -> NDArray[np.int32]:
        """Each image's place among the known names, or UNLABELLED. A folder called 3 is the label 3."""
        places = {str(name): place for place, name in enumerate(known)}
        table = [places.get(str(name), UNLABELLED) for name in self.names]
        return np.array([*table, UNLABELLED], np.int32)[self.codes]


@dataclass(frozen=True)
class Stretch:
    """Images that follow one another, with the columns that `predict` writes beside them."""

    size: int
    content: Callable[[int], bytes]
    columns: pa.Table | None


class Source(ABC):
    """Images in a fixed order. It holds no Python object for each, as every loader process would copy them."""

    location: str
    size: int
    bytes_stored: int
    unread: str | None = None
    """A sentence on the files that are passed over."""
    content: Callable[[int], bytes] | None = None
    """Reads one image. None where that cannot be done quickly, so that they need copying."""

    @abstractmethod
    def key(self) -> Any:
        """JSON that changes when the images may have."""

    @abstractmethod
    def files(self) -> Iterator[StoragePath]: ...

    @abstractmethod
    def labels(self, target: str | None) -> Labels: ...

    @abstractmethod
    def layout(self, target: str | None) -> str:
        """Where the labels come from, for the plan."""

    @abstractmethod
    def stretches(self, *, with_columns: bool = False) -> Iterator[Stretch]:
        """All the images, in bounded memory."""

    @abstractmethod
    def place(self, row: int) -> str:
        """Where the user finds an image."""

    def check_for_training(self, labels: Labels) -> None:  # noqa: B027
        """Refuse a layout that would give the wrong classes."""


def fixed_part(location: str) -> Path:
    """The folder itself, a file's folder, or the part of a glob before its first wildcard."""
    path = Path(location).absolute()
    if path.exists():
        return path if path.is_dir() else path.parent
    return Path(*takewhile(lambda part: not re.search(r"[*?[]", part), path.parts))


def walk(location: str) -> Iterator[Found]:
    """Yield paths from `fixed_part` on, each folder before its contents. Links are followed."""
    path, root = Path(location).absolute(), fixed_part(location)
    with _listing(location):
        if path.is_dir():
            yield from _contents(root, "", frozenset([_identity(path.stat())]))
        elif path.exists():
            yield path.name, path.stat()
        elif path != root:
            matches = glob.iglob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
            walked = "/"
            for match in sorted(matches, key=lambda match: in_one_spelling(match).replace("/", "\0")):
                if not match.startswith(walked) and not any(map(_is_litter, match.split("/"))):
                    walked = f"{match}/"
                    yield from _entry(root, match, frozenset())


def in_one_spelling(name: str) -> str:
    """macOS stores an é as two characters, and other systems as one."""
    return unicodedata.normalize("NFC", name)


def printable(path: str) -> str:
    """A name from an old archive may not be UTF-8, which JSON and Arrow insist on."""
    return os.fsencode(path).decode(errors="backslashreplace")


def _contents(root: Path, prefix: str, above: frozenset[tuple[int, int]]) -> Iterator[Found]:
    for name in sorted(os.listdir(root / prefix), key=lambda name: (in_one_spelling(name), name)):  # noqa: PTH208
        if not _is_litter(name):
            yield from _entry(root, prefix + name, above)


def _entry(root: Path, path: str, above: frozenset[tuple[int, int]]) -> Iterator[Found]:
    status = os.stat(f"{root}/{path}")  # noqa: PTH116 (a Path for each file would double the time)
    if stat.S_ISREG(status.st_mode):
        yield path, status
    elif stat.S_ISDIR(status.st_mode) and _identity(status) not in above:
        yield path, status
        yield from _contents(root, f"{path}/", above | {_identity(status)})


def _is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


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


def refuse_mixed_folders(root: Path, folders: Sequence[str]) -> None:
    """A train is also a vehicle, and ImageNet has both a "bullet train" and a "test tube"."""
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


def refuse_mixed_files(paths: Sequence[str]) -> None:
    """The Hub keeps train-00000.parquet and test-00000.parquet in one folder."""
    names = [path.removeprefix(commonpath(paths)).lstrip("/") for path in paths]
    training, held_out = _mentioning(_TRAINING, names), _mentioning(HELD_OUT, names)
    if (trained := [name for name in training if name not in held_out]) and (
        others := [name for name in held_out if name not in training]
    ):
        raise InputError(
            f"{commonpath(paths)} holds both {trained[0]} and {others[0]}, so held-out images would be trained on. "
            "Give data.train only the training files, with a glob such as train-*.parquet.",
            key="data.train",
        )


def _mentioning(words: set[str], names: Sequence[str]) -> list[str]:
    return [name for name in names if words & set(re.findall("[a-z]+", name.lower()))]


class Folder(Source):
    def __init__(self, location: str) -> None:
        self.location, self._root = location, fixed_part(location)
        self._paths, self._ends, self._codes = bytearray(), array("q", [0]), array("i")
        self._classes: dict[str, int] = {}
        self._others: dict[str | None, tuple[int, str]] = {}
        """For each class folder, how many of its files are not images, and the first of them."""
        self.parquet_files: list[str] = []
        self.bytes_stored, digest = 0, hashlib.blake2b(os.fsencode(self._root), digest_size=16)
        is_one_file = Path(location).is_file()
        for path, status in walk(location):
            is_folder = stat.S_ISDIR(status.st_mode)
            folder = path.partition("/")[0] if is_folder or "/" in path else None
            code = UNLABELLED if folder is None else self._classes.setdefault(folder, len(self._classes))
            if is_folder:
                continue
            if path.lower().endswith(PARQUET):
                self.parquet_files.append(f"{self._root}/{path}")
            if is_one_file or path.lower().endswith(EXTENSIONS):
                self._paths += os.fsencode(path)
                self._ends.append(len(self._paths))
                self._codes.append(code)
                self.bytes_stored += status.st_size
                # Images are read in place, and one that is replaced may keep its size and its time of modification.
                digest.update(repr((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
            else:
                count, first = self._others.get(folder, (0, printable(path)))
                self._others[folder] = count + 1, first
        self.size, self._key, self.content = len(self._codes), digest.hexdigest(), self._read
        if self._others:
            counts, firsts = zip(*self._others.values(), strict=True)
            self.unread = (
                f"{sum(counts):,} file(s) in {location} are not read as images, such as {abbreviated_list(firsts, 3)}."
            )

    def key(self) -> str:
        return self._key

    def files(self) -> Iterator[StoragePath]:
        """Less those whose names are not UTF-8, which pyarrow cannot open."""
        paths = (str(self._path(row)) for row in range(self.size))
        return (StoragePath(path) for path in paths if path == printable(path))

    def labels(self, target: str | None) -> Labels:
        codes = np.frombuffer(self._codes, np.int32)
        if (codes == UNLABELLED).all():
            raise InputError(
                f"The images at {self.location} are not in a folder for each class. "
                "Give the folder that holds the class folders, as in pets/ for pets/cat/1.jpg."
            )
        check_classes(len(self._classes), self.location, _ONE_FOR_EACH_CLASS, "data.train")
        return Labels.sorting([_class_name(folder) for folder in self._classes], codes)

    def layout(self, target: str | None) -> str:
        return "a folder for each class"

    def check_for_training(self, labels: Labels) -> None:
        refuse_mixed_folders(self._root, [printable(folder) for folder in self._classes])
        sizes = np.bincount(np.frombuffer(self._codes, np.int32) + 1, minlength=len(self._classes) + 1)[1:]
        for folder, code in self._classes.items():
            if not sizes[code]:
                others = self._others.get(folder)
                holds = f", only {others[0]:,} other file(s) such as {others[1]}" if others else ""
                raise InputError(
                    f"The class folder {printable(str(self._root / folder))} has no images{holds}. "
                    "Add some as JPEG or PNG, or move the folder away.",
                    key="data.train",
                )

    def stretches(self, *, with_columns: bool = False) -> Iterator[Stretch]:
        for start in range(0, self.size, _STRETCH):
            rows = range(start, min(start + _STRETCH, self.size))
            columns = pa.table({"path": [self.place(row) for row in rows]}) if with_columns else None
            yield Stretch(len(rows), partial(self._read, after=start), columns)

    def place(self, row: int) -> str:
        return printable(str(self._path(row)))

    def _path(self, row: int) -> Path:
        return self._root / os.fsdecode(bytes(self._paths[self._ends[row] : self._ends[row + 1]]))

    def _read(self, row: int, after: int = 0) -> bytes:
        try:
            return self._path(after + row).read_bytes()
        except OSError as error:
            raise BadImage(str(error.strerror).lower()) from None


def _class_name(folder: str) -> Label:
    return in_one_spelling(printable(folder))
