"""The checks before training create tasks of their own, which leave the user's globals and files as they were."""

import runpy

import pytest
import torch

import orchestrator
from orchestrator import InputError
from orchestrator.config.loading import load_config
from orchestrator.data.seeding import seed_from
from orchestrator.planning.task_info import load_new_task
from orchestrator.tasks import loading
from tests.support import plain
from tests.support.runs import ROOT, toy, weights

FILE = ROOT / "tests/support/with_globals.py"
HEADER = """
import torch
from orchestrator import Loss, Task

class Base(Task):
    def model(self):
        return torch.nn.Linear(1, 1)
    def dataset(self, split):
        return torch.ones(8, 1) if split == "train" else None
    def loss(self, model, batch):
        return Loss(model(batch).square().sum(), len(batch))
"""


def config_for(output):
    return toy("with_globals.py:Scripted", output, training={"shuffle": False, "micro_batch_size": 8})


def own(folder, source):
    (folder / "task.py").write_text(HEADER + source)
    return toy("Sentences", folder / "run") | {"task": {"name": f"{folder}/task.py:Own"}}


@pytest.fixture(scope="module")
def expected():
    """The weights of the file run as a plain script."""
    seed_from(0, "task")
    task = runpy.run_path(str(FILE), run_name="script")["Scripted"]()
    batch, model = task.collate(task.dataset("train")), task.model().double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    plain.train(model, optimizer, lambda _: task.loss(model, batch).total / 8, range(6))
    return model.state_dict()


def test_a_task_that_changes_its_globals_trains_as_a_plain_script(tmp_path, expected):
    orchestrator.run(config_for(tmp_path), in_process=True)
    assert plain.largest_difference(weights(tmp_path), expected) < 1e-12


def test_rank_0_which_probes_has_the_same_globals_as_the_others(ranks, tmp_path, expected):
    ranks.train(config_for(tmp_path), 2)
    assert plain.largest_difference(weights(tmp_path), expected) < 1e-12


def test_a_task_that_replaces_another_starts_from_the_same_globals(tmp_path):
    config, _ = load_config(config_for(tmp_path))
    loaded = load_new_task(config)
    first, rows = loaded.task, loaded.examples("train").dataset
    other = loaded.for_another_run(config)
    assert other.task is not first
    torch.testing.assert_close(other.examples("train").dataset, rows, rtol=0, atol=0)


def test_a_change_to_an_array_that_is_too_large_to_put_back_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "_BYTES_FOR_A_CHECK", 100)
    with pytest.raises(InputError, match=r"changes the global \S*ROWS in place"):
        orchestrator.plan(config_for(tmp_path))


def test_a_module_that_a_hook_imports_fills_its_registry_and_draws_as_on_its_first_import(tmp_path):
    (tmp_path / "registry.py").write_text("LAYERS = {}")
    (tmp_path / "layers.py").write_text("import torch, registry\nregistry.LAYERS['line'] = torch.nn.Linear")
    (tmp_path / "noise.py").write_text("import random\nGENERATOR = random.Random(0)")
    source = """
import random, registry
class Own(Base):
    def model(self):
        import layers, noise
        assert noise.GENERATOR.random() == random.Random(0).random()
        return registry.LAYERS["line"](1, 1)
"""
    assert orchestrator.run(own(tmp_path, source), in_process=True).status == "completed"


def test_repeating_a_finished_run_leaves_the_tasks_own_log(tmp_path):
    source = """
class Own(Base):
    def __init__(self):
        self.log = open(__file__ + ".log", "w")
    def after_step(self, model, step):
        print(step, end="", file=self.log, flush=True)
"""
    for _ in range(2):
        orchestrator.run(own(tmp_path, source), in_process=True)
        assert (tmp_path / "task.py.log").read_text() == "123456"


def test_a_folder_that_the_task_cannot_create_twice_is_explained(tmp_path):
    source = """
import os
class Own(Base):
    def __init__(self):
        os.mkdir(__file__ + ".plots")
"""
    with pytest.raises(InputError, match=r"task\.py:\d+.*exist_ok=True"):
        orchestrator.run(own(tmp_path, source), in_process=True)
