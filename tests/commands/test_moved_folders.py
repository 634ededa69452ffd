"""A run, a search or a project that was copied or moved, used through the configs that it has stored."""

import json
import shutil
from pathlib import Path

import pytest

import orchestrator
from orchestrator import InputError
from orchestrator.config.loading import load_config
from orchestrator.config.schema import Config
from orchestrator.config.yaml_io import dump_yaml
from orchestrator.store.run_folder import RunFolder
from orchestrator.store.search_folder import SearchFolder, SearchState
from tests.support.runs import ROOT, result, written

FORMATS = ROOT / "tests/store/formats/1"
LONGER = ["training.duration=3 steps"]


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def project(folder, name="task.py:Curve", **sections):
    folder.mkdir()
    for file in ("task.py", "table.csv"):
        shutil.copy(FORMATS / file, folder)
    values = {"task": {"name": name}, "training": {"duration": "2 steps", "global_batch_size": 4}, "output": "runs/a"}
    return written(values | sections, folder / "config.yaml")


def stored(folder, **changes):
    """The config that a run would store in runs/a, with every path of the project in it."""
    task = {"name": "task.py:Curve", "init_from": "first", "options": {"samples": f"{folder}/runs/a/samples"}}
    data = {"train": "*.csv", "test": "table.csv", "cache": "cache"}
    config = load_config(project(folder, task=task, data=data), changes)[0]
    (folder / "first").mkdir()
    (run := RunFolder(folder / "runs/a")).code.mkdir()
    run.write_config(config)
    return config


def test_a_copied_run_is_extended_and_the_original_is_not(tmp_path, capsys):
    orchestrator.run(project(tmp_path / "p"), in_process=True)
    original, copy = tmp_path / "p/runs/a", shutil.copytree(tmp_path / "p/runs/a", tmp_path / "p/runs/b")
    before = contents(original)
    orchestrator.run(copy / "config.yaml", LONGER, in_process=True, extend=True)
    assert (result(copy)["steps"], contents(original)) == (3, before)
    assert f"output ({copy})" in capsys.readouterr().out
    orchestrator.run(copy / "config.yaml", in_process=True)
    assert "Warning" not in capsys.readouterr().out


@pytest.mark.parametrize("name", ["task.py:Curve", "task:Curve"])
def test_a_copied_project_trains_and_loads_with_its_own_code(tmp_path, name):
    orchestrator.run(project(tmp_path / "old", name), in_process=True)
    new = shutil.copytree(tmp_path / "old", tmp_path / "deeper/new")
    (tmp_path / "old/task.py").write_text("raise SystemExit")
    assert orchestrator.plan(new / "runs/a/config.yaml").total_steps == 2
    assert orchestrator.run(new / "runs/a/config.yaml", LONGER, in_process=True, extend=True).steps == 3
    assert (result(tmp_path / "old/runs/a")["steps"], result(new / "runs/a")["steps"]) == (2, 3)


@pytest.mark.parametrize("transfer", [shutil.copytree, shutil.move])
@pytest.mark.parametrize("file", ["config.yaml", "code/config-as-run.yaml", "longer.yaml"])
def test_every_path_follows_the_project(tmp_path, transfer, file):
    config = stored(tmp_path / "old")
    (tmp_path / "old/runs/a/longer.yaml").write_text(dump_yaml(config.model_dump()))
    transfer(tmp_path / "old", tmp_path / "new")
    expected = Config.model_validate_json(config.model_dump_json().replace(f"{tmp_path}/old", f"{tmp_path}/new"))
    assert load_config(tmp_path / "new/runs/a" / file)[0] == expected
    assert RunFolder(tmp_path / "new/runs/a").read_config() == expected


