"""Sharding, and frozen weights that are stored once, on GPUs."""

import pytest
import torch

from tests.support.gpus import ARE_PRETEND, needs_two
from tests.support.runs import column, job_for
from tests.support.sharded import gap, plain_stack, stack
from tests.tasks.huggingface import tiny

pytestmark = pytest.mark.gpu

WIDE = {"width": 300}


@pytest.mark.parametrize("sharding", ["optimizer", "full"])
def test_two_ranks_and_a_resume_on_one_match_a_plain_loop(ranks, tmp_path, sharding):
    config = stack(tmp_path, sharding, "average in the model", options=WIDE, evaluation={"keep": "last"})
    config["task"]["freeze"] = ["embedding"]
    ranks.run(job_for(config, 2, "cuda"), stop_after=2)
    ranks.run(job_for(config, 1, "cuda"), stop_after=1)
    ranks.run(job_for(config, 2, "cuda"))
    expected = plain_stack("average in the model", prepare=lambda model: model.embedding.requires_grad_(False), **WIDE)
    assert gap(tmp_path, expected[-1]) < 1e-10


@needs_two
@pytest.mark.parametrize("sharding", ["optimizer", "full"])
def test_a_step_never_makes_the_host_wait(ranks, tmp_path, sharding):
    sections = {"training": {"precision": "float16", "log_every": "5 steps"}, "evaluation": {"every": "100%"}}
    assert ranks.run(job_for(stack(tmp_path, sharding, task="NeverWaiting", **sections), 2, "cuda")).is_finished


def test_sharded_qlora_with_muon_follows_its_losses_on_cpus(ranks, tmp_path):
    base, training = tiny.save_llama(tmp_path / "llama"), {"precision": "bfloat16", "frozen_dtype": "bfloat16"}
    (base / "config.json").write_text((base / "config.json").read_text().replace('dropout": 0.1', 'dropout": 0.0'))
    for device in ("cpu", "cuda"):
        options = {
            "method": "lora",
            "quantize": None if ARE_PRETEND else "nf4",
            "training": training | {"sharding": "full" if torch.__version__ >= "2.13" else "optimizer"},
        }
        config = tiny.config_for(tmp_path, base, tiny.completions(), output=device, **options)
        ranks.run(job_for(config | {"optimizer": {"name": "muon"}}, 2, device))
    assert column(tmp_path / "cuda", "train_loss") == pytest.approx(column(tmp_path / "cpu", "train_loss"), rel=2e-2)
