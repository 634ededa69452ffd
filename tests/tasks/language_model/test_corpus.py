import gzip
import json
import os
import sys
import tracemalloc

import pyarrow as pa
import pyarrow.parquet
import pytest

import orchestrator
from orchestrator.data.tables import reader
from orchestrator.errors import InputError
from orchestrator.tasks.language_model import corpus
from tests.support.runs import ROOT
from tests.tasks.language_model.corpora import prose, saved, subword_tokenizer, task_on, tokens_at, tokens_in

MEDIUM = ROOT / "examples/gpt2-medium/config.yaml"
BYTE = {"tokenizer": "byte"}
DOCUMENTS = ["the first one", "a café\non two lines\n", "the last"]
SEPARATED = [*DOCUMENTS[0].encode(), 256, *DOCUMENTS[1].encode(), 256, *DOCUMENTS[2].encode()]


def json_lines(values, key="text"):
    return "".join(json.dumps({key: value}) + "\n" for value in values)


@pytest.fixture
def short_pieces(monkeypatch):
    monkeypatch.setattr("orchestrator.tasks.language_model.documents._PIECE_LENGTH", 37)
    monkeypatch.setattr(corpus, "_BATCH_LENGTH", 200)


def test_characters_are_numbered_by_code_point_and_held_out_tokens_come_off_the_end(tmp_path):
    text = prose()[:1001]
    ids = [sorted(set(text)).index(character) for character in text]
    task = task_on(saved(tmp_path / "a.txt", text), validation=0.2, test=0.1)
    assert tokens_in(task.dataset("test")) == ids[900:]
    assert tokens_in(task.dataset("validation")) == ids[699:900]
    assert tokens_in(task.dataset("train")) == ids[: 87 * 8 + 1]
    assert "699 train, 201 validation, 101 test" in " ".join(task.describe())


def test_every_format_gives_the_documents_with_end_of_text_between(tmp_path):
    for number, document in enumerate(DOCUMENTS):
        saved(tmp_path / f"texts/{number}.txt", document)
    saved(tmp_path / "texts/README.md", "not a document")
    saved(tmp_path / "a.jsonl", json_lines(DOCUMENTS))
    saved(tmp_path / "a.json.gz", gzip.compress(json_lines(DOCUMENTS).encode()))
    saved(tmp_path / "a.txt.gz", gzip.compress("<|endoftext|>".join(DOCUMENTS).encode()))
    saved(tmp_path / "a.csv", "id,text\n" + "".join(f'7,"{document}"\n' for document in DOCUMENTS))
    pyarrow.parquet.write_table(pa.table({"id": [1, 2, 3], "Text": DOCUMENTS}), tmp_path / "a.parquet")
    for name in ("texts", "texts/*.txt", "a.jsonl", "a.json.gz", "a.txt.gz", "a.csv", "a.parquet"):
        assert tokens_at(tmp_path / name, BYTE) == SEPARATED, name


def test_without_an_end_of_text_token_each_document_starts_a_line(tmp_path):
    text = "the first one\na café\non two lines\nthe last"
    path = saved(tmp_path / "a.jsonl", json_lines(DOCUMENTS, "story"))
    assert tokens_at(path, {"text": "story"}) == [sorted(set(text)).index(character) for character in text]


def test_rows_without_text_are_left_out_with_a_warning(tmp_path):
    path = saved(tmp_path / "a.jsonl", json_lines(["", *DOCUMENTS, None]))
    assert tokens_at(path, BYTE) == SEPARATED
    assert "2 row(s)" in task_on(path, BYTE).warnings()[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_crlf_and_a_byte_order_mark_give_the_clean_files_tokens(tmp_path, short_pieces, encoding):
    path = saved(tmp_path / "a.txt", ("\ufeff" + prose().replace("\n", "\r\n")).encode(encoding))
    assert tokens_at(path, BYTE, encoding=encoding) == list(prose().encode())


@pytest.mark.parametrize("marks_the_start", [False, True])
@pytest.mark.parametrize("cores", [1, 5])
def test_pieces_give_the_tokens_of_the_whole_on_any_cores(tmp_path, monkeypatch, short_pieces, marks_the_start, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores), raising=False)
    tokenizer = subword_tokenizer(tmp_path / "tokenizer", marks_the_start)
    options, text = {"tokenizer": str(tmp_path / "tokenizer")}, prose(seed=1) + " <|endoftext|>" + prose(seed=2)
    whole = tokenizer(text).input_ids
    assert tokens_at(saved(tmp_path / "a.txt", text), options) == whole
    rows = saved(tmp_path / "a.jsonl", json_lines([text, text]))
    assert tokens_at(rows, options) == [*whole, tokenizer.eos_token_id, *whole]


def test_a_cut_inside_an_endless_word_loses_no_text(tmp_path, short_pieces):
    tokenizer, text = subword_tokenizer(tmp_path / "tokenizer"), "slept" * 100
    ids = tokens_at(saved(tmp_path / "a.txt", text), {"tokenizer": str(tmp_path / "tokenizer")})
    assert tokenizer.decode(ids) == text


def test_one_long_line_is_never_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(2), raising=False)
    path = saved(tmp_path / "a.txt", "word " * 4_000_000)
    tracemalloc.start()
    try:
        task = task_on(path, BYTE)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(task.dataset("train")) == (20_000_000 - 1) // 8
    assert peak < 5_000_000


def test_the_cache_is_used_again_until_the_text_or_the_tokenizer_changes(tmp_path):
    path, cache = saved(tmp_path / "a.txt", prose()), tmp_path / "cache"

    def entries_after(options):
        task_on(path, options, cache=cache)
        return {file: file.stat().st_mtime_ns for file in cache.glob("*/tokens.bin")}

    assert entries_after(BYTE) == entries_after(BYTE | {"context": 4})
    assert len(entries_after({})) == 2
    saved(path, prose(seed=1))
    assert len(entries_after(BYTE)) == 3


