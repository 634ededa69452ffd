"""The search for a batch size and its rate."""

import shutil
from dataclasses import asdict, replace

from orchestrator.commands.searching import Searching
from orchestrator.config.comparing import differences
from orchestrator.config.loading import source_folders
from orchestrator.config.schema import Config
from orchestrator.errors import InputError
from orchestrator.launch.messages import Job, Trial
from orchestrator.maths.batching import deal
from orchestrator.planning.probes import Probe
from orchestrator.planning.resolving import resolve
from orchestrator.planning.survey import Survey, open_on_the_driver, survey_task
from orchestrator.planning.words import counted
from orchestrator.reporting.console import unprinted
from orchestrator.search import words
from orchestrator.search.answer import Timing, answer_of
from orchestrator.search.budget import Budget, amount_of_work, usual_examples
from orchestrator.search.configs import first_step, probe_config, recommended_config
from orchestrator.search.design import Design, design_search
from orchestrator.search.sweep import Attempt, Sweep
from orchestrator.store.checkpoints import copy_checkpoint, newest_checkpoint
from orchestrator.store.folder import RunFolder
from orchestrator.store.records import Plan
from orchestrator.store.trials import TrialRecord, TuneResult
from orchestrator.tasks.opening import OpenTask

_SIZE, _RATE = "training.global_batch_size", "optimizer.lr"
_TIMED_STEPS = (8, 30)  # the fewest and the most
_SHARE_FOR_TIMING = 0.06


def search(searching: Searching) -> tuple[TuneResult, Config | None]:
    config, state, folder = searching.config, searching.state, searching.folder
    start = None if searching.is_resumed else _run_to_start_from(config)
    # With what was fitted before, a built-in task notices data that has changed since.
    fitted = folder.read_fitted() if searching.is_resumed else start.read_fitted() if start else None
    with unprinted():
        opened = OpenTask(config, source_folders(config), fitted) if fitted else open_on_the_driver(config)
        survey = survey_task(opened, config)
    plan, given = resolve(config, survey, searching.devices), config.tune.budget
    budget = Budget(examples=usual_examples(plan)) if isinstance(given, str) else Budget.of(given, plan)
    checkpoint = newest_checkpoint(start) if start else None
    if searching.is_resumed:
        design = Design(**state.design)
        if design.epoch_examples != survey.sizes["train"]:
            raise InputError("The training data has changed since this search began. Start afresh with --restart.")
    else:
        seen = start.read_plan().batching.examples_after(checkpoint.state.step) if start and checkpoint else 0
        design = design_search(config, survey, plan, budget, seen)
    state.design = asdict(design)
    staged = folder.path / ".start"  # a restart is about to move the best run, which may be the one named
    if checkpoint:
        copy_checkpoint(checkpoint, staged)
    searching.begin(budget, words.introduction(config, plan, design, budget, searching.where))
    folder.keep_fitted(survey.fitted)
    if checkpoint:
        shutil.rmtree(folder.checkpoint, ignore_errors=True)
        staged.rename(folder.checkpoint)

    trials = _Trials(searching, survey, plan, Sweep(design, config.tune.target, config.evaluation.maximises))
    trials.sweep_all()
    return _concluded(searching, plan, trials.sweep, trials.timings())


