"""Retrying reads and writes through an outage, and reporting the failures that last."""

import errno
import time
from collections.abc import Callable
from typing import TypeVar

from orchestrator.errors import TrainingError
from orchestrator.storage.buckets import Denied

RETRY_SECONDS = 120.0
"""How long something that the run cannot do without is tried for."""

_MAX_BACKOFF_SECONDS = 30.0
_PERMANENT = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM, errno.ENOENT)

Value = TypeVar("Value")
Log = Callable[[str], object]
"""Shows the user a message."""


class StorageFailure(TrainingError):
    """Storage failed for good. No code is at fault, and restarting the workers would not help."""


def is_transient(error: OSError) -> bool:
    return not isinstance(error, Denied) and error.errno not in _PERMANENT


def backoff_seconds(failures: int) -> float:
    return min(2.0 ** min(failures - 1, 10), _MAX_BACKOFF_SECONDS)


def describe_os_error(error: OSError) -> str:
    return error.strerror or str(error)


def retry_io(doing: str, action: Callable[[], Value], log: Log | None = None) -> Value:
    """Call `action` until it succeeds, or raise `StorageFailure`. It must be safe to repeat."""
    deadline, failures = time.monotonic() + RETRY_SECONDS, 0
    while True:
        try:
            return action()
        except OSError as error:
            problem = f"Could not {doing}: {describe_os_error(error)}."
            if not is_transient(error) or time.monotonic() >= deadline:
                once = "there is room" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "that is put right"
                message = f"{problem} What was saved before is unharmed, and the same command resumes once {once}."
                raise StorageFailure(message) from None
            if log and not failures:
                log(f"{problem} Trying again for {RETRY_SECONDS:g} seconds.")
        failures += 1
        time.sleep(max(min(backoff_seconds(failures), deadline - time.monotonic()), 0))
