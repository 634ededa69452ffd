"""Whole runs on real processes, and what the task tells the engine about its model."""

import json
import math
import shutil
from pathlib import Path

import peft
import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from sklearn.metrics import accuracy_score, f1_score, roc_auc_score
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    MixtralConfig,
    MixtralForCausalLM,
)

import orchestrator
from tests.support import plain
from tests.support.runs import ROOT, column, weights
from tests.tasks.huggingface.tiny import (
    SIZES,
    chats,
    completions,
    config_for,
    reviews,
    save_gpt2,
    task_of,
    whole_batch,
    write,
)

LORA = {"method": "lora", "lora": {"dropout": 0.1}}
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
EXAMPLE = ROOT / "examples/fine-tune"


def in_the_hubs_cache(name):
    if not isinstance(path := try_to_load_from_cache(name, "model.safetensors"), str):
        pytest.skip(f"{name} is not in the Hugging Face cache")
    return Path(path).parent


def plain_batch(tokenizer, rows):
    prompts = [tokenizer(row["prompt"])["input_ids"] for row in rows]
    tokenizer.pad_token = tokenizer.eos_token
    texts = [row["prompt"] + row["completion"] + tokenizer.eos_token for row in rows]
    batch = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    for row, prompt in zip(labels, prompts, strict=True):
        row[: len(prompt)] = -100
    return {**batch, "labels": labels}


@pytest.mark.parametrize(
    ("base", "rows", "options"),
    [
        ("gpt2", completions(), LORA),
        ("llama", chats(), {"activation_checkpointing": True}),
        ("bert", reviews(), LORA),
        ("llama", reviews(), {"method": "head"}),
    ],
    indirect=["base"],
)
def test_any_number_of_workers_and_a_resume_give_the_same_weights(ranks, tmp_path, base, rows, options):
    config = config_for(tmp_path, base, rows, data={"validation": 0.2}, **options)

    def trained(name, workers, **stopping):
        ranks.train(config | {"output": str(tmp_path / name)}, workers, **stopping)
        return weights(tmp_path / name)

    one, two = trained("one", 1), trained("two", 2)
    assert plain.largest_difference(one, two) < 1e-12
    assert plain.largest_difference(one, trained("three", 3, as_on_a_gpu=True)) < 1e-12
    assert plain.largest_difference(one, trained("resumed", 2, stop_after=2)) > 1e-4
    shutil.rmtree(tmp_path / "cache")
    assert plain.largest_difference(two, trained("resumed", 2)) == 0


def test_a_mixture_of_experts_gives_the_same_weights_on_one_and_two_workers(ranks, tmp_path, gpt2):
    config = MixtralConfig(**SIZES, vocab_size=400, intermediate_size=8, num_key_value_heads=2, num_local_experts=16)
    MixtralForCausalLM(config).save_pretrained(folder := shutil.copytree(gpt2, tmp_path / "experts"))
    for workers in (1, 2):
        ranks.train(config_for(tmp_path, folder, completions(), output=str(workers)), workers)
    assert plain.largest_difference(weights(tmp_path / "1"), weights(tmp_path / "2")) < 1e-12


def test_a_micro_batch_with_nothing_to_learn_changes_nothing(ranks, tmp_path, gpt2):
    rows, training = completions(2), {"shuffle": False, "duration": "1 step"}
    ranks.train(config_for(tmp_path, gpt2, rows, output="clean", training=training), 1)
    ranks.train(config_for(tmp_path, gpt2, rows + [{"prompt": "the", "completion": ""}] * 2, training=training), 2)
    assert plain.largest_difference(weights(tmp_path / "clean"), weights(tmp_path / "run")) < 1e-12


