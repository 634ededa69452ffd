"""The driver's view of where trials run: on Ray Tune, or one after another in its own process."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

from orchestrator.errors import Interrupted
from orchestrator.events import Note
from orchestrator.launch.failures import describe_failure
from orchestrator.launch.in_process import world_of_one
from orchestrator.launch.ray_backend.messages import StartService
from orchestrator.launch.ray_backend.process import RayProcess
from orchestrator.launch.stalls import current_monitor, reporting_stalls
from orchestrator.planning.devices import Devices
from orchestrator.reporting.console import suppress_stdout
from orchestrator.search.trial_spec import PoolSettings, TimeSteps, Trial, TrialEnded
from orchestrator.search.trials import TrialRunner
from orchestrator.signals import StopSignals
from orchestrator.store.trials import TrialOutcome


class Pool(Protocol):
    """Runs the trials that it is offered."""

    def offer(self, trial: Trial) -> None: ...

    def next_ended(self) -> TrialEnded: ...

    def time_steps(self, trials: list[Trial]) -> list[TrialOutcome]:
        """Run these trials with nothing beside them. No trial may be offered afterwards."""


class TunePool:
    """Runs trials on Ray Tune. Ray starts with the first, so a search that has finished needs none."""

    def __init__(
        self, ray: RayProcess, settings: PoolSettings, start_ray: Callable[[], None], signals: StopSignals
    ) -> None:
        self._ray, self._settings, self._start_ray, self._signals = ray, settings, start_ray, signals
        self._has_started = False

    def offer(self, trial: Trial) -> None:
        self._send(trial)

    def next_ended(self) -> TrialEnded:
        ended: TrialEnded = self._wait()
        return ended

    def time_steps(self, trials: list[Trial]) -> list[TrialOutcome]:
        self._send(TimeSteps(trials))
        endings: list[TrialOutcome] = self._wait()
        return endings

    def _wait(self) -> Any:
        while isinstance(message := self._ray.wait(self._signals), Note):
            current_monitor().log(message.text)
        return message

    def _send(self, message: Trial | TimeSteps) -> None:
        if not self._has_started:
            self._has_started = True
            self._start_ray()
            self._ray.send(StartService("orchestrator.search.ray_tune:TuneService", self._settings))
        self._ray.send(message)


class OwnProcessPool:
    """Runs trials one after another in the driver's own process."""

    def __init__(self, settings: PoolSettings, devices: Devices, signals: StopSignals) -> None:
        self._devices, self._signals = devices, signals
        self._asha, self._runner = settings.asha(), TrialRunner(signals)
        self._waiting: deque[Trial] = deque()

    def offer(self, trial: Trial) -> None:
        self._waiting.append(trial)

    def next_ended(self) -> TrialEnded:
        trial = self._waiting.popleft()
        return TrialEnded(trial.number, self._run(trial))

    def time_steps(self, trials: list[Trial]) -> list[TrialOutcome]:
        return [self._run(trial) for trial in trials]

    def _run(self, trial: Trial) -> TrialOutcome:
        began, limit = time.monotonic(), trial.job.config.resources.hang_seconds
        with reporting_stalls(limit, current_monitor().log, "starting", f"Trial {trial.number}"), suppress_stdout():
            world = world_of_one(self._devices)
            try:
                ending = self._runner.run(trial, world, self._asha.prunes if self._asha else None)
            except (Exception, SystemExit) as error:
                ending = TrialOutcome.of_failure(describe_failure(error, 0, world.heartbeat))
        if self._signals.received:
            raise Interrupted(self._signals.received)
        return replace(ending, seconds=time.monotonic() - began)
