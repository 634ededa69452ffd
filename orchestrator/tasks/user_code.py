"""A user's code: importing a class with the modules beside it, and unpacking a copy on another machine."""

import atexit
import functools
import hashlib
import importlib
import importlib.util
import os
import shutil
import site
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from orchestrator.errors import InputError, did_you_mean
from orchestrator.installation import PACKAGE_FOLDER

_Code = tuple[tuple[Path, bytes], ...]

MAIN, DEFINITIONS = "__main__", "main_definitions.py"
"""A notebook or a script, and the file that stands in for it in every other process."""

_PREFIX = "orchestrator-code-"
_SITE_FOLDERS = [Path(folder) for folder in (*site.getsitepackages(), site.getusersitepackages())]
_LIBRARY_FOLDERS = [PACKAGE_FOLDER, Path(traceback.__file__).parent, *_SITE_FOLDERS]
_bound_snapshots: list[tuple[Path | None, Mapping[str, type]]] = []


class UserCode:
    """Folders of a user's modules, which stay importable until the next `UserCode` replaces them.

    Two runs in one process may each have a `model.py`, and a notebook user edits a file between runs,
    so what the last one imported is forgotten first.
    """

    _current: "UserCode | None" = None

    def __init__(self, folders: Sequence[Path]) -> None:
        if UserCode._current is not None:
            UserCode._current._forget()
        UserCode._current = self
        self.folders = list(dict.fromkeys(folders))
        self.imported_at = time.time()
        self._imported_before = set(sys.modules)
        sys.path[:0] = map(str, self.folders)
        importlib.invalidate_caches()

    def find(self, name: str, key: str) -> Any:
        """Return the class that `file.py:Class` or `package.module:Class` names."""
        source, _, attribute = name.rpartition(":")
        if source == MAIN:
            snapshot, bound = _bound_snapshots[-1] if _bound_snapshots else (None, {})
            if self._snapshot in (None, snapshot) and attribute in bound:
                return bound[attribute]
            source = str(self._snapshot / DEFINITIONS) if self._snapshot else MAIN
        with user_code_errors(f"{key}: importing {source}", key), _without_writing_bytecode():
            module = self._import_file(Path(source), key) if source.endswith(".py") else _import(source, key)
        try:
            return reduce(getattr, attribute.split("."), module)
        except AttributeError:
            classes = [name for name, member in vars(module).items() if isinstance(member, type)]
            message = f"{key}: {source} has no class {attribute}.{did_you_mean(attribute, classes)}"
            if source == MAIN:
                message += " Define it first, or take an earlier run's copy with task.import_from=RUN/code."
            raise InputError(message, key=key) from None

    def files(self, names: Sequence[str]) -> dict[Path, Path]:
        """The sources needed to import these classes elsewhere, by their path below the importing folder.

        A task may import a sibling only once it trains, so all that lie beside it are taken.
        """
        files = _snapshot_files(self._snapshot) if self._snapshot else {}
        for module in [*self.own_modules().values(), *filter(None, map(_package_of, names))]:
            if (root := import_root(module)) and root != self._snapshot:
                found = [Path(str(module.__file__)), *_sources_in(root)]
                files |= {file.relative_to(root): file for file in found if file.is_file()}
        return files

    @property
    def _snapshot(self) -> Path | None:
        return next((folder for folder in self.folders if os.access(folder / DEFINITIONS, os.R_OK)), None)

    def _import_file(self, path: Path, key: str) -> ModuleType:
        # Where the original is out of reach, a later folder holds the run's copy.
        candidates = [folder / path.name for folder in self.folders]
        file = next((candidate for candidate in candidates if candidate.is_file()), None)
        if file is None:
            hint = did_you_mean(path.name, [other.name for other in path.parent.glob("*.py")])
            raise InputError(f"{key}: there is no file {path}.{hint}", key=key)
        name = file.stem.replace(".", "_")
        while name in sys.modules:
            if name not in self._imported_before and getattr(sys.modules[name], "__file__", "") == str(file):
                return sys.modules[name]
            name = f"_{name}"  # a file called random.py must not replace the standard library's
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except ImportError as error:
            if "relative import" not in str(error) and error.name not in file.parent.parts:
                raise
            message = f"{key}: {file} is part of a package ({error}). Name it as package.module:Class."
            raise InputError(message, key=key) from None
        return module

    def own_modules(self) -> dict[str, ModuleType]:
        new = {name: sys.modules[name] for name in set(sys.modules) - self._imported_before}
        return {name: module for name, module in new.items() if import_root(module) in self.folders}

    def _forget(self) -> None:
        packages = {name.partition(".")[0] for name in self.own_modules()}
        for name in set(sys.modules) - self._imported_before:
            if name.partition(".")[0] in packages:
                del sys.modules[name]
        for folder in map(str, self.folders):
            if folder in sys.path:
                sys.path.remove(folder)


