"""Reading a stored config where its run or search lies now.

A stored config has absolute paths. After a copy or a move they name the old place, as its `output` shows.
"""

import glob
import os
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.config.tune import searched_setting
from orchestrator.config.yaml_io import Document, read_document
from orchestrator.errors import InputError
from orchestrator.storage.buckets import is_uri
from orchestrator.storage.paths import StoragePath

RUN_CONFIG, SEARCH_CONFIG = "code/config-as-run.yaml", "search/config.yaml"
"""Where a run and a search keep their settings, below their output."""

_STORED_HEADING = re.compile(r"# The (run's config|search's config|config with what the search found)\b")
_CLASS = re.compile(r"(?<=\.py):[\w.]+$")
_CACHE = "data.cache"


@dataclass(frozen=True)
class Relocation:
    """The paths of a config that have followed its folder, each by its key."""

    values: dict[str, Any]
    moved: dict[str, str] = field(default_factory=dict)
    kept: dict[str, str] = field(default_factory=dict)
    """The paths that stay as they were, since nothing is at their place relative to the new folder."""
    warning: str | None = None

    def warnings(self, is_overridden: Callable[[str], bool]) -> tuple[str, ...]:
        """What the user must know, since a run that was put into another project looks like a copied project."""
        moved, kept = (
            ", ".join(f"{key} ({path})" for key, path in paths.items() if not is_overridden(key))
            for paths in (self.moved, self.kept)
        )
        if not (moved or kept):
            return (self.warning,) if self.warning and not is_overridden("output") else ()
        sentences = [
            "This config's folder was copied or moved.",
            moved and f"The new place is used for {moved}.",
            kept and f"The old place is still used for {kept}.",
            "An override names another.",
        ]
        return (" ".join(filter(None, sentences)),)


def relocate(file: StoragePath, document: Document, path_keys: Collection[str]) -> Relocation:
    """The document's values, with the paths of the new place if it lies in a run or search that has moved."""
    values, output = document.values, str(document.values.get("output"))
    is_stored = bool(_STORED_HEADING.match(document.heading))
    if not (is_stored or _is_absolute(output)):
        return Relocation(values)
    # Through a link, the project may be either above the link or above what it points to.
    spellings = [file] if file.bucket else [StoragePath.of(os.path.normpath(str(file.absolute()))), file.resolve()]
    homes = [home for spelling in dict.fromkeys(spellings) for home in _homes(spelling)]
    own = [(old, new) for old, new in homes if StoragePath.of(output) in (old, old / "best")]
    if not own and is_stored and _is_absolute(output) and _is_far_from(StoragePath.of(output), file):
        warning = f"{file} is a copy of a stored config, and its output is still {output}. An override names another."
    else:
        warning = None
    moves = own or (homes if is_stored else [])
    if not moves or moves[0][0].resolve() == moves[0][1].resolve():
        return Relocation(values, warning=warning)
    return max((_follow(values, old, new, path_keys) for old, new in moves), key=lambda one: len(one.moved))


def stored_configs(output: StoragePath) -> list[Document]:
    """The settings of the run and of the search in this output, as they were written."""
    return [document for name in (RUN_CONFIG, SEARCH_CONFIG) if (document := _read(output / name))]


def is_present(location: str) -> bool:
    """Whether there is a local file or folder, or a match for a glob. A class may follow a file's name."""
    location = _CLASS.sub("", location)
    return os.access(location, os.F_OK) or any(glob.iglob(location, recursive=True))  # noqa: PTH207


def _homes(file: StoragePath) -> list[tuple[StoragePath, StoragePath]]:
    """Where the run or search that holds this file was last started, and where it is."""
    names = [SEARCH_CONFIG] if file.name == "best.yaml" else [RUN_CONFIG, SEARCH_CONFIG]
    records = [(file.parent, name) for name in names]
    if (name := f"{file.parent.name}/{file.name}") in names:
        records = [(file.parent.parent, name)]
    outputs = [(record.values.get("output"), folder) for folder, name in records if (record := _read(folder / name))]
    return [(StoragePath.of(str(output)), folder) for output, folder in outputs if _is_absolute(output)]


def _read(file: StoragePath) -> Document | None:
    with suppress(InputError, OSError):  # whatever needs this file says what is wrong with it
        if file.is_file():
            with file.local_copy() as copy:
                return read_document(copy)
    return None


def _is_far_from(output: StoragePath, file: StoragePath) -> bool:
    """Whether a loose copy of a stored config names a run or search that seems to be another project's."""
    if not (output.local and file.local and (stored_configs(output) or _read(output.parent / SEARCH_CONFIG))):
        return False
    folder = file.local.resolve().parent
    near = [folder] if stored_configs(StoragePath.of(folder)) else [folder, Path.cwd()]
    return not any(map(output.local.resolve().is_relative_to, near))


def _follow(values: dict[str, Any], old: StoragePath, new: StoragePath, path_keys: Collection[str]) -> Relocation:
    moved: dict[str, str] = {}
    kept: dict[str, str] = {}

    def visit(key: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: visit(f"{key}.{name}".lstrip("."), member) for name, member in value.items()}
        if isinstance(value, list):
            return [visit(key, member) for member in value]
        if not _is_absolute(value):
            return value
        setting = searched_setting(key)
        if key == "output":
            place = next((str(new / name) for name in ("", "best") if StoragePath.of(value) == old / name), None)
        elif old.local and new.local and not is_uri(value):
            place = _new_place(value, old.local, new.local, is_a_path=setting in path_keys)
            if setting == _CACHE and not place:  # it may have been left out of the copy, and is written to
                place = _within_the_project(value, old.local, new.local, [*moved.values()])
        else:
            place = value
        if place != value:
            (moved if place else kept)[key] = place or value
        return place or value

    return Relocation(visit("", values), moved, kept)


def _new_place(path: str, old: Path, new: Path, is_a_path: bool) -> str | None:
    """The path that is to the new output what this one was to the old, or None if there is nothing there."""
    there = os.path.normpath(new / os.path.relpath(path, old))
    if Path(path).is_relative_to(old):
        return there if is_present(there) or not is_present(path) else None
    if there == path:
        return path
    if not is_a_path:  # a task's own option, which the project's config gives as it is too
        return None if is_present(path) and is_present(there) else path
    if old.is_relative_to(path) and os.access(path, os.R_OK) and os.access(there, os.R_OK):
        # Some folder is above the output wherever that goes, so it must have more than the output in common.
        beside = {entry.name for entry in Path(path).iterdir()} - set(old.relative_to(path).parts[:1])
        return there if any(os.path.lexists(Path(there, name)) for name in beside) else None
    return there if is_present(there) else None


def _within_the_project(path: str, old: Path, new: Path, moved: list[str]) -> str | None:
    """The new place of a path, if it lies in a folder with the output and with something else that has moved."""
    there = os.path.normpath(new / os.path.relpath(path, old))
    projects = [os.path.commonpath([new, other]) for other in moved if not is_uri(other)]
    return there if any(map(Path(there).is_relative_to, projects)) else None


def _is_absolute(value: object) -> bool:
    return isinstance(value, str) and "\0" not in value and (value.startswith("/") or is_uri(value))
