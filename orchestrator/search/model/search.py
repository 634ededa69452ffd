"""The search for the best model: it decides whether the run can be tried whole, runs the trials, and concludes."""

import math
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from orchestrator.config.durations import Duration
from orchestrator.config.loading import replace_settings
from orchestrator.config.schema import Config
from orchestrator.errors import InputError
from orchestrator.launch.job import Job
from orchestrator.planning.schedule import Units
from orchestrator.search.configs import (
    LR,
    SIZE,
    Settings,
    check_first_guess,
    listed_sizes,
    lr_exponent,
    recommended_config,
    size_and_lr,
    timed_settings,
    validation_sample,
)
from orchestrator.search.driver import Budget, SearchDriver, examples_of_a_short_run, usual_examples
from orchestrator.search.model import forecast_summary, full_length_summary, summary
from orchestrator.search.model.forecast import forecast
from orchestrator.search.model.full_length import USUAL_RUNS, FullLength
from orchestrator.search.model.horizons import Horizon, Horizons, design_horizons
from orchestrator.search.model.results import Point
from orchestrator.search.model.rounds import RoundRunner
from orchestrator.search.timing import FRACTION_FOR_TIMING, time_steps, workers_worth_using
from orchestrator.search.trial_spec import Probe
from orchestrator.search.whole_runs import WholeRuns
from orchestrator.store.trials import BatchSizeRow, Comparison, Prediction, TuneResult

_SEED, _DURATION = "training.seed", "training.duration"
_RUNS_FOR_A_LISTED_SIZE, _MAX_RUNS = 2, 24
_RUNS_TO_TRY_IT_WHOLE = 3
_MAX_WARMUP = 0.3  # of a horizon. With the run's own fraction, a short trial would fail at rates that the run bears


def search(driver: SearchDriver) -> tuple[TuneResult, Config | None]:
    return _ModelSearch(driver).run()


