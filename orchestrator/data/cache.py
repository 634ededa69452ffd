"""The cache of prepared data on disk, and the fingerprints of files that go into its keys.

An entry of the cache is built once, and then memory-mapped by every run and worker of a machine.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from orchestrator.config.data import DataConfig
from orchestrator.data.files import reading
from orchestrator.data.progress import log
from orchestrator.errors import InputError
from orchestrator.storage.locks import file_lock
from orchestrator.storage.paths import StoragePath

_SAMPLE_BYTES = 1 << 16

_recordings: list[dict[Path, bool]] = []


class CacheEntry:
    """A folder that is either whole or absent, whoever is killed and however many build it at once.

    `key` is JSON that holds all that decides the contents, the version of their layout included.
    """

    def __init__(self, data: DataConfig, kind: str, key: Any) -> None:
        digest = hashlib.blake2b(json.dumps(key, sort_keys=True).encode(), digest_size=12).hexdigest()
        self.path = cache_folder(data) / f"{kind}-{digest}"

    @property
    def exists(self) -> bool:
        return self.path.is_dir()

    def ensure_built(self, build: Callable[[Path], None]) -> Path:
        """Return the folder. If it is absent, `build` first fills an empty one."""
        for entries in _recordings:
            entries.setdefault(self.path, not self.exists)
        waiting = f"Waiting for another process, which is preparing {self.path}"
        try:
            if not self.exists:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                with file_lock(self.path.with_suffix(".lock"), on_wait=lambda: log(waiting)):
                    if not self.exists:
                        self._build(build)
        except OSError as error:
            problem = f"cannot write to {self.path.parent}: {error.strerror or error}"
            raise InputError(
                f"data.cache: {problem}. Free some space, or choose another folder.", key="data.cache"
            ) from None
        return self.path

    def _build(self, build: Callable[[Path], None]) -> None:
        partial = self.path.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)  # left by a kill
        partial.mkdir()
        try:
            build(partial)
            for path in partial.iterdir():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            partial.rename(self.path)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def recording_entries() -> Iterator[dict[Path, bool]]:
    """Yield the entries that are asked for meanwhile, with whether each had to be built."""
    _recordings.append({})
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


def cache_folder(data: DataConfig) -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "orchestrator")
    return Path(data.cache or os.environ.get("ORCHESTRATOR_CACHE") or usual)


def fingerprint(files: Iterable[StoragePath]) -> str:
    """A digest that changes when a file is edited, renamed or touched. Only the two ends of each are read."""
    digest = hashlib.blake2b(digest_size=16)
    for file in files:
        with reading(file.path), file.filesystem.open_input_file(file.path) as stream:
            info = file.filesystem.get_file_info(file.path)
            digest.update(repr((file.path, info.size, info.mtime_ns)).encode())
            for start in sorted({0, max(info.size - _SAMPLE_BYTES, 0)}):
                digest.update(stream.read_at(_SAMPLE_BYTES, start))
    return digest.hexdigest()
