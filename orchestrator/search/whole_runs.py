"""Trials that are whole runs, each with a folder of its own, so that one which is interrupted resumes."""

import json
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, stdev
from typing import Any

from pydantic import ValidationError

from orchestrator.config.problems import describe_problems
from orchestrator.config.schema import Config
from orchestrator.errors import InputError
from orchestrator.formatting import counted
from orchestrator.launch.job import Job
from orchestrator.search.configs import (
    Settings,
    TrialConfigs,
    check_has_validation,
    check_may_vary,
    inspect_with,
    with_settings,
)
from orchestrator.search.driver import SearchDriver
from orchestrator.store.run_folder import RunFolder
from orchestrator.store.trials import Candidate, TrialOutcome, TrialRecord


class WholeRuns:
    """Prepares, starts and scores a search's whole runs."""

    def __init__(self, driver: SearchDriver, example: Settings) -> None:
        """`example` is settings that a trial may have."""
        self._driver, self._config = driver, driver.config
        self._emptied: set[int] = set()
        _check_repeats(self._config, example)
        data_state = driver.folder.shared.read_data_state() if driver.is_resumed else None
        example = example | self._config.tune.repeats[0]
        self.configs = TrialConfigs(self._config, example, driver.devices, driver.state.design, data_state)
        self.plan = self.configs.plan
        check_has_validation(self._config, self.plan)
        driver.state.design = self.configs.design
        self._note_changes()

    def _note_changes(self) -> None:
        """Compare the search's data and code with those of its start, and so any that only a trial's settings name."""
        driver, seen = self._driver, list[Settings]()
        driver.note_changes(driver.folder.shared, self._config, self.configs.first_info)
        for trial in driver.state.trials:
            names = {key: value for key, value in trial.settings.items() if _may_name_files(key, value)}
            if names and names not in seen and (folder := RunFolder(driver.folder.trial(trial.number))).is_run:
                seen.append(names)
                config = with_settings(self._config, trial.settings)
                driver.note_changes(folder, config, inspect_with(config, folder.read_data_state()))

    def job(self, settings: Settings, earlier: TrialRecord | None, implied: Settings | None = None) -> Job | None:
        """The job of a new trial, or of an `earlier` one that goes on. `implied` settings are not shown as its own.

        Where the values do not go together, the trial is recorded as failed, and there is no job.
        """
        driver = self._driver
        output = driver.folder.trial(earlier.number if earlier else len(driver.state.trials) + 1)
        try:
            config = self.configs.of((implied or {}) | settings, str(output))
            return driver.job(config, self.configs.info(config), driver.trial_workers)
        except (InputError, ValidationError) as error:
            ending = TrialOutcome("failed", error=" ".join(str(error).split()), is_bad_input=True)
            driver.end(replace(earlier or driver.add_trial(settings, 0), ending=ending), self.describe)
            return None

    def start(self, settings: Settings, earlier: TrialRecord | None, job: Job, validation_parts: int = 0) -> int:
        """Start the trial of this job, and return its number."""
        driver = self._driver
        record = earlier or driver.add_trial(settings, job.plan.total_steps)
        driver.state.trials[record.number - 1] = replace(record, ending=None)
        (folder := RunFolder(job.output)).path.mkdir()
        folder.record(job.config, job.plan, job.data_state, self.configs.info(job.config).code)
        driver.start(record.number, job, validation_parts=validation_parts)
        return record.number

    def remove_weights(self, but: Sequence[int] = ()) -> None:
        """Remove those of the trials that have ended for good, which would fill a disk. Repeats are all kept."""
        for trial in [] if self._config.tune.repeat else self._driver.state.trials:
            if has_ended(trial) and trial.number not in {*but, *self._emptied}:
                folder = RunFolder(self._driver.folder.trial(trial.number))
                folder.checkpoints.remove()
                folder.model.remove()
                folder.model_update.remove()
                self._emptied.add(trial.number)

    def candidate(self, settings: Settings, trials: Sequence[TrialRecord]) -> Candidate:
        """These trials as runs of one candidate. A mean that left out the runs which gave no value would flatter it."""
        values = [trial.best_value(self._config.evaluation.maximises) for trial in trials]
        known = [value for value in values if value is not None]
        is_whole = len(known) == len(values)
        return Candidate(
            settings=settings,
            trials=[trial.number for trial in trials],
            values=values,
            mean=fmean(known) if is_whole else None,
            spread=stdev(known) if is_whole and len(known) > 1 else None,
            status=next((status for status in map(status_of, trials) if status != "completed"), "completed"),
        )

    def describe(self, trial: TrialRecord) -> str:
        value, steps = trial.best_value(self._config.evaluation.maximises), trial.ending.steps if trial.ending else 0
        settings = "  ".join(f"{key}={shown(value)}" for key, value in trial.settings.items())
        best = "" if value is None else f", best {self._config.evaluation.monitor} {value:.4g}"
        return f"{settings}  {status_of(trial)}" + (f" at step {steps:,}{best}" if steps else "")


def status_of(trial: TrialRecord) -> str:
    return trial.ending.status if trial.ending else "running"


def has_ended(trial: TrialRecord) -> bool:
    """Whether it has for good. One that the time budget stopped can go on."""
    return status_of(trial) not in ("running", "stopped")


def shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def repeats_in_words(config: Config) -> list[str]:
    count, keys = len(config.tune.repeats), ", ".join(config.tune.repeat)
    sentence = f"Each candidate has {counted(count, 'trial')}, by {keys}. None is pruned, and all are kept."
    return [sentence] if keys else []


def _check_repeats(config: Config, example: Settings) -> None:
    for key in config.tune.repeat:
        check_may_vary(key, "tune.repeat")
    for repeat in config.tune.repeats:
        try:
            with_settings(config, example | repeat)
        except ValidationError as error:
            culprit, problem = next(describe_problems(error, config.task.name))
            raise InputError(f"tune.repeat: {problem}", key=f"tune.repeat.{culprit}") from None


def _may_name_files(key: str, value: Any) -> bool:
    has_text = any(isinstance(one, str) for one in (value if isinstance(value, list) else [value]))
    return has_text and key.startswith(("data.", "task.", "optimizer.name"))
