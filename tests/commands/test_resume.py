import math
import shutil
import sys

import pytest
import torch

import orchestrator
from orchestrator import InputError
from orchestrator.commands.resume import extend
from orchestrator.config.loading import load_config
from orchestrator.reporting.console import Console
from orchestrator.store.run_folder import RunFolder
from tests.support import plain
from tests.support.runs import TOYS, column, result, toy, weights


def run(config, steps, extends=False, **changes):
    changes = {"training.duration": f"{steps} steps"} | changes
    if extends:
        extend(load_config(config, changes)[0], Console(sys.stdout))
    return orchestrator.run(config, changes, in_process=True)


def test_with_a_constant_rate_it_is_the_run_that_was_longer_from_the_start(tmp_path, capsys):
    config = toy("Sentences", tmp_path, optimizer={"name": "adamw", "lr": 0.01})
    run(config, 4)
    assert run(config, 11, extends=True).steps == 11
    expected, losses = plain.train_sentences(37, 8, 11, lambda weights: torch.optim.AdamW(weights, lr=0.01))
    assert plain.largest_difference(weights(tmp_path), expected) < 1e-12
    assert column(tmp_path, "train_loss") == pytest.approx(losses, abs=1e-12)
    assert "from the start" in capsys.readouterr().out
    assert run(config, 11, extends=True).steps == 11
    assert "already finished" in capsys.readouterr().out


def test_a_decay_is_taken_up_where_the_longer_run_would_be_and_the_jump_is_told(tmp_path, capsys):
    config = toy("Points", tmp_path, optimizer={"schedule": "cosine"})
    run(config, 4)
    run(config, 10, extends=True)

    def cosine(step, steps):
        return 0.1 * (1 + math.cos(math.pi * (step - 1) / steps)) / 2

    assert column(tmp_path, "lr") == pytest.approx([cosine(step, 4 if step <= 4 else 10) for step in range(1, 11)])
    assert f"from {cosine(4, 4):.3g} at step 4 to {cosine(5, 10):.3g} at the next" in capsys.readouterr().out


def test_the_finished_run_is_kept_and_can_be_loaded(tmp_path):
    run(config := toy("Points", tmp_path), 4)
    finished = weights(tmp_path)
    run(config, 10, extends=True)
    (kept,) = tmp_path.glob("earlier/*")
    assert (result(kept)["steps"], result(tmp_path)["steps"]) == (4, 10)
    assert plain.largest_difference(orchestrator.load_model(kept).state_dict(), finished) == 0


def test_a_stream_with_no_length_goes_on_where_it_was(tmp_path):
    run(toy("Streamed", tmp_path / "long"), 9)
    run(config := toy("Streamed", tmp_path / "extended"), 4)
    run(config, 9, extends=True)
    assert column(tmp_path / "extended", "train_loss") == column(tmp_path / "long", "train_loss")


@pytest.mark.parametrize(
    ("steps", "changes", "message"),
    [
        (3, {}, "needs more than the 4 steps"),
        (9, {"optimizer.lr": 1}, "optimizer.lr: 0.1 there, 1.0 here"),
        (9, {"output": "elsewhere"}, "holds no run to extend"),
    ],
)
def test_a_refusal_leaves_the_run_as_it_was(tmp_path, steps, changes, message):
    run(config := toy("Points", tmp_path), 4)
    with pytest.raises(InputError, match=message):
        run(config, steps, extends=True, **changes)
    assert (run(config, 4).steps, list(tmp_path.glob("earlier"))) == (4, [])


def test_a_run_that_stopped_early_is_refused_with_the_way_on(tmp_path):
    run(config := toy("Points", tmp_path, evaluation={"every": "1 step", "early_stopping": {"target": 99}}), 4)
    with pytest.raises(InputError, match=r"stopped at step 1 because .* task\.init_from="):
        run(config, 9, extends=True)


def test_code_that_has_changed_since_the_run_finished_is_warned_of(tmp_path, capsys):
    name = {"task.name": f"{shutil.copy(TOYS, tmp_path)}:Points"}
    run(config := toy("Points", tmp_path / "run"), 2, **name)
    (tmp_path / "toys.py").write_text(TOYS.read_text().replace("Tanh", "ReLU"))
    run(config, 3, extends=True, **name)
    assert "Changed since" in (tmp_path / "run/train.log").read_text()


def test_the_same_command_goes_on_after_an_end_between_the_plan_and_the_config(tmp_path, monkeypatch, capsys):
    run(config := toy("Points", tmp_path), 2)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(RunFolder, "write_config", lambda *_: sys.exit())
        run(config, 3, extends=True)
    assert run(config, 3, extends=True).steps == 3
    assert "from 2 steps to 3" in capsys.readouterr().out
