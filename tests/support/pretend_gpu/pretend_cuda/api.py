"""`torch.cuda` and `torch.accelerator`, answered by the pretend runtime."""

import sys
import time
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
import torch.cuda.nccl

from pretend_cuda.runtime import ARCHITECTURES, CUDA, capability, runtime

_NAME = "Pretend Card"


class Stream:
    """All of a card's streams are one queue, so a wait of one for another is never needed, and never checked."""

    def __init__(self, device=None, priority=0):
        self.card = runtime.card(device)

    def wait_event(self, event):
        pass

    wait_stream = wait_event

    def record_event(self):
        (event := Event()).record(self)
        return event

    def synchronize(self):
        self.card.wait("synchronize")

    def is_capturing(self):
        return False


class Event:
    """A mark in a card's queue. The card lags behind the host, so it is never there when first asked."""

    def __init__(self, enable_timing=False):
        self._is_timed, self._card = enable_timing, None

    def record(self, stream=None):
        self._card = stream.card if stream else runtime.card()
        self._position, self._time, self._was_asked = self._card.enqueue(), time.perf_counter(), False

    def query(self):
        if self._card and not self._was_asked:
            self._was_asked = True
            return self._card.done >= self._position
        self.synchronize()
        return True

    def synchronize(self):
        if self._card:
            self._card.run_until(self._position)

    def elapsed_time(self, end):
        if not all(event._is_timed and event._card and event._card.done >= event._position for event in (self, end)):
            raise RuntimeError("Both events must be timed, recorded and completed before calculating elapsed time.")
        return 1000 * (end._time - self._time)


class _Generators:
    def __getitem__(self, index):
        return (runtime.cards() if runtime.is_initialized else ())[index]


def _set_device(device):
    card = runtime.card(device)
    runtime.thread.current_index, card.has_context = card.device.index, True


@contextmanager
def _on_device(device):
    before = runtime.thread.current_index
    if device is not None and device != -1:
        _set_device(device)
    try:
        yield
    finally:
        runtime.thread.current_index = before


def _properties(device=None):
    card, (major, minor) = runtime.card(device), capability()
    return SimpleNamespace(name=_NAME, uuid=card.uuid, total_memory=card.capacity, major=major, minor=minor)


def _free_and_total(device=None):
    card = runtime.card(device)
    card.has_context = True
    return card.capacity - card.used, card.capacity


def _reset_peak(device=None):
    card = runtime.card(device)
    card.peak = card.used


def _is_available():
    return bool(runtime.cards())


def _current_index():
    return runtime.card().device.index


_CUDA = {
    "Event": Event,
    "Stream": Stream,
    "stream": lambda stream: nullcontext(),
    "_is_in_bad_fork": lambda: runtime.is_in_bad_fork,
    "_lazy_init": runtime.initialize,
    "current_device": _current_index,
    "current_stream": Stream,
    "default_generators": _Generators(),
    "device": _on_device,
    # Until CUDA has started, torch asks NVML, which reads the mask anew.
    "device_count": lambda: len(runtime.cards() if runtime.is_initialized else runtime.masked()),
    "empty_cache": lambda: None,
    "get_device_capability": lambda device=None: capability(),
    "get_device_name": lambda device=None: _NAME,
    "get_device_properties": _properties,
    "get_rng_state": lambda device=None: runtime.card(device).generator.get_state(),
    "init": runtime.initialize,
    "is_available": _is_available,
    "is_bf16_supported": lambda including_emulation=True: including_emulation or capability() >= (8, 0),
    "is_current_stream_capturing": lambda: False,
    "is_initialized": lambda: runtime.is_initialized and not runtime.is_in_bad_fork,
    "manual_seed": lambda seed: runtime.card().manual_seed(seed),
    "manual_seed_all": runtime.seed_all,
    "max_memory_allocated": lambda device=None: runtime.card(device).peak,
    "mem_get_info": _free_and_total,
    "memory_allocated": lambda device=None: runtime.card(device).used,
    "reset_peak_memory_stats": _reset_peak,
    "set_device": _set_device,
    "set_rng_state": lambda state, device=None: runtime.card(device).generator.set_state(state),
    "set_sync_debug_mode": lambda mode: setattr(runtime, "forbids_waits", mode == "error"),
    "synchronize": lambda device=None: Stream(device).synchronize(),
}
_ACCELERATOR = {
    "current_accelerator": lambda check_available=False: (
        None if check_available and not _is_available() else torch.device("cuda")
    ),
    "current_device_index": _current_index,
    "current_stream": Stream,
    "is_available": _is_available,
    "set_device_index": _set_device,
}


def install():
    sys.modules["bitsandbytes"] = None  # which would load its CUDA library, and which peft imports if it can
    vars(torch.cuda).update(_CUDA)
    vars(torch.accelerator).update(_ACCELERATOR)
    torch.version.cuda, torch.backends.cuda.is_built = CUDA, lambda: True
    torch.backends.cudnn.enabled = False
    torch._C._cuda_getArchFlags = lambda: " ".join(f"sm_{number}" for number in ARCHITECTURES)
    torch.cuda.nccl.version = lambda: (2, 0, 0)
    torch._C._cuda_hasPrimaryContext = lambda index: runtime.cards()[index].has_context
