import re

import pytest

from orchestrator.config.data import DataConfig
from orchestrator.data.tables import Conventions, read_table, sheet
from orchestrator.errors import InputError

GERMAN = "km;share;label\n7.250;0,5;Köln\n900;0,25;Bern\n"
ENGLISH = 'km,share,label\n"7,250",0.5,Köln\n900,0.25,Bern\n'
WHOLE = "km;share;label\n7250;1;Köln\n"


@pytest.fixture(params=["whole", "in pieces"])
def later(request, tmp_path, monkeypatch):
    """A file as it is read after training on another, with the conventions stored as JSON in between."""
    if request.param == "in pieces":
        monkeypatch.setattr(sheet, "SHEET_BYTES", 7)

    def read(name, content, data, trained=None):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(str(tmp_path / name), data, ["km", "label"], trained=trained)

    def later(training, content, name="new.csv", **settings):
        table = read("train.csv", training, data := DataConfig(**settings))
        numbers = [column for column in table.names if column != "label"]
        for column in numbers:
            table.numbers(column)
        return read(name, content, data, Conventions.model_validate_json(table.conventions(numbers).model_dump_json()))

    return later


@pytest.mark.parametrize(
    ("training", "content", "km"),
    [
        (GERMAN, "km;share;version\n8.500;1;2.1\n", 8500),
        (GERMAN, "KM;share\n8.500;1\n", 8500),
        (GERMAN, "km\n8.500\n", 8500),
        (GERMAN, "km\n8,5\n", 8.5),
        (GERMAN, "km;share\n8,500;1\n", 8.5),
        (GERMAN, "km\tshare\n8.500\t0,5\n", 8500),
        (GERMAN, "km,share\n8500.5,0.5\n", 8500.5),
        (GERMAN.replace("7.250", "7250"), "km;share\n8.500;1\n", 8500),
        (ENGLISH, 'km,share,note\n"8,500",1,"2,1"\n', 8500),
        (ENGLISH, "km;share\n8,5;0,5\n", 8.5),
        (WHOLE, "km;share\n8.500;0,5\n", 8500),
    ],
)
def test_a_number_is_read_as_in_training_unless_it_is_plainly_written_another_way(later, training, content, km):
    table = later(training, content)
    assert (table.numbers("km").tolist(), table.warnings()) == ([km], [])


@pytest.mark.parametrize(
    ("training", "content", "km"),
    [
        (GERMAN, "km;share\n8.500;0.5\n", 8.5),
        (GERMAN, "km;share\n8.500;1\n2.1;1\n", 8.5),
        (GERMAN, "km,share\n8.500,1\n", 8500),
        (ENGLISH, "km;share\n8.500;0,5\n", 8500),
        (WHOLE, "km;share;version\n8.500;1;2.1\n", 8.5),
    ],
)
def test_a_number_on_which_the_file_and_training_disagree_is_named(later, training, content, km):
    table = later(training, content)
    assert table.numbers("km")[0] == km
    (warning,) = table.warnings()
    assert re.search(rf"new\.csv:2: column 'km' has 8\.500, .* as {km}:.*data\.decimal", warning)


def test_a_number_that_neither_file_decides_is_refused(later):
    with pytest.raises(InputError, match="two ways"):
        later(WHOLE, "km\n8.500\n").numbers("km")


def test_each_column_keeps_its_own_mark(later):
    table = later("km;share;label\n1.5;0,5;a\n", "km;share\n8.500;0,5\n")
    assert (table.numbers("km").tolist(), table.warnings()) == ([8.5], [])


def test_a_number_of_json_has_a_decimal_point(later):
    table = later(GERMAN, '{"km": 8.125}\n{"km": "NA"}\n', "new.jsonl")
    assert (table.numbers("km")[0], table.warnings()) == (8.125, [])


@pytest.mark.parametrize(
    ("first", "second"), [("cp1252", "utf-8"), ("cp1252", "cp1252"), ("utf-16", "utf-8-sig"), ("utf-8", "utf-16")]
)
def test_an_encoding_that_is_plain_to_see_holds(later, first, second):
    table = later(GERMAN.encode(first), GERMAN.encode(second), encoding=first)
    assert (table.values("label"), table.warnings()) == (["Köln", "Bern"], [])


def test_text_that_training_garbled_is_garbled_alike_with_a_warning(later):
    table = later(GERMAN, GERMAN, encoding="latin-1")
    assert table.values("label")[0] == "Köln".encode().decode("latin-1")
    assert "data.encoding" in table.warnings()[0]


def test_a_set_delimiter_and_header_line_yield_to_a_file_that_has_others(later):
    table = later("Trips\n\n" + GERMAN, "km,share\n8500,0.5\n", delimiter=";", header_line=3)
    assert table.numbers("km").tolist() == [8500]


@pytest.mark.parametrize(
    ("first", "content", "text"),
    [
        ('"One', 'km\tlabel\n1\t"all"\n', '"all"'),
        ('"One', 'label\n"all"\n', '"all"'),
        ('"One', 'km\tlabel\n1\t"say ""no"""\n', 'say "no"'),
        ('"One', 'km,label\n1,"all"\n', "all"),
        ('"One"', 'km\tlabel\n1\t"all"\n', "all"),
        ("One", "label\nyes, all\n", "yes, all"),
    ],
)
def test_quotes_and_commas_are_text_where_they_were_in_training(later, first, content, text):
    assert later(f"km\tlabel\n1\t{first}\n", content).values("label") == [text]
