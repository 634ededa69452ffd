"""Submitted runs and searches from end to end, with the cluster's part played in this process."""

import io
import re
import shutil
from pathlib import Path

import pytest

import orchestrator
from orchestrator.commands import job_entrypoint
from orchestrator.commands.inference import evaluate, open_run
from orchestrator.commands.job_entrypoint import RunInputs
from orchestrator.config.loading import load_config
from orchestrator.errors import InputError
from orchestrator.reporting.console import Console
from orchestrator.storage.paths import StoragePath
from tests.support.plain import largest_difference
from tests.support.runs import weights
from tests.support.submissions import LARGE, OPTIMIZER, TABULAR, TASK, Simulation


@pytest.fixture
def sim(tmp_path):
    return Simulation(tmp_path)


def test_a_table_is_uploaded_and_the_run_is_evaluated_after_the_job_is_gone_and_after_a_copy_home(sim, tmp_path):
    result = sim.run("tabular.yaml")
    assert result.output == str(sim.runs / "tabular")
    local = orchestrator.run(sim.project / "tabular.yaml", in_process=True)
    assert largest_difference(weights(result.output), weights(local.output)) == 0
    shutil.rmtree(sim.laptop)
    for folder in (Path(result.output), tmp_path / "copied"):
        Path(result.output).rename(folder)
        assert evaluate(open_run(folder), None, None, Console(io.StringIO()))["loss"] == pytest.approx(
            local.best["val_loss"]
        )


def test_a_finished_run_is_reported_and_neither_it_nor_a_refused_submission_replaces_its_data(sim):
    first, rows = sim.run("tabular.yaml"), (sim.project / "rows.csv").read_text()
    sim.write({"rows.csv": rows + "99,1\n"})
    assert sim.run("tabular.yaml") == first
    assert f"run finished: {sim.project}/rows.csv" in sim.log.getvalue()
    with pytest.raises(InputError, match=r"optimizer.lr: 0.001 there, 0.5 here"):
        sim.run("tabular.yaml", "optimizer.lr=0.5")
    assert sim.there("rows.csv").read_text() == rows
    sim.run("tabular.yaml", restart=True)
    assert sim.there("rows.csv").read_text() == rows + "99,1\n"


def test_a_submitted_run_is_extended_to_the_weights_of_a_longer_one(sim):
    sim.run("own.yaml")
    extended = sim.run("own.yaml", "training.duration=7 steps", extend=True)
    assert re.search(r"Resuming .* step 4\b", sim.log.getvalue())
    longer = sim.run("own.yaml", "training.duration=7 steps", "output=runs/longer")
    assert largest_difference(weights(extended.output), weights(longer.output)) == 0


@pytest.mark.parametrize("path", ["numbers.txt", "../elsewhere/n.txt", "{laptop}/elsewhere/n.txt"])
def test_an_own_task_finds_the_file_in_its_options_and_its_packaged_optimizer(sim, path):
    sim.write({"../elsewhere/n.txt": "1 2 3", "steps/__init__.py": "", "steps/plain.py": OPTIMIZER})
    overrides = [f"task.options.path={path.format(laptop=sim.laptop)}", "optimizer.name=steps.plain:Plain"]
    assert sim.run("own.yaml", *overrides, "task.options.separator=/").examples == 4 * 3
    assert not [name for name in sim.sent if name.startswith("../..")]


def test_a_package_that_only_this_python_finds_is_uploaded_without_its_neighbours(sim, monkeypatch):
    sim.write({"../src/far_away/__init__.py": OPTIMIZER, "../src/private.txt": ""})
    monkeypatch.syspath_prepend(sim.laptop / "src")
    assert sim.run("tabular.yaml", "optimizer.name=far_away:Plain").is_finished
    assert sim.sent == {"rows.csv", "../src/far_away/__init__.py"}


def test_init_from_means_the_local_run_or_the_submitted_one_and_never_guesses_between_them(sim):
    local = orchestrator.run(sim.project / "tabular.yaml", {"output": sim.project / "runs/here"}, in_process=True)
    there = sim.run("tabular.yaml", "output=runs/there", "training.seed=1")
    for name, origin in (("here", local), ("there", there)):
        frozen = sim.run("tabular.yaml", f"task.init_from=runs/{name}", "optimizer.lr=0", f"output=runs/{name}2")
        assert largest_difference(weights(frozen.output), weights(origin.output)) == 0
        assert not [file for file in sim.sent if "checkpoints" in file]
    shutil.copytree(local.output, sim.project / "runs/there")
    with pytest.raises(InputError, match=f"also trained .* {there.output}"):
        sim.pack("tabular.yaml", "task.init_from=runs/there")


def test_a_shared_project_keeps_its_output_and_a_link_to_its_large_folder_is_never_written_through(sim):
    sim.sees_the_laptop = True
    sim.write({"big/huge.bin": LARGE, "big/n.txt": "1 2"})
    result = sim.run("own.yaml", "task.options.path=big/n.txt", include=["big"])
    assert (result.output, result.examples) == (str(sim.project / "runs/own"), 4 * 2)
    assert sim.there("big").readlink() == sim.project / "big"
    sim.run("own.yaml", "task.options.path=big/n.txt", restart=True)
    assert [file.name for file in sim.there("big").iterdir()] == ["n.txt"]
    assert {file.name for file in (sim.project / "big").iterdir()} == {"huge.bin", "n.txt"}


