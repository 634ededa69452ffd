"""The search for a batch size and its learning rate: it runs what a sweep asks for, and times a step of each size."""

from dataclasses import asdict, replace

from orchestrator.config.differences import differences
from orchestrator.config.loading import replace_settings
from orchestrator.config.schema import Config
from orchestrator.errors import InputError
from orchestrator.formatting import wrapped
from orchestrator.launch.job import Job
from orchestrator.planning.plan import resolve
from orchestrator.planning.task_info import TaskInfo
from orchestrator.search.configs import LR, SIZE, inspect_with, lengths_in_examples, recommended_config
from orchestrator.search.driver import Budget, SearchDriver, usual_examples
from orchestrator.search.speed.summary import (
    advice,
    answer_of,
    caveats_of,
    findings,
    introduction,
    is_config_kept,
    recommendation,
    results_table,
)
from orchestrator.search.speed.sweep import (
    Attempt,
    Design,
    Sweep,
    design_search,
    first_step,
    probe_config,
)
from orchestrator.search.timing import FRACTION_FOR_TIMING, Timing, time_steps
from orchestrator.search.trial_spec import Probe
from orchestrator.storage.paths import StoragePath, move
from orchestrator.store.checkpoints import copy_checkpoint, newest_checkpoint
from orchestrator.store.records import Plan
from orchestrator.store.run_folder import RunFolder
from orchestrator.store.trials import TrialRecord, TuneResult

_DECIDES_A_CHECKPOINT = (
    *("task.", "data.", "optimizer.name", "optimizer.options"),
    *("training.seed", "training.shuffle", "training.precision"),
)


class _Probes:
    def __init__(self, driver: SearchDriver, info: TaskInfo, plan: Plan, sweep: Sweep) -> None:
        self._driver, self._info, self._plan, self._sweep = driver, info, plan, sweep
        self._trials, self._monitor = driver.state.trials, driver.config.evaluation.monitor

    def sweep(self) -> None:
        driver, sweep, logged_target = self._driver, self._sweep, self._sweep.target
        for attempts in sweep.rounds():
            if sweep.target is not None and logged_target is None:
                logged_target = sweep.target
                driver.log(f"The target is {self._monitor} {sweep.sign * sweep.target:.10g}.")
            # A trial starts only if it fits at its longest, so the budget is never overrun.
            room = driver.budget.examples * (1 - FRACTION_FOR_TIMING) - sum(one.ending.examples for one in sweep.tried)
            numbers = []
            for attempt in attempts:
                numbers.append(self._trial_for(attempt, room))
                room -= attempt.size * attempt.steps if numbers[-1] else 0
            while any(number and not self._trials[number - 1].ending for number in numbers):
                driver.next_ended(self._describe)
            for attempt, number in zip(attempts, numbers, strict=True):
                sweep.record(attempt, self._trials[number - 1].ending if number else None)
            driver.give_up_if_all_failed(after=3)
        driver.give_up_if_all_failed()

    def timings(self) -> dict[int, Timing]:
        """Time a step of each size that reached the target, on the run's own workers and with no trial beside it."""
        workers, rates = self._plan.workers, {one.size: one.lr for one, _ in self._sweep.winners()}

        def work_of(size: int, steps: int) -> tuple[Job, Probe]:
            return self._work(Attempt(size, rates[size], steps, Probe()), workers)

        return time_steps(self._driver, workers, [*rates], work_of)

    def _trial_for(self, attempt: Attempt, room: float) -> int | None:
        """The number of the trial that has made this attempt, or that is now started to. None past the budget."""
        driver, settings = self._driver, {SIZE: attempt.size, LR: attempt.lr}
        known, has_time = next((t for t in self._trials if t.settings == settings), None), driver.seconds_left > 0
        if known and known.ending and not (known.ending.status == "stopped" and has_time):
            return known.number
        if attempt.size * attempt.steps > room or not has_time:
            return None
        if known is None and len(self._trials) >= driver.budget.trials:
            return None
        number = (known or driver.add_trial(settings, attempt.steps)).number
        self._trials[number - 1] = TrialRecord(number, settings, attempt.steps)
        probe = replace(attempt.probe, validation_examples=self._sweep.design.validation_examples)
        if not driver.config.tune.prune:
            probe = replace(probe, leader=())
        driver.start(number, *self._work(replace(attempt, probe=probe), driver.trial_workers))
        return number

    def _work(self, attempt: Attempt, workers: int) -> tuple[Job, Probe]:
        driver, design, probe = self._driver, self._sweep.design, attempt.probe
        lengths = lengths_in_examples(driver.config, self._plan)
        kept = {key: one for key, one in lengths.items() if key in ("task.unfreeze", "evaluation.global_batch_size")}
        config = probe_config(replace_settings(driver.config, kept), design, attempt.size, attempt.lr, attempt.steps)
        if design.start_examples:
            probe = replace(probe, checkpoint=driver.folder.checkpoint, first_step=first_step(design, attempt.size))
        job, plan = driver.job(config, self._info, workers), self._plan
        # Or a small batch would spend its time evaluating. The size stays automatic, so it shrinks if it does not fit.
        if config.evaluation.batch_size == "auto" and plan.device == "cpu":
            size = plan.evaluation_batch_size * (1 if plan.tokens_per_example else 8)
            job = replace(job, plan=replace(job.plan, evaluation_batch_size=size))
        return job, probe

    def _describe(self, trial: TrialRecord) -> str:
        assert trial.ending is not None
        ending, last = trial.ending, trial.ending.curve[-1][1] if trial.ending.curve else None
        verb = {"reached": "reached the target", "completed": "ran to its end"}.get(ending.status, ending.status)
        at = "" if ending.status == "failed" else f" at step {ending.steps:,}"
        value = "" if last is None else f", {self._monitor} {last:.4g}"
        return f"batch {trial.settings[SIZE]:>5,}  lr {trial.settings[LR]:<9g} {verb}{at}{value}"


