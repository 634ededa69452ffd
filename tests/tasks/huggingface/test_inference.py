"""Using a run that was moved, with its data, its cache and its base model gone."""

import copy
import io
import json
import shutil
from types import SimpleNamespace

import peft
import pyarrow.parquet
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoModelForSequenceClassification, AutoTokenizer

import orchestrator
from orchestrator.commands.export import export
from orchestrator.commands.inference import evaluate, generate, open_run, predict
from orchestrator.errors import InputError
from orchestrator.reporting.console import Console
from orchestrator.tasks.builtin import Sampling
from tests.support.dummies import dummy_metrics
from tests.tasks.huggingface.tiny import chat, chats, completions, config_for, preferences, reviews, task_of, write

QUIET = Console(io.StringIO())


def moved_run(folder, base, rows, **options):
    """Return the folder of a run that trained on the rows, its validation loss on them, and its export."""
    (project := folder / "project").mkdir()
    data, training = {"validation": write(project / "held.jsonl", rows)}, {"precision": "float32"}
    model = shutil.copytree(base, project / "base")
    result = orchestrator.run(
        config_for(project, model, rows, data=data, training=training, **options), in_process=True
    )
    run = (project / "run").rename(folder / "moved")
    shutil.rmtree(project)
    export(open_run(run), folder / "export")
    return run, result.best["val_loss"], folder / "export"


def predictions(run, rows, batch_size=4):
    loaded = open_run(run, [f"evaluation.batch_size={batch_size}"])
    predict(loaded, write(run.parent / "new.jsonl", rows), run.parent / "out.parquet", QUIET)
    return pyarrow.parquet.read_table(run.parent / "out.parquet").to_pylist()


def greedy(model, tokens, most, stops):
    """The tokens that follow, one forward pass each."""
    written = []
    while len(written) < most and len(tokens + written) < 64:
        if (token := model(torch.tensor([tokens + written])).logits[0, -1].argmax().item()) in stops:
            break
        written.append(token)
    return written


@pytest.mark.parametrize("base", ["bert", "gpt2"], indirect=True)
def test_a_classifier_evaluates_and_predicts_what_its_export_does_in_transformers(tmp_path, base):
    run, loss, exported = moved_run(tmp_path, base, reviews(), method="lora")
    given = write(tmp_path / "given.jsonl", reviews())
    assert evaluate(open_run(run), given, None, QUIET)["loss"] == pytest.approx(loss)
    texts = [row["text"] for row in reviews(7)]
    model, report = AutoModelForSequenceClassification.from_pretrained(exported, output_loading_info=True)
    assert not any(report.values())
    assert model.config.id2label == {0: "bad", 1: "fair", 2: "good"}
    inputs = AutoTokenizer.from_pretrained(exported)(texts, padding=True, return_tensors="pt")
    probabilities, numbers = (each := model(**inputs).logits.softmax(1)).max(1)
    rows = predictions(run, [{"text": text} for text in texts])
    assert [row["text"] for row in rows] == texts
    assert [row["prediction"] for row in rows] == [model.config.id2label[n] for n in numbers.tolist()]
    assert [row["probability"] for row in rows] == pytest.approx(probabilities.tolist(), abs=1e-5)
    for number, label in model.config.id2label.items():
        assert [row[f"probability_{label}"] for row in rows] == pytest.approx(each[:, number].tolist(), abs=1e-5)
    labels = [row["label"] for row in reviews()]
    expected = {f"val_{name}": value for name, value in dummy_metrics(labels, labels).items()}
    assert json.loads((run / "result.json").read_text())["baseline"] == {
        "predicts": "commonest class",
        "metrics": pytest.approx(expected),
    }
    with pytest.raises(InputError, match="does not generate text"):
        generate(open_run(run), "the", Sampling(5, 0, None), seed=0)


