import pytest

import orchestrator
from orchestrator.commands.convergence import is_still_improving
from tests.support.runs import result


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([900, 700, 650, 630, 620, 615, 610, 605, 602.1, 602], True),  # flat at the end only as the rate decays
        ([-0.5, -0.6, -0.7, -0.8], True),  # an accuracy
        ([900, 700, 560, 559, 558.9, 558.8, 558.7, 558.6, 558.5, 558.4], False),
        ([9, 8, 7, 6, 5, 4, 3, 1, 2, 2], False),
        ([0, 0, 0, 0], False),
        ([5], False),
    ],
)
def test_a_run_is_still_improving_if_its_end_is_clearly_the_best(values, expected):
    assert is_still_improving(dict(enumerate(values, 1)), len(values)) is expected


@pytest.fixture
def line(tmp_path):
    """A config that fits a straight line, far too slowly."""
    (tmp_path / "line.csv").write_text("x,y\n" + "".join(f"{x},{3 * x + 0.5}\n" for x in range(50)))
    return {
        "task": {"name": "tabular", "options": {"hidden_sizes": []}},
        "data": {"train": str(tmp_path / "line.csv"), "target": "y"},
        "training": {"duration": "4 epochs", "global_batch_size": 20},
        "optimizer": {"lr": 0.02},
        "resources": {"gpus": "none"},
        "output": str(tmp_path / "run"),
    }


@pytest.mark.parametrize(("schedule", "flag"), [("constant", "extend"), ("cosine", "restart")])
def test_the_advice_to_train_longer_gives_the_result_of_a_longer_run(line, tmp_path, capsys, schedule, flag):
    line["optimizer"]["schedule"] = schedule
    first = orchestrator.run(line, in_process=True)
    assert result(line["output"])["train_longer"] == {"metric": "val_loss", "duration": "8 epochs", "flag": f"--{flag}"}
    assert orchestrator.run(line, in_process=True) == first
    printed = capsys.readouterr().out
    assert printed.count(f'"training.duration=8 epochs" --{flag}') == printed.count("training mean") == 2

    longer = {"training.duration": "8 epochs"}
    followed = orchestrator.run(line, longer, in_process=True, **{flag: True})
    fresh = orchestrator.run(line, longer | {"output": tmp_path / "fresh"}, in_process=True)
    assert followed.best == fresh.best
    assert followed.best["val_loss"] < first.best["val_loss"]


def test_a_run_without_validation_gets_no_baseline_and_no_advice(line):
    finished = orchestrator.run(line, {"data.validation": None}, in_process=True)
    assert (finished.baseline, finished.train_longer) == (None, None)


def test_a_run_that_reaches_its_target_at_the_last_step_gets_no_advice(line, tmp_path):
    reached = orchestrator.run(line, {"output": tmp_path / "first"}, in_process=True).best["val_loss"]
    finished = orchestrator.run(line, {"evaluation.early_stopping.target": reached}, in_process=True)
    assert (finished.status, finished.train_longer) == ("completed", None)
