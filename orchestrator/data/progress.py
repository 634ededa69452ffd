"""Messages and progress counts on stderr, while data is read or prepared."""

import sys
import time

_PROGRESS_SECONDS = 10


def log(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class Progress:
    """Logs a running count at intervals, and nothing for work that is quick."""

    def __init__(self, doing: str, unit: str) -> None:
        self._doing, self._unit, self._done, self._last = doing, unit, 0, time.monotonic()

    def advance(self, amount: int) -> None:
        self._done += amount
        if time.monotonic() - self._last >= _PROGRESS_SECONDS:
            self._last = time.monotonic()
            log(f"{self._doing}: {self._done:,} {self._unit} so far")
