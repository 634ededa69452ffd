"""Refusing settings that name a metric or a validation set which the task lacks, or that it would ignore."""

import re
from pathlib import Path

from orchestrator.config.schema import Config
from orchestrator.data.examples import Examples, NamedExamples
from orchestrator.errors import InputError, did_you_mean
from orchestrator.task import GlobalBatchTask, Task, defines, hook
from orchestrator.tasks.builtin import BuiltInTask

_NAMES_LOG = re.compile(r"orchestrator\.log\b|import orchestrator as|from orchestrator import (\([^)]*|.*)(\blog\b|\*)")
_IMPORT = re.compile(r".*import(?: \([^)]*|.*)")


def validation_sets(examples: Examples | None, config: Config) -> dict[str, int]:
    """The size of each named one, after a check of the settings that name them."""
    sets = {name: len(one) for name, one in examples.sets.items()} if isinstance(examples, NamedExamples) else {}
    evaluation, key = config.evaluation, "evaluation.intervals"
    for name in evaluation.intervals:
        if name not in sets:
            offered = f"It has {', '.join(sets)}." if sets else "Return {name: dataset} from dataset('validation')."
            raise InputError(f"{key}: the task has no validation set called {name}. {offered}", key=f"{key}.{name}")
    if sets and evaluation.intervals.keys() == sets.keys():
        raise InputError(f"{key} names every validation set. Leave one to evaluation.every.", key=key)
    if (assumed := evaluation.assumed_set) and assumed not in sets:
        raise InputError(
            f"evaluation.mode: say whether {evaluation.monitor} is better lower (min) or higher (max), since there is "
            f"no validation set called {assumed}.{did_you_mean(assumed, sets)}",
            key="evaluation.monitor",
        )
    return sets


def check_settings_apply(task: Task, config: Config, has_validation: bool) -> None:
    """Refuse settings that this task would leave without effect."""
    if config.task.init_from and isinstance(task, BuiltInTask):
        task.check_can_start_from_other_weights()
    schedule, is_joint = config.optimizer.schedule, isinstance(task, GlobalBatchTask)
    if schedule != "constant" and hook(task, "scheduler"):
        key, problem = "optimizer.schedule", f"{schedule} and the task's scheduler() would both act. Set it to constant"
    elif schedule == "plateau" and not has_validation:
        key, problem = "optimizer.schedule", "plateau watches the validation data. Add some, or choose another"
    elif is_joint and config.training.noise_scale:
        key, problem = "training.noise_scale", "it cannot be measured for a loss over the global batch. Set it to null"
    elif config.evaluation.global_batch_size and not is_joint:
        key, problem = "evaluation.global_batch_size", "only a GlobalBatchTask reads it. Use evaluation.batch_size"
    else:
        return
    raise InputError(f"{key}: {problem}.", key=key)


def check_can_monitor(
    task: Task, config: Config, has_validation: bool, code: dict[Path, Path], sets: dict[str, int]
) -> None:
    monitor, stopping = config.evaluation.monitor, config.evaluation.early_stopping
    if not has_validation:
        if stopping and (stopping.patience or stopping.target is not None):
            raise InputError(
                f"evaluation.early_stopping watches {monitor}, but the task has no validation data. "
                "Add some, or set this to null.",
                key="evaluation.early_stopping",
            )
        return
    if isinstance(task, BuiltInTask):
        prefixes = [f"val_{name}_" for name in sets] or ["val_"]
        names = [prefix + name for prefix in prefixes for name in ("loss", *task.metric_names())]
        offered = ["val_loss", *names] if sets else names
    elif defines(task, "metrics") or defines(task, "counts") or _may_log(task, code):
        return  # the task's own metrics are known only once it has evaluated
    else:
        offered = ["val_loss", *(f"val_{name}_loss" for name in sets)]
    check_monitor(monitor, offered)


def _may_log(task: Task, code: dict[Path, Path]) -> bool:
    """Whether `orchestrator.log` is named in the task's modules, or in any of the user's that those import."""
    names, unread = {part for kind in type(task).__mro__ for part in kind.__module__.split(".")}, dict(code)
    while found := [path for path in unread if {path.stem, path.parent.name} & {name.lstrip("_") for name in names}]:
        for source in (unread.pop(path).read_text(errors="replace") for path in found):
            if _NAMES_LOG.search(source):
                return True
            names.update(re.findall(r"\w+", " ".join(_IMPORT.findall(source))))
    return len(unread) == len(code)  # its source was not found


def check_monitor(monitor: str, offered: list[str]) -> None:
    if monitor not in offered:
        raise InputError(
            f"evaluation.monitor: the task does not report {monitor}, only {', '.join(offered)}."
            + did_you_mean(monitor, offered),
            key="evaluation.monitor",
        )
