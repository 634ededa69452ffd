"""The same conversation gives the same tokens in any form, and what a form cannot hold is refused with its row."""

import csv
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from click.testing import CliRunner

from orchestrator.cli import main
from orchestrator.config.loading import load_config
from orchestrator.errors import InputError
from orchestrator.tasks.builtin import ChangedData
from orchestrator.tasks.loading import LoadedTask
from tests.support.runs import written
from tests.tasks.huggingface.test_chats import RICH, calls, says
from tests.tasks.huggingface.tiny import (
    chat,
    chats,
    completions,
    config_for,
    preferences,
    reviews,
    shown,
    task_of,
    write,
)

SYSTEM = {"role": "system", "content": "mat"}
ASKED, ANSWER = chat("cat\n\ndog", "yes")
ONE_TURN = "<s><|turn|>system\nmat<|end|>\n<|turn|>user\ncat\n\ndog<|end|>\n<|turn|>assistant\n[[yes<|end|>]]"
TOOL = {"name": "f", "parameters": {}}


def sharegpt(*turns):
    return [{"from": speaker, "value": text} for speaker, text in turns]


def saved_as(folder, rows, extension):
    if extension == "parquet":
        pyarrow.parquet.write_table(pa.Table.from_pylist(rows), folder / "rows.parquet")
    elif extension == "csv":
        with (folder / "rows.csv").open("w", newline="") as file:
            cells = ([cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()] for row in rows)
            csv.writer(file).writerows([list(rows[0]), *cells])
    else:
        write(folder / "rows.jsonl", rows)
    return folder / f"rows.{extension}"


def in_parts(message):
    return message | {
        "content": [{"type": "text", "text": text} for text in (message["content"][:2], message["content"][2:])]
    }


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"messages": [SYSTEM, ASKED, ANSWER]}, {}),
        ({"messages": list(map(in_parts, [SYSTEM, ASKED, ANSWER]))}, {}),
        ({"Conversation": [one | {"role": one["role"].title()} for one in (ASKED, ANSWER)], "System": "mat"}, {}),
        ({"conversations": sharegpt(("system", "mat"), ("human", "cat\n\ndog"), ("gpt", "yes"))}, {}),
        (
            {"log": [{"who": "A", "says": "cat\n\ndog"}, {"who": "B", "says": "yes"}], "system": "mat"},
            {
                "messages": "log",
                "message_fields": {"role": "who", "content": "says"},
                "roles": {"A": "user", "B": "assistant"},
            },
        ),
        ({"instruction": "cat", "input": "dog", "output": "yes", "system": "mat"}, {}),
        ({"instruction": "cat\n\ndog", "context": "", "response": "yes", "system": "mat"}, {}),
        ({"prompt": [SYSTEM, ASKED], "completion": [ANSWER]}, {}),
        ({"prompt": [SYSTEM, ASKED], "completion": "yes"}, {}),
        ({"q": "cat\n\ndog", "a": "yes", "system": "mat"}, {"prompt": "q", "completion": "a", "as_chat": True}),
    ],
)
def test_a_conversation_is_the_same_in_each_form_and_file(tmp_path, llama, row, options):
    for extension in ("jsonl", "csv", "parquet"):
        assert shown(config_for(tmp_path, llama, saved_as(tmp_path, [row], extension), **options)) == [ONE_TURN]


def test_calls_and_thoughts_are_the_same_in_each_form(tmp_path, llama):
    result, call = {"role": "tool", "content": "mat"}, json.dumps({"name": "f", "arguments": {"a": 1}})
    thought = [{"type": "thinking", "thinking": "no"}, {"type": "text", "text": "yes"}]
    answers = [says("yes", thinking="no"), says("yes", reasoning_content="no"), says(thought)]
    rows = [
        {"messages": [ASKED, calls({"a": 1}), result, one], "tools": [{"type": "function", "function": TOOL}]}
        for one in answers
    ]
    turns = sharegpt(("human", ASKED["content"]), ("function_call", call), ("observation", "mat"))
    rows.append({"messages": [*turns, {"from": "gpt", "value": "yes", "reasoning": "no"}], "tools": json.dumps([TOOL])})
    (row,) = set(
        shown(config_for(tmp_path, llama, rows, chat_template=RICH.replace("tools | tojson", "tools[0].function.name")))
    )
    assert row.startswith("f<s>")
    assert row.endswith(
        '[[{"a": 1}<|end|>]]\n<|turn|>tool\nmat<|end|>\n<|turn|>assistant\n[[no<|end|><|turn|>yes<|end|>]]'
    )


