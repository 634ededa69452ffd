import json
import re
import shlex
import subprocess
import sys
from importlib import metadata

import click
import pytest
from click.testing import CliRunner

from orchestrator.cli import main
from tests.support.programs import need
from tests.support.runs import DIGITS, ROOT, result, toy, written


@pytest.mark.parametrize(
    ("arguments", "status"),
    [(["--help"], 0), *(([name, "bad.yaml"], 2) for name in ("run", "plan", "verify", "doctor"))],
)
def test_help_and_config_errors_import_neither_torch_nor_ray(command, tmp_path, arguments, status):
    (tmp_path / "bad.yaml").write_text("training: {duration: 100}")
    run = command(*arguments, environment={"PYTHONPROFILEIMPORTTIME": "1"}).finish(status)
    imported = set(re.findall(r"\| +(\w+)$", run.stderr, re.MULTILINE))
    assert "click" in imported
    assert not imported & {"torch", "ray", "numpy", "pyarrow"}
    assert "Traceback" not in run.stderr
    assert status == 0 or "bad.yaml:1: training.duration: 100 what?" in run.stderr


@pytest.mark.parametrize(
    ("override", "message"),
    [("resources.gpus=[6]", "no GPU 6"), ("data.target=lable", "label")],
)
def test_bad_devices_and_data_are_refused_before_ray_starts(command, tmp_path, machine_with_gpus, override, message):
    machine_with_gpus(2)
    run = command("run", DIGITS, "output=runs/new", override).finish(2)
    assert message in run.stderr
    assert (run.stdout, len(run.stderr.splitlines()), run.processes()) == ("", 1, [])
    assert not (tmp_path / "runs").exists()


def test_plan_imports_neither_ray_nor_slurms_code_outside_a_job(command):
    run = command("plan", DIGITS, "output=run", environment={"PYTHONPROFILEIMPORTTIME": "1"}).finish()
    imported = set(re.findall(r"\| +([\w.]+)$", run.stderr, re.MULTILINE))
    assert "orchestrator.planning.plan" in imported
    assert not imported & {"ray", "orchestrator.launch.slurm"}


def test_plan_prints_one_json_object(tmp_path):
    done = CliRunner().invoke(main, ["plan", str(DIGITS), "--json", f"output={tmp_path}", "resources.gpus=none"])
    expected = {"workers": 2, "global_batch_size": 64, "micro_batch_size": 16, "lr": 0.003}
    assert json.loads(done.stdout).items() >= (expected | {"warmup_steps": 23, "total_steps": 460}).items()
    assert "Global batch 64" in done.stderr


@pytest.mark.parametrize(("trouble", "status"), [("dawdle", 0), ("raise", 1)])
def test_a_tasks_prints_stay_out_of_the_json(tmp_path, monkeypatch, trouble, status):
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.setenv(name, "")  # so that it is put back after the command has set it
    (tmp_path / "trouble").write_text(trouble)
    config = toy("Troubled", tmp_path / "run", {"trouble_file": str(tmp_path / "trouble"), "at": 6})
    done = CliRunner().invoke(main, ["run", str(written(config, tmp_path / "c.yaml")), "--in-process", "--json"])
    assert (done.exit_code, json.loads(done.stdout)) == (status, result(tmp_path / "run"))
    assert "hello from rank 0" in done.stderr


def test_a_setting_written_as_a_flag_is_explained_also_in_json():
    done = CliRunner().invoke(main, ["run", str(DIGITS), "--workers", "2", "--json"])
    assert done.exit_code == 2
    assert "as in resources.workers=2" in json.loads(done.stdout)["error"]


def commands_under(group, words=()):
    yield words, group
    for name, command in getattr(group, "commands", {}).items():
        if not command.hidden:
            yield from commands_under(command, (*words, name))


def test_each_commands_help_has_examples_that_parse():
    for words, command in commands_under(main):
        lines = CliRunner().invoke(main, [*words, "--help"]).stdout.splitlines()
        examples = [shlex.split(line.partition(" >")[0])[1:] for line in lines if line.startswith("  orchestrator ")]
        assert examples, words
        for example in examples:
            assert tuple(example[: len(words)]) == words
            if not isinstance(command, click.Group):
                given = command.make_context(words[-1], example[len(words) :]).params
                assert all("=" in override for override in given.get("overrides", ())), example


def test_help_lists_every_command_and_starts_with_init():
    listed = re.findall(r"^  (\w+)  +[A-Z]", CliRunner().invoke(main, ["--help"]).stdout, re.MULTILINE)
    assert (listed[0], sorted(listed)) == ("init", sorted(main.commands))


def test_the_version_is_that_of_the_installed_package():
    version = metadata.version("orchestrator")
    assert CliRunner().invoke(main, ["--version"]).stdout == f"orchestrator {version}\n"


def test_bash_completes_commands_choices_settings_and_files(tmp_path):
    script = f"""
        {CliRunner().invoke(main, ["completion", "bash"]).stdout}
        compopt() {{ echo -n "$2 "; }}  # the real one works only while Tab is pressed
        tab() {{
            COMP_WORDS=(orchestrator "$@") COMP_CWORD=$# COMPREPLY=()
            $(complete -p orchestrator | cut -d' ' -f5) {shlex.quote(f"{sys.prefix}/bin/orchestrator")}
            echo "${{COMPREPLY[*]}}"
        }}
        tab do; tab init x --task la; tab run conf; tab run c.yaml optimizer.sch; tab run c.yaml output = ou
    """
    done = subprocess.run([need("bash", "bash"), "-c", script], capture_output=True, text=True, cwd=ROOT, check=True)
    assert done.stdout.splitlines() == [
        "doctor",
        "language-model",
        "default ",
        "nospace optimizer.schedule=",
        "default ",
    ]
