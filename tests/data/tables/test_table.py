import gzip
import io
import json
import lzma
import re
import zipfile
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orchestrator.config.data import DataConfig
from orchestrator.data.tables import read_table, sheet
from orchestrator.errors import InputError

CLEAN = "size,city,label\n1234.5,São Paulo,0\n-2.25,Bern,1\n,Bern,1\n"
JSON_LINES = (
    '{"size": 1234.5, "city": "São Paulo", "label": 0}\n'
    '{"size": -2.25, "city": "Bern", "label": 1}\n'
    '{"size": null, "city": "Bern", "label": 1}\n'
)
JSON_ARRAY = json.dumps([json.loads(line) for line in JSON_LINES.splitlines()], indent=2)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def parquet(**columns):
    clean = {"size": [1234.5, -2.25, None], "city": ["São Paulo", "Bern", "Bern"], "label": [0, 1, 1]}
    pq.write_table(pa.table(clean | columns), file := io.BytesIO())
    return file.getvalue()


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


def assert_is_the_clean_table(table):
    assert [name.lower() for name in table.names] == ["size", "city", "label"]
    assert [table.holds_numbers(name) for name in table.names] == [True, False, True]
    np.testing.assert_array_equal(table.numbers("size"), [1234.5, -2.25, np.nan])
    assert table.labels("city").places_in(["Bern", "São Paulo"]).tolist() == [1, 0, 0]
    assert table.labels("label").places_in(["0", "1"]).tolist() == [0, 1, 1]


@pytest.fixture(params=["whole", "in pieces"])
def read(request, tmp_path, monkeypatch):
    """In pieces, about every row is a sheet of its own, and is parked on disk."""
    if request.param == "in pieces":
        monkeypatch.setattr(sheet, "SHEET_BYTES", 7)

    def read(content, name="t.csv", **settings):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        parking = scratch if request.param == "in pieces" else None
        return read_table(str(tmp_path / name), DataConfig(**settings), ["label"], parking)

    with (tmp_path / "scratch").open("w+b") as scratch:
        yield read


AS_PEOPLE_SAVE_IT = {
    "clean": CLEAN,
    "semicolons and decimal commas": GERMAN,
    "points between thousands": GERMAN.replace("1234", "1.234"),
    "spaces between thousands": GERMAN.replace("1234", "1\N{NARROW NO-BREAK SPACE}234"),
    "commas between thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "quoted decimal commas": CLEAN.replace("1234.5", '"1234,5"').replace("-2.25", '"-2,25"'),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "byte order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n  \n"),
    "rows of separators": ",,\n" + CLEAN.replace("\n", "\n,,\n,\n"),
    "title": "Cities; by size, label and more\n\n" + CLEAN,
    "title with the target's name": "Target,label,\n" + CLEAN,
    "sep line": "sep=;\n" + GERMAN,
    "capitals": CLEAN.replace("label", "Label").replace("size", "SIZE"),
    "padding": CLEAN.replace(",", " ,  "),
    "separator after each line": CLEAN.replace("\n", ",\n"),
    "separator after the header alone": CLEAN.replace("label", "label,"),
    "separator after the rows alone": CLEAN.replace("\n", ",\n").replace("label,", "label"),
    "empty first column": re.sub("(?m)^(?=.)", ",", CLEAN),
    "pandas index": ",size,city,label\n0,1234.5,São Paulo,0\n1,-2.25,Bern,1\n2,,Bern,1\n",
    "pandas index, reread": "Unnamed: 0,size,city,label\n0,1234.5,São Paulo,0\n1,-2.25,Bern,1\n2,,Bern,1\n",
    "labels as floats": CLEAN.replace(",0\n", ",0.0\n").replace(",1\n", ",1.000000000000000000e+00\n", 1),
    "typographic minus": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "invisible differences": CLEAN.replace("ão ", "a\N{COMBINING TILDE}o\N{NO-BREAK SPACE}"),
    "spaces of no width": CLEAN.replace("Bern", "Bern\u200b", 1).replace("label", "\u200elabel"),
    "spaces before quotes": 'size, "city", "label"\n1234.5, "São Paulo", "0"\n-2.25,  "Bern" , 1\n, "Bern", "1"\n',
    "joined files": CLEAN.replace("\n-", "\n\ufeffsize,city,Label\n-"),
    "Markdown": "|size|city|label|\n|---:|:---|---|\n" + re.sub(r"(?m)^(.+)$", r"|\1|", CLEAN[16:]).replace(",", " | "),
    "in a fence": f"```csv\n{CLEAN}```\n",
    "count of rows": CLEAN + "(3 rows)\n",
    "DOS end of file": CLEAN + "\x1a",
    "aligned": '  size  city  label\n1234.5  "São Paulo"  0 \n -2.25  Bern      1\n    NA  Bern      1\n',
    "NumPy header": '# size city label\n1.2345e+03 "São Paulo" 0\n-2.25 Bern 1\nnan Bern 1\n',
    "dollars": CLEAN.replace("1234.5", '"$1,234.50"').replace("-2.25", "-$2.25"),
    "euros": GERMAN.replace("1234,5", "1.234,5\N{NO-BREAK SPACE}€").replace("2,25", "2,25 €"),
    "reais": GERMAN.replace("1234", "R$ 1.234").replace("-2", "R$ -2"),
    "a loss in brackets": CLEAN.replace("-2.25", "($2.25)"),
    "a minus at the end": CLEAN.replace("-2.25", "2.25-"),
    **{word: CLEAN.replace("\n,", f"\n{word},") for word in ["NA", "NaN", "#N/A", "null", "None", "?", "-"]},
}


