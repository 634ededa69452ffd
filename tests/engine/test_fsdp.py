"""A sharded model gets a plain loop's weights, or is refused with the cause."""

import pytest
import torch

from orchestrator import InputError
from tests.support.plain import largest_difference
from tests.support.ranks import TwoOnEachHost
from tests.support.runs import column, rows, toy, weights
from tests.support.sharded import gap, plain_stack, stack
from tests.support.stacks import SHARDS_UNUSED, Stack


def same_rows(output):
    return [pytest.approx(row, abs=1e-10) for row in rows(output)]


@pytest.mark.parametrize(
    "does",
    [
        *("tie across blocks", "reads a value", "random attribute", "side result", "changes an output", "clamps"),
        *("a block twice", "checkpoints", "reentrant checkpoints", "random closure", "random order"),
        *("old weight norm", "waits for rank 0", "returns a view", "assigns data"),
    ],
)
def test_it_matches_a_plain_loop(ranks, tmp_path, does):
    ranks.train(stack(tmp_path, "full", does, training={"duration": "3 steps"}), 2)
    assert gap(tmp_path, plain_stack(does)[2]) < 1e-10
    assert not ranks.warnings


@pytest.mark.parametrize("does", ["", "average in the model", "unfreezes"])
def test_it_matches_a_plain_loop_across_a_resume(ranks, tmp_path, does):
    ranks.train_in_parts(stack(tmp_path, "full", does), 2, 3, steps=4)
    assert gap(tmp_path, plain_stack(does)[-1]) < 1e-10
    assert not ranks.warnings


@pytest.mark.skipif(not SHARDS_UNUSED, reason="needs torch 2.13")
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_a_parameter_that_only_some_ranks_or_steps_use_matches_a_plain_loop(ranks, tmp_path, as_on_a_gpu):
    training = {"micro_batch_size": 1}
    ranks.train(stack(tmp_path, "full", "other parameters", training=training), 3, as_on_a_gpu=as_on_a_gpu)
    assert gap(tmp_path, plain_stack("other parameters")[-1]) < 1e-10


@pytest.mark.skipif(SHARDS_UNUSED, reason="needs a torch before 2.13")
@pytest.mark.parametrize(("task", "does"), [("Stack", "other parameters"), ("RootOnly", "skips a block")])
def test_an_older_torch_refuses_such_a_parameter_before_the_ranks_send_unequal_gradients(ranks, tmp_path, task, does):
    with pytest.raises(InputError, match=r"does not use blocks.*Upgrade torch"):
        ranks.train(stack(tmp_path, "full", does, task), 2)


@pytest.mark.skipif(torch.__version__ >= "2.13", reason="needs a torch before 2.13")
def test_an_older_torch_refuses_a_parameter_of_integers(ranks, tmp_path):
    with pytest.raises(InputError, match=r"integers in blocks.0.codes.*Upgrade torch"):
        ranks.train(stack(tmp_path, "full", "integers"), 2)


@pytest.mark.parametrize(
    ("does", "cause"),
    [
        ("skips a block", r"one micro-batch gathers blocks.\d where another"),
        ("skips blocks later", r"one micro-batch .* blocks.\d"),
        ("weight in a list", "something else holds embedding.weight"),
        ("view of a weight", "something else holds embedding.weight"),
        ("tie by data", "blocks.1.up.weight and blocks.0.up.weight share their memory"),
        ("norm in loss", "uses blocks.0.up.weight outside the call"),
        ("penalty", "uses blocks.0.gain outside the call"),
        ("normalises later", "norm of blocks.0.up.weight"),
        ("zeroes a row", "select of blocks.0.up.weight"),
        ("adds noise", "randn_like of blocks.0.up.weight"),
        ("calls the model", "blocks.0 is called outside loss"),
        ("gradient hook", "hook on the gradient of blocks.0.up.weight"),
        ("max_norm", "forward pass changes embedding.weight"),
        ("writes later", "forward pass changes embedding.weight"),
        ("saves the model", "saves or reads a weight's values"),
        ("returns an object", "blocks.0 returns a Normal"),
        ("sparse", "embedding is sparse"),
        ("forces", "takes a gradient through blocks.0"),
    ],
)
def test_what_would_go_wrong_is_refused_with_the_way_out(ranks, tmp_path, does, cause):
    with pytest.raises(InputError, match=f"{cause}.* it to optimizer"):
        ranks.train(stack(tmp_path, "full", does, training={"micro_batch_size": 1, "precision": "float32"}), 2)


@pytest.mark.parametrize("does", ["skips a block", "penalty", "forces", "norm in loss"])
@pytest.mark.parametrize(("sharding", "task"), [("optimizer", "Stack"), ("full", "RootOnly")])
def test_both_ways_out_match_a_plain_loop(ranks, tmp_path, does, sharding, task):
    if (sharding, does) == ("full", "skips a block") and not SHARDS_UNUSED:
        pytest.skip("needs torch 2.13")
    ranks.train(stack(tmp_path, sharding, does, task, training={"duration": "3 steps"}), 2)
    assert gap(tmp_path, plain_stack(does)[2]) < 1e-10


