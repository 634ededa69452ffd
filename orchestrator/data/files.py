"""Finding the files that a file name, folder, glob or URI stands for."""

import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase

import pyarrow as pa
from pyarrow import fs

from orchestrator.data.compression import with_member
from orchestrator.data.hub import HubLocation, is_on_hub
from orchestrator.data.layouts import ARROW, Layout, Listing, matching
from orchestrator.errors import InputError, did_you_mean
from orchestrator.storage.buckets import parse_data_location
from orchestrator.storage.paths import StoragePath

PARQUET, JSON = (".parquet", ".pq"), (".jsonl", ".ndjson", ".json")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
COLUMNAR = (*PARQUET, *ARROW)
"""The formats in which all rows of a column have one type."""

_PART = re.compile(r"(?P<whole>.+) \[(?=s)(?:subset (?P<subset>.+?))?(?:(?:, )?split (?P<split>.+))?\]", re.DOTALL)
_HIDDEN = (".", "_", "~$")  # also Spark's _SUCCESS and Excel's lock files


@contextmanager
def reading(location: str) -> Iterator[None]:
    """Report a failure of the file system, or of a library to make sense of a file, as bad input."""
    try:
        yield
    except (
        OSError,
        EOFError,
        UnicodeError,
        pa.ArrowException,
        lzma.LZMAError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise InputError(f"{location} cannot be read: {str(error).strip()}") from None


def find_files(location: str, extensions: Collection[str]) -> tuple[list[StoragePath], list[StoragePath]]:
    """Return the files at a location, sorted by path, and those that a folder has with other extensions.

    A location that `part_of` has made gives that part alone. Files on the Hub are downloaded.
    """
    files, others = _find_files(location, extensions)
    for place, file in enumerate(files):
        if file.codec == "zip":
            with reading(file.path):
                files[place] = with_member(file)
    return files, others


def _find_files(location: str, extensions: Collection[str]) -> tuple[list[StoragePath], list[StoragePath]]:
    with reading(location):
        if is_on_hub(location):
            hub, names = hub_files(location, extensions)
            return hub.download(names), []
        if (whole := whole_of(location)) != location and (listing := listing_at(whole)):
            return listing.fetch(_names_in(listing, location, extensions)), []
        bucket, path = parse_data_location(whole)
        filesystem, path = StoragePath(path, bucket).filesystem, path.rstrip("/") or "/"
        matches = _matches(filesystem, path)
        if not matches:
            raise InputError(f"There is no file at {whole}.{_suggestion(filesystem, path)}")
        named = {match.path for match in matches if match.is_file}
        inside = {info.path for match in matches for info in _contents(filesystem, match, deep=True) if info.is_file}
        listing = Listing(sorted(named | inside), lambda paths: [StoragePath(path, bucket) for path in paths])
        wanted = named.union(listing.with_extensions(extensions))
    if not wanted:
        raise _no_files(location, extensions)
    return listing.fetch(sorted(wanted)), listing.fetch(sorted(inside - wanted))


def part_of(location: str, subset: str | None, split: str | None) -> str:
    """A location for one subset or split of a folder, such as `/data/glue [subset sst2, split train]`."""
    part = ", ".join(f"{kind} {name}" for kind, name in (("subset", subset), ("split", split)) if name)
    return f"{location} [{part}]" if part else location


def whole_of(location: str) -> str:
    """The location that `part_of` was given."""
    return part["whole"] if (part := _part_in(location)) else location


def listing_at(location: str) -> Listing | None:
    """The files below a folder. None for a file, a glob or nothing."""
    if is_on_hub(location):
        hub = HubLocation.of(location).pinned()
        prefix = f"{hub.path}/".lstrip("/")
        names = [name.removeprefix(prefix) for name in _visible(list(hub.sizes())) if name.startswith(prefix)]
        return Listing(names, lambda names: hub.download([prefix + name for name in names])) if names else None
    bucket, path = parse_data_location(location)
    root = StoragePath(path.rstrip("/") or "/", bucket)
    if (folder := root.filesystem.get_file_info(root.path)).type != fs.FileType.Directory:
        return None
    files = (info.path for info in _contents(root.filesystem, folder, deep=True) if info.is_file)
    names = sorted(file.removeprefix(root.path).lstrip("/") for file in files)
    return Listing(names, lambda names: [root / name for name in names])


def hub_files(location: str, extensions: Collection[str]) -> tuple[HubLocation, list[str]]:
    """A location on the Hub at its commit, and the paths of its files in the repository."""
    hub = HubLocation.of(whole_of(location)).pinned()
    if listing := listing_at(str(hub)):
        return hub, [f"{hub.path}/{name}".lstrip("/") for name in _names_in(listing, location, extensions)]
    names = _visible(list(hub.sizes()))
    named = [] if hub.path.endswith("**") else matching(names, [hub.path])
    inside = Listing(matching(names, [f"{hub.path}/**"]), hub.download).data_files(extensions)
    if not (found := sorted({*named, *inside})):
        raise InputError(f"There is no file at {location}.{did_you_mean(hub.path, names)}")
    return hub, found


def _names_in(listing: Listing, location: str, extensions: Collection[str]) -> list[str]:
    layout, part = Layout(listing, extensions), _part_in(location)
    if not (names := layout.files_of(part["subset"], part["split"]) if part else layout.files):
        raise _no_files(location, extensions)
    return names


def _part_in(location: str) -> re.Match[str] | None:
    return None if os.path.lexists(location) else _PART.fullmatch(location)


def _no_files(location: str, extensions: Collection[str]) -> InputError:
    return InputError(
        f"{location} holds no file that ends in {', '.join(extensions)}. "
        "For other names, give the file itself or a glob."
    )


def _visible(paths: Sequence[str]) -> list[str]:
    return sorted(path for path in paths if not any(part.startswith(_HIDDEN) for part in path.split("/")))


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