@pytest.mark.parametrize("form", AS_PEOPLE_SAVE_IT)
def test_a_csv_as_people_save_it_gives_the_clean_table(read, form):
    assert_is_the_clean_table(read(AS_PEOPLE_SAVE_IT[form]))


OTHER_FORMATS = {
    "T.CSV.GZ": gzip.compress(CLEAN.encode()),
    "t.txt": CLEAN,
    "t.jsonl": JSON_LINES,
    "windows.jsonl": "\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n"),
    "mixed-types.jsonl": JSON_LINES.replace("null", '"NA"').replace("-2.25", '"-2.25"'),
    "absent-key.jsonl": JSON_LINES.replace('"size": null, ', ""),
    "array.json": JSON_ARRAY.replace("\n", "\r\n"),
    "one-line.json": json.dumps(json.loads(JSON_ARRAY)),
    "indented.jsonl": "\n".join(json.dumps(row, indent=1) for row in json.loads(JSON_ARRAY)),
    "keys-in-two-cases.jsonl": JSON_LINES.replace('"size": -', '"Size ": -'),
    "t.parquet": parquet(),
    "pandas.parquet": parquet(
        size=[1234.5, -2.25, np.nan],
        city=pa.array(["São Paulo", "Bern", "Bern"]).dictionary_encode(),
        label=[0.0, 1.0, 1.0],
        __index_level_0__=[7, 8, 9],
    ),
    "decimals.parquet": parquet(size=[Decimal("1234.5"), Decimal("-2.25"), None]),
}


@pytest.mark.parametrize("name", OTHER_FORMATS)
def test_other_formats_give_the_clean_table(read, name):
    assert_is_the_clean_table(read(OTHER_FORMATS[name], name))


@pytest.mark.parametrize(
    ("content", "message", "setting"),
    [
        (CLEAN.encode("cp1252"), r"t\.csv:2: .*UTF-8.*data\.encoding", {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16-le"), r"not UTF-8.*data\.encoding", {"encoding": "utf-16"}),
        (CLEAN.replace("São Paulo", '"São Paulo"').replace(",", " "), r"data\.delimiter", {"delimiter": " "}),
        ("note\n" * 200 + CLEAN, r"data\.header_line", {"header_line": 201}),
        (CLEAN.replace("\n,", "\nunknown,"), r"t\.csv:4: .*data\.missing", {"missing": "unknown"}),
    ],
    ids=["cp1252", "utf-16 with no mark", "spaces", "long preamble", "own word for missing"],
)
def test_a_refusal_names_the_setting_that_then_reads_the_file(read, content, message, setting):
    with pytest.raises(InputError, match=message):
        read(content).numbers("size")
    assert_is_the_clean_table(read(content, **setting))


@pytest.mark.parametrize(
    ("content", "with_point", "with_comma"),
    [
        ("x;label\n7;a\n1,234;b\n", 1234, 1.234),
        ("x;label\n7;a\n1.234;b\n", 1.234, 1234),
        ('x,label\n7,a\n"1,234",b\n', 1234, 1.234),
        ('x,y,label\n7,"1,5",a\n1.234,2,b\n', 1.234, 1234),
        ("x;y;z;label\n7;1,5;1.5;a\n1,234;2;2;b\n", 1234, 1.234),
    ],
)
def test_a_number_that_could_be_read_two_ways_needs_data_decimal(read, content, with_point, with_comma):
    with pytest.raises(InputError, match=r"t\.csv:3: column 'x' has 1.234, .* two ways.*data\.decimal"):
        read(content).numbers("x")
    assert read(content, decimal="point").numbers("x")[1] == with_point
    assert read(content, decimal=",").numbers("x")[1] == with_comma


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("x,label\n1.234,a\n", 1.234),
        ("x;label\n1,234;a\n0,125;b\n", 1.234),
        ("x;label\n1,234;a\n1,000,000;b\n", 1234),
        ("x;y;label\n1.234;2,5;a\n", 1234),
        ("x;y;label\n1.234;2.5;a\n", 1.234),
    ],
)
def test_the_rest_of_the_file_settles_a_doubtful_number(read, content, expected):
    assert read(content).numbers("x")[0] == expected


