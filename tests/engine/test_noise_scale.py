"""The gradient noise scale, against its closed form and against gradients taken one micro-batch at a time."""

import json
import re

import pytest
import torch

import orchestrator
from orchestrator import InputError
from tests.support import plain, quadratic, toys
from tests.support.plain import largest_difference
from tests.support.runs import column, rows, toy, weights

EVERY_STEP = {"noise_scale": "1 step", "micro_batch_size": 3}


def bowl(output, task="Quadratic", options=None, **training):
    """At rate 0 the weight, and so the true noise scale, stay where they are."""
    sizes = {"duration": "32 steps", "global_batch_size": 2048, "micro_batch_size": 64, "noise_scale": "1 step"}
    config = toy(task, output, options, training=sizes | training, optimizer={"lr": 0})
    config["task"]["name"] = f"{quadratic.__file__}:{task}"
    return config


def test_the_closed_form_of_80_is_found_on_any_number_of_workers(ranks, tmp_path):
    for workers in (1, 3):
        ranks.train(bowl(tmp_path / str(workers)), workers)
    alone, shared = column(tmp_path / "1", "noise_scale"), column(tmp_path / "3", "noise_scale")
    print(f"noise scale: {alone[-1]:.4f} on 1 worker, {shared[-1]:.4f} on 3")
    assert alone[-1] == pytest.approx(80, rel=0.1)
    assert shared == pytest.approx(alone, rel=1e-12)


@pytest.mark.parametrize(
    ("task", "options", "training"),
    [
        ("SplitQuadratic", {}, {}),
        ("Checkpointed", {"reentrant": False}, {}),
        ("Quadratic", {"tokens_per_example": 7}, {}),
        ("Quadratic", {}, {"clip_grad_norm": 0.01}),
    ],
)
def test_other_forms_of_one_loss_have_the_same_noise_scale(ranks, tmp_path, task, options, training):
    sizes = {"duration": "4 steps", "global_batch_size": 500}  # the last micro-batch is short
    ranks.train(bowl(tmp_path / "plain", **sizes), 1)
    ranks.train(bowl(tmp_path / "other", task, options, **sizes, **training), 2)
    expected = column(tmp_path / "plain", "noise_scale")
    assert column(tmp_path / "other", "noise_scale") == pytest.approx(expected, rel=1e-12)
    in_tokens = [7 * scale for scale in expected] if "tokens_per_example" in options else []
    assert column(tmp_path / "other", "noise_scale_tokens") == pytest.approx(in_tokens, rel=1e-12)


def plain_noise_scales(task, size, batch_size, micro_batch_size, steps):
    """The moving averages' ratio after each step of SGD that has two micro-batches with something to count."""
    torch.manual_seed(0)
    model, data = task.model().double(), task.dataset("train")
    parameters, averages, scales = list(model.parameters()), torch.zeros(2, dtype=float), []
    for indices in plain.batches(size, batch_size, steps):
        means, counts = [], []
        for start in range(0, len(indices), micro_batch_size):
            batch = task.collate([data[index] for index in indices[start : start + micro_batch_size]])
            loss = task.loss(model, [part.double() if part.is_floating_point() else part for part in batch])
            if loss.count:
                gradients = torch.autograd.grad(loss.total / loss.count, parameters, materialize_grads=True)
                means.append(torch.cat([gradient.to_dense().flatten() for gradient in gradients]))
                counts.append(float(loss.count))
        if not counts:
            continue
        means, counts = torch.stack(means), torch.tensor(counts, dtype=float)
        mean = counts @ means / counts.sum()
        if len(counts) > 1:
            variance = counts @ (means - mean).square().sum(1) / (len(counts) - 1)
            signal = mean.square().sum() - variance / counts.sum()
            averages = 0.9 * averages + torch.stack([variance * len(indices) / counts.sum(), signal])
            scales.append((averages[0] / averages[1]).item() if averages[1] > 0 else None)
        moved = torch.nn.utils.parameters_to_vector(parameters) - 0.1 * mean
        torch.nn.utils.vector_to_parameters(moved, parameters)
    assert any(scales)
    return scales


@pytest.mark.parametrize(("workers", "as_on_a_gpu"), [(1, False), (2, True), (3, False)])
@pytest.mark.parametrize(
    ("task", "options", "size"),
    [
        ("Sentences", {"sparse": True, "unused_head": True}, 37),  # its last batch leaves a third rank idle
        ("Routed", {"validation": 0}, 40),
        ("Given", {"train": [[value, (value % 5 == 0) * (1 + value % 3)] for value in range(1, 41)]}, 40),
    ],
    ids=["uneven counts", "a head used by some", "counts of 0"],
)
def test_it_is_that_of_gradients_taken_one_by_one(ranks, tmp_path, task, options, size, workers, as_on_a_gpu):
    config = toy(task, tmp_path, options, training=EVERY_STEP | {"global_batch_size": 16})
    ranks.train(config, workers, as_on_a_gpu=as_on_a_gpu)
    expected = plain_noise_scales(getattr(toys, task)(**options), size, 16, 3, steps=6)
    assert column(tmp_path, "noise_scale") == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize(
    ("task", "precision", "workers"),
    [("Sentences", "float32", 1), ("Sentences", "float32", 3), ("TwoTerms", "float64", 2), ("Points", "fp16", 2)],
)
def test_measuring_changes_no_bit_of_the_weights(ranks, tmp_path, task, precision, workers):
    options = {"dropout": 0.5, "unused_head": True} if task == "Sentences" else {"magnitude": 0.1}
    for name, every in (("with", "1 step"), ("without", None)):
        training = EVERY_STEP | {"noise_scale": every, "precision": precision, "clip_grad_norm": 0.5}
        ranks.train(toy(task, tmp_path / name, options, training=training, optimizer={"name": "adamw"}), workers)
    assert column(tmp_path / "with", "noise_scale") and not column(tmp_path / "without", "noise_scale")
    assert largest_difference(weights(tmp_path / "with"), weights(tmp_path / "without")) == 0


