"""Each folder in formats/ is a project whose runs were stopped mid-epoch by the release that wrote that format.

Never regenerate one. Beside each run stand the metrics that the same release gave without the stop. Its searches
were cut short by their budget.
"""

import json
import shutil
from pathlib import Path

import pytest

import orchestrator
from orchestrator.store.files import FORMAT_VERSION
from tests.support.runs import rows


@pytest.mark.parametrize("name", ["own", "tabular", "images", "language-model", "huggingface"])
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_run_opens_and_resumes_to_the_same_figures(tmp_path, capsys, version, name):
    project = shutil.copytree(Path(__file__).with_name("formats") / str(version), tmp_path / "project")
    orchestrator.load_model(project / name)
    orchestrator.run(project / f"{name}.yaml", in_process=True)
    assert "Resuming from the checkpoint at step 5." in capsys.readouterr().out
    unbroken = map(json.loads, (project / f"{name}-unbroken.jsonl").read_text().splitlines())
    found = [{key: row[key] for key in row if key != "tokens_per_second"} for row in rows(project / name)]
    assert found == [pytest.approx(row, abs=1e-10) for row in unbroken]


@pytest.mark.parametrize("name", ["sizes", "space"])
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_search_goes_on_with_its_trials_kept(tmp_path, version, name):
    project = shutil.copytree(Path(__file__).with_name("formats") / str(version), tmp_path / "project")
    stored = json.loads((project / name / "search/search.json").read_text())["trials"]
    result = orchestrator.tune(project / f"{name}.yaml", ["tune.budget=6 trials"], in_process=True)
    assert (len(stored), result.trials) == (4, 6)
    assert json.loads((project / name / "search/search.json").read_text())["trials"][:4] == stored
    assert orchestrator.run(result.best_config, in_process=True).is_finished
