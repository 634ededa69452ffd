from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import orchestrator
from orchestrator import InputError
from orchestrator.data.sampler import assign_by_length, assign_by_tokens, fraction_saved
from tests.support import plain, toys
from tests.support.hooked import SIZE, Fit, mean_loss, start
from tests.support.plain import largest_difference
from tests.support.runs import column, hooked, last_weights, toy, weights

TASK, TRAINING = "paced.py:Measured", {"global_batch_size": 16, "micro_batch_size": 3}


@given(st.lists(st.integers(0, 50), min_size=1, max_size=40), st.integers(1, 9), st.integers(1, 5))
def test_every_example_is_dealt_once_and_to_the_same_micro_batch_on_any_workers(lengths, size, workers):
    lengths = np.array(lengths)
    shares = [assign_by_length(lengths, size, rank, workers) for rank in range(workers)]
    dealt = {number: part.tolist() for share in shares for number, part in share.items()}
    in_order = sorted(range(len(lengths)), key=lambda position: lengths[position])
    assert dealt == dict(enumerate(in_order[start : start + size] for start in range(0, len(lengths), size)))
    assert sum(map(len, shares)) == len(dealt)
    assert sum(map(bool, shares)) == min(workers, len(dealt))


def test_one_long_micro_batch_is_balanced_by_all_the_short_ones():
    lengths = np.array([10, 90, 20, 30, 10, 90, 20, 30])
    shares = [assign_by_length(lengths, 2, rank, 2) for rank in range(2)]
    assert [[lengths[part].tolist() for part in share.values()] for share in shares] == [
        [[90, 90]],
        [[30, 30], [20, 20], [10, 10]],
    ]


def test_the_share_saved_is_that_of_the_padded_size():
    assert fraction_saved(np.array([1, 9, 1, 9, 5, 5]), 4, 2) == pytest.approx(1 - (2 + 18 + 10) / (18 + 18 + 10))


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_grouped_micro_batches_match_a_plain_loop_and_hold_less_padding(ranks, tmp_path, workers):
    ranks.train(toy(TASK, tmp_path / "run", {"folder": str(tmp_path)}, training=TRAINING), workers)
    expected, losses = plain.train_sentences(37, 16, 6, partial(torch.optim.SGD, lr=0.1))
    assert largest_difference(weights(tmp_path / "run"), expected) < 1e-12
    assert column(tmp_path / "run", "train_loss") == pytest.approx(losses, abs=1e-12)
    if workers == 1:
        lengths = [len(tokens) - 1 for tokens in toys.sentences(37, seed=len("train"))]
        steps = [sorted(lengths[index] for index in batch) for batch in plain.batches(37, 16, 6)]
        parts = [step[start : start + 3] for step in steps for start in range(0, len(step), 3)]
        seen = (tmp_path / "shapes0").read_text().splitlines()
        assert sorted(seen) == sorted(f"{len(part)} {max(part)}" for part in parts)


def test_dropout_is_the_same_on_any_workers_and_across_a_resume(ranks, tmp_path):
    whole, broken = (toy(TASK, tmp_path / name, {"dropout": 0.5}, training=TRAINING) for name in ("whole", "broken"))
    ranks.train(whole, 1)
    assert ranks.train(broken, 3, stop_after=2).status == "interrupted"
    ranks.train(broken, 2)
    assert largest_difference(weights(tmp_path / "whole"), weights(tmp_path / "broken")) < 1e-12


def test_the_noise_scale_is_measured_on_micro_batches_as_they_come(ranks, tmp_path):
    training = TRAINING | {"noise_scale": "1 step"}
    for task in (TASK, "Sentences"):
        ranks.train(toy(task, tmp_path / task[-8:], training=training), 1)
    assert column(tmp_path / "Measured", "noise_scale") == column(tmp_path / "entences", "noise_scale") != []


def test_the_plan_says_what_grouping_saves_or_would_save(tmp_path):
    def explanation(setting):
        plan = orchestrator.plan(toy(TASK, tmp_path, training=TRAINING | {"group_by_length": setting}))
        return plan.groups_by_length, " ".join(str(plan).split())

    (is_on, on), (is_off, off) = explanation("auto"), explanation(False)
    assert (is_on, is_off) == (True, False)
    assert "which saves about 2" in on and "group_by_length: true would save about 2" in off