def test_merged_lora_has_the_runs_logits_and_completes_prompts_alike_in_any_batch(tmp_path, gpt2):
    run, _, exported = moved_run(tmp_path, gpt2, completions(), method="lora", max_new_tokens=6)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(exported), AutoTokenizer.from_pretrained(exported)
    inputs = tokenizer("the cat sat on a mat", return_tensors="pt")
    ours, base = orchestrator.load_model(run)(**inputs).logits, AutoModelForCausalLM.from_pretrained(gpt2)
    assert (ours - model(**inputs).logits).abs().max() < 1e-4
    assert (ours - base(**inputs).logits).abs().max() > 0.1
    assert not (exported / "adapter_config.json").exists()
    copy.deepcopy(orchestrator.load_model(run)).save_pretrained(tmp_path / "saved")
    assert (ours - AutoModelForCausalLM.from_pretrained(tmp_path / "saved")(**inputs).logits).abs().max() < 1e-4

    prompts = [row["prompt"] for row in completions(4)] + ["the" + " cat" * 61]  # the last has room for 2 tokens
    expected = [tokenizer.decode(greedy(model, tokenizer(prompt)["input_ids"], 6, [0])) for prompt in prompts]
    assert len(set(expected)) > 2
    for batch_size in (1, 5):
        assert [row["prediction"] for row in predictions(run, [{"prompt": p} for p in prompts], batch_size)] == expected
    assert generate(open_run(run), prompts[0], Sampling(6, 0, None), seed=0) == expected[0]
    assert generate(open_run(run), prompts[0], Sampling(6, 5, top_k=1), seed=0) == expected[0]
    samples = [generate(open_run(run), "", Sampling(6, 2, None), seed) for seed in (0, 0, 1)]
    assert samples[0] == samples[1] != samples[2]
    with pytest.raises(InputError, match=r"new\.jsonl:2.*64 tokens"):
        predictions(run, [{"prompt": "the"}, {"prompt": "the" + " cat" * 63}])
    assert (
        task_of(config_for(tmp_path, exported, completions())).model().state_dict().keys() == base.state_dict().keys()
    )


def test_a_chat_model_answers_through_its_template_and_stops_at_the_end_of_its_turn(tmp_path, llama):
    run, _, exported = moved_run(tmp_path, llama, chats(), max_new_tokens=5)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(exported), AutoTokenizer.from_pretrained(exported)
    stops = tokenizer.convert_tokens_to_ids(["<|end|>", "</s>"])
    assert model.generation_config.eos_token_id == stops

    def answer(messages):
        tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        return tokenizer.decode(greedy(model, tokens, 5, stops)).lstrip()

    expected = [answer(row["messages"][:-1]) for row in chats(6)]
    assert len(set(expected)) > 1
    assert [row["prediction"] for row in predictions(run, chats(6))] == expected
    assert generate(open_run(run), "the dog", Sampling(5, 0, None), seed=0) == answer(chat("the dog"))


@pytest.mark.parametrize("base", ["gpt2"], indirect=True)
def test_a_users_own_model_with_injected_adapters_is_not_exported_without_them(tmp_path, base):
    lora = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)
    model = peft.inject_adapter_in_model(lora, AutoModelForCausalLM.from_pretrained(base))
    with pytest.raises(InputError, match="LoRA layers"):
        export(SimpleNamespace(model=model, loaded=SimpleNamespace(task=None)), tmp_path / "export", False, "float32")
    assert not (tmp_path / "export").exists()


def test_generate_takes_a_system_prompt_after_chats_and_refuses_it_otherwise(tmp_path, llama):
    run, _, exported = moved_run(tmp_path, llama, chats(), packing=True)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(exported), AutoTokenizer.from_pretrained(exported)
    answers = []
    for system in ("the dog ran", None):
        messages = [{"role": "system", "content": system}] * bool(system) + chat("cat")
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        answers.append(tokenizer.decode(greedy(model, prompt, 6, [1, 3])).lstrip())
        assert generate(open_run(run), "cat", Sampling(6, 0, None), 0, system) == answers[-1]
    assert answers[0] != answers[1]
    rows = predictions(run, [{"messages": chat("cat"), "system": system} for system in ("the dog ran", None)])
    assert all(row["prediction"].startswith(answer) for row, answer in zip(rows, answers, strict=True))
    with pytest.raises(InputError, match="--system"):
        list(task_of(config_for(tmp_path, llama, completions())).reply(model, "cat", Sampling(6, 0, None), "mat"))


