"""The commands that train or plan for training, and those that check a cluster's file or write a SLURM script."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from orchestrator.cli.options import PASS_ON_UNKNOWN, PATH, exiting, json_flag, takes_a_config

if TYPE_CHECKING:
    from orchestrator.config.schema import Config
    from orchestrator.launch.job import Options
    from orchestrator.reporting.console import Console

_PREPARING = "preparing the task and its data"


@click.command(context_settings=PASS_ON_UNKNOWN)
@takes_a_config
@click.option("--in-process", is_flag=True, help="Use one worker, without Ray: starts quickly, and breakpoint() works.")
@click.option("--restart", is_flag=True, help="Move the earlier run in the output folder aside, and start again.")
@click.option("--extend", is_flag=True, help="Continue a finished run, to a longer training.duration.")
@click.option("--profile", is_flag=True, help="Write a torch profiler trace of five steps into the run's folder.")
@click.option("--verbose", "-v", is_flag=True, help="Also print the whole plan, each worker, and the time and memory.")
def run(config: str, overrides: tuple[str, ...], as_json: bool, **flags: bool) -> None:
    """Train, or resume an unfinished run.

    \b
    orchestrator run config.yaml
    orchestrator run config.yaml resources.workers=8 optimizer.lr=3e-4

    \b
    To start sooner while you iterate, run without Ray, or keep one running (ray start --head):
    orchestrator run config.yaml --in-process
    orchestrator run config.yaml resources.address=auto
    """
    from orchestrator.commands import dispatch

    _once(dispatch.run, config, overrides, as_json, **flags)


@click.command(context_settings=PASS_ON_UNKNOWN)
@takes_a_config
@click.option("--in-process", is_flag=True, help="Run the trials one after another, without Ray.")
@click.option("--restart", is_flag=True, help="Move the earlier search in the output folder aside, and start again.")
@click.option("--verbose", "-v", is_flag=True, help="Also print the table of results, and all that the search found.")
def tune(config: str, overrides: tuple[str, ...], as_json: bool, **flags: bool) -> None:
    """Measure the best batch size and learning rate, or search tune.space.

    \b
    orchestrator tune config.yaml
    orchestrator tune config.yaml 'tune.repeat={training.seed: [0, 1, 2]}'
    orchestrator tune config.yaml tune.batch_sizes=[32,64,128] tune.target=0.15
    """
    from orchestrator.commands import dispatch

    _once(dispatch.tune, config, overrides, as_json, **flags)


def _worker_counts(_context: click.Context, _option: click.Parameter, text: str) -> list[int]:
    counts = text.replace(",", " ").split()
    if len(counts) < 2 or not all(count.isdecimal() and int(count) > 0 for count in counts):
        raise click.BadParameter("give two or more worker counts, as in 1,2,3.")
    return [int(count) for count in counts]


@click.command(context_settings=PASS_ON_UNKNOWN)
@takes_a_config
@click.option("--workers", default="1,2", show_default=True, callback=_worker_counts, help="Worker counts to compare.")
@click.option("--steps", default=5, show_default=True, type=click.IntRange(min=1), help="Steps in each run.")
@click.option("--as-configured", is_flag=True, help="Use the config's precision and GPUs, not float64 on CPUs.")
def verify(
    config: str, overrides: tuple[str, ...], as_json: bool, workers: list[int], steps: int, as_configured: bool
) -> None:
    """Check that the weights do not depend on the worker count.

    \b
    orchestrator verify config.yaml --workers 1,2,3
    """

    def compare(checked: "Config", _: "Options", console: "Console") -> object:
        from orchestrator.commands import verify as command

        return asdict(command.verify(checked, workers, steps, as_configured, console))

    sys.exit(0 if _once(compare, config, overrides, as_json)["passed"] else 1)


def _once(
    command: Callable[["Config", "Options", "Console"], object],
    config: str,
    overrides: Sequence[str],
    as_json: bool,
    **flags: Any,
) -> Any:
    """Load the config and run the command. Under `srun`, task 0 prints, and every task exits as it does."""
    from orchestrator.commands import dispatch
    from orchestrator.config.loading import loaded
    from orchestrator.launch.job import Options

    def work(options: Options) -> object:
        with loaded(config, overrides) as checked:
            from orchestrator.cli.watching import watched

            with watched(checked.resources, _PREPARING) as console:
                return command(checked, options, console)

    with exiting(as_json) as answer:
        outcome = dispatch.once(work, Options(owns_process=True, **flags), call=sys.argv[1:])
        answer(outcome)
    return outcome


@click.command(context_settings=PASS_ON_UNKNOWN)
@takes_a_config
@click.option(
    "--cluster", "cluster_file", type=PATH, metavar="FILE", help="Plan for the cluster that this file describes."
)
@click.option(
    "--show-rows",
    default=0,
    type=click.IntRange(min=0),
    metavar="N",
    help="Print N rows, with what is scored in [[ ]].",
)
def plan(config: str, overrides: tuple[str, ...], as_json: bool, cluster_file: str | None, show_rows: int) -> None:
    """Say which batch size, learning rate and schedule a run would use, and why.

    \b
    orchestrator plan config.yaml resources.workers=8
    orchestrator plan config.yaml resources.workers=8 --cluster cluster/aws.yaml
    """
    from orchestrator.config.loading import loaded
    from orchestrator.environment import in_slurm_job

    with exiting(as_json) as answer:
        if in_slurm_job():
            from orchestrator.launch.slurm.allocation import current_step

            if (step := current_step()) and step.task:  # under srun, the first task speaks for all
                return
        with loaded(config, overrides) as checked:
            from orchestrator.cli.watching import watched

            with watched(checked.resources, _PREPARING):
                text, record = _plan(checked, cluster_file, show_rows)
        print(text)
        answer(record)


def _plan(config: "Config", cluster_file: str | None, rows: int) -> tuple[str, object]:
    if cluster_file is not None:
        from orchestrator.commands.cluster import plan_on

        return plan_on(Path(cluster_file), config, rows)
    from orchestrator.commands import plan as command

    made = command.plan(config, rows=rows)
    return str(made), made


@click.group()
def cluster() -> None:
    """Check a file that describes a Ray cluster.

    \b
    orchestrator cluster check cluster/aws.yaml
    """


@cluster.command()
@click.argument("file", type=PATH)
@json_flag
def check(file: str, as_json: bool) -> None:
    """Validate a `ray up` or KubeRay file offline, and list its nodes and GPUs.

    \b
    orchestrator cluster check cluster/aws.yaml
    """
    with exiting(as_json) as answer:
        from orchestrator.commands import cluster as command

        text, record = command.check(Path(file))
        print(text)
        answer(record)


@click.command(context_settings=PASS_ON_UNKNOWN)
@takes_a_config
@click.option("--nodes", default=1, show_default=True, type=click.IntRange(min=1), help="How many nodes.")
@click.option("--gpus-per-node", metavar="[TYPE:]N", help="GPUs on each node, each with a worker. Default: CPUs.")
@click.option("--time", metavar="H:MM:SS", help="The time limit. The job saves before it, and is requeued.")
@click.option("--partition", metavar="NAME", help="The partition.")
@click.option("--sbatch", "others", multiple=True, metavar="OPTION", help="Another sbatch option: --sbatch=--mem=64G.")
@click.option("--tune", "searches", is_flag=True, help="Run the search, and not the training.")
@click.option("--submit", "submits", is_flag=True, help="Submit the script, instead of printing it.")
def slurm(
    config: str,
    overrides: tuple[str, ...],
    as_json: bool,
    nodes: int,
    gpus_per_node: str | None,
    time: str | None,
    partition: str | None,
    others: tuple[str, ...],
    searches: bool,
    submits: bool,
) -> None:
    """Print a SLURM batch script that runs the config, or submit it.

    \b
    orchestrator slurm config.yaml --nodes 2 --gpus-per-node 4 --time 8:00:00 > job.sh
    orchestrator slurm config.yaml --gpus-per-node 8 --partition gpu --submit
    """
    from orchestrator.config.loading import loaded

    with exiting(as_json) as answer, loaded(config, overrides) as checked:
        from orchestrator.commands import slurm as command
        from orchestrator.launch.slurm.sbatch import Request, submit

        request = Request(nodes, gpus_per_node, time, partition, others)
        script = command.script(checked, config, overrides, request, searches)
        job = submit(script) if submits else None
        if submits:
            click.echo(f"Submitted batch job {job}")
        elif not as_json:
            click.echo(os.fsencode(script), nl=False)
        answer({"script": script, "job_id": job})
