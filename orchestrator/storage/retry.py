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


def retry(action: Callable[[], Value], on_first_failure: Callable[[OSError], object] | None = None) -> Value:
    """Call `action` until it succeeds, or raise its last error. It must be safe to repeat.

    The time counts from the first failure, since one large transfer may take longer than all of it.
    """
    deadline, failures = 0.0, 0
    while True:
        try:
            return action()
        except OSError as error:
            deadline = deadline if failures else time.monotonic() + RETRY_SECONDS
            if not is_transient(error) or time.monotonic() >= deadline:
                raise
            if on_first_failure and not failures:
                on_first_failure(error)
        failures += 1
        time.sleep(max(min(backoff_seconds(failures), deadline - time.monotonic()), 0))


def retry_io(doing: str, action: Callable[[], Value], log: Log | None = None) -> Value:
    """`retry`, which tells the user of the wait and ends in `StorageFailure`."""

    def problem(error: OSError) -> str:
        return f"Could not {doing}: {describe_os_error(error)}."

    try:
        return retry(action, lambda error: log and log(f"{problem(error)} Trying again for {RETRY_SECONDS:g} seconds."))
    except OSError as error:
        once = "there is room" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "that is put right"
        message = f"{problem(error)} What was saved before is unharmed, and the same command resumes once {once}."
        raise StorageFailure(message) from None
