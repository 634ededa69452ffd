"""The four precisions: what the batch is cast to, autocast, and float16's loss scale."""

import copy
import dataclasses
from collections import UserList, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, cast

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from orchestrator.compat import tensors_in
from orchestrator.config.schema import TrainingConfig

_AUTOCAST = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_SEQUENCES = (list, tuple, deque, UserList)


class Precision:
    """Places batches on a device, and autocasts, in one of the four precisions."""

    def __init__(self, name: str, device: torch.device, keeps_casts: bool = True) -> None:
        """Unless it `keeps_casts`, autocast lets go of a weight's 16-bit copy, as a sharded model needs."""
        self.name, self.device, self._keeps_casts = name, device, keeps_casts
        self.weights_dtype = torch.float64 if name == "float64" else torch.float32
        self.needs_loss_scale = name == "float16"
        self._autocast_dtype, self._promotes = _AUTOCAST.get(name), name == "float64"

    @classmethod
    def of(cls, training: TrainingConfig, device: torch.device, keeps_casts: bool = True) -> "Precision":
        precision = cls(training.precision, device, keeps_casts)
        precision._promotes |= bool(training.frozen_dtype) and training.precision == "float32"
        return precision

    def autocast(self) -> AbstractContextManager[Any]:
        if self._promotes:
            return _Promoting(self.weights_dtype)
        if not self._autocast_dtype:
            return nullcontext()
        return torch.autocast(self.device.type, self._autocast_dtype, cache_enabled=self._keeps_casts)

    def place(self, batch: Any, holders: tuple[int, ...] = ()) -> Any:
        """Move every tensor in a batch to the device, and cast floats to the weights' type."""
        if isinstance(batch, torch.Tensor):
            return self._place_tensor(batch)
        if type(batch) is list and all(type(member) is torch.Tensor for member in batch):  # the usual batch
            return list(map(self._place_tensor, batch))
        if isinstance(batch, PackedSequence):  # its batch sizes must stay on the CPU
            return cast(Any, batch).to(self.device)._replace(data=self._place_tensor(batch.data))
        if (members := _members(batch)) is None:
            return self._place_object(batch)
        if id(batch) in holders:  # such as the parent of a node in a tree
            return batch
        holders = (*holders, id(batch))
        placed = {key: self.place(member, holders) for key, member in members.items()}
        if type(batch) in (list, dict):
            return placed if type(batch) is dict else list(placed.values())
        return _rebuilt(batch, placed, {key: new for key, new in placed.items() if new is not members[key]})

    def _place_object(self, batch: Any) -> Any:
        try:
            moved = batch.to(self.device) if callable(getattr(batch, "to", None)) else None
        except Exception:
            if self.device.type != "cpu":
                raise
            return batch  # its `to` means something else, and there is nowhere to move it
        return batch if moved is None else moved

    def _place_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        dtype = self.weights_dtype if tensor.is_floating_point() else tensor.dtype
        dtype = self.weights_dtype.to_complex() if tensor.is_complex() else dtype
        if tensor.dtype == dtype and tensor.device == self.device:
            return tensor
        if self.device.type == "cuda" and tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested:
            # Only from pinned memory does a copy never hold up the host.
            if tensor.dtype != dtype or not tensor.is_pinned():
                tensor = torch.empty_like(tensor, dtype=dtype, pin_memory=True).copy_(tensor)
            return tensor.to(self.device, non_blocking=True)
        return tensor.to(self.device, dtype)


def _members(batch: Any) -> dict[Any, Any] | None:
    """A container's members by position, key or field."""
    if isinstance(batch, _SEQUENCES):
        return dict(enumerate(batch))
    if isinstance(batch, Mapping):
        return dict(batch.items())
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        return {field.name: getattr(batch, field.name, None) for field in dataclasses.fields(batch)}
    return None


