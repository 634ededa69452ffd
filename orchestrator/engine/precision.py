"""The four precisions: what the batch is cast to, autocast, and float16's loss scale."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, cast

import torch
from torch.nn.utils.rnn import PackedSequence

_AUTOCAST = {"bfloat16": torch.bfloat16, "float16": torch.float16}


class Precision:
    """Places batches on a device, and autocasts, in one of the four precisions."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.device = device
        self.weights_dtype = torch.float64 if name == "float64" else torch.float32
        self.needs_loss_scale = name == "float16"
        self._autocast_dtype = _AUTOCAST.get(name)

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self._autocast_dtype) if self._autocast_dtype else nullcontext()

    def place(self, batch: Any) -> Any:
        """Move every tensor in a batch to the device, and cast floats to the weights' type."""
        if isinstance(batch, torch.Tensor):
            return self._place_tensor(batch)
        if isinstance(batch, PackedSequence):  # its batch sizes must stay on the CPU
            return cast(Any, batch).to(self.device)._replace(data=self._place_tensor(batch.data))
        if isinstance(batch, list | tuple):
            members = [self.place(member) for member in batch]
            return type(batch)(*members) if hasattr(batch, "_fields") else type(batch)(members)
        if isinstance(batch, MutableMapping):
            placed = copy.copy(batch)
            for key, member in batch.items():
                placed[key] = self.place(member)
            return placed
        if isinstance(batch, Mapping):
            return {key: self.place(member) for key, member in batch.items()}
        if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
            record = copy.copy(batch)
            for field in dataclasses.fields(batch):
                object.__setattr__(record, field.name, self.place(getattr(batch, field.name)))
            return record
        return batch.to(self.device) if callable(getattr(batch, "to", None)) else batch

    def _place_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        dtype = self.weights_dtype if tensor.is_floating_point() else tensor.dtype
        if tensor.dtype == dtype and tensor.device == self.device:
            return tensor
        if self.device.type == "cuda" and tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested:
            # Only from pinned memory does a copy never hold up the host.
            if tensor.dtype != dtype or not tensor.is_pinned():
                tensor = torch.empty_like(tensor, dtype=dtype, pin_memory=True).copy_(tensor)
            return tensor.to(self.device, non_blocking=True)
        return tensor.to(self.device, dtype)


@contextmanager
def allowing_tf32(is_allowed: bool | None) -> Iterator[None]:
    """Switch TF32 on or off. None leaves torch's own choice, and whatever the task has made of it."""
    switches: list[Any] = [] if is_allowed is None else [torch.backends.cuda.matmul, torch.backends.cudnn]
    with ExitStack() as stack:
        for switch in switches:
            stack.callback(setattr, switch, "allow_tf32", switch.allow_tf32)
            switch.allow_tf32 = is_allowed
        yield


class LossScale:
    """Keeps float16 gradients in range, with `GradScaler`'s constants. It never waits for the device."""

    INITIAL = 2.0**16
    SMALLEST = 2.0**-16
    GROWTH_INTERVAL = 2000

    def __init__(self, device: torch.device) -> None:
        self.scale = torch.tensor(self.INITIAL, device=device)
        self._good_steps = torch.tensor(0, device=device)

    def update(self, overflowed: torch.Tensor | bool) -> torch.Tensor:
        """Return whether the scale has fallen so far that overflow cannot be the cause."""
        overflowed = torch.as_tensor(overflowed, device=self.scale.device)
        good_steps = torch.where(overflowed, 0, self._good_steps + 1)
        grows = good_steps >= self.GROWTH_INTERVAL
        self.scale = self.scale * torch.where(overflowed, 0.5, torch.where(grows, 2.0, 1.0))
        self._good_steps = torch.where(grows, 0, good_steps)
        return self.scale < self.SMALLEST

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {"scale": self.scale, "good_steps": self._good_steps}

    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        self.scale.copy_(state["scale"])
        self._good_steps.copy_(state["good_steps"])
