"""Opening a data file that may be compressed, or be the one file in a zip archive."""

import lzma
import zipfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa

from orchestrator.data.layouts import is_about_the_data
from orchestrator.errors import InputError
from orchestrator.formatting import abbreviated_list
from orchestrator.storage.paths import StoragePath


@dataclass(frozen=True)
class ZippedFile(StoragePath):
    """A zip archive, whose format is that of the file in it."""

    member: str = ""

    @property
    def extension(self) -> str:
        return PurePosixPath(self.member.lower()).suffix


def with_member(file: StoragePath) -> StoragePath:
    """A zip archive as a path that knows the file in it."""
    with file.filesystem.open_input_file(file.path) as stored, zipfile.ZipFile(stored) as archive:
        return ZippedFile(file.path, file.bucket, member=_only_member(archive, file.path))


@contextmanager
def open_data(file: StoragePath) -> Iterator[Any]:
    """Open a file as a stream of its uncompressed bytes."""
    # An archive's index is at its end. All else is read front to back, as a pipe allows.
    system = file.filesystem
    with (
        system.open_input_file(file.path)
        if file.codec == "zip"
        else system.open_input_stream(file.path, None) as stored,
        decompressed(file, stored) as stream,
    ):
        yield stream


def decompressed(file: StoragePath, stored: Any) -> AbstractContextManager[Any]:
    """The uncompressed bytes of a file that is open as `stored`."""
    if file.codec == "xz":
        return lzma.open(stored)
    if file.codec != "zip":
        return nullcontext(pa.CompressedInputStream(stored, file.codec) if file.codec else stored)
    archive = zipfile.ZipFile(stored)
    try:
        return archive.open(_only_member(archive, file.path))
    except RuntimeError as error:  # a password, or a method of compression that Python lacks
        raise InputError(f"{file.path} cannot be read: {error}. Unpack it, and give the file.") from None


def _only_member(archive: zipfile.ZipFile, path: str) -> str:
    names = [
        info.filename
        for info in archive.infolist()
        if not info.is_dir()
        and not any(part.startswith((".", "__MACOSX")) for part in PurePosixPath(info.filename).parts)
    ]
    names = [name for name in names if not is_about_the_data(name)] or names
    if not names:
        raise InputError(f"{path} is empty.")
    if len(names) > 1:
        raise InputError(
            f"{path} holds {len(names):,} files: {abbreviated_list(names)}. Unpack it, and give one file or the folder."
        )
    return names[0]
