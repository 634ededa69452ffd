from datetime import datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch

from orchestrator.errors import InputError
from tests.tasks.tabular.tasks import PETS, X, batch_of, open_task

PARTS = {"dates": "parts"}
IN_ORDER = [datetime(1999, 12, 20) + n * timedelta(days=5, hours=7) for n in range(60)]
SHUFFLED = [IN_ORDER[n] for n in np.random.default_rng(0).permutation(60)]


def written(times, form="%Y-%m-%d"):
    return [f'"{time.strftime(form)}"' for time in times]


def raw_values(task, inputs):
    columns = task.data_state["columns"]["numbers"]
    return {
        one["date_part"]: (inputs[:, n] * one["deviation"] + one["mean"]).round().tolist()
        for n, one in enumerate(columns)
    }


def parts_of(times, with_hours=True):
    parts = {
        "year": [t.year for t in times],
        "month": [t.month for t in times],
        "weekday": [t.weekday() for t in times],
    }
    return parts | ({"hour": [t.hour for t in times]} if with_hours else {})


@pytest.mark.parametrize(
    "form",
    [
        *("%Y-%m-%d", "%Y-%m-%dT%H:%M:%S.%f+02:00", "%Y/%m/%d %H:%M", "%d/%m/%Y", "%m/%d/%y %I:%M %p"),
        *("%d.%m.%Y %H:%M:%S", "%d-%b-%y", "%B %d, %Y"),
    ],
)
def test_a_date_gives_the_parts_that_vary(write, form):
    task = open_task(write(day=written(SHUFFLED, form), label=PETS), PARTS, validation=None)
    assert raw_values(task, batch_of(task, "train")[0]) == parts_of(SHUFFLED, "%M" in form)
    assert any("'day' holds dates" in line and "year, month, weekday" in line for line in task.describe())
    assert task.warnings() == []


def test_timestamps_in_parquet_and_text_in_a_later_file_mean_the_same(any_size, write, tmp_path):
    table = pa.table({"day": pa.array(SHUFFLED, pa.timestamp("ns", "UTC")), "label": PETS})
    pyarrow.parquet.write_table(table, train := tmp_path / "train.parquet")
    task = open_task(str(train), data_state=open_task(str(train), PARTS).data_state)
    later = [datetime(2001, 3, 1, 23), datetime(2001, 2, 28, 4)] * 10
    stretches = task.inputs_at(write(day=written(later, "%Y-%m-%d %H:%M")))
    assert raw_values(task, np.concatenate([one.dataset.inputs for one in stretches])) == parts_of(later)


def test_a_later_file_is_read_with_the_day_first_as_in_training_or_refused(write, capsys):
    task = open_task(write(day=written(SHUFFLED, "%d/%m/%Y"), label=PETS), PARTS)
    (inputs,) = task.inputs_at(write("new.csv", day=["01/02/2001", "2001-03-04"] * 10))
    assert raw_values(task, inputs.dataset.inputs)["month"] == [2, 3] * 10
    assert capsys.readouterr().err == ""  # a later year is no surprise
    with pytest.raises(InputError, match=r"new\.csv:3: column 'day' has '02/13/2001'.*31/12/2024"):
        list(task.inputs_at(write("new.csv", day=["01/02/2001", "02/13/2001"])))


def test_a_missing_date_is_warned_of_once(write, capsys):
    task = open_task(write(day=written(SHUFFLED), label=PETS), PARTS)
    (inputs,) = task.inputs_at(write("new.csv", day=["", "2000-01-01"], other=[1, 2]))
    assert inputs.dataset.inputs[0].tolist() == [0, 0, 0]
    assert capsys.readouterr().err.count("has no value") == 1


@pytest.mark.parametrize(
    ("days", "why"),
    [
        ([f"0{1 + n % 3}/0{1 + n % 7}/2020" for n in range(60)], "with the day or with the month"),
        ([*written(SHUFFLED[:58]), "2000-02-30", "soon"], "2 rows, first at"),
        (["2020-01-01"] * 60, "the same year"),
    ],
)
def test_dates_that_cannot_be_used_are_left_out_with_the_reason(any_size, write, days, why):
    task = open_task(write(day=days, x=X, label=PETS), PARTS)
    (warning,) = task.warnings()
    assert "'day' is left out" in warning
    assert why in warning
    assert [part.shape[1] for part in batch_of(task, "train")[:2]] == [1, 0]


@pytest.mark.parametrize(
    "labels", [["1.2.10", "1.3.11"], ["10-19", "20-29"], ["18:00:00", "19:00:00"], ["May", "June"]]
)
def test_versions_ranges_times_and_months_stay_categories(write, labels):
    task = open_task(write(kind=labels * 30, label=PETS), PARTS)
    assert task.data_state["columns"]["categories"] == [{"name": "kind", "categories": sorted(labels)}]


def test_by_default_dates_that_repeat_stay_categories_with_a_warning(write):
    train = write(day=written(SHUFFLED[:5] * 12), label=PETS)
    task, agreed = open_task(train), open_task(train, PARTS | {"categorical": ["day"]})
    assert ["task.options.dates" in warning for warning in task.warnings()] == [True]
    assert agreed.warnings() == []
    assert "task.options.dates" in open_task(write("unique.csv", day=written(SHUFFLED), x=X, label=PETS)).warnings()[0]
    assert batch_of(task, "train")[1].unique().tolist() == [1, 2, 3, 4, 5]
    torch.testing.assert_close(batch_of(task, "train"), batch_of(agreed, "train"))


@pytest.mark.parametrize("times", [IN_ORDER, IN_ORDER[::-1], IN_ORDER[::2] * 2], ids=["rising", "falling", "two shops"])
def test_a_random_split_of_rows_in_time_order_gets_a_warning(write, times):
    train = write(day=written(times), label=PETS)
    (warning,) = open_task(train, PARTS).warnings()
    assert "order of 'day'" in warning
    assert "data.validation" in warning
    assert open_task(train, PARTS, validation=write("later.csv", day=["2001-01-01"], label=["cat"])).warnings() == []
