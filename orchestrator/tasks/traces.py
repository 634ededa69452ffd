"""Keeping a scratch copy of a task from changing what it shares with the real one: globals, classes and files."""

import builtins
import gc
import io
import os
import random
import sys
import threading
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import chain, islice
from operator import is_
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from orchestrator.data.object_state import are_equal, generator_state
from orchestrator.errors import InputError
from orchestrator.tasks.user_code import MAIN, UserCode, import_root

_MAX_VISITED, _MAX_MEMBERS = 200_000, 256
_SAMPLED = 4096  # numbers of an array that is too large to copy
_DICTS = (dict, OrderedDict, defaultdict, Counter)
_ABSENT = object()


def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that a function names, with those of the functions inside it."""
    return set(code.co_names).union(*(names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


class SavedGlobals:
    """The state that the user's classes and modules reach, which `restore` puts back.

    Of a notebook, only what the task's functions name is saved. A library's objects are not looked into.
    """

    def __init__(self, task_class: type, code: UserCode, max_bytes: int) -> None:
        """Arrays are copied up to `max_bytes` in all. A change to any other is refused."""
        self._code, self._modules = code, code.own_modules()
        self._is_own_module = {MAIN: True, task_class.__module__: True}
        self._undo: list[tuple[str, Callable[[], bool]]] = []
        self._bytes_left = max_bytes
        self._refill = partial(_refill, cache(_libraries_globals))
        self.empty_caches: list[Any] = []
        """The functions under `functools.cache` that have not been called yet. `restore` leaves them alone."""
        waiting = deque[tuple[str, Any]]([(task_class.__name__, task_class), *self._modules.items()])
        seen: dict[int, Any] = {}
        while waiting and len(seen) < _MAX_VISITED:
            name, value = waiting.popleft()
            if not isinstance(value, int | float | str | None) and id(value) not in seen:
                seen[id(value)] = value  # held, or another object could get its id
                with suppress(Exception):
                    waiting += self._save(name, value)

    def restore(self) -> list[str]:
        """Return the names of what had changed."""
        for name, module in self._code.own_modules().items():
            if name not in self._modules and any(generator_state(one) is not None for one in vars(module).values()):
                del sys.modules[name]  # a hook imported it, so only another import gives its first state
        return [name for name, undo in self._undo if undo()]

    def _save(self, name: str, value: Any) -> Iterable[tuple[str, Any]]:
        """Save the value's own state, and return what it holds."""
        kind = type(value)
        if kind in (*_DICTS, list, set, deque):
            self._undo.append((name, partial(self._refill, value, value.copy())))
        elif issubclass(kind, Tensor | np.ndarray) or (kind.__name__, _package(kind)) == ("DataFrame", "pandas"):
            self._save_array(name, value)
        elif (state := generator_state(value)) is not None:
            self._undo.append((name, partial(_rewind, value, state, _rewinder(value))))
        elif issubclass(kind, type | ModuleType):
            return self._save_namespace(name, value)
        elif kind is FunctionType:
            return self._save_function(name, value)
        elif hasattr(kind, "cache_clear"):
            if not value.cache_info().currsize:
                self.empty_caches.append(value)
            held = chain.from_iterable(one.values() if type(one) is dict else [one] for one in gc.get_referents(value))
            return [(f"{name}()", one) for one in islice(held, _MAX_MEMBERS)]
        elif issubclass(kind, nn.Module | Dataset | SimpleNamespace | Namespace) or self._is_own(kind):
            self._undo.append((name, partial(self._refill, vars(value), vars(value).copy())))
            return [(kind.__name__, kind), *((f"{name}.{key}", one) for key, one in vars(value).items())]
        elif kind in (staticmethod, classmethod, property, partial, MethodType):
            return [(name, one) for one in gc.get_referents(value)]
        members = value.values() if kind in _DICTS else value if kind in (list, deque, tuple) else ()
        return [(name, member) for member in islice(members, _MAX_MEMBERS)]

    def _save_namespace(self, name: str, owner: type | ModuleType) -> Iterable[tuple[str, Any]]:
        if not self._is_own(owner) or owner is sys.modules[MAIN]:
            return ()
        members = {key: one for key, one in vars(owner).items() if not _is_pythons(key) or type(one) is FunctionType}
        self._undo.append((name, partial(_rebind, owner, dict(vars(owner)))))
        bases = [(base.__name__, base) for base in owner.__bases__] if isinstance(owner, type) else []
        return [*bases, *((f"{name}.{key}", one) for key, one in members.items())]

    def _save_function(self, name: str, function: FunctionType) -> Iterator[tuple[str, Any]]:
        yield name, getattr(function, "__wrapped__", None)
        if not self._is_own(function):
            return
        yield from ((name, one) for one in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()))
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it is empty
                yield name, cell.cell_contents
        namespace = function.__globals__
        for key in sorted(names_in(function.__code__)):
            self._undo.append((key, partial(_assign, namespace, key, namespace.get(key, _ABSENT))))
            yield key, namespace.get(key)

    def _save_array(self, name: str, array: Any) -> None:
        is_parameter = isinstance(array, nn.Parameter)
        if isinstance(array, Tensor):
            if array.is_leaf:  # `Module.to` gives a parameter other data, and leaves the object
                self._undo.append((name, partial(_reattach, array, array.data, array.requires_grad, array.grad)))
            if (array := array.data).layout != torch.strided or array.is_meta or array.is_nested or array.is_quantized:
                return
        elif isinstance(array, np.memmap) or (isinstance(array, np.ndarray) and not array.flags.writeable):
            return
        size = int(array.memory_usage().sum()) if hasattr(array, "memory_usage") else array.nbytes
        if size <= self._bytes_left:
            self._bytes_left -= size
            copy = array.to("cpu", copy=True) if isinstance(array, Tensor) else array.copy()
            self._undo.append((name, partial(_copy_back, array, copy)))
        elif not is_parameter:  # `ModelStates` looks after those
            self._undo.append((name, partial(_check_unchanged, name, array, _sample(array))))

    def _is_own(self, owner: Any) -> bool:
        name = owner.__name__ if isinstance(owner, ModuleType) else str(owner.__module__)
        if name not in self._is_own_module:
            self._is_own_module[name] = bool(name in sys.modules and import_root(sys.modules[name]))
        return self._is_own_module[name]


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _is_pythons(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _assign(namespace: dict[str, Any], key: str, value: Any) -> bool:
    if namespace.get(key, _ABSENT) is value:
        return False
    if value is _ABSENT:
        del namespace[key]
    else:
        namespace[key] = value
    return True


def _rebind(owner: type | ModuleType, saved: dict[str, Any]) -> bool:
    now = vars(owner)
    keys = [key for key in {*now, *saved} if now.get(key, _ABSENT) is not saved.get(key, _ABSENT)]
    # Importing a package's module makes it an attribute, once.
    imported = {key for key in keys if sys.modules.get(f"{owner.__name__}.{key}", _ABSENT) is now.get(key)}
    keys = [key for key in keys if not (_is_pythons(key) or key in imported)]
    for key in keys:
        if key in saved:
            setattr(owner, key, saved[key])
        else:
            delattr(owner, key)
    return bool(keys)


def _refill(libraries_globals: Callable[[], set[int]], container: Any, saved: Any) -> bool:
    now, before = (chain(one, one.values()) if isinstance(one, dict) else one for one in (container, saved))
    begins_alike = container >= saved if isinstance(saved, set) else all(map(is_, now, before))
    if begins_alike and len(container) == len(saved):
        return False
    if _has_gained_a_class(container, saved) or id(container) in libraries_globals():
        return False  # a registry, which imports fill only once
    container.clear()
    (container.update if isinstance(saved, dict | set) else container.extend)(saved)
    return True


def _libraries_globals() -> set[int]:
    modules = [one for name, one in list(sys.modules.items()) if type(one) is ModuleType and name != MAIN]
    return {id(value) for module in modules if not import_root(module) for value in list(vars(module).values())}


def _has_gained_a_class(container: Any, saved: Any) -> bool:
    now, before = (one.values() if isinstance(one, dict) else one for one in (container, saved))
    known = set(map(id, before))
    added = (one for one in now if id(one) not in known and isinstance(one, type | FunctionType))
    return any("<" not in one.__qualname__ for one in added)  # not a lambda, nor one defined in a function


def _rewinder(generator: Any) -> Callable[[], object]:
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    return partial(generator.set_state, generator.get_state())


def _rewind(generator: Any, state: object, rewinder: Callable[[], object]) -> bool:
    if has_moved := generator_state(generator) != state:
        rewinder()
    return has_moved


def _reattach(tensor: Tensor, data: Tensor, requires_grad: bool, gradient: Tensor | None) -> bool:
    with suppress(RuntimeError):
        tensor.data = data
        tensor.requires_grad_(requires_grad).grad = gradient
    return False


def _copy_back(array: Any, copy: Any) -> bool:
    if isinstance(array, Tensor):
        now = array.cpu()
        if has_changed := not (now.equal(copy) or are_equal(now, copy)):  # the first needs no memory
            with suppress(RuntimeError):  # an expanded view is put back with the tensor that it shows
                array.copy_(copy)
    elif isinstance(array, np.ndarray):
        if has_changed := array.tobytes() != copy.tobytes():
            np.copyto(array, copy)
    elif has_changed := not array.equals(copy):
        vars(array).update(vars(copy.copy()))
    return has_changed


def _sample(array: Any) -> str:
    if hasattr(array, "iloc"):
        return str(array.iloc[:: max(len(array) // 64, 1)].to_dict())
    steps = (max(int(size / _SAMPLED ** (1 / array.ndim)), 1) for size in array.shape)
    return repr(array[tuple(slice(None, None, step) for step in steps)].tolist())


def _check_unchanged(name: str, array: Any, sample: str) -> bool:
    if _sample(array) != sample:
        raise InputError(
            f"The task changes the global {name} in place, and it is too large to be put back after the checks, which "
            "create a task of their own. Change a copy of it, or change it where it is defined."
        )
    return False


@contextmanager
def diverting_writes(is_diverted: Callable[[Any, str], bool]) -> Iterator[None]:
    """Have what this thread writes go nowhere, for each file and mode that `is_diverted` accepts."""
    real_open, diverted = io.open, list[tuple[Any, Any]]()

    def open_elsewhere(file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
        if isinstance(file, int) or threading.current_thread() is not thread or not is_diverted(file, mode):
            return real_open(file, mode, *arguments, **options)
        diverted.append((file, real_open(os.devnull, mode, *arguments, **options)))
        return diverted[-1][1]

    thread = threading.current_thread()
    builtins.open = io.open = open_elsewhere
    try:
        yield
    finally:
        builtins.open = io.open = real_open
        for file, kept_open in diverted:
            if not kept_open.closed:  # as by a logging handler, which training will use too
                kept_open.flush()
                with real_open(file, "ab") as real:
                    os.dup2(real.fileno(), kept_open.fileno(), inheritable=False)
