import pytest
import torch

from orchestrator import InputError
from tests.support import plain
from tests.support.hooked import SIZE, Fit, Normed, Thaws, mean_loss, start
from tests.support.reproducible import bits, reproducible
from tests.support.runs import hooked, last_weights

OPTIMIZERS = {
    "adamw": ({}, lambda parameters: torch.optim.AdamW(parameters, 0.1)),
    "sgd": ({"momentum": 0.9}, lambda parameters: torch.optim.SGD(parameters, 0.1, 0.9)),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("workers", [(1,), (3,), (2, 3, 2)], ids=str)
def test_parts_that_after_step_unfreezes_and_freezes_train_as_in_a_plain_loop(ranks, tmp_path, name, workers):
    options, build = OPTIMIZERS[name]
    ranks.train_in_parts(hooked(tmp_path, "Thaws", optimizer={"name": name, "options": options}), *workers)
    model = start(task := Thaws())
    optimizer = build(model.parameters())
    for step, batch in enumerate(plain.batches(SIZE, 8, 6), 1):
        plain.train(model, optimizer, lambda rows: mean_loss(model, rows), [batch])
        task.after_step(model, step)
    assert plain.largest_difference(last_weights(tmp_path), model.state_dict()) < 1e-12
    assert ranks.warnings == ""


def test_unfreezing_keeps_the_same_bits(ranks, tmp_path):
    one, several = (reproducible("hooked.py:Thaws", tmp_path / name) for name in "ab")
    ranks.train(one, 1)
    ranks.train_in_parts(several, 3, 2, steps=3)
    assert bits(one) == bits(several)


@pytest.mark.parametrize("workers", [(2,), (1, 2, 1)], ids=str)
def test_the_config_unfreezes_parts_and_their_batch_norm_in_turn(ranks, tmp_path, workers):
    config = hooked(tmp_path, "Normed", training={"micro_batch_size": 8, "find_unused_parameters": False})
    config["task"] |= {"freeze": ["0", "1", "2"], "unfreeze": [{"after": "1 epoch"}, {"after": "1 step", "parts": "2"}]}
    ranks.train_in_parts(config, *workers)
    model = start(Normed())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step, batch in enumerate(plain.batches(SIZE, 8, 6), 1):
        model[:2].requires_grad_(step > 3).train(step > 3)
        model[2].requires_grad_(step > 1)
        plain.train(model, optimizer, lambda rows: mean_loss(model, rows), [batch])
    assert plain.largest_difference(last_weights(tmp_path), model.state_dict()) < 1e-12


def test_batch_norm_that_is_yet_to_be_unfrozen_is_warned_of_and_a_resume_keeps_it_frozen_again(ranks, tmp_path):
    for name, workers in (("whole", [1]), ("parts", [2, 1])):
        config = hooked(tmp_path / name, "Refreezes")
        config["task"] |= {"freeze": ["0", "1"], "unfreeze": {"after": "1 step"}}
        ranks.train_in_parts(config, *workers, steps=3)
        assert "BatchNorm" in ranks.warnings
    assert plain.largest_difference(last_weights(tmp_path / "whole"), last_weights(tmp_path / "parts")) < 1e-12
    assert last_weights(tmp_path / "parts")["1.num_batches_tracked"] == 3  # the micro-batches of step 2


def test_what_metrics_unfreezes_on_rank_0_trains_on_every_rank(ranks, tmp_path):
    ranks.train(hooked(tmp_path, "ThawsInMetrics"), 2)
    model = start(Fit())
    for step, batch in enumerate(plain.batches(SIZE, 8, 6), 1):
        optimizer = torch.optim.SGD((model if step > 3 else model[4]).parameters(), 0.1)
        model.zero_grad()
        plain.train(model, optimizer, lambda rows: mean_loss(model, rows), [batch])
    assert plain.largest_difference(last_weights(tmp_path), model.state_dict()) < 1e-12


@pytest.mark.parametrize(("freeze", "words"), [([], "task.freeze"), (["0"], "'2' matches nothing frozen")])
def test_unfreezing_what_is_not_frozen_is_refused(ranks, tmp_path, freeze, words):
    config = hooked(tmp_path, "Fit")
    config["task"] |= {"freeze": freeze, "unfreeze": {"after": "1 step", "parts": "2"}}
    with pytest.raises(InputError, match=words):
        ranks.train(config, 1)
