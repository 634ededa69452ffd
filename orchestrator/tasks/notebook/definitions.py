"""The stored form of one of `__main__`'s globals: its source and the names that this uses, a literal, or a pickle."""

import __future__

import ast
import base64
import dis
import inspect
import io
import linecache
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import PosixPath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch

from orchestrator.tasks.user_code import MAIN

MODULE = "main_values"
MAX_BYTES = 128 << 20

_MAX_LITERAL_LENGTH = 2000
_DEFINITIONS = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_LOADER = """

class _Unpickler(pickle.Unpickler):
    def persistent_load(self, name):
        return eval(name, self.namespace)


def stored(name, namespace):
    if PYTHON not in (None, sys.version_info[:2]):
        raise ImportError(f"some of this task is stored as bytecode, which only Python {PYTHON[0]}.{PYTHON[1]} runs")
    unpickler = _Unpickler(io.BytesIO(base64.b64decode(PICKLES[name])))
    unpickler.namespace = namespace
    return unpickler.load()
"""


class Unstorable(Exception):
    """A class, or something that it uses, cannot be written to a file."""


class SourceFinder:
    """Finds the statement that made a global name, in a script or in a notebook's cells."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._parsed: dict[str, list[ast.stmt]] = {}

    def definition_of(self, name: str) -> str | None:
        """The source of a class or function, if it can be found.

        `inspect.getsource` knows no class of a notebook's, and takes a script's first of that name.
        """
        value = self._namespace[name]
        for function in _functions_of(value):
            if function.__globals__ is self._namespace:
                text = "".join(linecache.getlines(function.__code__.co_filename))
                for node in self._statements(text):
                    if _defines(node, name) and function.__code__.co_firstlineno in _lines(node):
                        return _text_of(node, text)
        if isinstance(value, type) and (value.__module__, value.__qualname__) == (MAIN, name):  # it has no methods
            return next((_text_of(node, text) for node, text in self._newest_first if _defines(node, name)), None)
        return None

    def import_of(self, name: str) -> str | None:
        """The import that gave a name, as the user wrote it, since a library may move what its public name is for."""
        value = self._namespace[name]
        if isinstance(value, ModuleType) and sys.modules.get(value.__name__) is value and value.__name__ != MAIN:
            return f"import {value.__name__}" + (f" as {name}" if name != value.__name__ else "")
        for node, _ in self._newest_first:
            if isinstance(node, ast.ImportFrom) and not node.level and (module := sys.modules.get(node.module or "")):
                for alias in node.names:
                    original = name if alias.name == "*" else alias.name
                    if (alias.asname or original) == name and getattr(module, original, self) is value:
                        return f"from {node.module} import {original}" + (f" as {name}" if original != name else "")
        return None

    @cached_property
    def postpones_annotations(self) -> bool:
        return any(isinstance(node, ast.ImportFrom) and node.module == "__future__" for node, _ in self._newest_first)

    @cached_property
    def _newest_first(self) -> list[tuple[ast.stmt, str]]:
        script = "".join(linecache.getlines(self._namespace.get("__file__") or ""))
        cells = self._namespace.get("_ih", ())  # IPython's, with their magics made Python
        return [(node, text) for text in (script, *cells) for node in self._statements(text)][::-1]

    def _statements(self, text: str) -> list[ast.stmt]:
        if text not in self._parsed:
            self._parsed[text] = []
            with suppress(SyntaxError, ValueError):  # a cell that never ran
                self._parsed[text] = list(_global_statements(ast.parse(text)))
        return self._parsed[text]


def members_of(value: object) -> list[object]:
    """The functions inside one of a class's descriptors, or else the value itself."""
    match value:
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget, value.fset, value.fdel]
        case cached_property():
            return [value.func]
    return [value]


def _functions_of(value: object) -> list[FunctionType]:
    members = [m for member in vars(value).values() for m in members_of(member)] if isinstance(value, type) else [value]
    unwrap = partial(inspect.unwrap, stop=lambda wrapper: not inspect.isroutine(wrapper))
    found = [unwrap(member) for member in members if inspect.isroutine(member)]
    return [function for function in found if isinstance(function, FunctionType)]


def _global_statements(node: ast.AST) -> Iterator[ast.stmt]:
    """The statements at module level, including those under `if`, `with` and `try`."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child
        if not isinstance(child, (*_DEFINITIONS, ast.expr)):
            yield from _global_statements(child)


def _defines(node: ast.stmt, name: str) -> bool:
    match node:
        case ast.Assign(targets=[ast.Name(id=target)], value=ast.Lambda()):
            return target == name
    return isinstance(node, _DEFINITIONS) and node.name == name


def _lines(node: ast.stmt) -> range:
    """The numbers of a statement's lines, with its decorators."""
    first = min(one.lineno for one in (node, *getattr(node, "decorator_list", ())))
    return range(first, (node.end_lineno or node.lineno) + 1)


def _text_of(node: ast.stmt, text: str) -> str:
    """A statement's source. An indented one is unparsed, since dedenting could change a string of several lines."""
    if node.col_offset or isinstance(node, ast.Assign):
        return ast.unparse(node)
    return "\n".join(text.split("\n")[_lines(node).start - 1 : node.end_lineno])


