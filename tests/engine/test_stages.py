"""A global batch in stages gives what a plain loop gives, on any number of ranks."""

import math
import re

import pytest
import torch

import orchestrator
from orchestrator import InputError
from orchestrator.data.sampler import make_sampler
from tests.support import plain, toys
from tests.support.plain import largest_difference
from tests.support.runs import column, rows, toy, weights

STAGES = [{"size": 3, "until": "10 examples"}, {"size": 8, "until": "50%"}, {"size": 16}]
SIZES = [3] * 4 + [8] * 6 + [16] * 4
TAKEN = [3, 3, 3, 3, 8, 8, 8, 1, 8, 8, 16, 5, 16, 16]  # of epochs of 37, until 100 examples are reached


def staged(output, options=None, **training):
    training = {"duration": "100 examples", "global_batch_size": STAGES} | training
    optimizer = {"name": "adamw", "lr": 0.01, "warmup": "20 examples", "schedule": "cosine"}
    return toy("Sentences", output, options, training=training, optimizer=optimizer)


def plain_loop():
    """Return the weights and the rate of each step."""
    torch.manual_seed(0)
    model, data = toys.NextToken().double(), toys.sentences(37, seed=len("train"))
    order = [index for epoch in range(3) for index in make_sampler(37, 0, True).indices(epoch, 0, 37)]
    optimizer, seen, rates = torch.optim.AdamW(model.parameters()), 0, []
    for size, taken in zip(SIZES, TAKEN, strict=True):
        cosine = (1 + math.cos(math.pi * (seen - 20) / (sum(TAKEN) - 20))) / 2
        rates.append(0.01 * math.sqrt(size / 16) * ((seen + taken) / 20 if seen < 20 else cosine))
        optimizer.param_groups[0]["lr"] = rates[-1]
        batch = [data[index] for index in order[seen : seen + taken]]
        plain.train(model, optimizer, lambda examples: plain.sentence_loss(model, examples), [batch])
        seen += taken
    return model.state_dict(), rates


@pytest.mark.parametrize(("workers", "as_on_a_gpu"), [(1, False), (2, True), (3, False)])
def test_stages_match_a_plain_loop_and_log_their_real_rates(ranks, tmp_path, workers, as_on_a_gpu):
    assert ranks.train(staged(tmp_path), workers, as_on_a_gpu=as_on_a_gpu).examples == sum(TAKEN)
    expected, rates = plain_loop()
    assert largest_difference(weights(tmp_path), expected) < 1e-12
    assert column(tmp_path, "lr") == pytest.approx(rates, rel=1e-12)
    assert column(tmp_path, "global_batch_size") == SIZES


def test_resumes_around_a_boundary_are_exact_on_other_workers_and_through_loaders(ranks, tmp_path):
    ranks.train(staged(tmp_path / "whole", {"dropout": 0.5}, micro_batch_size=2), 1)
    config = staged(tmp_path / "resumed", {"dropout": 0.5}, micro_batch_size=2, loader_processes=1)
    assert [ranks.train(config, workers, steps).steps for workers, steps in ((2, 3), (1, 1), (2, 1))] == [3, 4, 5]
    ranks.train(config, 3)
    assert largest_difference(weights(tmp_path / "whole"), weights(tmp_path / "resumed")) < 1e-12
    assert rows(tmp_path / "resumed") == [pytest.approx(row, abs=1e-12) for row in rows(tmp_path / "whole")]


def test_the_run_command_resumes_from_its_stored_stages(tmp_path, capsys):
    training = {"duration": "5 steps", "global_batch_size": [STAGES[0], STAGES[2]]}
    orchestrator.run(toy("Points", tmp_path / "whole", training=training), in_process=True)
    config = toy("Signalled", tmp_path / "resumed", {"signals": [2]}, training=training)
    with pytest.raises(KeyboardInterrupt):
        orchestrator.run(config, in_process=True)
    capsys.readouterr()
    orchestrator.run(config, in_process=True)
    assert re.findall(r"lr (\S+)  batch (\d+)", capsys.readouterr().out) == [("0.0188", "3"), ("0.1", "16")]
    assert rows(tmp_path / "resumed") == rows(tmp_path / "whole")


def test_a_stream_with_no_length_fills_every_batch_of_every_stage(ranks, tmp_path):
    training = {"duration": "60 examples", "global_batch_size": STAGES, "loader_processes": 1}
    config = toy("Streamed", tmp_path, training=training, optimizer={"scale_lr": {"rule": "none"}})
    ranks.train(config, 2, stop_after=5)
    ranks.train(config, 3)
    torch.manual_seed(0)
    model, (inputs, targets) = toys.Points().model().double(), toys.points(21, seed=len("train"))

    def loss(positions):
        shifted = inputs[positions % 21] + (positions // 21)[:, None]
        return (model(shifted.double()) - targets[positions % 21]).square().mean()

    batches = torch.arange(68).split([3] * 4 + [8] * 3 + [16] * 2)
    losses = plain.train(model, torch.optim.SGD(model.parameters(), lr=0.1), loss, batches)
    assert column(tmp_path, "train_loss") == pytest.approx(losses, abs=1e-12)


def test_float16_skips_the_steps_that_grad_scaler_skips_in_every_stage(ranks, tmp_path):
    stages = [{"size": 2, "until": "24 examples"}, {"size": 16}]
    training = {"duration": "14 steps", "global_batch_size": stages, "precision": "float16", "shuffle": False}
    training["micro_batch_size"] = 16  # whole batches, which float16 rounds as it does in the plain loop
    options = {"validation": 0, "magnitude": 64}
    ranks.train(toy("Points", tmp_path, options, training=training, optimizer={"lr": 0.001}), 1)
    torch.manual_seed(0)
    model, (inputs, targets) = toys.Points().model(), toys.points(40, seed=len("train"))
    optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler("cpu")
    for batch in (torch.arange(56) % 40).split([2] * 12 + [16] * 2):
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] = 0.001 * len(batch) / 16
        with torch.autocast("cpu", torch.float16):
            loss = (model(inputs[batch]) - targets[batch]).square().mean() * 64
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert 2**4 < scaler.get_scale() < 2**16
    assert largest_difference(weights(tmp_path), model.state_dict()) < 1e-6


def test_a_tasks_own_optimizer_must_not_get_another_optimizers_rule(ranks, tmp_path):
    training = {"duration": "60 examples", "global_batch_size": STAGES}
    with pytest.raises(InputError, match=r"stages of training\.global_batch_size"):
        ranks.train(toy("OwnOptimizer", tmp_path, training=training, optimizer={"name": "adamw"}), 1)
