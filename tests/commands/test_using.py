"""`evaluate`, `predict`, `generate` and `export`. Each built-in task's own part is tested beside that task."""

import csv
import json
import shutil

import pyarrow.parquet
import pytest
import torch
from click.testing import CliRunner

import orchestrator
from orchestrator.cli import main
from tests.support.runs import ROOT, toy


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")

    def invoke(*arguments, status=0):
        done = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert done.exit_code == status, done.output
        return done

    return invoke


@pytest.fixture
def moved(tmp_path):
    """Trains a copy of an example, and keeps only its run, elsewhere."""

    def train(name, *overrides):
        shutil.copytree(ROOT / "examples" / name, tmp_path / "project", ignore=shutil.ignore_patterns("runs"))
        config, overrides = tmp_path / "project/config.yaml", ["training.duration=3 steps", *overrides]
        result = orchestrator.run(config, overrides, in_process=True)
        shutil.move(result.output, tmp_path / "run")
        shutil.rmtree(tmp_path / "project")
        return result

    return train


def test_evaluate_gives_the_runs_best_figures_at_any_batch_size(cli, moved):
    best = moved("potential", "task.options.size=40").best
    for overrides in ([], ["evaluation.batch_size=3"]):
        figures = json.loads(cli("evaluate", "run", "--json", *overrides).stdout)
        assert figures["examples"] == 8
        assert [figures["loss"], figures["forces_mae"]] == pytest.approx(
            [best["val_loss"], best["val_forces_mae"]], 1e-5
        )


def test_a_task_reads_other_data_with_dataset_at(cli, moved, tmp_path):
    moved("dict-batches")
    rows = [(row * 7 % 200, row % 100, row % 5) for row in range(600)]
    (tmp_path / "new.csv").write_text("user,item,rating\n" + "".join(f"{u},{i},{r}\n" for u, i, r in rows))
    users, items, ratings = torch.tensor(rows).T
    expected = orchestrator.load_model("run")(users, items).detach()

    figures = json.loads(cli("evaluate", "run", "--data", "new.csv", "--json").stdout)
    assert figures["loss"] == pytest.approx((expected - ratings).square().mean().item(), 1e-5)
    cli("predict", "run", "new.csv", "--out", "out/new.csv")
    with (tmp_path / "out/new.csv").open() as file:
        written = list(csv.DictReader(file))
    assert [int(row["user"]) for row in written] == users.tolist()
    assert [float(row["prediction"]) for row in written] == pytest.approx(expected.tolist(), abs=1e-6)


def test_predictions_may_differ_in_size_from_row_to_row(cli, moved, tmp_path):
    moved("potential", "task.options.size=200")
    cli("predict", "run", "validation", "--out", "forces.parquet")
    cli("predict", "run", "validation", "--out", "forces.csv")
    forces = pyarrow.parquet.read_table(tmp_path / "forces.parquet")["forces"].to_pylist()
    assert len(forces) == 40 and len({len(atoms) for atoms in forces}) > 3
    assert all(torch.tensor(atoms).sum(0).abs().max() < 1e-4 for atoms in forces)  # Newton's third law
    with (tmp_path / "forces.csv").open() as file:
        assert [json.loads(row["forces"]) for row in csv.DictReader(file)] == forces


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["predict", "run", "validation", "--out", "x.csv"], "has no predict(model, batch)"),
        (["predict", "run", "validation", "--out", "x.xlsx"], "ends in .csv or .parquet"),
        (["predict", "run", "x.csv", "--out", "x.csv"], "is the data itself"),
        (["evaluate", "run", "--data", "x.csv"], "has no dataset_at(path)"),
        (["evaluate", "run", "--split", "test"], "has no test data"),
        (["evaluate", "run", "optimizer.lr=1"], "optimizer.lr cannot be changed here"),
        (["evaluate", "nowhere"], "is not a run's folder"),
        (["generate", "run"], "Only built-in tasks generate"),
        (["export", "run", "--out", "folder"], "is not one that transformers has"),
        (["export", "run", "--out", "run"], "is in use"),
    ],
)
def test_what_cannot_be_done_is_refused_and_leaves_nothing(cli, tmp_path, arguments, words):
    orchestrator.run(toy("Points", tmp_path / "run"), in_process=True)
    assert words in cli(*arguments, status=2).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_moved_project_finds_its_globbed_data_and_predict_spares_it(cli, tmp_path):
    (tmp_path / "old/parts").mkdir(parents=True)
    shutil.copy(ROOT / "examples/digits/digits.csv", tmp_path / "old/parts/1.csv")
    changes = {"data.train": "old/parts/*.csv", "output": "old/run", "training.duration": "1 step"}
    best = orchestrator.run(ROOT / "examples/digits/config.yaml", changes, in_process=True).best
    (tmp_path / "old").rename(tmp_path / "new")
    assert json.loads(cli("evaluate", "new/run", "--json").stdout)["accuracy"] == best["val_accuracy"]
    for location in ("new/parts", "new/*/*.csv"):
        assert "a part of it" in cli("predict", "new/run", location, "--out", "new/parts/1.csv", status=2).stderr
    (tmp_path / "new/run/model.safetensors").write_bytes(b"cut")
    assert "cut short or damaged" in cli("evaluate", "new/run", status=2).stderr
