"""The command line. Commands import what they need, so that --help and a config error come at once."""

import errno
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import click

from orchestrator import api
from orchestrator.errors import InputError, Interrupted, TrainingError

Command = TypeVar("Command", bound=Callable[..., Any])
_PASS_ON_UNKNOWN = {"ignore_unknown_options": True}  # to the overrides, whose error says how to write a setting


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
def main() -> None:
    """Train a PyTorch model from one config, with the same result on any number of GPUs."""


_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object, and the rest on stderr.")
_overrides = click.argument("overrides", nargs=-1, metavar="[KEY.PATH=VALUE]...")
_run_folder = click.argument("folder", metavar="RUN", type=Path)


def _takes_a_config(command: Command) -> Command:
    return click.argument("config")(_overrides(_json(command)))


@main.command(context_settings=_PASS_ON_UNKNOWN)
@_takes_a_config
@click.option("--in-process", is_flag=True, help="Use one worker, without Ray: quick, and open to a debugger.")
@click.option("--restart", is_flag=True, help="Move the earlier run in the output folder aside and start afresh.")
def run(config: str, overrides: tuple[str, ...], as_json: bool, in_process: bool, restart: bool) -> None:
    """Train, or resume an unfinished run.

    \b
    orchestrator run config.yaml
    orchestrator run config.yaml resources.workers=8 optimizer.lr=3e-4
    """
    from orchestrator.config.loading import loaded

    with _exiting(as_json) as answer, loaded(config, overrides) as checked:
        from orchestrator.commands import run as command
        from orchestrator.reporting.console import Console

        answer(command.run(checked, command.Options(in_process, restart, owns_process=True), Console(sys.stdout)))


@main.command(context_settings=_PASS_ON_UNKNOWN)
@_takes_a_config
def plan(config: str, overrides: tuple[str, ...], as_json: bool) -> None:
    """Say which batch, rate and schedule a run would use, and why.

    \b
    orchestrator plan config.yaml resources.workers=8
    """
    with _exiting(as_json) as answer:
        made = api.plan(config, overrides)
        print(made)
        answer(made)


@main.command(context_settings=_PASS_ON_UNKNOWN)
@_takes_a_config
@click.option("--in-process", is_flag=True, help="Run the trials one after another, without Ray.")
@click.option("--restart", is_flag=True, help="Move the earlier search in the output folder aside and start afresh.")
def tune(config: str, overrides: tuple[str, ...], as_json: bool, in_process: bool, restart: bool) -> None:
    """Measure which batch size and learning rate to use, or search tune.space.

    \b
    orchestrator tune config.yaml
    orchestrator tune config.yaml tune.batch_sizes=[32,64,128] tune.target=0.15
    """
    from orchestrator.config.loading import loaded

    with _exiting(as_json) as answer, loaded(config, overrides) as checked:
        from orchestrator.commands import tune as command
        from orchestrator.commands.run import Options
        from orchestrator.reporting.console import Console

        answer(command.tune(checked, Options(in_process, restart, owns_process=True), Console(sys.stdout)))


def _worker_counts(_context: click.Context, _option: click.Parameter, text: str) -> list[int]:
    counts = text.replace(",", " ").split()
    if len(counts) < 2 or not all(count.isdecimal() and int(count) > 0 for count in counts):
        raise click.BadParameter("give two or more worker counts, as in 1,2,3.")
    return [int(count) for count in counts]


@main.command(context_settings=_PASS_ON_UNKNOWN)
@_takes_a_config
@click.option("--workers", default="1,2", show_default=True, callback=_worker_counts, help="The counts to compare.")
@click.option("--steps", default=5, show_default=True, type=click.IntRange(min=1), help="Steps on each count.")
@click.option("--as-configured", is_flag=True, help="Use the config's precision and GPUs, not float64 on CPUs.")
def verify(
    config: str,
    overrides: tuple[str, ...],
    as_json: bool,
    workers: list[int],
    steps: int,
    as_configured: bool,
) -> None:
    """Check that a task gives the same weights on several worker counts.

    \b
    orchestrator verify config.yaml --workers 1,2,3
    """
    from orchestrator.config.loading import loaded

    with _exiting(as_json) as answer, loaded(config, overrides) as checked:
        from orchestrator.commands import verify as command
        from orchestrator.reporting.console import Console

        verdict = command.verify(checked, workers, steps, as_configured, Console(sys.stdout))
        answer(verdict)
    sys.exit(0 if verdict.passed else 1)


