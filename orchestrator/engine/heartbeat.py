"""A rank's heartbeat. The driver has one too, before it imports torch."""

from collections.abc import Iterator
from contextlib import contextmanager


class Heartbeat:
    """Progress counter that the hang watchdog reads from another thread."""

    def __init__(self) -> None:
        self.step = self.beats = 0
        self.reset()

    def reset(self) -> None:
        self.current_phase: str | None = "starting"
        """What this rank is doing for which it is not restarted however long it takes, if anything."""
        self.is_evaluating = False
        self.ended_on_a_batch = False

    def beat(self) -> None:
        """Note that a batch is at hand. From the first on, the next is expected soon."""
        self.beats += 1
        self.current_phase = None

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """A stretch of work that may be long. The watchdog reports it after `hang_timeout`, and goes on waiting."""
        self.current_phase = name
        yield
        self.beat()

    @contextmanager
    def training(self) -> Iterator[None]:
        """The stretch in which batches are expected."""
        try:
            yield
        finally:
            self.current_phase, self.ended_on_a_batch = "saving for the last time", self.current_phase is None
