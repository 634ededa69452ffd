"""Work that grows in step with the columns. It is counted, not timed."""

import sys

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest

from orchestrator.config.data import DataConfig
from orchestrator.data.tables import read_table, sheet
from orchestrator.store.predictions import write_rows
from tests.tasks.tabular.tasks import open_task


def calls_in(work):
    count = 0

    def profile(*_):
        nonlocal count
        count += 1

    sys.setprofile(profile)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


def test_the_calls_to_prepare_and_predict_grow_in_step_with_the_columns(write, tmp_path):
    def calls(width):
        # Only the last column shows the decimal mark, and the later file spells the names otherwise.
        columns = {f"x{n}": [1.125, 2.125] for n in range(width)} | {"last": [0.5, 1.5]}
        train = write(**columns, label=["a", "b"])
        new = write("new.csv", **{name.upper(): values for name, values in columns.items()})
        return calls_in(
            lambda: write_rows(tmp_path / "out.csv", (i.rows for i in open_task(train, validation=None).inputs_at(new)))
        )

    calls(1)  # the imports
    assert calls(200) < 10 * calls(20)


@pytest.mark.parametrize("write_table", [pyarrow.csv.write_csv, pyarrow.parquet.write_table])
def test_a_wider_table_is_not_cut_into_more_sheets(tmp_path, monkeypatch, write_table):
    monkeypatch.setattr(sheet, "SHEET_BYTES", 2000)
    monkeypatch.setattr(sheet, "_COLUMNS_PER_SHEET", 5)
    monkeypatch.setattr("orchestrator.data.tables.delimited._HEAD_BYTES", 1)

    def sheets(width):
        path = str(tmp_path / ("t.csv" if write_table is pyarrow.csv.write_csv else "t.parquet"))
        write_table(pa.table({f"x{n}": range(1000, 2000) for n in range(width)}), path)
        table = read_table(path, DataConfig(), ["x0"])
        assert table.numbers("x0").tolist() == list(range(1000, 2000))
        return len(list(table.pieces()))

    assert sheets(50) < 1.5 * sheets(5)