def search(driver: SearchDriver) -> tuple[TuneResult, Config | None]:
    config, state, folder = driver.config, driver.state, driver.folder
    start = None if driver.is_resumed else _run_to_start_from(config)
    # With what was fitted before, a built-in task notices data that has changed since.
    data_state = folder.shared.read_data_state() if driver.is_resumed else start.read_data_state() if start else None
    info = inspect_with(config, data_state)
    plan, given = resolve(config, info, driver.devices), config.tune.budget
    budget = Budget(examples=usual_examples(plan)) if isinstance(given, str) else Budget.of(given, plan)
    checkpoint = newest_checkpoint(start) if start else None
    if driver.is_resumed:
        design = Design(**state.design)
        if design.epoch_examples != info.sizes["train"]:
            raise InputError("The training data has changed since this search began. Start again with --restart.")
    else:
        seen = start.read_plan().batching.examples_after(checkpoint.state.step) if start and checkpoint else 0
        design = design_search(config, info, plan, budget, seen)
    state.design = asdict(design)
    driver.note_changes(folder.shared, config, info)
    staged = folder.path / ".start"  # a restart is about to move the best run, which may be the one named
    if checkpoint:
        copy_checkpoint(checkpoint, staged)
    driver.begin(budget, introduction(config, plan, design, budget, driver.where), info)
    if checkpoint:
        folder.checkpoint.remove()
        move({staged: folder.checkpoint})

    sweep = Sweep(design, config.tune.target, config.evaluation.maximises)
    probes = _Probes(driver, info, plan, sweep)
    probes.sweep()
    return _conclude(driver, plan, sweep, probes.timings())


def _run_to_start_from(config: Config) -> RunFolder | None:
    if config.tune.start_from is None:
        return None
    key = "tune.start_from"
    run = RunFolder(StoragePath.from_user(config.tune.start_from, key, key))
    if not run.is_run:
        raise InputError(f"{key}: {run.path} is not a run's folder.", key=key)
    differing = differences(run.read_config(as_written=True), config)
    if changes := [name for name in differing if name.startswith(_DECIDES_A_CHECKPOINT)]:
        raise InputError(
            f"{key}: that run has another {', '.join(changes)}, so its checkpoint does not apply.", key=key
        )
    return run


def _conclude(
    driver: SearchDriver, plan: Plan, sweep: Sweep, timings: dict[int, Timing]
) -> tuple[TuneResult, Config | None]:
    config, folder = driver.config, driver.folder
    answer, best = answer_of(config, sweep, timings), None
    trials, chosen = len(sweep.tried), recommendation(plan, answer)
    is_kept = is_config_kept(plan, chosen)
    use, caveats = advice(config, plan, sweep, answer), caveats_of(plan, sweep, answer)
    notes = [*findings(plan, sweep, answer), driver.describe_cost(trials, plan)]
    details, ending = wrapped(notes), wrapped(use)
    if chosen:
        from orchestrator.search.speed.plots import draw_all  # only now, as matplotlib is slow to import

        draw_all(sweep, answer, folder.path)
        best = recommended_config(config, plan, *chosen)
        details.append(f"Its plots are in {folder.path}")
        ending.append(driver.command_to_train(is_kept))
    return TuneResult(
        trials=trials,
        examples_spent=driver.examples_spent,
        seconds=driver.state.seconds,
        monitor=config.evaluation.monitor,
        goal="speed",
        recommended={"global_batch_size": chosen[0], "lr": chosen[1]} if chosen else None,
        is_config_kept=is_kept if chosen else None,
        best_config=str(folder.best_config) if best else None,
        target=None if sweep.target is None else sweep.sign * sweep.target,
        critical_batch_size=answer.fit.size,
        critical_batch_size_interval=(answer.fit.low, answer.fit.high),
        rate_exponent=answer.exponent,
        cheapest=answer.cheapest.global_batch_size if answer.cheapest else None,
        fastest=answer.fastest.global_batch_size if answer.fastest else None,
        useful_workers=answer.useful_workers,
        batch_sizes=answer.rows,
        summary=[*results_table(config, plan, sweep, answer), *driver.summarize(details, caveats, ending)],
        conclusions=[*use, *caveats, *notes],
    ), best
