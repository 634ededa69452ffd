"""The changes to a config that make it another run or search."""

import json
import os
from pathlib import Path
from typing import Any

from orchestrator.config.loading import CLASS_KEYS, DATA_PATH_KEYS, PRETRAINED_KEYS, flatten
from orchestrator.config.relocation import is_present
from orchestrator.config.schema import Config
from orchestrator.config.tune import searched_setting
from orchestrator.storage.buckets import is_uri

SUBMITTED = "submitted-files"
"""On a cluster, each file that was sent with a job keeps its whole path below a folder of this name."""

_MAY_ALWAYS_CHANGE = (
    "resources.",
    "checkpoints.",
    "training.log_every",
    "training.loader_processes",
    "task.import_from",
    "data.cache",
    "output",
    "training.noise_scale",
    "training.on_non_finite",
    "training.sharding",
    "tracking.",
)
FREE_IN_A_RUN = (*_MAY_ALWAYS_CHANGE, "tune.")
FREE_IN_A_SEARCH = (*_MAY_ALWAYS_CHANGE, "tune.budget", "tune.concurrency", "tune.trial_workers")
_MOVABLE = (*DATA_PATH_KEYS, *CLASS_KEYS, *PRETRAINED_KEYS, "task.init_from", "tune.start_from")


def original_path(path: str) -> str:
    """The path that a job's file had on the machine that submitted it. Any other path is returned unchanged."""
    _, found, rest = path.rpartition(f"/{SUBMITTED}/")
    return f"/{rest}" if found else path


def differences(stored: Config, given: Config, free: tuple[str, ...] = FREE_IN_A_RUN) -> dict[str, tuple[str, str]]:
    """The stored and the given value, as text, of each key that differs and does not start with one of `free`."""
    before, after = flatten(stored.model_dump()), flatten(given.model_dump())

    def is_same(key: str, was: Any, now: Any) -> bool:
        if was == now or repr(was) == repr(now):  # NaN equals nothing
            return True
        if isinstance(was, list) and isinstance(now, list):
            return len(was) == len(now) and all(is_same(key, *pair) for pair in zip(was, now, strict=True))
        if isinstance(was, dict) and isinstance(now, dict):
            return was.keys() == now.keys() and all(is_same(f"{key}.{name}", was[name], now[name]) for name in was)
        if not all(isinstance(value, str) and value.startswith("/") for value in (was, now)):
            return False
        if original_path(was) == original_path(now):
            return True
        if searched_setting(key) not in _MOVABLE and not Path(was).is_relative_to(stored.output):
            return False
        if is_uri(stored.output) or is_uri(given.output):
            # A bucket stays where it is when the project is checked out elsewhere, so only the name can be compared.
            return Path(was).name == Path(now).name and not is_present(was)
        # A project may be moved, with its runs.
        return os.path.relpath(was, stored.output) == os.path.relpath(now, given.output)

    return {
        key: (_shown(before, key), _shown(after, key))
        for key in before | after
        if not key.startswith(free) and not (key in before and key in after and is_same(key, before[key], after[key]))
    }


def describe_differences(folder: object, kind: str, changes: dict[str, tuple[str, str]]) -> str:
    """The message for a folder whose run or search has these `differences`."""
    lines = [f"  {key}: {was} there, {now} here" for key, (was, now) in changes.items()]
    advice = f"Choose another output, or add --restart to move that {kind} aside and start again."
    if kind == "run" and list(changes) == ["training.duration"]:
        advice += " To train it for longer, add --extend."
    return "\n".join([f"{folder} holds a {kind} with other settings:", *lines, advice])


def _shown(settings: dict[str, Any], key: str) -> str:
    return json.dumps(settings[key], ensure_ascii=False) if key in settings else "not set"