@pytest.mark.parametrize(("clip", "as_on_a_gpu"), [(None, True), (0.5, False)])
def test_a_gradient_that_is_infinite_in_one_ranks_rows_is_skipped_by_all(ranks, tmp_path, clip, as_on_a_gpu):
    training = {"on_non_finite": "skip", "clip_grad_norm": clip}
    for sharding, workers in (("none", 1), ("full", 3)):
        config = stack(tmp_path / sharding, sharding, "infinite gradient", training=training)
        assert ranks.train(config, workers, as_on_a_gpu=as_on_a_gpu).skipped_steps == 1
    assert gap(tmp_path / "full", plain_stack("infinite gradient")[-1] if clip else weights(tmp_path / "none")) < 1e-10


def test_the_best_model_is_kept_and_tested_with_all_of_its_own_weights(ranks, tmp_path):
    result = ranks.train(stack(tmp_path, "full", evaluation={"keep": "best", "mode": "max"}), 3)
    assert result.best["step"] == 2
    best = plain_stack()[1]
    assert gap(tmp_path, best) < 1e-10
    torch.manual_seed(0)
    model, task = Stack().model().double(), Stack()
    model.load_state_dict(best, strict=False)
    loss = task.loss(model, torch.stack(task.dataset("test")))
    assert result.test["test_loss"] == pytest.approx(loss.total.item() / loss.count, abs=1e-10)


@pytest.mark.parametrize("does", ["", "batch norm"])
def test_dropout_buffers_and_the_noise_scale_are_those_of_one_worker(ranks, tmp_path, does):
    for sharding, workers in (("none", 1), ("full", 3)):
        training = {"noise_scale": "2 steps"}
        ranks.train(stack(tmp_path / sharding, sharding, does, options={"dropout": 0.3}, training=training), workers)
    assert largest_difference(weights(tmp_path / "full"), weights(tmp_path / "none")) < 1e-10
    assert len(column(tmp_path / "full", "noise_scale")) == 3
    assert rows(tmp_path / "full") == same_rows(tmp_path / "none")


def test_each_node_holds_all_shards_and_a_resume_may_change_that(ranks, tmp_path, monkeypatch):
    monkeypatch.setattr(ranks, "world", TwoOnEachHost)
    ranks.train(stack(tmp_path, "full"), 4, stop_after=4)
    parts = sorted(path.name for path in tmp_path.glob("checkpoints/step-*/model-*"))
    assert parts == ["model-00000.safetensors", "model-00001.safetensors"]
    ranks.train_in_parts(stack(tmp_path, "full"), 3, 4, steps=1)
    assert gap(tmp_path, plain_stack()[-1]) < 1e-10


def test_a_weight_average_and_a_callbacks_state_pass_between_all_shardings(ranks, tmp_path):
    for sharding, workers, steps in (("none", 1, 2), ("full", 2, 1), ("full", 3, 2), ("optimizer", 2, None)):
        ranks.train(stack(tmp_path, sharding, task="Averaged"), workers, steps)
    average, *later = plain_stack()
    for state in later:
        average = {name: (average[name] + state[name]) / 2 for name in state}
    assert gap(tmp_path, average) < 1e-10


@pytest.mark.parametrize(("does", "builds_whole"), [("", False), ("random closure", True)])
def test_another_rank_builds_the_whole_model_only_where_it_must(ranks, tmp_path, monkeypatch, does, builds_whole):
    mark = tmp_path / "built"
    fault = ("orchestrator.engine.sharded_model:build_on_rank_zero", "gc.collect()", f"open('{mark}', 'w').close()")
    monkeypatch.setattr(ranks, "fault", fault)
    ranks.train(stack(tmp_path / "run", "full", does), 2)
    assert mark.exists() == builds_whole


def test_it_starts_from_another_runs_weights(ranks, tmp_path):
    ranks.train(stack(tmp_path / "first", "none"), 1)
    config = stack(tmp_path / "second", "full")
    config["task"]["init_from"] = str(tmp_path / "first")
    ranks.train(config, 3)
    expected = plain_stack(prepare=lambda model: model.load_state_dict(plain_stack()[-1], strict=False))
    assert gap(tmp_path / "second", expected[-1]) < 1e-10


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_in_fewer_bits_the_losses_are_those_of_ddp(ranks, tmp_path, precision):
    for sharding in ("none", "full"):
        ranks.train(stack(tmp_path / sharding, sharding, training={"precision": precision}), 2)
    ours, expected = (column(tmp_path / sharding, "train_loss") for sharding in ("full", "none"))
    assert ours == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("task", "options"), [("recipes.py:Heads", {}), ("Sentences", {"validation": 5})])
def test_a_model_without_blocks_and_a_loss_of_terms_match_one_worker(ranks, tmp_path, task, options):
    for sharding, workers in (("none", 1), ("full", 3)):
        ranks.train(
            toy(task, tmp_path / sharding, options, training={"sharding": sharding, "micro_batch_size": 2}), workers
        )
    assert largest_difference(weights(tmp_path / "full"), weights(tmp_path / "none")) < 1e-10
    assert rows(tmp_path / "full") == same_rows(tmp_path / "none")
