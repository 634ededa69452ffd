"""A run's life in its folder, through the Python API and without Ray."""

import json
import random
import shutil
import signal

import pytest
import torch

import orchestrator
from orchestrator import InputError, TrainingError
from orchestrator.storage.locks import lock_folder
from orchestrator.storage.paths import StoragePath
from tests.support.plain import largest_difference
from tests.support.runs import DIGITS, ROOT, TOYS, result, rows, toy, weights, written


def run(config, *overrides, **options):
    return orchestrator.run(config, overrides, in_process=True, **options)


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_folder_holds_what_the_manual_says(tmp_path):
    returned = run(toy("Points", tmp_path))
    names = "checkpoints code config.yaml environment.json metrics.jsonl model.safetensors plan.json result.json"
    names += " task.json train.log usage.json"
    assert sorted(path.name for path in tmp_path.iterdir()) == names.split()
    stored = result(tmp_path)
    assert [stored[key] for key in ("format_version", "status", "steps", "examples", "workers")] == [
        1,
        "completed",
        6,
        48,
        1,
    ]
    assert stored["final"] == returned.final == {"step": 6, "val_loss": rows(tmp_path)[-1]["val_loss"]}
    assert {tuple(row) for row in rows(tmp_path)} == {
        ("step", "examples", "lr", "train_loss", "grad_norm"),
        ("step", "examples", "val_loss"),
    }
    assert json.loads((tmp_path / "plan.json").read_text())["micro_batch_size"] == 8
    assert (tmp_path / "code/toys.py").read_text() == TOYS.read_text()


def test_the_stored_config_runs_as_it_is(tmp_path):
    run(DIGITS, f"output={tmp_path}/first", "training.duration=3 steps", "resources.gpus=none")
    run(tmp_path / "first/config.yaml", f"output={tmp_path}/second")
    assert largest_difference(weights(tmp_path / "first"), weights(tmp_path / "second")) == 0


def test_a_finished_run_only_prints_its_result(tmp_path, capsys):
    first, before = run(toy("Points", tmp_path)), files(tmp_path)
    assert run(toy("Points", tmp_path), "resources.workers=3") == first
    assert "already finished" in capsys.readouterr().out
    assert files(tmp_path) == before


def test_other_settings_are_refused_with_their_keys_and_nothing_is_lost(tmp_path):
    run(toy("Points", tmp_path))
    before = files(tmp_path)
    with pytest.raises(
        InputError, match=r"(?s)training.seed: 0 there, 1 here.*optimizer.lr: 0.1 there, 0.2 here.*--restart"
    ):
        run(toy("Points", tmp_path), "optimizer.lr=0.2", "training.seed=1")
    with pytest.raises(InputError, match="sise"):
        run(toy("Points", tmp_path), "task.options.sise=1", restart=True)
    assert files(tmp_path) == before