def test_t5_predicts_and_generates_what_its_export_does_in_transformers(tmp_path, t5):
    run, _, exported = moved_run(tmp_path, t5, completions(), method="lora", prefix="yes ", max_new_tokens=5)
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(exported), AutoTokenizer.from_pretrained(exported)
    prompts = [row["prompt"] for row in completions(5)]
    written = (model.generate(**tokenizer("yes " + one, return_tensors="pt"), max_new_tokens=5)[0] for one in prompts)
    expected = [tokenizer.decode(tokens, skip_special_tokens=True) for tokens in written]
    assert any(expected)
    assert [row["prediction"] for row in predictions(run, [{"prompt": one} for one in prompts])] == expected
    assert generate(open_run(run), prompts[0], Sampling(5, 0, None), seed=0) == expected[0]


def test_a_run_of_dpo_exports_its_policy_alone_and_completes_prompts(tmp_path, gpt2):
    run, loss, exported = moved_run(tmp_path, gpt2, preferences(), max_new_tokens=4)
    model, report = AutoModelForCausalLM.from_pretrained(exported, output_loading_info=True)
    assert not any(report.values())
    assert evaluate(open_run(run), write(tmp_path / "given.jsonl", preferences()), None, QUIET)[
        "loss"
    ] == pytest.approx(loss)
    tokenizer = AutoTokenizer.from_pretrained(exported)
    expected = tokenizer.decode(greedy(model, tokenizer("the cat")["input_ids"], 4, [0]))
    assert predictions(run, [{"prompt": "the cat"}])[0]["prediction"] == expected


CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' + m.content }}<|im_end|>{% endfor %}"
    "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)
NEW_TOKENS = {"new_tokens": "<|im_start|>", "eos_token": "<|im_end|>", "chat_template": CHATML}


@pytest.mark.parametrize(
    ("base", "options", "trained"),
    [
        ("gpt2", NEW_TOKENS, "wte"),
        ("llama", {"lora": {"modules_to_save": ["lm_head"]}}, "lm_head"),
        ("experts", {"lora": {"modules": ["q_proj", "gate_proj", "down_proj"]}}, "experts.down_proj"),
    ],
    indirect=["base"],
)
def test_trained_embeddings_and_adapted_experts_are_in_both_exports(tmp_path, base, options, trained):
    run, _, exported = moved_run(tmp_path, base, chats(), method="lora", **options)
    export(open_run(run), tmp_path / "adapter", is_adapter=True)
    merged, report = AutoModelForCausalLM.from_pretrained(exported, output_loading_info=True)
    assert not any(report.values())
    tokenizer, original = (
        AutoTokenizer.from_pretrained(exported),
        AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32),
    )
    for name, before in original.named_parameters():
        if trained in name or "norm" in name:
            assert torch.equal(before, merged.get_parameter(name)[: len(before)]) == ("norm" in name)
    original.resize_token_embeddings(len(tokenizer))
    adapted = peft.PeftModel.from_pretrained(original, tmp_path / "adapter")
    tokens = tokenizer.apply_chat_template(chat("cat", "yes"), return_tensors="pt")["input_ids"]
    for model in (merged, adapted):
        torch.testing.assert_close(model(tokens).logits, orchestrator.load_model(run)(tokens).logits, rtol=0, atol=1e-4)


def test_new_tokens_start_at_the_mean_of_the_others_or_as_the_earlier_end_of_text(tmp_path, llama):
    task = task_of(config_for(tmp_path, llama, chats(), **NEW_TOKENS))
    assert task.show_rows(1)["Row 1"].endswith("<|im_end|>]]")
    model, base = task.model(), AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        before = base.get_parameter(name)
        torch.testing.assert_close(model.get_parameter(name), torch.cat([before, before.mean(0)[None], before[1:2]]))
