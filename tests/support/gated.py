"""A task that a test can hold at a batch, so that a short run lasts for as long as the test needs it."""

import time
from contextlib import suppress
from pathlib import Path

from toys import Sentences  # from beside this file, since a cluster's head cannot import the tests


class Gated(Sentences):
    """While the file `gate` exists it trains slowly, and only as many batches as the file says.

    A rank that is waiting makes `gate.reached`.
    """

    def __init__(self, gate, **options):
        super().__init__(**options)
        self.gate, self.batches = Path(gate), 0

    def loss(self, model, batch):
        self.batches += model.training
        with suppress(FileNotFoundError):
            while self.batches > int(self.gate.read_text() or 0):
                self.gate.with_suffix(".reached").touch()
                time.sleep(0.05)
            time.sleep(0.2)
        return super().loss(model, batch)
