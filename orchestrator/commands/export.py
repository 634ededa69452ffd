"""`export`: a run's model as a folder that transformers loads, or its adapter as one that peft loads."""

import tempfile
from pathlib import Path
from typing import Any

import torch

from orchestrator.commands.inference import SavedRun
from orchestrator.errors import InputError
from orchestrator.tasks.builtin import NO_ADAPTER, BuiltInTask
from orchestrator.tasks.casting import cast_parameters


def check_folder(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"--out: {out} is in use. Give a new or empty folder.")


def export(run: SavedRun, out: Path, is_adapter: bool = False, dtype_name: str | None = None) -> None:
    """Write the model or its adapter to `out`, which appears only once it is complete. This modifies `run.model`."""
    task, model, out = run.loaded.task, run.model, out.resolve()
    dtype = getattr(torch, dtype_name or ("float64" if run.config.training.precision == "float64" else "float32"))
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}-", dir=out.parent) as scratch:
        (folder := Path(scratch, "export")).mkdir()
        if not isinstance(task, BuiltInTask):
            (_export_own_adapter if is_adapter else _export_own)(model, folder, dtype)
        elif is_adapter:
            task.export_adapter(model, folder, dtype)
        else:
            task.merge_adapters(model, dtype)
            task.export(cast_parameters(model, dtype), folder)
        for file in folder.glob("*.safetensors"):  # safetensors writes a private file, whatever the umask
            file.chmod(folder.stat().st_mode & 0o666)
        folder.replace(out)


def _export_own(model: Any, folder: Path, dtype: torch.dtype) -> None:
    if not hasattr(model, "save_pretrained"):
        raise InputError(
            f"This run's model, a {type(model).__name__}, is not one that transformers has. "
            "Use orchestrator.load_model(run), or the weights in its model.safetensors."
        )
    if hasattr(model, "merge_and_unload"):
        model = (cast_parameters(model, dtype) if dtype.itemsize > 2 else model).merge_and_unload()
    elif _has_adapters(model):
        raise InputError(
            "This run's model has LoRA layers that from_pretrained would not load. Merge them yourself, in the model "
            "that orchestrator.load_model(run) gives."
        )
    cast_parameters(model, dtype).save_pretrained(folder)


def _export_own_adapter(model: Any, folder: Path, dtype: torch.dtype) -> None:
    if not hasattr(model, "merge_and_unload"):
        injected = "--adapter needs a model from peft.get_peft_model. Use orchestrator.load_model(run) for this one."
        raise InputError(injected if _has_adapters(model) else NO_ADAPTER)
    cast_parameters(model, dtype, only_trained=True).save_pretrained(folder)


def _has_adapters(model: Any) -> bool:
    return any(".lora_" in key for key in model.state_dict())
