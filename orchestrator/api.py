"""The Python API. Each function imports what it needs, so that importing the package stays quick."""

from __future__ import annotations

import os
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

from orchestrator.installation import check_platform

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from torch import nn

    from orchestrator.config.loading import ConfigSource, Overrides
    from orchestrator.config.schema import Config
    from orchestrator.launch.job import Options
    from orchestrator.reporting.console import Console
    from orchestrator.store.records import Plan, Result
    from orchestrator.store.trials import TuneResult

Answer = TypeVar("Answer")


def run(
    config: ConfigSource,
    overrides: Overrides | None = None,
    *,
    in_process: bool = False,
    restart: bool = False,
    extend: bool = False,
    profile: bool = False,
    verbose: bool = False,
) -> Result:
    """Train, or resume the run in the config's `output`, and return how it ended.

    `config` is a path or a dict. `overrides` is a list of "key.path=value", or a dict by dotted key.
    `extend` goes on with a finished run, to a longer `training.duration`.
    `profile` writes a torch profiler trace of five steps into the run's folder.
    `verbose` prints all that goes to `train.log`.
    `task.name` may be the class itself, also one from a notebook or from the calling script.
    Raises `InputError`, `TrainingError`, or `KeyboardInterrupt` once a stopped run has saved.
    Under `srun`, every task makes the same call, and gets the same answer from one run on them all.
    """
    check_platform()
    from orchestrator.commands import dispatch
    from orchestrator.launch.job import Options

    options = Options(in_process, restart, extend=extend, profile=profile, verbose=verbose)
    return _once(dispatch.run, config, overrides, options)


def plan(config: ConfigSource, overrides: Overrides | None = None) -> Plan:
    """Return what `run` would do, without starting Ray. Print it for the reasons."""
    check_platform()
    from orchestrator.reporting.console import callers_console
    from orchestrator.tasks.notebook.classes import load_with_classes

    with load_with_classes(config, overrides, for_workers=False) as checked, _watched(checked, callers_console()):
        from orchestrator.commands import plan as command

        return command.plan(checked)


def tune(
    config: ConfigSource,
    overrides: Overrides | None = None,
    *,
    in_process: bool = False,
    restart: bool = False,
    verbose: bool = False,
) -> TuneResult:
    """Search for the batch size and learning rate, or over `tune.space`, and return what `tune.json` then holds.

    An unfinished search in the config's `output` is resumed. It raises what `run` raises.
    """
    check_platform()
    from orchestrator.commands import dispatch
    from orchestrator.launch.job import Options

    return _once(dispatch.tune, config, overrides, Options(in_process, restart, verbose=verbose))


def load_model(run: str | os.PathLike[str]) -> nn.Module:
    """Return the model that a run has kept, on the CPU and in evaluation mode.

    This runs the task code that is stored in the folder, so load only folders that you trust.
    """
    check_platform()
    from orchestrator.commands import inference as command

    return command.load_model(run)


def report(*runs: str | os.PathLike[str], out: str | os.PathLike[str] | None = None) -> str:
    """Write one HTML page about these runs or searches, and return where it is.

    That is `out`, or else `report.html` in the first folder.
    """
    check_platform()
    from orchestrator.commands import report as command

    return str(command.report(runs, out))


def _once(
    command: Callable[[Config, Options, Console], Answer],
    config: ConfigSource,
    overrides: Overrides | None,
    options: Options,
) -> Answer:
    from orchestrator.commands.dispatch import once
    from orchestrator.reporting.console import callers_console
    from orchestrator.tasks.notebook.classes import load_with_classes

    def work(options: Options) -> Answer:
        console = callers_console()
        with (
            load_with_classes(config, overrides, not options.in_process, console.log) as checked,
            _watched(checked, console),
        ):
            return command(checked, options, console)

    return once(work, options, call=(command.__name__, config, overrides, options))


@contextmanager
def _watched(config: Config, console: Console) -> Iterator[None]:
    from orchestrator.launch.stalls import reporting_stalls
    from orchestrator.reporting.console import printing_never_fails

    limit = config.resources.hang_seconds
    with printing_never_fails(), reporting_stalls(limit, console.log, "preparing the task and its data"):
        yield
