"""The configs that a search makes from the user's: those of its whole runs, and the one that it recommends."""

from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from orchestrator.config.durations import Duration, parse_duration
from orchestrator.config.loading import flatten, replace_settings, source_folders
from orchestrator.config.schema import Config
from orchestrator.errors import InputError
from orchestrator.maths.schedules import EXPONENTS
from orchestrator.planning.devices import Devices
from orchestrator.planning.plan import in_examples, resolve
from orchestrator.planning.task_info import TaskInfo, inspect_task, load_new_task
from orchestrator.reporting.console import suppress_stdout
from orchestrator.store.records import Plan
from orchestrator.store.search_folder import SearchFolder
from orchestrator.tasks.builtin import DataState
from orchestrator.tasks.loading import LoadedTask, task_identity
from orchestrator.tasks.selection import stored_selection

Settings = dict[str, Any]

SIZE, LR = "training.global_batch_size", "optimizer.lr"

_VALIDATION_EXAMPLES, _VALIDATION_TOKENS = 2048, 32_768  # the least that a large split is cut to
_LENGTHS = ("training.duration", "optimizer.warmup", "optimizer.decay", "evaluation.every", "evaluation.intervals.")
_NOT_VARIED = ("output", "resources", "checkpoints", "tune", "tracking", "evaluation.monitor", "evaluation.mode")


def check_may_vary(key: str, section: str) -> None:
    if any(f"{key}.".startswith(f"{other}.") for other in _NOT_VARIED):
        raise InputError(f"{section}: {key} cannot be searched. Remove it.", key=f"{section}.{key}")


def check_has_validation(config: Config, plan: Plan) -> None:
    if not plan.validation_examples:
        raise InputError(f"A search compares {config.evaluation.monitor}, but the task has no validation data.")


def check_first_guess(plan: Plan) -> None:
    if not plan.lr:
        raise InputError("optimizer.lr is 0. Give a first guess for the search to start from.", key=LR)


def lr_exponent(plan: Plan, info: TaskInfo) -> float:
    """The power of the batch size that the learning rate should go with, by the config's rule or the optimizer's."""
    return EXPONENTS[plan.scaling_rule or info.usual_scaling_rule]


def with_settings(config: Config, settings: Settings) -> Config:
    """The config with these settings. A batch size of either kind takes the place of the other."""
    kinds = (SIZE, "training.per_worker_batch_size")
    return replace_settings(
        config, (dict.fromkeys(kinds) if any(kind in settings for kind in kinds) else {}) | settings
    )


def lengths_in_examples(config: Config, plan: Plan) -> Settings:
    """The settings whose meaning follows the batch size, as the examples that they mean at the config's own."""

    def converted(length: Duration) -> str:
        is_in_steps = length.unit == "steps"
        return f"{plan.batching.examples_after(int(length.amount))} examples" if is_in_steps else str(length)

    given = flatten(config.model_dump())
    steps = [key for key in given if key.startswith(_LENGTHS) and "step" in str(given[key])]
    settings: Settings = {key: converted(parse_duration(given[key], ("steps",), allow_zero=True)) for key in steps}
    return settings | timed_settings(config, converted) | same_validation_loss(plan)


def timed_settings(config: Config, convert: Callable[[Duration], str]) -> Settings:
    """The lists of durations that the config has, with each one converted."""
    lists = {
        "optimizer.milestones": list(map(convert, config.optimizer.milestones or ())),
        "task.unfreeze": [{"after": convert(one.after), "parts": one.parts} for one in config.task.unfreeze],
    }
    return {key: value for key, value in lists.items() if value}


def same_validation_loss(plan: Plan) -> Settings:
    """A loss over the global batch has other values at another size, so all trials are evaluated at the config's."""
    return {"evaluation.global_batch_size": plan.joint_batch_size} if plan.joint_batch_size else {}


