"""The commands that set up a project, a machine, an editor or a shell."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click
from click.shell_completion import BashComplete, FishComplete, ZshComplete

from orchestrator.cli.options import PASS_ON_UNKNOWN, PATH, exiting, json_flag, on_this_machine, overrides_argument
from orchestrator.formatting import command_line, short_paths
from orchestrator.registry import BUILT_IN_TASKS, task_spec

if TYPE_CHECKING:
    from orchestrator.config.schema import Config

_TASKS = click.Choice([*BUILT_IN_TASKS, "own"], case_sensitive=False)
_SHELLS = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}
# The value follows the = at once, and bash would put a space between.
_NO_SPACE_AFTER_A_KEY = """
_orchestrator_with_keys() {
    _orchestrator_completion "$@"
    if [[ ${COMPREPLY[0]-} == *= ]]; then compopt -o nospace; fi
}
complete -o nosort -F _orchestrator_with_keys orchestrator"""


@click.command(context_settings=PASS_ON_UNKNOWN)
@click.argument("folder", metavar="DIR", type=PATH, callback=on_this_machine)
@overrides_argument
@click.option("--task", default="tabular", show_default=True, type=_TASKS, help="own is a skeleton for your model.")
@click.option("--data", type=PATH, metavar="PATH", help="Your own file, folder, glob or URI, in place of made-up data.")
@click.option("--target", metavar="COLUMN", help="The column of that data to predict.")
def init(folder: Path, overrides: tuple[str, ...], task: str, data: str | None, target: str | None) -> None:
    """Write a commented config that runs at once.

    \b
    orchestrator init first
    orchestrator init churn --data customers.csv --target churned
    orchestrator init pets --task images --data photos/ training.duration="5 epochs"
    orchestrator init mine --task own
    """
    from orchestrator.commands import init as command
    from orchestrator.config.loading import parse_overrides

    if str(folder).startswith("-"):
        raise click.UsageError(f"{folder} is no option of init. For a folder of that name, give its whole path.")
    with exiting(as_json=False):
        flags = {key: value for key, value in {"data.train": data, "data.target": target}.items() if value is not None}
        project = command.init(folder, task, flags | parse_overrides(overrides))
        findings = map(short_paths, project.findings)
        click.echo("\n".join([*findings, f"Wrote {', '.join(project.files)} in {folder}/. Next:\n"]))
        for words in _next_commands(project.config, folder / command.CONFIG_FILE):
            click.echo(f"  {command_line(*words)}")
        click.echo("\nAdd --in-process to run or tune for one worker without Ray, which starts in seconds.")


def _next_commands(config: "Config", file: Path) -> Iterator[list[str]]:
    run = config.output
    yield ["run", str(file)]
    yield ["report", run]
    yield ["tune", str(file)]
    if (spec := task_spec(config.task.name)) and spec.next_command == "generate":
        yield ["generate", run]
    elif isinstance(config.data.train, str):
        yield ["predict", run, config.data.train, "--out", str(file.with_name("predictions.csv"))]


@click.command(context_settings=PASS_ON_UNKNOWN)
@click.argument("config", required=False, type=PATH)
@overrides_argument
@click.option(
    "--timeout",
    default=120.0,
    show_default=True,
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    help="How long an all-reduce may take.",
)
@json_flag
def doctor(config: str | None, overrides: tuple[str, ...], timeout: float, as_json: bool) -> None:
    """Check that this machine can train, and say what to fix.

    With a config, it checks that config's packages, GPUs and output. The exit status is 1 if a check fails.

    \b
    orchestrator doctor
    orchestrator doctor config.yaml output=s3://bucket/run
    """
    from orchestrator.config.loading import load_config

    with exiting(as_json) as answer:
        checked = None if config is None else load_config(config, overrides)[0]
        from orchestrator.commands import doctor as command

        findings = []
        for finding in command.examine(checked, timeout):
            findings.append(finding)
            click.echo(command.describe(finding))
        failed = [finding.check for finding in findings if finding.status == "failed"]
        click.echo(f"\nFailed: {', '.join(failed)}." if failed else "\nThis machine is ready to train.")
        answer({"passed": not failed, "checks": [asdict(finding) for finding in findings]})
    click.get_current_context().exit(1 if failed else 0)


@click.command()
def schema() -> None:
    """Print the config's JSON Schema, for an editor.

    \b
    orchestrator schema > config.schema.json
    """
    from orchestrator.config.json_schema import json_schema_text

    click.echo(json_schema_text(), nl=False)


@click.command()
@click.argument("shell", type=click.Choice(list(_SHELLS)))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print a script with which Tab completes commands and settings.

    \b
    orchestrator completion bash >> ~/.bashrc
    orchestrator completion zsh >> ~/.zshrc
    orchestrator completion fish > ~/.config/fish/completions/orchestrator.fish
    """
    script = _SHELLS[shell](context.find_root().command, {}, "orchestrator", "_ORCHESTRATOR_COMPLETE").source()
    click.echo(script + _NO_SPACE_AFTER_A_KEY if shell == "bash" else script)