@main.command()
@_run_folder
@_overrides
@click.option("--data", metavar="PATH", help="Other data to evaluate on: a file, folder, glob or URI.")
@click.option("--split", type=click.Choice(["train", "validation", "test"]), help="Or one of the run's own splits.")
@_json
def evaluate(folder: Path, overrides: tuple[str, ...], data: str | None, split: str | None, as_json: bool) -> None:
    """Measure a run's saved model, by default on its validation data.

    \b
    orchestrator evaluate runs/digits --data test.csv
    """
    if data and split:
        raise click.UsageError("Give --data or --split, not both.")
    with _exiting(as_json) as answer:
        from orchestrator.commands import evaluate as command
        from orchestrator.commands.load import open_run
        from orchestrator.reporting.console import Console

        answer(command.evaluate(open_run(folder, overrides), data, split, Console(sys.stdout)))


@main.command()
@_run_folder
@click.argument("path")
@_overrides
@click.option("--out", required=True, type=Path, metavar="FILE", help="The .csv or .parquet file to write.")
def predict(folder: Path, path: str, overrides: tuple[str, ...], out: Path) -> None:
    """Write a prediction for each row at PATH, in order.

    \b
    orchestrator predict runs/digits new.csv --out predictions.csv
    """
    with _exiting(as_json=False):
        from orchestrator.commands import predict as command
        from orchestrator.commands.load import open_run
        from orchestrator.reporting.console import Console

        command.predict(open_run(folder, overrides), path, out.expanduser(), Console(sys.stdout))


@main.command()
@_run_folder
@_overrides
@click.option("--prompt", default="", help="The text to go on from.")
@click.option("--max-tokens", default=200, show_default=True, type=click.IntRange(min=1), help="The most to add.")
@click.option("--temperature", default=0.8, show_default=True, type=click.FloatRange(0, 100), help="0 is greedy.")
@click.option("--top-k", type=click.IntRange(min=1), help="Draw only from so many of the likeliest tokens.")
@click.option("--seed", default=0, show_default=True, type=click.IntRange(0, 2**32 - 1), help="For another sample.")
@_json
def generate(folder: Path, overrides: tuple[str, ...], prompt: str, seed: int, as_json: bool, **sampling: Any) -> None:
    """Write text with a language model's run.

    \b
    orchestrator generate runs/shakespeare --prompt "ROMEO:"
    """
    with _exiting(as_json) as answer:
        from orchestrator.commands import generate as command
        from orchestrator.commands.load import open_run
        from orchestrator.tasks.builtin import Sampling

        completion = command.generate(open_run(folder, overrides), prompt, Sampling(**sampling), seed)
        answer({"prompt": prompt, "completion": completion})


@main.command()
@_run_folder
@click.option("--out", required=True, type=Path, metavar="DIR", help="A new or empty folder.")
def export(folder: Path, out: Path) -> None:
    """Write a run's model as a folder for transformers' from_pretrained.

    \b
    orchestrator export runs/gpt2 --out my-gpt2
    """
    with _exiting(as_json=False):
        from orchestrator.commands import export as command
        from orchestrator.commands.load import open_run

        command.check_destination(out.expanduser())
        command.export(open_run(folder), out.expanduser())
        click.echo(f"Wrote the model to {out}")


@contextmanager
def _exiting(as_json: bool) -> Iterator[Callable[[Any], None]]:
    """Turn our errors into exit codes. Yield a function that prints a record if JSON was asked for."""
    from orchestrator.store.files import FORMAT_VERSION, to_json

    stdout = sys.stdout

    def answer(record: Any) -> None:
        if as_json and record is not None:
            values = record if isinstance(record, dict) else asdict(record)
            click.echo(to_json({"format_version": FORMAT_VERSION, **values}), stdout)

    try:
        with redirect_stdout(sys.stderr if as_json else stdout):
            yield answer
    except (InputError, TrainingError) as error:
        click.echo(error, err=True)
        answer(getattr(error, "result", None) or {"error": str(error)})
        sys.exit(2 if isinstance(error, InputError) else 1)
    except OSError as error:  # such as a full disk, or a name that is too long
        click.echo(error, err=True)
        sys.exit(1 if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO) else 2)
    except KeyboardInterrupt as interruption:
        answer(getattr(interruption, "result", None))
        sys.exit(128 + (interruption.signal_number if isinstance(interruption, Interrupted) else signal.SIGINT))
