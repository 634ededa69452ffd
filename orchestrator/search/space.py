"""The search over `tune.space`. Each trial is a whole run, with a folder of its own."""

import json
import math
import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from orchestrator.config.loading import flatten, replace_settings, source_folders
from orchestrator.config.problems import describe_problems
from orchestrator.config.schema import Config
from orchestrator.config.tune import Range
from orchestrator.data.sampler import derive_seed
from orchestrator.errors import InputError, TrainingError
from orchestrator.formatting import labelled, table
from orchestrator.installation import require
from orchestrator.planning.devices import Devices
from orchestrator.planning.plan import resolve
from orchestrator.planning.schedule import Schedule
from orchestrator.planning.task_info import TaskInfo, inspect_task, load_new_task
from orchestrator.reporting.console import suppress_stdout
from orchestrator.search.driver import Budget, SearchDriver, amount_of_work
from orchestrator.search.sweep import lengths_in_examples
from orchestrator.store.records import Plan
from orchestrator.store.run_folder import RunFolder
from orchestrator.store.trials import Best, TrialOutcome, TrialRecord, TuneResult
from orchestrator.tasks.builtin import DataState
from orchestrator.tasks.loading import LoadedTask, task_identity

Settings = dict[str, Any]

_NOT_SEARCHED = ("output", "resources", "checkpoints", "tune", "tracking", "evaluation.monitor", "evaluation.mode")
_DRAWS = 1000

_USUAL_TRIALS, _TRIALS_SHOWN = 20, 10


def checked_example(config: Config) -> Settings:
    """Try each end and each choice now, rather than in the hundredth trial. Return settings that are allowed."""
    if config.tune.search == "optuna":
        require("tune.search: optuna", "optuna", key="tune.search")
    ranges = config.tune.ranges
    for key in ranges:
        if any(f"{key}.".startswith(f"{other}.") for other in _NOT_SEARCHED):
            raise InputError(f"tune.space: {key} cannot be searched. Remove it.", key=f"tune.space.{key}")
    usual = {key: _at(given, 0.37) for key, given in ranges.items()}
    for key, given in ranges.items():
        for value in given.values or [_at(given, fraction) for fraction in (0, 0.37, 1)]:
            try:
                with_settings(config, usual | {key: value})
            except ValidationError as error:
                culprit, problem = next(describe_problems(error, config.task.name))
                whole = " Add whole: true for whole numbers." if isinstance(usual.get(culprit), float) else ""
                hint = whole if "integer" in problem or "whole number" in problem else ""
                raise InputError(f"tune.space: {problem}{hint}", key=f"tune.space.{culprit}") from None
    return usual


def with_settings(config: Config, settings: Settings) -> Config:
    """The config with these settings. A batch size of either kind takes the place of the other."""
    kinds = ("training.global_batch_size", "training.per_worker_batch_size")
    return replace_settings(
        config, (dict.fromkeys(kinds) if any(kind in settings for kind in kinds) else {}) | settings
    )


def grid_size(config: Config) -> int:
    return math.prod(len(given.grid) for given in config.tune.ranges.values() if given.grid)


def next_settings(config: Config, earlier: Sequence[tuple[Settings, float | None]]) -> Settings | None:
    """The next trial's settings, given those so far with their values, or None once all have been tried."""
    ranges, taken = config.tune.ranges, [settings for settings, _ in earlier]
    generator = random.Random(derive_seed(config.training.seed, "search", len(earlier)))
    if config.tune.search == "optuna" and (asked := _ask_optuna(config, earlier, generator)) not in taken:
        return asked
    for _ in range(_DRAWS):
        settings, place = {}, len(earlier)
        for key, given in reversed(ranges.items()):
            if given.grid:
                place, digit = divmod(place, len(given.grid))
            settings[key] = given.grid[digit] if given.grid else _at(given, generator.random())
        if settings not in taken:
            return dict(reversed(settings.items()))
    return None


def _at(given: Range, fraction: float) -> Any:
    if given.values:
        return given.values[min(int(fraction * len(given.values)), len(given.values) - 1)]
    assert given.bounds is not None
    low, high = given.bounds[0], given.bounds[1] + given.whole
    value = low * (high / low) ** fraction if given.log_uniform else low + (high - low) * fraction
    return _tidy(given, value)