def test_restart_moves_the_run_aside_whole_and_leaves_other_files(tmp_path):
    run(toy("Points", tmp_path))
    before = files(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    for lr in (0.2, 0.3):
        run(toy("Points", tmp_path), f"optimizer.lr={lr}", restart=True)
    first, _ = sorted((tmp_path / "earlier").iterdir())
    assert files(first) == before
    assert (rows(tmp_path)[0]["lr"], (tmp_path / "notes.txt").read_text()) == (0.3, "mine")


@pytest.mark.parametrize("restart", [False, True])
def test_the_users_own_config_is_never_written_over(tmp_path, restart):
    config = written(toy("Points", "."), tmp_path / "config.yaml")
    before = files(tmp_path)
    with pytest.raises(InputError, match=r"config.yaml:\d+: output: .* would replace its config.yaml"):
        run(config, restart=restart)
    assert files(tmp_path) == before


def test_a_second_run_on_a_folder_is_refused(tmp_path):
    with lock_folder(StoragePath.of(tmp_path), print), pytest.raises(InputError, match="Another run is using"):
        run(toy("Points", tmp_path))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_at_that_step_and_the_same_call_resumes(tmp_path, number):
    config, handler = toy("Signalled", tmp_path / "run", {"signals": [int(number)]}), signal.getsignal(number)
    config["training"]["duration"] = "5 steps"
    with pytest.raises(KeyboardInterrupt):
        run(config)
    assert [result(tmp_path / "run")[key] for key in ("status", "steps")] == ["interrupted", 3]
    assert signal.getsignal(number) is handler
    run(config)
    run(toy("Points", tmp_path / "unbroken"), "training.duration=5 steps")
    assert rows(tmp_path / "run") == rows(tmp_path / "unbroken")


def test_a_second_signal_does_not_wait_for_a_checkpoint(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(toy("Signalled", tmp_path, {"signals": [2, 2]}))
    assert result(tmp_path)["status"] == "interrupted"
    assert not (tmp_path / "checkpoints").exists()


def test_a_resume_keeps_the_global_batch_and_says_when_the_micro_batch_changes(tmp_path):
    sizes = {"global_batch_size": None, "per_worker_batch_size": 8}
    config = toy(
        "Signalled", tmp_path, {"signals": [2]}, training=sizes, optimizer={"scale_lr": {"from_batch_size": 4}}
    )
    with pytest.raises(KeyboardInterrupt):
        run(config)
    plan = orchestrator.plan(config, ["resources.workers=2"])
    assert (plan.global_batch_size, plan.lr, plan.micro_batch_size) == (8, 0.2, 4)
    assert "from 8 to 4" in str(plan)


def test_a_failed_run_is_recorded_and_resumes_once_the_cause_is_gone(tmp_path):
    (tmp_path / "trouble").write_text("raise")
    options = {"trouble_file": str(tmp_path / "trouble"), "at": 4}
    config = toy("Troubled", tmp_path / "run", options, checkpoints={"every": "2 steps"})
    with pytest.raises(TrainingError, match=r"Rank 0 on .* failed.\nTraceback.*\n  File \".*toys.py"):
        run(config)
    assert result(tmp_path / "run")["status"] == "failed"
    assert "a typo in the task" in (tmp_path / "run/train.log").read_text()
    (tmp_path / "trouble").unlink()
    assert run(config).status == "completed"
    assert [row["step"] for row in rows(tmp_path / "run")] == [1, 2, 3, 4, 5, 6]


def test_a_diverged_run_fails(tmp_path):
    with pytest.raises(TrainingError, match=r"loss .*finite.* step 1\b"):
        run(toy("Given", tmp_path, {"train": [["nan", 1]]}))
    assert result(tmp_path)["status"] == "failed"


@pytest.mark.parametrize(
    ("returns", "words"), [("a mean", "must return Loss"), ("rows", "tensor of one number"), ("terms", "counts")]
)
def test_a_loss_of_the_wrong_shape_is_explained_and_a_run_without_steps_blocks_nothing(tmp_path, returns, words):
    with pytest.raises(InputError, match=words):
        run(toy("Mistaken", tmp_path, {"returns": returns}))
    assert run(toy("Points", tmp_path)).status == "completed"


def test_a_project_that_was_moved_resumes(tmp_path):
    (tmp_path / "here").mkdir()
    shutil.copy(TOYS, tmp_path / "here")
    config = toy("Signalled", "run", {"signals": [2]}, training={"duration": "5 steps"})
    config["task"]["name"] = "toys.py:Signalled"
    with pytest.raises(KeyboardInterrupt):
        run(written(config, tmp_path / "here/config.yaml"))
    (tmp_path / "here").rename(tmp_path / "there")
    assert run(tmp_path / "there/config.yaml").steps == 5


def test_the_callers_random_generators_are_left_as_they_were(tmp_path):
    before = torch.get_rng_state(), random.getstate()
    run(toy("Augmented", tmp_path))
    orchestrator.load_model(tmp_path)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1]


def test_the_example_of_an_own_task_learns(tmp_path):
    assert run(ROOT / "examples/own-task/config.yaml", f"output={tmp_path}").best["val_accuracy"] > 0.9


@pytest.mark.parametrize("name", ["config.yaml", "plan.json", "code/config-as-run.yaml"])
def test_restart_starts_afresh_whichever_record_is_missing(tmp_path, name):
    first = run(toy("Points", tmp_path))
    (tmp_path / name).unlink()
    with pytest.raises(InputError, match="--restart"):
        run(toy("Points", tmp_path), "training.seed=1")
    assert run(toy("Points", tmp_path), "training.seed=1", restart=True).final != first.final


def test_editing_the_stored_config_does_not_slip_a_change_past_the_check(tmp_path):
    run(toy("Points", tmp_path))
    stored = tmp_path / "config.yaml"
    stored.write_text(stored.read_text().replace("seed: 0", "seed: 1"))
    with pytest.raises(InputError, match="seed: 0 there, 1 here"):
        run(stored)


def test_a_resume_with_code_that_no_longer_fits_keeps_the_code_that_does(tmp_path):
    config = toy("Signalled", tmp_path / "run", {"signals": [2]})
    config["task"]["name"] = f"{shutil.copy(TOYS, tmp_path)}:Signalled"
    with pytest.raises(KeyboardInterrupt):
        run(config)
    (tmp_path / "toys.py").write_text(TOYS.read_text().replace("nn.Linear(8, 1))", "nn.Linear(8, 22))"))
    with pytest.raises(InputError, match="does not fit"):
        run(config)
    assert orchestrator.load_model(tmp_path / "run")[3].out_features == 1


@pytest.mark.parametrize(("task", "warnings"), [("Averaging", 1), ("Points", 0), ("Sentences", 0)])
def test_a_mean_given_for_a_sum_is_pointed_out_once(tmp_path, capsys, task, warnings):
    run(toy(task, tmp_path))
    assert capsys.readouterr().out.count("seems to be a mean") == warnings


def test_changed_code_is_named_on_a_resume_and_on_a_finished_run(tmp_path, capsys):
    config, source = toy("Signalled", tmp_path / "run", {"signals": [2]}), tmp_path / "toys.py"
    config["task"]["name"], config["training"]["duration"] = f"{shutil.copy(TOYS, source)}:Signalled", "5 steps"
    with pytest.raises(KeyboardInterrupt):
        run(config)
    for since, activation in (("last trained", "Sigmoid"), ("finished", "ReLU")):
        source.write_text(TOYS.read_text().replace("Tanh", activation))
        run(config)
        assert f"Changed since this run {since}: {source}." in capsys.readouterr().out
    (kept,) = (tmp_path / "run/earlier").glob("*/toys.py")
    assert kept.read_text() == TOYS.read_text()
    assert isinstance(orchestrator.load_model(tmp_path / "run/model.safetensors")[2], torch.nn.Sigmoid)


def test_more_workers_than_memory_can_hold_may_be_planned_but_not_started(tmp_path):
    config = toy("Points", tmp_path, resources={"workers": 10**6})
    assert orchestrator.plan(config).workers == 10**6
    with pytest.raises(InputError, match="1000000 workers cannot start"):
        orchestrator.run(config)
