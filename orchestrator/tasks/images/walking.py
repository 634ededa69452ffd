"""The files and folders at a path or glob on this machine, in an order that no file system decides."""

import glob
import os
import re
import stat
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path

from orchestrator.errors import InputError

# Not every name with an underscore, as for tables: cameras write _DSC0001.JPG.
_LITTER = ("thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "__macosx", "__pycache__", "@eadir", "lost+found")

Found = tuple[str, os.stat_result]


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
