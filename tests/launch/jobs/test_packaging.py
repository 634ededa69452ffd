"""Which files a submission uploads, and what its config says on the cluster."""

import re
import shutil
import subprocess

import pytest

from orchestrator.errors import InputError
from tests.support.submissions import LARGE, Simulation


@pytest.fixture
def sim(tmp_path):
    return Simulation(tmp_path)


def test_hidden_files_environments_and_runs_stay_and_a_large_folder_stays_whole(sim):
    sim.write({".env": "KEY=1", ".gitignore": "*", "env/pyvenv.cfg": "", "env/x.py": "", "small/a/b.txt": ""})
    sim.write({"runs/old/code/config-as-run.yaml": "", "big/tiny.txt": "", "big/huge.bin": LARGE})
    (sim.project / "small/loop").symlink_to(sim.project / "small")
    assert sim.pack("own.yaml").left_behind == {sim.project / "big": "too large"}
    assert sim.sent == {"task.py", "numbers.txt", "own.yaml", "rows.csv", "tabular.yaml", "small/a/b.txt"}


def test_a_glob_a_local_model_and_the_choices_of_a_search_are_uploaded(sim):
    sim.write({"parts/a.txt": "", "parts/b.txt": "", "parts/c.bin": LARGE, "one/tokenizer.json": ""})
    sim.write({"two/tokenizer.json": "", "two/.git/pack": LARGE})
    overrides = ["task.name=language-model", "data={train: 'parts/*.txt'}", "task.options.tokenizer=one"]
    space = "tune.space={task.options.tokenizer: {choice: [byte, two]}}"
    values = sim.pack("tabular.yaml", *overrides, space, tune=True).values
    assert sim.sent == {"parts/a.txt", "parts/b.txt", "one/tokenizer.json", "two/tokenizer.json"}
    assert values["data"]["train"] == str(sim.there("parts/*.txt"))
    assert values["tune"]["space"]["task.options.tokenizer"]["choice"] == ["byte", str(sim.there("two"))]


def test_each_source_of_a_mixture_is_uploaded(sim):
    sim.write({"web/a.txt": "", "books.txt": ""})
    values = sim.pack("tabular.yaml", "task.name=language-model", "data={train: [web, books.txt]}").values
    assert sim.sent == {"web/a.txt", "books.txt"}
    assert [source["path"] for source in values["data"]["train"]] == [
        str(sim.there("web")),
        str(sim.there("books.txt")),
    ]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (["data.train=big.csv"], {}, r"data.train: .*big.csv is too large.*90 MiB.*a URI"),
        (["data.train=half.csv", "data.test=more.csv"], {}, r"data.test: .*more.csv is too large"),
        ([], {"include": ["big.csv"]}, r"--include: .*big.csv is too large"),
        (["data.train=row.csv"], {}, r"nothing at .*row.csv.* mean rows.csv"),
        (["task.name=tusk.py:Line"], {}, r"task.name: .*nothing at .* mean task.py"),
    ],
)
def test_what_can_neither_be_uploaded_nor_found_there_is_refused(sim, arguments, options, message):
    sim.write({"big.csv": LARGE, "half.csv": LARGE // 2, "more.csv": LARGE // 2 + 1})
    with pytest.raises(InputError, match=message):
        sim.pack("tabular.yaml", *arguments, **options)


def test_large_data_that_the_cluster_has_is_read_in_place_and_a_uri_is_left_alone(sim):
    sim.write({"../../shared/big.csv": LARGE})
    values = sim.pack("tabular.yaml", f"data.train={sim.shared}/big.csv", "data.test=s3://b/t.csv").values
    assert (values["data"]["train"], values["data"]["test"]) == (f"{sim.shared}/big.csv", "s3://b/t.csv")
    assert sim.sent == set()


def test_an_absolute_output_or_one_at_home_is_the_clusters_and_the_laptops_gpu_numbers_are_dropped(sim):
    assert sim.pack("own.yaml", f"output={sim.project}/x").values["output"] == f"{sim.project}/x"
    values = sim.pack("own.yaml", "output=~/x", "resources.gpus=[6,4]").values
    assert values["output"] == f"{sim.home}/x"
    assert (values["resources"]["gpus"], values["resources"]["workers"]) == ("auto", 2)


def test_likely_secrets_and_what_git_ignores_stay_unless_named_and_all_is_listed(sim):
    secrets = {"id_rsa": "", "prod.env": "", "service-account.json": "", "a-1f.json": "-----BEGIN PRIVATE KEY-----"}
    sim.write(secrets | {"tokenizer.json": "", "local.py": "", "half/a.txt": "", "half/b.tmp": "", "out/x": ""})
    sim.write({".gitignore": "local.py\nnumbers.txt\ntask.py\n*.tmp\nout/\n"})
    subprocess.run(["git", "init", "-q", sim.laptop], check=True)
    sim.pack("own.yaml")
    assert sim.sent == {"task.py", "numbers.txt", "own.yaml", "rows.csv", "tabular.yaml", "tokenizer.json"}
    assert ": own.yaml, rows.csv, tabular.yaml, tokenizer.json." in sim.logged
    assert "secret): a-1f.json, id_rsa, prod.env, service-account.json." in sim.logged
    assert re.search(r"git ignores.*: half, local.py, out\.", sim.logged)
    sim.pack("own.yaml", include=["prod.env", "half"])
    assert {"prod.env", "half/a.txt", "half/b.tmp"} < sim.sent
    sim.write({"../.gitignore": "project/"})
    sim.pack("own.yaml")
    assert "tokenizer.json" in sim.sent


@pytest.mark.parametrize(("size", "key"), [(LARGE, "data.train"), (3, "task.options.path")])
@pytest.mark.parametrize("theirs", [{"a.csv": 1}, {"b.csv": 0}, {"a.csv": 0, "b.csv": 0}])
def test_the_clusters_folder_stands_in_only_if_names_and_sizes_agree(sim, monkeypatch, size, key, theirs):
    monkeypatch.setenv("HOME", str(sim.laptop))
    arguments = ["own.yaml" if size == 3 else "tabular.yaml", f"{key}=~/data"]
    sim.write({"../data/a.csv": size} | {sim.home / "data" / name: size + more for name, more in theirs.items()})
    with pytest.raises(InputError, match=f"the cluster's {sim.home}/data differs"):
        sim.pack(*arguments)
    if size == 3:
        sim.pack(*arguments, include=["~/data"])
        assert "../data/a.csv" in sim.sent
    shutil.rmtree(sim.home / "data")
    sim.write({sim.home / "data/a.csv": size})
    sim.pack(*arguments)
    assert re.search(f"{sim.laptop}/data .*not sent.* {sim.home}/data", sim.logged)


def test_a_relative_output_stays_with_the_run_that_exists(sim):
    sim.sees_the_laptop = True
    sim.write({"runs/own/code/config-as-run.yaml": "", sim.runs / "own/other/notes.txt": ""})
    assert sim.pack("own.yaml").values["output"] == str(sim.project / "runs/own")
    sim.write({sim.runs / "own/code/config-as-run.yaml": ""})
    with pytest.raises(InputError, match="in both"):
        sim.pack("own.yaml")
