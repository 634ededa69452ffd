"""What the driver, its Ray process and the workers send each other, beside the events of training."""

import math
from dataclasses import dataclass
from pathlib import Path

from orchestrator.errors import InputError, TrainingError
from orchestrator.launch.job import Job as Job
from orchestrator.planning.devices import Devices
from orchestrator.planning.probes import Probe
from orchestrator.search.asha import Asha
from orchestrator.store.trials import TrialOutcome, TrialRecord


@dataclass(frozen=True)
class StartPrivate:
    """Start a Ray on this machine that has just these devices."""

    devices: Devices


@dataclass(frozen=True)
class StartNode:
    """Start this host's part of a Ray of our own, and answer with the head's address."""

    devices: Devices
    memory: int
    address: str | None
    """This host's. None keeps it on loopback."""
    head: str | None = None
    """None for the head itself."""


@dataclass(frozen=True)
class LogTo:
    """From now on, append what Ray prints to this file."""

    path: Path


@dataclass(frozen=True)
class Join:
    """Join a cluster, and answer with its `Capacity`."""

    address: str


@dataclass(frozen=True)
class Search:
    """Start Tune, and answer each `Trial` from now on with its `TrialEnded`."""

    slots: int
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


@dataclass(frozen=True)
class Trial:
    number: int
    job: Job
    probe: Probe | None
    """None for a whole run, with a folder of its own."""
    deadline: float = math.inf
    """By the wall clock, since a trial may wait, and then run on another machine."""


@dataclass(frozen=True)
class TrialEnded:
    number: int
    ending: TrialOutcome


@dataclass(frozen=True)
class TimeSteps:
    """End the search, run these on the run's own workers, and answer with their endings."""

    trials: list[Trial]


@dataclass(frozen=True)
class Stop:
    """Save at the next step and end the job."""


@dataclass(frozen=True)
class Cancelled:
    """The answer to `Stop` when no step has been taken, so that there is nothing to save."""


Failure = InputError | TrainingError
"""A task's own exception travels as text inside one of these, since its class may not be importable."""
