"""`export`: a folder that transformers' `from_pretrained` loads."""

import tempfile
from pathlib import Path
from typing import Any

from orchestrator.commands.load import SavedRun
from orchestrator.errors import InputError
from orchestrator.tasks.builtin import BuiltInTask


def check_destination(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"--out: {out} is in use. Give a new or empty folder.")


def export(run: SavedRun, out: Path) -> None:
    """The folder appears only once it is whole."""
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}-", dir=out.parent) as scratch:
        (folder := Path(scratch, "export")).mkdir()
        if isinstance(task := run.opened.task, BuiltInTask):
            task.export(run.model, folder)
        else:
            _export_own(run.model, folder)
        for file in folder.glob("*.safetensors"):  # safetensors writes a private file, whatever the umask
            file.chmod(folder.stat().st_mode & 0o666)
        folder.replace(out)


def _export_own(model: Any, folder: Path) -> None:
    if not hasattr(model, "save_pretrained"):
        raise InputError(
            f"This run's model, a {type(model).__name__}, is not one that transformers has. "
            "Use orchestrator.load_model(run), or the weights in its model.safetensors."
        )
    (model.merge_and_unload() if hasattr(model, "merge_and_unload") else model).save_pretrained(folder)
