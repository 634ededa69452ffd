"""generate, export and evaluate, on a run that was moved and whose corpus, cache and tokenizer are gone."""

import json
import shutil
from collections import Counter

import pytest
import torch
from click.testing import CliRunner
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

import orchestrator
from orchestrator.cli import main
from orchestrator.commands.inference import open_run
from orchestrator.errors import InputError
from orchestrator.tasks.builtin import Sampling
from tests.support.plain import largest_difference
from tests.support.runs import weights
from tests.tasks.language_model.corpora import config_for, prose, saved, subword_tokenizer, task_on, tokens_in

LINE = "the 猫 slept on 1234.\n"
CONTEXT = 11  # shares no factor with the line's length in tokens, so examples start all along it
SIZES = {"width": 32, "layers": 1, "context": CONTEXT}


def invoke(*arguments):
    outcome = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert outcome.exit_code == 0, outcome.output
    return outcome.stdout


@pytest.fixture(scope="module", params=["character", "byte", "subword"])
def folder(request, tmp_path_factory):
    """Holds the moved `run`, which has learnt its one line by heart, and its `export`."""
    folder, name = tmp_path_factory.mktemp(request.param), request.param
    if name == "subword":
        subword_tokenizer(name := str(folder / "old/tokenizer"))
    corpus = saved(folder / "old/a.jsonl", (json.dumps({"text": LINE}) + "\n") * 60)
    config = config_for(
        corpus,
        folder / "old/run",
        {"tokenizer": name, **SIZES},
        data={"cache": str(folder / "old/cache")},
        training={
            "duration": "80 steps",
            "global_batch_size": 32,
            "micro_batch_size": 32,
            "precision": "float32",
            "clip_grad_norm": 1,
        },
        optimizer={"warmup": "10 steps", "schedule": "cosine"},
        evaluation={"every": "80 steps"},
    )
    orchestrator.run(config, in_process=True)
    shutil.move(folder / "old/run", folder / "run")
    shutil.rmtree(folder / "old")
    invoke("export", folder / "run", "--out", folder / "export")
    return folder


def exported(folder):
    return AutoModelForCausalLM.from_pretrained(folder / "export"), AutoTokenizer.from_pretrained(folder / "export")


def test_the_export_gives_our_tokens_and_logits(folder, tmp_path):
    (model, tokenizer), text = exported(folder), LINE[4:] + "  on  the .\n\n the  "
    if tokenizer.eos_token:
        text += tokenizer.eos_token + ("".join(map(chr, range(14, 300))) if len(tokenizer) == 257 else "")
    ids = tokenizer(text).input_ids
    assert ids == tokens_in(open_run(folder / "run").loaded.task.dataset_at(str(saved(tmp_path / "b.txt", text))))
    assert tokenizer.decode(ids) == text
    inputs = tokenizer(text, return_tensors="pt", truncation=True)
    ours = orchestrator.load_model(folder / "run")(inputs.input_ids)
    assert ours.abs().max() > 3
    assert (model(**inputs).logits - ours).abs().max() < 1e-4


@pytest.mark.parametrize("prompt", ["the", LINE[:14]])
def test_greedy_text_is_that_of_a_plain_loop_within_the_context_and_past_it(folder, prompt):
    model, tokenizer = exported(folder)
    ids = tokenizer(prompt).input_ids
    for _ in range(50):
        if (token := model(torch.tensor([ids[-CONTEXT:]])).logits[0, -1].argmax().item()) == tokenizer.eos_token_id:
            break
        ids.append(token)
    printed = invoke("generate", folder / "run", "--prompt", prompt, "--temperature", 0, "--max-tokens", 50)
    assert printed == tokenizer.decode(ids) + "\n"
    assert printed.startswith(LINE)


def test_no_prompt_starts_a_document(folder):
    assert invoke("generate", folder / "run", "--temperature", 0).startswith(LINE)


def test_evaluate_scores_each_token_of_other_text_once(folder, tmp_path):
    (model, tokenizer), text = exported(folder), LINE * 2 + "on the"
    ids = torch.tensor(tokenizer(text).input_ids)
    logits = torch.cat([model(part[None]).logits[0] for part in ids[:-1].split(CONTEXT)])
    metrics = json.loads(invoke("evaluate", folder / "run", "--data", saved(tmp_path / "b.txt", text), "--json"))
    assert metrics["loss"] == pytest.approx(cross_entropy(logits, ids[1:]).item(), abs=1e-5)


@pytest.mark.parametrize("folder", ["subword"], indirect=True)
def test_weights_pass_to_the_huggingface_task_and_back(folder, tmp_path):
    rows, model = saved(tmp_path / "b.jsonl", (json.dumps({"text": LINE}) + "\n") * 10), str(folder / "export")
    there = config_for(rows, tmp_path / "there", training={"duration": "1 step", "precision": "float32"})
    there["task"] = {"name": "huggingface", "options": {"model": model}, "init_from": str(folder / "run")}
    orchestrator.run(there, {"optimizer.lr": 1e-4}, in_process=True)
    back = config_for(rows, tmp_path / "back", {"tokenizer": model, **SIZES}, {"init_from": there["output"]})
    orchestrator.run(back, {"optimizer.lr": 0, "training.duration": "1 step"}, in_process=True)
    assert 0 < largest_difference(weights(folder / "run"), weights(tmp_path / "there")) < 2e-4
    assert largest_difference(weights(tmp_path / "there"), weights(tmp_path / "back")) == 0


def test_samples_follow_the_tempered_probabilities_of_the_top_k(tmp_path):
    task = task_on(saved(tmp_path / "a.txt", "abcd" * 9), {"layers": 1})
    torch.manual_seed(0)
    model = task.model().eval()
    logits = model(torch.tensor([[0]]))[0, 0].detach()
    expected = (logits / 0.2).masked_fill(logits == logits.min(), -torch.inf).softmax(0)
    drawn = Counter("".join(task.generate(model, "a", Sampling(1, 0.2, 3))) for _ in range(400))
    assert len(drawn) == 3
    assert [drawn[character] / 400 for character in "abcd"] == pytest.approx(expected.tolist(), abs=0.075)


def test_a_prompt_with_an_unknown_character_is_refused(tmp_path):
    task = task_on(saved(tmp_path / "a.txt", prose()))
    with pytest.raises(InputError, match="--prompt: 'Z'"):
        list(task.generate(task.model(), "the Z", Sampling(1, 0, None)))
