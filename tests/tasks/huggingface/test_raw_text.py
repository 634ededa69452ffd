"""Pre-training on raw text, from random weights or pretrained ones, alone and in a mixture."""

import gzip
import shutil

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

import orchestrator
from orchestrator.commands.inference import evaluate, open_run
from orchestrator.errors import InputError
from orchestrator.tasks.huggingface import raw_text, rows
from tests.support import plain
from tests.support.runs import column, weights
from tests.tasks.huggingface.test_inference import QUIET
from tests.tasks.huggingface.tiny import SIZES, chats, config_for, preferences, sentence, shown, task_of, write

FROM_SCRATCH = SIZES | {"intermediate_size": 24}


def prose(sentences):
    return "\n".join(map(sentence, range(sentences)))


def windows(config):
    split = task_of(config).dataset("train")
    return [split[number].tokens.tolist() for number in range(len(split))]


@pytest.mark.parametrize("base", ["gpt2", "llama"], indirect=True)
def test_files_and_rows_are_joined_and_cut_into_windows_without_losing_a_token(tmp_path, base):
    texts, tokenizer = ["the cat", "", prose(20_000), "a dog" + "\n" * 3], AutoTokenizer.from_pretrained(base)
    (tmp_path / "corpus").mkdir()
    for number, text in enumerate(texts):
        (tmp_path / f"corpus/{number}.txt").write_text(text)
    tokens = [token for text in texts if text for token in tokenizer(text + tokenizer.eos_token)["input_ids"]]
    expected = [tokens[start : start + 50] for start in range(0, len(tokens), 50)]
    assert windows(config_for(tmp_path, base, tmp_path / "corpus", max_length=50)) == expected
    as_rows = [{"body": text} for text in texts]
    assert windows(config_for(tmp_path, base, as_rows, max_length=50, text="body", concatenate=True)) == expected


def test_a_table_in_a_text_file_is_still_a_table_and_json_is_not_taken_for_prose(tmp_path, gpt2):
    (path := tmp_path / "rows.txt").write_text("Our rows\nPrompt\tcompletion\nthe\t cat\n")
    assert shown(config_for(tmp_path, gpt2, path)) == ["the[[ cat<eos>]]"]
    write(path, [{"text": "the"}])
    with pytest.raises(InputError, match=r"Rename it to \.jsonl"):
        task_of(config_for(tmp_path, gpt2, path))


@pytest.mark.parametrize("name", ["corpus.txt.gz", "corpus.jsonl"])
def test_a_plan_estimates_the_windows_from_the_first_text(tmp_path, gpt2, monkeypatch, name):
    monkeypatch.setattr(raw_text, "_SAMPLE_BYTES", 1)
    (tmp_path / "corpus.txt.gz").write_bytes(gzip.compress(prose(50_000).encode()))
    write(tmp_path / "corpus.jsonl", [{"text": prose(100)}] * 500)
    config = config_for(tmp_path, gpt2, tmp_path / name, concatenate=True, data={"validation": 0.1})
    plan = orchestrator.plan(config)
    assert "about" in str(plan).partition("Batch")[0]
    assert plan.train_examples == pytest.approx(len(task_of(config).dataset("train")), rel=0.02)


def test_a_llama_from_random_weights_follows_a_plain_loop(ranks, tmp_path, gpt2):
    (corpus := tmp_path / "corpus.txt").write_text(prose(100))
    options = {"pretrained": False, "tokenizer": str(gpt2), "config": FROM_SCRATCH, "max_length": 16}
    training = {"duration": "256 tokens", "global_batch_size": "64 tokens", "shuffle": False}
    ranks.train(config_for(tmp_path, "llama", corpus, training=training, **options), 2)

    tokenizer = AutoTokenizer.from_pretrained(gpt2)
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**FROM_SCRATCH, vocab_size=len(tokenizer))).double()
    batches = torch.tensor(tokenizer(prose(100))["input_ids"][:256]).view(4, 4, 16)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
    expected = plain.train(model, optimizer, lambda tokens: model(tokens, labels=tokens).loss, batches)
    assert column(tmp_path / "run", "train_loss") == pytest.approx(expected, abs=1e-5)  # transformers' loss is float32


