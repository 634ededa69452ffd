"""Packing, preferences and seq2seq on a GPU."""

import math

import pytest
import torch

import orchestrator
from orchestrator.tasks.huggingface import attention
from tests.support.gpus import GPUS, step_without_waiting
from tests.support.runs import column
from tests.tasks.huggingface import tiny
from tests.tasks.huggingface.conftest import t5  # noqa: F401

pytestmark = pytest.mark.gpu

NO_DROPOUT = {"config": {"attention_dropout": 0}}


@pytest.mark.parametrize(
    ("base", "rows", "options"),
    [
        ("llama", tiny.chats(), {"packing": True, **NO_DROPOUT}),
        ("llama", tiny.preferences(), {"packing": True, "method": "lora", "activation_checkpointing": True}),
        ("t5", tiny.completions(), {}),
    ],
)
def test_an_objective_has_the_losses_of_a_cpu_and_a_llama_never_waits(request, tmp_path, base, rows, options):
    config = tiny.config_for(tmp_path, request.getfixturevalue(base), rows, **options)
    for gpus in ("auto", "none"):
        settings = {"resources.gpus": gpus, "resources.workers": 1, "output": tmp_path / gpus}
        if gpus == "auto" and base != "t5":  # which takes no attention of ours, and reads its mask on the host
            step = step_without_waiting(
                config | {"training": config["training"] | {"precision": "bfloat16", "global_batch_size": 8}}
            )
            assert math.isfinite(step.loss)
        orchestrator.run(config, settings, in_process=True)
    assert column(tmp_path / "auto", "train_loss") == pytest.approx(column(tmp_path / "none", "train_loss"), abs=1e-6)


@pytest.mark.real_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_packed_rows_go_through_flash_attention_and_err_no_more_than_padded_ones(tmp_path, llama, dtype, monkeypatch):
    folder = tiny.save_like(
        tmp_path / "model", llama, "llama", hidden_size=128, num_attention_heads=4, num_key_value_heads=2
    )
    rows = [{"text": tiny.sentence(number, 50)} for number in range(12)]
    flashed, flash = [], attention._flash
    monkeypatch.setattr(attention, "_flash", lambda *arguments: flashed.append(flash(*arguments)) or flashed[-1])

    def gradient(packing, is_narrow):
        task = tiny.task_of(tiny.config_for(tmp_path, folder, rows, packing=packing))
        model, batch = task.model().cuda(), tiny.whole_batch(task)
        with torch.autocast("cuda", dtype, is_narrow):
            loss = task.loss(model, {name: one.cuda() if torch.is_tensor(one) else one for name, one in batch.items()})
        return torch.cat([one.flatten() for one in torch.autograd.grad(loss.total, model.parameters())])

    exact, padded, packed = gradient(False, False), gradient(False, True), gradient(True, True)
    assert (packed - exact).norm() < 1.5 * (padded - exact).norm() < 0.5 * exact.norm()
    assert all(flashed) == (torch.cuda.get_device_capability() >= (8, 0))
    assert len(flashed) == 2


@pytest.mark.real_gpu
@pytest.mark.parametrize("setting", ["compile", "reproducible"])
def test_a_packed_run_can_be_compiled_or_reproducible(tmp_path, llama, setting):
    config = tiny.config_for(
        tmp_path, llama, tiny.chats(), packing=True, training={"precision": "bfloat16"}, **NO_DROPOUT
    )
    for name, is_on in (("first", True), ("second", setting == "reproducible")):
        settings = {f"training.{setting}": is_on, "output": tmp_path / name, "resources": GPUS | {"workers": 1}}
        orchestrator.run(config, settings, in_process=True)
    first, second = (column(tmp_path / name, "train_loss") for name in ("first", "second"))
    assert first == pytest.approx(second, rel=0 if setting == "reproducible" else 0.02, abs=0)