def test_loss_and_perplexity_are_transformers_own_over_the_scored_tokens(ranks, tmp_path, llama):
    held_out = completions(24)[19:]
    config = config_for(tmp_path, llama, completions(), data={"validation": write(tmp_path / "held.jsonl", held_out)})
    final = ranks.train(config, 2).best
    model = AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)
    model.load_state_dict(weights(tmp_path / "run"))
    expected = model(**plain_batch(AutoTokenizer.from_pretrained(llama), held_out)).loss.item()
    assert final["val_loss"] == pytest.approx(expected, rel=1e-5)
    assert final["val_perplexity"] == pytest.approx(math.exp(expected), rel=1e-4)


def test_a_classifiers_metrics_are_scikit_learns(ranks, tmp_path, bert):
    rows = reviews(40, ["no", "yes"])
    config = config_for(tmp_path, bert, rows[:19], data={"validation": write(tmp_path / "held.jsonl", rows[19:])})
    best = ranks.train(config, 3).best
    model = AutoModelForSequenceClassification.from_pretrained(bert, dtype=torch.float64)
    model.load_state_dict(weights(tmp_path / "run"))
    inputs = AutoTokenizer.from_pretrained(bert)([row["text"] for row in rows[19:]], padding=True, return_tensors="pt")
    scores, truth = model(**inputs).logits.detach().softmax(1)[:, 1], [row["label"] == "yes" for row in rows[19:]]
    assert best["val_accuracy"] == pytest.approx(accuracy_score(truth, scores > 0.5))
    assert best["val_f1"] == pytest.approx(f1_score(truth, scores > 0.5))
    assert best["val_auroc"] == pytest.approx(roc_auc_score(truth, scores))


def test_a_run_started_from_another_keeps_its_classes(ranks, tmp_path, bert):
    orchestrator.run(config_for(tmp_path, bert, reviews(), output="first"), in_process=True)
    config = config_for(tmp_path, bert, reviews(classes=["fair", "good"]), **LORA)
    config["task"]["init_from"], config["optimizer"]["lr"] = str(tmp_path / "first"), 0
    orchestrator.run(config, in_process=True)
    first, second = (orchestrator.load_model(tmp_path / name) for name in ("first", "run"))
    assert second.config.id2label == {0: "bad", 1: "fair", 2: "good"}
    assert torch.equal(*(model(torch.tensor([[2, 5, 6, 3]])).logits for model in (first, second)))


def test_distilgpt2_with_lora_follows_a_plain_transformers_loop_on_two_workers(ranks, tmp_path):
    snapshot, folder = in_the_hubs_cache("distilbert/distilgpt2"), tmp_path / "distilgpt2"
    # A loop that takes each batch whole would draw other dropout masks.
    shutil.copytree(snapshot, folder, copy_function=lambda source, link: Path(link).symlink_to(Path(source).resolve()))
    (folder / "config.json").unlink()
    (folder / "config.json").write_text(json.dumps(json.loads((snapshot / "config.json").read_text()) | NO_DROPOUT))
    rows = [json.loads(line) for line in (EXAMPLE / "commands.jsonl").read_text().splitlines()[::6]]

    torch.manual_seed(0)
    lora = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", fan_in_fan_out=True)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(folder), lora).train()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    expected = plain.train(
        model,
        torch.optim.AdamW(model.parameters(), lr=2e-3),
        lambda indices: model(**plain_batch(tokenizer, [rows[index] for index in indices])).loss,
        plain.batches(len(rows), 4, steps=4),
    )
    assert expected[-1] < expected[0] - 1

    config = config_for(tmp_path, folder, rows, training={"global_batch_size": 4, "precision": "float32"})
    config["task"]["options"]["method"], config["optimizer"] = "lora", {"name": "adamw", "lr": 2e-3}
    ranks.train(config, 2)
    assert column(tmp_path / "run", "train_loss") == pytest.approx(expected, abs=1e-4)


