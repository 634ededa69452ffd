import csv
import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import fs

from orchestrator.config.data import DataConfig
from orchestrator.data.files import find_files
from orchestrator.data.tables import IN_FOLDERS, delimited, read_pieces, read_schema, sheet
from orchestrator.errors import InputError
from orchestrator.storage.buckets import Bucket
from orchestrator.storage.paths import StoragePath

ROWS = [{"n": str(n), "text": f'row "{n}",\r\nof é and 5" nails'} for n in range(200)]


def as_csv(rows):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode()


def as_json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def as_json_array(rows):
    return json.dumps(rows, ensure_ascii=False, indent=1).encode()


def as_parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO(), row_group_size=150)
    return file.getvalue()


WRITERS = {"t.csv": as_csv, "t.jsonl": as_json_lines, "t.json": as_json_array, "t.parquet": as_parquet}


@pytest.fixture
def pieces(tmp_path, monkeypatch):
    def pieces(name, content, size=500, **data):
        monkeypatch.setattr(sheet, "SHEET_BYTES", size)
        (path := tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
        return read_pieces(find_files(str(path), IN_FOLDERS)[0], str(path), DataConfig(**data), ["text"])

    return pieces


def column(tables, name):
    return [value for table in tables for value in table.values(name)]


@pytest.mark.parametrize("compression", ["", ".gz"])
@pytest.mark.parametrize("name", WRITERS)
def test_a_file_comes_in_small_pieces_that_hold_its_rows_in_order(pieces, name, compression):
    tables = list(pieces(name + compression, WRITERS[name](ROWS)))
    assert all(0 < len(table) < 20 for table in tables)
    assert [row for table in tables for row in table.as_arrow().to_pylist()] == ROWS


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("t.csv", "t.csv:400:"),
        ("t.jsonl", "t.jsonl:200:"),
        ("t.json", "t.json:798:"),
        ("t.parquet", "t.parquet, row 200:"),
    ],
)
def test_a_row_of_a_late_piece_is_placed_in_the_whole_file(pieces, name, place):
    *_, last = pieces(name, WRITERS[name](ROWS))
    assert place in str(last.error("text", len(last) - 1, "is odd"))


@pytest.mark.parametrize("name", WRITERS)
def test_a_cell_may_be_far_longer_than_a_piece(pieces, name):
    rows = [*ROWS[:3], {"n": "long", "text": 'a "line"\n' * 250_000}, *ROWS[:3]]
    assert column(pieces(name, WRITERS[name](rows), size=1 << 18), "text") == [row["text"] for row in rows]


@settings(max_examples=60)
@given(st.lists(st.sampled_from(['5" x', '""', '"a""\n,"""', '"\r\n"', '"\r"', 'é""', ' "'])), st.integers(1, 30))
def test_wherever_a_csv_is_cut_its_cells_are_those_of_the_csv_module(pieces, cells, size):
    text = "n,text\r\n" + "".join(f"1,{cell}\r\n" for cell in cells)
    expected = [row["text"] for row in csv.DictReader(io.StringIO(text, newline=""))]
    assert column(pieces("t.csv", text.encode(), size, delimiter=","), "text") == expected


@settings(max_examples=60)
@given(st.lists(st.tuples(*[st.text('a "\\,\t\n').map("{}x".format)] * 2), min_size=1), st.sampled_from(",\t"))
def test_no_dialect_is_seen_in_what_the_csv_module_writes(pieces, rows, delimiter):
    rows = [("two\nlines", "row"), *((first, second[::-1]) for first, second in rows)]
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([("text", "other"), *rows])
    tables = list(pieces("t.csv", text.getvalue().encode(), 40))
    assert list(zip(column(tables, "text"), column(tables, "other"), strict=True)) == rows


def test_a_wide_encoding_may_be_cut_inside_a_character(pieces):
    tables = pieces("t.csv", as_csv(ROWS).decode().encode("utf-16"), size=101, encoding="utf-16")
    assert column(tables, "text") == [row["text"] for row in ROWS]


