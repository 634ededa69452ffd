"""The state of a user's task and model that no checkpoint holds, such as a counter on `self`."""

import inspect
import math
import types
import zlib
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from orchestrator.data.object_state import generator_state
from orchestrator.engine.buffers import stored_buffers
from orchestrator.shards import as_bytes
from orchestrator.task import Task
from orchestrator.tasks.traces import names_in

Fingerprints = dict[str, str]
"""A short text for each value, by a path such as `self.step` or `model.head.temperature`."""

_MAX_DEPTH, _MAX_MEMBERS, _MAX_VALUES = 3, 32, 100_000
_SAMPLED = 1 << 18  # numbers of a tensor, which may be a whole dataset
_SKIPPED = (type, types.ModuleType, types.FunctionType, types.MethodType, torch.optim.Optimizer)
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"training"}


def fingerprints(task: Task, model: nn.Module, callbacks: Mapping[str, object] | None = None) -> Fingerprints:
    """Fingerprint the numbers, tensors and random generators that the task, the model and the callbacks reach."""
    walk = _Walk(stored={id(tensor) for tensor in chain(model.parameters(), stored_buffers(model).values())})
    walk.visit("model", model, _MAX_DEPTH)
    of_classes = {name: value for kind in reversed(type(task).__mro__) for name, value in vars(kind).items()}
    for name, value in (of_classes | vars(task)).items():
        if not name.startswith(("__", "_orchestrator")):
            walk.visit(f"self.{name}", value, _MAX_DEPTH)
            if isinstance(value, dict | set):  # deeper down, one that grows is likely a cache
                walk.found[f"self.{name}"] = _length(value)
    for name, callback in (callbacks or {}).items():
        walk.visit(name, callback, _MAX_DEPTH)
    return walk.found


def changed(before: Fingerprints, after: Fingerprints) -> list[str]:
    """The paths that both have, with other values."""
    return [path for path, value in after.items() if before.get(path, value) != value]


def changed_or_new(before: Fingerprints, after: Fingerprints) -> list[str]:
    return [path for path, value in after.items() if before.get(path) != value]


def outermost(paths: list[str]) -> list[str]:
    """The paths as a user should read them: the task's attributes rather than their members."""
    of_task = [".".join(path.partition("[")[0].split(".")[:2]) if path.startswith("self.") else path for path in paths]
    return list(dict.fromkeys(of_task))


def named_in(task: Task, hooks: Iterable[str], paths: list[str]) -> list[str]:
    """The paths that these hooks may read: the model's, and the task's attributes that they or their helpers name."""
    names, waiting = set[str](), set(hooks)
    while waiting:
        names.add(name := waiting.pop())
        for kind in type(task).__mro__:
            member: Any = vars(kind).get(name)
            if code := getattr(inspect.unwrap(getattr(member, "fget", member)), "__code__", None):
                waiting |= names_in(code) - names
    return [path for path in outermost(paths) if not path.startswith("self.") or path.removeprefix("self.") in names]


def is_whole_number(fingerprint: str) -> bool:
    return fingerprint.removeprefix("-").isdecimal()


def may_be_a_cache(path: str, fingerprint: str) -> bool:
    """New tensors and lists on the model or in a dict mostly are, such as a mask for each length."""
    is_on_the_model, is_in_a_dict = not path.startswith("self."), "['" in path
    return (fingerprint.startswith("#") or is_length(fingerprint)) and (is_on_the_model or is_in_a_dict)


def is_length(fingerprint: str) -> bool:
    return fingerprint.endswith(" members")


def _length(container: Any) -> str:
    return f"{len(container)} members"


class _Walk:
    def __init__(self, stored: set[int]) -> None:
        self.found: Fingerprints = {}
        self._stored, self._seen = stored, set[int]()

    def visit(self, path: str, value: Any, depth: int) -> None:
        if id(value) in self._stored:
            self.found[f"{path}.requires_grad"] = str(value.requires_grad)
        elif (fingerprint := _of_one(value)) is not None:
            self.found[path] = fingerprint
        elif depth and id(value) not in self._seen and len(self.found) < _MAX_VALUES:
            self._seen.add(id(value))
            if isinstance(value, list | deque):
                self.found[path] = _length(value)
            for name, member in _members(value):
                self.visit(path + name, member, depth if isinstance(member, nn.Module) else depth - 1)


def _members(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, list | tuple | deque):
        return [(f"[{place}]", member) for place, member in enumerate(islice(value, _MAX_MEMBERS))]
    if isinstance(value, dict):
        return [(f"[{key!r}]", one) for key, one in islice(value.items(), _MAX_MEMBERS) if isinstance(key, str | int)]
    attributes: Mapping[str, Any] = {} if isinstance(value, _SKIPPED) else getattr(value, "__dict__", {})
    if isinstance(value, nn.Module):
        own = dict(chain(value.named_parameters(recurse=False), value.named_buffers(recurse=False)))
        # Weight norm, spectral norm and pruning work a weight out from these in each forward pass.
        skipped = _OF_EVERY_MODULE | {name.rpartition("_")[0] for name in own if name.endswith(("_g", "_orig"))}
        attributes = {name: one for name, one in attributes.items() if name not in skipped and name[:2] != "__"}
        attributes = attributes | own | dict(value.named_children())
    return [(f".{name}", member) for name, member in attributes.items()]


def _of_one(value: Any) -> str | None:
    match value:
        case bool() | int() | float() | np.number():
            return str(value)
        case str():
            return _digest(value[:_SAMPLED])
        case Tensor() if type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided:
            is_readable = not (value.is_meta or value.is_nested or value.is_quantized)
            if is_readable:
                corner = value.detach()[_corner(value.shape)].resolve_conj().resolve_neg().cpu().contiguous()
                return _digest((value.shape, zlib.crc32(as_bytes(corner).numpy().tobytes())))
        case np.ndarray() if value.dtype.kind in "biufc":
            return _digest((value.shape, zlib.crc32(value[_corner(value.shape)].tobytes())))
    state = generator_state(value)
    return None if state is None else _digest(state)


def _corner(shape: tuple[int, ...]) -> tuple[slice, ...]:
    side = _SAMPLED if math.prod(shape) <= _SAMPLED else round(_SAMPLED ** (1 / len(shape)))
    return (slice(side),) * len(shape)


def _digest(value: object) -> str:
    return f"#{zlib.crc32(repr(value).encode()):08x}"
