"""What only real GPUs can show. `make test-gpu` runs these."""

import gzip
import json
from functools import partial

import pytest
import torch

import orchestrator
from orchestrator import InputError
from orchestrator.engine.distributed import World
from orchestrator.engine.step_stats import ControlFlags, StepResultQueue
from orchestrator.engine.strategy import SingleDevice
from orchestrator.engine.train_module import TrainModule
from orchestrator.maths.batching import Step
from orchestrator.planning.devices import installed_gpus
from orchestrator.tasks.loading import LoadedTask
from tests.support import plain
from tests.support.plain import largest_difference
from tests.support.recipes import Recipe, rows_of
from tests.support.runs import DIGITS, ROOT, column, job_for, last_weights, recipe, toy, weights, written

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

GPUS = {"gpus": "auto"}
needs_two = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@pytest.mark.ray
@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=needs_two)])
def test_nccl_workers_match_a_plain_loop(command, tmp_path, workers):
    sections = {"training": {"micro_batch_size": 3, "clip_grad_norm": 0.3}, "optimizer": {"name": "adamw", "lr": 0.01}}
    config = toy("Sentences", tmp_path / "run", {"size": 33}, resources=GPUS | {"workers": workers}, **sections)
    assert "nccl, master address 127.0.0.1" in command("run", written(config, tmp_path / "c.yaml")).finish(0).stdout
    expected, _ = plain.train_sentences(33, 8, 6, partial(torch.optim.AdamW, lr=0.01), clip=0.3)
    assert largest_difference(weights(tmp_path / "run"), expected) < 1e-12


@pytest.mark.ray
@needs_two
def test_dropout_on_two_gpus_matches_one(command, tmp_path):
    config = written(toy("Sentences", tmp_path / "run", {"dropout": 0.5}, resources=GPUS), tmp_path / "c.yaml")
    assert "in float64 on GPUs" in command("verify", config, "--as-configured").finish(0).stdout


