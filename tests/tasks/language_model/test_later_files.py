"""What the training files showed decides what a later file leaves open."""

import numpy as np
import pytest

from tests.tasks.language_model.corpora import saved, task_on, tokens_in


def read_later(train, later, options, **data):
    """The tokens of the later file, which a stored run gives both as its validation split and to `evaluate`."""
    data["validation"] = str(later)
    task = task_on(train, options, task_on(train, options, **data).data_state, **data)
    tokens = tokens_in(task.dataset_at(str(later)))
    assert tokens_in(task.dataset("validation")) == tokens
    return tokens


@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.int64])
def test_a_token_file_too_short_to_show_its_width_has_that_of_the_training_file(tmp_path, dtype):
    train, later = (saved(tmp_path / f"{n}.bin", np.arange(1, n + 1, dtype=dtype).tobytes()) for n in (90, 4))
    assert read_later(train, later, {"tokenizer": None, "vocabulary_size": 100}) == [1, 2, 3, 4]


def test_quotes_that_were_text_stay_text(tmp_path):
    train = saved(tmp_path / "train.tsv", 'id\ttext\n1\t"the cat sat\n2\ton the mat\n')
    later = saved(tmp_path / "later.tsv", 'id\ttext\n3\t"a dog"\n')
    assert bytes(read_later(train, later, {"tokenizer": "byte"})) == b'"a dog"'


@pytest.mark.parametrize(("saved_as", "expected"), [("cp1252", "café"), ("utf-8", "cafÃ©")])
def test_utf8_is_garbled_by_the_runs_encoding_only_if_the_training_text_was(tmp_path, saved_as, expected):
    train = saved(tmp_path / "train.txt", "the café is shut".encode(saved_as))
    later = saved(tmp_path / "later.txt", "café")
    assert bytes(read_later(train, later, {"tokenizer": "byte"}, encoding="cp1252")).decode() == expected