def test_a_prompts_own_turns_are_context_and_a_history_is_too(tmp_path, llama):
    earlier = chat("a", "no")
    forms = [
        ({"messages": [earlier[0], earlier[1] | {"weight": 0}, ASKED, ANSWER]}, {}),
        (
            {"messages": [earlier[0], earlier[1] | {"train": False}, ASKED, ANSWER]},
            {"message_fields": {"weight": "train"}},
        ),
        ({"prompt": [*earlier, ASKED], "completion": [ANSWER]}, {}),
        ({"instruction": ASKED["content"], "output": "yes", "history": [["a", "no"]]}, {}),
    ]
    (row,) = {shown(config_for(tmp_path, llama, [row], **options))[0] for row, options in forms}
    assert "\nno<|end|>\n" in row
    assert row.count("[[") == 1


def test_a_rows_variables_go_to_the_template(tmp_path, llama):
    rows = [{"messages": chat("a", "yes"), "chat_template_kwargs": variables} for variables in ({"mood": "cat"}, None)]
    assert [row[:4] for row in shown(config_for(tmp_path, llama, rows, chat_template="{{ mood }}" + RICH))] == [
        "cat<",
        "<s><",
    ]


def test_a_model_without_a_template_gets_alpacas_headings(tmp_path, gpt2):
    rows = [{"instruction": "cat", "input": "dog", "output": "yes"}, {"instruction": "cat", "output": "no"}]
    assert shown(config_for(tmp_path, gpt2, rows)) == [
        "### Instruction:\ncat\n\ndog\n\n### Response:\n[[yes<eos>]]",
        "### Instruction:\ncat\n\n### Response:\n[[no<eos>]]",
    ]


def test_ready_tokens_are_scored_by_their_labels_or_masks(tmp_path, llama):
    original = task_of(config_for(tmp_path, llama, chats(2)[1:]))
    tokens, marks = (part.tolist() for part in original.dataset("train")[0][:2])
    labels = [token if mark else -100 for token, mark in zip(tokens, marks, strict=True)]
    rows = [
        {"input_ids": tokens, "labels": labels},
        {"input_ids": tokens, "assistant_masks": marks},
        {"input_ids": [1, *tokens], "labels": [1, *labels], "attention_mask": [0] + [1] * len(tokens)},
    ]
    assert shown(config_for(tmp_path, llama, rows)) == list(original.show_rows(1).values()) * 3
    assert shown(config_for(tmp_path, llama, saved_as(tmp_path, [{"input_ids": [0, 2, 3]}], "csv"))) == [
        "<s>[[<|turn|><|end|>]]"
    ]


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"prompt": [ASKED], "chosen": [ANSWER], "rejected": [says("no")]}, {}),
        ({"chosen": [ASKED, ANSWER], "rejected": [ASKED, says("no")]}, {}),
        ({"messages": [ASKED], "chosen": "yes", "rejected": "no"}, {"objective": "dpo"}),
        ({"prompt": str([ASKED]), "chosen": str([ANSWER]), "rejected": str([says("no")])}, {}),  # as pandas writes them
        (
            {
                "prompt": ASKED["content"],
                "chosen": [ASKED, ANSWER],
                "rejected": [ASKED, says("no")],
                "messages": [ASKED],
            },
            {"objective": "preference"},
        ),
        (
            {"question": ASKED["content"], "good": "yes", "bad": "no"},
            {"as_chat": True, "chosen": "good", "rejected": "bad"},
        ),
        (
            {"conversations": sharegpt(("human", ASKED["content"]))}
            | dict(zip(("chosen", "rejected"), sharegpt(("gpt", "yes"), ("gpt", "no")), strict=True)),
            {},
        ),
    ],
)
def test_a_preference_is_the_same_in_each_form(tmp_path, llama, row, options):
    prompt = "<s><|turn|>user\ncat\n\ndog<|end|>\n<|turn|>assistant\n"
    expected = f"chosen: {prompt}[[yes<|end|>\n]]\nrejected: {prompt}[[no<|end|>\n]]"
    assert shown(config_for(tmp_path, llama, [row], **options)) == [expected]


