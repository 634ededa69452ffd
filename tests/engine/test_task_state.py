"""State on a task that only one rank, or only the run before a resume, would have."""

from types import SimpleNamespace

import pytest
import torch

from orchestrator.engine import task_state
from tests.support.runs import column, recipe


@pytest.mark.parametrize(("kind", "workers", "warns"), [("annealed", 2, True), ("annealed", 1, False), ("", 2, False)])
def test_state_that_metrics_sets_for_training_is_named(ranks, tmp_path, kind, workers, warns):
    ranks.train(recipe(tmp_path, "Remembers", kind=kind), workers)
    assert "metrics() changes self.step," in ranks.warnings if warns else ranks.warnings == ""


def test_a_running_total_that_the_probe_misses_covers_the_whole_split(ranks, tmp_path):
    ranks.train(recipe(tmp_path, "Remembers", evaluation={"batch_size": 1}, kind="mistakes"), 3)
    assert column(tmp_path, "val_mistakes") == [3, 3]


@pytest.mark.parametrize(("kind", "lost"), [("anchor", "does not hold self.anchor,"), ("weight norm", None)])
def test_a_resume_names_a_tensor_that_came_late_and_none_that_is_worked_out_again(ranks, tmp_path, kind, lost):
    config = recipe(tmp_path, "Remembers", evaluation={"every": "6 steps"}, kind=kind)
    ranks.train(config, 1, stop_after=3)
    ranks.train(config, 1)
    assert lost in ranks.warnings if lost else ranks.warnings == ""


def test_a_change_is_seen_in_one_number_that_is_a_column_of_a_table():
    table, model = torch.ones(1, 5), torch.nn.Identity()
    task = SimpleNamespace(target=table[:, 0])
    before = task_state.fingerprints(task, model)
    table += 1
    assert task_state.changed(before, task_state.fingerprints(task, model)) == ["self.target"]
