"""A config from Python, which may give classes and not their names, and classes that only this process has."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import reduce
from pathlib import Path
from typing import Any

from orchestrator.config.loading import CLASS_KEYS, ConfigSource, Overrides, loaded, replace_settings
from orchestrator.config.schema import Config
from orchestrator.errors import InputError
from orchestrator.task import Task
from orchestrator.tasks.user_code import DEFINITIONS, MAIN, bind_snapshot, script, unpack_code

_DEEPEST_NAME = 5  # in tune.space


@contextmanager
def load_with_classes(
    source: ConfigSource, overrides: Overrides | None, for_workers: bool, log: Callable[[str], object] = str
) -> Iterator[Config]:
    """`task.import_from` becomes a snapshot of those classes, so all else treats them as any user's file."""
    given: dict[str, type] = {}
    with loaded(_with_names(source, given), _with_names(overrides, given)) as config:
        classes = _classes_of_main(config) | given
        snapshot = _snapshot(config, classes, for_workers, log) if classes else None
        with bind_snapshot(snapshot, classes):
            yield replace_settings(config, {"task.import_from": str(snapshot)}) if snapshot else config


def _with_names(value: Any, classes: dict[str, type], key: str = "", depth: int = 0) -> Any:
    """Those that cannot be imported by their name are put in `classes`."""
    is_a_name = any(name in key for name in CLASS_KEYS)
    if isinstance(value, Mapping) and depth < _DEEPEST_NAME:
        return {name: _with_names(member, classes, f"{key}.{name}", depth + 1) for name, member in value.items()}
    if is_a_name and isinstance(value, list | tuple) and depth < _DEEPEST_NAME:
        return [_with_names(member, classes, key, depth + 1) for member in value]
    if isinstance(value, Task) or (key == ".task" and isinstance(value, type)):
        name = value.__name__ if isinstance(value, type) else type(value).__name__
        raise InputError(f'Give the class and its arguments, as in "task": {{"name": {name}, "options": {{...}}}}.')
    if not (is_a_name and isinstance(value, type)):
        return value
    if value.__module__ != MAIN and _found_in(value.__module__, value.__qualname__) is value:
        return f"{value.__module__}:{value.__qualname__}"
    if classes.setdefault(value.__name__, value) is not value:
        raise InputError(f"{key[1:]}: two classes are called {value.__name__}. Rename one.")
    return f"{MAIN}:{value.__name__}"


def _classes_of_main(config: Config) -> dict[str, type]:
    tried = [name for key in CLASS_KEYS if key in config.tune.ranges for name in config.tune.ranges[key].values or ()]
    names = [str(name).partition(":") for name in (config.task.name, config.optimizer.name, *tried)]
    found = {name: _found_in(MAIN, name) for module, _, name in names if module == MAIN}
    return {name: value for name, value in found.items() if isinstance(value, type)}


def _found_in(module: str, name: str) -> object:
    return reduce(lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module))


def _home_of_main() -> Path:
    """Where its own imports are found, also those that a method makes only once it trains."""
    package = sys.modules[MAIN].__package__  # under `python -m`
    return file.resolve().parents[len(package.split(".")) if package else 0] if (file := script()) else Path.cwd()


def _snapshot(config: Config, classes: dict[str, type], for_workers: bool, log: Callable[[str], object]) -> Path | None:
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
        log(f"Warning: the task's code is not stored, so only this process can load the run's model. {error}")
        return None
    for warning in snapshot.warnings:
        log(f"Warning: {warning}")
    named = [Path(config.task.import_from)] if config.task.import_from else []
    own = [folder for folder in named if not (folder / DEFINITIONS).exists()]
    neighbours = [_home_of_main(), *snapshot.roots, *own]
    with suppress(OSError):  # `unpack_code` then makes do with a temporary folder
        cache_folder(config.data).mkdir(parents=True, exist_ok=True)
    return unpack_code(snapshot.files, list(dict.fromkeys(neighbours)), cache_folder(config.data).absolute())
