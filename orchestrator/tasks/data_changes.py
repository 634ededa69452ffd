"""Noticing changed files: a built-in task's data, on which it does not resume, and those in a user's own options.

A built-in task decides by its values whether the data has changed: a table that was saved again is the same data.
"""

import glob
import os
import re
import time
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from orchestrator.config.data import DataConfig
from orchestrator.config.loading import flatten
from orchestrator.config.schema import Config
from orchestrator.config.secrets import is_secret
from orchestrator.data.files import reading, stored_size, whole_of
from orchestrator.data.hub import HubLocation, is_on_hub
from orchestrator.data.splits import locations_of, split_of
from orchestrator.errors import InputError
from orchestrator.formatting import abbreviated_list
from orchestrator.storage.buckets import BucketError
from orchestrator.storage.paths import StoragePath
from orchestrator.tasks.builtin import CHANGED_DATA_ADVICE, BuiltInTask, ChangedData

MAX_FILES, MAX_BYTES = 10_000, 1 << 30  # past either, reading them all again would hold up every start
_BLOCK_BYTES = 1 << 22
_MAX_FILES_NAMED = 3
_BYTES_AN_OPTION, _FILES_AN_OPTION = 1 << 27, 1000
_WRITTEN_TO = re.compile(
    r"(?i)(?<![a-z])(out(put|dir|file)?|log(dir|file)?|save|cache|te?mp|result|checkpoint|ckpt|plot)s?(?![a-z])"
)


class FileInventory(BaseModel):
    """The files of a split as a run first found them."""

    format_version: int = 1
    checksums: dict[str, int] | None = None
    """The checksum of each file, in order, by its path below the split's location."""
    taken_at_ns: int = 0
    """When the files were listed. It stands in for the checksums where there is too much to read."""

    @classmethod
    def of(cls, location: str, files: Iterable[StoragePath]) -> "FileInventory":
        first = list(islice(files, MAX_FILES + 1))
        with reading(location):
            if len(first) > MAX_FILES or sum(map(stored_size, first)) > MAX_BYTES:
                return cls(taken_at_ns=time.time_ns())
            return cls(checksums={_relative_name(file, location): _checksum(file) for file in first})

    def changes(self, location: str, files: Iterable[StoragePath]) -> list[str]:
        """Describe the changes, as in "a.csv was edited". Without checksums, they are only the likely ones."""
        with reading(location):
            if self.checksums is None:
                newer = [file for file in files if _modified_ns(file) > self.taken_at_ns]
                return _describe({"written since": newer})
            now = {_relative_name(file, location): file for file in files}
            edited = [now[name] for name, was in self.checksums.items() if name in now and _checksum(now[name]) != was]
        added = [file for name, file in now.items() if name not in self.checksums]
        return _describe({"edited": edited, "added": added, "removed": [n for n in self.checksums if n not in now]})

    def has_other_bytes(self, location: str, files: Iterable[StoragePath]) -> bool:
        """Whether the files' contents differ, whatever they are called now. False where that cannot be told."""
        with reading(location):
            return self.checksums is not None and list(self.checksums.values()) != list(map(_checksum, files))


def take_inventories(task: BuiltInTask, data: DataConfig) -> dict[str, Any]:
    """The inventory of each split that has files of its own, as JSON values."""
    return {split: FileInventory.of(at, task.files_at(at)).model_dump() for split, at in locations_of(data).items()}


def check_unchanged(task: BuiltInTask, data: DataConfig, inventories: dict[str, Any]) -> None:
    """Check every split before the first step. `inventories` is empty for a run from before they were stored."""
    for split, location in locations_of(data).items():
        inventory = FileInventory(**inventories[split]) if split in inventories else None
        with _naming_files(task, split, location, inventory):
            task.check_unchanged(split)
            is_sampled = task.compares_only_samples(location)
            if inventory and is_sampled and inventory.has_other_bytes(location, task.files_at(location)):
                raise ChangedData("tokens", location, split)