def _tidy(given: Range, value: float) -> float:
    """Round to four digits of the range, which a person can read and type."""
    assert given.bounds is not None
    low, high = given.bounds
    if given.whole:
        return int(min(math.floor(value), high))
    span = min(high - low, value if given.log_uniform else math.inf)
    return min(max(round(value, 3 - math.floor(math.log10(span))), low), high)


def _ask_optuna(config: Config, earlier: Sequence[tuple[Settings, float | None]], generator: random.Random) -> Settings:
    # The study is made anew from the stored trials each time, so a resume needs no other state.
    import optuna
    from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

    def distribution(given: Range) -> BaseDistribution:
        if given.bounds is None:  # by position, since a choice may be a list
            return CategoricalDistribution(list(range(len(given.values or ()))))
        (low, high), log = given.bounds, given.log_uniform is not None
        return IntDistribution(int(low), int(high), log=log) if given.whole else FloatDistribution(low, high, log=log)

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    ranges, maximises = config.tune.ranges, config.evaluation.maximises
    space = {key: distribution(given) for key, given in ranges.items()}
    sampler = optuna.samplers.TPESampler(seed=generator.getrandbits(32))
    study = optuna.create_study(direction="maximize" if maximises else "minimize", sampler=sampler)
    for settings, value in earlier:
        # One that failed or still runs counts as poor, which keeps the next away from it.
        scored = value if value is not None else -math.inf if maximises else math.inf
        point = {key: r.values.index(settings[key]) if r.values else settings[key] for key, r in ranges.items()}
        study.add_trial(optuna.trial.create_trial(params=point, distributions=space, value=scored))
    asked = study.ask(space).params
    return {key: r.values[asked[key]] if r.values else _tidy(r, asked[key]) for key, r in ranges.items()}


class TrialConfigs:
    """Makes each trial's config from its settings."""

    def __init__(self, config: Config, devices: Devices, design: dict[str, Any], data_state: DataState | None) -> None:
        """`design` and `data_state` are what an earlier start kept, if there was one."""
        self._config, self._devices = config, replace(devices, workers=design.get("workers", devices.workers))
        # The task may need an option that only the space gives, and so also refuses one that it lacks.
        given, example = flatten(config.model_dump()), checked_example(config)
        whole = replace_settings(config, {key: value for key, value in example.items() if key not in given})
        with suppress_stdout():
            info = _inspect(whole, data_state)
        self._inspected = task_identity(whole), info
        self.plan, self.first_info = resolve(whole, info, self._devices), info
        self.design = {"workers": self._devices.workers, "sizes": info.sizes}
        if design and design != self.design:
            raise InputError("The data has changed since this search began. Start afresh with --restart.")

    def of(self, settings: Settings, output: str) -> Config:
        """The config, with the batch and micro-batch of the run itself, on however many workers the trial runs."""
        is_resized = any(key.endswith("batch_size") for key in settings)
        lengths = lengths_in_examples(self._config, self.plan) if is_resized else {}
        config = with_settings(self._config, {"output": output, "tune": {}} | lengths | settings)
        plan = resolve(config, self.info(config), self._devices)
        size = {"training.global_batch_size": plan.global_batch_size} if config.training.per_worker_batch_size else {}
        return with_settings(config, size | {"training.micro_batch_size": plan.micro_batch_size})

    def info(self, config: Config) -> TaskInfo:
        if self._inspected[0] != task_identity(config):
            with suppress_stdout():
                self._inspected = task_identity(config), inspect_task(load_new_task(config), config)
        return self._inspected[1]


def _inspect(config: Config, data_state: DataState | None) -> TaskInfo:
    """With what an earlier start has stored, the task notices data that has changed since."""
    loaded = LoadedTask(config, source_folders(config), data_state) if data_state else load_new_task(config)
    return inspect_task(loaded, config)