PACKED = {
    "t.csv.xz": lzma.compress(CLEAN.encode()),
    "t.parquet.xz": lzma.compress(parquet()),
    "t.csv.zip": zipped({"t.csv": CLEAN}),
    "mac.zip": zipped({"d/": "", "d/t.jsonl": JSON_LINES, "d/README.md": "a", "__MACOSX/d/._t.jsonl": "a"}),
    "parquet.zip": zipped({"t.parquet": parquet()}),
    "little-endian.txt": ("\ufeff" + CLEAN).encode("utf-16-le"),
    "big-endian.txt": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "formula error.csv": CLEAN.replace("\n,", "\n#DIV/0!,"),
    "full width.csv": CLEAN.replace("2.25", "\uff12\uff0e\uff12\uff15"),
    "null.csv": CLEAN.replace("\n,", "\nNuLL,"),
}


@pytest.mark.parametrize("name", PACKED)
def test_archives_marked_utf16_and_odd_cells_need_no_setting(read, name):
    assert_is_the_clean_table(read(PACKED[name], name))


def test_a_rarer_spelling_of_missing_does_not_turn_labels_into_numbers(read):
    assert not read("x,label\nNONE,a\nNONE,b\n1,a\n").holds_numbers("x")


def test_a_folder_gives_its_archives_only_if_it_has_nothing_else(tmp_path):
    (tmp_path / "t.csv.zip").write_bytes(PACKED["t.csv.zip"])
    assert len(read_table(str(tmp_path), DataConfig(), ["label"])) == 3
    (tmp_path / "t.csv").write_text(CLEAN)
    assert read_table(str(tmp_path), DataConfig(), ["label"]).paths == [str(tmp_path / "t.csv")]


@pytest.mark.parametrize(
    ("name", "content", "settings", "kept"),
    [
        ("t.csv", "x,label\n1,\n2,?\n3,NA\n4,a\n", {}, [2, 4]),
        ("t.csv", "x,label\n1,?\n2,0.5\n3,NuLL\n4,7\n", {}, [2, 4]),
        ("t.csv", "x,label\n1,-9.0\n2,0.5\n3,\n4,7\n", {"missing": [-9]}, [2, 4]),
        ("t.jsonl", '{"x": 1}\n{"x": 2, "label": 1}\n{"x": 3, "label": null}\n{"x": 4, "label": "a"}\n', {}, [2, 4]),
    ],
)
def test_unlabelled_rows_are_skipped_and_the_others_keep_their_lines(read, name, content, settings, kept):
    table = read(content, name, target="label", unlabelled="skip", **settings)
    assert table.numbers("x").tolist() == kept
    assert "2 row(s) without a target are left out" in table.notes()
    assert table.place(1).endswith(f":{content.count(chr(10))}")


