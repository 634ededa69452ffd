import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from orchestrator.errors import InputError
from tests.support.runs import weights
from tests.tasks.tabular.tasks import PETS, X, batch_of, open_task

RELEASED = Path(__file__).parents[2] / "store/formats/1"
SPLITS = ("train", "validation", "test")
SHOPS, SIZES, SALES = ["a", "b", "c"] * 4, [1, 2, 4] * 4, [10.5, 20.25, 33] * 4
MIXED = {
    "x": X,
    "gappy": ["" if n % 7 == 0 else 1.7e9 + n for n in range(60)],
    "grade": [*range(20), *[f"{letter}{n}" for letter in "ab" for n in range(10)] * 2],
    "flag": ["TRUE", "false"] * 10 + ["true", "FALSE"] * 20,
}


def all_batches(task):
    return [batch_of(task, split, dtype=torch.float64) for split in SPLITS]


@pytest.mark.parametrize("labels", [PETS, X[::-1]], ids=["classification", "regression"])
def test_a_table_gives_the_same_examples_through_the_cache_as_in_memory(write, as_if_big, labels):
    train, options = write(**MIXED, label=labels), {"categorical": "grade"}
    small = open_task(train, options, test=0.1)
    as_if_big()
    big, resumed = open_task(train, options, test=0.1), open_task(train, options, small.data_state, test=0.1)
    assert (big.describe(), big.warnings()) == (small.describe(), small.warnings())
    assert big.data_state["columns"]["categories"] == small.data_state["columns"]["categories"]
    torch.testing.assert_close(all_batches(big), all_batches(small), rtol=0, atol=1e-12)
    torch.testing.assert_close(all_batches(resumed), all_batches(small), rtol=0, atol=0)


def test_scaling_that_is_gathered_in_stretches_is_numpys(write, as_if_big):
    as_if_big()
    (column,) = open_task(write(x=1e9 + X, label=PETS), validation=None).data_state["columns"]["numbers"]
    assert column["mean"] == pytest.approx(np.mean(1e9 + X), rel=1e-15)
    assert column["deviation"] == pytest.approx(np.std(1e9 + X), rel=1e-12)


def test_the_whole_column_decides_whether_it_is_numbers(write, as_if_big):
    as_if_big()
    train = write(x=X, code=[1, 2] * 14 + ["a", "b"] * 16, label=PETS)
    assert "Category columns (1): code." in open_task(train).describe()


def test_a_released_runs_checksum_holds_through_the_cache(as_if_big):
    as_if_big()
    data_state = json.loads((RELEASED / "tabular/task.json").read_text())["fitted"]
    assert len(open_task(str(RELEASED / "table.csv"), data_state=data_state, target="big").dataset("train")) == 16


def test_a_second_run_and_a_worker_read_no_table(write, as_if_big, monkeypatch):
    as_if_big()
    train, data = write(x=X, label=PETS), {"test": write("test.csv", x=X[:4], label=PETS[:4])}
    first = open_task(train, **data)
    monkeypatch.delattr("orchestrator.tasks.tabular.data.read_table")
    for later in (open_task(train, {"dropout": 0.5}, **data), open_task(train, data_state=first.data_state, **data)):
        assert later.data_state == first.data_state
        torch.testing.assert_close(all_batches(later), all_batches(first), rtol=0, atol=0)


@pytest.mark.parametrize(
    "change", [{"seed": 1}, {"validation": 0.3}, {"missing": [0]}, {"options": {"ignore": "y"}}, {"target": "y"}]
)
def test_the_cache_serves_no_other_settings(write, as_if_big, cache, change):
    as_if_big()
    train = write(x=[0, *X[1:]], y=[1, 2, 3] * 20, label=PETS)
    before, after = open_task(train), open_task(train, **change)
    batch = batch_of(after, "train")
    shutil.rmtree(cache)
    assert before.data_state != after.data_state == open_task(train, **change).data_state
    torch.testing.assert_close(batch, batch_of(open_task(train, **change), "train"), rtol=0, atol=0)


