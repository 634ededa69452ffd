"""Using a trained model. Each built-in task's own part is tested beside that task."""

import csv
import json
import shutil

import numpy as np
import pyarrow.parquet
import pytest
import torch
from click.testing import CliRunner

import orchestrator
from orchestrator import InputError
from orchestrator.cli import main
from tests.support.runs import DIGITS, ROOT, toy, weights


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


@pytest.fixture(scope="module")
def points_run(tmp_path_factory):
    return orchestrator.run(toy("Points", tmp_path_factory.mktemp("points")), in_process=True).output


def test_evaluate_gives_the_runs_best_metrics_at_any_batch_size(cli, moved):
    best = moved("potential", "task.options.size=40").best
    for overrides in ([], ["evaluation.batch_size=3"]):
        metrics = json.loads(cli("evaluate", "run", "--json", *overrides).stdout)
        assert metrics["examples"] == 8
        assert [metrics["loss"], metrics["forces_mae"]] == pytest.approx(
            [best["val_loss"], best["val_forces_mae"]], 1e-5
        )


def test_a_task_reads_other_data_with_dataset_at(cli, moved, tmp_path):
    moved("dict-batches")
    rows = [(row * 7 % 200, row % 100, row % 5) for row in range(600)]
    (tmp_path / "new.csv").write_text("user,item,rating\n" + "".join(f"{u},{i},{r}\n" for u, i, r in rows))
    users, items, ratings = torch.tensor(rows).T
    expected = orchestrator.load_model("run")(users, items).detach()

    metrics = json.loads(cli("evaluate", "run", "--data", "new.csv", "--json").stdout)
    assert metrics["loss"] == pytest.approx((expected - ratings).square().mean().item(), 1e-5)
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
        (["predict", "run", "validation", "--out", "x.xlsx"], ".csv or .parquet"),
        (["predict", "run", "x.csv", "--out", "x.csv"], "is the data itself"),
        (["evaluate", "run", "--data", "x.csv"], "has no dataset_at(path)"),
        (["evaluate", "run", "--split", "test"], "has no test data"),
        (["evaluate", "run", "optimizer.lr=1"], "optimizer.lr cannot"),
        (["evaluate", "nowhere"], "plan.json"),
        (["generate", "run"], "built-in"),
        (["export", "run", "--out", "folder"], "load_model(run), or"),
        (["export", "run", "--out", "run"], "is in use"),
    ],
)
def test_what_cannot_be_done_is_refused_and_leaves_nothing(cli, tmp_path, points_run, arguments, words):
    shutil.copytree(points_run, tmp_path / "run")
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


TASK = """
import torch
from orchestrator import Loss, Task

class Mine(Task):
    def model(self):
        from network import Network
        return Network()

    def dataset(self, split):
        return torch.ones(4, 1) if split == "train" else None

    def loss(self, model, batch):
        return Loss(model(batch).sum(), len(batch))
"""
NETWORK = "import torch\nclass Network(torch.nn.Linear):\n    def __init__(self): super().__init__(1, {})"


def train_project(folder, width, name="task.py:Mine"):
    folder.mkdir()
    (folder / "task.py").write_text(TASK)
    (folder / "network.py").write_text(NETWORK.format(width))
    (folder / "config.yaml").write_text(f"task: {{name: '{name}'}}\ntraining: {{duration: 2 steps}}\noutput: run")
    orchestrator.run(folder / "config.yaml", in_process=True)


@pytest.mark.parametrize("name", ["task.py:Mine", "task:Mine"])
def test_a_moved_run_loads_with_its_own_copy_of_the_code(tmp_path, name):
    for width in (2, 3):
        train_project(tmp_path / f"project{width}", width, name)
        (tmp_path / f"project{width}/run").rename(tmp_path / f"run{width}")
    shutil.rmtree(tmp_path / "project2")
    (tmp_path / "project3/network.py").write_text(NETWORK.format(99))
    for width in (2, 3):
        model = orchestrator.load_model(tmp_path / f"run{width}")
        assert (type(model).__name__, model.out_features, model.training) == ("Network", width, False)
        assert torch.equal(model.weight, weights(tmp_path / f"run{width}")["weight"])


def test_a_tabular_model_takes_raw_values_with_its_data_gone(tmp_path):
    shutil.copytree(DIGITS.parent, tmp_path / "digits", ignore=shutil.ignore_patterns("runs"))
    orchestrator.run(tmp_path / "digits/config.yaml", ["training.duration=4 epochs"], in_process=True)
    (tmp_path / "digits/digits.csv").unlink()
    table = torch.from_numpy(np.loadtxt(DIGITS.with_name("digits.csv"), delimiter=",", skiprows=1))
    predicted = orchestrator.load_model(tmp_path / "digits/runs/digits")(table[:, :-1]).argmax(1)
    assert (predicted == table[:, -1]).float().mean() > 0.9


def test_a_folder_that_is_no_run_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"plan\.json"):
        orchestrator.load_model(tmp_path)


def test_a_model_whose_size_comes_from_its_data_loads(tmp_path):
    orchestrator.run(toy("SizedByItsData", tmp_path), in_process=True)
    assert orchestrator.load_model(tmp_path).in_features == 3
