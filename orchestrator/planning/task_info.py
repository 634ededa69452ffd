"""What the driver learns from a task before any worker starts. It builds no model."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from orchestrator.config.loading import source_folders
from orchestrator.config.schema import Config
from orchestrator.data.examples import NeedsLargerBatch
from orchestrator.data.mixture import Mixture
from orchestrator.data.sampler import Indices
from orchestrator.data.shard_source import ShardSource
from orchestrator.errors import InputError
from orchestrator.maths.schedules import ScalingRule
from orchestrator.planning.data_checks import cast_warnings, same_input_warnings, state_warnings, stream_warnings
from orchestrator.planning.init_from import check_same_heads, origin_data_state
from orchestrator.planning.samples import check_samples
from orchestrator.planning.task_settings import check_can_monitor, check_settings_apply, validation_sets
from orchestrator.task import HOOKS, GlobalBatchTask, Task, defines, hook
from orchestrator.tasks.builtin import BuiltInTask, traits_of
from orchestrator.tasks.loading import SPLITS, LoadedTask, check_options
from orchestrator.tasks.selection import selection_warnings
from orchestrator.tasks.traces import names_in
from orchestrator.tasks.user_code import import_root_of, user_code_errors

_FIRST_EXAMPLES, _SPREAD_EXAMPLES, _SOME_LENGTHS = 2, 8, 1 << 14
_NEAR_MISSES = {
    "collate_fn": "collate",
    "metric": "metrics",
    "compute_metrics": "metrics",
    "configure_optimizers": "optimizer",
}


@dataclass(frozen=True)
class Shards:
    """How a `ShardedStream` for training is divided and read."""

    number: int
    lanes: int
    are_counted: bool


@dataclass(frozen=True)
class TaskInfo:
    """The facts about a task and its data that a plan and the workers need."""

    sizes: dict[str, int]
    """The examples in each split; 0 where there is none, and `ENDLESS` for a stream with no length."""
    is_stream: bool
    uses_all_parameters: bool
    tokens_per_example: int | None
    is_sgd: bool
    has_own_optimizer: bool
    description: list[str]
    warnings: list[str]
    data_state: dict[str, Any] | None
    """What a built-in task learnt from its data, or a sample of the examples of a user's own."""
    folders: list[Path]
    """What a worker must put on `sys.path` to import the task."""
    code: dict[Path, Path]
    some_lengths: Indices | None = None
    """The lengths of training examples drawn at random, if the task knows them."""
    groups_by_length: bool = False
    state_warnings: list[str] = field(default_factory=list)
    """Those that apply only on several workers or after a resume. With loader processes they are in `warnings`."""
    longest: int = 0
    """The length of the longest training example, if the task knows it."""
    has_joint_loss: bool = False
    has_scheduler: bool = False
    has_callbacks: bool = False
    is_weighted: bool = False
    validation_sets: dict[str, int] = field(default_factory=dict)
    """The examples in each, where they have names."""
    mean_tokens: float | None = None
    packs: bool = False
    shards: Shards | None = None
    data_changes: list[str] = field(default_factory=list)
    """The `warnings` that say how the data of a user's own task differs from that of the last start."""

    @property
    def tokens_for_durations(self) -> float | None:
        """The tokens that one example counts for."""
        return self.tokens_per_example or self.mean_tokens

    @property
    def usual_scaling_rule(self) -> ScalingRule:
        """How this optimizer's learning rate usually follows the batch size."""
        return "linear" if self.is_sgd else "sqrt"


def load_new_task(config: Config, estimate: bool = False, commits: Mapping[str, str] | None = None) -> LoadedTask:
    """Load the task of a run that starts afresh. Only `plan` can make do with an `estimate` of the data."""
    origin = origin_data_state(config)
    loaded = LoadedTask(config, source_folders(config), origin=origin, estimate=estimate, commits=commits)
    check_same_heads(config, loaded.data_state)
    return loaded


