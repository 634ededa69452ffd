"""The paths that a config's settings name.

The local files that a path stands for.

Where on the cluster a run's results go, and where a path of this machine may be found there.

What a cluster's head has, which decides what must be sent.
"""

import glob
import hashlib
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.config.differences import SUBMITTED, original_path
from orchestrator.config.loading import CLASS_KEYS, DATA_PATH_KEYS, PRETRAINED_KEYS
from orchestrator.config.schema import Config
from orchestrator.errors import InputError

Sizes = dict[Path, int]

RUN_KEYS = ("task.init_from", "tune.start_from")
CODE_KEYS = (*CLASS_KEYS, "task.import_from")
_OWN_OPTIONS = ("task.options.", "optimizer.options.")

RUNS = "~/orchestrator-runs"


_ENTRY_BYTES = 400  # what an archive spends on each file
_NEVER = ("__pycache__", "node_modules", SUBMITTED)
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
RUN_MARKS = ("code/config-as-run.yaml", "search/search.json")


def matches(path: str) -> list[Path]:
    """What exists under its literal name is no glob."""
    try:
        if Path(path).exists():
            return [Path(path)]
    except (OSError, ValueError):  # any text of an own task's options comes here
        return []
    return sorted(map(Path, glob.iglob(path, recursive=True)))  # noqa: PTH207


def is_run(folder: Path) -> bool:
    return any((folder / mark).exists() for mark in RUN_MARKS)


def entries(folder: Path) -> list[Path]:
    """Hidden ones stay behind, as .git and .env must, and so do Python environments and runs."""
    found = sorted(path for path in folder.iterdir() if not path.name.startswith(".") and path.name not in _NEVER)
    return [path for path in found if not (path.is_dir() and (_is_environment(path) or is_run(path)))]


def files_in(path: Path, leaving_out: Collection[str] = (), within: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Links are followed, since what they point to is not on the cluster."""
    if path.is_file():
        yield path
    elif path.is_dir() and (real := path.resolve()) not in within:
        for entry in entries(path):
            if entry.name not in leaving_out:
                yield from files_in(entry, within=(*within, real))


def sized(files: Iterable[Path], most_bytes: int) -> Sizes:
    """It stops once past `most_bytes`, so that a million images are not walked."""
    sizes, total = {}, 0
    for file in files:
        sizes[file] = file.stat().st_size + _ENTRY_BYTES
        if (total := total + sizes[file]) > most_bytes:
            break
    return sizes


def _is_environment(folder: Path) -> bool:
    return any((folder / mark).exists() for mark in _ENVIRONMENT_MARKS)


def with_paths(config: Config, change: Callable[[str, str], str]) -> dict[str, Any]:
    """The config's values, where each path that a run reads is `change(key, path)`."""

    def visit(key: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: visit(f"{key}.{name}".lstrip("."), member) for name, member in value.items()}
        if isinstance(value, list | tuple):
            return [visit(key, member) for member in value]
        if not isinstance(value, str) or "://" in value:
            return value
        if key.startswith("tune.space."):
            key = key.removeprefix("tune.space.").rpartition(".")[0]
        if key in CLASS_KEYS:
            source, _, name = value.rpartition(":")
            return f"{change(key, source)}:{name}" if source.endswith(".py") else value
        if is_own_option(config, key):
            return change(key, value) if _names_local_files(original_path(value)) else value
        is_path = key in (*DATA_PATH_KEYS, *PRETRAINED_KEYS) and config.task.is_built_in
        return change(key, value) if (is_path or key in (*RUN_KEYS, *CODE_KEYS)) and value.startswith("/") else value

    values: dict[str, Any] = visit("", config.model_dump())
    return values


def with_originals(config: Config) -> Config:
    """For a config that a job wrote, such as best.yaml. Its files travel anew, since a new node would lack them."""

    def original(_key: str, path: str) -> str:
        return original_path(path) if matches(original_path(path)) else path

    return Config.model_validate(with_paths(config, original))


def is_own_option(config: Config, key: str) -> bool:
    """Whether only the user's code knows what it means."""
    return key.startswith(_OWN_OPTIONS[1] if config.task.is_built_in else _OWN_OPTIONS)


def absolute(text: str) -> str:
    return os.path.normpath(Path.cwd() / os.path.expanduser(text))  # noqa: PTH111


def _names_local_files(text: str) -> bool:
    """A separator such as "/" or "*" does not."""
    return any(map(str.isalnum, text)) and "\0" not in text and bool(matches(absolute(text)))


@dataclass(frozen=True)
class Head:
    python: str
    python_version: str
    machine: str
    home: str
    versions: dict[str, str]
    requires: dict[str, list[str]]
    sizes: dict[str, int | None]
    """Of the paths that were asked about: a file's bytes, 0 for a folder, and None where there is nothing."""
    listings: dict[str, str]
    """Of the paths that were to be compared: a digest of their files' names and sizes."""

    def has(self, path: str) -> bool:
        return self.sizes[path] is not None

    def expanded(self, path: str) -> str:
        return self.home + path[1:] if path.partition("/")[0] == "~" else path


def among_runs(path: str) -> str:
    """The whole path is kept, so that projects at different paths do not share a folder."""
    return f"{RUNS}{path}"


def candidates(path: str) -> list[str]:
    """The same path, the same place in the cluster's home folder, and where a submitted run would have put it."""
    at_home = [f"~/{Path(path).relative_to(Path.home())}"] if Path(path).is_relative_to(Path.home()) else []
    return [path, *at_home, among_runs(path)]


def to_ask_about(path: str) -> list[str]:
    """What `written_to` must know, beside whether the head has the config file."""
    return [among_runs(path), *(f"{place}/{mark}" for place in (path, among_runs(path)) for mark in RUN_MARKS)]


def written_to(path: str, as_written: str, config_file: str, head: Head) -> str:
    """For `output` or `data.cache`. A run that exists keeps its place."""
    if "://" in path or as_written.startswith("/"):
        return path
    if as_written.partition("/")[0] == "~":
        return head.expanded(as_written).rstrip("/")
    runs = [place for place in (path, among_runs(path)) if any(head.has(f"{place}/{mark}") for mark in RUN_MARKS)]
    if len(runs) > 1:
        message = f"output: the cluster has a run in both {path} and {head.expanded(runs[1])}. Give one of those paths."
        raise InputError(message, key="output")
    if runs:
        return head.expanded(runs[0])
    shares_the_project = head.has(config_file) and not head.has(among_runs(path))
    return path if shares_the_project else head.expanded(among_runs(path))


def root_for(output: str, head: Head) -> str:
    """The folder for the files that travel. It is the same for each submission of a run, and outlives the job."""
    if "://" not in output:
        return f"{output}/{SUBMITTED}"
    name = hashlib.blake2b(output.partition("?")[0].rstrip("/").encode(), digest_size=8).hexdigest()
    return head.expanded(f"{RUNS}/at-a-uri/{name}/{SUBMITTED}")