def test_an_error_on_the_cluster_names_the_users_file_and_line(sim):
    sim.write({"tabular.yaml": TABULAR + "evaluation: {monitor: val_rmse}\n"})
    with pytest.raises(InputError, match=r"^tabular.yaml:4: evaluation.monitor"):
        sim.run("tabular.yaml")


def test_a_search_runs_its_best_config_can_be_submitted_and_another_search_is_refused(sim):
    space = "tune.space={optimizer.lr: {grid: [0.01, 0.1]}}"
    assert sim.run("tabular.yaml", space, tune=True).best_config == str(sim.runs / "tabular/best.yaml")
    shutil.copy(sim.runs / "tabular/best.yaml", sim.project)
    assert (sim.run("best.yaml").output, sim.sent) == (str(sim.runs / "tabular/best"), {"rows.csv"})
    sim.write({"rows.csv": "changed"})
    with pytest.raises(InputError, match=r"search .*other settings"):
        sim.run("tabular.yaml", space, "training.seed=1", tune=True)
    assert sim.there("rows.csv").read_text().startswith("x,y")


def test_best_yaml_in_a_search_that_was_copied_home_still_trains_beside_the_search(sim):
    sim.run("tabular.yaml", "tune.space={optimizer.lr: {grid: [0.01]}}", tune=True)
    shutil.copytree(sim.runs / "tabular", sim.project / "fetched")
    assert (sim.run("fetched/best.yaml").output, sim.sent) == (str(sim.runs / "tabular/best"), {"rows.csv"})


def test_a_refused_resume_or_restart_leaves_the_inputs_and_a_restart_moves_them_aside(sim):
    output, rows = Path(sim.run("tabular.yaml").output), (sim.project / "rows.csv").read_text()
    (output / "result.json").unlink()
    sim.there("written.txt").touch()
    sim.write({"rows.csv": rows + "99,1\n", "written.txt": "the laptop's"})
    with pytest.raises(InputError, match="changed"):
        sim.run("tabular.yaml", include=["written.txt"])
    assert sim.there("written.txt").read_text() == ""
    with pytest.raises(InputError, match="val_rmse"):
        sim.run("tabular.yaml", "evaluation.monitor=val_rmse", restart=True)
    assert sim.there("rows.csv").read_text() == rows
    assert not list(output.glob("earlier/*"))
    sim.run("tabular.yaml", restart=True)
    [kept] = output.glob(f"earlier/*/submitted-files{sim.project}")
    assert (kept / "rows.csv").read_text() == rows
    assert ((kept / "written.txt").exists(), sim.there("written.txt").exists()) == (True, False)


def test_a_resume_keeps_the_files_that_it_replaces(sim):
    output = Path(sim.run("own.yaml").output)
    sim.write({"rows.csv": "other"})
    sim.run("own.yaml", "training.duration=5 steps", extend=True)
    [kept] = output.glob(f"earlier/*/submitted-files{sim.project}/*")
    assert (kept.read_text()[:3], sim.there("rows.csv").read_text()) == ("x,y", "other")


def test_a_finished_search_is_reported_and_keeps_its_inputs(sim):
    space = "tune.space={optimizer.lr: {grid: [0.01]}}"
    first = sim.run("tabular.yaml", space, tune=True)
    sim.write({"rows.csv": "changed"})
    assert str(sim.run("tabular.yaml", space, tune=True)) == str(first)
    assert f"search finished: {sim.project}/rows.csv" in sim.log.getvalue()
    assert sim.there("rows.csv").read_text().startswith("x,y")


def test_a_finished_search_goes_to_a_tracker_that_is_added_later(sim):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    space = "tune.space={optimizer.lr: {grid: [0.01]}}"
    sim.run("tabular.yaml", space, tune=True)
    sim.run("tabular.yaml", space, "tracking={trackers: tensorboard, wait_seconds: 120}", tune=True)
    readers = [EventAccumulator(str(file)).Reload() for file in sim.runs.rglob("events.out.tfevents.*")]
    assert any("val_loss" in reader.Tags()["scalars"] + reader.Tags()["tensors"] for reader in readers)


def test_a_head_without_the_earlier_files_still_tells_what_changed(sim):
    sim.run("own.yaml")
    shutil.rmtree(Path(sim.spec.root, sim.project.parts[1]))
    Path(sim.spec.root, ".placed.json").unlink()
    sim.write({"task.py": TASK + "# edited"})
    sim.run("own.yaml")
    assert f"run finished: {sim.project}/task.py" in sim.log.getvalue()


def test_in_a_bucket_a_file_of_the_same_name_is_another_unless_the_project_moved(sim, monkeypatch):
    def sent(path):
        return load_config(sim.pack("tabular.yaml", f"data.train={path}", "output=s3://b/run").values)[0]

    sim.write({"v1/train.csv": "", "v2/train.csv": ""})
    monkeypatch.setattr(job_entrypoint, "read_inputs", lambda _, folder=str(sim.project): RunInputs({}, folder))
    stored, bucket = sent("v1/train.csv"), StoragePath.of("s3://b/run")
    with pytest.raises(InputError, match=r"data.train: .*v1/train.csv there, .*v2/train.csv here"):
        job_entrypoint._check_same_paths(stored, sent("v2/train.csv"), sim.spec, bucket)
    sim.project = sim.project.rename(sim.laptop / "moved")
    job_entrypoint._check_same_paths(stored, sent("v1/train.csv"), sim.spec, bucket)
