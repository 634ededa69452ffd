import gzip
import json
import os
import tracemalloc

import pyarrow as pa
import pyarrow.parquet
import pytest

from orchestrator.errors import InputError
from orchestrator.tasks.language_model import corpus, tokenizers
from tests.tasks.language_model.corpora import prose, saved, subword_tokenizer, task_on, tokens_at, tokens_in

BYTE = {"tokenizer": "byte"}
DOCUMENTS = ["the first one", "a café\non two lines\n", "the last"]
SEPARATED = [*DOCUMENTS[0].encode(), 256, *DOCUMENTS[1].encode(), 256, *DOCUMENTS[2].encode()]


def json_lines(values, key="text"):
    return "".join(json.dumps({key: value}) + "\n" for value in values)


@pytest.fixture
def short_pieces(monkeypatch):
    monkeypatch.setattr(tokenizers, "_PIECE_LENGTH", 37)
    monkeypatch.setattr(corpus, "_BATCH_LENGTH", 200)


def test_characters_are_numbered_by_code_point_and_shares_come_off_the_end(tmp_path):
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
        ("a.txt", b"a line\r\n" * 20_000 + b"caf\xe9 au lait", {}, r"a.txt:20001: this is not UTF-8.*data.encoding"),
        ("a.txt", "plain text".encode("utf-16-le"), {}, r"zero bytes.*data.encoding"),
        ("a.txt.gz", gzip.compress(prose().encode())[:-40], {}, r"a.txt.gz cannot be read"),
        ("a.txt", "", {}, r"leaves 0 token\(s\) for training"),
        ("a.txt", "12345678", {}, r"leaves 8 token\(s\) for training, and one example needs 9"),
        ("a.jsonl", json_lines(DOCUMENTS, "body"), {}, r"no column 'text'. It has 'body'.*task.options.text"),
        ("a.jsonl", json_lines(["fine", ["a", "list"]]), {}, r"a.jsonl:2.*is not text"),
        ("a.txt", prose(), {"heads": 3}, r"3 heads do not divide a width of 16"),
        ("a.txt", prose(), {"tokenizer": "/no/such/folder"}, r"tokenizer: there is no folder"),
        ("a.txt", prose(), {"tokenizer": None, "vocabulary_size": 9}, r"needs a tokenizer"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_bad_input_is_named(tmp_path, name, content, options, message):
    with pytest.raises(InputError, match=message):
        task_on(saved(tmp_path / name, content), options)


def test_an_unknown_character_is_named_with_its_line(tmp_path, short_pieces):
    task = task_on(saved(tmp_path / "a.txt", prose()))
    with pytest.raises(InputError, match=r"b.txt:31: 'Z' \(U\+005A\) is not among"):
        task.dataset_at(str(saved(tmp_path / "b.txt", "the cat sat\n" * 30 + "on Z")))
