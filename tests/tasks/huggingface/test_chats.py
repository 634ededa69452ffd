"""Chats with calls, thoughts and weights are learnt as they were written, or refused."""

import json
from itertools import groupby

import pyarrow as pa
import pyarrow.parquet
import pytest
from transformers import AutoTokenizer

from orchestrator.config.loading import load_config
from orchestrator.errors import InputError
from orchestrator.planning.task_info import load_new_task
from orchestrator.tasks.builtin import ChangedData
from orchestrator.tasks.loading import LoadedTask
from tests.tasks.huggingface.tiny import TEMPLATE, chat, config_for, task_of, write

CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.arguments | tojson }}{% endfor %}"
THOUGHT = "{% if m.thinking %}{{ m.thinking }}<|end|><|turn|>{% endif %}"
RICH = "{{ tools | tojson if tools }}" + TEMPLATE.replace("{{ m.content }}", THOUGHT + "{{ m.content }}" + CALLS)
# The generation prompt is in no finished chat, and a call has an end token of its own.
SHIFTING = RICH.replace("assistant\n{% endif %}", "assistant\n[think]{% endif %}").replace(
    "{% endfor %}<|end|>\n", "{% endfor %}{{ '</s>' if m.tool_calls else '<|end|>' }}\n"
)
TOOLS = [{"name": "f", "default": None}]
(USER,) = chat("cat")


def says(content=None, **fields):
    return {"role": "assistant", "content": content, **fields}


def calls(*arguments, **fields):
    made = [{"id": "c1", "type": "function", "function": {"name": "f", "arguments": one}} for one in arguments]
    return says(tool_calls=made, **fields)


@pytest.fixture
def learnt(tmp_path, llama):
    """Gives each row's texts that are scored, or those that are not."""
    tokenizer = AutoTokenizer.from_pretrained(llama)

    def read(rows, scored=True, **options):
        task = task_of(config_for(tmp_path, llama, rows, **options))
        runs = (groupby(zip(row.tokens, row.marks, strict=True), lambda pair: pair[1]) for row in _rows(task))
        return [[tokenizer.decode([token for token, _ in run]) for mark, run in row if mark == scored] for row in runs]

    return read


def _rows(task):
    return [task.dataset("train")[n] for n in range(len(task.dataset("train")))]


def test_a_calls_arguments_do_not_depend_on_the_other_rows(learnt):
    written = ['{"a": 20.5, "b": "x"}', '{"b": "x", "a": 3, "c": null}', '{"a": 12345678901234567}']
    rows = [{"messages": [USER, calls(json.loads(arguments))]} for arguments in written]
    assert learnt(rows, chat_template=RICH) == [[f"{arguments}<|end|>"] for arguments in written]


def test_the_keys_that_parquet_fills_in_are_not_learnt(learnt, tmp_path):
    rows = [{"messages": [USER, calls({name: "x"})]} for name in "ab"]
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    assert learnt(tmp_path / "rows.parquet", chat_template=RICH) == [['{"a": "x"}<|end|>'], ['{"b": "x"}<|end|>']]


@pytest.mark.parametrize("template", [RICH, RICH.replace("c.function.arguments | tojson", "'' + c.function.arguments")])
def test_arguments_in_a_string_are_learnt_as_an_object_whichever_form_the_template_takes(learnt, template):
    rows = [{"messages": [USER, calls(text)]} for text in ('{"a": "x"}', "{}")]
    assert learnt(rows, chat_template=template) == [['{"a": "x"}<|end|>'], ["{}<|end|>"]]


@pytest.mark.parametrize(
    ("template", "after_call"), [(RICH, "<|end|>"), (SHIFTING, "</s>\n")], ids=["plain", "shifting"]
)
def test_every_part_of_a_turn_is_scored_and_no_result_of_a_tool(learnt, template, after_call):
    result = {"role": "tool", "content": "mat", "tool_call_id": "c1", "name": "f"}
    rows = [{"messages": [USER, calls({}, thinking="a"), result, says("yes", thinking="no")]}]
    assert learnt(rows, chat_template=template) == [
        [f"a<|end|><|turn|>{{}}{after_call}", "no<|end|><|turn|>yes<|end|>"]
    ]


def test_a_turn_of_weight_0_is_context(learnt):
    rows = [{"messages": [USER, says("no", weight=0), USER, says("yes", weight=1)]}]
    assert learnt(rows) == [["yes<|end|>"]]
    assert "no<|end|>" in learnt(rows, scored=False)[0][0]


def test_a_rows_tools_are_in_its_prompt_and_a_change_to_them_is_noticed(tmp_path, llama):
    rows = [{"messages": chat("cat", "yes"), "tools": TOOLS}, {"messages": chat("cat", "yes")}]
    config, tokenizer = config_for(tmp_path, llama, rows, chat_template=RICH), AutoTokenizer.from_pretrained(llama)
    task = task_of(config)
    (inputs,) = task.inputs_at(config["data"]["train"])
    for row, example, prompt in zip(rows, _rows(task), inputs.dataset, strict=True):
        options = {"tools": row.get("tools"), "chat_template": RICH, "return_dict": False}
        assert example.tokens.tolist() == tokenizer.apply_chat_template(row["messages"], **options)[:-1]
        assert prompt.tokens == tokenizer.apply_chat_template([USER], add_generation_prompt=True, **options)
    write(tmp_path / "train.jsonl", rows[::-1])
    with pytest.raises(ChangedData):
        LoadedTask(load_config(config)[0], [], task.data_state).task.dataset("train")


