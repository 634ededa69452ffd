"""Each folder in formats/ is a project whose runs were stopped mid-epoch by the release that wrote that format.

Never regenerate one. Beside each run stand the metrics that the same release gave without the stop. Its searches
were cut short by their budget. `notebook/cells.json` has the cells that started its run, and `pickles/` has what
`pickle` and `torch.save` made of the objects that the API returned. Only checkpoints and the states of the
huggingface and tabular tasks have a format 2, and the runs of those tasks were finished.
"""

import json
import pickle
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

import orchestrator
from orchestrator.store.formats import FORMAT_VERSION
from tests.support.events import in_tensorboard, near
from tests.support.plain import largest_difference
from tests.support.runs import released_rows, resumed_at, rows, weights

FORMATS = Path(__file__).with_name("formats")
STORED_BESIDE_A_RUN = ("restarts", "usage", "environment", "tracking/tensorboard")


def unbroken_rows(file):
    return [pytest.approx(json.loads(line), abs=1e-10) for line in file.read_text().splitlines()]


@pytest.mark.parametrize("name", ["own", "tabular", "images", "language-model", "huggingface"])
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_opens_and_resumes_to_the_same_figures(tmp_path, capsys, version, name):
    project = shutil.copytree(FORMATS / str(version), tmp_path / "project")
    orchestrator.load_model(project / name)
    orchestrator.run(project / f"{name}.yaml", in_process=True)
    assert resumed_at(capsys.readouterr().out) == [5]
    assert released_rows(project / name) == unbroken_rows(project / f"{name}-unbroken.jsonl")


@pytest.mark.parametrize("sharding", ["full", "optimizer"])
def test_a_stored_sharded_run_with_frozen_weights_resumes_on_one_worker(tmp_path, capsys, sharding):
    project = shutil.copytree(FORMATS / "2", tmp_path / "project")
    best = orchestrator.load_model(project / sharding).state_dict()
    orchestrator.run(project / f"{sharding}.yaml", ["resources.workers=1"], in_process=True)
    assert resumed_at(capsys.readouterr().out) == [5]
    assert released_rows(project / sharding) == unbroken_rows(project / "unbroken.jsonl")
    assert largest_difference(weights(project / sharding), best) == 0  # since no later one is better


@pytest.mark.parametrize("name", ["mixture", "preference"])
def test_a_stored_mixture_or_preference_run_is_extended_to_the_same_figures(tmp_path, capsys, name):
    project = shutil.copytree(FORMATS / "2/huggingface", tmp_path / "project")
    orchestrator.load_model(project / name)
    orchestrator.run(project / f"{name}.yaml", ["training.duration=6 steps"], in_process=True, extend=True)
    assert resumed_at(capsys.readouterr().out) == [3]
    assert released_rows(project / name) == unbroken_rows(project / f"{name}-unbroken.jsonl")


def test_a_stored_run_with_bins_and_dates_is_extended_to_the_same_figures(tmp_path):
    project = shutil.copytree(FORMATS / "2/tabular", tmp_path / "project")
    orchestrator.run(project / "config.yaml", ["training.duration=6 steps"], in_process=True, extend=True)
    assert released_rows(project / "run") == unbroken_rows(project / "unbroken.jsonl")


@pytest.mark.parametrize("name", ["sizes", "space"])
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_search_goes_on_with_its_trials_kept(tmp_path, version, name):
    project = shutil.copytree(FORMATS / str(version), tmp_path / "project")
    stored = json.loads((project / name / "search/search.json").read_text())["trials"]
    result = orchestrator.tune(project / f"{name}.yaml", ["tune.budget=6 trials"], in_process=True)
    assert (len(stored), result.trials) == (4, 6)
    kept = json.loads((project / name / "search/search.json").read_text())["trials"][:4]
    assert kept == [
        trial | {"ending": {"warnings": [], "parts": [], "keeps_last": False} | trial["ending"]} for trial in stored
    ]
    assert orchestrator.run(result.best_config, in_process=True).is_finished


