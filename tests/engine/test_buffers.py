import pytest
import torch

from tests.support import plain
from tests.support.plain import largest_difference
from tests.support.recipes import Recipe
from tests.support.runs import last_weights, recipe, toy


@pytest.mark.parametrize("layer", ["batch norm", "cumulative norm"])
@pytest.mark.parametrize("workers", [2, 3])
def test_running_statistics_are_those_of_a_plain_loop_that_accumulates(ranks, tmp_path, layer, workers):
    config = recipe(
        tmp_path, training={"micro_batch_size": 2}, layer=layer, size=18
    )  # the third step leaves ranks idle
    ranks.train(config, workers, stop_after=2)
    ranks.train(config, 5 - workers, as_on_a_gpu=True)
    expected = plain.train_recipe(Recipe(layer, size=18), micro_batch_size=2)
    assert largest_difference(last_weights(tmp_path), expected) < 1e-12


def test_running_statistics_follow_one_workers_order_when_examples_are_grouped_by_length(ranks, tmp_path):
    for workers in (1, 3):
        config = recipe(tmp_path / str(workers), "ByLength", {"micro_batch_size": 2}, layer="batch norm")
        ranks.train(config, workers)
    assert largest_difference(last_weights(tmp_path / "1"), last_weights(tmp_path / "3")) < 1e-12


@pytest.mark.parametrize(
    ("options", "workers"),
    [
        ({"layer": "codebook"}, 2),
        ({"layer": "spectral norm"}, 3),
        ({"layer": "batch norm"}, 2),
        ({"layer": "observer"}, 3),
        ({"layer": "bounded"}, 1),
        ({"optimizer": "averaged"}, 2),
    ],
)
def test_saving_evaluating_and_resuming_change_no_bit(ranks, tmp_path, options, workers):
    for every, stops in (("6 steps", [None]), ("1 step", [4, None])):
        config = recipe(tmp_path / every, training={"micro_batch_size": 4}, evaluation={"every": every}, **options)
        for stop_after in stops:
            ranks.train(config | {"checkpoints": {"every": every}}, workers, stop_after)
    assert largest_difference(last_weights(tmp_path / "6 steps"), last_weights(tmp_path / "1 step")) == 0


def test_a_buffer_that_is_first_written_later_is_named_and_saving_leaves_it_alone(ranks, tmp_path):
    for every in ("6 steps", "1 step"):
        config = recipe(tmp_path / every, "LateBuffer", hook="step in a buffer")
        ranks.train(config | {"checkpoints": {"every": every}}, 2)
        assert "buffer centre" in ranks.warnings
    assert largest_difference(last_weights(tmp_path / "6 steps"), last_weights(tmp_path / "1 step")) == 0


def test_constant_buffers_and_those_of_after_step_get_no_notice(ranks, tmp_path):
    ranks.train(recipe(tmp_path / "a", layer="frozen", hook="step in a buffer"), 2)
    assert ranks.notes == ""
    ranks.train(toy("Points", tmp_path / "b"), 2)
    assert ranks.notes == ""
    assert torch.equal(last_weights(tmp_path / "b")["constant"], torch.tensor([0.1, 1.7e9, -torch.inf]).double())


@pytest.mark.parametrize(("kind", "workers"), [("expanded", 1), ("graph", 1), ("graph", 2)])
def test_a_buffer_that_cannot_be_written_or_made_dense_trains(ranks, tmp_path, kind, workers):
    ranks.train(recipe(tmp_path, "Remembers", {"precision": "float32"}, kind=kind), workers)
    expected = plain.train_recipe(Recipe())["last.weight"]
    assert (last_weights(tmp_path)["last.weight"] - expected).abs().max() < 1e-6


@pytest.mark.parametrize("is_reproducible", [False, True])
@pytest.mark.parametrize("dtype", ["int16", "uint32", "float8_e4m3fn", "complex64"])
def test_constants_of_any_type_are_shared_and_resumed(ranks, tmp_path, dtype, is_reproducible):
    config = recipe(tmp_path, "Tabled", {"precision": "float32", "reproducible": is_reproducible}, dtype=dtype)
    ranks.train(config, 2, stop_after=2)
    ranks.train(config, 2)
    saved = last_weights(tmp_path)
    assert (saved["last.weight"] - plain.train_recipe(Recipe())["last.weight"]).abs().max() < 1e-6
    assert saved["table"].tolist() == saved["codes"].tolist() == [[1, 3], [2, 4]]
    assert saved["corner"].tolist() == [2]
    assert ranks.warnings == ""


def test_a_buffer_that_grows_unevenly_takes_rank_0s_value_with_a_warning(ranks, tmp_path):
    ranks.train(recipe(tmp_path, "Remembers", {"micro_batch_size": 4}, kind="bank"), 2)
    assert "writes the buffer bank" in ranks.warnings
    assert len(last_weights(tmp_path)["bank"]) == 6 * 4


def test_an_idle_rank_in_the_first_step_is_not_taken_to_have_written_a_buffer(ranks, tmp_path):
    ranks.train(recipe(tmp_path, training={"micro_batch_size": 4}), 3)
    assert ranks.notes == ""
