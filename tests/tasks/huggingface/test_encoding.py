"""Which tokens a row becomes, and which of them are scored."""

import csv
import json
import re
from datetime import datetime
from itertools import groupby

import pyarrow as pa
import pyarrow.parquet
import pytest
from transformers import AutoTokenizer

from orchestrator.errors import InputError
from tests.tasks.huggingface.tiny import TEMPLATE, chat, chats, completions, config_for, task_of


def examples_of(config):
    split = task_of(config).dataset("train")
    return [(split[n].tokens.tolist(), split[n].marks.tolist()) for n in range(len(split))]


def scored_texts(model, tokens, marks):
    runs = groupby(zip(tokens, marks, strict=True), key=lambda pair: pair[1])
    tokenizer = AutoTokenizer.from_pretrained(model)
    return [tokenizer.decode([token for token, _ in run]) for is_scored, run in runs if is_scored]


@pytest.mark.parametrize("base", ["gpt2", "llama"], indirect=True)
def test_a_prompt_keeps_the_tokens_it_has_alone_and_the_row_spells_what_was_written(tmp_path, base):
    pairs = [("Answer:", " yes"), ("Answer: ", "yes"), ("Answer:\n", "yes"), ("the c", "at sat"), ("no", "\nno")]
    tokenizer = AutoTokenizer.from_pretrained(base)
    examples = examples_of(config_for(tmp_path, base, [{"prompt": a, "completion": b} for a, b in pairs]))
    for (prompt, completion), (tokens, marks) in zip(pairs, examples, strict=True):
        alone = tokenizer(prompt)["input_ids"]
        assert tokens[: len(alone)] == alone
        assert marks == [0] * len(alone) + [1] * (len(tokens) - len(alone))
        assert tokenizer.decode(tokens, skip_special_tokens=True) == prompt + completion
        assert tokens[-1] == tokenizer.eos_token_id
    assert examples[0][0][:-1] == tokenizer("Answer: yes")["input_ids"]


@pytest.mark.parametrize("base", ["gpt2", "llama"], indirect=True)
def test_plain_text_is_scored_whole_and_ends_with_one_end_of_text(tmp_path, base):
    tokenizer = AutoTokenizer.from_pretrained(base)
    expected = tokenizer("the cat" + tokenizer.eos_token)["input_ids"]
    rows = [{"text": "the cat"}, {"text": "the cat" + tokenizer.eos_token}]
    assert examples_of(config_for(tmp_path, base, rows)) == [(expected, [0] + [1] * (len(expected) - 1))] * 2


def test_after_an_empty_prompt_the_first_token_is_still_scored(tmp_path, gpt2):
    (example,) = examples_of(config_for(tmp_path, gpt2, [{"prompt": "", "completion": "yes"}]))
    assert scored_texts(gpt2, *example) == ["yes<eos>"]


def test_a_template_without_markers_gives_the_mask_that_transformers_finds_with_them(tmp_path, llama):
    said = "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|end|>{% endgeneration %}{% else %}"
    marked = TEMPLATE.replace("{{ m.content }}<|end|>\n", said + "{{ m.content }}<|end|>{% endif %}{{ '\\n' }}")
    rows = [*chats(4), {"messages": [{"role": "system", "content": "no"}, *chat("assistant", "user", "yes", "yes")]}]
    tokenizer = AutoTokenizer.from_pretrained(llama)
    for row, (tokens, marks) in zip(rows, examples_of(config_for(tmp_path, llama, rows)), strict=True):
        theirs = tokenizer.apply_chat_template(row["messages"], chat_template=marked, return_assistant_tokens_mask=True)
        assert (tokens, marks) == (theirs["input_ids"][:-1], theirs["assistant_masks"][:-1])  # less the last newline


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        pytest.param(
            TEMPLATE.replace("{{ m.content }}", "{{ '[think]' if loop.last and m.role != 'user' }}{{ m.content }}"),
            ["yes<|end|>", "[think]no<|end|>"],
            id="the last turn has a reasoning block",
        ),
        pytest.param(
            TEMPLATE.replace("{{ m.content }}", "{{ 'Be brief.' if m == last }}{{ m.content }}").replace(
                "{% for", "{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}{% for"
            ),
            ["yes<|end|>", "no<|end|>"],
            id="the system prompt moves to the last question",
        ),
        pytest.param(
            TEMPLATE.replace("{% endif %}", "{% else %}{{ eos_token }}{% endif %}"),
            ["yes<|end|>", "no<|end|>"],
            id="a finished chat has an end of text",
        ),
        pytest.param(
            TEMPLATE.replace("assistant\n{% endif %}", "assistant\n[think]{% endif %}"),
            ["yes<|end|>", "no<|end|>"],
            id="the generation prompt is in no finished chat",
        ),
    ],
)
def test_the_turns_are_found_where_a_chat_does_not_begin_like_its_own_first_turns(tmp_path, llama, template, expected):
    rows = [{"messages": chat("cat", "yes", "dog", "no")}]
    (example,) = examples_of(config_for(tmp_path, llama, rows, chat_template=template))
    assert scored_texts(llama, *example) == expected