def search(driver: SearchDriver) -> tuple[TuneResult, Config | None]:
    config = driver.config
    runs = _Runs(driver)
    grid, given = grid_size(config), config.tune.budget
    usual = Budget(trials=grid * math.ceil(_USUAL_TRIALS / grid))
    budget = usual if isinstance(given, str) else Budget.of(given, runs.plan)
    if not runs.plan.validation_examples:
        raise InputError(f"A search compares {config.evaluation.monitor}, but the task has no validation data.")
    if budget.examples < runs.plan.total_examples and "training.duration" not in config.tune.space:
        message = f"tune.budget is less than one trial, which is a whole run of {config.training.duration}. Raise it."
        raise InputError(message, key="tune.budget")
    driver.state.design = runs.configs.design
    runs.note_changes()
    driver.begin(budget, _introduction(driver, runs.plan, budget), runs.configs.first_info)
    runs.run_all()
    driver.give_up_if_all_failed()
    return runs.conclude()


class _Runs:
    def __init__(self, driver: SearchDriver) -> None:
        self._driver, self._config = driver, driver.config
        self._reserved: dict[int, int] = {}  # the examples that each running trial may still take
        self._tidied: set[int] = set()
        data_state = driver.folder.shared.read_data_state() if driver.is_resumed else None
        self.configs = TrialConfigs(self._config, driver.devices, driver.state.design, data_state)
        self.plan = self.configs.plan

    def note_changes(self) -> None:
        """Compare the search's data and code with those of its start, and so any that only a trial's settings name."""
        driver, seen = self._driver, list[Settings]()
        driver.note_changes(driver.folder.shared, self._config, self.configs.first_info)
        for trial in driver.state.trials:
            names = {key: value for key, value in trial.settings.items() if _may_name_files(key, value)}
            if names and names not in seen and (folder := RunFolder(driver.folder.trial(trial.number))).is_run:
                seen.append(names)
                config = with_settings(self._config, trial.settings)
                with suppress_stdout():
                    driver.note_changes(folder, config, _inspect(config, folder.read_data_state()))

    def run_all(self) -> None:
        driver = self._driver
        unfinished = [t for t in driver.state.trials if not t.ending or t.ending.status == "stopped"]
        while True:
            while len(self._reserved) < driver.slots and driver.seconds_left > 0:
                if not self._start(unfinished.pop(0) if unfinished else None):
                    break
            if not self._reserved:
                return
            trial = driver.next_ended(self._describe)
            del self._reserved[trial.number]
            self._tidy()

    def _start(self, unfinished: TrialRecord | None) -> bool:
        """Start a trial, and return whether there is room for more."""
        driver, trials = self._driver, self._driver.state.trials
        if unfinished is None and len(trials) >= driver.budget.trials:
            return False
        earlier = [(trial.settings, self._value(trial)) for trial in trials]
        settings = unfinished.settings if unfinished else next_settings(self._config, earlier)
        if settings is None:
            return False
        number = unfinished.number if unfinished else len(trials) + 1
        try:
            config = self.configs.of(settings, str(driver.folder.trial(number)))
            job = driver.job(config, self.configs.info(config), driver.trial_workers)
        except (InputError, ValidationError) as error:  # these values do not go together
            record = unfinished or driver.add_trial(settings, 0)
            ending = TrialOutcome("failed", error=" ".join(str(error).split()), is_bad_input=True)
            driver.end(replace(record, ending=ending), self._describe)
            return True
        committed = driver.examples_spent + sum(self._reserved.values())
        if unfinished is None and committed + job.plan.total_examples > driver.budget.examples:
            return False
        record = unfinished or driver.add_trial(settings, job.plan.total_steps)
        trials[number - 1] = replace(record, ending=None)
        (folder := RunFolder(job.output)).path.mkdir()
        folder.record(job.config, job.plan, job.data_state, self.configs.info(config).code)
        self._reserved[number] = job.plan.total_examples
        driver.start(number, job)
        return True

    def _value(self, trial: TrialRecord) -> float | None:
        values = [value for _, value in (trial.ending.curve if trial.ending else ()) if value is not None]
        return (max if self._config.evaluation.maximises else min)(values) if values else None

    def _ranked(self) -> list[tuple[TrialRecord, float]]:
        """The trials, best first. Completed ones lead, since the best model must be what its config gives."""
        sign = -1 if self._config.evaluation.maximises else 1
        scored = [(trial, value) for trial in self._driver.state.trials if (value := self._value(trial)) is not None]
        return sorted(scored, key=lambda pair: (_status(pair[0]) != "completed", sign * pair[1], pair[0].number))

    def _tidy(self) -> None:
        """Remove weights, which would fill a disk. Only the leader's stay, and those of a trial that can go on."""
        leader = [trial.number for trial, _ in self._ranked()[:1]]
        for trial in self._driver.state.trials:
            if _status(trial) not in ("running", "stopped") and trial.number not in {*leader, *self._tidied}:
                folder = RunFolder(self._driver.folder.trial(trial.number))
                folder.checkpoints.remove()
                folder.model.remove()
                self._tidied.add(trial.number)

    def _describe(self, trial: TrialRecord) -> str:
        value, steps = self._value(trial), trial.ending.steps if trial.ending else 0
        settings = "  ".join(f"{key}={_shown(value)}" for key, value in trial.settings.items())
        best = "" if value is None else f", best {self._config.evaluation.monitor} {value:.4g}"
        return f"{settings}  {_status(trial)}" + (f" at step {steps:,}{best}" if steps else "")

    def conclude(self) -> tuple[TuneResult, Config | None]:
        driver, ranked, monitor = self._driver, self._ranked(), self._config.evaluation.monitor
        if not ranked:
            raise TrainingError(f"No trial gave a finite {monitor}. See {driver.folder.log}")
        (winner, value), folder, count = ranked[0], driver.folder, len(driver.state.trials)
        source = RunFolder(folder.trial(winner.number))
        best = self.configs.of(winner.settings, str(folder.best_run))
        folder.publish(source, best)
        header = ["trial", *self._config.tune.space, monitor, ""]
        rows = [
            [str(trial.number), *map(_shown, trial.settings.values()), f"{value:.4g}", _status(trial)]
            for trial, value in ranked[:_TRIALS_SHOWN]
        ]
        conclusions = [
            *([] if _status(winner) == "completed" else ["No trial ran to its end, so raise tune.budget."]),
            driver.describe_cost(count, self.plan),
        ]
        summary = [
            "",
            *table(header, rows),
            "",
            *conclusions,
            f"The best is trial {winner.number}. Its config is {folder.best_config}, and its run is {folder.best_run}",
        ]
        plan = source.read_plan()
        return TuneResult(
            trials=count,
            examples_spent=driver.examples_spent,
            seconds=driver.state.seconds,
            monitor=monitor,
            recommended={"global_batch_size": plan.global_batch_size, "lr": plan.lr},
            best_config=str(folder.best_config),
            best=Best(winner.number, winner.settings, value, str(folder.best_run)),
            summary=summary,
            conclusions=conclusions,
        ), best


