"""Access to transformers for the built-in tasks, and the one place that uses its private names."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError
from orchestrator.installation import require

Files = dict[str, str]
"""The text of each file that `save_pretrained` wrote, by its path. A run stores these, so it needs no hub."""


def import_transformers(feature: str, key: str | None = None) -> Any:
    """Import transformers, without the progress bars and advice that every worker would repeat."""
    require(feature, "transformers", key=key)
    import transformers

    transformers.utils.logging.set_verbosity_error()
    transformers.utils.logging.disable_progress_bar()
    return transformers


@contextmanager
def fetching(name: str, key: str) -> Iterator[None]:
    """Report a model or tokenizer that cannot be had as bad input in the setting `key`."""
    if name.startswith("/") and not Path(name).is_dir():
        raise InputError(f"{key}: there is no folder {name}.", key=key)
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        message = f"{key}: cannot load {name}: {reason}. Give a name on the Hugging Face Hub, or a saved folder."
        raise InputError(message, key=key) from None


def as_files(saveable: Any) -> Files:
    """The files that a tokenizer, processor or model config saves."""
    with tempfile.TemporaryDirectory() as folder:
        saveable.save_pretrained(folder)
        # Beside tokenizer.json, a SentencePiece model says nothing more.
        paths = [path for path in sorted(Path(folder).rglob("*")) if path.suffix in (".json", ".jinja", ".txt")]
        return {str(path.relative_to(folder)): path.read_text(encoding="utf-8") for path in paths}


def from_files(auto_class: Any, files: Files) -> Any:
    """Load what `as_files` saved."""
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            if not (path := Path(folder, name).resolve()).is_relative_to(Path(folder).resolve()):
                raise InputError(f"The run's task.json is damaged: it names the file {name}.")
            path.parent.mkdir(exist_ok=True)
            path.write_text(text, encoding="utf-8")
        return auto_class.from_pretrained(folder, trust_remote_code=False)


def decline_hub_kernels(model: Any) -> None:
    """Keep a task's own transformers model on torch's kernels, unless the user has asked for the Hub's.

    By default it would download them at its first change of mode on a GPU, which is in the middle of a run.
    """
    if "USE_HUB_KERNELS" not in os.environ:
        for part in _using_hub_kernels(model):
            if part.kernel_config is None:
                part.use_kernels = False


def pick_hub_kernels(model: Any) -> None:
    """Fetch any Hub kernels now that the model is on its device, so that every step uses the same ones."""
    for part in _using_hub_kernels(model):
        part.set_use_kernels(True, part.kernel_config)


def _using_hub_kernels(model: Any) -> list[Any]:
    pretrained = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return [part for part in model.modules() if isinstance(part, pretrained) and getattr(part, "use_kernels", False)]


def uses_sdpa(config: Any) -> bool:
    """Whether a model's attention is torch's `scaled_dot_product_attention`. False where transformers does not say."""
    return getattr(config, "_attn_implementation", None) == "sdpa"


def portable_generation_config(settings: dict[str, Any]) -> dict[str, Any]:
    """Generation settings without the key that would make transformers go by config.json and its stop tokens."""
    return {name: value for name, value in settings.items() if name != "_from_model_config"}