def test_a_search_that_was_stored_without_a_goal_is_one_for_speed(tmp_path):
    config = shutil.copytree(FORMATS / "1", tmp_path / "project") / "sizes.yaml"
    with pytest.raises(orchestrator.InputError, match=r"tune\.goal: speed there, model here"):
        orchestrator.tune(config, ["tune.goal=model"], in_process=True)
    for overrides in (["tune.goal=speed"], []):
        assert orchestrator.tune(config, overrides, in_process=True).goal == "speed"


def test_a_stored_run_keeps_its_restarts_usage_environment_and_tracker_across_a_resume(tmp_path):
    project = shutil.copytree(FORMATS / "1/restarted", tmp_path / "project")
    stored = {name: json.loads((project / f"run/{name}.json").read_text()) for name in STORED_BESIDE_A_RUN}

    result = orchestrator.run(project / "config.yaml", in_process=True)

    now = {name: json.loads((project / f"run/{name}.json").read_text()) for name in STORED_BESIDE_A_RUN}
    assert released_rows(project / "run") == unbroken_rows(project / "unbroken.jsonl")
    assert [asdict(restart) for restart in result.restarts] == stored["restarts"]["restarts"] != []
    assert result.skipped_steps == 4  # one example is bad, in each of 4 epochs
    assert result.usage.seconds["starting"] > stored["usage"]["seconds"]["starting"] > 0
    assert now["environment"]["starts"][:-1] == stored["environment"]["starts"]
    assert now["tracking/tensorboard"]["id"] == stored["tracking/tensorboard"]["id"]
    logged = [(row["step"], row["lr"]) for row in rows(project / "run") if "lr" in row]
    assert in_tensorboard(project / "run/tracking/tensorboard", "lr") == near(logged)
    assert "out of memory" in Path(orchestrator.report(project / "run")).read_text()


def test_a_notebooks_stored_class_opens_and_resumes_without_the_notebook(tmp_path):
    """Its globals hold a pickled model and plan of ours."""
    run = shutil.copytree(FORMATS / "1/notebook/run", tmp_path / "run")
    saved = weights(run)
    assert largest_difference(orchestrator.load_model(run).state_dict(), saved) == 0

    orchestrator.run(run / "config.yaml", {"output": run, "task.import_from": run / "code"}, in_process=True)
    assert released_rows(run) == unbroken_rows(FORMATS / "1/notebook/unbroken.jsonl")


@pytest.mark.parametrize("name", ["tabular", "images", "language-model", "huggingface"])
def test_a_pickled_model_loads_and_gives_the_same_outputs(name):
    stored = torch.load(FORMATS / f"1/pickles/{name}.pt", weights_only=False)
    outputs = stored["model"](*stored["inputs"])
    torch.testing.assert_close(getattr(outputs, "logits", outputs), stored["outputs"], rtol=0, atol=1e-10)


def test_what_the_api_returns_and_raises_loads_from_a_pickle():
    stored = pickle.loads((FORMATS / "1/pickles/records.pickle").read_bytes())

    for name, fields in json.loads((FORMATS / "1/pickles/records.json").read_text()).items():
        assert json.loads(json.dumps({key: asdict(stored[name])[key] for key in fields})) == fields
        assert "<table>" in stored[name]._repr_html_()
    assert stored["plan"].batching.size_at(1) == 2 and stored["result"].is_finished
    assert isinstance(stored["loss"], orchestrator.Loss) and (stored["loss"].total, stored["loss"].count) == (1.5, 3)
    assert isinstance(stored["input_error"], orchestrator.InputError) and stored["input_error"].key == "data.train"
    assert stored["training_error"].result == stored["result"]
    assert stored["public"] == [getattr(orchestrator, member.__name__) for member in stored["public"]]