def test_two_whole_texts_share_their_prompt_up_to_a_word(tmp_path, gpt2):
    rows = [{"chosen": "the cat sat", "rejected": "the cat said"}]
    assert shown(config_for(tmp_path, gpt2, rows)) == ["chosen: the cat[[ sat<eos>]]\nrejected: the cat[[ said<eos>]]"]


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        (chats(1), {"messages": sharegpt(("human", "a"), ("Bob", "b"))}, r'message 2.*roles: \{"Bob"'),
        (chats(1), {"messages": [says([{"type": "image_url", "image_url": {}}])]}, "image_url.*ignore"),
        (chats(1), {"messages": sharegpt(("human", "a"), ("function_call", "f(1)"))}, "message 2.*not JSON"),
        (chats(1), {"messages": "Hello"}, "not a list of messages"),
        (chats(1), chats(1)[0] | {"chat_template_kwargs": {"mood": 1}}, "'mood'.*does not write"),
        ([{"instruction": "a", "output": "b"}], {"instruction": "a", "output": "b", "history": ["a"]}, "pairs"),
        ([{"instruction": "a", "output": "b"}], {"instruction": "a"}, "'output'.*no value"),
        ([{"input_ids": [4, 5]}], {"input_ids": [4, 5, 6], "labels": [5, 6, -100]}, "Do not shift"),
        ([{"input_ids": [4, 5]}], {"input_ids": [4, 5], "labels": [4]}, "1 values for the 2"),
        ([{"input_ids": [4, 5]}], {"input_ids": [4, 9999]}, "9999"),
        ([{"input_ids": [4, 5]}], {"input_ids": [4, 5], "attention_mask": [1, 2]}, "only 0 and 1"),
        (chats(1), chats(1)[0] | {"system": ["a"]}, "'system'.*not text"),
        ([{"chosen": "a b", "rejected": "a c"}], {"chosen": "yes", "rejected": "no"}, r"no prompt.*options\.prompt"),
        (preferences(1), {"prompt": "a", "chosen": "a b", "rejected": "a c"}, "repeats the prompt"),
        (preferences(1), preferences(1)[0] | {"system": "Be brief."}, "'system'.*as_chat"),
        (
            [{"prompt": "a", "chosen": chat("a", "b"), "rejected": chat("a", "c")}],
            {"prompt": "the", "chosen": chat("a", "b"), "rejected": chat("a", "c")},
            "the row's prompt",
        ),
    ],
)
def test_a_bad_row_is_refused_with_its_line(tmp_path, llama, good, bad, message):
    with pytest.raises(InputError, match=rf"train\.jsonl:2.*{message}"):
        task_of(config_for(tmp_path, llama, [*good, bad]))


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (completions(), {"beta": 0.2}, r"beta is for"),
        (completions(), {"prefix": "a"}, r"prefix is for"),
        (completions(), {"roles": {"a": "user"}}, r"roles is for chats"),
        (chats(), {"concatenate": True}, r"concatenate is for"),
        (reviews(), {"packing": True}, r"packing is for"),
        (completions(), {"router_loss": 0.1}, "llama model has no such loss"),
        (completions(), {"objective": "preference"}, "chosen and rejected"),
        (completions(), {"objective": "seq2seq"}, "encoder and a decoder"),
        (preferences(), {"method": "lora", "lora": {"dropout": 0.1}}, "without dropout"),
        (completions(), {"method": "lora", "lora": {"experts": True}}, "no experts"),
        (completions(), {"method": "lora", "lora": {"modules": "lm_head"}}, "modules_to_save"),
        (completions(), {"config": {"hiden_size": 8}}, "Did you mean hidden_size"),
    ],
)
def test_an_option_that_would_have_no_effect_is_refused(tmp_path, llama, rows, options, message):
    with pytest.raises(InputError, match=message):
        task_of(config_for(tmp_path, llama, rows, **options))


@pytest.mark.parametrize("name", ["chosen", "weight", "functions"])
def test_a_column_that_is_meant_for_training_is_warned_of_until_it_is_ignored(tmp_path, llama, name):
    rows = [row | {name: "1", "id": 7} for row in chats(2)]
    (warning,) = task_of(config_for(tmp_path, llama, rows)).warnings()
    assert f"does not read {name} in" in warning
    assert not task_of(config_for(tmp_path, llama, rows, ignore=[name])).warnings()


@pytest.mark.parametrize(
    ("row", "changed"),
    [(chats(1)[0] | {"system": "a"}, {"system": "b"}), ({"input_ids": [4, 5, 6]}, {"labels": [4, -100, 6]})],
)
def test_a_change_to_a_column_beside_the_rows_is_noticed(tmp_path, llama, row, changed):
    config = config_for(tmp_path, llama, [row])
    stored = task_of(config).data_state
    write(tmp_path / "train.jsonl", [row | changed])
    with pytest.raises(ChangedData):
        LoadedTask(load_config(config)[0], [], stored).task.dataset("train")


