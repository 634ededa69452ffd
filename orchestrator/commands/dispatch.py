"""The way into `run`, `tune` and `verify` for the command line and the API. Only a SLURM job imports SLURM's code."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from orchestrator.environment import in_slurm_job

if TYPE_CHECKING:
    from collections.abc import Callable

    from orchestrator.config.schema import Config
    from orchestrator.launch.job import Options
    from orchestrator.reporting.console import Console
    from orchestrator.store.records import Result
    from orchestrator.store.trials import TuneResult

Answer = TypeVar("Answer")


def once(work: Callable[[Options], Answer], options: Options, call: object) -> Answer:
    """Do the work. Under `srun` task 0 does it for all the tasks, which must agree on `call`."""
    if not in_slurm_job():
        return work(options)
    from orchestrator.launch.slurm.coordinator import once_for_all_tasks

    return once_for_all_tasks(lambda open_site: work(replace(options, open_site=open_site)), call, options.owns_process)


def run(config: Config, options: Options, console: Console) -> Result:
    if in_slurm_job():
        from orchestrator.commands.slurm import run as command
    else:
        from orchestrator.commands.run import run as command
    return command(config, options, console)


def tune(config: Config, options: Options, console: Console) -> TuneResult:
    if in_slurm_job():
        from orchestrator.commands.slurm import tune as command
    else:
        from orchestrator.commands.tune import tune as command
    return command(config, options, console)
