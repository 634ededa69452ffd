import json
import math
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy
from torch.utils.flop_counter import FlopCounterMode
from transformers import GPT2Config, GPT2LMHeadModel

import orchestrator
from orchestrator.config.loading import load_config
from orchestrator.errors import InputError
from orchestrator.planning.task_info import load_new_task
from tests.support import plain
from tests.support.runs import ROOT, weights
from tests.tasks.language_model.corpora import TINY, config_for, prose, saved, subword_tokenizer, task_on

TEXT = prose()
CHARACTERS = sorted(set(TEXT))
IDS = torch.tensor([CHARACTERS.index(character) for character in TEXT])


@pytest.fixture
def corpus(tmp_path):
    return saved(tmp_path / "a.txt", TEXT)


def transformers_gpt2():
    dropouts = dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), 0.0)
    config = GPT2Config(vocab_size=len(CHARACTERS), n_positions=8, n_embd=16, n_layer=2, n_head=2, **dropouts)
    return GPT2LMHeadModel(config).double()


def test_training_from_published_style_weights_follows_a_plain_transformers_loop(tmp_path, corpus, ranks):
    model, cut = transformers_gpt2(), len(IDS) * 4 // 5
    save_file(model.transformer.state_dict(), tmp_path / "start.safetensors")  # OpenAI's keys have no prefix
    config = config_for(corpus, tmp_path / "run", task={"init_from": str(tmp_path / "start.safetensors")})
    result = ranks.train(config, workers=2)

    def loss(windows, reduction="mean"):
        return cross_entropy(model(windows[:, :-1]).logits.transpose(1, 2), windows[:, 1:], reduction=reduction)

    exempt = {name: "ln_" in name or name.endswith("bias") for name, _ in model.named_parameters()}
    groups = [{"params": [p], "weight_decay": 0 if exempt[name] else 0.1} for name, p in model.named_parameters()]
    windows = IDS[:cut].unfold(0, 9, 8)
    batches = plain.batches(len(windows), 7, 6)
    plain.train(model, torch.optim.AdamW(groups, lr=0.01), lambda indices: loss(windows[indices]), batches)
    assert plain.largest_difference(weights(tmp_path / "run"), dict(model.named_parameters())) < 1e-10

    total = sum(loss(IDS[None, start : start + 9], "sum").item() for start in range(cut, len(IDS) - 1, 8))
    per_token = total / (len(IDS) - cut - 1)
    assert result.final["val_loss"] == pytest.approx(per_token, abs=1e-10)
    assert result.final["val_perplexity"] == pytest.approx(math.exp(per_token), abs=1e-9)


def test_any_number_of_workers_and_a_resume_give_the_same_weights(tmp_path, corpus, ranks):
    def config(name, dropout=0.2):
        return config_for(corpus, tmp_path / name, {"dropout": dropout}, optimizer={"name": "sgd", "lr": 0.3})

    for workers in (1, 3):
        ranks.train(config(str(workers)), workers)
    assert ranks.train(config("resumed"), 2, stop_after=3).status == "interrupted"
    ranks.train(config("resumed"), 3)
    ranks.train(config("without dropout", 0), 1)
    for name in ("3", "resumed"):
        assert plain.largest_difference(weights(tmp_path / "1"), weights(tmp_path / name)) < 1e-12
    assert plain.largest_difference(weights(tmp_path / "1"), weights(tmp_path / "without dropout")) > 1e-3


@pytest.mark.parametrize("optimizer", ["sgd", "torch.optim:RMSprop"])
def test_any_optimizer_trains_what_is_not_frozen(tmp_path, corpus, ranks, optimizer):
    frozen = {"freeze": ["*.c_*.weight", "transformer.w*"]}
    ranks.train(config_for(corpus, tmp_path / "run", task=frozen, optimizer={"name": optimizer}), 2)
    torch.manual_seed(0)
    start = task_on(corpus).model().double().state_dict()
    for key, tensor in weights(tmp_path / "run").items():
        assert torch.equal(tensor, start[key]) or tensor.dim() == 1, key
    assert weights(tmp_path / "run")["transformer.ln_f.bias"].any()


@pytest.mark.parametrize(("name", "content"), [("a.txt", TEXT.encode()), ("a.bin", np.arange(200, dtype="<u2"))])
def test_a_resume_takes_a_copy_of_the_data_but_not_changed_data(tmp_path, name, content):
    byte, content = {"tokenizer": "byte"}, bytes(content)
    data_state = task_on(saved(tmp_path / name, content), byte).data_state
    assert task_on(saved(tmp_path / "copy" / name, content), byte, data_state).dataset("train")
    saved(tmp_path / name, content[:100] + b"Z" + content[101:])
    with pytest.raises(InputError, match="have changed"):
        task_on(tmp_path / name, byte, data_state).dataset("train")


