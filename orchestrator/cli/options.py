"""What the commands have in common: how they take a config, complete its settings, print JSON and exit."""

import errno
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import click
from click.shell_completion import CompletionItem

from orchestrator.errors import InputError, Interrupted, TrainingError
from orchestrator.registry import task_options

Command = TypeVar("Command", bound=Callable[..., Any])
PASS_ON_UNKNOWN = {"ignore_unknown_options": True}  # to the overrides, whose error says how to write a setting
PATH = click.Path(readable=False)  # only so that a shell completes it: its reader has the better errors

_STORAGE_FAILURES = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE)

json_flag = click.option("--json", "as_json", is_flag=True, help="Print one JSON object, and the rest on stderr.")


def _complete_override(context: click.Context, _argument: click.Parameter, typed: str) -> list[CompletionItem]:
    from orchestrator.config.fields import settings_of
    from orchestrator.config.json_schema import plain_text
    from orchestrator.config.schema import Config

    # bash makes the = a word of its own.
    if "=" in typed or (context.params.get("overrides") or [""])[-1] == "=":
        return [CompletionItem(typed, type="file")]
    settings = dict(settings_of(Config))
    for options in task_options().values():
        settings |= settings_of(options, "task.options.")
    return [
        CompletionItem(f"{key}=", help=plain_text(field.description or "").partition(". ")[0])
        for key, field in settings.items()
        if key.startswith(typed) and (key == "output" or "." in key)
    ]


overrides_argument = click.argument(
    "overrides", nargs=-1, metavar="[KEY.PATH=VALUE]...", shell_complete=_complete_override
)


def takes_a_config(command: Command) -> Command:
    return click.argument("config", type=PATH)(overrides_argument(json_flag(command)))


def on_this_machine(_context: click.Context, _option: click.Parameter, path: str) -> Path:
    from orchestrator.storage.buckets import is_uri

    if is_uri(path):
        raise click.BadParameter("this must be a path, not a URI. Upload it afterwards.")
    return Path(path).expanduser()


@contextmanager
def exiting(as_json: bool) -> Iterator[Callable[[Any], None]]:
    """Turn our errors into exit codes. Yield a function that prints a record if JSON was asked for."""
    from orchestrator.storage.buckets import BucketError
    from orchestrator.store.formats import FORMAT_VERSION, to_json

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
        answer({"error": str(error)})
        sys.exit(1 if isinstance(error, BucketError) or error.errno in _STORAGE_FAILURES else 2)
    except KeyboardInterrupt as interruption:
        answer(getattr(interruption, "result", None))
        sys.exit(128 + (interruption.signal_number if isinstance(interruption, Interrupted) else signal.SIGINT))