def test_one_long_row_among_many_is_warned_of_by_the_tokens_that_it_loses(tmp_path, gpt2):
    (warning,) = task_of(config_for(tmp_path, gpt2, [{"text": "the"}] * 19 + [{"text": " cat" * 99}])).warnings()
    assert "1 of 20 rows" in warning
    assert "36 tokens" in warning  # 99 and the end of text, less 64


def test_plan_shows_rows_and_keeps_their_text_from_the_terminal(tmp_path, gpt2, bert):
    rows = [{"prompt": "the \x1b[2J", "completion": " cat é"}, *completions(3)]
    for model, given, expected in [(gpt2, rows, "the \\x1b[2J[[ cat é<eos>]]"), (bert, reviews(), "[SEP] [[bad]]")]:
        config = written(config_for(tmp_path, model, given), tmp_path / "config.yaml")
        printed = CliRunner().invoke(main, ["plan", str(config), "--show-rows", "2"]).output
        assert f"{expected}\n\nRow 2\n" in printed
        assert "Row 3" not in printed


def test_a_later_turn_is_scored_under_another_spelling_and_in_a_completion_that_repeats_its_prompt(tmp_path, llama):
    whole = chat("a", "no", "cat", "yes")
    rows = [
        {"messages": whole},
        {"messages": [*whole[:3], whole[3] | {"role": "Assistant"}]},
        {"prompt": "a", "completion": whole},
    ]
    (row,) = {shown(config_for(tmp_path, llama, [row]))[0] for row in rows}
    assert row.count("[[") == 2


def test_json_that_is_no_chat_is_learnt_as_text_and_a_printed_array_of_messages_is_refused(tmp_path, gpt2):
    cast = '[{"name": "Al", "role": "cook"}]'
    assert shown(config_for(tmp_path, gpt2, [{"prompt": "a", "completion": cast}])) == [f"a[[{cast}<eos>]]"]
    with pytest.raises(InputError, match=r"train\.jsonl:1.*NumPy"):
        task_of(config_for(tmp_path, gpt2, [{"prompt": str(np.array(chat("a", "b", "c"))), "completion": "a"}]))


def test_a_source_and_its_target_may_be_keys_of_one_column(tmp_path, t5):
    rows, options = (
        [{"translation": {"de": "dog", "en": "cat"}}],
        {"prompt": "translation.en", "completion": "translation.de"},
    )
    assert shown(config_for(tmp_path, t5, rows, **options)) == ["source: cat</s>\ntarget: [[dog</s>]]"]
    with pytest.raises(InputError, match=r"train\.jsonl:2.*has no en"):
        task_of(config_for(tmp_path, t5, [*rows, {"translation": {"de": "dog"}}], **options))


def test_a_text_that_has_its_own_start_token_is_warned_of(tmp_path, llama):
    assert "<s> twice" in task_of(config_for(tmp_path, llama, [{"text": "<s>the cat"}])).warnings()[0]


def test_data_columns_and_unlabelled_decide_which_cached_rows_are_read(tmp_path, bert):
    (path := tmp_path / "rows.txt").write_text("good\tcat\nbad\tdog\n\tmat\n" * 2)

    def opened(columns, **data):
        data = {"train": str(path), "validation": None, "target": "label", "columns": columns, **data}
        return task_of(config_for(tmp_path, bert, reviews(), data=data))

    assert len(opened(["label", "text"], unlabelled="skip").dataset("train")) == 4
    with pytest.raises(InputError, match=r"rows.txt:3: .*data\.unlabelled"):
        opened(["label", "text"])


def test_init_chooses_a_chat_model_for_chats_unless_one_is_named(tmp_path, gpt2, llama, monkeypatch):
    monkeypatch.setattr("orchestrator.tasks.huggingface.spec._CAUSAL_MODEL", str(gpt2))
    monkeypatch.setattr("orchestrator.tasks.huggingface.chat._CHAT_MODEL", str(llama))
    arguments = ["--task", "huggingface", "--data", write(tmp_path / "chats.jsonl", chats())]
    assert CliRunner().invoke(main, ["init", str(tmp_path / "chosen"), *arguments]).exit_code == 0
    assert load_config(tmp_path / "chosen/config.yaml")[0].task.options["model"] == str(llama)
    named = CliRunner().invoke(main, ["init", str(tmp_path / "named"), *arguments, f"task.options.model={gpt2}"])
    assert (named.exit_code, "no chat template" in named.output) == (2, True)
