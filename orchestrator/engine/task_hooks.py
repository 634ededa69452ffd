"""Calling the hooks that every worker runs between steps: the task's `after_step`, and its callbacks."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, ValuesView
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any, cast

import torch
from torch import Tensor

from orchestrator import compat
from orchestrator.callback import Callback, Run
from orchestrator.data.seeding import seed_from
from orchestrator.engine.logged_values import LoggedValues, add_rows, first_of_each, means_of
from orchestrator.engine.optimizer_sharding import OptimizerSharding
from orchestrator.engine.replicas import checksums_in
from orchestrator.engine.strategy import Strategy
from orchestrator.errors import InputError
from orchestrator.formatting import abbreviated_list
from orchestrator.run_context import Context, Scope
from orchestrator.shards import is_sharded
from orchestrator.store.media import Media
from orchestrator.store.tensor_files import StoredTensor
from orchestrator.store.weights import read_for
from orchestrator.task import Task, defines, hook
from orchestrator.tasks.casting import named_tensors
from orchestrator.tasks.traces import names_in

_SEVERAL = (list, tuple, Iterator, ValuesView)


def listed(returned: Any) -> list[Any]:
    """What a hook returned as one thing, several or None."""
    several = returned.values() if isinstance(returned, Mapping) else returned
    return [] if returned is None else list(several) if isinstance(several, _SEVERAL) else [returned]


def callbacks_of(task: Task) -> list[Callback]:
    """The task's callbacks. There are none if its `callbacks()` returns other things, for a use of its own."""
    given = listed(method()) if (method := hook(task, "callbacks")) else []
    others = [one for one in given if not isinstance(one, Callback)]
    if any(isinstance(one, type) and issubclass(one, Callback) for one in others) or 0 < len(others) < len(given):
        raise InputError(
            f"{type(task).__name__}.callbacks must return instances of Callback, and {others[0]!r} is not."
        )
    return [] if others else given


def names_a_callback(task: Task) -> bool:
    """Whether the code of the task's `callbacks()` has the name of a subclass of `Callback`."""
    classes: list[type] = [Callback]
    for known in classes:
        classes += known.__subclasses__()
    return any(one.__name__ in names_in(cast(Any, hook(task, "callbacks")).__code__) for one in classes)


class TaskHooks:
    """Runs the hooks under seeds that follow the step. They log the same on every rank, so rank 0's calls count."""

    def __init__(
        self,
        task: Task,
        callbacks: list[Callback],
        run: Run,
        seed: int,
        strategy: Strategy,
        sharding: OptimizerSharding,
        keep: Callable[[int, list[Media]], None],
        warn: Callable[[str], None],
    ) -> None:
        self._task, self._run, self._seed, self._keep, self._warn = task, run, seed, keep, warn
        self._strategy, self._sharding, self._world = strategy, sharding, strategy.world
        self._has_after_step, seen = defines(task, "after_step"), Counter[str]()
        self.follow_each_step = self._has_after_step or bool(callbacks)
        self.callbacks: dict[str, Callback] = {}
        """By the names that their states have in a checkpoint."""
        for callback in callbacks:
            seen[name := type(callback).__name__] += 1
            self.callbacks[name if seen[name] == 1 else f"{name} {seen[name]}"] = callback

    def end_step(self, now: Context, is_logged: bool) -> dict[str, Tensor]:
        """Return the total and count of each name that was logged, if the step is."""
        with self._calling(now, "train_", is_logged) as logged:
            if self._has_after_step:
                seed_from(self._seed, "after step", now.step, device=self._world.device)
                self._task.after_step(self._run.model, now.step)
            self._call_all("on_step_end", now)
        return {f"train_{name}": pair for name, pair in logged.sums[0].items()}

    def end_evaluation(self, now: Context, metrics: Mapping[str, float]) -> dict[str, float]:
        """Return the metrics that the callbacks logged, on every rank."""
        with self._calling(now._replace(split="validation"), "val_") as logged:
            self._call_all("on_evaluation_end", now, dict(metrics))
        own = {f"val_{name}": mean for name, mean in means_of(add_rows(logged.rows())).items()}
        return self._world.broadcast_object(own)

    def call(self, name: str, now: Context) -> None:
        """Call a hook that has no row of metrics."""
        with self._calling(now, "train_") as logged:
            self._call_all(name, now)
        if names := sorted(logged.names()):
            self._warn(
                f"{name} logs {abbreviated_list(names)}, which is not kept. Log numbers in on_step_end or "
                "on_evaluation_end."
            )

    def evaluation_weights(self) -> dict[str, Tensor]:
        """The callbacks', under the first name of a weight that has several."""
        given = dict(chain(*(one.evaluation_weights().items() for one in self.callbacks.values())))
        if not given:
            return {}
        model = self._run.model
        own = named_tensors(model)
        if unknown := sorted(given.keys() - own.keys() - model.state_dict().keys()):
            raise InputError(
                f"A callback's evaluation_weights() has {abbreviated_list(unknown, 3)}, which the model lacks. Use its "
                f"own names, such as {next(iter(own))}."
            )
        return {name: value.to(own[name].device, own[name].dtype) for name, value in given.items() if name in own}

    def state_dict(self) -> dict[str, Any]:
        """The callbacks' states, with a warning for any that differs between the ranks. Every rank calls this."""
        states = {name: state for name, one in self.callbacks.items() if (state := one.state_dict())}
        if self.callbacks and self._world.size > 1:
            first, *others = self._world.all_gather_object({name: checksums_in(one) for name, one in states.items()})
            if names := [name for name in self.callbacks if any(one.get(name) != first.get(name) for one in others)]:
                self._warn(
                    f"The state of the callback {abbreviated_list(names)} differs between the workers, and only rank "
                    "0's is saved. If training reads it, the result depends on the workers."
                )
        return states

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        for name, callback in self.callbacks.items():
            if name in states:
                try:
                    live = callback.state_dict()
                except AttributeError:  # on_train_start is yet to make it
                    live = {}
                callback.load_state_dict(compat.placed_like(self._read(states[name], live), live, self._world.device))

    def _read(self, stored: Any, live: Any) -> Any:
        """Of a sharded model, a tensor is sharded if it was saved so, or is so now, or is named after a weight."""
        weights = {name: one for name, one in self._run.model.named_parameters() if is_sharded(one)}
        now = compat.tensors_by_path(live)

        def read(path: Any, value: Any) -> Any:
            was_sharded = isinstance(value, StoredTensor) and value.is_sharded
            like = next(iter(weights.values()), None) if was_sharded else now.get(path)
            named = weights.get(getattr(path[-1], "key", "")) if path else None
            return read_for(
                named if named is not None and named.shape == getattr(value, "shape", None) else like, value
            )

        return compat.map_with_path(read, stored)

    def _call_all(self, name: str, now: Context, *arguments: Any) -> None:
        if self.callbacks:
            seed_from(self._seed, name, now.step, device=self._world.device)
        for callback in self.callbacks.values():
            getattr(callback, name)(self._run, *arguments)

    @contextmanager
    def _calling(self, now: Context, prefix: str, keeps_sums: bool = True) -> Iterator[LoggedValues]:
        logged = LoggedValues(self._world.device, prefix, keeps_sums)
        with Scope(now, logged if self._world.is_rank_zero else None), torch.no_grad(), ExitStack() as guards:
            if self._sharding.is_sharded:
                guards.enter_context(self._strategy.outside_loss())
                guards.enter_context(self._sharding.watching(self._run.optimizers, self._warn))
            yield logged
        if logged.media:
            self._keep(now.step, first_of_each(logged.media.values()))
