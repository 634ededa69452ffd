import re
import zipfile
from datetime import date, datetime

import numpy as np
import openpyxl
import pytest

from orchestrator.config.data import DataConfig
from orchestrator.data.tables import Conventions, read_table, sheet
from orchestrator.errors import InputError

ROWS = [["size", "city", "label"], [1.234, "Bern", 0], [None, "Oslo", 1], [7, "Oslo", 1]]


@pytest.fixture(params=["whole", "in pieces"])
def read(request, tmp_path, monkeypatch):
    if request.param == "in pieces":
        monkeypatch.setattr(sheet, "SHEET_BYTES", 7)

    def read(sheets, merged=(), hidden=(), xml=None, trained=None, **settings):
        book, path = openpyxl.Workbook(), tmp_path / "t.xlsx"
        book.remove(book.active)
        for name, rows in (sheets if isinstance(sheets, dict) else {"Data": sheets}).items():
            page = book.create_sheet(name)
            page.sheet_state = "hidden" if name in hidden else "visible"
            for row in rows:
                page.append(row)
        for cells in merged:
            page.merge_cells(cells)
        book.save(path)
        if xml:
            with zipfile.ZipFile(path) as archive:
                parts = {name: archive.read(name) for name in archive.namelist()}
            with zipfile.ZipFile(path, "w") as archive:
                for name, part in parts.items():
                    archive.writestr(name, re.sub(*xml, part))
        return read_table(str(path), DataConfig(target="label", **settings), ["label"], trained=trained)

    return read


def assert_is_the_table(table):
    assert table.names == ["size", "city", "label"]
    np.testing.assert_array_equal(table.numbers("size"), [1.234, np.nan, 7])
    assert table.labels("city").places_in(["Bern", "Oslo"]).tolist() == [0, 1, 1]
    assert table.labels("label").values == ["0", "1"]
    assert not table.warnings()


AS_PEOPLE_SAVE_IT = {
    "clean": {"sheets": ROWS},
    "title and margins": {"sheets": [[], [None, "label"], [], *([None, *row] for row in ROWS)], "merged": ["B2:D2"]},
    "blank and repeated rows": {"sheets": [*ROWS[:2], [], [" "], ROWS[0], *ROWS[2:]]},
    "merged down": {"sheets": [[], *([None, *row] for row in ROWS)], "merged": ["C4:C5", "D4:D5"]},
    "two header rows": {
        "sheets": [["place", None, "label"], ["size", "city"], *ROWS[1:]],
        "merged": ["A1:B1", "C1:C2"],
    },
    "other sheets": {
        "sheets": {"Empty": [], "Key": [["name", "meaning"], ["label", "sold"]], "Data": ROWS, "Old": ROWS[:2]},
        "hidden": ["Old"],
    },
    "named sheet": {"sheets": {"Old": ROWS[:2], "2024": ROWS}, "sheet": 2024},
    "a later file without that sheet": {"sheets": ROWS, "sheet": "Train", "trained": Conventions()},
    "no header": {"sheets": [["Title"], *ROWS[1:]], "columns": ROWS[0]},
    "header line": {"sheets": [["a", "b", "label"], *ROWS], "header_line": 2},
    "text for a gap": {"sheets": [*ROWS[:2], ["n/a", "Oslo", 1], ["7", "Oslo", "1"]]},
    "an error for a gap": {"sheets": [*ROWS[:2], ["#DIV/0!", "Oslo", 1], ROWS[3]]},
    "decimal comma": {"sheets": [*ROWS[:2], ["n/a", "Oslo", 1], ["7,0", "Oslo", 1]], "decimal": "comma"},
    "formula": {"sheets": [*ROWS[:3], ["=3+4", "Oslo", 1]], "xml": (rb"</f><v ?(/>|></v>)", b"</f><v>7</v>")},
    "unlabelled": {"sheets": [*ROWS, ["Source: made up"]], "unlabelled": "skip"},
}


@pytest.mark.parametrize("way", AS_PEOPLE_SAVE_IT)
def test_a_workbook_gives_the_same_table_however_it_is_laid_out(read, way):
    assert_is_the_table(read(**AS_PEOPLE_SAVE_IT[way]))


def test_numbers_kept_as_text_follow_the_decimal_mark_of_other_text(read):
    table = read([["a", "b", "c", "label"], ["1.426", "2,5", 1.426, 0], ["900", "3,5", "n/a", 1]])
    assert [table.numbers(name)[0] for name in "abc"] == [1426, 2.5, 1.426]


def test_an_opendocument_file_is_read(tmp_path):
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    rows = "".join(f"<table:table-row>{cell.format(text)}</table:table-row>" for text in ("label", "a"))
    with zipfile.ZipFile(tmp_path / "t.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        archive.writestr("content.xml", f'<table:table table:name="Data">{rows}</table:table>')
    assert read_table(str(tmp_path / "t.ods"), DataConfig(), ["label"]).values("label") == ["a"]


def test_dates_and_booleans_are_spelt_as_in_text(read):
    table = read([["day", "at", "label"], [date(2024, 2, 29), datetime(2024, 3, 1, 8, 30), True]])
    assert [table.values(name) for name in table.names] == [["2024-02-29"], ["2024-03-01 08:30:00"], ["true"]]


@pytest.mark.parametrize("xml", [None, (rb"</f><v ?(/>|></v>)", b"</f><v>0</v>")], ids=["no result", "zero"])
def test_a_formula_that_was_never_calculated_gets_a_warning(read, xml):
    (warning,) = read([*ROWS, ["=3+4", "Oslo", 1]], xml=xml).warnings()
    assert re.search("never calculated.* A5", warning)


@pytest.mark.parametrize(
    ("way", "message"),
    [
        ({"sheets": [[], *ROWS, [], ["big", "Oslo", 1]]}, "sheet 'Data', row 7: column 'size' has 'big'"),
        ({"sheets": {"A": ROWS, "B": ROWS}}, r"'A', 'B'.*data\.sheet"),
        ({"sheets": ROWS, "sheet": "Other"}, "no sheet 'Other'. It has 'Data'"),
        ({"sheets": ROWS[1:]}, r"row of data.*data\.columns"),
        ({"sheets": ROWS[1:], "columns": ["size", "label"]}, r"3 cell.*data\.columns has 2"),
        ({"sheets": []}, "is empty"),
        ({"sheets": ROWS, "xml": (b"A1:C4", b"A1:XFD1048576")}, "XFD1048576.*limit"),
    ],
)
def test_an_unusable_workbook_is_refused_with_the_cause(read, way, message):
    with pytest.raises(InputError, match=rf"t\.xlsx.*{message}"):
        read(**way).numbers("size")
