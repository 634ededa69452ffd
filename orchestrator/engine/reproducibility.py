"""What `training.reproducible` needs beside the ordered sum: the same kernels, and refusals of what cannot be equal."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import nn

from orchestrator import compat
from orchestrator.engine.distributed import checksum
from orchestrator.errors import not_reproducible
from orchestrator.formatting import abbreviated_list
from orchestrator.machine import processor_name

_NO_KERNEL = re.compile(r"(\S+)(?: with .*?)? does not have a deterministic implementation")


@contextmanager
def deterministic() -> Iterator[None]:
    """A context in which an operation's bits depend only on its inputs, the kind of device and torch's build."""
    backends, filling = torch.backends, cast(Any, torch.utils.deterministic)
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    threads, filled, benchmarked = torch.get_num_threads(), filling.fill_uninitialized_memory, backends.cudnn.benchmark
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # which is read when cuBLAS starts
    choose_deterministic_kernels()
    filling.fill_uninitialized_memory = False  # a pass over every new tensor, which only hides reads that are bugs
    try:
        with compat.compiling_for_each_shape():
            yield
    except Exception as error:
        if operation := _NO_KERNEL.search(str(error)):
            cause = f"torch has no deterministic kernel for {operation[1]} on this device"
            raise not_reproducible(cause, "Use another operation") from None
        if compat.is_recompile_limit(error):
            cause = "compiled code meets too many shapes or values of a Python number, and needs a graph for each"
            raise not_reproducible(
                cause, "Pad to a few fixed shapes, and keep a number that changes in a buffer"
            ) from None
        raise
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
        torch.set_num_threads(threads)
        filling.fill_uninitialized_memory, backends.cudnn.benchmark = filled, benchmarked


def choose_deterministic_kernels() -> None:
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False
    torch.set_num_threads(1)  # threads share out a sum, and their number would follow the workers on a machine


def platform_of(device: torch.device) -> str:
    """What the bits depend on beside the config, the code and the data."""
    instructions = torch.backends.cpu.get_cpu_capability()
    if device.type != "cuda":
        return f"torch {torch.__version__} on {processor_name()} with {instructions}"
    return f"torch {torch.__version__} on {torch.cuda.get_device_name(device)}, beside a CPU with {instructions}"


class ForwardGuard:
    """Refuses a forward pass that changes a parameter, or that talks to the other ranks.

    Checksums also see a write through `.data`, but wait for the device. So all parameters have them only in steps 1, 3,
    9 and so on. In between, only those do that were written with equal values, as by an LSTM's `flatten_parameters`.
    """

    def __init__(self, model: nn.Module) -> None:
        choose_deterministic_kernels()  # again, since scripts often switch cuDNN's benchmark on beside the model
        self._parameters = dict(model.named_parameters())
        self._compared: list[str] = []
        self._steps, self._next_whole_check, self._checks_all = 0, 1, False
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
                cause = f"max_norm has the forward pass change the weight of {name or 'the model'}"
                raise not_reproducible(cause, "Renormalise it in after_step")

    def begin_step(self) -> None:
        self._steps += 1
        if self._steps == self._next_whole_check:
            self._compared, self._checks_all, self._next_whole_check = list(self._parameters), True, 3 * self._steps

    @contextmanager
    def watching(self) -> Iterator[None]:
        versions, checksums, collectives = self._versions(), self._checksums(), compat.collectives_entered()
        yield
        if compat.collectives_entered() != collectives:
            raise not_reproducible("loss() calls a collective of torch.distributed", "Remove that call")
        now = self._versions()
        written = [name for name, old, new in zip(self._parameters, versions, now, strict=True) if old != new]
        changed = [name for name, value in self._checksums().items() if value != checksums[name]]
        if changed := changed + [name for name in written if name not in checksums]:
            raise not_reproducible(f"the forward pass changes {abbreviated_list(changed)}", "Change it in after_step")
        if self._checks_all:
            self._compared, self._checks_all = written, False

    def _versions(self) -> list[int]:
        return list(map(compat.version_of, self._parameters.values()))

    def _checksums(self) -> dict[str, int]:
        return {name: checksum(self._parameters[name]) for name in self._compared}
