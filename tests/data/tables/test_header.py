import pytest

from orchestrator.config.data import DataConfig
from orchestrator.data.tables import Conventions, read_table
from orchestrator.errors import InputError

ADULT = "39, State-gov, 77516, 0, <=50K\n50, ?, 83311, 0, >50K\n?, Private, 215646, 14084, <=50K\n"
COLUMNS = ["age", "work", "weight", "gain", "income"]


@pytest.fixture
def read(tmp_path):
    def read(content, expected=None, trained=None, **settings):
        (tmp_path / "t.data").write_text(content)
        data = DataConfig(**{"target": "income", **settings})
        return read_table(str(tmp_path / "t.data"), data, expected or [data.target], trained=trained)

    return read


@pytest.mark.parametrize(
    "content",
    [
        ADULT,
        "|1x3 Cross validator\n" + ADULT,
        "sep=,\n" + ADULT,
        ADULT.replace(", ", "\t"),
        ADULT.replace(", ", "   "),
        ADULT.replace(", ", ";").replace("\n", ";\n"),
        ADULT.replace("State-gov", '"State, gov"'),
        "Title\nAge,work,weight,gain,income\n" + ADULT,
    ],
    ids=["padded", "title", "sep", "tabs", "aligned", "ends in a delimiter", "quotes", "has the header after all"],
)
def test_given_names_keep_every_row(read, content):
    table = read(content, columns=COLUMNS)
    assert [name.lower() for name in table.names] == COLUMNS
    assert table.numbers("weight").tolist() == [77516, 83311, 215646]
    assert table.labels("income").places_in(["<=50K", ">50K"]).tolist() == [0, 1, 0]


def test_a_value_that_is_also_a_given_name_is_no_header(read):
    table = read("ham\tYes, later\nspam\tWin, now\n", columns="spam,text", target="spam")
    assert table.values("text") == ["Yes, later", "Win, now"]


def test_only_a_file_to_predict_for_may_lack_the_target(read):
    settings = {"columns": ["income", "age", "gain"], "trained": Conventions(delimiter=",")}
    assert read("39,7\n50,8\n", ["age", "gain"], **settings).numbers("age").tolist() == [39, 50]
    with pytest.raises(InputError, match=r"t\.data:1: .* 2 cell.*data\.columns has 3"):
        read("39,7\n50,8\n", **settings)


@pytest.mark.parametrize(("content", "line"), [("39, State-gov\n" + ADULT, 1), (ADULT + "1,2,3,4,5,6\n", 4)])
def test_a_broken_row_is_refused_even_if_it_is_the_first(read, content, line):
    with pytest.raises(InputError, match=rf"t\.data:{line}: this row has"):
        read(content, columns=COLUMNS)


@pytest.mark.parametrize("target", ["income", "<=50K", "39"])
def test_a_row_of_data_is_not_taken_for_the_header(read, target):
    with pytest.raises(InputError, match=r"t\.data:1: .*row of data.*5 column names in data\.columns"):
        read(ADULT, target=target)


@pytest.mark.parametrize(
    ("content", "target"), [("5.1,3.5,0.2,setosa\n4.9,3,0.3,setosa\n", "setosa"), ("ham\tYes\nham\tNo\n", "ham")]
)
def test_a_doubtful_header_gets_a_warning_until_its_line_is_set(read, content, target):
    assert "looks like a row of data" in read(content, target=target).warnings()[0]
    assert not read(content, target=target, header_line=1).warnings()


@pytest.mark.parametrize(
    ("header", "target"), [("0,1,2,3", "2"), ("land,1990,2000,2005", "2005"), ("kind,400.5,401,402.5", "kind")]
)
def test_columns_may_be_named_by_numbers(read, header, target):
    table = read(f"{header}\na,5,2,7\nb,1,3,2\n", target=target)
    assert (table.names, len(table), table.warnings()) == (header.split(","), 2, [])