def test_a_run_that_is_copied_alone_keeps_reading_its_project_and_says_so(tmp_path):
    stored(tmp_path / "p", **{"task.import_from": tmp_path / "p"})
    copy = shutil.copytree(tmp_path / "p/runs/a", tmp_path / "backup/of/a")
    config, origins = load_config(copy / "config.yaml")
    assert (config.output, config.task.options["samples"]) == (str(copy), f"{copy}/samples")
    paths = (config.task.name, config.task.import_from, config.task.init_from, config.data.train, config.data.cache)
    assert all(Path(path).is_relative_to(tmp_path / "p") for path in paths)
    assert f"data.train ({tmp_path}/p/*.csv)" in origins.warnings[0].partition("old place")[2]


def test_an_override_or_an_edited_output_is_obeyed_and_a_link_is_no_move(tmp_path):
    config = stored(tmp_path / "old")
    (tmp_path / "latest").symlink_to(tmp_path / "old/runs/a")
    linked, origins = load_config(tmp_path / "latest/config.yaml")
    assert (linked, origins.warnings) == (config, ())
    file = shutil.copytree(tmp_path / "old", tmp_path / "new") / "runs/a/config.yaml"
    assert load_config(file, {"data.test": config.data.test})[0].data.test == config.data.test
    file.write_text(file.read_text().replace(f"output: {config.output}", f"output: {tmp_path}/other"))
    edited = load_config(file)[0]
    assert (edited.output, edited.data.test) == (f"{tmp_path}/other", f"{tmp_path}/new/table.csv")


def test_a_loose_copy_of_a_stored_config_is_warned_of_only_in_another_project(tmp_path):
    config = stored(tmp_path / "old")
    shutil.copy(tmp_path / "old/runs/a/config.yaml", tmp_path / "old/final.yaml")
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    assert load_config(tmp_path / "old/final.yaml")[1].warnings == ()
    assert config.output in load_config(tmp_path / "new/final.yaml")[1].warnings[0]


@pytest.mark.parametrize(
    ("file", "output"),
    [("tabular/config.yaml", "tabular"), ("sizes/best.yaml", "sizes/best"), ("space/best.yaml", "space/best")],
)
def test_the_first_releases_stored_configs_run_where_they_lie(tmp_path, file, output):
    shutil.copytree(FORMATS / file.partition("/")[0], tmp_path / file.partition("/")[0])
    for name in ("task.py", "table.csv"):
        shutil.copy(FORMATS / name, tmp_path)
    shorter = LONGER if "sizes" in file else []
    assert orchestrator.run(tmp_path / file, shorter, in_process=True).output == str(tmp_path / output)
    assert result(tmp_path / output)["status"] == "completed"


def test_a_copied_search_goes_on_with_the_copys_data_and_notices_a_change_to_any_of_it(tmp_path):
    tune = {"space": {"data.train": {"grid": ["other.csv", "table.csv"]}}, "budget": "1 trials"}
    config = project(tmp_path / "old", "tabular", data={"train": "table.csv", "target": "big"}, tune=tune)
    shutil.copy(FORMATS / "table.csv", tmp_path / "old/other.csv")
    orchestrator.tune(config, in_process=True)
    new, before = shutil.copytree(tmp_path / "old", tmp_path / "new"), contents(tmp_path / "old")
    found = orchestrator.tune(new / "runs/a/search/config.yaml", ["tune.budget=2 trials"], in_process=True)
    trials = json.loads((new / "runs/a/search/search.json").read_text())["trials"]
    assert [trial["settings"]["data.train"] for trial in trials] == [f"{new}/other.csv", f"{new}/table.csv"]
    assert (found.best.run, contents(tmp_path / "old")) == (f"{new}/runs/a/best", before)
    (new / "other.csv").write_text((new / "other.csv").read_text().replace("red", "blue", 1))
    with pytest.raises(InputError, match=r"other\.csv was edited"):
        orchestrator.tune(new / "config.yaml", in_process=True)


def test_best_yaml_stays_with_a_moved_search_that_is_stopped_before_its_new_answer(tmp_path):
    folder = SearchFolder(shutil.copytree(FORMATS / "sizes", tmp_path / "sizes"))
    folder.record(load_config(str(folder.config))[0], SearchState())
    assert load_config(str(folder.best_config))[0].output == f"{tmp_path}/sizes/best"