class _ModelSearch:
    def __init__(self, driver: SearchDriver) -> None:
        self._driver, self._config, self._repeats = driver, driver.config, driver.config.tune.repeats
        for key in self._config.tune.repeat:
            if key in (LR, _DURATION) or key.startswith(("optimizer.scale_lr", SIZE, "training.per_worker_batch_size")):
                message = f"tune.repeat: the search sets {key} itself. To choose its values, move it to tune.space."
                raise InputError(message, key=f"tune.repeat.{key}")
        self._runs = WholeRuns(driver, {})
        self._plan = plan = self._runs.plan
        check_first_guess(plan)
        info = self._runs.configs.first_info
        self._own = Point(plan.full_batch_size, plan.lr, plan.total_examples)
        self._is_short = plan.total_examples <= examples_of_a_short_run(plan)
        self._listed = listed_sizes(self._config, info)
        self._exponent = lr_exponent(plan, info)

    def run(self) -> tuple[TuneResult, Config | None]:
        driver, plan, design = self._driver, self._plan, self._driver.state.design
        budget, allowance = self._budget()
        if "horizons" not in design:
            design["horizons"] = [*map(asdict, self._horizons(budget, allowance))]
        # What a larger budget has paid for still counts under a smaller one.
        design["allowance"] = allowance = max(allowance, design.get("allowance", 0))
        planner: FullLength | Horizons
        if horizons := [Horizon(**stored) for stored in design["horizons"]]:
            share = allowance * (1 - FRACTION_FOR_TIMING) if math.isfinite(budget.examples) else math.inf
            planner = Horizons(self._own, horizons, self._exponent, share)
        else:
            sizes = self._listed or ([self._own.size] if plan.stages else None)
            planner = FullLength(
                self._own, sizes, plan.train_examples, self._exponent, min(allowance, self._max_examples)
            )
        runner = RoundRunner(driver, self._runs, planner, partial(self._settings_of, bool(horizons)))
        if horizons:
            runner.validation_examples = validation_sample(plan, horizons[-1].examples)
        driver.begin(budget, summary.introduction(driver, plan, budget, planner, runner), self._runs.configs.first_info)
        runner.run()
        return self._tried(planner, runner) if isinstance(planner, FullLength) else self._predicted(planner)

    def _budget(self) -> tuple[Budget, float]:
        """The budget, and the examples that the planner may spend for each repeat."""
        plan, given, repeats = self._plan, self._config.tune.budget, len(self._repeats)
        runs = USUAL_RUNS + _RUNS_FOR_A_LISTED_SIZE * max(len(self._listed or ()) - 2, 0)
        usual = runs * plan.total_examples if self._is_short else usual_examples(plan)
        budget = Budget(examples=usual * repeats) if isinstance(given, str) else Budget.of(given, plan)
        if math.isfinite(budget.trials) and self._is_short:
            return budget, budget.trials // repeats * plan.total_examples
        if math.isfinite(budget.examples):
            return budget, budget.examples / repeats
        return budget, self._max_examples if self._is_short else usual

    @property
    def _max_examples(self) -> int:
        """The examples beyond which a search at full length has little left to try."""
        return (_MAX_RUNS + 2 * _RUNS_FOR_A_LISTED_SIZE * len(self._listed or ())) * self._plan.total_examples

    def _horizons(self, budget: Budget, allowance: float) -> list[Horizon]:
        """There are none where the run is to be tried at full length."""
        runs, is_in_trials = allowance / self._own.examples, math.isfinite(budget.trials)
        if runs >= _RUNS_TO_TRY_IT_WHOLE or (runs and is_in_trials and self._is_short):
            return []
        share = allowance * (1 - FRACTION_FOR_TIMING)
        if (horizons := design_horizons(self._own, self._listed, self._plan.train_examples, share)) or runs >= 2:
            return horizons
        raise InputError(
            "tune.budget is too small for complete runs, and shorter ones would have too few steps to tell anything. "
            f"Raise it to {100 * _RUNS_TO_TRY_IT_WHOLE * len(self._config.tune.repeats)}% or more. "
            f"The default is {summary.budget_to_try_it_whole(self._config)}.",
            key="tune.budget",
        )

    def _settings_of(self, is_horizon: bool, point: Point) -> list[tuple[Settings, Settings]]:
        keeps_stages = bool(self._plan.stages) and point.size == self._own.size and not is_horizon
        implied = size_and_lr(self._config, self._plan, None if keeps_stages else point.size, point.lr)
        settings = {key: implied.pop(key) for key in (SIZE, LR) if key in implied}
        if point.examples != self._own.examples:
            settings[_DURATION] = f"{point.examples} examples"
        if is_horizon:
            implied |= self._shortened_schedule(point.examples)
        each = [settings | repeat for repeat in self._repeats]
        if point.seed:
            each = [one | {_SEED: (one.get(_SEED, self._config.training.seed) + point.seed) % 2**32} for one in each]
        return [(one, implied) for one in each]

    def _shortened_schedule(self, examples: int) -> Settings:
        plan, after = self._plan, self._plan.batching.examples_after
        decay = examples * (1 - after(plan.total_steps - plan.decay_steps) / plan.total_examples)

        def in_proportion(length: Duration) -> str:
            fraction = after(Units.of(plan).steps(length, "tune")) / plan.total_examples
            return f"{max(round(fraction * examples), 1)} examples"

        return timed_settings(self._config, in_proportion) | {
            "optimizer.warmup": f"{min(after(plan.warmup_steps), int(_MAX_WARMUP * examples))} examples",
            "optimizer.decay": f"{max(round(decay), 1)} examples" if self._config.optimizer.schedule == "wsd" else None,
            "evaluation.every": "100%",
            "evaluation.intervals": dict.fromkeys(self._config.evaluation.intervals, "100%"),
            "evaluation.early_stopping": None,
            "training.noise_scale": None,
        }

    def _tried(self, planner: FullLength, runner: RoundRunner) -> tuple[TuneResult, Config | None]:
        if self._own not in planner.results or not any(math.isfinite(planner.value(p)) for p in planner.results):
            return self._result(None, summary.no_answer(self._driver, planner))
        from orchestrator.search.model.plots import draw_candidates  # only now, as matplotlib is slow to import

        verdict, comparison = planner.verdict(), None
        draw_candidates(self._config, planner, verdict.chosen, self._driver.folder.path)
        candidates = []
        for point in planner.ranked():
            seeds = [one for one in planner.results if replace(one, seed=0) == point]
            trials = [trial for one in seeds for trial in runner.trials(one)]
            candidates.append(self._runs.candidate({SIZE: point.size, LR: point.lr}, trials))
        if verdict.gain:
            own, other = (self._config.evaluation.sign * mean for mean in verdict.means)
            comparison = Comparison(own if math.isfinite(own) else None, other, verdict.noise, len(verdict.own_runs))
        rows = [
            BatchSizeRow(size, planner.best_at(size).lr, None, None, None, len(tried), planner.is_bracketed(size))
            for size in planner.sizes
            if (tried := planner.at(size))
        ]
        words = full_length_summary.words_of(self._config, self._plan, planner)
        return self._result(verdict.chosen, words, candidates=candidates, comparison=comparison, batch_sizes=rows)

    def _predicted(self, planner: Horizons) -> tuple[TuneResult, Config | None]:
        if not planner.rows():
            return self._result(None, summary.no_answer(self._driver, planner))
        from orchestrator.search.model.plots import draw_forecast

        found = forecast(planner, self._plan.total_examples / self._plan.train_examples, self._listed)
        draw_forecast(self._config, self._plan, found, self._driver.folder.path)
        sizes = sorted({found.size, *planner.horizons[-1].sizes[:2]})
        timings = time_steps(self._driver, self._plan.workers, sizes, self._work_to_time)
        workers = workers_worth_using(self._config, found.size, timings)
        sign, critical = self._config.evaluation.sign, found.critical_size
        rows = [replace(row, value=sign * row.value) for row in found.rows]
        prediction = Prediction(rows, found.best_lr, found.value.times(sign) if found.value else None, critical)
        return self._result(
            replace(self._own, size=found.size, lr=found.lr),
            forecast_summary.words_of(self._config, self._plan, planner, found, workers),
            prediction=prediction,
            useful_workers=workers,
            critical_batch_size=critical.value if critical else None,
            critical_batch_size_interval=(critical.low, critical.high) if critical else (None, None),
        )

    def _work_to_time(self, size: int, steps: int) -> tuple[Job, Probe]:
        settings = size_and_lr(self._config, self._plan, size, self._own.lr / 100)  # at which nothing diverges
        settings |= self._shortened_schedule(size * steps) | self._repeats[0] | {_DURATION: f"{steps} steps"}
        config = self._runs.configs.of(settings | {"checkpoints.every": "100%"}, str(self._driver.folder.path))
        return self._driver.job(config, self._runs.configs.info(config), self._plan.workers), Probe()

    def _result(self, chosen: Point | None, words: summary.Words, **fields: Any) -> tuple[TuneResult, Config | None]:
        driver, config, own, best = self._driver, self._config, self._own, None
        if chosen == own:
            best = replace_settings(config, {"output": str(driver.folder.best_run)})
        elif chosen:
            is_same_size = chosen.size == own.size and not config.training.per_worker_batch_size
            best = recommended_config(config, self._plan, None if is_same_size else chosen.size, chosen.lr)
        caveats, notes = [*words.caveats, *summary.caveats(driver)], [*words.notes, summary.cost(driver, self._plan)]
        is_kept = chosen == own if chosen else None
        return TuneResult(
            trials=len(driver.state.trials),
            examples_spent=driver.examples_spent,
            seconds=driver.state.seconds,
            monitor=config.evaluation.monitor,
            goal="model",
            recommended={"global_batch_size": chosen.size, "lr": chosen.lr} if chosen else None,
            is_config_kept=is_kept,
            best_config=str(driver.folder.best_config) if best else None,
            summary=summary.lines(driver, replace(words, notes=notes, caveats=caveats), is_kept),
            conclusions=[*words.answer, *caveats, *notes],
            **fields,
        ), best
