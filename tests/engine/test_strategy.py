"""The step gives what a plain single-batch loop gives, on any number of ranks."""

import tempfile
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator import InputError
from tests.support import plain, toys
from tests.support.plain import largest_difference
from tests.support.recipes import Recipe
from tests.support.runs import column, last_weights, recipe, toy, weights

SGD = partial(torch.optim.SGD, lr=0.1)
both_paths = pytest.mark.parametrize("as_on_a_gpu", [False, True], ids=["host", "device"])


@settings(max_examples=60)
@given(
    size=st.integers(1, 40),
    batch_size=st.integers(1, 20),
    micro_batch_size=st.integers(1, 9) | st.just("auto"),
    workers=st.integers(1, 3),
    seed=st.integers(0, 2**32 - 1),
    shuffle=st.booleans(),
    clip=st.sampled_from([None, 0.3]),
    find_unused=st.booleans(),
    as_on_a_gpu=st.booleans(),
)
def test_any_sizes_and_workers_match_a_plain_single_batch_loop(
    ranks, size, batch_size, micro_batch_size, workers, seed, shuffle, clip, find_unused, as_on_a_gpu
):
    training = {
        "duration": "9 steps",
        "global_batch_size": batch_size,
        "micro_batch_size": micro_batch_size,
        "seed": seed,
        "shuffle": shuffle,
        "clip_grad_norm": clip,
        "find_unused_parameters": find_unused,
    }
    adamw = partial(torch.optim.AdamW, lr=0.01)
    expected, losses = plain.train_sentences(size, batch_size, 9, adamw, clip, shuffle, seed)
    with tempfile.TemporaryDirectory() as output:
        config = toy("Sentences", output, {"size": size}, training=training, optimizer={"name": "adamw", "lr": 0.01})
        ranks.train(config, workers, as_on_a_gpu=as_on_a_gpu)
        assert largest_difference(weights(output), expected) < 1e-12
        assert column(output, "train_loss") == pytest.approx(losses, abs=1e-12)


@pytest.mark.parametrize(("task", "options"), [("Sentences", {"dropout": 0.5}), ("Augmented", {})])
def test_random_draws_do_not_depend_on_the_workers(ranks, tmp_path, task, options):
    for workers in (1, 2, 3):
        ranks.train(toy(task, tmp_path / str(workers), options, training={"micro_batch_size": 2}), workers)
    assert largest_difference(weights(tmp_path / "1"), weights(tmp_path / "2")) < 1e-12
    assert largest_difference(weights(tmp_path / "1"), weights(tmp_path / "3")) < 1e-12


def test_each_step_has_its_own_dropout_mask(ranks, tmp_path):
    ranks.train(toy("Sentences", tmp_path, {"size": 1, "dropout": 0.5}, optimizer={"lr": 0}), 1)
    assert len(set(column(tmp_path, "train_loss"))) == 6


@pytest.mark.parametrize("workers", [1, 2])
def test_micro_batches_are_weighted_by_their_tokens(ranks, tmp_path, workers):
    training = {"duration": "1 step", "micro_batch_size": 1}
    ranks.train(toy("Given", tmp_path, {"train": [[1, 1], [3, 10]]}, training=training), workers)
    assert column(tmp_path, "train_loss") == [pytest.approx(31 / 11, abs=1e-15)]
    assert weights(tmp_path)["weight"].item() == pytest.approx(1 - 0.1 * 31 / 11, abs=1e-15)


@pytest.mark.parametrize(("size", "batch_size", "micro_batch_size", "workers"), [(10, 8, 2, 2), (65, 64, "auto", 3)])
def test_a_short_last_batch_is_the_mean_over_its_own_examples(
    ranks, tmp_path, size, batch_size, micro_batch_size, workers
):
    rows = [[0, 1]] * batch_size + [[5, 1]] * (size - batch_size)
    training = {"duration": "1 epoch", "global_batch_size": batch_size, "micro_batch_size": micro_batch_size}
    result = ranks.train(toy("Given", tmp_path, {"train": rows}, training=training | {"shuffle": False}), workers)
    assert (result.steps, result.examples) == (2, size)
    assert column(tmp_path, "train_loss") == [0, pytest.approx(5)]
    assert weights(tmp_path)["weight"].item() == pytest.approx(1 - 0.1 * 5, abs=1e-15)


@both_paths
@pytest.mark.parametrize("name", ["sgd", "adamw", "torch.optim:RMSprop"])
def test_a_step_with_nothing_to_count_leaves_weights_and_momentum_alone(ranks, tmp_path, name, as_on_a_gpu):
    options = {"weight_decay": 0.1} | ({} if name == "adamw" else {"momentum": 0.9})
    for folder, rows in (("with", [[1, 0], [2, 3], [1, 0], [4, 1]]), ("without", [[2, 3], [4, 1]])):
        training = {"duration": "1 epoch", "global_batch_size": 1, "shuffle": False}
        optimizer = {"name": name, "options": options}
        config = toy("Given", tmp_path / folder, {"train": rows}, training=training, optimizer=optimizer)
        assert ranks.train(config, 2, as_on_a_gpu=as_on_a_gpu).status == "completed"
    assert largest_difference(weights(tmp_path / "with"), weights(tmp_path / "without")) == 0
    assert column(tmp_path / "with", "train_loss")[::2] == [None, None]


def test_counts_past_float32s_whole_numbers_still_give_the_mean(ranks, tmp_path):
    rows = [[1, 2**24], [1, 2**24 + 2], [4, 2**25]]
    training = {"duration": "1 step", "precision": "float32"}
    ranks.train(toy("Given", tmp_path, {"train": rows}, training=training), 3)
    assert weights(tmp_path)["weight"].item() == pytest.approx(1 - 0.1 * 2.5, rel=1e-6)


