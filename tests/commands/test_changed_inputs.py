"""Data or code that changes after a run has finished, or between two commands of a search."""

import json
import os
import shutil

import pytest

import orchestrator
from orchestrator import InputError
from tests.support.runs import written

TASK = """
import glob, os
import numpy as np, torch
from orchestrator import Loss, Task

class Streamed(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows
    def __iter__(self):
        return iter(self.rows)

class Line(Task):
    def __init__(self, streamed=None, log_file=None):
        self.streamed, self.log_file = streamed, log_file
    def model(self):
        return torch.nn.Linear(1, 1)
    def dataset(self, split):
        files = sorted(glob.glob(f"{os.path.dirname(__file__)}/{split}/*.csv"))
        rows = torch.tensor(np.concatenate([np.loadtxt(file, delimiter=",", skiprows=1) for file in files])).float()
        return Streamed(rows) if self.streamed and split == "train" else rows
    def loss(self, model, batch):
        if self.log_file:
            with open(self.log_file, "a") as file:
                file.write("a batch")
        return Loss((model(batch[:, :1]) - batch[:, 1:]).square().sum(), len(batch))
"""
SPLITS = ("train", "validation", "test")
SEARCHES = {
    "model": {"budget": "1 trials"},
    "speed": {"goal": "speed", "batch_sizes": [4], "budget": "1 trials"},
    "space": {"space": {"optimizer.lr": {"grid": [0.01, 0.02]}}, "budget": "1 trials"},
}


def table(edited=None, rows=300):
    return "x,y\n" + "".join(f"{row / 300},{row / 100 + (row == edited)}\n" for row in range(rows))


def project(folder, task, **sections):
    for split in SPLITS:
        (folder / split).mkdir()
        (folder / split / "a.csv").write_text(table())
    (folder / "task.py").write_text(TASK)
    values = {"task": task, "training": {"duration": "30 steps", "global_batch_size": 4}, "output": "out"}
    return written(values | sections, folder / "config.yaml")


def replace_with_older(file, text):
    """As `mv` does with a file that was made before the run."""
    (new := file.parents[1] / "newer").write_text(text)
    os.utime(new, (1e9, 1e9))
    new.replace(file)


@pytest.fixture
def warnings_of(capsys):
    def again(command, config, *overrides):
        capsys.readouterr()
        command(config, overrides, in_process=True)
        return "\n".join(line for line in capsys.readouterr().out.splitlines() if line.startswith("Warning"))

    return again


@pytest.mark.parametrize("form", ["{}/a.csv", "{}", "{}/*.csv", "fractions", "own"])
def test_a_finished_run_warns_of_an_edit_to_any_split_but_not_of_a_new_time(tmp_path, warnings_of, form):
    splits = ["train"] if form == "fractions" else SPLITS
    data = {"train": "train", "test": 0.1} if form == "fractions" else {split: form.format(split) for split in SPLITS}
    sections = {} if form == "own" else {"data": data | {"target": "y"}}
    config = project(tmp_path, {"name": "tabular" if sections else "task.py:Line"}, **sections)
    orchestrator.run(config, in_process=True)
    for split in splits:
        replace_with_older(file := tmp_path / split / "a.csv", table(edited=130))  # a row that no sample has
        expected = f"{file} was edited" if sections else f"{split} examples 128 to 191"
        assert expected in warnings_of(orchestrator.run, config)
        file.write_text(table())
    assert warnings_of(orchestrator.run, config) == ""


def test_a_finished_run_warns_of_another_size_and_of_data_that_is_gone(tmp_path, warnings_of):
    orchestrator.run(config := project(tmp_path, {"name": "task.py:Line"}), in_process=True)
    (tmp_path / "test/a.csv").write_text(table(rows=299))
    assert "test split had 300 examples, and has 299" in warnings_of(orchestrator.run, config)
    shutil.rmtree(tmp_path / "train")
    assert "may not hold" in warnings_of(orchestrator.run, config)


@pytest.mark.parametrize("streamed", ["train/a.csv", "train", "tr*/*.csv", ["test/a.csv", "train/a.csv"]])
def test_the_files_of_a_stream_are_compared_where_an_option_names_them(tmp_path, monkeypatch, warnings_of, streamed):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "batches.txt").touch()
    config = project(tmp_path, {"name": "task.py:Line", "options": {"streamed": streamed, "log_file": "batches.txt"}})
    orchestrator.run(config, in_process=True)
    (tmp_path / "train/a.csv").touch()
    assert warnings_of(orchestrator.run, config) == ""
    replace_with_older(tmp_path / "train/a.csv", table(edited=130))
    assert "files in task.options.streamed are" in warnings_of(orchestrator.run, config)


def test_an_edit_to_an_installed_package_is_noticed(tmp_path, monkeypatch, warnings_of):
    config = project(tmp_path, {"name": "task.py:Line"})
    (tmp_path / "elsewhere").mkdir()
    module = tmp_path / "elsewhere/installed_line.py"
    module.write_text(TASK.replace("os.path.dirname(__file__)", repr(str(tmp_path))))
    monkeypatch.syspath_prepend(module.parent)
    orchestrator.run(config, ["task.name=installed_line:Line"], in_process=True)
    module.write_text(module.read_text().replace("square", "abs"))
    assert f"finished: {module}." in warnings_of(orchestrator.run, config, "task.name=installed_line:Line")


@pytest.mark.parametrize("kind", SEARCHES)
def test_a_search_warns_of_edited_code_and_data_for_as_long_as_they_differ(tmp_path, warnings_of, kind):
    config = project(tmp_path, {"name": "task.py:Line"}, tune=SEARCHES[kind])
    orchestrator.tune(config, in_process=True)
    (tmp_path / "task.py").write_text(TASK.replace("square", "abs"))
    for _ in ("with a trial to run", "finished"):
        assert f"began: {tmp_path}/task.py." in warnings_of(orchestrator.tune, config, "tune.budget=2 trials")
    assert "task.py" in json.loads((tmp_path / "out/tune.json").read_text())["conclusions"][-1]
    (tmp_path / "task.py").write_text(TASK)
    assert "began" not in warnings_of(orchestrator.tune, config)
    replace_with_older(tmp_path / "validation/a.csv", table(edited=130))
    assert "validation examples 128 to 191" in warnings_of(orchestrator.tune, config)


def test_a_search_that_kept_no_code_still_notices_an_edit(tmp_path, warnings_of):
    orchestrator.tune(config := project(tmp_path, {"name": "task.py:Line"}, tune=SEARCHES["space"]), in_process=True)
    shutil.rmtree(tmp_path / "out/search/code")
    (tmp_path / "task.py").write_text(TASK.replace("square", "abs"))
    assert "began: the task's code" in warnings_of(orchestrator.tune, config)


@pytest.mark.parametrize("kind", SEARCHES)
def test_a_built_in_tasks_search_is_refused_after_an_edit_to_its_validation_file(tmp_path, kind):
    data = {"train": "train", "validation": "validation/*.csv", "target": "y"}
    orchestrator.tune(config := project(tmp_path, {"name": "tabular"}, data=data, tune=SEARCHES[kind]), in_process=True)
    replace_with_older(tmp_path / "validation/a.csv", table(edited=130))
    with pytest.raises(InputError, match=r"validation/a\.csv was edited"):
        orchestrator.tune(config, in_process=True)
