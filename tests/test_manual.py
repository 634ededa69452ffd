"""The manual's examples run as they are printed."""

import csv
import random
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import orchestrator
from orchestrator.cli import main
from orchestrator.config.loading import load_config
from tests.support.plain import largest_difference
from tests.support.runs import ROOT, column, weights


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def first_block(page, language):
    return blocks(page, language)[0]


def commands_in(page):
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        words = shlex.split(line, comments=True)
        if "orchestrator" in words and "pip" not in words:
            yield words[0] == "srun", words[words.index("orchestrator") + 1 :]


def test_the_readmes_commands_run_in_order_and_the_model_labels_a_row(tmp_path, monkeypatch):
    """Without Ray, which has its own tests. What needs a cluster is only read."""
    monkeypatch.chdir(tmp_path)
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.setenv(name, "")  # so that it is put back after a command has set it
    shutil.copytree(ROOT / "examples", "examples", ignore=shutil.ignore_patterns("runs"))
    draw = random.Random(0)
    rows = [(draw.randrange(100), draw.choice(["basic", "plus"])) for _ in range(100)]
    lines = [f"{months},{plan},{'yes' if months + draw.gauss(0, 5) < 50 else 'no'}" for months, plan in rows]
    Path("customers.csv").write_text("\n".join(["months,plan,churned", *lines]))
    Path("new-customers.csv").write_text("months,plan\n3,plus\n95,basic\n")

    ran = {}
    for is_under_srun, (name, *arguments) in commands_in("README.md"):
        if is_under_srun or name in ("submit", "slurm"):
            given = main.commands[name].make_context(name, arguments).params
            load_config(given["config"], given["overrides"])
            continue
        done = CliRunner().invoke(main, [name, *arguments, *["--in-process"] * (name in ("run", "tune"))])
        assert done.exit_code == 0, (name, arguments, done.output)
        ran[name] = arguments
    assert {"init", "run", "report", "tune", "predict"} <= set(ran)
    with Path(ran["predict"][-1]).open() as predictions:
        assert [row["prediction"] for row in csv.DictReader(predictions)] == ["yes", "no"]

    shutil.copytree(ran["predict"][0], "runs/churn", dirs_exist_ok=True)
    exec(first_block("docs/tabular.md", "python"), names := {})
    assert names["label"] == "yes"


def test_the_readmes_task_and_config_fit_their_line(tmp_path):
    (tmp_path / "line.py").write_text(first_block("README.md", "python"))
    (tmp_path / "config.yaml").write_text(first_block("README.md", "yaml"))
    assert orchestrator.run(tmp_path / "config.yaml", in_process=True).best["val_loss"] < 1.5 * 0.1**2


def test_the_first_task_fits_its_line_down_to_the_noise(tmp_path):
    (tmp_path / "line.py").write_text(first_block("docs/tasks.md", "python"))
    config = {"task": {"name": f"{tmp_path}/line.py:Line"}, "training": {"duration": "10 epochs"}}
    result = orchestrator.run(config, {"optimizer.lr": 0.05, "output": tmp_path / "run"}, in_process=True)
    assert result.best["val_loss"] < 1.5 * 0.1**2


@pytest.mark.parametrize("page", ["docs/from-accelerate.md", "docs/from-lightning.md", "docs/from-pytorch.md"])
def test_a_ported_task_learns(page, tmp_path):
    (tmp_path / "task.py").write_text(next(one for one in blocks(page, "python") if "(Task)" in one))
    (tmp_path / "config.yaml").write_text(first_block(page, "yaml"))
    assert orchestrator.run(tmp_path / "config.yaml", in_process=True).best["val_accuracy"] > 0.9


def test_the_plain_loop_and_its_port_keep_the_same_weights_without_shuffling(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    loop, task = blocks("docs/from-pytorch.md", "python")
    exec(loop.replace("shuffle=True", "shuffle=False"), names := {})
    Path("task.py").write_text(task)
    Path("config.yaml").write_text(first_block("docs/from-pytorch.md", "yaml"))
    result = orchestrator.run("config.yaml", {"training.shuffle": False}, in_process=True)
    assert result.best["val_accuracy"] == pytest.approx(names["best"])
    assert largest_difference(weights(result.output), torch.load("best.pt", map_location="cpu")) < 1e-5


def test_the_potential_learns_its_forces(tmp_path):
    shutil.copy(ROOT / "examples/potential/task.py", tmp_path)
    (tmp_path / "config.yaml").write_text(first_block("docs/from-metatrain.md", "yaml"))
    errors = column(orchestrator.run(tmp_path / "config.yaml", in_process=True).output, "val_forces_mae")
    assert errors[-1] < errors[0] / 2