def checksums_of_options(config: Config, imported_at: float) -> dict[str, int]:
    """A checksum of the local files that each of a user's own options names, as paths, folders or globs.

    Nothing says which of them the task reads. An option is left out if it is called like a secret or a place to write
    to, or if its files were written since the task was imported.
    """
    checksums = {}
    for key, value in flatten(config.task.options, "task.options.").items():
        texts = [text for text in (value if isinstance(value, list) else [value]) if isinstance(text, str)]
        if not (_WRITTEN_TO.search(key) or is_secret(key)):
            with suppress(OSError, ValueError):  # any text comes here
                found = (file for text in texts[:_FILES_AN_OPTION] for file in _files_named(text, config.output))
                files = list(islice(found, _FILES_AN_OPTION))
                if files and not any(imported_at < file.stat().st_mtime <= time.time() for file in files):
                    parts = [_checksum_of_ends(file, _BYTES_AN_OPTION // len(files)) for file in files]
                    checksums[key] = zlib.crc32(repr(parts).encode())
    return checksums


def _files_named(text: str, output: str) -> Iterator[Path]:
    """The files at a path, in order. A separator such as "/" or "*" is no path, and what a run writes is no data."""
    text = os.path.expanduser(text)  # noqa: PTH111
    if not re.search(r"[^\W_]", text):
        return
    run = Path(output).resolve()
    for path in map(Path, [text] if os.path.lexists(text) else sorted(glob.iglob(text, recursive=True))):  # noqa: PTH207
        if path.resolve().is_relative_to(run) or run.is_relative_to(path.resolve()):
            continue
        if path.is_file():
            yield path
        else:
            for folder, folders, names in os.walk(path):
                folders[:] = sorted(name for name in folders if not name.startswith((".", "__")))
                files = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
                yield from filter(Path.is_file, files)


def _checksum_of_ends(path: Path, max_bytes: int) -> tuple[int, int]:
    """The file's size, and the checksum of all of it, or of its two ends if it is larger."""
    size, half = path.stat().st_size, max_bytes // 2
    with path.open("rb") as file:
        checksum = zlib.crc32(file.read(min(size, half)))
        file.seek(max(size - half, min(size, half)))
        return size, zlib.crc32(file.read(min(size, half)), checksum)


@contextmanager
def _naming_files(task: BuiltInTask, split: str, location: str, inventory: FileInventory | None) -> Iterator[None]:
    """Add the changed files to an error, since a change may also show as an unknown class, column or character."""
    try:
        yield
    except InputError as error:
        if isinstance(error.__context__, BucketError):  # an outage says nothing of the files
            raise
        key = f"data.{split_of(split)}"
        changes: list[str] = []
        with suppress(InputError):
            changes = inventory.changes(location, task.files_at(location)) if inventory else []
        named = f": {'; '.join(changes)}" if changes else ""
        if isinstance(error, ChangedData):
            finding = error.finding
        elif error.key == "data.cache" and not changes:
            raise
        else:
            have = "have" if changes else "may have"
            finding = f"{error}\nThe files of {key} {have} changed since this run started"
        raise InputError(f"{finding}{named}. {CHANGED_DATA_ADVICE}", key=error.key or key) from None


def _describe(happened: Mapping[str, Sequence[object]]) -> list[str]:
    return [
        f"{abbreviated_list(files, _MAX_FILES_NAMED)} {'was' if len(files) == 1 else 'were'} {what}"
        for what, files in happened.items()
        if files
    ]


def _relative_name(file: StoragePath, location: str) -> str:
    """A file's path below its location, which stays the same when the whole location moves."""
    if is_on_hub(location := whole_of(location)):
        return file.path.rpartition(f"/{HubLocation.of(location).revision}/")[2]
    *folders, name = file.path.split("/")
    given = location.rpartition("://")[2].partition("?")[0].split("/")
    shared = list(takewhile(lambda pair: pair[0] == pair[1], zip(folders, given, strict=False)))
    return "/".join([*folders[len(shared) :], name])


def _modified_ns(file: StoragePath) -> int:
    # Not `StoragePath.modified`, which rounds a bucket's time up.
    return int(file.filesystem.get_file_info(file.path).mtime_ns or 0)


def _checksum(file: StoragePath) -> int:
    checksum = 0
    with file.filesystem.open_input_stream(file.path, compression=None) as stream:
        while block := stream.read(_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return checksum
