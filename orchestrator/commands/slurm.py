"""`slurm`, and what `run` and `tune` do differently inside a SLURM job."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from orchestrator.commands import run as running
from orchestrator.commands import tune as tuning
from orchestrator.config.schema import Config
from orchestrator.errors import InputError, Interrupted
from orchestrator.launch.job import Options
from orchestrator.launch.slurm.allocation import current_step, requeues
from orchestrator.launch.slurm.rendezvous import ON_ITS_OWN
from orchestrator.launch.slurm.sbatch import JobsRestart, Request, batch_script, requeue, was_warned
from orchestrator.reporting.console import Console
from orchestrator.reporting.trackers.tracker import check_trackers
from orchestrator.storage.paths import StoragePath
from orchestrator.store.records import Result
from orchestrator.store.run_folder import RunFolder
from orchestrator.store.search_folder import SearchFolder
from orchestrator.store.trials import TuneResult


def script(config: Config, path: str, overrides: Sequence[str], request: Request, searches: bool) -> str:
    running.check_workers_can_import(config)
    check_trackers(config.tracking)  # the job has this Python and these variables, and may wait hours to start
    arguments = ["tune" if searches else "run", path if "://" in path else str(Path(path).absolute()), *overrides]
    return batch_script(config.output.rstrip("/").rpartition("/")[2], arguments, config.resources, request)


def run(config: Config, options: Options, console: Console) -> Result:
    try:
        return running.run(config, _in_a_job(options, _restart(config, options, searches=False), console), console)
    except Interrupted as interruption:
        if was_warned():
            # A run that has begun to train takes a step before it stops, and one that has not reports step 0.
            stopped = interruption.result
            console.log(requeue(has_advanced=isinstance(stopped, Result) and stopped.steps > 0))
        raise


def tune(config: Config, options: Options, console: Console) -> TuneResult:
    restart = _restart(config, options, searches=True)
    options = _in_a_job(options, restart, console)
    before = _ended_trials(config) if not options.restart else 0
    try:
        return tuning.tune(config, options, console)
    except Interrupted:
        if was_warned():
            is_ours = restart is None or restart.is_done  # and not the earlier search, still in its place
            console.log(requeue(has_advanced=is_ours and _ended_trials(config) > before))
        raise


def _restart(config: Config, options: Options, searches: bool) -> JobsRestart | None:
    if not options.restart:
        return None
    output = StoragePath.from_user(config.output, "output", "output")
    return JobsRestart(output, SearchFolder(output).state if searches else RunFolder(output).plan)


def _in_a_job(options: Options, restart: JobsRestart | None, console: Console) -> Options:
    if options.in_process and (step := current_step()):
        raise InputError(
            f"--in-process is one worker, and the rest of SLURM's {step.tasks} tasks would idle. Leave it out, or use "
            f"one task. {ON_ITS_OWN}"
        )
    if restart and requeues() and restart.is_done:
        console.log("This job was requeued, so it goes on where it stopped: it has done its --restart already.")
        return replace(options, restart=False)
    if restart:
        restart.note_as_due()
    return options


def _ended_trials(config: Config) -> int:
    stored = SearchFolder(config.output).read()
    return sum(trial.ending is not None for trial in stored[1].trials) if stored else 0