def inspect_task(loaded: LoadedTask, config: Config) -> TaskInfo:
    """Open each split and fetch a batch, so that what would fail on a worker is refused here."""
    with loaded.scratch() as scratch:
        return _inspect(scratch, config)


def _inspect(loaded: LoadedTask, config: Config) -> TaskInfo:
    task, sizes = loaded.task, {}
    for split in SPLITS:
        with user_code_errors(f"{type(task).__name__}.dataset({split!r})"):
            sizes[split] = len(loaded.examples(split) or ())
    data_warnings, of_state = loaded.where_examples_are_fetched(partial(_sample, loaded, config))
    if not (train := loaded.examples("train")):
        raise InputError(f"{type(task).__name__}.dataset('train') has no examples.")
    optimizer_class = loaded.optimizer_class()
    _check_optimizer(optimizer_class, config)

    names = [config.task.name, config.optimizer.name]
    roots = [root for root in map(import_root_of, names) if root is not None]
    code = loaded.code.files(names)
    sets = validation_sets(loaded.examples("validation"), config)
    check_can_monitor(task, config, sizes["validation"] > 0, code, sets)
    check_settings_apply(task, config, sizes["validation"] > 0)
    data_changes: list[str] = []
    if isinstance(task, BuiltInTask):
        data_state, warnings = loaded.data_state, selection_warnings(loaded.selection, config) + task.warnings()
    else:
        data_state, data_changes = loaded.where_examples_are_fetched(partial(check_samples, loaded, config, code))
        warnings = [*data_changes, *data_warnings, *_own_task_warnings(task, config)]
    with user_code_errors(f"{type(task).__name__}.example_lengths"):
        lengths = train.lengths
    with user_code_errors(f"{type(task).__name__}.example_weights"):
        weights = train.weights
    return TaskInfo(
        sizes=sizes,
        is_stream=train.is_stream,
        uses_all_parameters=isinstance(task, BuiltInTask) and task.uses_all_parameters,
        tokens_per_example=task.tokens_per_example,
        is_sgd=issubclass(optimizer_class, torch.optim.SGD),
        has_own_optimizer=defines(task, "optimizer") and not isinstance(task, BuiltInTask),
        description=loaded.selection.description + task.describe() if isinstance(task, BuiltInTask) else [],
        warnings=warnings,
        data_state=data_state,
        folders=[*loaded.code.folders, *roots],
        code=code,
        some_lengths=None if lengths is None else _some_of(lengths, train.dataset),
        groups_by_length=_groups_by_length(task, config, has_lengths=lengths is not None),
        state_warnings=of_state,
        longest=0 if lengths is None else int(lengths.max()),
        has_joint_loss=isinstance(task, GlobalBatchTask),
        has_scheduler=hook(task, "scheduler") is not None,
        has_callbacks=hook(task, "callbacks") is not None,
        is_weighted=weights is not None,
        validation_sets=sets,
        mean_tokens=traits_of(task).mean_tokens(),
        packs=traits_of(task).packs,
        shards=_shards(train.sharded.source, config) if train.sharded else None,
        data_changes=data_changes,
    )


def _shards(source: ShardSource, config: Config) -> Shards:
    stream = source.stream
    return Shards(len(stream.shards), source.lanes(config.training.shuffle), source.lengths != stream.lengths)


def _some_of(lengths: Indices, dataset: Any) -> Indices:
    if isinstance(dataset, Mixture):
        return lengths[dataset.sampler(seed=0, shuffle=True).indices(0, 0, _SOME_LENGTHS)]
    return np.random.default_rng(0).choice(lengths, _SOME_LENGTHS)


