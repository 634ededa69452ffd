"""The earlier run or weights file that `task.init_from` names."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from orchestrator.config.huggingface import LoraOptions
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
    if not folder.holds_a_run or (earlier := folder.read_config()).task.name != config.task.name:
        return None
    if config.task.name == "huggingface":
        was, now = ((one.task.options["lora"] or LoraOptions().model_dump())["alpha"] for one in (earlier, config))
        if was != now and earlier.task.options["method"] == "lora":
            message = (
                f"task.init_from: that run's adapters were learnt with lora.alpha {was:g}. Keep it, or export them."
            )
            raise InputError(message, key="task.init_from")
    return folder.read_fitted()


def check_same_heads(config: Config, fitted: dict[str, Any] | None) -> None:
    """GPT-2's weights fit a model with any number of heads, and mean something with only one."""
    if config.task.init_from is None or (ours := _heads(fitted or {})) is None:
        return
    folder = RunFolder(origin_weights(config).parent)
    exported = folder.path / "config.json"
    stored = {"config": {exported.name: exported.read_text(encoding="utf-8")}} if exported.exists() else {}
    if (theirs := _heads(folder.read_fitted() or stored)) not in (None, ours):
        message = f"task.init_from: those weights are for {theirs} attention heads, and this model has {ours}."
        raise InputError(f"{message} Give it {theirs}.", key="task.init_from")


def _heads(fitted: dict[str, Any]) -> Any:
    """Of the language-model task's model, or of a Hugging Face GPT-2."""
    if "shape" in fitted:
        return fitted["shape"].get("heads")
    return json.loads((fitted.get("config") or {}).get("config.json", "{}")).get("n_head")
