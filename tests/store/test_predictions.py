import csv

import pyarrow as pa
import pyarrow.parquet
import pytest

from orchestrator import InputError
from orchestrator.store.predictions import write_rows


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_a_formula_stays_text_in_a_csv_and_is_untouched_in_parquet(tmp_path):
    cells = ["=1+1", "@SUM(A1)", "-2+cmd", "-1.5e3", "+7", "-", 'a, "b"\nc', "é"]
    table = pa.table({"=name": cells})
    assert "formula" in write_rows(tmp_path / "out.csv", [table])[1][0]
    assert [row[0] for row in read_csv(tmp_path / "out.csv")] == ["'=name", *(f"'{c}" for c in cells[:3]), *cells[3:]]
    assert write_rows(tmp_path / "out.parquet", [table]) == (8, [])
    assert pyarrow.parquet.read_table(tmp_path / "out.parquet").equals(table)


def test_later_rows_are_aligned_with_the_first_by_name(tmp_path):
    tables = [pa.table({"a": [1], "b": [None], "c": [2.5]}), pa.table({"B": ["x"], "a": [3], "d": [0]})]
    assert "'d' is left out" in write_rows(tmp_path / "out.csv", tables)[1][0]
    assert (tmp_path / "out.csv").read_text() == "a,b,c\n1,,2.5\n3,x,\n"
    write_rows(tmp_path / "out.parquet", tables)
    assert pyarrow.parquet.read_table(tmp_path / "out.parquet")["b"].to_pylist() == [None, "x"]


def test_a_failure_halfway_keeps_the_earlier_file(tmp_path):
    (tmp_path / "out.parquet").write_text("earlier")
    with pytest.raises(InputError, match="changes its type"):
        write_rows(tmp_path / "out.parquet", [pa.table({"a": [1]}), pa.table({"a": ["x"]})])
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out.parquet", "earlier")]


def test_a_negative_amount_is_no_formula(tmp_path):
    write_rows(tmp_path / "out.csv", [pa.table({"price": ["-$2.25", "-3 €", "-$A$1"]})])
    assert (tmp_path / "out.csv").read_text("utf-8").splitlines() == ["price", "-$2.25", "-3 €", "'-$A$1"]
