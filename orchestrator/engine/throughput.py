"""How quickly examples go by, leaving out the pauses for evaluating and saving."""

import time


class Throughput:
    def __init__(self, examples: int) -> None:
        self._examples = examples
        self._since = self._last_seen = time.perf_counter()

    def note_step(self) -> None:
        self._last_seen = time.perf_counter()

    def note_pause(self) -> None:
        """All the time since the last note was no training."""
        now = time.perf_counter()
        self._since, self._last_seen = self._since + now - self._last_seen, now

    def rate(self, examples: int) -> float:
        """Examples per second, since the last call."""
        rate = (examples - self._examples) / (self._last_seen - self._since)
        self._examples, self._since = examples, self._last_seen
        return rate
