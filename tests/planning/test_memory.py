"""What `plan` says of a worker's memory, from shapes alone, and the sharding that follows from it."""

import pytest
import transformers

import orchestrator
from orchestrator import InputError
from orchestrator.commands.init import init
from orchestrator.config.loading import load_config
from orchestrator.engine.heartbeat import Heartbeat
from orchestrator.engine.memory import smaller_plan
from orchestrator.events import Replanned
from orchestrator.planning.plan import resize_plan
from tests.support.runs import ROOT, job_for, toy
from tests.support.sharded import stack
from tests.tasks.huggingface import tiny

GIB = 2**30


def wide(tmp_path, width, layers=8, **settings):
    """Square layers without biases, in float32 with AdamW, and a micro-batch of 1,024."""
    training = {"precision": "float32", "global_batch_size": 8192, "micro_batch_size": 1024}
    config = toy("stacks.py:Wide", tmp_path, {"width": width, "layers": layers}, training=training)
    return orchestrator.plan(config, {"optimizer.name": "adamw", "resources.gpus": "auto"} | settings)


def on_cards(tmp_path, gib_of_weights, workers, **settings):
    named = {"resources.accelerator": "A100-80G", "resources.workers": workers}
    return wide(tmp_path, 8192, int(4 * gib_of_weights), **named | settings)


def test_the_estimate_is_the_closed_form_for_a_model_that_is_never_built(tmp_path):
    plan = on_cards(tmp_path, 10, 2)
    weights, saved = 10 * GIB, 41 * 1024 * 8192 * 4 + 8192 * 8192 * 4  # each layer's input, and one new gradient
    assert (plan.footprint.trained, plan.footprint.optimizer) == (weights, pytest.approx(2 * weights))
    assert plan.memory_bytes == pytest.approx(4 * weights + saved, rel=0.01)


@pytest.mark.parametrize(("gib", "workers", "expected"), [(15, 8, "none"), (25, 8, "optimizer"), (45, 8, "full")])
def test_auto_takes_the_least_sharding_that_fits(tmp_path, gib, workers, expected):
    plan = on_cards(tmp_path, gib, workers)
    assert plan.sharding == expected and plan.memory_bytes < 80 * GIB


def test_what_cannot_fit_is_refused_with_what_would(tmp_path):
    with pytest.raises(InputError, match=r"(?s)each A100-80G has 78.5 GiB.*4 such GPUs, with training.sharding: full"):
        on_cards(tmp_path, 45, 1)
    with pytest.raises(InputError, match=r"It would fit with:\n  training.sharding: optimizer"):
        on_cards(tmp_path, 25, 8, **{"training.sharding": "none"})
    with pytest.raises(InputError, match=r"(?s)this machine has.*resources.accelerator=H100"):
        wide(tmp_path, 1 << 17, 64, **{"resources.gpus": "none"})


def test_this_machines_cards_count_where_none_is_named(tmp_path, machine_with_gpus, monkeypatch):
    machine_with_gpus(2, mib="2048")
    monkeypatch.setattr("torch.backends.cuda.is_built", lambda: True)
    assert wide(tmp_path, 4096, 9).sharding == "full"


def test_a_loss_that_reads_values_is_said_to_come_on_top(tmp_path):
    assert "Activations come on top" in " ".join(
        str(orchestrator.plan(stack(tmp_path, "auto", "skips a block"))).split()
    )


@pytest.mark.parametrize(("mib", "expected", "files"), [(60, [], 0), (40, ["optimizer"], 1), (28, ["full"], 3)])
def test_the_workers_shard_a_users_own_model_by_the_memory_that_they_find(
    ranks, tmp_path, monkeypatch, mib, expected, files
):
    monkeypatch.setattr(ranks, "fault", ("orchestrator.engine.memory:_room_of", "memory_bytes()", str(3 * mib << 20)))
    sections = {"training": {"precision": "float32", "duration": "1 step"}, "optimizer": {"name": "adamw"}}
    ranks.train(toy("stacks.py:Wide", tmp_path, {"width": 512, "layers": 12}, **sections), 3)
    assert [event.plan.sharding for event in ranks.events if isinstance(event, Replanned)] == expected
    assert len(list(tmp_path.glob("checkpoints/*/model-*"))) == files


def test_running_out_of_memory_goes_up_a_level_and_other_workers_start_afresh(tmp_path):
    job, plans = job_for(stack(tmp_path, "auto"), 4), []
    while plan := smaller_plan(job.config, plans[-1] if plans else job.plan, Heartbeat(), has_replicas=True):
        plans.append(plan)
    assert [(one.sharding, one.shards_within_nodes) for one in plans] == [
        ("optimizer", True),
        ("full", True),
        ("full", False),
    ]
    assert resize_plan(job.config, plans[-1], workers=8).sharding == "none"
    fixed = job_for(stack(tmp_path, "full"), 4)
    assert [resize_plan(fixed.config, fixed.plan, workers).sharding for workers in (1, 2)] == ["none", "full"]


@pytest.fixture(scope="module")
def llama_8b(tmp_path_factory):
    """Its config and a tokenizer, and no weights."""
    folder = tiny.save_llama(tmp_path_factory.mktemp("llama-8b"))
    (folder / "model.safetensors").unlink()
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_key_value_heads": 8}
    transformers.LlamaConfig(vocab_size=128256, **sizes).save_pretrained(folder)
    tiny.write(folder / "rows.jsonl", [{"text": "the cat " * 1100}] * 40)
    return folder


def test_the_full_fine_tune_of_8b_fits_eight_cards_of_40_gb(llama_8b, tmp_path):
    settings = {"task.options.model": llama_8b, "data.train": llama_8b / "rows.jsonl", "output": tmp_path}
    settings |= {"resources.accelerator": "A100-40G", "resources.workers": 8}
    plan = orchestrator.plan(ROOT / "examples/llama-8b/full.yaml", settings)
    assert plan.sharding == "full" and plan.footprint.trained == 4 * 8_030_261_248
    assert plan.footprint.activations and 16 * 8.03e9 / 8 < plan.memory_bytes < 35 * GIB


def test_init_writes_the_lean_settings_for_a_large_model(llama_8b, tmp_path):
    given = {"task.options.model": str(llama_8b), "data.train": str(llama_8b / "rows.jsonl")}
    config, example = init(tmp_path, "huggingface", given).config, load_config(ROOT / "examples/llama-8b/lora.yaml")[0]
    assert config.task.options == example.task.options | {"model": str(llama_8b)}
    assert (config.training.precision, config.training.frozen_dtype) == ("bfloat16", "bfloat16")
