"""Refusing to go on with a built-in task whose data is not what the run began with.

The files of a split as a run found them, so that a resume can name those that have changed.

Whether the data has changed is for each task to say, by its values: a table saved again is the same data.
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
_NAMED = 3


class Inventory(BaseModel):
    format_version: int = 1
    checksums: dict[str, int] | None = None
    """Of each file, in order, by its path below the split's location."""
    taken_at_ns: int = 0
    """Stands in for the checksums where there is too much to read."""

    @classmethod
    def of(cls, location: str, files: Iterable[StoragePath]) -> "Inventory":
        first = list(islice(files, MAX_FILES + 1))
        with reading(location):
            if len(first) > MAX_FILES or sum(map(stored_size, first)) > MAX_BYTES:
                return cls(taken_at_ns=time.time_ns())
            return cls(checksums={_name(file, location): _checksum(file) for file in first})

    def changes(self, location: str, files: Iterable[StoragePath]) -> list[str]:
        """Such as "a.csv was edited". Where there are no checksums, they are only the likely ones."""
        with reading(location):
            if self.checksums is None:
                newer = [
                    file
                    for file in files
                    if (file.filesystem.get_file_info(file.path).mtime_ns or 0) > self.taken_at_ns
                ]
                return _sentences({"written since": newer})
            now = {_name(file, location): file for file in files}
            edited = [now[name] for name, was in self.checksums.items() if name in now and _checksum(now[name]) != was]
        added = [file for name, file in now.items() if name not in self.checksums]
        return _sentences({"edited": edited, "added": added, "removed": [n for n in self.checksums if n not in now]})

    def has_other_bytes(self, location: str, files: Iterable[StoragePath]) -> bool:
        """Whatever the files are called now. False where that cannot be told."""
        with reading(location):
            return self.checksums is not None and list(self.checksums.values()) != list(map(_checksum, files))


def _sentences(happened: Mapping[str, Sequence[object]]) -> list[str]:
    return [
        f"{abbreviated_list(files, _NAMED)} {'was' if len(files) == 1 else 'were'} {what}"
        for what, files in happened.items()
        if files
    ]


def _name(file: StoragePath, location: str) -> str:
    """The same after the whole location has moved."""
    *folders, name = file.path.split("/")
    given = location.rpartition("://")[2].partition("?")[0].split("/")
    shared = list(takewhile(lambda pair: pair[0] == pair[1], zip(folders, given, strict=False)))
    return "/".join([*folders[len(shared) :], name])


def _checksum(file: StoragePath) -> int:
    checksum = 0
    with file.filesystem.open_input_stream(file.path, compression=None) as stream:
        while block := stream.read(_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return checksum


def take_inventories(task: BuiltInTask, data: DataConfig) -> dict[str, Any]:
    return {split: Inventory.of(at, task.files_at(at)).model_dump() for split, at in locations_of(data).items()}


def check_unchanged(task: BuiltInTask, data: DataConfig, inventories: dict[str, Any]) -> None:
    """Of every split, before any step is paid for. `inventories` is empty for a run that is older than they are."""
    for split, location in locations_of(data).items():
        inventory = Inventory(**inventories[split]) if split in inventories else None
        with _naming_files(task, split, location, inventory):
            task.check_unchanged(split)
            is_sampled = task.compares_only_samples(location)
            if inventory and is_sampled and inventory.has_other_bytes(location, task.files_at(location)):
                raise ChangedData("tokens", location, split)


@contextmanager
def _naming_files(task: BuiltInTask, split: str, location: str, inventory: Inventory | None) -> Iterator[None]:
    """A change may also show as a class, column or character that the run does not know."""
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
            message = f"{error.finding}{named}. {CHANGED_DATA_ADVICE}"
        elif changes:
            message = (
                f"{error}\nThe files of data.{split} have changed since this run started{named}. {CHANGED_DATA_ADVICE}"
            )
        elif error.key == "data.cache":
            raise
        else:
            message = (
                f"{error}\nThe files of data.{split} may have changed since this run started. {CHANGED_DATA_ADVICE}"
            )
        raise InputError(message, key=error.key or f"data.{split}") from None
