"""The earlier run or weights file that `task.init_from` names."""

from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from orchestrator.config.schema import Config
from orchestrator.errors import InputError
from orchestrator.store.folder import RunFolder


def origin_weights(config: Config) -> Path:
    path = Path(str(config.task.init_from))
    file = RunFolder(path).model if path.is_dir() else path
    if file.parent.resolve() == Path(config.output).resolve():
        raise InputError("task.init_from is this run's own folder. Choose another output.", key="task.init_from")
    try:
        with safe_open(file, "pt"):
            return file
    except (OSError, SafetensorError):
        problem = "is not a whole .safetensors file" if file.exists() else "does not exist"
        message = f"task.init_from: {file} {problem}. Give a run's folder, or a .safetensors file."
        raise InputError(message, key="task.init_from") from None


def origin_fitted(config: Config) -> dict[str, Any] | None:
    """What that run learnt from its data, where it ran the same built-in task."""
    if config.task.init_from is None:
        return None
    folder = RunFolder(origin_weights(config).parent)
    is_alike = folder.holds_a_run and folder.read_config().task.name == config.task.name
    return folder.read_fitted() if is_alike else None
