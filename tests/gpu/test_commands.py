"""The command line on chosen cards, in processes of its own."""

import json
from functools import partial

import pytest
import torch

import orchestrator
from tests.support import plain
from tests.support.gpus import GPUS, last_cards, needs_two, on_a_gpu
from tests.support.runs import DIGITS, toy, weights, written

pytestmark = pytest.mark.gpu

STARTS_CUDA = """
import torch
from tests.support.on_cards import Observed

torch.cuda.is_available()


class Eager(Observed):
    pass
"""


@pytest.mark.ray
@pytest.mark.parametrize("workers", [pytest.param(1, marks=pytest.mark.real_gpu), pytest.param(2, marks=needs_two)])
def test_ray_workers_each_take_one_chosen_card_and_match_a_plain_loop(command, tmp_path, workers):
    cards = last_cards(workers)
    sections = {"training": {"micro_batch_size": 3, "clip_grad_norm": 0.3}, "optimizer": {"name": "adamw", "lr": 0.01}}
    options = {"folder": str(tmp_path), "size": 33, "validation": 5}
    config = toy("on_cards.py:Observed", tmp_path / "run", options, resources={"gpus": [*cards]}, **sections)
    run = command("run", written(config, tmp_path / "c.yaml"), "evaluation.every=6 steps", "--verbose").finish(0)
    assert "nccl, master address 127.0.0.1" in run.stdout
    assert sorted((tmp_path / f"contexts{rank}").read_text() for rank in range(workers)) == sorted(cards.values())
    expected, _ = plain.train_sentences(33, 8, 6, partial(torch.optim.AdamW, lr=0.01), clip=0.3)
    assert plain.largest_difference(weights(tmp_path / "run"), expected) < 1e-12


@pytest.mark.ray
def test_a_search_on_ray_keeps_its_trials_to_the_chosen_cards(command, tmp_path):
    cards, options = last_cards(2), {"folder": str(tmp_path), "validation": 5}
    tune = {"space": {"optimizer.lr": {"log_uniform": [0.01, 0.2]}}, "budget": "3 trials"}
    config = toy("on_cards.py:Observed", tmp_path / "run", options, resources={"gpus": [*cards]}, tune=tune)
    run = command("tune", written(config, tmp_path / "c.yaml")).finish(0)
    assert "each on 1 GPU" in " ".join(run.stdout.split()) and "failed" not in run.stdout
    assert (tmp_path / "contexts0").read_text() in cards.values()


def test_evaluate_takes_the_chosen_card_though_the_task_starts_cuda_on_import(command, tmp_path):
    cards = last_cards(2)
    (tmp_path / "eager.py").write_text(STARTS_CUDA)
    config = on_a_gpu("Sentences", tmp_path / "run", {"folder": str(tmp_path), "validation": 5})
    result = orchestrator.run(config, {"task.name": f"{tmp_path}/eager.py:Eager"}, in_process=True)
    answer = command("evaluate", "run", f"resources.gpus={[*cards]}", "--json").finish(0).stdout
    assert json.loads(answer)["loss"] == pytest.approx(result.best["val_loss"], abs=1e-12)
    assert (tmp_path / "contexts0").read_text() == next(iter(cards.values()))


@pytest.mark.pretend_gpu
@pytest.mark.parametrize(
    ("machine", "words"),
    [
        ({"PRETEND_GPU_DRIVER": "535.104.05"}, ["driver 580", "535.104.05", "cu126"]),
        ({"PRETEND_GPU_CAPABILITY": "7.0"}, ["7.5 to 12.0", "is 7.0", "cu126"]),
    ],
    ids=["an old driver", "a V100"],
)
def test_a_gpu_that_this_torch_cannot_use_is_refused_before_ray_starts(command, tmp_path, machine, words):
    run = command("run", DIGITS, "output=run", environment=machine).finish(2)
    assert all(word in run.stderr for word in words) and "Traceback" not in run.stderr
    assert not (tmp_path / "run/ray.log").exists()


@pytest.mark.real_gpu
@pytest.mark.ray
@needs_two
def test_verify_finds_two_gpus_the_same_as_one(command, tmp_path):
    config = written(toy("Sentences", tmp_path / "run", {"dropout": 0.5}, resources=GPUS), tmp_path / "c.yaml")
    assert "in float64 on GPUs" in command("verify", config, "--as-configured").finish(0).stdout


def test_doctor_adds_up_across_the_gpus(command, tmp_path):
    chosen = [f"resources.gpus={[*last_cards(2)]}", "resources.workers=auto"]
    answer = command("doctor", DIGITS, f"output={tmp_path}", *chosen, "--json").finish(0)
    checks = {check["check"]: check["status"] for check in json.loads(answer.stdout)["checks"]}
    assert checks["all-reduce (nccl)"] == "ok"
