"""Building the task that a config names, the same way in every process."""

import copy
import gc
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence, ValuesView
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal, TypeVar
from weakref import WeakValueDictionary

import torch

from orchestrator.config.schema import Config
from orchestrator.data.examples import GIVEN, Examples, NamedExamples, are_named_sets
from orchestrator.data.forking import in_loader_process
from orchestrator.data.object_state import snapshot
from orchestrator.data.sampler import derive_seed
from orchestrator.data.seeding import RngState, preserve_rng_state, seed_before_building
from orchestrator.errors import InputError, did_you_mean
from orchestrator.formatting import abbreviated_list
from orchestrator.installation import require
from orchestrator.registry import task_spec
from orchestrator.run_context import Scope
from orchestrator.shards import is_sharded
from orchestrator.task import GlobalBatchTask, Task, defines, forget_stop_request, is_companion
from orchestrator.tasks.builtin import BuiltInTask, DataState
from orchestrator.tasks.casting import cast_weights, never_trained
from orchestrator.tasks.data_changes import check_unchanged, take_inventories
from orchestrator.tasks.model_states import ModelStates
from orchestrator.tasks.pretrained import decline_hub_kernels
from orchestrator.tasks.selection import as_data_state, location_to_evaluate, selection_for
from orchestrator.tasks.stream_records import ShardLengths
from orchestrator.tasks.traces import SavedGlobals
from orchestrator.tasks.user_code import UserCode, user_code_errors
from orchestrator.tasks.weightless import meta_copy, without_weights

Value = TypeVar("Value")

SPLITS = ("train", "validation", "test")
_OF_A_GLOBAL_BATCH_TASK = (GlobalBatchTask.loss, GlobalBatchTask.counts)
_FEW = 256
_BYTES_FOR_A_CHECK, _BYTES_FOR_A_RUN = 1 << 29, 1 << 26  # of the global arrays that are copied to be put back


