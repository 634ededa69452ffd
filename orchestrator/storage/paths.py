"""One path class for files on a local disk and objects in a bucket."""

import ctypes
import hashlib
import io
import os
import re
import shutil
import socket
import stat
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, cast

from orchestrator.errors import InputError
from orchestrator.storage.buckets import Bucket, check_reachable, connection, filesystem_of, is_uri, parse_uri
from orchestrator.storage.retry import retry

BLOCK_BYTES = 1 << 24

Fence = Callable[[], object]
"""Raises if this process has lost the right to write. It is called at the last moment before a write takes effect."""

_PART_BYTES = 10 << 20  # pyarrow buffers anything less
_UPLOAD_BYTES = 12 * _PART_BYTES  # pyarrow copies what it is given, and sends its parts side by side
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4", ".xz": "xz", ".zip": "zip"}


@dataclass(frozen=True)
class StoragePath:
    """A file or folder, on a local disk or in a bucket.

    Local files go through `os`, since pyarrow has no fsync and cannot name a file that is not valid UTF-8.
    """

    path: str
    """As pyarrow names it: a local path, or the bucket's name and then the key."""
    bucket: Bucket | None = None
    fence: Fence | None = field(default=None, compare=False, repr=False)
    """Guards every write to this path, and to each path that is derived from it."""

    @classmethod
    def of(cls, location: "Location") -> "StoragePath":
        if isinstance(location, StoragePath):
            return location
        if not (isinstance(location, str) and is_uri(location)):
            return cls(str(Path(location)))
        bucket, key = parse_uri(location)
        return cls(f"{bucket.name}/{key}".rstrip("/"), bucket)

    @classmethod
    def from_user(cls, text: str | os.PathLike[str], name: str, key: str | None = None) -> "StoragePath":
        """The path that the user gave for the argument or setting `name`. An unusable bucket is refused."""
        spelt = re.sub(r"^(s3|gs):/(?!/)", r"\1://", os.fspath(text))  # `Path` makes one slash of two
        try:
            if (path := cls.of(spelt)).bucket:
                check_reachable(path.bucket, path._key)
        except InputError as error:
            raise InputError(f"{name}: {error}", key=key) from None
        return path

    def __str__(self) -> str:
        return f"{self.bucket}/{self._key}{self.bucket.query_suffix}" if self.bucket else self.path

    def __truediv__(self, name: str | Path) -> "StoragePath":
        return replace(self, path=str(PurePosixPath(self.path, name)))

    @property
    def name(self) -> str:
        return PurePosixPath(self._key if self.bucket else self.path).name

    @property
    def parent(self) -> "StoragePath":
        return self if self.bucket and not self._key else replace(self, path=str(PurePosixPath(self.path).parent))

    @property
    def codec(self) -> str | None:
        """The compression that the file's ending stands for, by pyarrow's name where it has one."""
        return _CODECS.get(PurePosixPath(self.path).suffix.lower())

    @property
    def extension(self) -> str:
        """The ending in lower case, without that of the compression: ".csv" for "A.CSV.gz"."""
        path = PurePosixPath(self.path.lower())
        return (path.with_suffix("") if self.codec else path).suffix

    @property
    def local(self) -> Path | None:
        """The same as a `pathlib.Path`, or None in a bucket."""
        return None if self.bucket else Path(self.path)

    @property
    def filesystem(self) -> Any:
        """The `pyarrow.fs.FileSystem` in which pyarrow's readers find `path`."""
        from pyarrow import fs

        return filesystem_of(self.bucket) if self.bucket else fs.LocalFileSystem()

    def absolute(self) -> "StoragePath":
        """The path from the root, with ~ expanded."""
        return self if self.bucket else replace(self, path=str(Path(self.path).expanduser().absolute()))

    def resolve(self) -> "StoragePath":
        """The path from the root, with links followed."""
        return self if self.bucket else replace(self, path=os.path.realpath(self.path))

    def with_fence(self, fence: Fence | None) -> "StoragePath":
        return replace(self, fence=fence)

    def check_fence(self) -> None:
        if self.fence is not None:
            self.fence()

    def exists(self) -> bool:
        """Whether there is a file or folder. A prefix exists while a file lies under it, whatever markers are left."""
        if not self.bucket:
            return bool(_mode(Path(self.path)))
        info = self._info()
        return bool(info.is_file or (info.type.name == "Directory" and self.files()))

    def is_file(self) -> bool:
        """Whether there is a file. Like `exists`, it raises where that cannot be told."""
        return bool(self._info().is_file) if self.bucket else stat.S_ISREG(_mode(Path(self.path)))

    def size(self) -> int:
        """The file's size in bytes, as it is stored."""
        return int(self._info().size or 0) if self.bucket else Path(self.path).stat().st_size

    def modified(self) -> float:
        """When the file was last written. A bucket's server gives whole seconds, so its time is rounded up."""
        return float(self._info().mtime_ns or 0) / 1e9 + 1 if self.bucket else Path(self.path).stat().st_mtime

    def files(self) -> list[str]:
        """The sorted relative names of all files below this folder. A folder that is not there has none."""
        if self.bucket:
            return sorted(self.list_objects(recursive=True))
        below = Path(self.path).rglob("*")
        return sorted(str(file.relative_to(self.path)) for file in below if stat.S_ISREG(_mode(file)))

    def children(self) -> list["StoragePath"]:
        """The files and folders directly in this folder, sorted by name."""
        if self.bucket:
            names = {name.partition("/")[0] for name in self.files()}
        else:
            folder = Path(self.path)
            names = {entry.name for entry in folder.iterdir()} if stat.S_ISDIR(_mode(folder)) else set()
        return [self / name for name in sorted(names)]

    def list_objects(self, recursive: bool) -> dict[str, float]:
        """The relative name of each object under this prefix of a bucket, and when the server last wrote it."""
        from pyarrow import fs

        with self._connection() as filesystem:
            found = filesystem.get_file_info(fs.FileSelector(self.path, allow_not_found=True, recursive=recursive))
        return {one.path.removeprefix(f"{self.path}/"): one.mtime_ns / 1e9 for one in found if one.is_file}

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """Open the file to read its bytes from the start."""
        if not self.bucket:
            with Path(self.path).open("rb") as file:
                yield file
            return
        with self._connection() as filesystem:
            download = filesystem.open_input_file(self.path)
        with download:
            yield cast(BinaryIO, _Download(self.bucket, download))

    def read_into(self, memory: memoryview, offset: int) -> int:
        """Fill `memory` with the bytes from `offset` on, and return how many there were."""
        filled = 0
        with self.open() as file:
            file.seek(offset)
            while filled < len(memory) and (block := file.read(min(len(memory) - filled, BLOCK_BYTES))):
                memory[filled : filled + len(block)] = block
                filled += len(block)
        return filled

    @contextmanager
    def local_copy(self) -> Iterator[Path]:
        """Yield the file itself, or from a bucket a download that lasts as long as the block."""
        if not self.bucket:
            yield Path(self.path)
            return
        with tempfile.TemporaryDirectory(prefix="orchestrator-") as scratch:
            with self.open() as source, (copy := Path(scratch, self.name)).open("wb") as target:
                shutil.copyfileobj(source, target, BLOCK_BYTES)
            yield copy

    def read_bytes(self) -> bytes:
        with self.open() as file:
            return file.read()

    def sha256(self) -> str:
        digest = hashlib.sha256()
        with self.open() as file:
            while block := file.read(BLOCK_BYTES):
                digest.update(block)
        return digest.hexdigest()

    def read_text(self) -> str:
        return self.read_bytes().decode()

    def mkdir(self) -> None:
        """Make the folder and its parents. In a bucket, a prefix comes with its first file."""
        if not self.bucket:
            Path(self.path).mkdir(parents=True, exist_ok=True)

    def touch(self) -> None:
        """Make an empty file, for which even a full disk has room."""
        if self.bucket:
            self.write_from(io.BytesIO())
        else:
            self.check_fence()
            Path(self.path).write_bytes(b"")

    def write_text(self, text: str) -> None:
        """Replace the file atomically."""
        self.write_from(io.BytesIO(text.encode()))

    def write_from(self, source: BinaryIO) -> None:
        """Replace the file atomically with the rest of a stream."""
        if self.bucket:
            self._upload(source)
        else:
            with self.atomic_write() as partial, partial.open("wb") as file:
                shutil.copyfileobj(source, file, BLOCK_BYTES)

    @contextmanager
    def atomic_write(self) -> Iterator[Path]:
        """Yield a local path to write, which then replaces this file. A kill leaves the old file or the new one."""
        if beside := self.parent.local:
            remove_abandoned_writes(beside)
        prefix = f"{self._partial_prefix}{_host_mark()}-{os.getpid()}-"
        with tempfile.TemporaryDirectory(prefix=prefix, dir=beside, ignore_cleanup_errors=True) as folder:
            yield (partial := Path(folder, self.name))
            with partial.open("rb") as file:
                if self.bucket:
                    self._upload(file)
                else:
                    os.fsync(file.fileno())
                    self.check_fence()
                    partial.replace(self.path)

    def remove_partial_writes(self) -> None:
        """Remove what a killed process had written for this file. One that is only frozen can then not finish."""
        if folder := self.parent.local:
            for partial in folder.glob(f"{self._partial_prefix}*"):
                shutil.rmtree(partial, ignore_errors=True)

    def unlink(self) -> None:
        """Remove the file, if it is there."""
        self.check_fence()
        if not self.bucket:
            Path(self.path).unlink(missing_ok=True)
            return
        with suppress(FileNotFoundError), self._connection() as filesystem:
            filesystem.delete_file(self.path)

    def remove(self) -> None:
        """Remove the file or the whole folder, if it is there."""
        if self.is_file():
            self.unlink()
            return
        self.check_fence()
        if not self.bucket:
            shutil.rmtree(self.path, ignore_errors=True)
            return
        with suppress(FileNotFoundError), self._connection() as filesystem:
            filesystem.delete_dir(self.path)

    @property
    def _key(self) -> str:
        return self.path.removeprefix(self.bucket.name if self.bucket else "").lstrip("/")

    @property
    def _partial_prefix(self) -> str:
        return f".{self.name[:50]}.partial-"

    def _connection(self, is_writing: bool = False) -> Any:
        assert self.bucket is not None
        return connection(self.bucket, is_writing)

    def _info(self) -> Any:
        with self._connection() as filesystem:
            return filesystem.get_file_info(self.path)

    def _upload(self, source: BinaryIO) -> None:
        self.check_fence()
        with self._connection(is_writing=True) as filesystem:
            stream = filesystem.open_output_stream(self.path, compression=None)
        try:
            # Only whole parts go before the last check, so that a stream which is given up holds no memory.
            rest = b""
            while block := source.read(_UPLOAD_BYTES):
                block = rest + block
                whole = len(block) - len(block) % _PART_BYTES
                rest = block[whole:]
                if whole:
                    with self._connection(is_writing=True):
                        stream.write(memoryview(block)[:whole])
                        stream.flush()
            if stream.tell():
                self.check_fence()
            with self._connection(is_writing=True):
                stream.write(rest)
        except BaseException:
            # Python cannot abort an upload, and collecting the stream would publish what has been sent so far.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(stream))
            raise
        with self._connection(is_writing=True):
            stream.close()