@contextmanager
def bind_snapshot(snapshot: Path | None, classes: Mapping[str, type]) -> Iterator[None]:
    """In this process, use the caller's own classes and not their snapshot, so a debugger and their globals work."""
    _bound_snapshots.append((snapshot, classes))
    try:
        yield
    finally:
        _bound_snapshots.pop()


@contextmanager
def user_code_errors(doing: str, key: str | None = None) -> Iterator[None]:
    """Turn an exception from the user's code into one line that points at their source."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not _is_library(Path(frame.filename))]
        where = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
        raise InputError(f"{doing} failed{where}: {type(error).__name__}: {error}", key=key) from error


def import_root(module: ModuleType) -> Path | None:
    """The folder on `sys.path` that holds the module, or None for a library's."""
    file = getattr(module, "__dict__", {}).get("__file__")
    if not isinstance(file, str) or _is_library(Path(file)):
        return None
    depth = module.__name__.count(".") + (Path(file).name == "__init__.py")
    return Path(file).parents[min(depth, len(Path(file).parents) - 1)]


def import_root_of(name: str) -> Path | None:
    """The folder from which the user's package of an imported `package.module:Class` was found."""
    module = _package_of(name)
    return import_root(module) if module else None


def script() -> Path | None:
    """The file that is running as `__main__`, if it is the user's."""
    return Path(str(sys.modules[MAIN].__file__)) if import_root(sys.modules[MAIN]) else None


def _is_library(file: Path) -> bool:
    return not file.is_absolute() or any(file.is_relative_to(folder) for folder in _LIBRARY_FOLDERS)


def _import(module: str, key: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        message = f"{key}: there is no module {error.name}. Install it, or put it beside the config."
        raise InputError(message, key=key) from None


def _package_of(name: str) -> ModuleType | None:
    return None if name.startswith(f"{MAIN}:") else sys.modules.get(name.rpartition(":")[0])


@contextmanager
def _without_writing_bytecode() -> Iterator[None]:
    """Write no .pyc files, whose check would miss an edit of the same size within one second, as scripts make."""
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield
    finally:
        sys.dont_write_bytecode = before


def _snapshot_files(folder: Path) -> dict[Path, Path]:
    """A snapshot's sources, with those that it links to. The running script itself is not the task's code."""
    ours = PACKAGE_FOLDER.resolve()
    packages = [init.parent for init in folder.glob("*/__init__.py") if init.parent.resolve() != ours]
    found = [*folder.glob("*.py"), *(file for package in packages for file in _sources_in(package))]
    running = (file := script()) and file.resolve()
    return {file.relative_to(folder): file for file in found if file.is_file() and file.resolve() != running}


def _sources_in(folder: Path) -> Iterator[Path]:
    """The folder's modules and packages. Other subfolders, such as those of earlier runs, are left out."""
    yield from folder.glob("*.py")
    for init in folder.glob("*/__init__.py"):
        if init.parent != PACKAGE_FOLDER and not init.parent.is_symlink():
            yield from _sources_in(init.parent)


def has_code(code: Mapping[Path, bytes], folders: Sequence[Path]) -> bool:
    """Whether importing from these folders would give just this code."""
    for name, source in code.items():
        found = [folder / name for folder in folders if os.access(folder / name, os.R_OK)]
        if not any(file.read_bytes() == source for file in found):
            return False
    return True


def unpack_code(code: Mapping[Path, bytes], neighbours: Sequence[Path] = (), shared: Path | None = None) -> Path:
    """A folder with the code, and links to all else in `neighbours`, since a task may read what lies beside it.

    A process that will be killed cannot remove its own, so it names a `shared` place, where one serves all.
    """
    beside = [entry for folder in neighbours if os.access(folder, os.R_OK) for entry in sorted(folder.iterdir())]
    contents = tuple(sorted(code.items())), tuple(entry for entry in beside if entry.name != "__pycache__")
    if shared is not None:
        digest = hashlib.blake2b(repr((os.geteuid(), contents)).encode(), digest_size=16).hexdigest()
        folder = shared / f"{_PREFIX}{digest}"
        with suppress(OSError):
            _create_shared(folder, *contents)
            # Other users may write to Ray's folder, and old files there may have been cleared away.
            if folder.lstat().st_uid == os.geteuid() and has_code(code, [folder]):
                return folder
    return _create_private(*contents)


def _create_shared(folder: Path, code: _Code, beside: Sequence[Path]) -> None:
    if not folder.exists():
        with tempfile.TemporaryDirectory(prefix=f".{_PREFIX}", dir=folder.parent) as scratch:
            _fill(Path(scratch), code, beside)
            with suppress(OSError):  # another worker was first
                Path(scratch).rename(folder)


@functools.cache
def _create_private(code: _Code, beside: tuple[Path, ...]) -> Path:
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)  # no sooner, since a task may import at any time
    _fill(folder, code, beside)
    return folder


def _fill(folder: Path, code: _Code, beside: Sequence[Path]) -> None:
    for name, source in code:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(source)
    for entry in beside:
        if not os.path.lexists(folder / entry.name):
            (folder / entry.name).symlink_to(entry)