@pytest.mark.ray
@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=needs_two)])
def test_each_worker_opens_one_context_on_a_chosen_gpu(command, tmp_path, workers):
    usable = {str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())}
    chosen = [gpu for gpu in reversed(installed_gpus()) if gpu.uuid.removeprefix("GPU-") in usable][:workers]
    resources = {"gpus": [int(gpu.number) for gpu in chosen]}
    config = toy("Surroundings", tmp_path / "run", {"folder": str(tmp_path)}, resources=resources)
    run = command("run", written(config, tmp_path / "c.yaml")).finish(0)
    assert all(gpu.uuid in run.stdout for gpu in chosen)
    expected = ",".join(sorted(gpu.number for gpu in chosen)) + ";1"
    assert [(tmp_path / f"rank{rank}").read_text() for rank in range(workers)] == [expected] * workers


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_each_precision_follows_the_float64_losses(tmp_path, precision):
    for name in ("float64", precision):
        config = toy("Points", tmp_path / name, {"magnitude": 0.25}, training={"precision": name}, resources=GPUS)
        orchestrator.run(config, in_process=True)
    expected = column(tmp_path / "float64", "train_loss")
    assert column(tmp_path / precision, "train_loss") == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("task", ["Sentences", "Layers", "recipes.py:Terms"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_a_step_never_makes_the_host_wait(tmp_path, precision, task):
    training = {"precision": precision, "micro_batch_size": 4, "clip_grad_norm": 1}
    job = job_for(toy(task, tmp_path, training=training, optimizer={"name": "adamw"}), 1, "cuda")
    world = World(0, 1, torch.device("cuda", 0))
    module, outcomes = (
        TrainModule(LoadedTask(job.config, job.folders), job.config, job.plan, world, SingleDevice),
        StepResultQueue(False),
    )
    module.step(Step(1, 0, 0, 8), 1.0, ControlFlags)
    torch.cuda.set_sync_debug_mode("error")
    try:
        outcomes.add(2, *module.step(Step(2, 0, 8, 16), 1.0, ControlFlags))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert outcomes.take(wait=True)[0].loss > 0


@pytest.mark.parametrize("training", [{"compile": True}, {"loader_processes": 2}])
def test_compiling_and_pinned_loaders_leave_the_losses_alone(tmp_path, training):
    for name, changes in (("plain", {}), ("changed", training)):
        orchestrator.run(toy("Sentences", tmp_path / name, training=changes, resources=GPUS), in_process=True)
    assert column(tmp_path / "changed", "train_loss") == pytest.approx(column(tmp_path / "plain", "train_loss"), 1e-10)


def test_gpt_2_compiled_in_bfloat16_follows_its_losses_on_a_cpu(tmp_path):
    text = {"data.train": ROOT / "README.md", "training.duration": "10 steps", "training.log_every": "1 step"}
    on_a_gpu = {"training.precision": "bfloat16", "training.compile": True}
    for name, changes in (("cpu", {"resources.gpus": "none"}), ("gpu", on_a_gpu)):
        overrides = text | changes | {"output": tmp_path / name}
        orchestrator.run(ROOT / "examples/shakespeare/config.yaml", overrides, in_process=True)
    assert column(tmp_path / "gpu", "train_loss") == pytest.approx(column(tmp_path / "cpu", "train_loss"), rel=0.02)


@pytest.mark.ray
def test_a_search_runs_a_trial_on_each_gpu(command, tmp_path):
    run = command("tune", DIGITS, "output=out", "resources.workers=auto", "tune.budget=6 trials").finish(0)
    assert "each on 1 GPU" in " ".join(run.stdout.split()) and "failed" not in run.stdout


def test_an_automatic_micro_batch_is_cut_to_what_fits_before_the_first_step(tmp_path):
    """Each example holds a twelfth of the GPU's memory, so 8 fit with the headroom and 16 do not."""
    config = toy("cramped.py:Bulky", tmp_path, training={"global_batch_size": 16}, resources=GPUS)
    result = orchestrator.run(config, in_process=True)
    assert (orchestrator.plan(config).micro_batch_size, result.restarts) == (8, [])
    expected, _ = plain.train_sentences(37, 16, 6, partial(torch.optim.SGD, lr=0.1))
    assert largest_difference(weights(tmp_path), expected) < 1e-12


def test_the_devices_own_clock_sees_it_wait_for_data_and_a_trace_has_its_kernels(tmp_path):
    config = toy("paced.py:Slow", tmp_path, {"place": "data", "seconds": 0.1}, resources=GPUS)
    usage = orchestrator.run(config, in_process=True, profile=True).usage
    assert usage.seconds["data"] > 0.4 and usage.peak_gpu_memory_bytes > 0
    events = json.loads(gzip.decompress((tmp_path / "trace.json.gz").read_bytes()))["traceEvents"]
    assert any(event.get("cat") == "kernel" for event in events)


@pytest.mark.ray
@needs_two
def test_gradients_cross_nccl_in_bfloat16_and_the_loss_stays_exact(command, tmp_path):
    training = {"gradient_compression": "bfloat16", "duration": "3 steps"}
    config = toy("Sentences", tmp_path / "run", training=training, resources=GPUS | {"workers": 2})
    command("run", written(config, tmp_path / "c.yaml")).finish(0)
    expected, losses = plain.train_sentences(37, 8, 3, partial(torch.optim.SGD, lr=0.1))
    assert column(tmp_path / "run", "train_loss")[0] == pytest.approx(losses[0], abs=1e-12)
    assert 1e-7 < largest_difference(weights(tmp_path / "run"), expected) < 3 * 0.1 * 2**-8


def on_one_gpu(ranks, config, workers, stop_after=None):
    """The ranks share the GPU, and are joined by gloo, since NCCL needs one for each."""
    return ranks.run(job_for(config, workers, "cuda"), stop_after)


@pytest.mark.parametrize(
    "parts",
    [
        {"layer": "batch norm"},
        {"layer": "cumulative norm", "optimizer": "two"},
        {"layer": "recomputed", "batch": "movable"},
        {"layer": "unused", "optimizer": "averaged", "hook": "decay"},
        {"optimizer": "sharded"},
    ],
)
def test_ranks_on_a_gpu_match_a_plain_loop_across_a_resume(ranks, tmp_path, parts):
    config = recipe(tmp_path, training={"micro_batch_size": 2}, size=18, **parts)
    assert on_one_gpu(ranks, config, 3, stop_after=2).status == "interrupted"
    on_one_gpu(ranks, config, 3)
    expected = plain.train_recipe(Recipe(size=18, **parts), micro_batch_size=2)
    assert largest_difference(last_weights(tmp_path), expected) < 1e-10


def test_terms_and_collectives_in_metrics_on_a_gpu(ranks, tmp_path):
    on_one_gpu(ranks, recipe(tmp_path / "a", "Heads", {"duration": "1 step", "micro_batch_size": 1}), 3)
    assert [value.item() for value in weights(tmp_path / "a").values()] == pytest.approx([0.1] * 3)
    on_one_gpu(ranks, recipe(tmp_path / "b", "Measured", kind="torchmetrics in metrics"), 2)
    total = sum(x.sum().item() for x, _ in rows_of("validation", 5))
    assert column(tmp_path / "b", "val_total") == pytest.approx([total] * 2, abs=1e-12)


def test_replicas_that_part_on_a_gpu_are_refused(ranks, tmp_path):
    with pytest.raises(InputError, match=r"copies of layer\.weight differ"):
        on_one_gpu(ranks, recipe(tmp_path, layer="bounded"), 2)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_the_notices_on_a_gpu_name_only_what_applies(ranks, tmp_path, precision):
    on_one_gpu(ranks, recipe(tmp_path / "a", training={"precision": precision}, layer="tied"), 2)
    assert ranks.notes == ""
    on_one_gpu(ranks, recipe(tmp_path / "b", training={"precision": precision}, layer="dropout", hook="in-batch"), 2)
    assert "(by layer)" in ranks.notes and "other examples" in ranks.warnings
