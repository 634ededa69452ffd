"""The command line. Commands import what they need, so that --help and a config error come at once."""

import codecs
import io
import os
import sys

import click

from orchestrator.cli import data, jobs, project, results, training
from orchestrator.errors import InputError
from orchestrator.installation import __version__, check_platform

_TOPICS: dict[str, list[click.Command]] = {
    "Start": [project.init, project.doctor],
    "Train": [training.run, training.plan, data.prepare, training.tune, training.verify],
    "Use a run": [results.report, results.evaluate, results.predict, results.generate, results.export],
    "On a cluster": [training.slurm, jobs.submit, jobs.jobs, training.cluster],
    "For your editor and shell": [project.schema, project.completion],
}


class _ByTopic(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for topic, commands in _TOPICS.items():
            with formatter.section(topic):
                formatter.write_dl([(str(one.name).ljust(width), one.get_short_help_str(100)) for one in commands])


@click.group(
    cls=_ByTopic,
    commands=[command for commands in _TOPICS.values() for command in commands],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(__version__, message="orchestrator %(version)s")
def main() -> None:
    """Train a PyTorch model from one config, with the same result on any number of GPUs.

    \b
    orchestrator init first
    orchestrator run first/config.yaml
    orchestrator run --help
    """
    _repair_standard_streams()
    try:
        check_platform()
    except InputError as error:
        click.echo(error, err=True)
        sys.exit(2)


def _repair_standard_streams() -> None:
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if (stream := getattr(sys, name)) is None:
            # Otherwise the next file to be opened would get its number, and whatever is printed.
            nowhere = os.open(os.devnull, os.O_RDWR)
            os.set_inheritable(nowhere, True)
            setattr(sys, name, os.fdopen(nowhere, "w" if descriptor else "r", encoding="utf-8", errors="replace"))
        elif descriptor and isinstance(stream, io.TextIOWrapper) and codecs.lookup(stream.encoding).name != "utf-8":
            stream.reconfigure(errors="backslashreplace")