def test_a_model_without_a_template_is_refused_until_it_is_given_one(tmp_path, gpt2):
    rows = [{"messages": chat("cat", "yes")}]
    with pytest.raises(InputError, match=r"no chat template.*task\.options\.chat_template"):
        task_of(config_for(tmp_path, gpt2, rows))
    template = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}{{ eos_token }}{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:\n{% endif %}"
    (example,) = examples_of(config_for(tmp_path, gpt2, rows, chat_template=template))
    assert scored_texts(gpt2, *example) == ["yes<eos>"]
    with pytest.raises(InputError, match="special token"):
        task_of(config_for(tmp_path, gpt2, rows, chat_template=template.replace("{{ eos_token }}", "")))


def test_a_templates_date_is_fixed_when_the_run_starts(tmp_path, llama):
    task = task_of(config_for(tmp_path, llama, chats(2), chat_template='{{ strftime_now("%Y") }}' + TEMPLATE))
    assert task.data_state["reading"]["chat_template"] == f"{{{{ '{datetime.now().year}' }}}}{TEMPLATE}"


@pytest.mark.parametrize("rows", [completions(5), chats(5)], ids=["completions", "chats"])
def test_csv_and_parquet_give_the_tokens_of_json_lines(tmp_path, llama, rows):
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        cells = ([cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()] for row in rows)
        csv.writer(file).writerows([list(rows[0]), *cells])
    expected = examples_of(config_for(tmp_path, llama, rows))
    for name in ("rows.csv", "rows.parquet"):
        assert examples_of(config_for(tmp_path, llama, tmp_path / name)) == expected


def test_a_pair_is_tokenized_and_cut_as_transformers_does_it(tmp_path, bert):
    rows = [{"premise": "the cat " * n, "hypothesis": "a dog ran", "label": n % 2} for n in range(1, 5)]
    config = config_for(tmp_path, bert, rows, max_length=10)
    tokenizer = AutoTokenizer.from_pretrained(bert)
    theirs = [tokenizer(row["premise"], row["hypothesis"], truncation=True, max_length=10) for row in rows]
    assert examples_of(config) == [(row["input_ids"], row["token_type_ids"]) for row in theirs]
    assert (task := task_of(config)).example_lengths(task.dataset("train")).tolist() == [8, 10, 10, 10]
    assert re.search(r"\b2 are cut\D+10\D+6 tokens", " ".join(task.describe()))


def test_cut_rows_are_counted_and_those_left_with_nothing_to_learn_are_named(tmp_path, gpt2):
    pairs = [("the", " cat"), ("the", " cat sat on a mat"), ("the cat sat on a", " mat"), ("the", "")]
    config = config_for(tmp_path, gpt2, [{"prompt": a, "completion": b} for a, b in pairs], max_length=4)
    assert [scored_texts(gpt2, *example) for example in examples_of(config)] == [[" cat<eos>"], [" cat sat on"], [], []]
    task = task_of(config)
    assert re.search(r"\b5 are scored.*longest\D+4\D+2 are cut\D+4\b", " ".join(task.describe()))
    assert re.search(r"\b2 of 4\b.*nothing to learn", task.warnings()[-1])
    assert task.warnings()[-1].endswith("train.jsonl:3.")


def test_quotes_that_were_text_in_the_training_file_are_text_in_later_files(tmp_path, gpt2):
    (train := tmp_path / "train.tsv").write_text('prompt\tcompletion\n"the cat\tyes\na dog\tno\n')
    (later := tmp_path / "later.tsv").write_text('prompt\tcompletion\n"a mat"\tno\n')
    task = task_of(config_for(tmp_path, gpt2, train, data={"validation": str(later)}))
    (inputs,) = task.inputs_at(str(later))
    for examples in (task.dataset("validation"), task.dataset_at(str(later)), inputs.dataset):
        assert AutoTokenizer.from_pretrained(gpt2).decode(examples[0].tokens).startswith('"a mat"')