@pytest.mark.parametrize(
    ("task", "options", "words"), [("Sentences", {}, "needs the huggingface task"), (TASK, {"wrong": True}, "each of")]
)
def test_grouping_without_a_length_for_each_example_is_refused(tmp_path, task, options, words):
    with pytest.raises(InputError, match=words):
        orchestrator.plan(toy(task, tmp_path, options, training={"group_by_length": True}))


@pytest.mark.parametrize("size", [9_000, 70_000])
def test_a_rank_that_works_out_only_its_part_of_a_large_batch_gets_the_same_examples(ranks, tmp_path, size):
    training = {"global_batch_size": 4500, "micro_batch_size": 1100, "duration": "3 steps"}
    ranks.train(toy("Points", tmp_path, {"size": size, "validation": 0}, training=training), 3)
    torch.manual_seed(0)
    model, (inputs, targets) = toys.Points().model().double(), toys.points(size, seed=len("train"))
    plain.train(
        model,
        torch.optim.SGD(model.parameters(), lr=0.1),
        lambda rows: (model(inputs[rows].double()) - targets[rows]).square().mean(),
        plain.batches(size, 4500, 3),
    )
    assert largest_difference(weights(tmp_path), model.state_dict()) < 1e-12


@pytest.mark.parametrize("noise_scale", [None, "2 steps"])
def test_micro_batches_by_tokens_stay_within_them_and_leave_the_result_alone(ranks, tmp_path, noise_scale):
    training = {"micro_batch_size": "auto", "micro_batch_tokens": 18, "noise_scale": noise_scale}
    ranks.train_in_parts(hooked(tmp_path, "Lengths", training=training), 3, 1, 2)
    model = start(Fit())
    plain.train(
        model, torch.optim.SGD(model.parameters(), 0.1), lambda rows: mean_loss(model, rows), plain.batches(SIZE, 8, 6)
    )
    assert plain.largest_difference(last_weights(tmp_path), model.state_dict()) < 1e-12
    assert column(tmp_path, "train_too_large") == [0] * 6 and max(column(tmp_path, "train_size")) > 1
    assert column(tmp_path, "val_too_large") == [0] * 2


def test_a_budget_of_tokens_is_filled_in_the_order_of_length():
    parts = assign_by_tokens(np.array([5, 1, 20, 2, 4, 3, 5]), 10, 0, 1)
    assert {number: part.tolist() for number, part in parts.items()} == {0: [1, 3, 5], 1: [4, 0], 2: [6], 3: [2]}


def test_drop_last_takes_only_full_batches_and_other_examples_in_each_epoch(ranks, tmp_path):
    result = ranks.train_in_parts(
        hooked(tmp_path, "Fit", training={"drop_last": True, "duration": "3 epochs"}), 2, 3, steps=3
    )
    model, batches = start(Fit()), [batch for batch in plain.batches(SIZE, 8, 9) if len(batch) == 8]
    plain.train(model, torch.optim.SGD(model.parameters(), 0.1), lambda rows: mean_loss(model, rows), batches)
    assert plain.largest_difference(last_weights(tmp_path), model.state_dict()) < 1e-12
    assert (result.steps, result.examples) == (6, 48)


@pytest.mark.parametrize(
    ("training", "words"),
    [
        ({"drop_last": True, "global_batch_size": 22}, "all 21 training examples"),
        ({"drop_last": True, "global_batch_size": [{"size": 2, "until": "1 epoch"}, {"size": 4}]}, "stages"),
        ({"micro_batch_tokens": 9}, "not both"),
        ({"micro_batch_tokens": 9, "micro_batch_size": "auto"}, "example_lengths"),
    ],
)
def test_batches_that_cannot_be_made_are_refused(tmp_path, training, words):
    with pytest.raises(InputError, match=words):
        orchestrator.plan(hooked(tmp_path, "Fit", training=training))


def test_an_example_that_is_drawn_again_is_augmented_anew_and_alike_on_any_workers(ranks, tmp_path):
    ranks.train(hooked(tmp_path / "one", "Weighted", training={"micro_batch_size": 8}), 1)
    ranks.train_in_parts(hooked(tmp_path / "several", "Weighted"), 3, 2)
    assert plain.largest_difference(last_weights(tmp_path / "one"), last_weights(tmp_path / "several")) < 1e-12