def _introduction(driver: SearchDriver, plan: Plan, budget: Budget) -> list[str]:
    config, schedule = driver.config, Schedule(driver.config, plan)
    method = "Optuna's TPE" if config.tune.search == "optuna" else "Grids in order, and the rest at random"
    pruning = "ASHA stops the worse two thirds at a ninth and at a third of the run." if config.tune.prune else ""
    maximum = budget.in_words(plan)
    if math.isfinite(budget.trials):
        maximum += f", which unpruned is {amount_of_work(int(budget.trials) * plan.total_examples, plan)}"
    lines = labelled(
        {
            "Space": [", ".join(config.tune.space) + "."],
            "Search": [f"{method}.", pruning],
            "Cost": [f"At most {maximum}.", driver.where],
        }
    )
    if config.tune.prune and not any(map(schedule.evaluates_at, range(1, plan.total_steps // 2 + 1))):
        lines.append(
            "Warning: no evaluation falls in the first half of the run, so little is pruned. Lower evaluation.every."
        )
    return lines


def _may_name_files(key: str, value: Any) -> bool:
    has_text = any(isinstance(one, str) for one in (value if isinstance(value, list) else [value]))
    return has_text and key.startswith(("data.", "task.", "optimizer.name"))


def _status(trial: TrialRecord) -> str:
    return trial.ending.status if trial.ending else "running"


def _shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
