"""`training.reproducible` gives the same bits on any number of workers, and those of a plain loop."""

import shutil
from itertools import product
from pathlib import Path

import pytest
import torch

from orchestrator.config.loading import load_config, replace_settings
from tests.support import plain
from tests.support.recipes import Recipe
from tests.support.reproducible import bits, reproducible
from tests.support.resnet import ResNet
from tests.support.runs import ROOT, last_weights
from tests.support.unequal import Odd, Rebound


@pytest.fixture
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def assert_equal_on(ranks, config_for, *routes, steps=2, **options):
    """Compare with one worker. A route takes so many steps on each number of workers, and the rest on the last."""
    ranks.train(reference := config_for("reference"), 1, **options)
    for number, route in enumerate(routes):
        ranks.train_in_parts(config := config_for(str(number)), *route, steps=steps, **options)
        assert bits(config) == bits(reference), route


@pytest.mark.parametrize(
    ("precision", "routes"),
    [
        ("float64", [(3, 2)]),
        ("float32", [(2,), (3,), (5, 1, 2)]),
        ("bfloat16", [(5,), (3, 1, 2)]),
        ("float16", [(2, 1, 3)]),
    ],
)
def test_a_resnet_with_batch_norm_mixup_drop_path_and_a_weight_average(ranks, tmp_path, precision, routes):
    def config_for(name):
        training = {"precision": precision, "global_batch_size": 14, "duration": "9 steps", "noise_scale": "2 steps"}
        return reproducible("resnet.py:ResNet", tmp_path / name, training=training)

    assert_equal_on(ranks, config_for, *routes, steps=3)


def test_without_the_setting_the_same_resnet_differs(ranks, tmp_path):
    for workers in (1, 2):
        ranks.train(
            reproducible("resnet.py:ResNet", tmp_path / str(workers), training={"reproducible": False}), workers
        )
    assert 0 < plain.largest_difference(last_weights(tmp_path / "1"), last_weights(tmp_path / "2")) < 0.1


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["tabular", "images", "language-model", "huggingface"])
def test_each_built_in_task(ranks, tmp_path, name, precision):
    project = shutil.copytree(ROOT / "tests/store/formats/1", tmp_path / "project")

    def config_for(output):
        training = {"reproducible": True, "precision": precision, "global_batch_size": 7, "micro_batch_size": 2}
        changes = {f"training.{key}": value for key, value in (training | {"duration": "5 steps"}).items()}
        changes |= {"evaluation.every": "2 steps", "data.validation": 0.25, "output": str(tmp_path / output)}
        return replace_settings(load_config(project / f"{name}.yaml")[0], changes).model_dump()

    most = 3 if name in ("images", "huggingface") else 5  # their imports are slow
    assert_equal_on(ranks, config_for, (most, 1, 2) if precision == "float32" else (2, most))


LAYERS = ["tied", "unused", "recomputed", "cumulative norm", "spectral norm", "codebook", "observer", "clipping"]
TASKS = {
    **{layer: ("recipes.py:Recipe", {"layer": layer}) for layer in LAYERS},
    **{layer: ("unequal.py:Odd", {"layer": layer}) for layer in ("late writes", "twice", "ignored", "complex", "wide")},
    **{layer: ("unequal.py:Odd", {"layer": layer}) for layer in ("fake quantize", "seen in evaluation")},
    "two optimizers": ("recipes.py:Recipe", {"optimizer": "two"}),
    "a random optimizer": ("unequal.py:Dithered", {}),
    "terms": ("unequal.py:Weighted", {}),
    "by length": ("recipes.py:ByLength", {"layer": "batch norm", "size": 25}),
    "a write that changes nothing": ("unequal.py:Unequal", {"fault": "harmless write"}),
    "tokens": ("Sentences", {"dropout": 0.3, "validation": 9, "test": 5}),
    "a stream": ("Streamed", {}),
}


@pytest.mark.parametrize("kind", TASKS)
def test_what_else_training_may_do(ranks, tmp_path, kind):
    (task, options), as_on_a_gpu = TASKS[kind], list(TASKS).index(kind) % 2
    assert_equal_on(
        ranks, lambda name: reproducible(task, tmp_path / name, options), (3, 2), steps=4, as_on_a_gpu=as_on_a_gpu
    )


@pytest.mark.parametrize("layer", ["ignored", "wide"])
def test_two_micro_batches_on_two_workers_which_swap_their_gradients(ranks, tmp_path, layer):
    training = {"micro_batch_size": 5, "duration": "4 steps"}
    assert_equal_on(
        ranks, lambda name: reproducible("unequal.py:Odd", tmp_path / name, {"layer": layer}, training), (2, 2)
    )


