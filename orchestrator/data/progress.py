"""Signs of life from work on data, which is silent while it is quick."""

import sys
import time

_SECONDS_BETWEEN = 10


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


class Progress:
    def __init__(self, doing: str, unit: str) -> None:
        self._doing, self._unit, self._done, self._last = doing, unit, 0, time.monotonic()

    def advance(self, amount: int) -> None:
        self._done += amount
        if time.monotonic() - self._last >= _SECONDS_BETWEEN:
            self._last = time.monotonic()
            say(f"{self._doing}: {self._done:,} {self._unit} so far")
