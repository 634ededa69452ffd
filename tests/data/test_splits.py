from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.data import scratch
from orchestrator.data.sampler import derive_seed, scramble
from orchestrator.data.splits import split_rows
from orchestrator.errors import InputError


def one_class(size):
    return np.zeros(size, np.int64)


def test_each_split_takes_the_classes_in_proportion():
    classes = np.repeat([0, 1, 2], [700, 200, 100])
    splits = split_rows(classes, {"validation": 0.2, "test": 0.1}, seed=0)
    counts = {name: np.bincount(classes[rows]).tolist() for name, rows in splits.items()}
    assert counts == {"train": [490, 140, 70], "validation": [140, 40, 20], "test": [70, 20, 10]}


@settings(max_examples=40)
@given(st.lists(st.integers(1, 30), max_size=8), st.floats(0.01, 0.6), st.integers(0, 2**32))
def test_every_row_lands_in_one_split_and_every_class_in_train(sizes, share, seed):
    classes = np.repeat(np.arange(len(sizes) + 1), [20, *sizes])
    splits = split_rows(classes, {"validation": share}, seed)
    assert sorted([*splits["train"], *splits["validation"]]) == list(range(len(classes)))
    assert set(classes[splits["train"]]) == set(classes)
    assert len(splits["validation"]) >= 1


def test_the_split_of_a_seed_never_changes():
    assert split_rows(np.arange(20) % 2, {"validation": 0.2}, seed=0)["validation"].tolist() == [0, 4, 9, 19]


@given(st.lists(st.integers(0, 6), max_size=80), st.floats(0.01, 0.3), st.floats(0.01, 0.3), st.integers(0, 2**32))
def test_held_out_rows_come_off_the_front_of_the_classes_interleaved(monkeypatch, some, test, validation, seed):
    classes = [*some, *[2] * 20]
    keys = scramble(np.arange(len(classes)), derive_seed(seed, "split")).tolist()
    sizes, seen, spare = Counter(classes), Counter(), []
    for key, row, own in sorted(zip(keys, range(len(classes)), classes, strict=True)):
        if seen[own] < sizes[own] - 1:
            spare.append(((seen[own] + 0.5) / sizes[own], key, row))
        seen[own] += 1
    order = [row for *_, row in sorted(spare)]
    first, second = (max(1, int(share * len(classes) + 0.5)) for share in (test, validation))

    monkeypatch.setattr(scratch, "CHUNK_LENGTH", 11)
    splits = split_rows(np.array(classes), {"validation": validation, "test": test}, seed)
    assert splits["test"].tolist() == sorted(order[:first])
    assert splits["validation"].tolist() == sorted(order[first : first + second])


def test_over_many_seeds_every_row_is_held_out_about_as_often():
    held_out = [split_rows(one_class(10), {"validation": 0.2}, seed)["validation"] for seed in range(1000)]
    assert np.bincount(np.concatenate(held_out)) == pytest.approx([200] * 10, abs=50)


def test_the_test_rows_stay_when_the_validation_fraction_changes():
    small, large = (split_rows(one_class(100), {"validation": s, "test": 0.1}, seed=3) for s in (0.1, 0.3))
    assert small["test"].tolist() == large["test"].tolist()


def test_a_fraction_that_training_cannot_spare_is_refused():
    with pytest.raises(InputError, match=r"data\.validation .* 1 of the 3"):
        split_rows(np.arange(3), {"validation": 0.2}, seed=0)