def test_a_newer_format_is_refused_by_name():
    with pytest.raises(InputError, match=r"format 2.*newer"):
        task_on("gone.txt", data_state={"format_version": 2})


def test_a_later_run_keeps_the_sizes_and_the_characters_of_the_first(tmp_path, corpus):
    orchestrator.run(config_for(corpus, tmp_path / "first"), in_process=True)
    unset, start = dict.fromkeys(TINY), {"init_from": str(tmp_path / "first")}
    later = config_for(saved(tmp_path / "b.txt", "a cat " * 40), tmp_path / "later", unset, start, optimizer={"lr": 0})
    orchestrator.run(later, in_process=True)
    assert plain.largest_difference(weights(tmp_path / "first"), weights(tmp_path / "later")) == 0
    stored = json.loads((tmp_path / "later/task.json").read_text())
    assert list(stored["fitted"]["vocabulary"]["characters"]) == CHARACTERS


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (TEXT + "Z", {}, r"b.txt:\d+: 'Z'"),
        (TEXT, {"tokenizer": "byte"}, "has the tokenizer character"),
        (TEXT, {"tokenizer": None, "vocabulary_size": 99}, "vocabulary_size: .*task.init_from"),
        (TEXT, {"heads": 4}, "has 2 heads"),
    ],
    ids=["character", "tokenizer", "size", "heads"],
)
def test_what_would_spoil_the_first_runs_weights_is_refused(tmp_path, corpus, text, options, message):
    with pytest.raises(InputError, match=message):
        task_on(saved(tmp_path / "b.txt", text), options, origin=task_on(corpus).data_state)


def test_a_first_runs_tokenizer_is_known_under_another_name(tmp_path, corpus):
    subword_tokenizer(tmp_path / "first")
    subword_tokenizer(tmp_path / "other", marks_the_start=True)
    origin = task_on(corpus, {"tokenizer": str(tmp_path / "first")}).data_state
    shutil.move(tmp_path / "first", tmp_path / "moved")
    later = task_on(corpus, {"tokenizer": str(tmp_path / "moved")}, origin=origin)
    assert later.data_state["vocabulary"] == origin["vocabulary"]
    with pytest.raises(InputError, match="mean nothing with others"):
        task_on(corpus, {"tokenizer": str(tmp_path / "other")}, origin=origin)


def test_weights_in_the_layout_of_nn_linear_are_refused(tmp_path, corpus, ranks):
    state = transformers_gpt2().transformer.state_dict()
    path = tmp_path / "start.safetensors"
    save_file({key: tensor.t().contiguous() if ".c_" in key else tensor for key, tensor in state.items()}, path)
    with pytest.raises(InputError, match=r"\[out, in\]"):
        ranks.train(config_for(corpus, tmp_path / "run", task={"init_from": str(path)}), 1)


def test_the_manuals_config_runs(tmp_path):
    page = (ROOT / "docs/language-model.md").read_text()
    saved(tmp_path / "config.yaml", page.split("```yaml\n")[1].split("```")[0])
    saved(tmp_path / "stories/a.txt", prose(4000))
    smaller = {"training.duration": "1 step", "training.global_batch_size": 2, "task.options.layers": 1}
    smaller |= {"task.options.width": 48, "optimizer.lr": 0.01}
    assert orchestrator.run(tmp_path / "config.yaml", smaller, in_process=True).final["val_loss"] < math.log(257)


def test_the_flops_of_an_example_are_those_that_torch_counts(tmp_path, corpus):
    task = load_new_task(load_config(config_for(corpus, tmp_path / "run"))[0]).task
    model = task.model()
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(IDS[None, : task.tokens_per_example]).sum().backward()
    assert task.flops_per_example(model) == counter.get_total_flops()


def test_another_architectures_weights_are_refused_with_the_task_that_takes_them(tmp_path, corpus):
    save_file({"model.embed_tokens.weight": torch.zeros(3, 5)}, tmp_path / "llama.safetensors")
    config = config_for(corpus, tmp_path / "run", task={"init_from": str(tmp_path / "llama.safetensors")})
    with pytest.raises(InputError, match="huggingface task"):
        orchestrator.run(config, in_process=True)