def _sample(loaded: LoadedTask, config: Config) -> tuple[list[str], list[str]]:
    """Refuse examples that cannot be fetched. Return `TaskInfo.warnings` and `state_warnings` about a user's own."""
    # Examples of unequal shapes need no `collate` where they are taken one at a time.
    is_one_by_one = 1 in (loaded.global_batch_size, config.training.micro_batch_size)
    batches = {}
    for split in SPLITS:
        if examples := loaded.examples(split):
            is_single = is_one_by_one or (split != "train" and config.evaluation.batch_size == 1)
            with user_code_errors(f"Fetching and collating the first {split} examples"), suppress(NeedsLargerBatch):
                batches[split] = examples.batch(np.arange(min(len(examples), 1 if is_single else _FIRST_EXAMPLES)), 0)
    if config.task.is_built_in or not (train := loaded.examples("train")):
        return [], []
    wanted = 1 if is_one_by_one else _SPREAD_EXAMPLES if "train" in batches else loaded.global_batch_size
    size = min(len(train), wanted)
    indices = np.arange(size) * (1 if train.is_stream else len(train) // size)
    warnings = same_input_warnings(batches)
    if config.training.precision != "float64":
        warnings += cast_warnings(train, indices)
    of_state = stream_warnings(loaded, indices) if train.is_stream else state_warnings(loaded, train, indices)
    if of_state and config.training.reproducible:
        raise InputError(f"training.reproducible cannot hold. {of_state[0]}", key="training.reproducible")
    return (warnings + of_state, []) if train.is_stream or loaded.has_loader_processes else (warnings, of_state)


def _groups_by_length(task: Task, config: Config, has_lengths: bool) -> bool:
    asked, key = config.training.group_by_length, "training.group_by_length"
    if config.training.micro_batch_tokens:
        if not asked:
            raise InputError(f"{key}: training.micro_batch_tokens groups by length. Set this to auto.", key=key)
        asked, key = True, "training.micro_batch_tokens"
    if asked == "auto":
        return has_lengths and not (isinstance(task, BuiltInTask) and (task.packs or task.has_dropout()))
    if asked and not has_lengths:
        raise InputError(
            f"{key} needs the huggingface task, or a task with example_lengths(dataset) whose training set is no "
            "stream. Leave it out.",
            key=key,
        )
    return asked


def _own_task_warnings(task: Task, config: Config) -> list[str]:
    warnings = []
    for given, meant in _NEAR_MISSES.items():
        if hasattr(task, given) and not defines(task, meant):
            warnings.append(f"{type(task).__name__}.{given} is never called for you. Did you mean {meant}?")
    methods = [one for kind in type(task).__mro__ for one in vars(kind).values() if inspect.isfunction(one)]
    named = {name for method in methods for name in names_in(method.__code__)}
    for name, parameters in HOOKS.items():
        if inspect.isfunction(inspect.getattr_static(task, name, None)) and not (hook(task, name) or name in named):
            wanted = ", ".join(["self", *parameters])
            warnings.append(f"{type(task).__name__}.{name} is never called for you. Did you mean {name}({wanted})?")
    if config.data.train:
        warnings.append("Only built-in tasks read the data section. Give your task its paths in task.options.")
    return warnings


def check_needs_no_closure(optimizer_class: type[torch.optim.Optimizer], source: str, key: str | None = None) -> None:
    closure = inspect.signature(optimizer_class.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise InputError(
            f"{source}: {optimizer_class.__name__} evaluates the loss again within a step, which is not "
            "supported. Choose an optimizer whose step() needs no closure.",
            key=key,
        )


def _check_optimizer(optimizer_class: type[torch.optim.Optimizer], config: Config) -> None:
    check_needs_no_closure(optimizer_class, "optimizer.name", key="optimizer.name")
    options = {"lr": config.optimizer.lr, **config.optimizer.options}
    if config.optimizer.name == "muon" and "betas" in options:
        with user_code_errors("optimizer.options: creating AdamW", "optimizer.options"):
            torch.optim.AdamW([torch.nn.Parameter(torch.zeros(2))], betas=options.pop("betas"))
    check_options(optimizer_class, options, "optimizer.options", supplied=1)
    if config.optimizer.options:  # otherwise spare the seconds that torch's first optimizer takes to import
        with user_code_errors(f"optimizer.options: creating {optimizer_class.__name__}", "optimizer.options"):
            optimizer_class([torch.nn.Parameter(torch.zeros(2, 2))], **options)
