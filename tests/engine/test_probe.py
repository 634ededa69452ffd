from dataclasses import asdict

import pytest
import torch

from orchestrator.engine.probe import Behaviour, probe_task
from orchestrator.tasks.loading import LoadedTask
from tests.support import plain
from tests.support.plain import largest_difference
from tests.support.recipes import Recipe
from tests.support.runs import job_for, last_weights, recipe, toy


def found(config):
    job = job_for(config, 1)
    behaviour = probe_task(LoadedTask(job.config, job.folders), job.config, job.plan, torch.device("cpu"))
    return {name: value for name, value in asdict(behaviour).items() if value != getattr(Behaviour(), name)}


@pytest.mark.parametrize("precision", ["float64", "bfloat16"])
@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ({"layer": "tied", "hook": "step on self"}, {}),
        ({"layer": "frozen norm"}, {}),
        ({"layer": "dropout"}, {"random_parts": ["layer"]}),
        ({"layer": "batch norm"}, {"batch_norms": ["layer"], "needs_pairs": True}),
        ({"layer": "dropout", "hook": "in-batch"}, {"random_parts": ["layer"], "mixes_rows": True}),
        ({"layer": "recomputed"}, {"nests_backward": True}),
        ({"layer": "clipping"}, {"clips_in_backward": True}),
        ({"layer": "bounded"}, {"evaluation_writes": ["layer.weight"]}),
        ({"hook": "counter"}, {"carried_state": ["self.calls"]}),
    ],
)
def test_only_what_a_task_does_is_found(tmp_path, parts, expected, precision):
    assert found(recipe(tmp_path, training={"precision": precision}, **parts)) == expected


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ("Sentences", {}),
        ("TwoTerms", {"logged_names": ["loss_slope", "loss_value"]}),
        ("Routed", {}),
        ("Streamed", {}),
        ("Averaging", {"returns_a_mean": True}),
        ("Augmented", {"random_parts": ["loss()"]}),
    ],
)
def test_padding_terms_and_streams_are_not_taken_for_a_loss_that_mixes_rows(tmp_path, task, expected):
    assert found(toy(task, tmp_path)) == expected


def test_the_probe_leaves_no_trace_in_a_shared_model_or_in_the_tasks_own_log(ranks, tmp_path):
    ranks.train(recipe(tmp_path, "Logging", file=str(tmp_path / "sizes")), 1)
    assert (tmp_path / "sizes").read_text() == "8 8 6 8 8 6 "
    assert last_weights(tmp_path)["1.num_batches_tracked"] == 6


@pytest.mark.parametrize(
    ("parts", "micro_batch_size", "workers", "note", "warning"),
    [
        ({"layer": "dropout"}, "auto", 1, "(by layer)", ""),
        ({"layer": "dropout"}, 4, 2, "", ""),
        ({"layer": "batch norm"}, "auto", 1, "the layer layer", ""),
        ({"layer": "batch norm"}, 8, 1, "", ""),
        ({"layer": "batch norm"}, 4, 1, "4 of a step's 8", "the layer layer"),
        ({"hook": "in-batch"}, "auto", 1, "training.micro_batch_size", "other examples"),
    ],
)
def test_the_notice_comes_only_where_it_applies(ranks, tmp_path, parts, micro_batch_size, workers, note, warning):
    ranks.train(recipe(tmp_path, training={"micro_batch_size": micro_batch_size}, **parts), workers)
    assert note in ranks.notes if note else ranks.notes == ""
    assert warning in ranks.warnings if warning else ranks.warnings == ""


@pytest.mark.parametrize(("size", "batch_size", "workers"), [(5, 8, 2), (3, 3, 3)])
def test_batch_norm_is_never_left_one_example(ranks, tmp_path, size, batch_size, workers):
    training = {"global_batch_size": batch_size} | ({"micro_batch_size": 4} if size == 5 else {})
    ranks.train(recipe(tmp_path, training=training, layer="batch norm", size=size), workers)
    expected = plain.train_recipe(Recipe("batch norm", size=size), batch_size=batch_size)
    assert largest_difference(last_weights(tmp_path), expected) < 1e-12


def test_a_last_batch_of_one_that_batch_norm_will_fail_on_is_told_before_the_first_step(ranks, tmp_path):
    with pytest.raises(ValueError, match="more than 1 value"):
        ranks.train(recipe(tmp_path, layer="batch norm", size=17), 1)
    assert "last batch has one example" in ranks.warnings