FAULTS = {
    "oops,b": r":7: column 'x' has 'oops'.*plain number",
    "3 kg,b": r":7: column 'x' has '3 kg'",
    "(-3),b": r":7: column 'x' has '\(-3\)'",
    '"2,5",b': r":7: column 'x' has '2,5'",
    "-inf,b": r":7: column 'x' has -inf",
    "1e39,b": r":7: column 'x' has 1e39.*too large",
    "3": r":7: .* 1 cell.* line 2 has 2",
    "3,5,b": r":7: .* 3 cell",
    '3,"b': r":7: a quote opens",
    "x,b": r":7: column 'x' has 'x'",
    "x,label\noops,b": r":8: column 'x' has 'oops'",
    "(2 rows)\noops,b": r":8: column 'x' has 'oops'",
}


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("row", FAULTS)
def test_a_fault_is_named_by_the_line_that_an_editor_shows(read, row, line_end):
    content = f'Title\nx,label\n1.5,"two\nlines"\n\n,\n{row}\n4.5,c\n'.replace("\n", line_end)
    with pytest.raises(InputError, match=FAULTS[row]):
        read(content).numbers("x")


UNREADABLE = {
    "empty.csv": ("", "is empty"),
    "header.csv": ("size,label\n", "has no rows"),
    "twice.csv": ("size,size,label\n1,2,a\n", ":1: two columns.*'size'"),
    "unnamed.csv": ("size,label\n1,5,a\n", "column 3 .* no name"),
    "headless.csv": ("1,a\n2,b\n", "column names"),
    "typo.csv": ("sise,label\n1,a\n", r"Did you mean sise\?"),
    "two-cases.csv": ("Size,SIZE,label\n1,2,a\n", "could be Size or SIZE"),
    "cut.csv.gz": (gzip.compress(CLEAN.encode())[:30], "cannot be read"),
    "book.xlsx": (b"PK", "as a workbook"),
    "book.numbers": (b"PK", "as CSV"),
    "cut.csv.xz": (lzma.compress(CLEAN.encode())[:40], "cannot be read"),
    "cut.zip": (zipped({"t.csv": CLEAN})[:40], "cannot be read"),
    "two.zip": (zipped({"a.csv": CLEAN, "b.csv": CLEAN}), "2 files: a.csv, b.csv"),
    "cut.parquet": (parquet()[:99], "cannot be read"),
    "lists.parquet": (parquet(size=[[1], [2], []]), "column 'size' holds list"),
    "infinite.parquet": (parquet(size=[1, np.inf, 2]), ", row 2: column 'size' has inf"),
    "cut.jsonl": (JSON_LINES[:-5], ":3: this is not JSON"),
    "lists.json": ("[1, 2]", ":1: .*not an object"),
    "cut.json": (JSON_ARRAY[:-2], ":16: .*last bracket"),
    "broken.json": (JSON_ARRAY.replace("-2.25", "oops"), ":8: this is not JSON"),
    "text.json": (JSON_ARRAY.replace("-2.25", '"big"'), ":7: column 'size' has 'big'"),
    "two.json": (JSON_ARRAY + "\n" + JSON_ARRAY, ":18: .*more after"),
    "half.jsonl": (JSON_LINES.replace("Bern", r"\ud83d"), ":2: .*half of"),
    "zero.csv": (CLEAN.replace("Bern", "Bern\0"), ":3: .*zero byte"),
    "r.csv": ('"size","label"\n"1",2,"a"\n', "as R writes them"),
    "twice.jsonl": ('{"size": 1, "size": 2}', ":1: .*'size' .*twice"),
    "text.jsonl": ("\n" + JSON_LINES.replace("-2.25", '"big"'), ":3: column 'size' has 'big'"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_an_unusable_file_is_named_with_the_cause(read, name):
    content, cause = UNREADABLE[name]
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        read(content, name).numbers("size")


def test_amounts_with_a_unit_are_numbers(read):
    table = read('price,share,label\n₹5,10%,a\n"₹1,23,456.5",-12.5 %,b\n7,0,c\n')
    assert table.holds_numbers("price") and table.holds_numbers("share")
    assert table.numbers("price").tolist() == [5, 123456.5, 7]
    assert table.numbers("share").tolist() == [0.1, -0.125, 0]


@pytest.mark.parametrize(("first", "second"), [("$5", "€6"), ("$5", "R$6"), ("5%", "6"), ("$5", "6%")])
def test_a_column_has_one_unit(read, first, second):
    with pytest.raises(InputError, match=rf":3: column 'x' has {re.escape(second)}, but .* one unit"):
        read(f"x,label\n{first},a\n{second},b\n").numbers("x")


def test_numbers_in_brackets_alone_are_labels(read):
    assert not read("x,label\n(1),a\n(2),b\n").holds_numbers("x")


QUOTES = {
    "a quotation opens a cell": ('label,text\na,"Great" film\nb,"a,b"\n', ['"Great" film', "a,b"]),
    "quotes not doubled": ('label,text\na,"He said "no" twice"', ['"He said "no" twice"']),
    "backslashes": ('label,text\na,"say \\"no\\", \\"a,\\""\nb,"C:\\"\n', ['say "no", "a,"', "C:\\"]),
    "TSV without quoting": ('text\tlabel\n"One\ta\nok\tb\nend"\ta\n"all"\tb\n', ['"One', "ok", 'end"', '"all"']),
    "TSV with quoting": ('label\ttext\na\t"if x:\n\ty"\nb\t"a ""b"""\n', ["if x:\n\ty", 'a "b"']),
    "padded": (
        'label, text\na, "x, ""y""\nz"\nb, "Great" film\nc, 5" nail\n',
        ['x, "y"\nz', ' "Great" film', ' 5" nail'],
    ),
    "a last backslash": ('label,text\na,"5\\""\nb,c\n', ['5"', "c"]),
    "not padded": ('label,text\na, "x"\n', [' "x"']),
}


@pytest.mark.parametrize("form", QUOTES)
def test_quotes_lose_no_text_and_swallow_no_rows(read, form):
    content, expected = QUOTES[form]
    assert read(content).values("text") == expected


def test_a_row_like_a_header_of_numbers_is_data(read):
    assert len(read("0,1\n0,1\n1,0\n")) == 2


def test_keys_in_two_cases_stay_apart_where_a_row_has_both(read):
    table = read('{"a": 1, "A": 2, "label": 0}\n', "t.jsonl")
    assert (table.numbers("a").tolist(), table.numbers("A").tolist()) == ([1], [2])


def test_a_header_that_numpy_made_a_comment_still_names_its_first_column(read):
    assert read("# label,x\n1,2\n").numbers("label").tolist() == [1]


def test_data_missing_replaces_the_usual_spellings(read):
    content = "x,label\n-999.0,NA\n1,none\n"
    assert read(content).labels("label").values == [None, "none"]
    table = read(content, missing=[-999])
    assert table.labels("label").values == ["NA", "none"]
    np.testing.assert_array_equal(table.numbers("x"), [np.nan, 1])


def test_labels_sort_by_value_and_keep_their_first_spelling(read):
    table = read("flag,label\nTRUE,10\nfalse,9\nTrue,007\nFALSE,9.0\n")
    assert table.labels("flag").values == ["false", "TRUE"]
    assert table.labels("label").values == ["007", "9", "10"]


def test_files_of_any_format_and_column_order_join_in_path_order(tmp_path):
    (tmp_path / "2.jsonl").write_text("".join(JSON_LINES.splitlines(keepends=True)[1:]), "utf-8")
    (tmp_path / "1b.csv").write_text("Label;City;Size\n")
    (tmp_path / "1.csv").write_text("size;city;Label\n1234,5;São Paulo;0\n", "utf-8")
    table = read_table(str(tmp_path), DataConfig(), ["label"])
    assert_is_the_clean_table(table)
    assert str(table.error("label", 2, "is odd")) == f"{tmp_path}/2.jsonl:2: column 'label' is odd"


def test_a_column_that_only_a_later_file_has_is_not_lost(tmp_path):
    (tmp_path / "1.csv").write_text("x,label\n1,a\n")
    (tmp_path / "2.csv").write_text("x,y,label\n1,2,a\n")
    table = read_table(str(tmp_path), DataConfig(), ["label"])
    with pytest.raises(InputError, match=r"1\.csv has no column 'y'"):
        [table.numbers(name) for name in table.names if name != "label"]


def test_a_partitioned_table_gets_its_columns_back_from_the_folders(tmp_path):
    pq.write_to_dataset(pq.read_table(io.BytesIO(parquet())), tmp_path / "run=1", partition_cols=["label"])
    assert_is_the_clean_table(read_table(str(tmp_path / "run=1"), DataConfig(), ["label"]))


def test_the_notes_say_what_was_decided(read):
    table = read("Cities\n" + GERMAN)
    table.numbers("size")
    delimiter, header, decimal = table.notes()
    assert "semicolon" in delimiter and "line 2" in header and "decimal comma" in decimal