def test_a_resume_rebuilds_the_cache_for_a_touched_file_and_keeps_none_of_a_changed_one(write, as_if_big, cache):
    as_if_big()
    first = open_task(train := write(x=X, label=PETS))
    batch = batch_of(first, "validation")
    os.utime(train, (0, 0))
    torch.testing.assert_close(
        batch_of(open_task(train, data_state=first.data_state), "validation"), batch, rtol=0, atol=0
    )

    entries = set(cache.glob("*/"))
    with pytest.raises(InputError, match="have changed"):
        open_task(write(x=-X, label=PETS), data_state=first.data_state).dataset("train")
    assert set(cache.glob("*/")) == entries


def test_a_small_table_needs_no_cache(write, cache):
    open_task(write(x=X, label=PETS)).dataset("train")
    assert not cache.exists()


def test_without_a_writable_home_a_table_is_held_in_memory_unless_a_cache_is_asked_for(write, as_if_big, monkeypatch):
    as_if_big()
    monkeypatch.delenv("ORCHESTRATOR_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", train := write(x=X, label=PETS))
    assert len(open_task(train).dataset("train")) == 48
    with pytest.raises(InputError, match=r"data\.cache: cannot write"):
        open_task(train, cache=f"{train}/cache")


def test_a_damaged_cache_is_named(write, as_if_big, cache):
    as_if_big()
    open_task(train := write(x=X, label=PETS))
    os.truncate(next(cache.glob("*/inputs.npy")), 200)
    with pytest.raises(InputError, match=r"cache/table-.* is damaged.*Delete"):
        open_task(train).dataset("train")


def test_workers_that_share_a_cached_table_agree_and_resume_exactly(ranks, write, tmp_path):
    x = np.random.default_rng(0).normal(size=5000)
    train = write(x=x, note=["-" * 900] * len(x), label=x > 0)

    def trained(name, *sittings):
        config = {
            "task": {"name": "tabular", "options": {"ignore": "note", "hidden_sizes": 8, "dropout": 0.2}},
            "data": {"train": train, "target": "label", "validation": 0.01, "cache": str(tmp_path / "cache")},
            "training": {"duration": "6 steps", "global_batch_size": 12, "micro_batch_size": 2, "precision": "float64"},
            "resources": {"gpus": "none"},
            "output": str(tmp_path / name),
        }
        for workers, stop_after in sittings:
            ranks.train(config, workers, stop_after)
        return weights(tmp_path / name)

    three = trained("3", (3, None))
    torch.testing.assert_close(three, trained("1", (1, None)), rtol=0, atol=1e-12)
    torch.testing.assert_close(trained("resumed", (3, 3), (3, None)), three, rtol=0, atol=0)
    assert len(list(tmp_path.glob("cache/table-*/"))) == 1


@pytest.mark.parametrize(("word", "size", "sales"), [("Total", 28, 255), ("AVERAGE:", 2.33, 21.25), ("Mean", "", 21.2)])
def test_a_row_that_sums_up_the_others_is_refused(write, any_size, word, size, sales):
    with pytest.raises(InputError, match=rf"train\.csv:14: column 'shop' has '{word}'.*sums up"):
        open_task(write(shop=[*SHOPS, word], size=[*SIZES, size], label=[*SALES, sales]))


def test_each_file_may_have_one_and_so_may_data_to_evaluate_on(write, tmp_path):
    task = open_task(write("b.csv", shop=SHOPS, size=SIZES, label=SALES))
    write("a.csv", shop=[*SHOPS, "Sum"], size=[*SIZES, 28], label=[*SALES, 255])
    with pytest.raises(InputError, match=r"a\.csv:14: .* sums up"):
        task.dataset_at(str(tmp_path / "?.csv"))


def test_a_company_may_be_called_total(write):
    task = open_task(write(shop=[*SHOPS, "Total"], size=[*SIZES, 2], label=[*SALES, 21]), validation=None)
    assert len(task.dataset("train")) == 13
