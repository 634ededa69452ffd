import json

import pyarrow as pa
import pyarrow.parquet
import pytest

from orchestrator.config.data import DataConfig
from orchestrator.data.tables import read_table, sheet
from orchestrator.errors import InputError

NAMES = [f"s{n}" for n in range(100_001)]


def read(path, text=None):
    if text is not None:
        path.write_text(text)
    return read_table(str(path), DataConfig(), ["label"])


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("wide.csv", ",".join([*NAMES, "label"]) + "\n"),
        ("titled.tsv", "An export\n" + "\t".join(NAMES) + "\n" + "1\t" * 100_000 + "1\n"),
        ("wide.jsonl", json_lines([dict.fromkeys(NAMES, 1)])),
    ],
    ids=["csv", "under a title", "jsonl"],
)
def test_a_transposed_table_is_refused_by_the_limit_on_columns(tmp_path, name, text):
    with pytest.raises(InputError, match=rf"{name}: .* 100,000 columns.*transpose"):
        read(tmp_path / name, text)


@pytest.mark.parametrize("width", [11, 31], ids=["counted", "by its footer alone"])
def test_parquet_is_refused_too_and_the_limit_itself_is_allowed(tmp_path, monkeypatch, width):
    monkeypatch.setattr(sheet, "MAX_COLUMNS", 10)
    table = pa.table({name: [1] for name in NAMES[:width]})
    pyarrow.parquet.write_table(table, tmp_path / "wide.parquet")
    with pytest.raises(InputError, match="of 10 columns"):
        read(tmp_path / "wide.parquet")
    pyarrow.parquet.write_table(table.select(range(10)), tmp_path / "full.parquet")
    assert len(read(tmp_path / "full.parquet").names) == 10
    assert len(read(tmp_path / "full.csv", ",".join(NAMES[:10]) + "\n" + ",".join("1" * 10)).names) == 10


def test_commas_and_brackets_inside_text_count_for_nothing(tmp_path):
    text = 'a, [{"b": ' * 100_001
    quoted = text.replace('"', '""')
    assert read(tmp_path / "book.csv", f'label,text\n1,"{quoted}"\n').values("text") == [text]
    assert read(tmp_path / "book.jsonl", json_lines([{"text": text}])).values("text") == [text]


def test_ids_as_keys_are_refused_as_columns_and_read_where_they_are_nested(tmp_path):
    with pytest.raises(InputError, match="12,000 different keys"):
        read(tmp_path / "top.jsonl", json_lines({f"id{n}": 1} for n in range(12_000)))
    table = read(tmp_path / "nested.jsonl", json_lines({"label": n, "more": {f"id{n}": "x"}} for n in range(12_000)))
    assert table.numbers("label").tolist() == list(range(12_000))
    assert table.values("more")[7] == {"id7": "x"}


def test_very_deep_json_is_refused_at_its_line(tmp_path):
    with pytest.raises(InputError, match=r"deep\.jsonl:2: .* 100 levels"):
        read(tmp_path / "deep.jsonl", '{"x": []}\n{"x": ' + "[" * 100_000 + "]" * 100_000 + "}\n")