@pytest.mark.parametrize(
    ("row", "options", "named", "ignorable"),
    [
        ({"messages": [USER, calls({})]}, {}, "'tool_calls' of message 2", None),
        (
            {"messages": [USER, calls({}, {"a": 1})]},
            {"chat_template": RICH.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")},
            "call 2",
            None,
        ),
        ({"messages": [USER, calls("a=1")]}, {"chat_template": RICH}, "'a=1'", None),
        (
            {"messages": [{"role": "system", "content": "a"}, USER, says("a")]},
            {"chat_template": TEMPLATE.replace("in messages", "in messages if m.role != 'system'")},
            "'content' of message 1",
            None,
        ),
        ({"messages": [USER, says("a", thinking="b")]}, {}, "'thinking' of message 2", "thinking"),
        ({"messages": [USER, says("a", train=False), USER, says("a")]}, {}, "'train' of message 2", "train"),
        ({"messages": [USER, says("a", weight=0.5)]}, {}, "weight 0.5", "weight"),
        ({"messages": chat("a", "a"), "tools": TOOLS}, {}, "tools", "tools"),
        (
            {"messages": [{"role": "system", "content": "a"}, USER, says("a")], "system": "Be brief."},
            {},
            "'system'",
            "system",
        ),
        ({"prompt": "a", "completion": "b", "label": False}, {"data": {"target": None}}, "'label'", "label"),
        (
            {"instruction": "a", "input": "lemon", "output": "b"},
            {"prompt": "instruction", "completion": "output"},
            "'input'",
            "input",
        ),
    ],
)
def test_what_would_not_be_heeded_is_refused_with_its_row_until_it_is_ignored(learnt, row, options, named, ignorable):
    with pytest.raises(InputError, match=rf"train\.jsonl:1.*{named}"):
        learnt([row], **options)
    if ignorable:
        assert learnt([row], **options, ignore=[ignorable])[0]


def test_what_loses_nothing_is_not_refused(learnt):
    template = TEMPLATE.replace("{{ m.content }}", "{{ m.thinking if loop.last }}{{ m.content }}")
    messages = [{"role": "system", "content": "mat"}, USER, says("a", thinking="b", refusal=None, annotations=[]), USER]
    rows = [{"messages": [*messages, says("yes", thinking="no")], "system": "mat", "tools": [], "id": 7}]
    assert learnt(rows, chat_template=template) == [["a<|end|>", "noyes<|end|>"]]


def test_a_run_that_read_no_weights_goes_on_with_the_turns_that_it_learnt(tmp_path, llama):
    config = load_config(config_for(tmp_path, llama, [{"messages": [USER, says("a", weight=0), USER, says("b")]}]))[0]
    ignoring = load_config(config.model_dump(), ["task.options.ignore=[weight]"])[0]
    stored = (released := load_new_task(ignoring)).data_state
    del stored["reading"]["ignore"], stored["conventions"]
    tasks = [LoadedTask(config, [], stored).task, released.task, load_new_task(config).task]
    resumed, all_turns, last_turn = (str(task.dataset("train")[0]) for task in tasks)
    assert resumed == all_turns != last_turn


def test_a_run_that_checked_no_fields_goes_on_until_its_files_change(tmp_path, llama):
    rows = [{"messages": [USER, says("a", score=score)]} for score in (1, 0.5)]
    config = load_config(config_for(tmp_path, llama, rows, ignore=["score"]))[0]
    stored = load_new_task(config).data_state
    del stored["reading"]["ignore"], stored["conventions"]
    stored["checksums"]["train"] = "of a score of 1.0"
    assert len(LoadedTask(config, [], stored).task.dataset("train")) == 2
    write(tmp_path / "train.jsonl", rows[:1])
    with pytest.raises(ChangedData):
        LoadedTask(config, [], stored).task.dataset("train")


def test_a_thought_that_the_template_cuts_out_of_the_content_is_refused(learnt):
    rows = [{"messages": [USER, says("<think></think>no")]}, {"messages": [USER, says("<think>a</think>yes")]}]
    assert learnt(rows)[1] == ["<think>a</think>yes<|end|>"]
    with pytest.raises(InputError, match=r"train\.jsonl:2.*a thought"):
        learnt(rows, chat_template=TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]"))


def test_a_whole_call_is_scored_where_turns_have_no_header_and_the_tools_move_to_the_last_question(learnt):
    template = (
        "{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}{% for m in messages %}"
        "{% if m.role == 'assistant' %}{{ m.content }}{% for c in m.tool_calls or [] %}call "
        + "{{ c.function.name + c.function.arguments }}"
        "{% endfor %}</s>{% else %}{{ 'T' if tools and m == last }}[{{ m.content }}]<|end|>{% endif %}{% endfor %}"
    )
    messages = [USER, calls({"a": 1}), {"role": "tool", "content": "mat"}, says("no"), *chat("dog", "yes")]
    assert learnt([{"messages": messages, "tools": TOOLS}], chat_template=template) == [
        ['call f{"a": 1}</s>', "no</s>", "yes</s>"]
    ]
