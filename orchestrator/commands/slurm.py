"""`slurm`, and what `run` and `tune` add inside a SLURM job: a requeue at the time limit, and one `--restart` only."""

import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from orchestrator.commands import run as run_command
from orchestrator.commands import tune as tune_command
from orchestrator.config.schema import Config
from orchestrator.errors import InputError, Interrupted
from orchestrator.launch.job import Options
from orchestrator.launch.slurm.allocation import current_step, job_id, requeue_count
from orchestrator.launch.slurm.rendezvous import SEPARATE_RUN_HINT
from orchestrator.launch.slurm.sbatch import Request, batch_script
from orchestrator.reporting.console import Console
from orchestrator.reporting.trackers.tracker import check_trackers
from orchestrator.signals import received_signals
from orchestrator.storage.buckets import is_uri
from orchestrator.store.formats import DamagedFile, read_versioned, write_versioned
from orchestrator.store.records import Result
from orchestrator.store.run_folder import RunFolder, output_path
from orchestrator.store.search_folder import SearchFolder
from orchestrator.store.trials import TuneResult


def script(config: Config, path: str, overrides: Sequence[str], request: Request, is_search: bool) -> str:
    """The batch script for the config at `path`."""
    run_command.check_workers_can_import(config)
    check_trackers(config.tracking)  # the job has this Python and these variables, and may wait hours to start
    arguments = ["tune" if is_search else "run", path if is_uri(path) else str(Path(path).absolute()), *overrides]
    return batch_script(config.output.rstrip("/").rpartition("/")[2], arguments, config.resources, request)


def run(config: Config, options: Options, console: Console) -> Result:
    try:
        restart = _RestartMarker(config, is_search=False) if options.restart else None
        return run_command.run(config, _job_options(options, restart, console), console)
    except Interrupted as interruption:
        if signal.SIGUSR1 in received_signals:
            # A run that has begun to train takes a step before it stops, and one that has not reports step 0.
            stopped = interruption.result
            console.log(_requeue(has_advanced=isinstance(stopped, Result) and stopped.steps > 0))
        raise


def tune(config: Config, options: Options, console: Console) -> TuneResult:
    restart = _RestartMarker(config, is_search=True) if options.restart else None
    options = _job_options(options, restart, console)
    before = 0 if options.restart else _ended_trials(config)
    try:
        return tune_command.tune(config, options, console)
    except Interrupted:
        if signal.SIGUSR1 in received_signals:
            is_ours = restart is None or restart.is_done  # and not the earlier search, still in its place
            console.log(_requeue(has_advanced=is_ours and _ended_trials(config) > before))
        raise


class _RestartMarker:
    """A file in the output that makes a job's `--restart` happen once, however early or often the job is requeued."""

    def __init__(self, config: Config, is_search: bool) -> None:
        output = output_path(config)
        # A restart moves this file aside last, and writes the new one first.
        self._witness = SearchFolder(output).state if is_search else RunFolder(output).plan
        self._path = output / f".restart-{job_id()}-{self._witness.name}"

    def write(self) -> None:
        with suppress(OSError):  # the command is about to say what is wrong with its output
            self._path.parent.mkdir()
            write_versioned(self._path, {"earlier": self._witness_time()})

    @property
    def is_done(self) -> bool:
        try:
            return read_versioned(self._path).get("earlier") != self._witness_time()
        except DamagedFile:  # this job has not come as far as writing the marker
            return False

    def _witness_time(self) -> float | None:
        return self._witness.modified() if self._witness.is_file() else None


def _job_options(options: Options, restart: _RestartMarker | None, console: Console) -> Options:
    """The options for this start of the job: without `--restart`, if an earlier start has done that."""
    if options.in_process and (step := current_step()):
        raise InputError(
            f"--in-process is one worker, and the rest of SLURM's {step.tasks} tasks would idle. Leave it out, or use "
            f"one task. {SEPARATE_RUN_HINT}"
        )
    if restart and requeue_count() and restart.is_done:
        console.log("This job was requeued, so it resumes where it stopped: it has done its --restart already.")
        return replace(options, restart=False)
    if restart:
        restart.write()
    return options


def _requeue(has_advanced: bool) -> str:
    """Put the job back in the queue after the warning of its time limit, and return what became of it."""
    job = job_id()
    if set(received_signals) != {signal.SIGUSR1}:
        return f"Job {job} is not requeued: it was also cancelled, pre-empted or out of time."
    if not has_advanced:
        return (
            f"Job {job} is not requeued: it got no further before the warning came, and might never. "
            "Submit it again with a longer --time."
        )
    try:
        done = subprocess.run(["scontrol", "requeue", job], capture_output=True, text=True, check=False)
    except OSError as error:
        return f"Job {job} could not be requeued: scontrol: {error.strerror}. Submit it again to resume."
    if done.returncode > 0:  # the signal that a requeue sets off may reach scontrol too
        return f"Job {job} could not be requeued: {done.stderr.strip()}. Submit it again to resume."
    return f"Job {job} is requeued, and will resume from here."


def _ended_trials(config: Config) -> int:
    stored = SearchFolder(config.output).read()
    return sum(trial.ending is not None for trial in stored[1].trials) if stored else 0