class _Trials:
    def __init__(self, searching: Searching, survey: Survey, plan: Plan, sweep: Sweep) -> None:
        self._searching, self._survey, self._plan, self.sweep = searching, survey, plan, sweep

    def sweep_all(self) -> None:
        searching, has_said_target = self._searching, self.sweep.target is not None
        for attempts in self.sweep.rounds():
            if not has_said_target and self.sweep.target is not None:
                has_said_target = True
                searching.say(
                    f"The target is {searching.config.evaluation.monitor} {self.sweep.sign * self.sweep.target:.10g}."
                )
            numbers = self._start_round(attempts)
            while any(number and not searching.state.trials[number - 1].ending for number in numbers):
                searching.next_ended(self._describe)
            for attempt, number in zip(attempts, numbers, strict=True):
                self.sweep.record(attempt, searching.state.trials[number - 1].ending if number else None)
            searching.give_up_if_all_failed(after=3)
        searching.give_up_if_all_failed()

    def _start_round(self, attempts: list[Attempt]) -> list[int | None]:
        """Return each attempt's trial, or None where it might overrun the budget."""
        searching, numbers = self._searching, list[int | None]()
        room = searching.budget.examples * (1 - _SHARE_FOR_TIMING) - sum(t.ending.examples for t in self.sweep.tried)
        for attempt in attempts:
            settings = {_SIZE: attempt.size, _RATE: attempt.lr}
            known = next((trial for trial in searching.state.trials if trial.settings == settings), None)
            is_cut_short = known and known.ending and known.ending.status == "stopped" and searching.seconds_left > 0
            has_ended = known and known.ending and not is_cut_short
            most = attempt.size * attempt.steps
            is_affordable = most <= room and (known or len(searching.state.trials) < searching.budget.trials)
            if not (has_ended or (is_affordable and searching.seconds_left > 0)):
                numbers.append(None)
                continue
            room -= most
            number = (known or searching.note(settings, attempt.steps)).number
            numbers.append(number)
            if not has_ended:
                searching.state.trials[number - 1] = TrialRecord(number, settings, attempt.steps)
                probe = attempt.probe if searching.config.tune.prune else replace(attempt.probe, leader=())
                probe = replace(probe, validation_examples=self.sweep.design.validation_examples)
                searching.start(number, *self._work(attempt, probe, searching.trial_workers))
        return numbers

    def _work(self, attempt: Attempt, probe: Probe, workers: int) -> tuple[Job, Probe]:
        searching, design = self._searching, self.sweep.design
        config = probe_config(searching.config, self._plan, design, attempt.size, attempt.lr, attempt.steps, workers)
        if design.start_examples:
            probe = replace(probe, checkpoint=searching.folder.checkpoint, first_step=first_step(design, attempt.size))
        return searching.job(config, self._survey, workers), probe

    def _describe(self, trial: TrialRecord) -> str:
        assert trial.ending is not None
        ending, monitor = trial.ending, self._searching.config.evaluation.monitor
        value = f", {monitor} {ending.curve[-1][1]:.4g}" if ending.curve and ending.curve[-1][1] is not None else ""
        verb = {"reached": "reached the target", "completed": "ran to its end"}.get(ending.status, ending.status)
        at = "" if ending.status == "failed" else f" at step {ending.steps:,}{value}"
        return f"batch {trial.settings[_SIZE]:>5,}  rate {trial.settings[_RATE]:<9g} {verb}{at}"

    def timings(self) -> dict[int, Timing]:
        """A step of each size that reached the target, on the run's own workers and with no trial beside it."""
        searching, workers, won = self._searching, self._plan.workers, [one for one, _ in self.sweep.winners()]
        affordable = searching.budget.examples * _SHARE_FOR_TIMING / sum(one.size for one in won) if won else 0
        steps = int(min(max(affordable, _TIMED_STEPS[0]), _TIMED_STEPS[1]))
        work = {one.size: self._work(Attempt(one.size, one.lr, steps, Probe()), Probe(), workers) for one in won}

        def stored(size: int) -> float | None:
            settings = {_SIZE: size, "resources.workers": workers}
            return next(
                (t.ending.step_seconds for t in searching.state.timings if t.settings == settings and t.ending), None
            )

        missing = [size for size in work if stored(size) is None]
        is_affordable = searching.examples_spent + steps * sum(missing) <= searching.budget.examples
        if missing and is_affordable and searching.seconds_left > 0:
            searching.say(f"Timing a step of each size on {counted(workers, 'worker')}.")
            endings = searching.pool.time_steps([Trial(0, *work[size]) for size in missing])
            for size, ending in zip(missing, endings, strict=True):
                if ending.step_seconds:
                    searching.state.timings.append(
                        TrialRecord(0, {_SIZE: size, "resources.workers": workers}, steps, ending)
                    )
            if error := next((ending.error for ending in endings if ending.error), None):
                searching.say(f"Warning: a step could not be timed. {error}")
            searching.save()
        return {size: Timing(seconds, _load(job.plan)) for size, (job, _) in work.items() if (seconds := stored(size))}


def _load(plan: Plan) -> int:
    return sum(
        part.stop - part.start for part in deal(plan.full_batch_size, plan.micro_batch_size, 0, plan.workers).values()
    )


def _run_to_start_from(config: Config) -> RunFolder | None:
    if config.tune.start_from is None:
        return None
    run, key = RunFolder(config.tune.start_from), "tune.start_from"
    if not run.holds_a_run:
        raise InputError(f"{key}: {run.path} is not a run's folder.", key=key)
    must_agree = (
        "task.",
        "data.",
        "optimizer.name",
        "optimizer.options",
        "training.seed",
        "training.shuffle",
        "training.precision",
    )
    if changes := [name for name in differences(run.read_config(), config) if name.startswith(must_agree)]:
        raise InputError(
            f"{key}: that run has another {', '.join(changes)}, so its checkpoint does not apply.", key=key
        )
    return run


def _concluded(
    searching: Searching, plan: Plan, sweep: Sweep, timings: dict[int, Timing]
) -> tuple[TuneResult, Config | None]:
    config, folder = searching.config, searching.folder
    micro_batch_size = None if config.training.micro_batch_size == "auto" else config.training.micro_batch_size
    answer, best = answer_of(sweep, timings, micro_batch_size), None
    trials, chosen = len(sweep.tried), answer.recommended
    summary = ["", *words.conclusion(config, plan, sweep, answer, plan.workers)]
    summary.append(f"The search took {counted(trials, 'trial')} and {amount_of_work(searching.examples_spent, plan)}.")
    if chosen and chosen.lr:
        from orchestrator.search.plots import draw_all  # only now, as matplotlib is slow to import

        draw_all(sweep, answer, folder.path)
        best = recommended_config(config, plan, chosen.global_batch_size, chosen.lr)
        summary += [f"Its plots are in {folder.path}", f"To train: python -m orchestrator run {folder.best_config}"]
    return TuneResult(
        trials=trials,
        examples_spent=searching.examples_spent,
        seconds=searching.state.seconds,
        monitor=config.evaluation.monitor,
        recommended={"global_batch_size": chosen.global_batch_size, "lr": chosen.lr} if chosen else None,
        best_config=str(folder.best_config) if best else None,
        target=None if sweep.target is None else sweep.sign * sweep.target,
        critical_batch_size=answer.fit.size,
        critical_batch_size_interval=(answer.fit.low, answer.fit.high),
        rate_exponent=answer.exponent,
        cheapest=answer.cheapest.global_batch_size if answer.cheapest else None,
        fastest=answer.fastest.global_batch_size if answer.fastest else None,
        useful_workers=answer.useful_workers,
        batch_sizes=answer.rows,
        summary=summary,
    ), best
