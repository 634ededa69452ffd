"""A user's own data, between the start of a run and its resume."""

import json

import numpy as np
import pytest

import orchestrator
from orchestrator.config.loading import load_config, source_folders
from orchestrator.errors import InputError, Interrupted
from orchestrator.planning.task_info import inspect_task
from orchestrator.tasks.loading import LoadedTask

TASK = """
import os, random, signal
from pathlib import Path
import numpy as np, torch
from orchestrator import Loss, Task

HERE = Path(__file__).parent
AT_IMPORT = random.SystemRandom().random()

class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.rows, self.own = np.load(HERE / "rows.npy"), np.random.default_rng(0)
    def __len__(self):
        return len(self.rows)
    def __getitem__(self, index):
        x = torch.tensor(self.rows[index, :-1], dtype=torch.float32)
        return {example}, int(self.rows[index, -1]), str(HERE / str(os.getpid()))

class Mine(Task):
    def model(self):
        return torch.nn.Linear(3, 2)
    def dataset(self, split):
        return Rows() if split == "train" else None
    def loss(self, model, batch):
        if not (HERE / "stopped").exists():
            (HERE / "stopped").touch()
            signal.raise_signal(signal.SIGTERM)
        return Loss(torch.nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="sum"), len(batch[1]))
"""
ROWS = np.column_stack([np.random.default_rng(0).normal(size=(50, 3)), np.arange(50) % 2])


def project(folder, example="x", rows=ROWS):
    np.save(folder / "rows.npy", rows)
    (folder / "task.py").write_text(TASK.format(example=example))
    training = {"duration": "4 steps", "global_batch_size": 4}
    return {"task": {"name": f"{folder}/task.py:Mine"}, "training": training, "output": str(folder / "run")}


def inspected(values, state=None):
    config, _ = load_config(values)
    info = inspect_task(LoadedTask(config, source_folders(config), state), config)
    return json.loads(json.dumps(info.data_state)), info.warnings


def test_a_resume_on_edited_data_is_refused_and_goes_on_once_it_is_put_back(tmp_path, capsys):
    config = project(tmp_path, "x + torch.randn(3)")
    with pytest.raises(Interrupted):
        orchestrator.run(config, in_process=True)
    edited = ROWS.copy()
    edited[20, -1], edited[31, 1] = 1, edited[31, 1] + 0.05
    project(tmp_path, "x + torch.randn(3)", edited)
    with pytest.raises(InputError, match=r"Mine has changed.* train examples 20, 31\..*--restart"):
        orchestrator.run(config, in_process=True)
    project(tmp_path, "x + torch.randn(3)")
    assert orchestrator.run(config, in_process=True).is_finished
    assert "Resuming from" in capsys.readouterr().out


@pytest.mark.parametrize(
    "example",
    [
        "x * random.random() + np.random.rand() + torch.rand(3)",
        "x + np.random.default_rng().random()",
        "-x if random.SystemRandom().random() < 0.5 else x",
        "x + self.own.random()",
        "x + (torch.nan if index == 3 else 0)",
        "x if index < 2 else 1 / 0",
        "x.to_sparse().to_dense(), np.zeros(0)",
    ],
)
def test_the_same_data_goes_on_in_silence_however_it_is_augmented(tmp_path, example):
    config = project(tmp_path, example)
    assert inspected(config, inspected(config)[0])[1] == []


def test_a_rare_augmentation_that_no_seed_reaches_is_not_taken_for_a_change(tmp_path):
    config = project(tmp_path, "-x if index == 9 and (HERE / 'later').exists() and self.own.integers(2) else x")
    state, _ = inspected(config)
    (tmp_path / "later").touch()
    assert inspected(config, state)[1] == []


def test_the_last_bits_may_differ(tmp_path):
    state, _ = inspected(project(tmp_path))
    rounded = ROWS.copy()
    rounded[:, :-1] *= 1 + np.random.default_rng(1).uniform(-1e-5, 1e-5, (50, 3))
    assert inspected(project(tmp_path, rows=rounded), state) == (state, [])


def test_randomness_that_is_fixed_once_in_each_process_is_only_a_warning(tmp_path):
    config = project(tmp_path, "-x if random.Random(AT_IMPORT + index).random() < 0.5 else x")
    [warning] = inspected(config, inspected(config)[0])[1]
    assert "from randomness" in warning


def test_edited_code_is_only_a_warning_and_its_examples_are_the_new_standard(tmp_path):
    state, _ = inspected(project(tmp_path))
    config = project(tmp_path, "2 * x")
    state, [warning] = inspected(config, state)
    assert "change of code" in warning
    assert inspected(config, state) == (state, [])


def test_a_sample_in_a_format_that_we_do_not_know_refuses_nothing(tmp_path):
    state, _ = inspected(project(tmp_path))
    assert inspected(project(tmp_path, rows=ROWS[::-1]), state | {"format_version": 2})[1] == []


def test_a_released_run_whose_examples_came_from_another_method_is_only_warned(tmp_path):
    values = project(tmp_path)
    lists = "    def __getitems__(self, rows):\n        return [(torch.randn(3), 0) for _ in rows]\n"
    (tmp_path / "task.py").write_text(TASK.format(example="x").replace("\nclass Mine", lists + "class Mine"))
    state, _ = inspected(values)
    (tmp_path / "other").mkdir()
    released = state | {"samples": inspected(project(tmp_path / "other"))[0]["samples"]}
    del released["options"]
    assert "Some examples are not what they were" in inspected(values, released)[1][0]
