"""Setting each step's learning rates, by the config and any schedulers, and noticing when something else sets them."""

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, cast

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from orchestrator import compat
from orchestrator.config.schema import DEFAULT_FACTOR, DEFAULT_PATIENCE, Config
from orchestrator.engine.distributed import World
from orchestrator.engine.notices import Notices
from orchestrator.engine.optimizer import OptimizerContainer
from orchestrator.engine.task_hooks import listed
from orchestrator.errors import InputError
from orchestrator.store.records import Plan
from orchestrator.task import Task, hook

_WAY_OUT = (
    "Return a scheduler from the task's scheduler(self, optimizer, total_steps), which is stepped and saved for you, "
    "or set optimizer.warmup and optimizer.schedule in the config."
)
_WITHOUT_DECAY_STEPS = ("step", "plateau", "onecycle")


class LearningRates:
    """Each group's learning rate is its peak times the config's factor. A group with none chooses its own.

    Schedulers change the peaks, and never see the factor. So a warm-up in the config goes with any of them.
    """

    def __init__(
        self, optimizers: OptimizerContainer, task: Task, config: Config, plan: Plan, notices: Notices
    ) -> None:
        self._optimizers, self._task, self._config, self._plan, self._notices = optimizers, task, config, plan, notices
        self._peaks = self._last = [_number(group.get("initial_lr", group.get("lr"))) for group in optimizers.groups]
        is_scheduled = plan.warmup_steps or plan.decay_steps or config.optimizer.schedule in _WITHOUT_DECAY_STEPS
        if None in self._peaks and (is_scheduled or (plan.stages and plan.scaling_rule)):
            raise InputError(
                "The task's optimizer has no learning rate for the warm-up, schedule or stages to scale. Give it the "
                "lr that optimizer() is given, or remove those settings. Adafactor also needs relative_step=False.",
                key="optimizer.warmup" if plan.warmup_steps else "optimizer.schedule",
            )
        given = [
            number for number, peak in enumerate(self._peaks) if peak and math.isclose(peak, plan.lr, rel_tol=1e-6)
        ]
        self._logged = given[0] if given else 0
        if plan.lr and not given:
            own = (
                "none, and chooses its own"
                if self._peaks[0] is None
                else f"{self._peaks[0]:.4g} at first, and is logged"
            )
            notices.note(f"No parameter group has the plan's learning rate of {plan.lr:.4g}. The first has {own}.")
        self._schedulers: list[LRScheduler] = []
        self._set: list[float | None] = []

    def start_schedulers(self, total_steps: int, follows_the_tasks: bool) -> None:
        self._total_steps, make = total_steps, hook(self._task, "scheduler")
        self._as_built = list(map(_settings, self._optimizers.groups))
        if make and not follows_the_tasks:
            make = None
            self._write(self._peaks)  # which undoes a scheduler that optimizer() has built
        for optimizer in self._optimizers.optimizers:
            if make:
                self._schedulers += [self._checked(one, optimizer) for one in listed(make(optimizer, total_steps))]
            if not any(one.optimizer is optimizer for one in self._schedulers):
                _check_has_no_scheduler(optimizer)
            if self._config.optimizer.schedule == "plateau":
                self._schedulers.append(self._plateau(optimizer))
        if self._schedulers:  # they are stepped after a step that is skipped, too
            warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step", module=__name__)
        self._peaks = self._read()
        # One that lowers the learning rate only after hours is noticed as soon as it is stepped.
        attributes = compat.leaves_by_path(vars(self._task)).values()
        self._watched = [*self._schedulers, *(one for one in attributes if isinstance(one, LRScheduler))]
        self.accept_current()

    def _plateau(self, optimizer: Optimizer) -> ReduceLROnPlateau:
        settings, mode = self._config.optimizer, self._mode
        patience = DEFAULT_PATIENCE if settings.patience is None else settings.patience
        floors = [float(group["lr"]) * settings.final_lr_ratio for group in optimizer.param_groups]
        return ReduceLROnPlateau(optimizer, mode, settings.factor or DEFAULT_FACTOR, patience, min_lr=floors)

    @property
    def _mode(self) -> Literal["min", "max"]:
        return "max" if self._config.evaluation.maximises else "min"

    def _checked(self, scheduler: object, optimizer: Optimizer) -> LRScheduler:
        call, monitor = f"{type(self._task).__name__}.scheduler", self._config.evaluation.monitor
        if not isinstance(scheduler, LRScheduler):
            raise InputError(
                f"{call} must return a torch.optim.lr_scheduler.LRScheduler, a list of them or None, not a "
                f"{type(scheduler).__name__}. LambdaLR takes any function of the step."
            )
        if scheduler.optimizer is not optimizer:
            raise InputError(f"{call} is called for each optimizer. Return a scheduler of the one that it is given.")
        if isinstance(scheduler, ReduceLROnPlateau) and not self._plan.validation_examples:
            raise InputError(f"{call}'s ReduceLROnPlateau is given {monitor}, but the task has no validation data.")
        if isinstance(scheduler, ReduceLROnPlateau) and scheduler.mode != self._mode:
            raise InputError(
                f"{call}'s ReduceLROnPlateau is given {monitor}, so it needs mode={self._mode!r}. Pass that, or set "
                "evaluation.monitor to what it should watch."
            )
        return scheduler

    def step_schedulers(self, monitored: float | None = None) -> None:
        """Step the schedulers after a step or, given the monitored value, the plateau ones after an evaluation."""
        due = self._schedulers and [one for one in self._schedulers if _is_plateau(one) == (monitored is not None)]
        if not due:
            return
        self._write(self._peaks)
        for scheduler in due:
            cast(Any, scheduler).step(*([] if monitored is None else [monitored]))
        self._peaks = self._read()
        self._write(self._peaks)  # as floats, since a checkpoint cannot hold NumPy's
        self.accept_current()

    def state_dict(self) -> dict[str, Any]:
        states = [scheduler.state_dict() for scheduler in self._schedulers]
        return {"states": states, "peaks": self._peaks, "total_steps": self._total_steps} if states else {}

    @contextmanager
    def resuming(self, state: dict[str, Any] | None, step: int) -> Iterator[None]:
        """The context in which the optimizers load their state.

        Schedulers that were made for another length, or that the checkpoint lacks, are stepped up to here instead.
        """
        saved = state["states"] if state and len(state["states"]) == len(self._schedulers) else None
        has_history = any(map(_is_plateau, self._schedulers))
        if state and saved and (has_history or state["total_steps"] == self._total_steps):
            yield
            for scheduler, own in zip(self._schedulers, saved, strict=True):
                scheduler.load_state_dict(own)
            self._peaks = state["peaks"]
        elif self._schedulers:
            for _ in range(step):
                self.step_schedulers()
            # Only what they have set, since an optimizer may keep state of its own in its groups.
            pairs = zip(self._optimizers.groups, self._as_built, strict=True)
            settings = [
                {key: group[key] for key, now in _settings(group).items() if was.get(key) != now}
                for group, was in pairs
            ]
            yield
            for group, own in zip(self._optimizers.groups, settings, strict=True):
                group.update(own)
        else:
            yield
        self.accept_current()

    def set(self, factor: float) -> None:
        self.check_untouched()
        self._set = [None if peak is None else peak * factor for peak in self._peaks]
        self._write(self._set)

    def _write(self, learning_rates: list[float | None]) -> None:
        for group, lr in zip(self._optimizers.groups, learning_rates, strict=True):
            if lr is not None:
                group["lr"] = lr

    def used(self) -> float:
        """The learning rate to log for the step that the optimizers have just taken, or NaN where there is none."""
        self._last = self._read()
        pairs = zip(self._set, self._last, strict=True)
        if self._set != self._last and any(ours is not None and ours != now for ours, now in pairs):
            self._notices.warn(
                "The optimizer, or a hook on it, changes the learning rate within a step. That one is used and "
                "logged, and the next step starts from the config's schedule again."
            )
        return math.nan if (lr := self._last[self._logged]) is None else lr

    def of_groups(self, phases: Mapping[str | None, list[Optimizer]]) -> dict[str, float]:
        """The learning rate that each group has just used, by its "name", or else its phase and its number."""
        if len(self._last) == 1 or (self._config.task.is_built_in and len(set(self._last)) == 1):
            return {}
        names = []
        for optimizer in self._optimizers.optimizers:
            phase, own = next((name, own) for name, own in phases.items() if optimizer in own)
            groups = [group for one in own for group in one.param_groups]
            for group in optimizer.param_groups:
                number = next(number for number, other in enumerate(groups) if other is group)
                names.append(group.get("name") or "_".join(filter(None, [phase, str(number) * (len(groups) > 1)])))
        names = [name if names.count(name) == 1 else f"{name}_{number}" for number, name in enumerate(names)]
        return {f"lr_{name}": lr for name, lr in zip(names, self._last, strict=True) if lr is not None}

    def accept_current(self) -> None:
        self._last, self._epochs = self._read(), [getattr(one, "last_epoch", None) for one in self._watched]

    def check_untouched(self, world: World | None = None) -> None:
        """Refuse a learning rate that the task's code has changed. Given the `world`, all ranks go by rank 0."""
        if problem := (world.broadcast_object(self._problem()) if world else self._problem()):
            raise InputError(problem)

    def _problem(self) -> str | None:
        for scheduler, last_epoch in zip(self._watched, self._epochs, strict=True):
            if getattr(scheduler, "last_epoch", None) != last_epoch:
                return f"The task steps a {type(scheduler).__name__} itself. Remove that call. {_WAY_OUT}"
        if (now := self._read()) == self._last:
            return None
        if len(now) != len(self._last):
            return "A parameter group was added during training. Return all groups from optimizer()."
        for peak, before, after in zip(self._peaks, self._last, now, strict=True):
            if peak is not None and before != after:
                change = f"The task's code changed the learning rate from {before} to {after} between two steps"
                return f"{change}, which would have no effect. {_WAY_OUT}"
        return None

    def _read(self) -> list[float | None]:
        return [_number(group.get("lr")) for one in self._optimizers.optimizers for group in one.param_groups]


def _check_has_no_scheduler(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        if (lr := _number(group.get("lr"))) is not None and float(group.get("initial_lr", lr)) != lr:
            raise InputError(f"A torch scheduler has set the optimizer's learning rate to {lr:g}. {_WAY_OUT}")


def _is_plateau(scheduler: LRScheduler) -> bool:
    return isinstance(scheduler, ReduceLROnPlateau)


def _settings(group: Mapping[str, Any]) -> dict[str, str]:
    return {key: repr(value) for key, value in group.items() if key != "params"}


def _number(lr: Any) -> float | None:
    return None if lr is None else float(lr)
