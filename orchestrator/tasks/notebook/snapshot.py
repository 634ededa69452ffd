"""Gathering some classes of `__main__`, and all that they use, into a module that stands by itself.

A definition is stored as source only if running that again gives what the notebook has. It does not once a base
class or a default's value has been redefined, or an attribute has been set.
"""

import dis
import re
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, field
from functools import reduce
from io import StringIO
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from orchestrator.config.secrets import Secrets, is_secret
from orchestrator.formatting import abbreviated_list
from orchestrator.tasks.notebook import definitions
from orchestrator.tasks.notebook.definitions import (
    Pickled,
    SourceFinder,
    Unstorable,
    literal_of,
    members_of,
    modules_used,
    names_used,
)
from orchestrator.tasks.user_code import DEFINITIONS, MAIN, import_root

_HEADER = '"""The task as a notebook or a script defined it, with all that it uses from there. Format version 1."""\n'
_STORED = f"from {definitions.MODULE} import stored as _stored"


@dataclass(frozen=True)
class CodeSnapshot:
    """The files that stand in for `__main__`."""

    files: dict[Path, bytes]
    roots: list[Path]
    """The folders of the user's own modules that it imports."""
    warnings: list[str]


def take_snapshot(classes: Mapping[str, type]) -> CodeSnapshot:
    """Write a module that has each class under its name. Raises `Unstorable`."""
    namespace = vars(sys.modules[MAIN])
    sources, pickled = SourceFinder(namespace), set[str]()
    while stale := (module := _SnapshotModule(classes, namespace, sources, pickled)).stale_definitions():
        pickled |= stale
    return module.as_snapshot()


@dataclass
class _Statement:
    text: str
    needs: list[str] = field(default_factory=list)
    """The names that must be defined before the statement runs."""


class _SnapshotModule:
    """The statements that define some classes and all that they use. Names in `pickled` are not stored as source."""

    def __init__(
        self, classes: Mapping[str, type], namespace: dict[str, Any], sources: SourceFinder, pickled: set[str]
    ) -> None:
        self._namespace, self._sources, self._pickled = namespace, sources, pickled
        self._imports: set[str] = set()
        self._modules: set[str] = set()
        self._statements: dict[str, _Statement] = {}
        self._definitions: list[str] = []
        self._pickles: dict[str, Pickled] = {}
        self._seen: set[str] = set()
        for name, value in classes.items():
            if self._global(name) is value:
                self._add(name.partition(".")[0])
            else:  # it was defined in a function, or its name has been given to another since
                self._add_value(name, value)

    def stale_definitions(self) -> set[str]:
        """Run the module, and return the definitions that differ from the notebook's: all, if it fails to run."""
        fresh: dict[str, Any] = {"__name__": MAIN}
        loader: dict[str, Any] = {}
        try:
            with redirect_stdout(StringIO()):
                exec(definitions.values_file(self._pickles), loader)
                fresh["_stored"] = loader["stored"]
                exec(compile(self._text(), DEFINITIONS, "exec", dont_inherit=True), fresh)
        except Exception as error:
            if self._definitions:
                return set(self._definitions)
            raise Unstorable(f"It cannot be built again: {type(error).__name__}: {error}") from None
        return {name for name in self._definitions if _fingerprint(fresh[name]) != _fingerprint(self._namespace[name])}

    def as_snapshot(self) -> CodeSnapshot:
        files = {DEFINITIONS: self._text(_STORED) if self._pickles else self._text()}
        if self._pickles:
            files[f"{definitions.MODULE}.py"] = definitions.values_file(self._pickles)
        modules = [sys.modules[name] for name in sorted(self._modules - {MAIN}) if name in sys.modules]
        frozen = [name for name, one in self._pickles.items() if one.has_bytecode]
        warning = (
            f"{abbreviated_list(frozen)} cannot be stored as source, so this run will open only in Python "
            f"{sys.version_info.major}.{sys.version_info.minor}. To avoid that, define classes and functions at the "
            "top level, and run their cells again once you have changed what they build on."
        )
        return CodeSnapshot(
            {Path(name): text.encode() for name, text in files.items()},
            [root for root in map(import_root, modules) if root],
            [warning] if frozen else [],
        )

    def _add(self, name: str) -> None:
        if name in self._seen or name not in self._namespace or (name.startswith("__") and name != "__file__"):
            return
        self._seen.add(name)
        if definition := self._source_of(name):
            used = names_used(definition, self._sources.postpones_annotations)
            self._definitions.append(name)
            self._statements[name] = _Statement(definition, [other for other, at_once in used.items() if at_once])
            self._imports |= {f"import {module}" for module in modules_used(definition, self._namespace)}
            for other in used:
                self._add(other)
        elif statement := self._sources.import_of(name):
            self._imports.add(statement)
            self._modules.add(statement.split()[1])
        else:
            self._add_value(name, self._namespace[name])

    def _add_value(self, name: str, value: object) -> None:
        self._seen.add(name)
        if (literal := literal_of(value)) and _holds_a_secret(name, value):
            raise Unstorable(f"It uses {name}, which looks like a secret. Read that from os.environ inside the class.")
        if literal:
            self._statements[name] = _Statement(f"{name} = {literal}")
            return
        try:
            max_bytes = definitions.MAX_BYTES - sum(len(one.data) for one in self._pickles.values())
            pickle = self._pickles[name] = Pickled(value, self._name_of, max_bytes)
        except Exception as error:
            advice = "Make or load it inside the task's methods, as each worker calls those."
            raise Unstorable(f"It uses {name}, which cannot be stored: {error}. {advice}") from None
        self._statements[name] = _Statement(f"{name} = _stored({name!r}, globals())", sorted(pickle.names))
        self._modules |= pickle.modules
        for other in sorted(pickle.names):
            self._add(other)

    def _source_of(self, name: str) -> str | None:
        return None if name in self._pickled else self._sources.definition_of(name)

    def _name_of(self, value: object) -> str | None:
        name = getattr(value, "__qualname__", None)
        if name == "<lambda>":
            name = next((name for name, known in self._namespace.items() if known is value), None)
        is_global = isinstance(name, str) and getattr(value, "__module__", None) == MAIN and self._global(name) is value
        return name if name and is_global and self._source_of(name.partition(".")[0]) else None

    def _global(self, name: str) -> object:
        first, *rest = name.split(".")
        return reduce(lambda owner, part: getattr(owner, part, None), rest, self._namespace.get(first))

    def _text(self, *imports: str) -> str:
        future = ["from __future__ import annotations\n"] if self._sources.postpones_annotations else []
        top = "\n".join([_HEADER, *future, *sorted(self._imports, key=lambda line: line.split()[1:]), *imports])
        return "\n\n\n".join([top, *(self._statements[name].text for name in self._in_order())]) + "\n"

    def _in_order(self) -> list[str]:
        """The statements' names, each after those that it needs, and in the same order whichever cell ran first."""
        ordered: dict[str, None] = {}
        waiting: list[str] = []

        def place(name: str) -> None:
            if name in self._statements and name not in ordered and name not in waiting:
                waiting.append(name)
                for other in self._statements[name].needs:
                    place(other)
                ordered[waiting.pop()] = None

        def rank(name: str) -> tuple[int, str]:
            # Literals and functions come first, since a decorator or a class's body may call one that uses another.
            is_class = isinstance(self._namespace.get(name), type)
            return (2 if name in self._pickles else 3 if is_class else int(name in self._definitions)), name

        for name in sorted(self._statements, key=rank):
            place(name)
        return list(ordered)


