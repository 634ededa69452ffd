"""`prepare`, after which a run tokenizes nothing."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

import orchestrator
from orchestrator.cli import main
from orchestrator.tasks.language_model import corpus
from tests.support.runs import toy, written
from tests.tasks.language_model.corpora import config_for, prose, saved


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # so that it is put back after the command has set it
    return lambda config, *more: CliRunner().invoke(main, ["prepare", str(written(config, tmp_path / "c.yaml")), *more])


def test_a_config_for_a_cluster_of_gpus_is_prepared_here_and_then_trains_without_tokenizing(
    tmp_path, prepare, monkeypatch
):
    sources = [{"path": str(saved(tmp_path / f"{name}.txt", "ab" * 500)), "weight": 1} for name in ("a", "b")]
    data = {"train": sources, "test": str(saved(tmp_path / "c.txt", prose())), "cache": str(tmp_path / "cache")}
    config = config_for("", tmp_path / "run", {"tokenizer": "byte"}, data=data)
    done = prepare(config, "resources={workers: 8, gpus: [0, 1, 2, 3, 4, 5, 6, 7]}", "--json")
    entries = json.loads(done.stdout)["cache"]
    assert {Path(entry["path"]) for entry in entries} == set(filter(Path.is_dir, (tmp_path / "cache").iterdir()))
    assert [entry["is_new"] for entry in entries] == [True] * 3 and entries[0]["bytes"] > 2000
    assert not (tmp_path / "run").exists()
    assert prepare(config, "resources.address=127.0.0.1:1").stdout.count("Already there") == 3

    monkeypatch.delattr(corpus, "_encode_batch")
    sources[0]["weight"] = 5
    assert orchestrator.run(config, in_process=True).status == "completed"


def test_bad_data_is_refused_and_a_users_own_task_is_opened(tmp_path, prepare):
    done = prepare(config_for(saved(tmp_path / "a.jsonl", '{"text": 1}'), tmp_path / "run"))
    assert done.exit_code == 2 and "a.jsonl:1" in done.stderr
    done = prepare(toy("Points", tmp_path / "run"))
    assert done.exit_code == 0 and "nothing in data.cache" in done.stdout