def test_float16s_loss_scale_is_undone_and_its_overflows_are_left_out(ranks, tmp_path):
    training = EVERY_STEP | {"duration": "30 steps", "global_batch_size": 40}
    for precision, workers in (("float32", 1), ("float16", 2)):
        settings = {"training": training | {"precision": precision}, "optimizer": {"lr": 0}}
        ranks.train(toy("Points", tmp_path / precision, {"magnitude": 64}, **settings), workers)
    exact, half = (column(tmp_path / precision, "noise_scale") for precision in ("float32", "float16"))
    assert 15 < len(half) < len(exact) == 30
    assert half[-1] == pytest.approx(exact[-1], rel=0.05)
    variances = [stored_variance(tmp_path / precision) for precision in ("float32", "float16")]
    assert variances[1] == pytest.approx(variances[0], rel=0.2)


def stored_variance(output):
    return json.loads(max(output.glob("checkpoints/*/manifest.json")).read_text())["state"]["noise_variance"]


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_a_resume_on_other_workers_logs_the_same_values_through_stages(ranks, tmp_path, as_on_a_gpu):
    stages = [{"size": 256, "until": "1k examples"}, {"size": 512}]
    training = {"duration": "8 steps", "global_batch_size": stages, "noise_scale": "2 steps", "log_every": "5 steps"}
    ranks.train(bowl(tmp_path / "whole", **training), 1)
    assert ranks.train(bowl(tmp_path / "resumed", **training), 2, 3, as_on_a_gpu).status == "interrupted"
    ranks.train(bowl(tmp_path / "resumed", **training), 3)
    assert [row["step"] for row in rows(tmp_path / "whole") if "noise_scale" in row] == [2, 4, 6, 8]
    assert rows(tmp_path / "resumed") == [pytest.approx(row, rel=1e-12) for row in rows(tmp_path / "whole")]


def test_the_step_before_stands_in_for_a_last_batch_of_one_micro_batch(ranks, tmp_path):
    training = {"duration": "2 epochs", "noise_scale": "1 epoch"}
    ranks.train(toy("Points", tmp_path, {"size": 26}, training=training), 1)
    assert [row["step"] for row in rows(tmp_path) if "noise_scale" in row] == [3, 7]


def test_a_gradient_that_comes_in_parts_is_refused(ranks, tmp_path):
    with pytest.raises(InputError, match="use_reentrant=False"):
        ranks.train(bowl(tmp_path, "Checkpointed", {"reentrant": True}), 1)


def test_the_console_calls_it_a_hint(tmp_path, capsys):
    orchestrator.run(bowl(tmp_path, options={"tokens_per_example": 7}, duration="2 steps"), in_process=True)
    shown = re.findall(r"noise scale (\S+) examples = (\S+) tokens \(a hint\)", capsys.readouterr().out)
    expected = [pytest.approx((scale, 7 * scale), rel=0.01) for scale in column(tmp_path, "noise_scale")]
    assert [tuple(map(float, pair)) for pair in shown] == expected
    assert len(shown) == 2


def test_a_signal_lost_in_the_noise_gives_no_number(tmp_path, capsys):
    training = EVERY_STEP | {"duration": "1 step", "micro_batch_size": 1}
    orchestrator.run(toy("Given", tmp_path, {"train": [[1, 1], [-1, 1]]}, training=training), in_process=True)
    assert column(tmp_path, "noise_scale") == [None]
    assert "too large" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("changes", "micro_batch_size", "warning"),
    [
        ({}, 4, None),
        ({"resources.workers": 4}, 2, None),
        ({"training.global_batch_size": [{"size": 3, "until": "9 examples"}, {"size": 8}]}, 2, None),
        ({"training.micro_batch_size": 8}, 8, "Set training.micro_batch_size to 4 or less"),
        ({"training.global_batch_size": 1}, 1, "Use a larger global batch"),
        ({"training.noise_scale": "7 steps"}, 4, "never measured, as the run is shorter than 7 steps"),
    ],
)
def test_the_plan_splits_a_step_or_says_what_to_set(tmp_path, changes, micro_batch_size, warning):
    plan = orchestrator.plan(toy("Points", tmp_path, training={"noise_scale": "2 steps"}), changes)
    assert plan.micro_batch_size == micro_batch_size
    assert [warning in one for one in plan.warnings if "noise_scale" in one] == ([True] if warning else [])


@pytest.mark.parametrize(("every", "problem"), [(True, "say how often"), ("1k tokens", "tokens need a task")])
def test_anything_but_an_interval_of_this_task_is_refused(tmp_path, every, problem):
    with pytest.raises(InputError, match=f"training.noise_scale: {problem}"):
        orchestrator.plan(toy("Points", tmp_path, training={"noise_scale": every}))
