import gzip
import json
import sys

import pyarrow as pa
import pyarrow.parquet
import pytest

import orchestrator
from orchestrator.data.tables import reader as sizes
from orchestrator.errors import InputError
from orchestrator.tasks.language_model import corpus
from tests.support.runs import ROOT
from tests.tasks.language_model.corpora import prose, saved, task_on

MEDIUM = ROOT / "examples/gpt2-medium/config.yaml"


@pytest.fixture
def bare(monkeypatch):
    """A machine without transformers, on which no model may be built."""
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.setattr("orchestrator.tasks.language_model.task.GPT2", None)


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz", "a.jsonl", "a.jsonl.gz", "a.parquet", "parts"])
def test_an_estimate_is_near_the_count_and_writes_no_cache(tmp_path, monkeypatch, name):
    monkeypatch.setattr(corpus, "_CHARACTERS", 50_000)
    monkeypatch.setattr(sizes, "_HEAD_BYTES", 200_000)
    documents, path = [prose(100, seed) for seed in range(1500)], tmp_path / name
    if name == "a.parquet":
        pyarrow.parquet.write_table(pa.table({"text": documents}), path)
    elif name == "parts":
        for number in range(10):
            saved(path / f"{number}.txt", "".join(documents[number::10]))
    else:
        text = "".join(documents if ".txt" in name else (json.dumps({"text": one}) + "\n" for one in documents))
        saved(path, gzip.compress(text.encode(), 0) if name.endswith(".gz") else text)
    task = task_on(path, {"tokenizer": "byte", "context": 1}, estimate=True, cache=tmp_path / "cache")
    tolerance = 0.35 if name.endswith(".gz") else 0.03  # a compressed stream reads 64 KB ahead, of 200 KB here
    assert len(task.dataset("train")) == pytest.approx(len("".join(documents).encode()), rel=tolerance)
    assert "estimated from a sample" in " ".join(task.describe())
    assert not (tmp_path / "cache").exists()


def test_a_small_corpus_is_counted_exactly(tmp_path):
    task = task_on(saved(tmp_path / "a.txt", prose()), {"context": 1}, estimate=True)
    assert len(task.dataset("train")) == len(prose()) - 1


def test_a_plan_for_a_resume_does_not_tokenize_again(tmp_path):
    fitted = task_on(path := saved(tmp_path / "a.txt", prose())).fitted
    task = task_on(path, fitted=fitted, estimate=True, cache=tmp_path / "cache")
    assert len(task.dataset("train")) == (len(prose()) - 1) // 8
    assert not (tmp_path / "cache").exists()


def test_gpt2_medium_is_planned_without_a_corpus_or_a_tokenizer(bare):
    plan = orchestrator.plan(MEDIUM)
    assert (plan.workers, plan.global_batch_size, plan.total_steps) == (8, 512, 28_611)
    assert "354,823,168 parameters" in " ".join(plan.explanation)
    assert any("data.train is not set" in warning for warning in plan.warnings)


def test_a_huge_validation_share_is_warned_of(tmp_path, bare):
    with (path := tmp_path / "a.bin").open("wb") as file:
        file.truncate(30 * 10**9)
    shipped = orchestrator.plan(MEDIUM, {"data.train": path})
    usual = orchestrator.plan(MEDIUM, {"data.train": path, "data.validation": 0.2})
    assert shipped.train_examples == (15 * 10**9 - 7_500_000 - 1) // 1024
    assert not any("data.validation" in warning for warning in shipped.warnings)
    assert any("3,000,000,000 tokens" in warning and "=0.0007" in warning for warning in usual.warnings)


def test_the_shakespeare_example_needs_its_corpus_only_to_run(tmp_path, bare):
    config = ROOT / "examples/shakespeare/config.yaml"
    assert orchestrator.plan(config).total_steps == 2000
    with pytest.raises(InputError, match=r"Pass data.train=PATH"):
        orchestrator.run(config, {"output": tmp_path / "run"}, in_process=True)
