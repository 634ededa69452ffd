"""Fine-tuning in little memory: narrow and 4-bit frozen weights, the loss in chunks, sharding, and adapters alone."""

import copy
import json
import shutil

import peft
import pytest
import torch
import transformers
from click.testing import CliRunner
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import orchestrator
from orchestrator import InputError
from orchestrator.cli.results import export
from orchestrator.store.run_folder import RunFolder
from orchestrator.tasks.huggingface import chunked_loss
from orchestrator.tasks.huggingface.quantization import BLOCK, import_kernels
from tests.support import plain
from tests.support.runs import column, job_for, weights
from tests.tasks.huggingface.tiny import SIZES, completions, config_for, reviews, task_of, whole_batch

TOKENS = torch.tensor([[5, 6, 7, 8, 9]])
NARROW = {"frozen_dtype": "bfloat16"}


@pytest.fixture(scope="module")
def steady_llama(llama, tmp_path_factory):
    """Without dropout, so that a loop over whole batches is its oracle."""
    folder = shutil.copytree(llama, tmp_path_factory.mktemp("steady") / "llama")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"attention_dropout": 0.0}))
    return folder


def exported(run, out, *flags):
    result = CliRunner().invoke(export, [str(run), "--out", str(out), *flags], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return out


def rounded_to_nf4(layer):
    kernels = import_kernels()
    return kernels.dequantize_4bit(*kernels.quantize_4bit(layer.weight.data, blocksize=BLOCK, quant_type="nf4"))


@pytest.mark.parametrize(
    "quantize",
    [None, pytest.param("nf4", marks=pytest.mark.skipif(torch.__version__ < "2.13", reason="needs torch 2.13"))],
)
def test_lora_over_a_narrow_base_follows_peft_on_the_rounded_weights(ranks, tmp_path, steady_llama, quantize):
    options = {"method": "lora", "quantize": quantize, "activation_checkpointing": True}
    for sharding, workers, steps in (("full", 2, 2), ("full", 3, 1)):
        config = config_for(tmp_path, steady_llama, completions(), training=NARROW | {"sharding": sharding}, **options)
        result = ranks.train(config, workers, steps)
        assert result.status == "interrupted", result.reason
    RunFolder(tmp_path / "run").record((job := job_for(config, 1)).config, job.plan, job.data_state, {})
    ranks.run(job)
    stored = weights(tmp_path / "run")
    assert stored["model.embed_tokens.weight"].dtype == torch.bfloat16
    assert stored["model.layers.0.mlp.up_proj.base_layer.weight"].nbytes == 16 * 24 * (0.5 if quantize else 2)

    model, task = AutoModelForCausalLM.from_pretrained(steady_llama, dtype=torch.float32), task_of(config)
    for layer in model.model.modules() if quantize else ():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = rounded_to_nf4(layer)
    model = peft.inject_adapter_in_model(peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"), model)
    first = orchestrator.run(config | {"optimizer": {"lr": 0}}, {"output": tmp_path / "start"}, in_process=True).output
    model.double().load_state_dict({key: one for key, one in weights(first).items() if "lora_" in key}, strict=False)

    def loss(rows):
        batch = task.collate([task.dataset("train")[row] for row in rows])
        logits = model(batch["input_ids"]).logits.take_along_dim(batch["positions"][..., None], 1)
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())

    optimizer = torch.optim.SGD([one for one in model.parameters() if one.requires_grad], 0.05, momentum=0.9)
    losses = plain.train(model, optimizer, loss, plain.batches(19, 7, 4))
    assert column(tmp_path / "run", "train_loss") == pytest.approx(losses, rel=1e-6)  # its norms are in float32
    merged = AutoModelForCausalLM.from_pretrained(exported(tmp_path / "run", tmp_path / "merged"))
    torch.testing.assert_close(merged(TOKENS).logits, model(TOKENS).logits, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("base", "rows"), [("gpt2", completions()), ("bert", reviews())], indirect=["base"])
def test_a_sharded_fine_tune_is_that_of_one_worker(ranks, tmp_path, base, rows):
    for sharding, workers in (("none", 1), ("full", 3)):
        training = {"sharding": sharding, "group_by_length": True}
        config = config_for(tmp_path, base, rows, output=sharding, training=training, data={"validation": 0.3})
        ranks.train(config, workers)
    assert plain.largest_difference(weights(tmp_path / "full"), weights(tmp_path / "none")) < 1e-10


@pytest.mark.parametrize("quantize", [None, "nf4"])
@pytest.mark.parametrize("precision", ["bfloat16", "float32"])
def test_the_loaded_model_is_narrow_runs_without_autocast_and_saves_for_transformers(
    tmp_path, gpt2, precision, quantize
):
    training = NARROW | {"precision": precision}
    config = config_for(tmp_path, gpt2, completions(), training=training, method="lora", quantize=quantize)
    model = orchestrator.load_model(orchestrator.run(config, in_process=True).output)
    assert {one.dtype for name, one in model.named_parameters() if "ln_" in name or "wte" in name} == {torch.bfloat16}
    before = copy.deepcopy(model.state_dict())
    model.save_pretrained(tmp_path / "saved")
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(saved(TOKENS).logits, model(TOKENS).logits, rtol=0, atol=1e-4)
    assert all(torch.equal(one, before[key]) for key, one in model.state_dict().items())


@pytest.mark.parametrize(
    ("base", "rows", "lora"),
    [("gpt2", completions(), {}), ("llama", completions(), {"modules": "q_proj"}), ("bert", reviews(), {})],
    indirect=["base"],
)
def test_the_adapter_alone_gives_the_runs_logits_through_peft(tmp_path, base, rows, lora):
    config = config_for(tmp_path, base, rows, method="lora", lora=lora, training={"precision": "float32"})
    run = orchestrator.run(config, in_process=True).output
    folder = exported(run, tmp_path / "adapter", "--adapter")
    if "label" in rows[0]:
        model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    else:
        model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    before, adapted = model(TOKENS).logits, peft.PeftModel.from_pretrained(model, folder)
    expected = orchestrator.load_model(run)(TOKENS).logits
    torch.testing.assert_close(adapted(TOKENS).logits, expected, rtol=0, atol=1e-5)
    assert (before - expected).abs().max() > 1e-2
    assert not any("embed" in key or "wte" in key for key in load_file(folder / "adapter_model.safetensors"))


def test_export_takes_a_type_and_a_step_and_refuses_an_adapter_that_is_not_there(tmp_path, gpt2):
    config = config_for(tmp_path, gpt2, completions()) | {"checkpoints": {"every": "1 step", "keep": 3}}
    run = orchestrator.run(config, in_process=True).output
    model = AutoModelForCausalLM.from_pretrained(exported(run, tmp_path / "out", "--dtype", "bfloat16", "--step", "2"))
    expected = weights(tmp_path / "run/checkpoints/step-000000002")["transformer.wte.weight"]
    assert torch.equal(model.lm_head.weight, expected.bfloat16()) and model.dtype == torch.bfloat16
    refused = CliRunner().invoke(export, [run, "--out", str(tmp_path / "none"), "--adapter"])
    assert refused.exit_code == 2 and not (tmp_path / "none").exists()


def test_only_adapters_can_train_over_4_bit_weights(tmp_path, gpt2):
    with pytest.raises(InputError, match=r"quantize.*method: lora"):
        orchestrator.plan(config_for(tmp_path, gpt2, completions(), quantize="nf4"))


@pytest.mark.parametrize(
    ("kind", "settings", "has_chunks"),
    [
        ("Llama", {}, True),
        ("Gemma2", {"final_logit_softcapping": 0.5, "head_dim": 8}, True),
        ("Granite", {"logits_scaling": 3.0}, True),
        ("Cohere", {"logit_scale": 0.25}, True),
        ("OPT", {"ffn_dim": 24, "word_embed_proj_dim": 16}, False),
    ],
)
def test_the_loss_in_chunks_is_the_models_own_and_no_more_logits_exist(
    tmp_path, llama, monkeypatch, kind, settings, has_chunks
):
    monkeypatch.setattr(chunked_loss, "_MIN_TOKENS", 6)
    monkeypatch.setattr(chunked_loss, "_MIN_LOGITS", 1)
    folder, vocabulary = (
        shutil.copytree(llama, tmp_path / kind),
        transformers.AutoConfig.from_pretrained(llama).vocab_size,
    )
    sizes = SIZES | {"vocab_size": vocabulary, "intermediate_size": 24, "num_key_value_heads": 2, "pad_token_id": 1}
    theirs = AutoModelForCausalLM.from_config(getattr(transformers, f"{kind}Config")(**sizes | settings)).eval()
    theirs.save_pretrained(folder)
    task, rows = task_of(config_for(tmp_path, folder, completions())), []
    model, batch = task.model().eval(), whole_batch(task)
    model.get_output_embeddings().register_forward_hook(lambda _, __, logits: rows.append(logits[..., 0].numel()))
    (total := task.loss(model, batch).total).backward()

    logits = theirs(batch["input_ids"]).logits.take_along_dim(batch["positions"][..., None], 1)
    expected = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten(), reduction="sum")
    expected.backward()
    torch.testing.assert_close(total, expected)
    torch.testing.assert_close(*([one.grad for one in each.parameters()] for each in (model, theirs)))
    assert (max(rows) == 6) == has_chunks