@pytest.mark.parametrize("workers", [1, 3])
def test_an_unused_head_trains_and_is_untouched_by_weight_decay(ranks, tmp_path, workers):
    optimizer = {"name": "adamw", "options": {"weight_decay": 0.5}}
    ranks.train(toy("Sentences", tmp_path, {"unused_head": True}, optimizer=optimizer), workers)
    adamw = partial(torch.optim.AdamW, lr=0.1, weight_decay=0.5)
    expected, _ = plain.train_sentences(37, 8, 6, adamw, unused_head=True)
    initial, _ = plain.train_sentences(37, 8, 0, adamw, unused_head=True)
    assert largest_difference(weights(tmp_path), expected) < 1e-12
    assert torch.equal(weights(tmp_path)["unused.weight"], initial["unused.weight"])


@pytest.mark.parametrize("workers", [1, 2])
def test_an_unused_head_is_named_when_the_search_for_it_is_off(ranks, tmp_path, workers):
    config = toy("Sentences", tmp_path, {"unused_head": True}, training={"find_unused_parameters": False})
    with pytest.raises(InputError, match=r"did not use unused\.weight"):
        ranks.train(config, workers)


def plain_points(task, mean_loss, optimizer_for, batch_size=8, steps=6):
    torch.manual_seed(0)
    model = task.model().double()
    inputs, targets = (tensor.double() for tensor in toys.points(40, seed=len("train")))
    losses = plain.train(
        model,
        optimizer_for(model.parameters()),
        lambda rows: mean_loss(model, inputs[rows], targets[rows]),
        plain.batches(40, batch_size, steps),
    )
    return model, losses


@both_paths
@pytest.mark.parametrize("workers", [1, 3])
def test_a_head_that_only_some_examples_use_matches_a_plain_loop(ranks, tmp_path, workers, as_on_a_gpu):
    options = {"momentum": 0.9, "weight_decay": 0.1}
    training = {"duration": "20 steps", "global_batch_size": 4, "micro_batch_size": 1}
    config = toy("Routed", tmp_path, {"validation": 0}, training=training, optimizer={"options": options})
    ranks.train(config, workers, as_on_a_gpu=as_on_a_gpu)
    task = toys.Routed()
    model, _ = plain_points(task, lambda m, x, y: task.loss(m, (x, y)).total / len(x), partial(SGD, **options), 4, 20)
    assert largest_difference(weights(tmp_path), model.state_dict()) < 1e-12


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_terms_are_each_divided_by_their_own_global_count(ranks, tmp_path, workers):
    def mean_loss(model, inputs, targets):
        predicted = model(inputs.requires_grad_())
        (slopes,) = torch.autograd.grad(predicted.sum(), inputs, create_graph=True)
        return (predicted - targets).square().mean() + slopes[inputs > 0].square().mean()

    training = {"global_batch_size": 12, "micro_batch_size": 3}  # the last batch, of 4, leaves a rank idle
    result = ranks.train(toy("TwoTerms", tmp_path, training=training, evaluation={"every": "6 steps"}), workers)
    model, losses = plain_points(toys.TwoTerms(), mean_loss, SGD, batch_size=12)
    assert largest_difference(weights(tmp_path), model.state_dict()) < 1e-12
    assert column(tmp_path, "train_loss") == pytest.approx(losses, abs=1e-12)
    validation = (tensor.double() for tensor in toys.points(9, seed=len("validation")))
    assert result.final["val_loss"] == pytest.approx(mean_loss(model, *validation).item(), abs=1e-12)
    assert result.final["val_loss"] == pytest.approx(result.final["val_loss_value"] + result.final["val_loss_slope"])


@pytest.mark.parametrize("workers", [1, 2])
def test_sparse_gradients_match_a_plain_loop(ranks, tmp_path, workers):
    ranks.train(toy("Sentences", tmp_path, {"sparse": True}, training={"micro_batch_size": 3}), workers)
    assert largest_difference(weights(tmp_path), plain.train_sentences(37, 8, 6, SGD)[0]) < 1e-12


@pytest.mark.parametrize(("workers", "micro_batch_size"), [(1, 2), (2, 4), (3, 1)])
def test_terms_are_added_by_name_and_one_that_is_absent_counts_0(ranks, tmp_path, workers, micro_batch_size):
    training = {"duration": "1 step", "micro_batch_size": micro_batch_size, "shuffle": False}
    result = ranks.train(recipe(tmp_path, "Heads", training), workers)
    assert {name: value.item() for name, value in weights(tmp_path).items()} == pytest.approx(dict.fromkeys("abc", 0.1))
    assert result.final == pytest.approx({"step": 1, "val_loss": -0.3} | {f"val_loss_{name}": -0.1 for name in "abc"})


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_a_gradient_that_the_backward_pass_adds_counts_as_part_of_the_sum(ranks, tmp_path, workers):
    ranks.train(recipe(tmp_path, "Injecting", {"duration": "1 step", "micro_batch_size": 4}), workers)
    assert [value.item() for value in weights(tmp_path).values()] == pytest.approx([0.1, 0.1])


@pytest.mark.parametrize("micro_batch_size", [1, 4])
def test_reentrant_checkpointing_matches_a_plain_loop(ranks, tmp_path, micro_batch_size):
    ranks.train(recipe(tmp_path, training={"micro_batch_size": micro_batch_size}, layer="recomputed"), 3)
    assert largest_difference(last_weights(tmp_path), plain.train_recipe(Recipe("recomputed"))) < 1e-12
