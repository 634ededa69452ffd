"""Refusing to resume a built-in task on changed data, and naming the files that changed.

Each task decides by its values whether the data has changed: a table that was saved again is the same data.
"""

import time
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import islice, takewhile
from typing import Any

from pydantic import BaseModel

from orchestrator.config.data import DataConfig
from orchestrator.data.files import reading, stored_size
from orchestrator.data.splits import locations_of
from orchestrator.errors import InputError
from orchestrator.formatting import abbreviated_list
from orchestrator.storage.buckets import BucketError
from orchestrator.storage.paths import StoragePath
from orchestrator.tasks.builtin import CHANGED_DATA_ADVICE, BuiltInTask, ChangedData

MAX_FILES, MAX_BYTES = 10_000, 1 << 30  # past either, reading them all again would hold up every start
_BLOCK_BYTES = 1 << 22
_MAX_FILES_NAMED = 3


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


@contextmanager
def _naming_files(task: BuiltInTask, split: str, location: str, inventory: FileInventory | None) -> Iterator[None]:
    """Add the changed files to an error, since a change may also show as an unknown class, column or character."""
    try:
        yield
    except InputError as error:
        if isinstance(error.__context__, BucketError):  # an outage says nothing of the files
            raise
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
            finding = f"{error}\nThe files of data.{split} {have} changed since this run started"
        raise InputError(f"{finding}{named}. {CHANGED_DATA_ADVICE}", key=error.key or f"data.{split}") from None


def _describe(happened: Mapping[str, Sequence[object]]) -> list[str]:
    return [
        f"{abbreviated_list(files, _MAX_FILES_NAMED)} {'was' if len(files) == 1 else 'were'} {what}"
        for what, files in happened.items()
        if files
    ]


def _relative_name(file: StoragePath, location: str) -> str:
    """A file's path below its location, which stays the same when the whole location moves."""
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