def test_the_characters_of_a_validation_file_are_in_the_vocabulary(tmp_path):
    task = task_on(saved(tmp_path / "a.txt", "ab" * 9), validation=saved(tmp_path / "b.txt", "abz"))
    assert tokens_in(task.dataset("validation")) == [0, 1, 2]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.txt", b"a line\r\n" * 20_000 + b"caf\xe9 au lait", {}, r"a.txt:20001: .*UTF-8.*data.encoding"),
        ("a.txt", "plain text".encode("utf-16-le"), {}, r"zero bytes.*data.encoding"),
        ("a.txt.gz", gzip.compress(prose().encode())[:-40], {}, r"a.txt.gz cannot be read"),
        ("a.txt", "", {}, r"leaves 0 token"),
        ("a.txt", "12345678", {}, r"leaves 8 token.* needs 9"),
        ("a.jsonl", json_lines(DOCUMENTS, "body"), {}, r"no column 'text'.*'body'.*task.options.text"),
        ("a.jsonl", json_lines(["fine", ["a", "list"]]), {}, r"a.jsonl:2.*is not text"),
        ("a.txt", prose(), {"heads": 3}, r"heads: 3 .* 16"),
        ("a.txt", prose(), {"tokenizer": "/no/such/folder"}, r"tokenizer: .*no folder"),
        ("a.txt", prose(), {"tokenizer": None, "vocabulary_size": 9}, r"needs a tokenizer"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_bad_input_is_named(tmp_path, name, content, options, message):
    with pytest.raises(InputError, match=message):
        task_on(saved(tmp_path / name, content), options)


def test_an_unknown_character_is_named_with_its_line(tmp_path, short_pieces):
    task = task_on(saved(tmp_path / "a.txt", prose()))
    with pytest.raises(InputError, match=r"b.txt:31: 'Z' \(U\+005A\)"):
        task.dataset_at(str(saved(tmp_path / "b.txt", "the cat sat\n" * 30 + "on Z")))


@pytest.fixture
def bare(monkeypatch):
    """A machine without transformers, on which no model may be built."""
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.setattr("orchestrator.tasks.language_model.task.GPT2", None)


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz", "a.jsonl", "a.jsonl.gz", "a.parquet", "parts"])
def test_an_estimate_is_near_the_count_and_writes_no_cache(tmp_path, monkeypatch, name):
    monkeypatch.setattr(corpus, "_SAMPLED_CHARACTERS", 50_000)
    monkeypatch.setattr(reader, "_HEAD_BYTES", 200_000)
    documents, path = [prose(100, seed) for seed in range(1500)], tmp_path / name
    if name == "a.parquet":
        pyarrow.parquet.write_table(pa.table({"text": documents}), path)
    elif name == "parts":
        for number in range(10):
            saved(path / f"{number}.txt", "".join(documents[number::10]))
    else:
        text = "".join(documents if ".txt" in name else (json.dumps({"text": one}) + "\n" for one in documents))
        saved(path, gzip.compress(text.encode(), 0) if name.endswith(".gz") else text)
    task = task_on(path, {"tokenizer": "byte", "context": 1}, estimate=True, cache=tmp_path / "cache")
    tolerance = 0.35 if name.endswith(".gz") else 0.03  # a compressed stream reads 64 KB ahead, of 200 KB here
    assert len(task.dataset("train")) == pytest.approx(len("".join(documents).encode()), rel=tolerance)
    assert "estimated from a sample" in " ".join(task.describe())
    assert not (tmp_path / "cache").exists()


def test_a_small_corpus_is_counted_exactly(tmp_path):
    task = task_on(saved(tmp_path / "a.txt", prose()), {"context": 1}, estimate=True)
    assert len(task.dataset("train")) == len(prose()) - 1


def test_a_plan_for_a_resume_does_not_tokenize_again(tmp_path):
    data_state = task_on(path := saved(tmp_path / "a.txt", prose())).data_state
    task = task_on(path, data_state=data_state, estimate=True, cache=tmp_path / "cache")
    assert len(task.dataset("train")) == (len(prose()) - 1) // 8
    assert not (tmp_path / "cache").exists()


def test_gpt2_medium_is_planned_without_a_corpus_or_a_tokenizer(bare):
    plan = orchestrator.plan(MEDIUM)
    assert (plan.workers, plan.global_batch_size, plan.total_steps) == (8, 512, 28_611)
    assert "354,823,168 parameters" in " ".join(plan.explanation)
    assert any("data.train is not set" in warning for warning in plan.warnings)


def test_a_huge_validation_fraction_is_warned_of(tmp_path, bare):
    with (path := tmp_path / "a.bin").open("wb") as file:
        file.truncate(30 * 10**9)
    shipped = orchestrator.plan(MEDIUM, {"data.train": path})
    usual = orchestrator.plan(MEDIUM, {"data.train": path, "data.validation": 0.2})
    assert shipped.train_examples == (15 * 10**9 - 7_500_000 - 1) // 1024
    assert not any("data.validation" in warning for warning in shipped.warnings)
    assert any("3,000,000,000 tokens" in warning and "=0.0007" in warning for warning in usual.warnings)


def test_the_shakespeare_example_needs_its_corpus_only_to_run(tmp_path, bare):
    config = ROOT / "examples/shakespeare/config.yaml"
    assert orchestrator.plan(config).total_steps == 2000
    with pytest.raises(InputError, match=r"Pass data.train=PATH"):
        orchestrator.run(config, {"output": tmp_path / "run"}, in_process=True)
