"""The commands that use a run: its model, or its logs for a report."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from orchestrator.cli.options import PATH, exiting, json_flag, on_this_machine, overrides_argument

_run_folder = click.argument("folder", metavar="RUN", type=PATH)
_out_option = partial(click.option, "--out", required=True, type=PATH, callback=on_this_machine)


@click.command()
@_run_folder
@overrides_argument
@click.option("--data", type=PATH, metavar="PATH", help="Other data to evaluate on: a file, folder, glob or URI.")
@click.option("--split", type=click.Choice(["train", "validation", "test"]), help="Or one of the run's own splits.")
@json_flag
def evaluate(folder: str, overrides: tuple[str, ...], data: str | None, split: str | None, as_json: bool) -> None:
    """Evaluate a run's saved model, by default on its validation data.

    \b
    orchestrator evaluate runs/digits --data test.csv
    """
    if data and split:
        raise click.UsageError("Give --data or --split, not both.")
    with exiting(as_json) as answer:
        from orchestrator.cli.watching import watched
        from orchestrator.commands import inference

        run = inference.open_run(folder, overrides, for_a_device=True)
        with watched(run.config.resources, "opening the data") as console:
            metrics = inference.evaluate(run, data, split, console)
        answer(metrics)


@click.command()
@_run_folder
@click.argument("path", type=PATH)
@overrides_argument
@_out_option(metavar="FILE", help="The .csv or .parquet file to write.")
def predict(folder: str, path: str, overrides: tuple[str, ...], out: Path) -> None:
    """Write a prediction for each row at PATH, in order.

    \b
    orchestrator predict runs/digits new.csv --out predictions.csv
    """
    with exiting(as_json=False):
        from orchestrator.cli.watching import watched
        from orchestrator.commands import inference

        run = inference.open_run(folder, overrides, for_a_device=True)
        with watched(run.config.resources, "opening the data") as console:
            inference.predict(run, path, out, console)


@click.command()
@_run_folder
@overrides_argument
@click.option("--prompt", default="", help="The text to continue.")
@click.option("--system", help="A system message, for a chat model.")
@click.option("--max-tokens", default=200, show_default=True, type=click.IntRange(min=1), help="New tokens, at most.")
@click.option("--temperature", default=0.8, show_default=True, type=click.FloatRange(0, 100), help="0 is greedy.")
@click.option("--top-k", type=click.IntRange(min=1), help="Sample only from this many most likely tokens.")
@click.option("--seed", default=0, show_default=True, type=click.IntRange(0, 2**32 - 1), help="The sampling seed.")
@json_flag
def generate(
    folder: str, overrides: tuple[str, ...], prompt: str, system: str | None, seed: int, as_json: bool, **sampling: Any
) -> None:
    """Write text with a language model's run.

    \b
    orchestrator generate runs/shakespeare --prompt "ROMEO:"
    """
    with exiting(as_json) as answer:
        from orchestrator.commands import inference
        from orchestrator.tasks.builtin import Sampling

        run = inference.open_run(folder, overrides, for_a_device=True)
        completion = inference.generate(run, prompt, Sampling(**sampling), seed, system)
        answer({"prompt": prompt, "completion": completion})


@click.command()
@_run_folder
@_out_option(metavar="DIR", help="A new or empty folder.")
@click.option("--adapter", is_flag=True, help="Write only the LoRA adapter, for peft.")
@click.option(
    "--dtype",
    type=click.Choice(["float32", "bfloat16", "float16"], case_sensitive=False),
    help="The type of the weights, instead of that in which they were trained.",
)
@click.option("--step", type=click.IntRange(1), metavar="N", help="Take a checkpoint, instead of the run's model.")
def export(folder: str, out: Path, adapter: bool, dtype: str | None, step: int | None) -> None:
    """Write a run's model as a folder that transformers loads.

    \b
    orchestrator export runs/gpt2 --out my-gpt2
    orchestrator export runs/chat --out my-adapter --adapter --dtype bfloat16 --step 2000
    """
    with exiting(as_json=False):
        from orchestrator.commands import export as command
        from orchestrator.commands.inference import open_run

        command.check_folder(out)
        command.export(open_run(folder, step=step), out, adapter, dtype)
        click.echo(f"Wrote the {'adapter' if adapter else 'model'} to {out}")


@click.command()
@click.argument("folders", nargs=-1, required=True, metavar="RUN...", type=PATH)
@click.option(
    "--out", type=PATH, metavar="FILE", help="The .html file to write, instead of report.html in the first folder."
)
@json_flag
def report(folders: tuple[str, ...], out: str | None, as_json: bool) -> None:
    """Write one HTML page about runs and searches, which works offline.

    A run may be finished, failed or still running. Several are overlaid, with the settings in which they differ.

    \b
    orchestrator report runs/digits
    orchestrator report runs/lr-* --out compared.html
    orchestrator report s3://bucket/runs/gpt2 --out gpt2.html
    """
    with exiting(as_json) as answer:
        from orchestrator.commands import report as command

        page = command.report(folders, out)
        click.echo(f"Wrote {click.format_filename(str(page))}")
        answer({"report": str(page)})