Location = str | os.PathLike[str] | StoragePath


@dataclass
class _Download:
    """A stream from a bucket, whose errors stay apart from those of the disk that the caller writes to."""

    bucket: Bucket
    file: Any
    position: int = 0

    def seek(self, position: int) -> None:
        self.position = position

    def read(self, size: int | None = None) -> bytes:
        # Once something has arrived, a failed request costs its block and not the whole file.
        block = retry(lambda: self._read(size)) if self.position else self._read(size)
        self.position += len(block)
        return block

    def _read(self, size: int | None) -> bytes:
        with connection(self.bucket):
            left = max(self.file.size() - self.position, 0)
            return bytes(self.file.read_at(left if size is None else min(size, left), self.position)) if left else b""


def _mode(path: Path) -> int:
    """The file's type and permissions, or 0 if it is not there. From Python 3.14 on, `Path` hides any other error."""
    try:
        return path.stat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        return 0


def remove_abandoned_writes(folder: Path, of_other_hosts: bool = False) -> None:
    """Remove what killed processes left of their atomic writes. Whether another host's writer lives cannot be told."""
    import psutil  # only now, so that `doctor` can report a broken one

    with suppress(OSError):  # litter is not worth the run
        for partial in folder.glob(".*.partial-*"):
            if writer := re.search(r"\.partial-(?:([0-9a-f]{8})-(\d+)-)?\w{8}$", partial.name):
                is_abandoned = not psutil.pid_exists(int(writer[2])) if writer[1] == _host_mark() else of_other_hosts
                if is_abandoned:
                    shutil.rmtree(partial, ignore_errors=True)


def _host_mark() -> str:
    return f"{zlib.crc32(os.fsencode(socket.gethostname())):08x}"


def copy_file(source: StoragePath, target: StoragePath) -> None:
    target.parent.mkdir()
    with source.open() as file:
        target.write_from(file)


def copy_tree(source: StoragePath, target: StoragePath) -> None:
    """Copy a folder. A manifest or a result says that the rest is there, so it goes last."""
    for name in sorted(source.files(), key=lambda name: name.endswith(("manifest.json", "result.json"))):
        copy_file(source / name, target / name)


def move(targets: dict[StoragePath, StoragePath]) -> None:
    """Move each source that exists, in order. A bucket cannot rename, so all are copied before any is removed."""
    targets = {source: target for source, target in targets.items() if source.exists()}
    for source, target in targets.items():
        source.check_fence()
        if source.local and target.local:
            target.parent.mkdir()
            source.local.rename(target.local)
        else:
            (copy_file if source.is_file() else copy_tree)(source, target)
    for source in targets:
        source.remove()
