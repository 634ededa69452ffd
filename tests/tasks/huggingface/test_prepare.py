"""What is found from the data and the base model, and what is refused."""

import gzip
import json
import random
import re
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest

import orchestrator
from orchestrator.config.loading import load_config
from orchestrator.errors import InputError
from orchestrator.tasks.huggingface import data
from orchestrator.tasks.loading import LoadedTask
from tests.tasks.huggingface.tiny import TEMPLATE, chat, chats, completions, config_for, reviews, task_of, write

STRICT = "{% if messages[0].role != 'user' %}{{ raise_exception('Start with the user') }}{% endif %}" + TEMPLATE


def reopened(config, data_state):
    return LoadedTask(load_config(config)[0], [], data_state).task


@pytest.mark.parametrize(
    ("rows", "options", "said"),
    [
        (completions(), {}, "'prompt' is masked.*'completion'"),
        ([{"q": "the", "a": 4}], {"prompt": "Q", "completion": "a"}, "'q' is masked.*'a'"),
        ([row | {"prompt": "the"} for row in chats(2)], {}, "chats.*'messages'"),
        ([row | {"text": "the"} for row in completions()], {"text": "text"}, "all of 'text'"),
        ([{"id": n, "review": "the cat", "label": n % 2} for n in range(4)], {}, "Classification: 'label'.*'review'"),
    ],
)
def test_the_objective_and_its_columns_are_found_or_set_and_said(tmp_path, llama, rows, options, said):
    assert re.search(said, task_of(config_for(tmp_path, llama, rows, **options)).describe()[0])


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"question": "a", "answer": "b"}], {}, "not clear.*'question', 'answer'"),
        ([{"text": "a", "prompt": "a", "completion": "b"}], {}, "not clear"),
        (reviews(), {"data": {"target": None}}, "meant for classification"),
        (reviews(), {"objective": "causal"}, r"data\.target is for classification"),
        (completions(), {"objective": "classification"}, r"data\.target must name"),
        ([{"a": "the", "b": "cat", "label": 1}], {}, r"task\.options\.text must name"),
        (reviews(), {"text": "txt"}, "no column 'txt'.*Did you mean text"),
        ([*completions(2), {"prompt": "a"}], {}, r"train\.jsonl:3.*'completion'.*no value"),
        ([*completions(1), {"prompt": chat("a"), "completion": "b"}], {}, r"train\.jsonl:2.*as_chat"),
        ([*chats(1), {"messages": [{"who": "human", "says": "a"}]}], {}, r"train\.jsonl:2.*a role.*message_fields"),
        ([*chats(1), {"messages": chat("a", "b")[::-1]}], {"chat_template": STRICT}, r"jsonl:2.*Start with the user"),
        (chats(1), {"chat_template": "{% for m in messages %}"}, "The chat template fails"),
        ([{"messages": chat("a")}], {}, 'anything to learn.*"assistant"'),
        ([*reviews(2), {"text": "a", "label": None}], {}, r"train\.jsonl:3.*target.*no value"),
        (reviews(classes=["good"]), {}, "good.*every row"),
        (reviews(classes=[0.5, 1.25, 3]), {}, "no regression"),
        (completions(), {"max_length": 65}, "between 3 and 64"),
        (completions(), {"method": "lora", "lora": {"modules": "qproj"}}, "Did you mean q_proj"),
        (completions(), {"lora": {"rank": 4}}, "need `method: lora`"),
        (completions(), {"revision": "main"}, "is a folder"),
    ],
)
def test_bad_rows_and_options_are_refused_with_the_place_and_the_fix(tmp_path, llama, rows, options, message):
    with pytest.raises(InputError, match=message):
        task_of(config_for(tmp_path, llama, rows, **options))


def test_a_class_that_training_lacks_is_refused_by_its_row(tmp_path, bert):
    held_out = write(tmp_path / "held.jsonl", reviews(3, ["good", "bad", "Good"]))
    with pytest.raises(InputError, match=r"held\.jsonl:3.*'Good'.*Did you mean good"):
        task_of(config_for(tmp_path, bert, reviews(), data={"validation": held_out}))


