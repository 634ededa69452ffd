import io
import os

import numpy as np
import pytest

from orchestrator.errors import InputError
from tests.tasks.language_model.corpora import saved, task_on, tokens_at, tokens_in


def ids_below(size, count=500):
    return np.random.default_rng(0).integers(size, size=count)


def vocabulary(size):
    return {"tokenizer": None, "vocabulary_size": size}


def with_header(ids, magic=20240520, version=1):
    return np.array([magic, version, len(ids), *[0] * 253], "<i4").tobytes() + ids.tobytes()


def as_npy(ids):
    np.save(file := io.BytesIO(), ids)
    return file.getvalue()


@pytest.mark.parametrize(
    ("size", "dtype"), [(2, "<u2"), (65_536, "<u2"), (128_256, "<u4"), (50_257, "<i4"), (50_257, "<i8")]
)
def test_bare_ids_are_read_at_their_own_width_and_not_copied(tmp_path, size, dtype):
    ids = ids_below(size)
    path = saved(tmp_path / "a.bin", ids.astype(dtype))
    assert tokens_at(path, vocabulary(size), cache=tmp_path / "cache") == ids.tolist()
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(("dtype", "magic", "version"), [("<u2", 20240520, 1), ("<u4", 20240801, 7)])
def test_the_header_of_llm_c_is_not_taken_for_tokens(tmp_path, dtype, magic, version):
    path = saved(tmp_path / "a.bin", with_header(ids_below(50_257).astype(dtype), magic, version))
    assert tokens_at(path, vocabulary(50_257)) == ids_below(50_257).tolist()


def test_many_shards_are_one_stream_and_hold_few_files_open(tmp_path):
    ids = ids_below(1000, 3000)
    for number, part in enumerate(np.split(ids, np.sort(ids_below(3000, 600)))):
        saved(tmp_path / f"{number:04}.bin", part.astype("<u2"))
    before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    dataset = task_on(tmp_path, vocabulary(1000)).dataset_at(str(tmp_path))
    assert tokens_in(dataset) == ids.tolist()
    assert len(os.listdir("/dev/fd")) < before + 200  # noqa: PTH208


def test_fifteen_billion_tokens_are_read_only_where_asked_and_a_bad_id_is_named(tmp_path):
    with (path := tmp_path / "a.bin").open("wb") as file:
        file.truncate(30 * 10**9)
        file.seek(2 * 5 * 10**9 + 2 * 10**6)
        file.write(np.array([*range(1, 10), 50_257], "<u2").tobytes())
    dataset, index = task_on(path, vocabulary(50_257)).dataset("train"), (5 * 10**9 + 10**6) // 8
    assert len(dataset) == 15 * 10**9 // 8 - 1
    assert dataset[index][1].tolist() == list(range(2, 10))
    with pytest.raises(InputError, match=r"a.bin: token 5,001,000,010, .* id 50,257, .* ends at 50,256"):
        dataset[index + 1]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.bin", ids_below(2000).astype("<u2"), "vocabulary ends at 999"),
        ("a.bin", np.append(ids_below(1000), 65_537).astype("<u4"), "token 501.* 32 bits.* 65,537"),
        ("a.bin", ids_below(1000).astype("<u2").tobytes()[:-1], "cut short"),
        ("a.bin", with_header(ids_below(1000).astype("<u2"))[:-2], "499 tokens.* says 500"),
        ("a.bin", as_npy(ids_below(1000)), "numpy.save"),
        ("a.bin", b"", r"leaves 0 token\(s\)"),
        ("a.bin.gz", b"", "must be uncompressed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_token_file_is_refused_before_training(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        task_on(saved(tmp_path / name, content), vocabulary(1000))


def test_a_folder_with_a_text_and_its_tokens_is_refused(tmp_path):
    saved(tmp_path / "input.txt", "some text")
    saved(tmp_path / "train.bin", bytes(100))
    with pytest.raises(InputError, match="both token files"):
        task_on(tmp_path, vocabulary(1000))


def test_ids_cannot_teach_the_character_tokenizer(tmp_path):
    with pytest.raises(InputError, match=r"task.options.vocabulary_size"):
        task_on(saved(tmp_path / "a.bin", bytes(100)))


def test_a_validation_shard_among_the_training_shards_is_warned_of(tmp_path):
    validation = saved(tmp_path / "val.bin", bytes(100))
    saved(tmp_path / "train.bin", bytes(100))
    assert "val.bin is in both" in task_on(tmp_path, vocabulary(9), validation=validation).warnings()[0]


def test_gpt2s_ids_train_where_its_tokenizer_cannot_be_fetched(tmp_path, monkeypatch):
    def unreachable(*_, **__):
        raise OSError("no connection")

    monkeypatch.setattr("transformers.AutoTokenizer.from_pretrained", unreachable)
    task = task_on(saved(tmp_path / "a.bin", ids_below(50_257).astype("<u2")), {"tokenizer": None})
    assert task.model().lm_head.weight.shape == (50_257, 16)
    assert "keeps no tokenizer" in task.warnings()[0]
