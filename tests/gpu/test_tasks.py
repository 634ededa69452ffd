"""The built-in tasks, a search and the commands that use a run, on a GPU and with no network."""

import json
import shutil

import pyarrow.csv
import pytest

import orchestrator
from tests.support.gpus import on_a_gpu
from tests.support.plain import largest_difference
from tests.support.runs import ROOT, column, last_weights, released_rows, resumed_at
from tests.tasks.huggingface import tiny
from tests.tasks.images.pictures import invoke

pytestmark = pytest.mark.gpu

ON_A_GPU = {"resources.gpus": "auto", "resources.workers": 1}


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(ROOT / "tests/store/formats/1", tmp_path / "project")


@pytest.mark.parametrize(
    ("name", "changes", "data"),
    [
        ("tabular", {"task.options.bins": 4}, "table.csv"),
        ("images", {}, "pictures"),
        ("images", {"task.options.model": "cnn"}, "pictures"),
        ("language-model", {}, None),
        ("huggingface", {}, "reviews.jsonl"),
    ],
    ids=["tabular", "pretrained images", "images", "language-model", "huggingface"],
)
def test_a_built_in_task_evaluates_resumes_and_predicts_as_on_a_cpu(project, capsys, name, changes, data):
    def run(output, steps, **options):
        lengths = {"training.duration": f"{steps} steps", "evaluation.every": "2 steps", "data.validation": 0.25}
        settings = lengths | changes | ON_A_GPU | {"output": project / output, "optimizer.schedule": "constant"}
        return orchestrator.run(project / f"{name}.yaml", settings, in_process=True, **options)

    whole = run("whole", 6)
    run("parts", 4)
    run("parts", 6, extend=True)
    assert resumed_at(capsys.readouterr().out) == [4]
    assert largest_difference(last_weights(project / "parts"), last_weights(project / "whole")) < 1e-10

    measured, predicted = [], []
    for gpus in ("auto", "none"):  # in this order, since a CPU command hides the cards
        where, out = f"resources.gpus={gpus}", project / f"{gpus}.csv"
        measured.append(json.loads(invoke("evaluate", project / "whole", where, "--json").stdout))
        if data:
            invoke("predict", project / "whole", project / data, where, "--out", out)
            predicted.append(pyarrow.csv.read_csv(out)["prediction"])
        else:
            predicted.append(invoke("generate", project / "whole", where, "--temperature=0", "--max-tokens=9").stdout)
    assert measured[0] == pytest.approx(measured[1], abs=1e-6)
    assert measured[0]["loss"] == pytest.approx(whole.best["val_loss"], abs=1e-10)
    assert predicted[0] == predicted[1]


@pytest.mark.parametrize("name", ["tabular", "language-model"])  # those without dropout
def test_a_run_that_a_release_stored_on_cpus_goes_on_to_the_same_figures(project, name):
    orchestrator.run(project / f"{name}.yaml", ON_A_GPU, in_process=True)
    expected = [json.loads(line) for line in (project / f"{name}-unbroken.jsonl").read_text().splitlines()]
    assert released_rows(project / name) == [pytest.approx(row, abs=1e-9) for row in expected]


def test_a_llama_is_tuned_in_bfloat16_and_generates(tmp_path, llama):
    options = {"method": "lora", "activation_checkpointing": True}
    config = tiny.config_for(tmp_path, llama, tiny.chats(), data={"validation": 0.25}, **options)
    result = orchestrator.run(config, ON_A_GPU | {"training.precision": "bfloat16"}, in_process=True)
    arguments = ["--prompt=the cat", "--temperature=0", "--max-tokens=4", "training.precision=float32"]
    texts = [
        invoke("generate", result.output, *arguments, f"resources.gpus={gpus}").stdout for gpus in ("auto", "none")
    ]
    assert texts[0] == texts[1]


def test_a_users_own_task_predicts_as_on_a_cpu(tmp_path):
    orchestrator.run(on_a_gpu("on_cards.py:Observed", tmp_path / "run", {"folder": str(tmp_path)}), in_process=True)
    for gpus in ("auto", "none"):
        invoke("predict", tmp_path / "run", "train", f"resources.gpus={gpus}", "--out", tmp_path / f"{gpus}.csv")
    assert (tmp_path / "auto.csv").read_text() == (tmp_path / "none.csv").read_text()


def test_a_users_own_transformer_needs_no_kernels_from_the_hub(tmp_path, llama):
    config = on_a_gpu("on_cards.py:OwnTransformer", tmp_path, {"folder": str(llama)}, evaluation={"every": "3 steps"})
    orchestrator.run(config, in_process=True)
    assert len(column(tmp_path, "val_loss")) == 2


def test_kernels_that_were_asked_for_are_fetched_before_the_first_step(tmp_path, llama, monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    monkeypatch.setenv("KERNELS_CACHE", str(tmp_path / "empty"))
    config = on_a_gpu("on_cards.py:OwnTransformer", tmp_path / "run", {"folder": str(llama)})
    with pytest.raises(orchestrator.TrainingError, match="kernels-community") as failure:
        orchestrator.run(config, in_process=True)
    assert failure.value.result.steps == 0


@pytest.mark.parametrize("goal", ["model", "speed"])
def test_a_search_fits_its_trials_to_a_card_that_holds_a_part_of_the_batch(tmp_path, goal):
    options = {"parts": 12, "size": 64, "validation": 32}
    sections = {"training": {"global_batch_size": 32, "duration": "8 epochs"}, "tune": {"budget": "5 trials"}}
    config = on_a_gpu("on_cards.py:Bulky", tmp_path, options, **sections)
    result = orchestrator.tune(config, {"tune.goal": goal, "tune.batch_sizes": [16, 32]}, in_process=True)
    trials = json.loads((tmp_path / "search/search.json").read_text())["trials"]
    assert trials and [trial for trial in trials if trial["ending"]["status"] == "failed"] == []
    assert orchestrator.run(result.best_config, in_process=True).is_finished
