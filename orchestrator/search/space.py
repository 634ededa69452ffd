"""The search over `tune.space`. Each trial is a whole run, with a folder of its own."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, stdev
from typing import Any

from pydantic import ValidationError

from orchestrator.config.differences import differences
from orchestrator.config.problems import describe_problems
from orchestrator.config.schema import Config
from orchestrator.config.tune import Range
from orchestrator.data.sampler import derive_seed
from orchestrator.errors import InputError, TrainingError
from orchestrator.formatting import command_line, counted, labelled, measured, short_paths, table
from orchestrator.installation import require
from orchestrator.planning.schedule import Schedule
from orchestrator.search.configs import Settings, check_may_vary, with_settings
from orchestrator.search.driver import Budget, SearchDriver, amount_of_work
from orchestrator.search.whole_runs import WholeRuns, has_ended, repeats_in_words, shown
from orchestrator.store.records import Plan
from orchestrator.store.run_folder import RunFolder
from orchestrator.store.trials import Best, Candidate, TrialRecord, TuneResult

_DRAWS = 1000

_USUAL_TRIALS, _TRIALS_SHOWN = 20, 10


def checked_example(config: Config) -> Settings:
    """Try each end and each choice now, rather than in the hundredth trial. Return settings that are allowed."""
    if config.tune.search == "optuna":
        require("tune.search: optuna", "optuna", key="tune.search")
    ranges = config.tune.ranges
    for key in ranges:
        check_may_vary(key, "tune.space")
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
    # The study is rebuilt from the stored trials each time, so a resume needs no other state.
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


def search(driver: SearchDriver) -> tuple[TuneResult, Config | None]:
    config, space = driver.config, _SpaceSearch(driver)
    grid, given, plan, repeats = grid_size(config), config.tune.budget, space.runs.plan, len(config.tune.repeats)
    usual = Budget(trials=grid * math.ceil(_USUAL_TRIALS / grid) * repeats)
    budget = usual if isinstance(given, str) else Budget.of(given, plan)
    is_too_little = budget.examples < repeats * plan.total_examples and "training.duration" not in config.tune.space
    if is_too_little or budget.trials < repeats:
        least = f"the {repeats} trials of one candidate. Each" if repeats > 1 else "one trial, which"
        message = f"tune.budget is less than {least} is a whole run of {config.training.duration}. Raise it."
        raise InputError(message, key="tune.budget")
    driver.begin(budget, _introduction(driver, plan, budget), space.runs.configs.first_info)
    space.run_all()
    driver.give_up_if_all_failed()
    return space.conclude()


class _SpaceSearch:
    """A candidate's trials have consecutive numbers, one for each of `tune.repeat`."""

    def __init__(self, driver: SearchDriver) -> None:
        self._driver, self._config, self._repeats = driver, driver.config, driver.config.tune.repeats
        self._reserved: dict[int, int] = {}  # the examples that each running trial may still take
        self.runs = WholeRuns(driver, checked_example(self._config))

    def run_all(self) -> None:
        driver = self._driver
        unfinished = [trial for trial in driver.state.trials if not has_ended(trial)]
        while True:
            while len(self._reserved) < driver.slots and driver.seconds_left > 0:
                if not self._start(unfinished.pop(0) if unfinished else None):
                    break
            if not self._reserved:
                return
            trial = driver.next_ended(self.runs.describe)
            del self._reserved[trial.number]
            self.runs.remove_weights(but=[leader.trials[0] for leader in self._ranked()[:1]])

    def _start(self, unfinished: TrialRecord | None) -> bool:
        """Start a trial, and return whether there is room for more. A candidate is begun only if all of it fits."""
        driver, repeats = self._driver, self._repeats
        place, candidates = len(driver.state.trials) % len(repeats), self._candidates()
        is_new = unfinished is None and place == 0
        if unfinished:
            settings = unfinished.settings
        elif not is_new:
            settings = candidates[-1].settings | repeats[place]
        elif (
            len(driver.state.trials) + len(repeats) > driver.budget.trials
            or (drawn := next_settings(self._config, [(one.settings, one.mean) for one in candidates])) is None
        ):
            return False
        else:
            settings = drawn | repeats[0]
        if (job := self.runs.job(settings, unfinished)) is None:
            return True
        committed = driver.examples_spent + sum(self._reserved.values())
        if is_new and committed + len(repeats) * job.plan.total_examples > driver.budget.examples:
            return False
        self._reserved[self.runs.start(settings, unfinished, job)] = job.plan.total_examples
        return True

    def _candidates(self) -> list[Candidate]:
        trials, count = self._driver.state.trials, len(self._repeats)
        groups = [trials[first : first + count] for first in range(0, len(trials), count)]
        found = [
            self.runs.candidate({key: of[0].settings[key] for key in self._config.tune.space}, of) for of in groups
        ]
        return [one if len(one.trials) == count else replace(one, status="stopped") for one in found]

    def _ranked(self) -> list[Candidate]:
        """Those with a value, best first. Completed ones lead, since the best model must be what its config gives."""
        sign = self._config.evaluation.sign
        scored = [one for one in self._candidates() if one.mean is not None]
        return sorted(scored, key=lambda one: (one.status != "completed", sign * (one.mean or 0)))

    def conclude(self) -> tuple[TuneResult, Config | None]:
        driver, ranked, monitor = self._driver, self._ranked(), self._config.evaluation.monitor
        if not ranked:
            each = " in every repeat" if self._config.tune.repeat else ""
            raise TrainingError(f"No trial gave a finite {monitor}{each}. See {driver.folder.log}")
        winner, folder, count = ranked[0], driver.folder, len(driver.state.trials)
        assert winner.mean is not None
        first = driver.state.trials[winner.trials[0] - 1]  # and not the luckiest
        source, best = RunFolder(folder.trial(first.number)), self.runs.configs.of(first.settings, str(folder.best_run))
        folder.publish(source, best)
        caveats = [
            *([] if winner.status == "completed" else ["No trial ran to its end, so raise tune.budget."]),
            *_about_repeats(ranked, len(self._candidates())),
        ]
        cost = driver.describe_cost(count, self.runs.plan)
        values = ", ".join(f"{key}={shown(value)}" for key, value in winner.settings.items())
        is_own = not any(key.startswith(tuple(winner.settings)) for key in differences(self._config, best, ()))
        answer = [
            f"The best is trial {first.number}: {values}",
            f"It gives {monitor} {_mean_and_spread(winner)}." + " These are the config's own settings." * is_own,
            short_paths(f"Its config is {folder.best_config}, and its run is {folder.best_run}"),
            f"Next: {command_line('report', folder.output)}",
        ]
        summary = ["", *_table(self._config, ranked[:_TRIALS_SHOWN]), *driver.summarize([cost], caveats, answer)]
        plan = source.read_plan()
        return TuneResult(
            trials=count,
            examples_spent=driver.examples_spent,
            seconds=driver.state.seconds,
            monitor=monitor,
            goal="model",
            recommended={"global_batch_size": plan.global_batch_size, "lr": plan.lr},
            best_config=str(folder.best_config),
            best=Best(first.number, winner.settings, winner.mean, str(folder.best_run)),
            candidates=ranked + [one for one in self._candidates() if one.mean is None],
            summary=summary,
            conclusions=[*caveats, cost],
        ), best


