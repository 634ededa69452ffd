"""The list of sources in `data.train`."""

import pytest

from orchestrator.config.differences import differences
from orchestrator.config.loading import load_config
from orchestrator.errors import InputError

CONFIG = """\
task: {name: language-model}
data:
  train:
    - {path: web, weight: 0.7}
    - {path: books/*.txt, weight: 0.3}
training: {duration: 1 step}
"""


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "project/config.yaml").parent.mkdir()
    path.write_text(CONFIG)
    return path


def test_paths_start_from_the_config_and_those_of_an_override_from_here(file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [source.path for source in load_config(file)[0].data.train] == [
        f"{file.parent}/web",
        f"{file.parent}/books/*.txt",
    ]
    space = "tune.space={data.train: {grid: [[{path: a, weight: 1}, b], c]}}"
    config = load_config(file, ["data.train=[a, 's3://b/c']", space])[0]
    assert [source.path for source in config.data.train] == [f"{tmp_path}/a", "s3://b/c"]
    assert config.tune.space["data.train"]["grid"][0] == [{"path": f"{tmp_path}/a", "weight": 1}, f"{tmp_path}/b"]


@pytest.mark.parametrize(
    ("sources", "names"),
    [
        ("[x/web-2.jsonl.gz, 'books/**/*.txt', 's3://b/c/?region=x']", ["web_2", "books", "c"]),
        ("[/d/en/train.txt, /d/fr/train.txt, /d/v1.5]", ["en_train", "fr_train", "v1_5"]),
        ("[a.txt, {path: a.txt, name: again}]", ["a", "again"]),
    ],
)
def test_names_come_from_as_little_of_the_paths_as_tells_them_apart(file, sources, names):
    assert [source.name for source in load_config(file, [f"data.train={sources}"])[0].data.train] == names


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train=[]", "data.train: the list is empty"),
        ("data.train=[{path: a, weight: 1}, b]", "b has no weight"),
        ("data.train=[a, {path: b, wieght: 1}]", "source 2: wieght is not a setting. Did you mean weight"),
        ("data.train=[{weight: 1}]", "source 1: path is missing"),
        ("data.train=[{path: a, weight: 0}]", "weight must be a number above 0"),
        ("data.train=[{path: a, weight: '0,7'}]", "with a point"),
        ("data.train=[{path: a, name: a/b}]", "metric's name"),
        ("data.train=[a.txt, a.csv]", "2 sources are called a"),
        ("data.train=[{path: $DATA/a}]", r"\$DATA is not filled in"),
        ("data.train.0.weight=2", "a whole list of sources"),
        ("task.name=tabular", "tabular task takes no mixture"),
        ("task.name=images", "images task takes no mixture"),
    ],
)
def test_a_faulty_mixture_is_refused(file, override, message):
    with pytest.raises(InputError, match=message):
        load_config(file, [override])


def test_another_weight_is_another_run_but_a_moved_project_is_not(file, tmp_path):
    before = load_config(file)[0]
    file = file.parent.rename(tmp_path / "moved") / file.name
    assert not differences(before, load_config(file)[0])
    for old, new in [("0.7", "0.6"), ("path: web", "path: old/web")]:
        file.write_text(CONFIG.replace(old, new))
        assert list(differences(before, load_config(file)[0])) == ["data.train"]
