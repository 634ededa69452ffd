import io
import json
from contextlib import nullcontext

import pytest
from click.testing import CliRunner

from orchestrator import TrainingError
from orchestrator.cli import main
from orchestrator.commands import verify
from orchestrator.commands.diagnosis import likely_cause, returns_a_mean
from orchestrator.config.loading import load_config
from orchestrator.reporting.console import Console
from tests.support.reproducible import reproducible
from tests.support.runs import DIGITS, column, hooked, job_for, recipe, toy, written
from tests.support.sharded import stack


@pytest.mark.ray
def test_a_task_that_depends_on_the_order_of_a_set_fails(command, tmp_path):
    config = written(toy("InSetOrder", tmp_path / "run"), tmp_path / "config.yaml")
    assert "Failed: the largest difference" in command("verify", config).finish(1).stdout


@pytest.fixture
def trained(ranks, monkeypatch):
    """Has `ranks` stand in for Ray's process. Holds each job's logged global batch sizes."""
    sizes = []

    class OnRanks:
        def start_private(self, devices):
            pass

        def train(self, job, report, signals):
            try:
                result = ranks.run(job)
            except AssertionError as error:  # the task's own
                raise TrainingError(str(error)) from None
            for event in ranks.events:
                report(event)
            sizes.append(column(job.config.output, "global_batch_size"))
            return result

    monkeypatch.setattr(verify, "RayProcess", lambda **_: nullcontext(OnRanks()))
    return sizes


def test_digits_with_dropout_gives_the_same_weights_on_1_and_2_workers(trained, tmp_path):
    changes = ("task.options.dropout=0.3", "training.micro_batch_size=auto", f"output={tmp_path / 'run'}")
    done = CliRunner().invoke(main, ["verify", str(DIGITS), "--json", *changes])
    assert (done.exit_code, len(trained)) == (0, 5)
    assert json.loads(done.stdout)["largest_difference"] < 1e-12
    assert "float64" in done.stderr and "micro-batch size, 32" in done.stderr and "another seed" in done.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("sharding", ["optimizer", "full"])
def test_a_sharded_config_is_compared_with_one_worker(trained, tmp_path, sharding):
    verdict = verify.verify(load_config(stack(tmp_path, sharding))[0], [1, 2], 4, False, Console(io.StringIO()))
    assert verdict.passed and verdict.largest_difference < 1e-12


def test_a_reproducible_config_is_compared_by_checksum_in_its_own_precision(trained, tmp_path):
    config = written(
        reproducible("resnet.py:ResNet", tmp_path, training={"precision": "bfloat16"}), tmp_path / "c.yaml"
    )
    done = CliRunner().invoke(main, ["verify", str(config), "--json"])
    verdict = json.loads(done.stdout)
    assert (done.exit_code, verdict["tolerance"], done.stderr.count(verdict["checksum"][:16])) == (0, 0, 3)
    assert "in bfloat16" in done.stderr


def test_a_reproducible_config_fails_on_a_difference_far_below_any_tolerance(trained, tmp_path):
    config, _ = load_config(reproducible("unequal.py:Unequal", tmp_path, {"fault": "rounding"}))
    verdict = verify.verify(config, [1, 2], 5, False, Console(io.StringIO()))
    assert not verdict.passed and 0 < verdict.largest_difference < 1e-5


@pytest.mark.parametrize("task", ["OneCycle", "Averaged", "Everything", "Sets", "Lengths"])
def test_recipes_pass_though_they_go_by_the_runs_length_or_its_evaluations(trained, tmp_path, task):
    sections = {
        "Sets": {
            "evaluation": {"intervals": {"costly": "2 epochs"}},
            "optimizer": {"schedule": "plateau", "patience": 0},
        },
        "Lengths": {"training": {"micro_batch_size": "auto", "micro_batch_tokens": 18, "drop_last": True}},
    }
    config, _ = load_config(hooked(tmp_path, task, **sections.get(task, {})))
    verdict = verify.verify(config, [1, 2], 5, False, Console(io.StringIO()))
    assert verdict.passed and verdict.largest_difference < 1e-12


def test_an_unseeded_source_fails_and_is_named(trained, tmp_path):
    config, _ = load_config(toy("Careless", tmp_path, {"fault": "unseeded data"}))
    verdict = verify.verify(config, [1, 2], 5, False, Console(said := io.StringIO()))
    assert not verdict.passed and verdict.cause.startswith("dataset()") and "unseeded" in verdict.cause
    assert verdict.cause in said.getvalue()


@pytest.mark.parametrize(
    ("task", "options", "micro_batch_size", "words"),
    [
        ("Recipe", {"hook": "step on self"}, 4, "A checkpoint does not hold self.step"),
        ("Recipe", {"hook": "in-batch", "layer": "dropout"}, "auto", "other examples in its micro-batch"),
        ("Recipe", {"layer": "batch norm"}, "auto", "BatchNorm (the layer layer)"),
        ("Recipe", {"layer": "batch norm"}, 4, None),
        ("Recipe", {"optimizer": "sharded"}, "auto", None),
        ("Watchful", {"keeps": "evaluations"}, 4, "evaluating changes what training does"),
        ("Watchful", {"keeps": "a score"}, 4, "val_score is 1.0 and then 3.0"),
        ("Watchful", {"keeps": "all rows"}, 4, None),
    ],
)
def test_the_own_micro_batch_an_evaluation_and_a_resume_are_tried(
    trained, tmp_path, task, options, micro_batch_size, words
):
    config, _ = load_config(recipe(tmp_path, task, {"micro_batch_size": micro_batch_size}, **options))
    verdict = verify.verify(config, [1, 2], 5, False, Console(io.StringIO()))
    assert verdict.passed == (words is None)
    assert words in verdict.cause if words else verdict.largest_difference < 1e-12


@pytest.mark.parametrize(("steps", "sizes"), [(2, [4, 9]), (5, [4, 9, 9, 16, 16])])
def test_stages_are_shortened_so_that_their_boundaries_are_crossed(trained, tmp_path, steps, sizes):
    stages = [{"size": 4, "until": "20%"}, {"size": 9, "until": "50 epochs"}, {"size": 16}]
    training = {"duration": "100 epochs", "global_batch_size": stages}
    config, _ = load_config(toy("Sentences", tmp_path, {"dropout": 0.5}, training=training))
    verdict = verify.verify(config, [1, 3], steps, False, Console(said := io.StringIO()))
    assert verdict.passed and verdict.largest_difference < 1e-12
    assert trained[:2] == [sizes, sizes]
    assert "4 then 9" in said.getvalue()


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("unseeded model", "initial weights"),
        ("unseeded data", "collate()"),
        ("unseeded loss", "loss()"),
        ("own generator", "dataset keeps state"),
        ("counter", "between micro-batches"),
        ("rank", "reads the rank"),
    ],
)
def test_each_kind_of_fault_gets_its_own_cause(tmp_path, fault, words):
    job = job_for(toy("Careless", tmp_path, {"fault": fault}), 2)
    assert words in likely_cause(job.config, job.plan, job.data_state)


@pytest.mark.parametrize(("task", "is_mean"), [("Averaging", True), ("Sentences", False), ("TwoTerms", False)])
def test_a_mean_is_found_though_equal_micro_batches_would_hide_it(tmp_path, task, is_mean):
    job = job_for(toy(task, tmp_path), 1)
    assert returns_a_mean(job.config, job.plan, None) == is_mean
