"""The command that prepares a config's data."""

import os

import click

from orchestrator.cli.options import PASS_ON_UNKNOWN, exiting, takes_a_config


@click.command(context_settings=PASS_ON_UNKNOWN)
@takes_a_config
def prepare(config: str, overrides: tuple[str, ...], as_json: bool) -> None:
    """Download and tokenize ahead of a run, without GPUs or Ray.

    \b
    orchestrator prepare config.yaml
    orchestrator prepare config.yaml data.cache=/scratch/cache
    """
    from orchestrator.config.loading import loaded

    with exiting(as_json) as answer, loaded(config, overrides) as checked:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # they may be training something else
        from orchestrator.cli.watching import watched
        from orchestrator.commands import prepare as command

        with watched(checked.resources, "preparing the data"):
            prepared = command.prepare(checked)
        print(prepared)
        answer(prepared)
