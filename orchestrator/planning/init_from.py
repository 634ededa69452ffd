"""The earlier run or weights file that `task.init_from` names."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from orchestrator.config.schema import Config
from orchestrator.errors import InputError
from orchestrator.registry import task_spec
from orchestrator.storage.paths import StoragePath
from orchestrator.store.checkpoints import MANIFEST, STATE, WEIGHTS, open_checkpoint
from orchestrator.store.frozen import stored_frozen
from orchestrator.store.run_folder import RunFolder
from orchestrator.store.tensor_files import read_stored
from orchestrator.store.weights import Weights, read_weights

_KEY = "task.init_from"


def origin_weights(config: Config) -> StoragePath:
    """The weights file, checked to exist and to lie outside this run's folder. A checkpoint may have it in parts."""
    path = StoragePath.from_user(str(config.task.init_from), _KEY, _KEY)
    file = RunFolder(path).model if path.exists() and not path.is_file() else path
    if file.parent.resolve() == StoragePath.of(config.output).resolve():
        raise InputError(f"{_KEY} is this run's own folder. Choose another output.", key=_KEY)
    if _is_in_parts(file.parent):
        if file.name != WEIGHTS:
            raise InputError(f"{_KEY}: {file} is only a part of a checkpoint. Give its folder.", key=_KEY)
        return file
    if not file.is_file():
        raise _unusable(file, "does not exist")
    if file.local:  # a bucket's is downloaded only by the worker that loads it
        _check_whole(file.local, file)
    return file


def _is_in_parts(folder: StoragePath) -> bool:
    return folder.name.startswith("step-") and (folder / STATE).is_file() and (folder / MANIFEST).is_file()


def read_origin(config: Config) -> Weights:
    if _is_in_parts((path := origin_weights(config)).parent):
        checkpoint = open_checkpoint(path.parent)
        return dict(
            read_stored(
                checkpoint.weights().values
                | stored_frozen(checkpoint.frozen, checkpoint.path, checkpoint.frozen_weights)
            )
        )
    with path.local_copy() as file:
        _check_whole(file, path)
        return read_weights(path, file)


def origin_data_state(config: Config) -> dict[str, Any] | None:
    """What the earlier run learnt from its data, if it ran the same built-in task."""
    if config.task.init_from is None:
        return None
    folder = RunFolder(origin_weights(config).parent)
    if not folder.is_run or (earlier := folder.read_config()).task.name != config.task.name:
        return None
    if (spec := task_spec(config.task.name)) and spec.check_origin:
        spec.check_origin(earlier, config)
    return folder.read_data_state()


def check_same_heads(config: Config, data_state: dict[str, Any] | None) -> None:
    """Refuse weights for another number of attention heads. GPT-2's would load, but mean nothing."""
    if config.task.init_from is None or (ours := _heads(data_state or {})) is None:
        return
    folder = RunFolder(origin_weights(config).parent)
    exported = folder.path / "config.json"
    stored = {"config": {exported.name: exported.read_text()}} if exported.exists() else {}
    if (theirs := _heads(folder.read_data_state() or stored)) not in (None, ours):
        message = f"task.init_from: those weights are for {theirs} attention heads, and this model has {ours}."
        raise InputError(f"{message} Give it {theirs}.", key=_KEY)


def _heads(data_state: dict[str, Any]) -> Any:
    """The attention heads of the language-model task's model, or of a Hugging Face GPT-2."""
    if "shape" in data_state:
        return data_state["shape"].get("heads")
    return json.loads((data_state.get("config") or {}).get("config.json", "{}")).get("n_head")


def _check_whole(file: Path, path: StoragePath) -> None:
    try:
        with safe_open(file, "pt"):
            pass
    except (OSError, SafetensorError):
        raise _unusable(path, "is not a whole .safetensors file") from None


def _unusable(file: StoragePath, problem: str) -> InputError:
    return InputError(f"{_KEY}: {file} {problem}. Give a run's folder, or a .safetensors file.", key=_KEY)
