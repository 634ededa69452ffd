import pytest

from orchestrator.data.files import find_files
from orchestrator.errors import InputError

NAMES = ["b.csv", "a.CSV", "c.csv.gz", "sub/d.csv", "README.md", ".a.csv", "_SUCCESS", "_temporary/e.csv"]


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "copy [1]"
    for name in NAMES:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


def found(location, folder):
    return [file.path.removeprefix(f"{folder}/") for file in find_files(str(location), [".csv"])[0]]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("", ["a.CSV", "b.csv", "c.csv.gz", "sub/d.csv"]),
        ("b.csv", ["b.csv"]),
        ("*.csv", ["b.csv"]),
        ("[ab].???", ["a.CSV", "b.csv"]),
        ("*/*.csv", ["sub/d.csv"]),
        ("**/*.csv", ["b.csv", "sub/d.csv"]),
        ("_temporary", ["_temporary/e.csv"]),
    ],
)
@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_location_gives_its_visible_files_in_order(folder, scheme, pattern, expected):
    assert found(f"{scheme}{folder}/{pattern}", folder) == expected


def test_a_name_with_glob_characters_is_that_file(tmp_path):
    for name in ("data[1].csv", "data1.csv"):
        (tmp_path / name).touch()
    assert found(tmp_path / "data[1].csv", tmp_path) == ["data[1].csv"]


def test_a_missing_file_suggests_its_neighbour(folder):
    with pytest.raises(InputError, match=r"bb\.csv.* mean b\.csv\?"):
        found(folder / "bb.csv", folder)


def test_a_folder_without_tables_is_refused(tmp_path):
    (tmp_path / "notes.md").touch()
    with pytest.raises(InputError, match=r"ends in \.csv"):
        found(tmp_path, tmp_path)


def test_an_unknown_scheme_is_bad_input():
    with pytest.raises(InputError, match="cannot be read"):
        find_files("nosuch:///data.csv", [".csv"])


@pytest.mark.parametrize(
    ("path", "hint"), [("data\\a.csv", "with /"), ("data\train.csv", "with /"), ("$HOME/a.csv", "are not filled in")]
)
def test_a_path_written_for_windows_or_a_shell_gets_a_hint(tmp_path, path, hint):
    with pytest.raises(InputError, match=hint):
        find_files(f"{tmp_path}/{path}", [".csv"])


def test_a_uri_with_credentials_is_refused_without_showing_them(monkeypatch):
    monkeypatch.setattr("orchestrator.storage.buckets.check_reachable", lambda *_: pytest.fail("tried to connect"))
    with pytest.raises(InputError, match="credentials") as refusal:
        find_files("s3://name:a-secret@bucket/data.csv", [".csv"])
    assert "a-secret" not in str(refusal.value)
