"""Files that grow by the line during a run. A full disk or an outage must never end the run through them."""

import os
import shutil
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from orchestrator.storage.paths import StoragePath
from orchestrator.storage.retry import StorageFailure

_UPLOAD_SECONDS = 5.0
_UPLOAD_BYTES_A_SECOND = 1 << 18  # each upload is of the whole file, so a long one goes less often


class Appender:
    """Appends text to a local file. What a full disk refuses is kept in memory, and written once there is room."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("ab", buffering=0)
        self._unwritten, self._writing = bytearray(), threading.Lock()

    def append(self, text: str) -> None:
        with self._writing, suppress(OSError):
            self._unwritten += text.encode(errors="replace")
            self._flush()

    def sync(self) -> None:
        """Raise `OSError` unless all is on the disk."""
        with self._writing:
            self._flush()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self.append("")
        with suppress(OSError):
            self._file.close()

    def _flush(self) -> None:
        while self._unwritten and not self._file.closed:
            del self._unwritten[: self._file.write(self._unwritten)]


class Mirror:
    """A local file to append to, at `path`. Nothing in a bucket can grow, so there it is uploaded again and again."""

    def __init__(self, target: StoragePath) -> None:
        self._target, self._scratch = target, None
        if target.local:
            self.path = target.local
            return
        self._scratch = tempfile.TemporaryDirectory(prefix="orchestrator-")
        self.path = Path(self._scratch.name, target.name)
        with self.path.open("wb") as copy, suppress(FileNotFoundError), target.open() as earlier:
            shutil.copyfileobj(earlier, copy)
        self._sent_bytes, self._sending, self._closed = self.path.stat().st_size, threading.Lock(), threading.Event()
        threading.Thread(target=self._keep_sending, daemon=True).start()

    def sync(self) -> None:
        """Upload the file now, if it has grown."""
        if self._scratch:
            with self._sending:
                if (size := self.path.stat().st_size) != self._sent_bytes:
                    with self.path.open("rb") as file:
                        self._target.write_from(file)
                    self._sent_bytes = size

    def close(self) -> None:
        if self._scratch:
            self._closed.set()
            with self._scratch:
                self._try_to_sync()

    def _keep_sending(self) -> None:
        while not self._closed.wait(max(_UPLOAD_SECONDS, self._sent_bytes / _UPLOAD_BYTES_A_SECOND)):
            self._try_to_sync()

    def _try_to_sync(self) -> None:
        with suppress(OSError, StorageFailure):  # the next save meets the same, and says so
            self.sync()