def _holds_a_secret(name: str, value: object) -> bool:
    """Whether a value is a secret by its form, or by its name unless it is a vocabulary's `<sos>` or a path."""
    if isinstance(value, dict):
        return any(_holds_a_secret(str(key), member) for key, member in value.items())
    if isinstance(value, list | tuple):
        return any(_holds_a_secret(name, member) for member in value)
    if not isinstance(value, str):
        return False
    return Secrets().redact(value) != value or (is_secret(name) and bool(re.match(r"[^<\[/~.]\S{7,}$", value)))


def _fingerprint(value: Any, within: tuple[object, ...] = ()) -> object:
    """A value that is equal for two objects that behave alike, apart from what they find in their globals."""
    if any(value is outer for outer in within):
        return "itself"
    within = (*within, value)
    if isinstance(value, type) and value.__module__ == MAIN:
        members = {name: members_of(member) for name, member in vars(value).items() if _is_user_defined(name, member)}
        return _fingerprint([value.__bases__, members], within)
    if hasattr(value, "__wrapped__"):
        return _fingerprint(value.__wrapped__, within)
    if isinstance(value, FunctionType) and value.__module__ == MAIN:
        return _fingerprint([value.__code__, value.__defaults__, value.__kwdefaults__], within)
    if isinstance(value, CodeType):
        # Not the bytecode, which depends on whether a module was imported in the same cell.
        steps = [step for step in dis.get_instructions(value) if step.opname.startswith(("BINARY", "COMPARE", "UNARY"))]
        operators = [(step.opname, step.arg) for step in steps]
        return value.co_names, value.co_varnames, operators, _fingerprint(value.co_consts, within)
    if type(value) in (list, tuple):
        return [_fingerprint(member, within) for member in value]
    if type(value) is dict:
        return [(_fingerprint(key, within), _fingerprint(member, within)) for key, member in value.items()]
    if type(value) in (set, frozenset):
        return sorted(map(repr, value))
    with suppress(Exception):  # what cannot be pickled can only be stored as source
        return literal_of(value) or Pickled(value, _name_in_main).data
    return type(value).__qualname__


def _is_user_defined(name: str, member: object) -> bool:
    """Whether the user wrote a class's member. Python, `abc`, `enum` and `dataclasses` add their own."""
    is_special = name.startswith("_") and name.endswith("_")
    return isinstance(member, FunctionType) or not (is_special or name.startswith("_abc_"))


def _name_in_main(value: Any) -> str | None:
    return value.__qualname__ if isinstance(value, type | FunctionType) and value.__module__ == MAIN else None
