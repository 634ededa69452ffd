"""Running the rounds that a planner asks for, and keeping the other devices busy with what it may ask for next."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from orchestrator.errors import InputError, TrainingError
from orchestrator.search.configs import Settings
from orchestrator.search.driver import SearchDriver
from orchestrator.search.model.planner import Planner
from orchestrator.search.model.results import Point, Run
from orchestrator.search.whole_runs import WholeRuns, has_ended, shown
from orchestrator.store.trials import TrialRecord

SLOTS_TO_RUN_AHEAD = 5
"""With fewer, a round's own trials fill most of the devices."""

_VALIDATION_PARTS = 8

SettingsOf = Callable[[Point], list[tuple[Settings, Settings]]]
"""For each of a point's trials, the settings that it is known by, and those that follow from them."""


class RoundRunner:
    """The planner learns only of the trials that it asked for, so the answer never depends on those run ahead."""

    def __init__(self, driver: SearchDriver, runs: WholeRuns, planner: Planner, settings_of: SettingsOf) -> None:
        self._driver, self._runs, self._planner, self._settings_of = driver, runs, planner, settings_of
        self._numbers = {_key(trial.settings): trial.number for trial in driver.state.trials}
        self._running: dict[int, int] = {}  # the examples that each may take
        self._ahead: dict[Point, int] = {}
        self.validation_examples: int | None = None
        """For shortened runs, which are scored on only this many examples, and not on parts of them."""

    def run(self) -> None:
        driver, planner = self._driver, self._planner
        for one in planner.rounds():
            started = [point for point in one.needed if self._has_room(point) and self._start(point)]
            for point in started:
                self._ahead.pop(point, None)
            likely = iter(one.likely)
            while any(trial.number in self._running for point in started for trial in self.trials(point)):
                self._run_ahead(likely)
                self._wait()
            ended = [point for point in started if all(map(has_ended, self.trials(point)))]
            planner.results |= {point: [*map(self._run_of, self.trials(point))] for point in ended}
            driver.give_up_if_all_failed()
            self._give_up_if_a_repeat_always_fails()
            if ended != one.needed:
                planner.is_cut_short = True
                break
        while self._running:  # one that is killed may not free its workers
            self._wait()
        needed = {trial.number for point in planner.results for trial in self.trials(point)}
        others = [trial.ending for trial in driver.state.trials if trial.ending and trial.number not in needed]
        driver.examples_ahead = sum(ending.examples for ending in others)

    def trials(self, point: Point) -> list[TrialRecord]:
        numbers = [self._numbers.get(_key(settings)) for settings, _ in self._settings_of(point)]
        return [self._driver.state.trials[number - 1] for number in numbers if number]

    @property
    def spare_examples(self) -> float:
        """What running ahead may spend: anything under an automatic budget, and otherwise what the planner leaves."""
        driver, given = self._driver, self._driver.config.tune.budget
        if driver.slots < SLOTS_TO_RUN_AHEAD or math.isfinite(driver.budget.trials):
            return 0
        planned = self._planner.allowance * len(driver.config.tune.repeats)
        is_unlimited = given == "auto" or math.isinf(driver.budget.examples)  # idle devices take none of a time budget
        return math.inf if is_unlimited else max(0.9 * driver.budget.examples - planned, 0)

    def _give_up_if_a_repeat_always_fails(self) -> None:
        """No candidate could then have a mean."""
        by_point = [self.trials(point) for point in self._planner.results]
        for repeat, trials in zip(self._driver.config.tune.repeats, zip(*by_point, strict=True), strict=False):
            endings = [trial.ending for trial in trials if trial.ending]
            if repeat and all(ending.status == "failed" for ending in endings):
                kind = InputError if endings[0].is_bad_input else TrainingError
                settings = ", ".join(f"{key}={shown(value)}" for key, value in repeat.items())
                raise kind(f"tune.repeat: every trial with {settings} has failed. The first:\n{endings[0].error}")

    def _has_room(self, point: Point) -> bool:
        """The planner keeps within its allowance, which may be that of an earlier and larger budget."""
        driver, repeats = self._driver, len(self._driver.config.tune.repeats)
        if not (new := repeats - len(self.trials(point))):
            return True
        committed = driver.examples_spent + sum(self._running.values()) + new * point.examples
        if driver.config.tune.budget == "auto":  # which leaves out what is run ahead
            committed = (self._planner.spent + point.examples) * repeats
        return committed <= driver.budget.examples and len(driver.state.trials) + new <= driver.budget.trials

    def _start(self, point: Point) -> bool:
        """Start those of the point's trials that have yet to run, and return whether there was time for all."""
        driver = self._driver
        for settings, implied in self._settings_of(point):
            number = self._numbers.get(_key(settings))
            earlier = driver.state.trials[number - 1] if number else None
            if number in self._running or (earlier and has_ended(earlier)):
                continue
            if driver.seconds_left <= 0:
                return False
            self._numbers[_key(settings)] = number or len(driver.state.trials) + 1
            if job := self._runs.job(settings, earlier, implied):
                parts = 0 if self.validation_examples else _VALIDATION_PARTS
                size = min(self.validation_examples or job.plan.validation_examples, job.plan.validation_examples)
                plan = replace(job.plan, validation_examples=size, test_examples=0)
                job = replace(job, plan=plan, is_sample=size < job.plan.validation_examples)
                self._running[self._runs.start(settings, earlier, job, parts)] = plan.total_examples
        return True

    def _run_ahead(self, likely: Iterator[Point]) -> None:
        driver, repeats = self._driver, len(self._driver.config.tune.repeats)
        while len(self._running) + repeats <= driver.slots and (point := next(likely, None)):
            is_spare = sum(self._ahead.values()) + repeats * point.examples <= self.spare_examples
            if is_spare and not self.trials(point) and self._has_room(point) and self._start(point):
                self._ahead[point] = repeats * point.examples

    def _wait(self) -> None:
        del self._running[self._driver.next_ended(self._runs.describe).number]
        self._runs.remove_weights()

    def _run_of(self, trial: TrialRecord) -> Run:
        assert trial.ending is not None
        ending, sign = trial.ending, self._driver.config.evaluation.sign
        curve = [(math.inf if value is None else sign * value, step) for step, value in ending.curve]
        if ending.status != "completed" or not curve:  # a run that diverges fails, however good it was before
            return Run(math.inf, ending.examples)
        (value, step), parts = min(curve), _signed(ending.parts, sign)
        return Run(
            curve[-1][0] if ending.keeps_last else value, ending.examples, parts, curve[-1][0], step / trial.total_steps
        )


def _signed(values: Sequence[float | None], sign: int) -> list[float]:
    return [math.nan if value is None else sign * value for value in values]


def _key(settings: Settings) -> str:
    return json.dumps(settings, sort_keys=True)