class LoadedTask:
    """A task with its code imported, which builds its datasets and its model under fixed seeds."""

    def __init__(
        self,
        config: Config,
        folders: Sequence[Path],
        data_state: DataState | None = None,
        *,
        origin: DataState | None = None,
        estimate: bool = False,
        commits: Mapping[str, str] | None = None,
    ) -> None:
        """`data_state` is what the run has stored of its data. `BuiltInTask` explains it and the next two.

        `commits` are those that a new run is to read of data sets on the Hub.
        """
        self.earlier_data_state, self._is_estimate = data_state, estimate
        self._inventories: dict[str, Any] = (data_state or {}).get("files", {})
        self._config, self._seed = config, config.training.seed
        self._splits: dict[str, Examples | None] = {}
        self._validation_size: int | None = None
        self._purpose: Literal["run", "scratch", "trial"] = "run"
        self._snapshots: dict[str, tuple[Any, object]] | None = None  # of what trials share, before its first use
        self._first_globals: SavedGlobals | None = None
        # All copies share these four.
        self.shard_lengths = ShardLengths(config, (data_state or {}).get("streams", {}))
        self._filled_caches: list[Any] = []
        self._model_states = ModelStates()
        self._made: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self.code = UserCode(folders)
        seed_before_building(derive_seed(self._seed, "task"))
        if spec := task_spec(config.task.name):
            require(f"The {config.task.name} task", *spec.requires, key="task.name")
        self._task_class = self.code.find(spec.task_class if spec else config.task.name, "task.name")
        self._after_import = RngState.now()
        self._task: Task | None = None
        self.selection = selection_for(config, data_state, commits, estimate)
        self._data = self.selection.applied_to(config.data)
        if config.task.is_built_in:
            options = config.task.options
            self._task = self._task_class(self._data, options, self._seed, data_state, origin=origin, estimate=estimate)

    @property
    def task(self) -> Task:
        """A user's own is created at its first use, so that it and a scratch copy need not both be in memory."""
        if self._task is None:
            if self._made:  # a cycle may keep an earlier copy's data, and some stores cannot be opened twice
                gc.collect()
                self._made.clear()
            if self._purpose != "scratch":
                self._start_from_first_globals()
            with preserve_rng_state(), Scope(None):
                self._after_import.restore()
                self._task = _construct(self._task_class, copy.deepcopy(self._config.task.options))
            self._made[id(self._task)] = self._task
        return self._task

    def _start_from_first_globals(self) -> None:
        if self._first_globals:
            self._first_globals.restore()
            self._filled_caches += self._first_globals.empty_caches
        self.clear_caches()
        self._first_globals = SavedGlobals(self._task_class, self.code, _BYTES_FOR_A_RUN)

    def clear_caches(self) -> None:
        # What they hold may have been changed, and filling them may draw random numbers.
        while self._filled_caches:
            self._filled_caches.pop().cache_clear()

    @property
    def data_state(self) -> DataState | None:
        if not isinstance(self._task, BuiltInTask):
            return None
        if not (self._inventories or self._is_estimate):
            self._inventories = take_inventories(self._task, self._data)
        return self._task.data_state | {"files": self._inventories} | as_data_state(self.selection)

    def examples(self, split: str) -> Examples | None:
        size = self._validation_size if split == "validation" else None
        if size == 0:
            return None
        if split not in self._splits:
            # Only training starts with this split. `evaluate` may be given held-out data that has been corrected.
            if split == "train" and self.earlier_data_state and isinstance(self.task, BuiltInTask):
                check_unchanged(self.task, self._data, self._inventories)
            self._splits[split] = self._examples(split, lambda task: task.dataset(split))
        examples = self._splits[split]
        return examples.subset(size) if size and examples and len(examples) > size else examples

    @contextmanager
    def scratch(self) -> Iterator["LoadedTask"]:
        """A copy to sample and probe. What is done to it leaves no trace in this one, nor in the user's globals.

        A user's task is created again, and opens its data again, so drop the copy before this one is used.
        If training has loader processes, the copy fetches in forks, since a library may hold a file that it opens.
        """
        if self._config.task.is_built_in:  # those keep no state
            yield self._blank_copy()
            return
        saved = SavedGlobals(self._task_class, self.code, _BYTES_FOR_A_CHECK)
        try:
            yield self._blank_copy()
        finally:
            saved.restore()
            self._filled_caches += saved.empty_caches
            if self._task is not None and self._purpose != "scratch":  # until then, the checks share what is cached
                self.clear_caches()

    def _blank_copy(self) -> "LoadedTask":
        other = copy.copy(self)
        other._purpose, other._snapshots = "scratch", None
        if not self._config.task.is_built_in:
            other._task, other._splits = None, {}
        return other

    def for_another_run(self, config: Config) -> "LoadedTask":
        """A copy for a config that agrees in `task_identity`. It shares the open data unless a run has left a trace."""
        if not config.task.is_built_in:
            if self._snapshots is None or any(snapshot(held) != was for held, was in self._snapshots.values()):
                self._task, self._splits, self._snapshots = None, {}, {}
            forget_stop_request(self.task)
        other = copy.copy(self)
        other._config, other._purpose = config, "trial"
        return other

    @property
    def is_built_in(self) -> bool:
        return self._config.task.is_built_in

    @property
    def has_loader_processes(self) -> bool:
        """Whether they fetch the examples of a user's own task, for which `auto` means none."""
        return not self._config.task.is_built_in and self._config.training.loader_processes not in ("auto", 0)

    def where_examples_are_fetched(self, function: Callable[[], Value]) -> Value:
        """Call a function in a loader process of its own if the run has such processes, and otherwise here."""
        return in_loader_process(function) if self.has_loader_processes else function()

    @property
    def global_batch_size(self) -> int:
        """The largest in the config, in examples. The plan has the exact size."""
        training = self._config.training
        given = training.stages[-1].size if training.stages else training.global_batch_size
        size = training.per_worker_batch_size or given
        assert size is not None and not isinstance(size, list)
        examples = size if isinstance(size, int) else round(size.amount / (self.task.tokens_per_example or 1))
        return examples * ((self._config.resources.max_workers or 1) if training.per_worker_batch_size else 1)

    def with_validation_subset(self, size: int) -> "LoadedTask":
        other = copy.copy(self)
        other._validation_size = size
        return other

    def examples_at(self, location: str) -> Examples:
        if not defines(self.task, "dataset_at"):
            raise InputError(
                f"{type(self.task).__name__} has no dataset_at(path) to read {location} with. "
                f"Add one, or name a split: {', '.join(SPLITS)}."
            )
        location = location_to_evaluate(location, self._config)
        if (examples := self._examples(GIVEN, lambda task: task.dataset_at(location))) is None:
            raise InputError(f"{type(self.task).__name__}.dataset_at returned None for {location}. Return a dataset.")
        return examples

    def _examples(self, split: str, open_with: Callable[[Task], Any]) -> Examples | None:
        if (dataset := self._dataset(open_with)) is None:
            return None
        if self._config.task.is_built_in:
            opened = partial(Examples, self.task, split=split, seed=self._seed)
            if isinstance(dataset, dict):  # a held-out part of each source of a mixture
                return NamedExamples({name: opened(one, name=name) for name, one in dataset.items()})
            return opened(dataset)
        self._watch(split, dataset)
        if split == "train" or not are_named_sets(dataset):
            return self._own_examples(dataset, split, open_with)
        sets = {
            name: self._own_examples(one, split, partial(_open_named, open_with, name), name)
            for name, one in dataset.items()
        }
        if empty := [name for name, one in sets.items() if not (name and one)]:
            raise InputError(f"The {split} set {empty[0]!r} is empty, or has no name. Leave it out of the dict.")
        return NamedExamples(sets)

    def _own_examples(
        self, dataset: Any, split: str, open_with: Callable[[Task], Any], name: str | None = None
    ) -> Examples:
        unused = self._blank_copy()  # through which the examples do not refer back to this copy
        with suppress(TypeError):  # a list has no weak references
            self._made[id(dataset)] = dataset
        return Examples(
            self.task,
            dataset,
            split,
            self._seed,
            global_batch_size=self.global_batch_size,
            forks=self._purpose == "scratch" and self.has_loader_processes,
            # Counting a held-out stream reads it, and so does each evaluation.
            reopen=None if split == "train" else partial(unused._reopen, split, open_with),
            name=name,
            measure=partial(self.shard_lengths.measure, name),
        )

    def _reopen(self, split: str, open_with: Callable[[Task], Any]) -> Any:
        saved = SavedGlobals(self._task_class, self.code, _BYTES_FOR_A_CHECK)
        dataset = self._blank_copy()._dataset(open_with)
        if changed := saved.restore():
            raise InputError(
                f"The {split} stream can be read only once, and a new task that would open it again changes the global "
                f"{abbreviated_list(changed, 3)}. Open the stream's source in __iter__."
            )
        return dataset

    def _watch(self, name: str, held: Any) -> None:
        if self._snapshots is not None and name not in self._snapshots:
            self._snapshots[name] = held, snapshot(held)

    def _dataset(self, open_with: Callable[[Task], Any]) -> Any:
        # One seed for all splits, so that `random_split` inside `dataset` parts the data one way.
        seed_before_building(derive_seed(self._seed, "dataset"))
        with Scope(None):
            return open_with(self.task)

    def model(self, blank: bool = False, is_to_be_sharded: bool = False) -> torch.nn.Module:
        """The model that a plain script gets after `torch.manual_seed(seed)`, with weights cast.

        `blank` says that all its weights are about to be replaced.
        """
        model = self._build(lambda task: task.blank_model() if blank else task.model())
        self._model_states.restore(model)
        if self._purpose != "run" and not self._config.task.is_built_in:
            self._model_states.remember(model, self._purpose == "trial", is_to_be_sharded)
        for companion in self.companions():
            self._cast(companion, is_companion=True)
        return self._cast(model, is_for_any_use=blank)

    def weightless_model(self, real_bytes: int = 0) -> torch.nn.Module:
        """The model with its parameters on the meta device, but for the first `real_bytes`.

        With any of those, it is a copy, since `model()` may return one that the user goes on with.
        """
        self.task  # noqa: B018  what its constructor builds keeps its weights
        with without_weights(real_bytes):
            model = self._build(lambda task: task.weightless_model())
        if real_bytes:
            model = meta_copy(model)
        return self._cast(model)

    def _build(self, of_built_in: Callable[[BuiltInTask], torch.nn.Module]) -> torch.nn.Module:
        self._watch("task", task := self.task)  # only now, since `dataset` may keep what it has read on the task
        seed_before_building(self._seed)
        if isinstance(task, BuiltInTask):
            task.frozen_dtype = getattr(torch, self._config.training.frozen_dtype or "", None)
        model = of_built_in(task) if isinstance(task, BuiltInTask) else task.model()
        if not isinstance(model, torch.nn.Module):
            raise InputError(f"{type(task).__name__}.model must return a torch.nn.Module, not {type(model).__name__}.")
        if any(map(is_sharded, model.parameters())):
            raise InputError(
                f"{type(task).__name__}.model returns a model that is sharded already. Build a new one in each call, "
                "and leave sharding it to training.sharding."
            )
        decline_hub_kernels(model)
        if inside := [name or "the model" for name, module in model.named_modules() if is_companion(module)]:
            raise InputError(
                f"The companion {inside[0]} is a part of the model, with which it would be saved. Keep it on the task "
                "alone, as in self.teacher = orchestrator.companion(teacher)."
            )
        return model

    def _cast(
        self, model: torch.nn.Module, is_companion: bool = False, is_for_any_use: bool = False
    ) -> torch.nn.Module:
        training, task = self._config.training, self._config.task
        if not training.frozen_dtype:
            return cast_weights(model, training.precision)
        later = [pattern for entry in task.unfreeze for pattern in entry.parts]
        frozen = never_trained(model, [] if is_companion else task.freeze, later)
        return cast_weights(model, training.precision, frozen, training.frozen_dtype, is_for_any_use)

    def move_companions(self, device: torch.device) -> None:
        for companion in self.companions():
            companion.to(device)

    def companions(self) -> list[torch.nn.Module]:
        """Those that are attributes of the task, or among the first members of a list or dict that is."""
        held = [one.values() if isinstance(one, dict) else one for one in vars(self.task).values()]
        members = [islice(one, _FEW) if isinstance(one, list | tuple | ValuesView) else [one] for one in held]
        return list(filter(is_companion, chain(*members)))

    def optimizer_class(self) -> type[torch.optim.Optimizer]:
        found = self.code.find(self._config.optimizer.class_name, "optimizer.name")
        if not (isinstance(found, type) and issubclass(found, torch.optim.Optimizer)):
            message = f"optimizer.name: {self._config.optimizer.name} is not a torch.optim.Optimizer class."
            raise InputError(message, key="optimizer.name")
        return found


