"""Loading a config from Python, which may give classes in place of names, also classes that only this process has."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import reduce
from pathlib import Path
from typing import Any

from orchestrator.config.loading import CLASS_KEYS, ConfigSource, Overrides, loaded, plain_values, replace_settings
from orchestrator.config.schema import Config
from orchestrator.config.yaml_io import is_list
from orchestrator.errors import InputError
from orchestrator.task import Task
from orchestrator.tasks.user_code import DEFINITIONS, MAIN, bind_snapshot, script, unpack_code

_MAX_NAME_DEPTH = 5  # in tune.space


@contextmanager
def load_with_classes(
    source: ConfigSource, overrides: Overrides | None, for_workers: bool, log: Callable[[str], object] | None = None
) -> Iterator[Config]:
    """Yield the config, with a snapshot of such classes as `task.import_from`, so they are like any user's file."""
    given: dict[str, type] = {}
    with loaded(_with_names(source, given), _with_names(overrides, given), log) as config:
        classes = _classes_of_main(config) | given
        snapshot, warnings = _snapshot(config, classes, for_workers) if classes else (None, [])
        if log:
            for warning in warnings:
                log(f"Warning: {warning}")
        with bind_snapshot(snapshot, classes):
            yield replace_settings(config, {"task.import_from": str(snapshot)}) if snapshot else config


def _with_names(value: Any, classes: dict[str, type], key: str = "", depth: int = 0) -> Any:
    """Replace each class in a config by its name. A class that cannot be imported by name is added to `classes`."""
    is_a_name = any(name in key for name in CLASS_KEYS)
    if isinstance(value, Mapping) and depth < _MAX_NAME_DEPTH:
        members = plain_values(value).items()
        return {name: _with_names(member, classes, f"{key}.{name}", depth + 1) for name, member in members}
    if is_a_name and is_list(value) and depth < _MAX_NAME_DEPTH:
        return [_with_names(member, classes, key, depth + 1) for member in value]
    if isinstance(value, Task) or (key == ".task" and isinstance(value, type)):
        name = value.__name__ if isinstance(value, type) else type(value).__name__
        raise InputError(f'Give the class and its arguments, as in "task": {{"name": {name}, "options": {{...}}}}.')
    if not (is_a_name and isinstance(value, type)):
        return value
    if value.__module__ != MAIN and _lookup(value.__module__, value.__qualname__) is value:
        return f"{value.__module__}:{value.__qualname__}"
    if classes.setdefault(value.__name__, value) is not value:
        raise InputError(f"{key[1:]}: two classes are called {value.__name__}. Rename one.")
    return f"{MAIN}:{value.__name__}"


def _classes_of_main(config: Config) -> dict[str, type]:
    tried = [name for key in CLASS_KEYS for name in config.tune.listed_values(key)]
    names = [str(name).partition(":") for name in (config.task.name, config.optimizer.name, *tried)]
    found = {name: _lookup(MAIN, name) for module, _, name in names if module == MAIN}
    return {name: value for name, value in found.items() if isinstance(value, type)}


def _lookup(module: str, name: str) -> object:
    return reduce(lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module))


def _home_of_main() -> Path:
    """The folder from which `__main__` imports, also what a method imports only once it trains."""
    package = sys.modules[MAIN].__package__  # under `python -m`
    return file.resolve().parents[len(package.split(".")) if package else 0] if (file := script()) else Path.cwd()


def _snapshot(config: Config, classes: dict[str, type], for_workers: bool) -> tuple[Path | None, list[str]]:
    """Write the classes to a folder. Return it, or None if they cannot be stored, and any warnings."""
    # These import torch, which a config error must not wait for.
    from orchestrator.data.cache import cache_folder
    from orchestrator.data.seeding import preserve_rng_state
    from orchestrator.tasks.notebook.definitions import Unstorable
    from orchestrator.tasks.notebook.snapshot import take_snapshot

    try:
        with preserve_rng_state():
            snapshot = take_snapshot(classes)
    except Unstorable as error:
        if for_workers:
            raise InputError(f"task.name: the workers cannot be sent the task. {error}", key="task.name") from None
        return None, [f"the task's code is not stored, so only this process can load the run's model. {error}"]
    named = [Path(config.task.import_from)] if config.task.import_from else []
    own = [folder for folder in named if not (folder / DEFINITIONS).exists()]
    neighbours = [_home_of_main(), *snapshot.roots, *own]
    with suppress(OSError):  # `unpack_code` then makes do with a temporary folder
        cache_folder(config.data).mkdir(parents=True, exist_ok=True)
    folder = unpack_code(snapshot.files, list(dict.fromkeys(neighbours)), cache_folder(config.data).absolute())
    return folder, snapshot.warnings
