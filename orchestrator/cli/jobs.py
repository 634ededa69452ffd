"""The commands for Ray's Jobs API."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from orchestrator.cli.options import PASS_ON_UNKNOWN, PATH, exiting, json_flag, takes_a_config

if TYPE_CHECKING:
    from orchestrator.commands.jobs import JobCommands

_address = click.option("--address", metavar="URL", help="The dashboard, as http://HEAD:8265. Default: RAY_ADDRESS.")
_job = click.argument("job")


def _connect(address: str | None) -> "JobCommands":
    from orchestrator.launch.jobs.address import dashboard_address

    url = dashboard_address(address)  # before the seconds that importing Ray takes
    from orchestrator.commands.jobs import JobCommands
    from orchestrator.launch.jobs.client import Dashboard
    from orchestrator.reporting.console import Console

    return JobCommands(Dashboard(url), Console(sys.stdout))


@click.command(context_settings=PASS_ON_UNKNOWN)
@takes_a_config
@_address
@click.option("--tune", is_flag=True, help="Submit the config's search, instead of its run.")
@click.option("--detach", is_flag=True, help="Return once the job is submitted, without following its log.")
@click.option("--restart", is_flag=True, help="Move the earlier run or search aside, and start again.")
@click.option("--extend", is_flag=True, help="Continue a finished run, to a longer training.duration.")
@click.option("--include", type=PATH, multiple=True, metavar="PATH", help="A file, folder or glob that the task reads.")
@click.option(
    "--requirements",
    type=click.Path(readable=False, path_type=Path),
    metavar="FILE",
    help="The task's own packages, in pip's format.",
)
@click.option("--env", multiple=True, metavar="NAME[=VALUE]", help="A variable for the job. NAME passes on its value.")
def submit(config: str, as_json: bool, address: str | None, detach: bool, **options: Any) -> None:
    """Train on a Ray cluster, which needs neither this package nor your files.

    \b
    orchestrator submit config.yaml --address http://localhost:8265
    orchestrator submit config.yaml output=s3://bucket/run --env AWS_PROFILE --detach
    """
    if options["extend"] and (options["restart"] or options["tune"]):
        raise click.UsageError("--extend continues a run, so it takes neither --restart nor --tune.")
    from orchestrator.config.loading import load_config
    from orchestrator.errors import InputError

    with exiting(as_json) as answer:
        checked, origins = load_config(config, options["overrides"])
        commands = _connect(address)
        from orchestrator.commands.jobs import SubmitOptions

        try:
            job = commands.submit(checked, origins, SubmitOptions(**options))
        except InputError as error:
            raise InputError(f"{origins.place(error.key)}: {error}" if error.key else str(error)) from None
        if detach:
            commands.log(commands.next_commands(job.id))
            answer({"job": job.id, "output": job.output})
            return
        job, result = commands.follow(job.id)
        answer(result)
    sys.exit(job.exit_code)


@click.group()
def jobs() -> None:
    """List, follow and stop the jobs on a Ray cluster.

    \b
    orchestrator jobs list --address http://localhost:8265
    """


@jobs.command("list")
@_address
@json_flag
def list_jobs(address: str | None, as_json: bool) -> None:
    """List the runs and searches that were submitted.

    \b
    orchestrator jobs list --address http://localhost:8265
    """
    with exiting(as_json) as answer:
        answer(_connect(address).list_jobs())


@jobs.command()
@_job
@_address
@json_flag
def status(job: str, address: str | None, as_json: bool) -> None:
    """Show a job's status, with the last lines of its log.

    \b
    orchestrator jobs status JOB --address http://localhost:8265
    """
    with exiting(as_json) as answer:
        answer(_connect(address).status(job))


@jobs.command()
@_job
@_address
@click.option("--follow", "-f", is_flag=True, help="Follow it until the job ends, and exit with its status.")
def logs(job: str, address: str | None, follow: bool) -> None:
    """Print a job's log.

    \b
    orchestrator jobs logs JOB --follow
    """
    with exiting(as_json=False):
        if follow:
            sys.exit(_connect(address).follow(job)[0].exit_code)
        _connect(address).logs(job)


@jobs.command()
@_job
@_address
@json_flag
def stop(job: str, address: str | None, as_json: bool) -> None:
    """Save a checkpoint and stop a job. Submitting it again resumes it.

    \b
    orchestrator jobs stop JOB
    """
    with exiting(as_json) as answer:
        answer(_connect(address).stop(job))


@jobs.command("carry-out", hidden=True)
def entrypoint() -> None:
    """A submitted job's entrypoint. Its JSON reaches `submit` through the log."""
    with exiting(as_json=True) as answer:
        from orchestrator.commands.job_entrypoint import run_job
        from orchestrator.reporting.console import Console

        answer(run_job(Path.cwd(), Console(sys.stdout)))
