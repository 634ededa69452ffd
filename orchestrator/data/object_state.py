"""Looking into a user's task, dataset or batch: what it holds, and whether that has changed.

Only the start of a large container is looked at, so that this takes about the same time for any amount of data.
"""

import dataclasses
import random
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

_MAX_VISITED, _MAX_MEMBERS, _MAX_BYTES = 20_000, 256, 1 << 24


def members(roots: Mapping[str, Any], into_objects: bool = True) -> Iterator[tuple[str, Any]]:
    """What the roots hold, nearest first, each with the expression that gives it."""
    waiting = deque(roots.items())
    seen: dict[int, Any] = {}
    for _ in range(_MAX_VISITED):
        if not waiting:
            return
        name, member = waiting.popleft()
        if isinstance(member, int | float | str | None):
            yield name, member
        elif id(member) not in seen:
            seen[id(member)] = member  # held, or another object could get its id
            yield name, member
            with suppress(Exception):
                waiting += [(name + step, part) for step, part in islice(_parts(member, into_objects), _MAX_MEMBERS)]


def _parts(member: Any, into_objects: bool) -> Iterator[tuple[str, Any]]:
    if isinstance(member, dict) or (isinstance(member, Mapping) and not into_objects):
        yield from ((f"[{key!r}]", part) for key, part in member.items())
    elif isinstance(member, list | tuple | deque):
        yield from ((f"[{number}]", part) for number, part in enumerate(member))
    elif dataclasses.is_dataclass(member) and not into_objects:
        yield from ((f".{field.name}", getattr(member, field.name, None)) for field in dataclasses.fields(member))
    elif into_objects and not isinstance(member, ModuleType | type):
        if isinstance(member, FunctionType):
            yield from (("", cell.cell_contents) for cell in member.__closure__ or ())
        elif isinstance(member, partial):
            yield from (("", part) for part in (member.func, *member.args, *member.keywords.values()))
        elif callable(member) and hasattr(member, "__self__"):
            yield "", member.__self__
        else:
            yield from ((f".{name}", part) for name, part in vars(member).items())


def generator_state(member: Any) -> object | None:
    """The state of a random generator of torch, NumPy or Python. None for anything else."""
    if isinstance(member, np.random.Generator):
        return repr(member.bit_generator.state)
    if isinstance(member, np.random.RandomState):
        return repr(member.get_state())
    if isinstance(member, torch.Generator):
        return member.get_state().numpy().tobytes()
    if isinstance(member, random.Random) and not isinstance(member, random.SystemRandom):
        return member.getstate()
    return None


def are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two tensors have one shape and the same values, where NaN equals NaN."""
    first, second = first.to_dense(), second.to_dense()
    return first.shape == second.shape and bool(((first == second) | (first.isnan() & second.isnan())).all())


def snapshot(root: Any) -> list[object]:
    """A value that is equal to an earlier one for as long as the object seems unchanged."""
    return [(name, type(member), _state(member)) for name, member in members({"": root})]


def _state(member: Any) -> object:
    if isinstance(member, int | float | str):
        return member
    if isinstance(member, dict | list | set | deque):
        return len(member)
    if isinstance(member, Iterator):
        return object()  # its position cannot be seen, so it counts as changed
    with suppress(Exception):
        if isinstance(member, torch.Tensor | np.ndarray) and member.nbytes <= _MAX_BYTES:
            return zlib.crc32((member.numpy(force=True) if isinstance(member, torch.Tensor) else member).tobytes())
    return generator_state(member)