def names_used(statement: str, postpones_annotations: bool) -> dict[str, bool]:
    """The globals that a statement uses, each with whether it is needed at once and not only by a later call."""
    flags = __future__.annotations.compiler_flag if postpones_annotations else 0
    used: dict[str, bool] = {}
    for name, at_once in _loads(compile(statement, "<snapshot>", "exec", flags, dont_inherit=True), at_once=True):
        used[name] = at_once or used.get(name, False)
    return used


def modules_used(statement: str, namespace: dict[str, Any]) -> set[str]:
    """The submodules that a statement uses: `import sklearn.metrics` binds only `sklearn`, which would not do alone."""
    modules = set()
    for node in ast.walk(ast.parse(statement)):
        if isinstance(node, ast.Attribute):
            first, *rest = ast.unparse(node).split(".")
            if isinstance(root := namespace.get(first), ModuleType):
                modules.add(".".join([root.__name__, *rest]))
    return {name for name in modules if getattr(sys.modules.get(name), "__name__", None) == name}


def _loads(code: CodeType, at_once: bool) -> Iterator[tuple[str, bool]]:
    own = set()
    for instruction in dis.get_instructions(code):
        if instruction.opname == "STORE_NAME":
            own.add(instruction.argval)
        elif "GLOBAL" in instruction.opname or (instruction.opname == "LOAD_NAME" and instruction.argval not in own):
            yield instruction.argval, at_once
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            is_called_later = inner.co_flags & inspect.CO_OPTIMIZED and not inner.co_name.endswith(("comp>", "expr>"))
            yield from _loads(inner, at_once and not is_called_later)


def literal_of(value: Any) -> str | None:
    """The value as a Python literal, or None unless it is small and plain."""
    return text if _is_plain(value, depth=6) and len(text := repr(value)) <= _MAX_LITERAL_LENGTH else None


def _is_plain(value: Any, depth: int) -> bool:
    if type(value) in (list, tuple, dict):
        members = [*value, *value.values()] if isinstance(value, dict) else value
        return depth > 0 and len(value) < _MAX_LITERAL_LENGTH and all(_is_plain(one, depth - 1) for one in members)
    return value is None or type(value) in (bool, int, str, bytes) or (type(value) is float and math.isfinite(value))


class Pickled:
    """A value's pickle. Its bytes are the same in every process, or every resume would warn of changed code."""

    def __init__(self, value: object, name_of: Callable[[object], str | None], max_bytes: int = MAX_BYTES) -> None:
        """Pickle a value. `name_of` names what is stored as source, and so is only referred to here."""
        self.names: set[str] = set()
        self.modules: set[str] = set()
        self.has_bytecode = False
        self._name_of, self._max_bytes, self.data = name_of, max_bytes, bytearray()
        _Pickler(self).dump(value)

    def write(self, data: Any) -> None:
        self.check_size(memoryview(data).nbytes)
        self.data += data

    def check_size(self, size: int) -> None:
        if len(self.data) + size > self._max_bytes:
            raise OverflowError(f"the task's globals take more than {MAX_BYTES >> 20} MiB")

    def refer_to(self, value: object) -> str | None:
        if callable(value) and (name := self._name_of(value)):
            self.names.add(name.partition(".")[0])
            return name
        return None


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, pickled: Pickled) -> None:
        super().__init__(pickled, protocol=5)
        self._pickled = pickled

    def persistent_id(self, value: object) -> str | None:
        return self._pickled.refer_to(value)

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor:  # its own pickle holds its address, and all of what it is a view of
            self._pickled.check_size(value.numel() * value.element_size() if value.layout == torch.strided else 0)
            torch.save(value.detach().clone().requires_grad_(value.requires_grad), file := io.BytesIO())
            return torch.load, (io.BytesIO(file.getvalue()),)
        if type(value) is PosixPath:  # Python 3.13 moved the class
            return eval, (f"__import__('pathlib').Path({str(value)!r})", {})
        self._pickled.has_bytecode |= isinstance(value, CodeType)
        if isinstance(value, ModuleType) or callable(value):
            attribute = "__name__" if type(value) is ModuleType else "__module__"
            self._pickled.modules.add(str(getattr(value, attribute, "")))
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and len(reduced) > 2:
            # With its random id, loading a class in this process would overwrite the notebook's own.
            build, (*arguments, _, extra), *rest = reduced
            return build, (*arguments, None, extra), *rest
        return reduced


def values_file(pickles: Mapping[str, Pickled]) -> str:
    """The source of main_values.py, which needs nothing of ours. Runs and workers are given only Python files."""
    python = sys.version_info[:2] if any(one.has_bytecode for one in pickles.values()) else None
    entries = "".join(f'    {name!r}: "{base64.b64encode(one.data).decode()}",\n' for name, one in pickles.items())
    return (
        '"""The values that main_definitions.py uses. Format version 1."""\n\n'
        "import base64\nimport io\nimport pickle\nimport sys\n\n"
        f"PYTHON = {python}\nPICKLES = {{\n{entries}}}\n{_LOADER}"
    )