def test_a_folder_without_weights_needs_pretrained_off_and_takes_changes_to_its_config(tmp_path, llama):
    folder = shutil.copytree(llama, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(InputError, match="pretrained to false"):
        task_of(config_for(tmp_path, folder, chats()))
    model = task_of(config_for(tmp_path, folder, chats(), pretrained=False, config={"num_hidden_layers": 3})).model()
    assert len(model.model.layers) == 3
    with pytest.raises(InputError, match=r"task\.options\.tokenizer is missing"):
        task_of(config_for(tmp_path, "llama", chats(), pretrained=False))


def test_a_mixture_of_forms_has_each_sources_rows_and_validation_loss(ranks, tmp_path, llama, monkeypatch):
    monkeypatch.setattr(rows, "_MANY_ROWS", 5)
    (tmp_path / "books.txt").write_text(prose(40))
    answers = [{"q": sentence(number), "a": " yes"} for number in range(10)]
    paths = [
        str(tmp_path / "books.txt"),
        write(tmp_path / "chats.jsonl", chats(10)),
        write(tmp_path / "qa.jsonl", answers),
    ]
    options = {"prompt": "q", "completion": "a", "max_length": 32, "packing": True}

    def config(train, output="run", **data):
        return config_for(tmp_path, llama, paths[0], output=output, data={"train": train, **data}, **options)

    mixture = [{"path": path, "weight": weight} for path, weight in zip(paths, (2, 1, 1), strict=True)]
    alone = [shown(config_for(tmp_path, llama, path, max_length=32), 2) for path in paths[:2]] + [
        shown(config(paths[2]), 2)
    ]
    assert shown(config(mixture), 2) == [row for of_source in alone for row in of_source]

    best = orchestrator.run(config(mixture, validation=0.2), in_process=True).best
    assert {"val_books_loss", "val_chats_loss", "val_qa_perplexity", "val_loss"} <= best.keys()
    ranks.train_in_parts(config(mixture, "parts", validation=0.2), 2, 3, steps=2)
    assert plain.largest_difference(weights(tmp_path / "run"), weights(tmp_path / "parts")) < 1e-12

    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32),
        AutoTokenizer.from_pretrained(llama),
    )
    model.load_state_dict(weights(tmp_path / "run"))
    tokens = torch.tensor([tokenizer("the cat yes</s>")["input_ids"]])
    labels = tokens.masked_fill(torch.arange(tokens.shape[1]) < tokens.shape[1] - 2, -100)
    given = write(tmp_path / "given.jsonl", [{"q": "the cat", "a": " yes"}])
    assert evaluate(open_run(tmp_path / "run"), given, None, QUIET)["loss"] == pytest.approx(
        model(tokens, labels=labels).loss.item(), abs=1e-4
    )

    with pytest.raises(InputError, match="has preferences"):
        task_of(config([*mixture, {"path": write(tmp_path / "pairs.jsonl", preferences()), "weight": 1}]))


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.md", "| prompt | completion |\n| a | b |"), ("a.txt", "A book\n\nText\nsound, text, and pictures")],
)
def test_prose_that_has_a_columns_name_is_still_prose(tmp_path, gpt2, name, text):
    (folder := tmp_path / "corpus").mkdir()
    (folder / name).write_text(text)
    assert shown(config_for(tmp_path, gpt2, folder))[0].replace("[[", "") == f"{text}<eos>]]"


def test_a_folders_json_file_comes_before_its_notes(tmp_path, gpt2):
    (folder := tmp_path / "corpus").mkdir()
    for name, text in {"rows.json": '[{"text": "the cat"}]', "notes.txt": "a dog", "config.json": "{}"}.items():
        (folder / name).write_text(text)
    assert shown(config_for(tmp_path, gpt2, folder)) == ["the[[ cat<eos>]]"]
