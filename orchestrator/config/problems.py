"""Messages for pydantic's validation errors, which name the key and the likely fix."""

import difflib
from collections.abc import Iterator

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from orchestrator.config.fields import settings_of
from orchestrator.config.schema import Config
from orchestrator.registry import task_spec

# What other trainers call our settings.
_OTHER_NAMES = {
    "optimizer.lr": ("learning_rate", "learningrate", "base_lr"),
    "optimizer.schedule": ("scheduler", "lr_scheduler", "lr_scheduler_type", "lr_schedule"),
    "optimizer.warmup": ("warmup_steps", "warmup_epochs", "warmup_ratio"),
    "optimizer.options.weight_decay": ("weight_decay",),
    "optimizer.options.momentum": ("momentum",),
    "optimizer.options.betas": ("betas",),
    "optimizer.options.eps": ("eps",),
    "training.duration": ("epochs", "num_epochs", "max_epochs", "num_train_epochs", "steps", "max_steps"),
    "training.global_batch_size": ("batch_size", "train_batch_size", "batch"),
    "training.per_worker_batch_size": ("per_device_train_batch_size", "per_gpu_batch_size"),
    "training.micro_batch_size": ("gradient_accumulation_steps", "accumulate_grad_batches"),
    "training.micro_batch_tokens": ("max_tokens",),
    "training.drop_last": ("dataloader_drop_last",),
    "optimizer.factor": ("gamma",),
    "training.clip_grad_norm": ("max_grad_norm", "gradient_clip_val", "grad_clip"),
    "training.precision": ("dtype", "mixed_precision", "amp"),
    "evaluation.early_stopping.time_limit": ("max_time",),
    "resources.workers": ("num_workers", "num_gpus", "world_size", "devices"),
    "training.loader_processes": ("dataloader_num_workers", "loader_workers"),
    "training.reproducible": ("deterministic", "full_determinism"),
    "training.compile": ("torch_compile",),
    "data.validation": ("val", "valid"),
    "data.target": ("label",),
    "output": ("output_dir", "out_dir", "out"),
}
_MAX_PROBLEMS = 50
_EXAMPLES = {
    "task.name": "tabular, or file.py:Class",
    "training.duration": "20 epochs",
    "optimizer.scale_lr.from_batch_size": "the global batch at which optimizer.lr was tuned",
}


def describe_problems(error: ValidationError, task_name: str) -> Iterator[tuple[str, str]]:
    """Yield the dotted key and a sentence for each thing that is wrong."""
    details, spec = error.errors()[:_MAX_PROBLEMS], task_spec(task_name)
    keys = [key for key, _ in (*settings_of(Config), *(settings_of(spec.options, "task.options.") if spec else ()))]
    meant = {_likely_key(_key_of(detail, keys), keys) for detail in details if detail["type"] == "extra_forbidden"}
    for detail in details:
        key = _key_of(detail, keys)
        is_only_misspelt = any(key == other or key.startswith(f"{other}.") for other in meant)
        if not (detail["type"] == "missing" and is_only_misspelt):
            yield key, _message(key, detail, keys)


def _key_of(detail: ErrorDetails, keys: list[str]) -> str:
    """The location, less the list positions and union members that pydantic adds below a setting."""
    parts = [str(part) for part in detail["loc"]]
    while detail["type"] != "extra_forbidden" and len(parts) > 1 and ".".join(parts) not in keys:
        parts.pop()
    return ".".join(parts)


def _message(key: str, detail: ErrorDetails, keys: list[str]) -> str:
    match detail["type"]:
        case "extra_forbidden":
            if likely := _likely_key(key, keys):
                nesting = " Write each part on its own indented line." if likely == key else ""
                return f"{key} is not a setting. Did you mean {likely}?{nesting}"
            return f"{key} is not a setting. The choices are {', '.join(_children(key.rpartition('.')[0], keys))}."
        case "missing":
            return f"{key} is missing. Give {_EXAMPLES[key]}." if key in _EXAMPLES else f"{key} is missing."
        case "value_error":
            return f"{key}: {detail['ctx']['error']}"
        case "model_type" | "dict_type":
            settings = f", such as {', '.join(_children(key, keys)[:3])}" if _children(key, keys) else ""
            return f"{key} must hold settings{settings}, not {detail['input']!r}."
    reason = detail["msg"].removeprefix("Input ").split(", ")[0]
    given = "empty" if detail["input"] is None else repr(detail["input"])
    return f"{key} {reason[0].lower()}{reason[1:]}, not {given}."


def _likely_key(key: str, keys: list[str]) -> str | None:
    parent, _, name = key.rpartition(".")
    name = name.lower().replace("-", "_")
    siblings = _children(parent, keys)
    if name in siblings:
        return f"{parent}.{name}".lstrip(".")
    elsewhere = [known for known, names in _OTHER_NAMES.items() if name in names]
    elsewhere += [known for known in keys if known.rpartition(".")[2] == name]
    if elsewhere:
        return max(elsewhere, key=lambda known: known.startswith(parent))
    if close := difflib.get_close_matches(name, siblings, n=1):
        return f"{parent}.{close[0]}".lstrip(".")
    return next(iter(difflib.get_close_matches(key, keys, n=1, cutoff=0.85)), None)


def _children(parent: str, keys: list[str]) -> list[str]:
    return [key.rpartition(".")[2] for key in keys if key.rpartition(".")[0] == parent]