def test_the_automatic_micro_batch_and_an_early_stop(ranks, tmp_path):
    def config_for(name):
        training = {"micro_batch_size": "auto", "global_batch_size": 16, "duration": "99 steps"}
        evaluation = {"every": "1 step", "early_stopping": {"patience": 4, "min_delta": 0.01}}
        options = {"dropout": 0.3, "validation": 9}
        return reproducible("Sentences", tmp_path / name, options, training=training, evaluation=evaluation)

    assert_equal_on(ranks, config_for, (3,), (3, 1, 2))
    assert ranks.train(config_for("stops"), 1).status == "early_stopped"


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
@pytest.mark.parametrize("signalled_in", [2, 3, 4])
def test_a_signal_does_not_move_a_stop_that_the_task_asks_for(ranks, tmp_path, signalled_in, as_on_a_gpu):
    def train(name, stop_after=None):
        options, never = {"where": "after_step", "at": 3}, {"every": "99 steps"}
        config = reproducible(
            "AsksToStop", tmp_path / name, options, training={"duration": "9 steps"}, evaluation=never
        )
        return ranks.train(config, 2, stop_after, as_on_a_gpu)

    signalled = train("signalled", signalled_in)
    assert (signalled if signalled.is_finished else train("signalled")).steps == train("undisturbed").steps < 9


@pytest.mark.parametrize(
    ("precision", "workers", "clip", "as_on_a_gpu"),
    [
        *(("float32", 1, None, False), ("float32", 3, 0.05, True), ("float32", 5, None, False)),
        *(("bfloat16", 1, 0.05, True), ("bfloat16", 2, 0.05, False), ("bfloat16", 3, None, False)),
    ],
)
@pytest.mark.usefixtures("one_thread")
def test_the_parameters_are_those_of_a_plain_accumulation_loop(ranks, tmp_path, precision, workers, clip, as_on_a_gpu):
    options, training = {"is_random": False, "size": 48}, {"global_batch_size": 16, "clip_grad_norm": clip}
    config = reproducible("resnet.py:ResNet", tmp_path, options, training=training | {"precision": precision})
    ranks.train(config, workers, as_on_a_gpu=as_on_a_gpu)

    torch.manual_seed(0)
    task = ResNet(**options)
    model, data = task.model(), task.dataset("train")
    optimizer = torch.optim.AdamW(model["net"].parameters(), 0.01, fused=True)
    for indices in plain.batches(48, 16, 6):
        optimizer.zero_grad()
        for part in torch.tensor(indices).split(2):
            with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
                total = task.loss(model, data[part]).total
            (total / 16).backward()
        if clip:
            assert torch.nn.utils.clip_grad_norm_(model.parameters(), clip) > clip
        optimizer.step()
    found = last_weights(tmp_path)
    assert all(torch.equal(found[f"net.{name}"], parameter) for name, parameter in model["net"].named_parameters())
    for name, buffer in model["net"].named_buffers():
        torch.testing.assert_close(found[f"net.{name}"], buffer)


GRADIENTS = {"unused": Recipe, "ignored": Odd, "twice": Odd, "wide": Odd, "rebound": Rebound}


@pytest.mark.parametrize(("layer", "is_reproducible"), [*product(GRADIENTS, [True, False]), ("sparse", False)])
def test_unusual_gradients_give_a_plain_loops_weights(ranks, tmp_path, layer, is_reproducible):
    task = GRADIENTS.get(layer, Odd)
    name = f"{task.__module__.rpartition('.')[2]}.py:{task.__name__}"
    training = {"precision": "float64", "clip_grad_norm": None, "global_batch_size": 8, "reproducible": is_reproducible}
    ranks.train(reproducible(name, tmp_path, {"layer": layer}, training=training, optimizer={"lr": 0.1}), 3)
    assert plain.largest_difference(last_weights(tmp_path), plain.train_recipe(task(layer))) < 1e-12


def test_a_buffer_that_training_writes_is_the_mean_of_what_the_micro_batches_leave(ranks, tmp_path):
    training = {"precision": "float64", "duration": "3 steps", "global_batch_size": 8, "shuffle": False}
    ranks.train(reproducible("unequal.py:Odd", tmp_path, {"layer": "late writes"}, training=training), 3)
    before = Path(tmp_path, "before")
    ranks.train(
        reproducible("unequal.py:Odd", before, {"layer": "late writes"}, training=training | {"duration": "2 steps"}), 1
    )
    weights, rows = last_weights(before), torch.stack([x for x, _ in Recipe().dataset("train")[16:]])
    expected = (rows @ weights["first.weight"].T + weights["first.bias"]).mean(0) / 2
    torch.testing.assert_close(last_weights(tmp_path)["layer.centre"], expected, rtol=0, atol=1e-14)


@pytest.mark.parametrize("is_reproducible", [True, False])
def test_no_gradient_is_held_beside_the_buckets_between_micro_batches(ranks, tmp_path, is_reproducible):
    training = {"reproducible": is_reproducible, "global_batch_size": 12, "duration": "4 steps"}
    ranks.train(reproducible("unequal.py:Frugal", tmp_path, training=training), 2)


def test_buckets_leave_while_the_backward_pass_goes_on(ranks, tmp_path):
    ranks.train(reproducible("unequal.py:Overlapping", tmp_path, training={"duration": "3 steps"}), 2)
