"""Finding the files that a file name, folder, glob or URI stands for."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase

import pyarrow as pa
from pyarrow import fs

from orchestrator.errors import InputError, did_you_mean
from orchestrator.storage.buckets import parse_data_location
from orchestrator.storage.paths import StoragePath

PARQUET, JSON = (".parquet", ".pq"), (".jsonl", ".ndjson", ".json")

_HIDDEN = (".", "_", "~$")  # also Spark's _SUCCESS and Excel's lock files


@contextmanager
def reading(location: str) -> Iterator[None]:
    """Report a failure of the file system, or of pyarrow to make sense of a file, as bad input."""
    try:
        yield
    except (OSError, UnicodeError, pa.ArrowException) as error:
        raise InputError(f"{location} cannot be read: {str(error).strip()}") from None


def find_files(location: str, extensions: Collection[str]) -> tuple[list[StoragePath], list[StoragePath]]:
    """Return the files at a location, sorted by path, and those that a folder has with other extensions."""
    with reading(location):
        bucket, path = parse_data_location(location)
        filesystem, path = StoragePath(path, bucket).filesystem, path.rstrip("/") or "/"
        matches = _matches(filesystem, path)
        if not matches:
            raise InputError(f"There is no file at {location}.{_suggestion(filesystem, path)}")
        named = {match.path for match in matches if match.is_file}
        inside = {info.path for match in matches for info in _contents(filesystem, match, deep=True) if info.is_file}
    files = [StoragePath(path, bucket) for path in sorted(named | inside)]
    wanted = [file for file in files if file.path in named or file.extension in extensions]
    if not wanted:
        raise InputError(
            f"{location} holds no file that ends in {', '.join(extensions)}. "
            "For other names, give the file itself or a glob."
        )
    return wanted, [file for file in files if file.path not in named and file.extension not in extensions]


def stored_size(file: StoragePath) -> int:
    """A data file's size in bytes, before decompression."""
    with reading(file.path):
        return file.size()


def _matches(filesystem: fs.FileSystem, path: str) -> list[fs.FileInfo]:
    """Expand a glob. What exists under its literal name, such as "data [1].csv", is not one."""
    literal = filesystem.get_file_info(path)
    if literal.type != fs.FileType.NotFound:
        return [literal]
    if not re.search(r"[*?[]", path):
        return []
    parent, _, pattern = path.rpartition("/")
    parents = _matches(filesystem, parent or "/")
    children = [child for folder in parents for child in _contents(filesystem, folder, deep=pattern == "**")]
    if pattern == "**":
        return [info for info in parents + children if not info.is_file]
    return [child for child in children if fnmatchcase(child.base_name, pattern)]


def _contents(filesystem: fs.FileSystem, folder: fs.FileInfo, *, deep: bool) -> list[fs.FileInfo]:
    if folder.type != fs.FileType.Directory:
        return []
    return [
        info
        for info in filesystem.get_file_info(fs.FileSelector(folder.path, recursive=deep))
        if not any(part.startswith(_HIDDEN) for part in info.path.removeprefix(folder.path).split("/"))
    ]


def _suggestion(filesystem: fs.FileSystem, path: str) -> str:
    if re.search(r"[\\\x00-\x1f]", path):  # between double quotes, YAML has made \t a tab
        return " Write a path with /, not \\."
    if "$" in path:
        return " Variables in a config are not filled in. Give the path as an override, in which the shell does so."
    parent, _, name = path.rpartition("/")
    neighbours = _contents(filesystem, filesystem.get_file_info(parent or "/"), deep=False)
    return did_you_mean(name, [neighbour.base_name for neighbour in neighbours])