def test_an_encoder_or_a_model_that_is_nowhere_is_refused(tmp_path, bert):
    with pytest.raises(InputError, match=r"bert.*next token"):
        task_of(config_for(tmp_path, bert, completions()))
    for name in ("nobody/nothing", tmp_path / "absent", tmp_path, "not a name"):
        with pytest.raises(InputError, match=r"task\.options\.model"):
            task_of(config_for(tmp_path, name, completions()))


@pytest.mark.parametrize(
    ("removed", "changes", "message"),
    [
        ("tokenizer*", {}, "has no tokenizer"),
        ("*.safetensors", {}, "cannot find the weights"),
        ("nothing", {"n_layer": 3}, r"right shape.*transformer\.h\.2"),
        ("nothing", {"vocab_size": 20}, "only 20 embeddings"),
        ("nothing", {"quantization_config": {"quant_method": "gptq"}}, "is quantized"),
        ("nothing", {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "custom code"),
    ],
)
def test_a_checkpoint_that_cannot_be_trained_as_it_is_is_refused(tmp_path, gpt2, removed, changes, message):
    folder = shutil.copytree(gpt2, tmp_path / "model", ignore=shutil.ignore_patterns(removed))
    (folder / "config.json").write_text(json.dumps(json.loads((gpt2 / "config.json").read_text()) | changes))
    with pytest.raises(InputError, match=message):
        task_of(config_for(tmp_path, folder, completions())).model()


def test_a_resume_takes_a_rewritten_file_but_not_a_changed_one(tmp_path, gpt2):
    rows = completions()
    config = config_for(tmp_path, gpt2, rows, data={"validation": 0.2})
    task = task_of(config)
    write(tmp_path / "train.jsonl", [{"id": number} | row for number, row in enumerate(rows)])
    for split in ("validation", "train"):
        assert reopened(config, task.data_state).dataset(split).chosen.tolist() == task.dataset(split).chosen.tolist()
    write(tmp_path / "train.jsonl", [*rows[:-1], rows[-1] | {"completion": " no no"}])
    with pytest.raises(InputError, match="have changed"):
        reopened(config, task.data_state).dataset("train")
    with pytest.raises(InputError, match="format 3"):
        reopened(config, task.data_state | {"format_version": 3})


def test_rows_are_tokenized_once(tmp_path, gpt2, monkeypatch):
    config = config_for(tmp_path, gpt2, completions())
    data_state = task_of(config).data_state
    monkeypatch.delattr(data.TableSource, "write")
    assert len(reopened(config, data_state).dataset("train")) == len(task_of(config).dataset("train")) == 19


@pytest.fixture(scope="module")
def big_files(tmp_path_factory):
    """A folder with the same 6,000 rows in each format."""
    folder, draw = tmp_path_factory.mktemp("big"), random.Random(0)
    rows = [{"text": f"the cat\n{draw.randbytes(600).hex()}", "label": n // 3000} for n in range(6000)]
    lines = Path(write(folder / "rows.jsonl", rows)).read_bytes()
    (folder / "rows.jsonl.gz").write_bytes(gzip.compress(lines, 1))
    (folder / "rows.json").write_text(json.dumps(rows, indent=2))
    (folder / "rows.csv").write_text("text,label\n" + "".join('"{text}",{label}\n'.format(**row) for row in rows))
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), folder / "rows.parquet")
    return folder


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.jsonl.gz", "rows.json", "rows.csv", "rows.parquet"])
def test_a_plan_estimates_a_big_file_from_its_start_and_needs_no_weights(tmp_path, bert, big_files, monkeypatch, name):
    monkeypatch.setattr(data, "SAMPLE_ROWS", 50)
    monkeypatch.setattr(data, "_QUICK_BYTES", 3_000_000)
    folder = shutil.copytree(bert, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    plan = orchestrator.plan(
        config_for(tmp_path, folder, big_files / name, data={"target": "label", "validation": 0.25})
    )
    assert plan.train_examples == pytest.approx(4500, rel=0.05)
    assert "the first 50 rows" in " ".join(str(plan).split())
    assert not (tmp_path / "cache").exists()
