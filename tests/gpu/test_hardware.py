"""What the pretend GPU cannot show: kernels, compilation, the libraries' own errors, and NCCL's transport."""

import gzip
import json
import os
import shutil
import signal
from dataclasses import replace
from functools import partial

import pytest
import torch

import orchestrator
from orchestrator.config.loading import load_config
from orchestrator.engine.memory import is_out_of_memory
from orchestrator.engine.precision import allowing_tf32
from orchestrator.planning.gpus import installed_gpus
from tests.support import plain
from tests.support.command import wait_until
from tests.support.gpus import GPUS, last_cards, needs_two, on_a_gpu
from tests.support.reproducible import bits
from tests.support.runs import ROOT, column, job_for, result, toy, weights, written
from tests.support.sharded import gap, plain_stack, stack
from tests.tasks.huggingface import tiny

pytestmark = [pytest.mark.gpu, pytest.mark.real_gpu]


def test_nvidia_smi_describes_the_cards_as_torch_does():
    card = torch.cuda.get_device_properties(0)
    (listed,) = (gpu for gpu in installed_gpus() if gpu.has_uuid(card.uuid))
    assert (listed.name, listed.capability) == (card.name, f"{card.major}.{card.minor}")


@pytest.fixture(params=["none", "optimizer", "full"])
def on_one_nccl_rank(request, ranks, monkeypatch):
    """Trains as several workers would, though on one. That is all of NCCL and its streams that one card can show."""
    monkeypatch.setattr(ranks, "fault", ("orchestrator.engine.entry:choose_strategy", "world.size > 1", "True"))

    def run(config):
        job = job_for(config, 1, "cuda")
        return ranks.run(replace(job, plan=replace(job.plan, sharding=request.param)))

    return run


def test_one_nccl_rank_matches_a_plain_loop(on_one_nccl_rank, tmp_path):
    on_one_nccl_rank(stack(tmp_path, "none"))
    assert gap(tmp_path, plain_stack()[-1]) < 1e-10


def test_one_nccl_rank_never_makes_the_host_wait(on_one_nccl_rank, tmp_path):
    sections = {"training": {"precision": "float16", "log_every": "5 steps"}, "evaluation": {"every": "100%"}}
    assert on_one_nccl_rank(stack(tmp_path, "none", task="NeverWaiting", **sections)).is_finished


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("tabular", {}),
        ("images", {}),
        ("images", {"task.options.model": "cnn"}),
        ("language-model", {"task.options.width": 128, "task.options.context": 512, "data.train": ROOT / "README.md"}),
        ("huggingface", {}),
    ],
    ids=["tabular", "pretrained images", "images", "language-model", "huggingface"],
)
def test_a_built_in_task_has_the_same_bits_on_one_rank_and_two(ranks, tmp_path, name, changes):
    project, found = shutil.copytree(ROOT / "tests/store/formats/1", tmp_path / "project"), []
    for workers in (1, 2):
        settings = {"training.reproducible": True, "training.precision": "bfloat16", "output": tmp_path / str(workers)}
        config = load_config(project / f"{name}.yaml", changes | settings)[0].model_dump(mode="json")
        ranks.run(job_for(config, workers, "cuda"))
        found.append(bits(config))
    assert found[0] == found[1]


def test_a_llama_has_the_same_bits_on_one_rank_and_two(ranks, tmp_path, llama):
    training = {"reproducible": True, "precision": "bfloat16"}
    configs = [tiny.config_for(tmp_path, llama, tiny.chats(), output=name, training=training) for name in "12"]
    for workers, config in enumerate(configs, 1):
        ranks.run(job_for(config, workers, "cuda"))
    assert bits(configs[0]) == bits(configs[1])


def test_compiling_leaves_the_losses_alone(tmp_path):
    orchestrator.run(on_a_gpu("Sentences", tmp_path, training={"compile": True}), in_process=True)
    _, losses = plain.train_sentences(37, 8, 6, partial(torch.optim.SGD, lr=0.1))
    assert column(tmp_path, "train_loss") == pytest.approx(losses, rel=1e-10)


def test_compiled_dropout_on_two_ranks_matches_one(ranks, tmp_path):
    sections = {"training": {"compile": True, "micro_batch_size": 4}, "optimizer": {"lr": 0.001}}
    for workers in (1, 2):
        ranks.run(job_for(toy("on_cards.py:Wide", tmp_path / str(workers), **sections), workers, "cuda"))
    assert plain.largest_difference(weights(tmp_path / "2"), weights(tmp_path / "1")) < 1e-10


def test_gpt_2_compiled_in_bfloat16_follows_its_losses_on_a_cpu(tmp_path):
    text = {"data.train": ROOT / "README.md", "training.duration": "10 steps", "training.log_every": "1 step"}
    compiled = {"training.precision": "bfloat16", "training.compile": True}
    for name, changes in (("cpu", {"resources.gpus": "none"}), ("gpu", compiled)):
        overrides = text | changes | {"output": tmp_path / name}
        orchestrator.run(ROOT / "examples/shakespeare/config.yaml", overrides, in_process=True)
    assert column(tmp_path / "gpu", "train_loss") == pytest.approx(column(tmp_path / "cpu", "train_loss"), rel=0.02)


def test_tf32_changes_a_product_only_where_it_is_allowed():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card has no TF32")
    matrix, errors = torch.randn(1024, 1024, device="cuda"), []
    for is_allowed in (False, True):
        with allowing_tf32(is_allowed):
            errors.append((matrix @ matrix - matrix.double() @ matrix.double()).abs().max().item())
    assert errors[0] < 2e-3 < errors[1]


def test_running_out_inside_compiled_code_is_recognised():
    too_many = torch.cuda.get_device_properties(0).total_memory // 1024
    with pytest.raises(RuntimeError) as failure:
        torch.compile(lambda row: row.expand(too_many, -1).sin())(torch.ones(1024, device="cuda"))
    assert is_out_of_memory(failure.value)


def test_a_trace_has_the_cards_kernels(tmp_path):
    orchestrator.run(on_a_gpu("Sentences", tmp_path), in_process=True, profile=True)
    events = json.loads(gzip.decompress((tmp_path / "trace.json.gz").read_bytes()))["traceEvents"]
    assert any(event.get("cat") == "kernel" for event in events)


@pytest.mark.ray
@needs_two
def test_a_killed_worker_gives_its_card_back_and_the_run_goes_on(command, tmp_path):
    (trouble := tmp_path / "trouble").write_text("hang")
    options = {"trouble_file": str(trouble), "at": 4, "on_rank": 1}
    sections = {"training": {"micro_batch_size": 4}, "checkpoints": {"every": "1 step"}}
    config = toy("Troubled", tmp_path / "run", options, resources=GPUS | {"gpus": [*last_cards(2)]}, **sections)
    run = command("run", written(config, tmp_path / "c.yaml"), "--verbose")
    run.wait_until(lambda: trouble.with_suffix(".met").exists() and "rank 1: host" in run.stdout)
    trouble.unlink()
    os.kill(int(run.stdout.partition("rank 1: host")[2].partition("process ")[2].partition(",")[0]), signal.SIGKILL)
    run.finish(0)
    wait_until(lambda: not run.processes())
    assert [restart["cause"] for restart in result(tmp_path / "run")["restarts"]] == ["worker lost"]
    expected, _ = plain.train_sentences(37, 8, 6, partial(torch.optim.SGD, lr=0.1))
    assert plain.largest_difference(weights(tmp_path / "run"), expected) < 1e-12
