"""What a search asks of its trials, and the rules that prune them. These travel to Ray, so they import no torch."""

import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Literal

from orchestrator.launch.job import Job
from orchestrator.search.curves import Curve, is_hopeless, steps_to
from orchestrator.storage.paths import StoragePath
from orchestrator.store.trials import TrialOutcome, TrialRecord

_FULL, _REDUCTION = 90, 3  # so ASHA compares trials at a ninth and at a third of their length


@dataclass(frozen=True)
class Probe:
    """What a trial of the search for a batch size is to measure.

    Steps count from the trial's own start, and values are negated where higher is better.
    """

    evaluations: tuple[int, ...] = ()
    target: float | None = None
    leader: Curve = ()
    """The curve to keep up with."""
    steps_to_beat: float | None = None
    validation_examples: int = 0
    checkpoint: StoragePath | None = None
    first_step: int = 0
    """Where in the data order the checkpoint stood."""

    def verdict(self, curve: Curve) -> Literal["reached", "pruned"] | None:
        """Why the trial should stop, or None while it should go on."""
        step, value = curve[-1]
        if self.target is not None:
            if steps_to(curve, self.target) is not None:
                return "reached"
            if self.steps_to_beat is not None and step >= self.steps_to_beat and value > self.target:
                return "pruned"
        if not self.leader:
            return None
        return "pruned" if is_hopeless(curve, self.leader, self.leader[-1][1]) else None


@dataclass(frozen=True)
class Trial:
    """One trial to run."""

    number: int
    job: Job
    probe: Probe | None
    """None for a whole run, with a folder of its own."""
    deadline: float = math.inf
    """By the wall clock, since a trial may wait, and then run on another machine."""
    validation_parts: int = 0
    """On how many parts of the validation split a whole run's model is also to be scored."""


@dataclass(frozen=True)
class TrialEnded:
    number: int
    outcome: TrialOutcome


@dataclass(frozen=True)
class TimeSteps:
    """End the search, run these trials on the run's own workers, and answer with their outcomes."""

    trials: list[Trial]


class Asha:
    """Tune's ASHA, asked for its opinion rather than left to stop trials.

    A trial that Tune stops is killed, and Ray Train then frees its workers' resources only where a dashboard
    runs. One that stops itself, at an evaluation on all ranks, always frees them.
    """

    def __init__(self, maximises: bool) -> None:
        from ray.tune.schedulers import ASHAScheduler

        self._seen: set[int] = set()
        self._scheduler = ASHAScheduler(
            time_attr="progress",
            metric="value",
            mode="max" if maximises else "min",
            max_t=_FULL,
            grace_period=_FULL // _REDUCTION**2,
            reduction_factor=_REDUCTION,
            stop_last_trials=False,
        )

    def prunes(self, number: int, fraction_done: float, value: float | None) -> bool:
        if value is None or not math.isfinite(value):  # ASHA itself never stops a NaN
            return fraction_done < 1
        trial = SimpleNamespace(trial_id=str(number))
        if number not in self._seen:
            self._seen.add(number)
            self._scheduler.on_trial_add(None, trial)
        result = {"progress": fraction_done * _FULL, "value": value}
        return fraction_done < 1 and bool(self._scheduler.on_trial_result(None, trial, result) == self._scheduler.STOP)


@dataclass(frozen=True)
class PoolSettings:
    """How a search's trials are run and pruned."""

    slots: int
    """How many run side by side."""
    trial_workers: int
    on_gpus: bool
    maximises: bool
    pruned_against: list[TrialRecord] | None
    """The trials so far, or None where ASHA is not wanted."""

    def asha(self) -> Asha | None:
        if self.pruned_against is None:
            return None
        asha = Asha(self.maximises)
        for trial in self.pruned_against:
            for step, value in trial.ending.curve if trial.ending else ():
                asha.prunes(trial.number, step / trial.total_steps, value)
        return asha
