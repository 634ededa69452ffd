"""Refusing what FSDP would get wrong without an error, or wait for without end."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from orchestrator import compat
from orchestrator.errors import InputError, cannot_shard
from orchestrator.shards import is_sharded

FEWER_BLOCKS = "Leave that block out of what the task's sharding_blocks(model) returns"

_MIXED = "mixed torch.Tensor and DTensor"
_ALSO_ELEMENTWISE = {"copy", "clone", "zero", "fill", "_to_copy", "empty_like", "zeros_like", "ones_like", "full_like"}
_TAKE_VALUES_OUT = ("numpy", "tolist", "__array__", "__reduce_ex__")
_END = ("ends its pass", "")


class OrderGuard:
    """Raises before a collective that the other ranks will not make, which would hang or join the wrong shards.

    The ranks compare each collective until two passes in a row have had the same. From then on each expects those.
    """

    def __init__(self) -> None:
        self._group = dist.group.WORLD  # which an evaluation may hide
        self._seen: list[tuple[str, str]] | None = None
        self.forget()

    def forget(self) -> None:
        """Begin to compare again, since the passes may change. Every rank calls this."""
        self._last: dict[Hashable, list[tuple[str, str]]] = {}
        self._settled: set[Hashable] = set()

    def begin_pass(self, kind: Hashable) -> None:
        self._kind, self._seen = kind, []

    def note(self, action: str, block: str) -> None:
        if self._seen is None:
            cause = f"{block} is called outside loss(), where the other workers do not gather it"
            raise cannot_shard(cause, "Use the model only in loss(), and return what metrics() needs in Loss.outputs")
        own = action, block
        if self._kind in self._settled:
            others = [self._last[self._kind][len(self._seen)]]
        else:
            dist.all_gather_object(others := [own] * self._group.size(), own, self._group)  # type: ignore[union-attr]
        if other := next((one for one in others if one != own), None):
            first, second = sorted(" ".join(one).strip() for one in (own, other))
            cause = f"one micro-batch {first} where another {second}, and all must call the same blocks in turn"
            raise cannot_shard(cause, FEWER_BLOCKS)
        self._seen.append(own)

    def end_pass(self) -> None:
        self.note(*_END)
        assert self._seen is not None
        if self._seen == self._last.get(self._kind):
            self._settled.add(self._kind)
        self._last[self._kind], self._seen = self._seen, None


class OperationGuard(compat.TorchDispatchMode):
    """Refuses an operation on a shard, which gives each rank an answer of its own, and a write to a gathered weight."""

    def __init__(self, model: nn.Module, is_in_loss: bool) -> None:
        """Outside `loss`, what works on each number by itself is allowed."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._model, self._is_in_loss = model, is_in_loss
        self.gathered: dict[int, str] = {}
        """The names of the weights that are gathered now, by the address of their memory."""

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        name, options = operation.overloadpacket.__name__, options or {}
        if shards := list(filter(is_sharded, compat.tensors_in((arguments, options)) if types else ())):
            if name != "detach" and (self._is_in_loss or not _is_elementwise(name)):
                raise self._refusal(name, shards[0])
        elif self.gathered:
            for tensor in compat.written_by(operation, arguments, options):
                if tensor.layout == torch.strided and (weight := self.gathered.get(address_of(tensor))):
                    raise lost_write(weight)
        return operation(*arguments, **options)

    def _refusal(self, operation: str, tensor: Tensor) -> InputError:
        names = {address_of(one.to_local()): name for name, one in self._model.named_parameters() if is_sharded(one)}  # type: ignore[attr-defined]
        weight = names.get(address_of(tensor.to_local()), "a weight")  # type: ignore[attr-defined]
        if self._is_in_loss:
            return cannot_shard(f"loss() uses {weight} outside the call of its block", FEWER_BLOCKS)
        return cannot_shard(
            f"the task's code takes {operation} of {weight}, of which each worker has only some rows",
            "Outside loss(), use only operations that work on each number by itself, such as clamp_ and lerp_",
        )


class AccessGuard(TorchFunctionMode):
    """Sees what is done to a shard without an operation: giving it new `.data`, and taking its values out of torch."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and is_sharded(args[0]):
            name = getattr(function, "__name__", "")
            if name == "__set__" and getattr(function, "__self__", None) is vars(torch.Tensor.__base__)["data"]:
                return args[0].detach().copy_(args[1])  # FSDP would go on gathering the old memory
            if name in _TAKE_VALUES_OUT:
                cause = "the task's code saves or reads a weight's values, of which each worker has only some rows"
                raise cannot_shard(cause, "Use the run's checkpoints, and export --step")
        return function(*args, **kwargs or {})


def with_copies(output: Any, block: str, is_copied: Callable[[Tensor], bool]) -> Any:
    """A block's output, with a copy of some of its tensors. FSDP finds them in containers and dataclasses."""

    def copied(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.clone() if is_copied(value) else value
        attributes = {} if isinstance(value, nn.Module) else getattr(value, "__dict__", {})
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            for field in dataclasses.fields(value):
                object.__setattr__(value, field.name, with_copies(getattr(value, field.name), block, is_copied))
        elif any(isinstance(one, Tensor) and one.grad_fn for one in attributes.values()):
            cause = f"{block} returns a {type(value).__name__}, in which FSDP finds no tensors"
            raise cannot_shard(cause, "Return tensors, or a tuple, dict or dataclass of them")
        return value

    return copied(output) if isinstance(output, Tensor) else compat.map_leaves(object, copied, output)


def address_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def lost_write(weight: str) -> InputError:
    cause = f"the forward pass changes {weight}, of which it has only a passing copy"
    return cannot_shard(cause, "Make that change in after_step")


@cache
def _is_elementwise(operation: str) -> bool:
    name = operation.removeprefix("_foreach_").rstrip("_")
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    # A reduction has an elementwise overload of the same name, for two tensors.
    is_pointwise = name not in ("max", "min") and any(torch.Tag.pointwise in one.tags for one in overloads)
    return is_pointwise or name in _ALSO_ELEMENTWISE


@contextmanager
def naming_mixed_operands(where: str, way_out: str) -> Iterator[None]:
    """Put torch's error for a shard beside a whole tensor in our words."""
    try:
        yield
    except RuntimeError as error:
        if _MIXED not in str(error):
            raise
        raise cannot_shard(f"{where} ({str(error).split()[0].rstrip(':')})", way_out) from error