def _open_named(open_with: Callable[[Task], Any], name: str, task: Task) -> Any:
    return open_with(task)[name]


def task_identity(config: Config) -> object:
    return config.task.model_copy(update={"unfreeze": []}), config.data, config.training.seed, config.optimizer.name


def check_options(function: Callable[..., Any], options: dict[str, Any], key: str, supplied: int = 0) -> None:
    """Refuse keyword arguments that `function` does not take or lacks, beyond its first `supplied`."""
    parameters = list(inspect.signature(function).parameters.values())
    named = [p for p in parameters[supplied:] if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    names = [parameter.name for parameter in named]
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    for name in options:
        if name not in names and not takes_any:
            hint = (
                did_you_mean(name, names)
                or f" It takes {', '.join(n for n in names if n not in options) or 'no others'}."
            )
            raise InputError(f"{key}.{name} is not an option of {function.__name__}.{hint}", key=f"{key}.{name}")
    for parameter in named:
        if parameter.default is parameter.empty and parameter.name not in options:
            raise InputError(f"{key}.{parameter.name} is missing: {function.__name__} needs it.", key=key)
        given = options.get(parameter.name)
        if isinstance(parameter.default, bool) and isinstance(given, str) and given.lower() in ("no", "off", "false"):
            message = f"{key}.{parameter.name}: {given!r} is text, which Python takes for true. Write false, unquoted."
            raise InputError(message, key=f"{key}.{parameter.name}")


def _construct(task_class: Any, options: dict[str, Any]) -> Task:
    if not (isinstance(task_class, type) and issubclass(task_class, Task)):
        name = getattr(task_class, "__name__", task_class)
        raise InputError(f"task.name: {name} must be a subclass of orchestrator.Task.", key="task.name")
    if missing := sorted(task_class.__abstractmethods__):
        raise InputError(f"task.name: {task_class.__name__} must define {' and '.join(missing)}.", key="task.name")
    if issubclass(task_class, GlobalBatchTask) and (task_class.loss, task_class.counts) != _OF_A_GLOBAL_BATCH_TASK:
        raise InputError(
            f"task.name: {task_class.__name__} is a GlobalBatchTask, which trains by embed() and joint_loss() alone. "
            "Remove its loss() and counts(), or list GlobalBatchTask before the base class that has them.",
            key="task.name",
        )
    check_options(task_class, options, "task.options")
    with user_code_errors(f"Creating {task_class.__name__}"):
        try:
            task = task_class(**options)
        except FileExistsError as error:
            error.strerror = "The task is created more than once, so give exist_ok=True. This exists"
            raise
    for name in ("model", "dataset", "loss", "metrics", "optimizer"):
        if name in vars(task):
            raise InputError(
                f"{task_class.__name__} sets self.{name}, which hides its method {name}(). Rename the attribute."
            )
    return task