def test_muon_unfreezing_and_micro_batches_by_tokens_follow_a_plain_loop(ranks, tmp_path):
    folder, rows = save_gpt2(tmp_path / "gpt2"), completions(11)
    settings = Path(folder, "config.json")
    settings.write_text(json.dumps(json.loads(settings.read_text()) | NO_DROPOUT))
    training = {"global_batch_size": 4, "micro_batch_size": "auto", "micro_batch_tokens": 24, "drop_last": True}
    config = config_for(tmp_path, folder, rows, training=training)
    config["task"] |= {"freeze": ["*.h.0"], "unfreeze": {"after": "1 epoch"}}
    config["optimizer"] = {"name": "muon", "lr": 0.01, "options": {"weight_decay": 0}}
    ranks.train_in_parts(config, 2, 1, steps=3)

    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder).double(), AutoTokenizer.from_pretrained(folder)
    hidden = [parameter for parameter in model.transformer.h.parameters() if parameter.ndim == 2]
    muon = torch.optim.Muon(hidden, 0.01, weight_decay=0, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW(set(model.parameters()) - set(hidden), 0.01, weight_decay=0)
    losses = []
    for step, indices in enumerate([batch for batch in plain.batches(11, 4, 6) if len(batch) == 4], 1):
        model.zero_grad()
        model.transformer.h[0].requires_grad_(step > 2)
        (loss := model(**plain_batch(tokenizer, [rows[index] for index in indices])).loss).backward()
        muon.step()
        adamw.step()
        losses.append(loss.item())
    assert column(tmp_path / "run", "train_loss") == pytest.approx(losses, abs=1e-4)  # transformers' loss is float32


def test_a_model_from_the_hub_is_pinned_to_its_commit(tmp_path):
    snapshot = in_the_hubs_cache(name := "distilbert/distilbert-base-uncased")
    task = task_of(config_for(tmp_path, name, reviews(), method="head"))
    assert task.data_state["revision"] == snapshot.name
    trained = {name.partition(".")[0] for name, parameter in task.model().named_parameters() if parameter.requires_grad}
    assert trained == {"pre_classifier", "classifier"}


def test_the_example_plans():
    in_the_hubs_cache("distilbert/distilgpt2")
    assert orchestrator.plan(EXAMPLE / "config.yaml").train_examples == 41


def without_dropout(folder):
    config = save_gpt2(folder) / "config.json"
    config.write_text(config.read_text().replace('pdrop": 0.1', 'pdrop": 0.0'))
    return folder


def test_rows_are_grouped_unasked_only_where_that_leaves_the_weights_alone(ranks, tmp_path, gpt2):
    plain_model = without_dropout(tmp_path / "model")
    lora = {"method": "lora", "lora": {"dropout": 0.1}}
    for model, options, expected in [(gpt2, {}, False), (plain_model, lora, False), (plain_model, {}, True)]:
        assert orchestrator.plan(config_for(tmp_path, model, completions(), **options)).groups_by_length == expected
    for setting, workers in (("auto", 2), (False, 1)):
        training = {"group_by_length": setting}
        ranks.train(config_for(tmp_path, plain_model, completions(), output=str(setting), training=training), workers)
    assert plain.largest_difference(weights(tmp_path / "auto"), weights(tmp_path / "False")) < 1e-12


def test_grouped_rows_with_dropout_give_the_same_weights_on_any_workers(ranks, tmp_path, bert):
    for workers in (1, 3):
        training = {"group_by_length": True}
        ranks.train(config_for(tmp_path, bert, reviews(), output=str(workers), training=training), workers)
    assert plain.largest_difference(weights(tmp_path / "1"), weights(tmp_path / "3")) < 1e-12


@pytest.mark.parametrize("base", ["gpt2", "llama"], indirect=True)
def test_the_flops_of_a_row_are_those_that_torch_counts(tmp_path, base):
    rows = [{"prompt": "the cat sat on a mat", "completion": " the dog ran"}] * 4
    task = task_of(config_for(tmp_path, base, rows))
    model = task.model().float()
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter, torch.enable_grad():
        task.loss(model, whole_batch(task)).total.backward()
    assert task.flops_per_example(model) == pytest.approx(counter.get_total_flops() / 4, rel=0.01)
