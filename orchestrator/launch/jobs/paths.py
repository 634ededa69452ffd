"""The paths of a submission: those that a config names, their local files, and their places on the cluster."""

import glob
import hashlib
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from orchestrator.config.differences import SUBMITTED, original_path
from orchestrator.config.loading import CLASS_KEYS, DATA_PATH_KEYS, PRETRAINED_KEYS
from orchestrator.config.relocation import RUN_CONFIG
from orchestrator.config.schema import Config
from orchestrator.config.tune import searched_setting
from orchestrator.errors import InputError
from orchestrator.launch.jobs.head_probe import HeadInfo

Sizes = dict[Path, int]

RUN_KEYS = ("task.init_from", "tune.start_from")
CODE_KEYS = (*CLASS_KEYS, "task.import_from")

_RUNS = "~/orchestrator-runs"
_RUN_MARKS = (RUN_CONFIG, "search/search.json")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_EXCLUDED = ("__pycache__", "node_modules", SUBMITTED)
_ENTRY_BYTES = 400  # what an archive spends on each file


def map_paths(config: Config, change: Callable[[str, str], str]) -> dict[str, Any]:
    """The config's values, where each path that a run reads is `change(key, path)`."""

    def visit(key: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: visit(f"{key}.{name}".lstrip("."), member) for name, member in value.items()}
        if isinstance(value, list | tuple):
            return [visit(key, member) for member in value]
        if not isinstance(value, str) or "://" in value:
            return value
        key = searched_setting(key)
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
    """Point a config that a job wrote, such as best.yaml, back at the local files. A new node lacks the copies."""

    def original(_key: str, path: str) -> str:
        return original_path(path) if matches(original_path(path)) else path

    return Config.model_validate(map_paths(config, original))


def is_own_option(config: Config, key: str) -> bool:
    """Whether the key is an option that only the user's code interprets."""
    return key.startswith("optimizer.options.") or (key.startswith("task.options.") and not config.task.is_built_in)


def _names_local_files(text: str) -> bool:
    """Whether an option's text is a path or glob that matches here. A separator such as "/" or "*" is not."""
    return any(map(str.isalnum, text)) and "\0" not in text and bool(matches(absolute(text)))


def absolute(text: str) -> str:
    return os.path.normpath(Path.cwd() / os.path.expanduser(text))  # noqa: PTH111


def matches(path: str) -> list[Path]:
    """The path itself if it exists, or else its matches as a glob."""
    try:
        if Path(path).exists():
            return [Path(path)]
    except (OSError, ValueError):  # any text of an own task's options comes here
        return []
    return sorted(map(Path, glob.iglob(path, recursive=True)))  # noqa: PTH207


def entries(folder: Path) -> list[Path]:
    """A folder's entries, without hidden ones such as .git and .env, Python environments and runs."""
    found = sorted(path for path in folder.iterdir() if not path.name.startswith(".") and path.name not in _EXCLUDED)
    return [path for path in found if not (path.is_dir() and (_is_environment(path) or is_run(path)))]


def files_in(path: Path, exclude: Collection[str] = (), within: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The files at or below a path. Links are followed, since their targets are not on the cluster."""
    if path.is_file():
        yield path
    elif path.is_dir() and (real := path.resolve()) not in within:
        for entry in entries(path):
            if entry.name not in exclude:
                yield from files_in(entry, within=(*within, real))


def file_sizes(files: Iterable[Path], max_bytes: int) -> Sizes:
    """Each file's size in an archive. It stops once past `max_bytes`, so that a million images are not walked."""
    sizes, total = {}, 0
    for file in files:
        sizes[file] = file.stat().st_size + _ENTRY_BYTES
        if (total := total + sizes[file]) > max_bytes:
            break
    return sizes


def is_run(folder: Path) -> bool:
    return any((folder / mark).exists() for mark in _RUN_MARKS)


def _is_environment(folder: Path) -> bool:
    return any((folder / mark).exists() for mark in _ENVIRONMENT_MARKS)


def under_runs(path: str) -> str:
    """A local path's place in the cluster's folder of runs. It keeps the whole path, so that projects stay apart."""
    return f"{_RUNS}{path}"


def cluster_candidates(path: str) -> list[str]:
    """The same path, the same place in the cluster's home folder, and where a submitted run would have put it."""
    at_home = [f"~/{Path(path).relative_to(Path.home())}"] if Path(path).is_relative_to(Path.home()) else []
    return [path, *at_home, under_runs(path)]


def output_probe_paths(path: str) -> list[str]:
    """The paths that `output_location` looks up on the head, beside the config file."""
    return [under_runs(path), *(f"{place}/{mark}" for place in (path, under_runs(path)) for mark in _RUN_MARKS)]


def output_location(path: str, as_written: str, config_file: str, head: HeadInfo) -> str:
    """Where `output` or `data.cache` goes on the cluster. A run that exists keeps its place."""
    if "://" in path or as_written.startswith("/"):
        return path
    if as_written.partition("/")[0] == "~":
        return head.expanded(as_written).rstrip("/")
    runs = [place for place in (path, under_runs(path)) if any(head.has(f"{place}/{mark}") for mark in _RUN_MARKS)]
    if len(runs) > 1:
        message = f"output: the cluster has a run in both {path} and {head.expanded(runs[1])}. Give one of those paths."
        raise InputError(message, key="output")
    if runs:
        return head.expanded(runs[0])
    shares_the_project = head.has(config_file) and not head.has(under_runs(path))
    return path if shares_the_project else head.expanded(under_runs(path))


def upload_root(output: str, head: HeadInfo) -> str:
    """The folder for the uploaded files. It is the same for each submission of a run, and outlives the job."""
    if "://" not in output:
        return f"{output}/{SUBMITTED}"
    name = hashlib.blake2b(output.partition("?")[0].rstrip("/").encode(), digest_size=8).hexdigest()
    return head.expanded(f"{_RUNS}/at-a-uri/{name}/{SUBMITTED}")
