"""Setting each step's learning rates, and noticing when something else sets them."""

import math
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from orchestrator import compat
from orchestrator.engine.distributed import World
from orchestrator.engine.notices import Notices
from orchestrator.engine.optimizer import OptimizerContainer
from orchestrator.errors import InputError
from orchestrator.store.records import Plan
from orchestrator.task import Task

_WAY_OUT = (
    "Remove it, and set optimizer.warmup and optimizer.schedule in the config: they set the learning rate before "
    "every step, and continue on a resume."
)


class LearningRates:
    """Each group's learning rate is its peak times the schedule's factor. A group with none chooses its own."""

    def __init__(self, optimizers: OptimizerContainer, task: Task, plan: Plan, notices: Notices) -> None:
        self._optimizers, self._notices = optimizers, notices
        self._peaks = self._last = self._read()
        for group, peak in zip(optimizers.groups, self._peaks, strict=True):
            if peak is not None and float(group.get("initial_lr", peak)) != peak:
                raise InputError(f"A torch scheduler has set the optimizer's learning rate to {peak:g}. {_WAY_OUT}")
        if None in self._peaks and (plan.warmup_steps or plan.decay_steps or (plan.stages and plan.scaling_rule)):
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
            own = "none, and chooses its own" if self._peaks[0] is None else f"{self._peaks[0]:.4g}, which is logged"
            notices.note(f"No parameter group has the plan's learning rate of {plan.lr:.4g}. The first has {own}.")
        # One that lowers the learning rate only after hours is noticed as soon as it is stepped.
        attributes = compat.leaves_by_path(vars(task)).values()
        self._schedulers = [(one, one.last_epoch) for one in attributes if isinstance(one, LRScheduler)]
        self._set: list[float | None] = []

    def set(self, factor: float) -> None:
        self.check_untouched()
        self._set = [None if peak is None else peak * factor for peak in self._peaks]
        for group, lr in zip(self._optimizers.groups, self._set, strict=True):
            if lr is not None:
                group["lr"] = lr

    def used(self) -> float:
        """The learning rate to log for the step that the optimizers have just taken, or NaN where there is none."""
        self.accept_current()
        if any(ours is not None and ours != now for ours, now in zip(self._set, self._last, strict=True)):
            self._notices.warn(
                "The optimizer, or a hook on it, changes the learning rate within a step. That one is used and "
                "logged, and the next step starts from the config's schedule again."
            )
        return math.nan if (lr := self._last[self._logged]) is None else lr

    def accept_current(self) -> None:
        self._last = self._read()

    def check_untouched(self, world: World | None = None) -> None:
        """Given the `world`, all ranks refuse what rank 0 has done."""
        if problem := (world.broadcast_object(self._problem()) if world else self._problem()):
            raise InputError(problem)

    def _problem(self) -> str | None:
        for scheduler, last_epoch in self._schedulers:
            if scheduler.last_epoch != last_epoch:
                return f"The task steps a {type(scheduler).__name__}, which would have no effect. {_WAY_OUT}"
        if len(now := self._read()) != len(self._last):
            return "A parameter group was added during training. Return all groups from optimizer()."
        for peak, before, after in zip(self._peaks, self._last, now, strict=True):
            if peak is not None and before != after:
                change = f"The task's code changed the learning rate from {before} to {after} between two steps"
                return f"{change}, which would have no effect. {_WAY_OUT}"
        return None

    def _read(self) -> list[float | None]:
        return [_number(group.get("lr")) for group in self._optimizers.groups]


def _number(lr: Any) -> float | None:
    return None if lr is None else float(lr)