def test_a_bad_byte_in_a_late_piece_is_placed(pieces):
    with pytest.raises(InputError, match=r"t\.jsonl:201: .*UTF-8"):
        list(pieces("t.jsonl", as_json_lines(ROWS) + b'{"text": "\xe9"}\n'))


def test_a_stray_quote_is_refused_before_the_rest_of_the_file_is_held(pieces, monkeypatch):
    monkeypatch.setattr(delimited, "MAX_ROW_BYTES", 1000)
    with pytest.raises(InputError, match=r"t\.csv:3: a quote opens"):
        list(pieces("t.csv", b'n,text\n1,a\n2,"b\n' + b"3,c\n" * 1000 + b'4,d"\n'))


def test_a_late_piece_settles_the_decimal_mark_of_the_first(pieces):
    first, *_ = pieces("t.csv", b"x,text\n" + b"1.234,a\n" * 200 + b'"1.234,5",a\n')
    assert set(first.numbers("x")) == {1234}


def test_a_column_cannot_change_its_decimal_mark_between_pieces(pieces):
    with pytest.raises(InputError, match=r"t\.csv:302: column 'x' has '2\.5'.*decimal comma"):
        [table.numbers("x") for table in pieces("t.csv", b"x;text\n1,5;a\n" + b"1;a\n" * 299 + b"2.5;a\n" * 300)]


def test_a_key_that_whole_pieces_lack_is_empty_there(pieces):
    rows = [*ROWS[:50], {"text": "a", "rare": 7}, *ROWS[:50]]
    assert column(pieces("t.jsonl", as_json_lines(rows)), "rare") == [row.get("rare") for row in rows]
    with pytest.raises(InputError, match="has no column 'never'"):
        column(pieces("t.jsonl", as_json_lines(rows)), "never")


@pytest.mark.parametrize("odd", [{"n": "seven"}, {"day": "2024-01-01"}, {"chat": [{"content": "2024-01-01"}]}])
def test_nested_values_stay_as_written_whatever_else_their_piece_holds(pieces, odd):
    rows = [{"n": 1, "ids": [1, 2], "chat": [{"content": "hello"}]}] * 30
    rows[20] = rows[20] | odd
    for size in (10, 500):
        for name in ("n", "ids", "chat"):
            assert column(pieces("t.jsonl", as_json_lines(rows), size), name) == [row[name] for row in rows]


def test_pieces_of_differing_columns_and_types_get_one_schema(tmp_path, monkeypatch):
    monkeypatch.setattr(sheet, "SHEET_BYTES", 10)
    (tmp_path / "1.jsonl").write_bytes(as_json_lines([{"x": 1, "y": 1}, {"x": 1.5, "y": 2, "z": [1]}]))
    (tmp_path / "2.csv").write_text("Y\nthree\n")
    where = (find_files(str(tmp_path), IN_FOLDERS)[0], str(tmp_path), DataConfig(), ["y"])
    joined = pa.concat_tables(table.as_arrow(read_schema(*where)) for table in read_pieces(*where))
    assert joined.to_pydict() == {"x": [1, 1.5, None], "y": ["1", "2", "three"], "z": [None, [1], None]}


def test_a_file_in_a_bucket_is_named_without_the_options_of_its_uri(tmp_path, monkeypatch):
    """Runs store these names, in what they say about their data."""
    monkeypatch.setattr(
        "orchestrator.storage.paths.filesystem_of", lambda _: fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    )
    (tmp_path / "bucket").mkdir()
    (tmp_path / "bucket/t.csv").write_text("text\na\n")
    file = StoragePath("bucket/t.csv", Bucket("s3", "bucket", "region=somewhere"))
    (piece,) = read_pieces([file], str(file), DataConfig(), ["text"])
    assert str(piece.error("text", 0, "is odd")).startswith("bucket/t.csv:2:")