def _mean_and_spread(one: Candidate) -> str:
    assert one.mean is not None
    return f"{one.mean:.4g}" if one.spread is None else f"{measured(one.mean, one.spread)} ± {one.spread:.2g}"


def _table(config: Config, ranked: list[Candidate]) -> list[str]:
    def cells(one: Candidate) -> list[str]:
        numbers = f"{one.trials[0]}-{one.trials[-1]}" if len(one.trials) > 1 else str(one.trials[0])
        return [numbers, *map(shown, one.settings.values()), _mean_and_spread(one), one.status]

    return table(["trial", *config.tune.space, config.evaluation.monitor, ""], [*map(cells, ranked)])


def _about_repeats(ranked: list[Candidate], candidates: int) -> list[str]:
    first, runs = ranked[0], len(ranked[0].trials)
    if runs == 1:
        return []
    sentences = [f"Each value is the mean of {runs} runs, ± their standard deviation. best/ is the winner's first."]
    if len(ranked) > 1 and len(ranked[1].trials) == runs:
        gaps = [(own or 0) - (other or 0) for own, other in zip(first.values, ranked[1].values, strict=True)]
        if abs(fmean(gaps)) <= 2 * stdev(gaps) / math.sqrt(runs):
            sentences.append(f"Its lead over the next, from trial {ranked[1].trials[0]}, is within the noise.")
    if unranked := candidates - len(ranked):
        sentences.append(f"Not ranked, since a run gave no value: {counted(unranked, 'candidate')}.")
    return sentences


def _introduction(driver: SearchDriver, plan: Plan, budget: Budget) -> list[str]:
    config, schedule = driver.config, Schedule(driver.config, plan)
    method = "Optuna's TPE" if config.tune.search == "optuna" else "Grids in order, and the rest at random"
    prunes = config.tune.uses_asha
    pruning = "ASHA stops the worse two thirds at a ninth and at a third of the run." if prunes else ""
    maximum = budget.in_words(plan)
    if math.isfinite(budget.trials):
        maximum += f", which unpruned is {amount_of_work(int(budget.trials) * plan.total_examples, plan)}"
    lines = labelled(
        {
            "Space": [", ".join(config.tune.space) + "."],
            "Search": [f"{method}.", pruning],
            "Repeats": repeats_in_words(config),
            "Cost": [f"At most {maximum}.", driver.where],
        }
    )
    if prunes and not any(map(schedule.evaluates_at, range(1, plan.total_steps // 2 + 1))):
        lines.append(
            "Warning: no evaluation falls in the first half of the run, so little is pruned. Lower evaluation.every."
        )
    return lines
