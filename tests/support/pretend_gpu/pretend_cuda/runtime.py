"""The state that CUDA keeps for a process: which cards it sees, their memory, and the work that is still queued."""

import os
import threading
import weakref
from contextlib import contextmanager
from itertools import takewhile

import torch

ARCHITECTURES = (75, 80, 86, 90, 100, 120)
CUDA, OLDEST_DRIVER = "13.0", 580

unseen = torch._C.DisableTorchFunction
"""A context in which every tensor is the CPU tensor that it really is."""


def setting(name, default):
    return os.environ.get(f"PRETEND_GPU_{name}", default)


def capability():
    return tuple(map(int, setting("CAPABILITY", "9.0").split(".")))


class Card:
    """One card, as one process sees it. Other processes take none of its memory."""

    def __init__(self, index, number):
        self.device, self.uuid = torch.device("cuda", index), f"{str(number) * 8}-aaaa"
        self.capacity, self.used, self.peak = int(setting("BYTES", 1 << 30)), 0, 0
        self.has_context = False
        self.generator = torch.Generator()
        self.generator.seed()
        self._queue, self.queued, self.done = [], 0, 0

    def allocate(self, storage):
        size = storage.nbytes()
        if self.used + size > self.capacity:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        self.used += size
        self.peak, self.has_context = max(self.peak, self.used), True
        storage.card = self
        weakref.finalize(storage, self._free, size).atexit = False

    def _free(self, size):
        self.used -= size

    def enqueue(self, work=None):
        """Queue work that is done only when the host waits for it. Return its position in the queue."""
        self.queued += 1
        self._queue.append(work)
        return self.queued

    def run_until(self, position):
        with unseen(), torch.inference_mode():
            while self.done < position:
                self.done += 1
                if work := self._queue.pop(0):
                    work()

    def wait(self, why):
        """Make the host wait for all that is queued."""
        runtime.waits.append(why)
        if runtime.forbids_waits:
            raise RuntimeError(f"called a synchronizing CUDA operation ({why})")
        self.run_until(self.queued)

    def manual_seed(self, seed):
        self.generator.manual_seed(seed ^ 0x5EED)  # as on a real card, not the numbers that a CPU draws from that seed

    @contextmanager
    def drawing(self):
        """Have torch's CPU kernels draw from this card's generator."""
        hosts = torch.default_generator.get_state()
        torch.default_generator.set_state(self.generator.get_state())
        try:
            yield
        finally:
            self.generator.set_state(torch.default_generator.get_state())
            torch.default_generator.set_state(hosts)


class _Thread(threading.local):
    current_index = 0
    in_backward_on = None


class _Runtime:
    def __init__(self):
        self._cards, self._owner = None, None
        self.is_initialized, self.seed = False, None
        self.waits, self.forbids_waits = [], False
        self.thread = _Thread()
        self.on_initialize = None
        """Called in each thread that uses CUDA, since torch may have been imported in another."""

    def masked(self):
        """The cards' numbers under the mask as it is now."""
        numbers = [str(number) for number in range(int(os.environ["PRETEND_GPUS"]))]
        mask = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(numbers))
        masked = list(takewhile(numbers.__contains__, map(str.strip, mask.split(","))))
        return [number for number in masked if number in setting("MIG", "").split(",")][:1] or masked

    @property
    def is_in_bad_fork(self):
        return self._owner not in (None, os.getpid())

    @property
    def has_old_driver(self):
        return int(setting("DRIVER", str(OLDEST_DRIVER)).partition(".")[0]) < OLDEST_DRIVER

    def cards(self):
        """The first call fixes the mask, and spoils CUDA for later forks."""
        if self._cards is None:
            self._owner = os.getpid()
            self._cards = [] if self.has_old_driver else [Card(*pair) for pair in enumerate(self.masked())]
        return self._cards

    def initialize(self):
        if self.is_in_bad_fork:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
        if not self.cards():
            old = "The NVIDIA driver on your system is too old."
            raise RuntimeError(old if self.has_old_driver else "No CUDA GPUs are available")
        self.on_initialize()
        if not self.is_initialized:
            self.is_initialized = torch.cuda._initialized = True
            if self.seed is not None:
                self.seed_all(self.seed)

    def seed_all(self, seed):
        self.seed = seed
        for card in self._cards if self.is_initialized else ():
            card.manual_seed(seed)

    def card(self, device=None):
        """The card that a device or an index names, and for one without an index this thread's current card."""
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        index = self.thread.current_index if index is None else index
        self.initialize()
        if index >= len(self._cards):
            raise torch.AcceleratorError("CUDA error: invalid device ordinal")
        return self._cards[index]


runtime = _Runtime()