def listed_sizes(config: Config, info: TaskInfo) -> list[int] | None:
    """`tune.batch_sizes` in examples, smallest first."""
    if config.tune.batch_sizes is None:
        return None
    sizes = sorted({in_examples(size, info, "tune.batch_sizes") for size in config.tune.batch_sizes})
    if sizes[-1] > (maximum := info.sizes["train"]):
        message = f"tune.batch_sizes: {sizes[-1]:,} is more than the {maximum:,} training examples. Remove it."
        raise InputError(message, key="tune.batch_sizes")
    return sizes


def validation_sample(plan: Plan, trial_examples: int) -> int:
    """On how many validation examples to score short trials, which would otherwise spend their time on that."""
    least = _VALIDATION_TOKENS // plan.tokens_per_example if plan.tokens_per_example else _VALIDATION_EXAMPLES
    return min(plan.validation_examples, max(trial_examples // 12, least, 1))


def size_and_lr(config: Config, plan: Plan, size: int | None, lr: float) -> Settings:
    """The settings that give this peak learning rate, whatever `scale_lr` says. None keeps the batch size."""
    settings: Settings = {LR: lr} if size is None else {SIZE: size, LR: lr}
    if config.optimizer.scale_lr and config.optimizer.scale_lr.from_batch_size:
        settings["optimizer.scale_lr.from_batch_size"] = min(size or plan.global_batch_size, plan.train_examples)
    return settings


def recommended_config(config: Config, plan: Plan, size: int | None, lr: float) -> Config:
    lengths = {} if size is None else lengths_in_examples(config, plan)
    output = str(SearchFolder(config.output).best_run)
    return with_settings(config, size_and_lr(config, plan, size, lr) | lengths | {"output": output})


def inspect_with(config: Config, data_state: DataState | None, commits: Mapping[str, str] | None = None) -> TaskInfo:
    """Load and inspect the config's task, without its prints.

    With the `data_state` that an earlier start has stored, the task notices data that has changed since.
    """
    with suppress_stdout():
        if data_state:
            return inspect_task(LoadedTask(config, source_folders(config), data_state), config)
        return inspect_task(load_new_task(config, commits=commits), config)


class TrialConfigs:
    """Makes the config of each whole run from its settings."""

    def __init__(
        self, config: Config, example: Settings, devices: Devices, design: dict[str, Any], data_state: DataState | None
    ) -> None:
        """`example` is a trial's settings. `design` and `data_state` are what an earlier start kept, if any."""
        self._config, self._devices = config, replace(devices, workers=design.get("workers", devices.workers))
        # A search that was begun with the run's micro-batch fixed in every trial goes on so.
        self._fixes_micro_batch = bool(design) and "goal" not in design
        # The task may need an option that only the search gives, and so also refuses one that it lacks.
        given = flatten(config.model_dump())
        whole = replace_settings(config, {key: value for key, value in example.items() if key not in given})
        self.first_info = info = inspect_with(whole, data_state)
        self._inspected = [(task_identity(whole), info)]
        self.plan = resolve(whole, info, self._devices)
        if design and design["sizes"] != info.sizes:
            raise InputError("The data has changed since this search began. Start again with --restart.")
        self.design = design or {"goal": "model", "workers": self._devices.workers, "sizes": info.sizes}

    def of(self, settings: Settings, output: str) -> Config:
        """The config, with the global batch of the run itself, on however many workers the trial runs."""
        is_resized = any(key.endswith("batch_size") for key in settings)
        lengths = lengths_in_examples(self._config, self.plan) if is_resized else {}
        config = with_settings(self._config, {"output": output, "tune": {}} | lengths | settings)
        plan = resolve(config, self.info(config), self._devices)
        size = {SIZE: plan.global_batch_size} if config.training.per_worker_batch_size else {}
        micro_batch = {"training.micro_batch_size": plan.micro_batch_size} if self._fixes_micro_batch else {}
        return with_settings(config, size | micro_batch)

    def info(self, config: Config) -> TaskInfo:
        identity = task_identity(config)
        if not any(known == identity for known, _ in self._inspected):
            # All trials read one commit of a data set on the Hub, though its branch may move meanwhile.
            pinned = (stored_selection(info.data_state).commits for _, info in self._inspected)
            self._inspected.append((identity, inspect_with(config, None, ChainMap(*pinned))))
        return next(info for known, info in self._inspected if known == identity)