def _rebuilt(batch: Any, members: dict[Any, Any], changed: dict[Any, Any]) -> Any:
    """A container like `batch` with these members. A subclass's constructor may take anything, so it is tried last."""
    if isinstance(batch, tuple):
        if not changed:
            return batch
        try:
            rebuilt = tuple.__new__(type(batch), members.values())
        except TypeError:  # a class written in C, such as what `torch.max` returns
            return type(batch)(list(members.values()))
        getattr(rebuilt, "__dict__", {}).update(getattr(batch, "__dict__", {}))
        return rebuilt
    with suppress(Exception):  # `loss` may change the container, and the dataset may have kept it
        batch = copy.copy(batch)
    if not isinstance(batch, (*_SEQUENCES, Mapping)):
        for name, member in changed.items():
            object.__setattr__(batch, name, member)
        return batch
    with suppress(Exception):
        for key, member in changed.items():
            if getattr(batch, "__dict__", {}).get(key) is batch[key]:  # a dict whose keys are attributes too
                vars(batch)[key] = member
            cast(Any, batch)[key] = member
        return batch
    with suppress(Exception):
        return cast(Any, type(batch))(members)
    return members


class _Promoting(TorchFunctionMode):
    """Runs an operation again in the weights' type, if it fails on that beside a narrower one.

    That may be a frozen weight, or a float32 tensor that `loss` makes. Changing torch's default type instead would
    change what `torch.randn` draws, and so the weights.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        try:
            return function(*args, **kwargs)
        except (RuntimeError, ValueError):
            dtypes = {tensor.dtype for tensor in tensors_in((args, kwargs)) if tensor.is_floating_point()}
            if not dtypes > {self._dtype}:
                raise
        name = getattr(function, "__name__", "")
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        written = tensors_in(kwargs.get("out", args[0] if writes and args else None))
        # What is written to must stay the same tensor, so it keeps its type.
        dtype = written[0].dtype if written and written[0].is_floating_point() else self._dtype
        return function(*_cast(args, dtype), **{key: _cast(value, dtype) for key, value in kwargs.items()})


def _cast(argument: Any, dtype: torch.dtype) -> Any:
    if type(argument) in (list, tuple):
        return type(argument)(_cast(member, dtype) for member in argument)
    return argument.to(dtype) if isinstance(argument, torch.Tensor) and argument.is_floating_point() else argument


@contextmanager
def allowing_tf32(is_allowed: bool | None) -> Iterator[None]:
    """Switch TF32 on or off. None leaves torch's own choice, and whatever the task has made of it."""
    if is_allowed is None:
        yield
        return
    backends: Any = torch.backends
    switches = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul)

    def choose(precisions: list[str]) -> None:
        # The older switches too, since torch refuses to read one that disagrees, and libraries still read them.
        matmul, conv, _, on_cpus = precisions
        torch.set_float32_matmul_precision("highest" if matmul != "tf32" else "medium" if on_cpus == "bf16" else "high")
        backends.cudnn.allow_tf32 = conv == "tf32"
        for switch, precision in zip(switches, precisions, strict=True):
            switch.fp32_precision = precision

    before = [switch.fp32_precision for switch in switches]
    choose(["tf32", "tf32", "tf32", before[-1]] if is_allowed else ["ieee"] * len(switches))
    try:
        yield
    finally:
        choose(before)


class LossScale:
    """Keeps float16 gradients in range, with `GradScaler`'s constants. It never waits for the device."""

    INITIAL = 2.0**16
    SMALLEST = 2.0**-16
    GROWTH_INTERVAL = 2000

    def __init__(self, device: torch.device) -> None:
        self.scale = torch.tensor(self.INITIAL, device=device)
        self._good_steps = torch.tensor(0, device=device)

    def update(self, overflowed: torch.Tensor | bool) -> torch.Tensor:
        """Halve the scale on overflow, or grow it. Return whether it is so small that overflow cannot be the cause."""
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
