import psutil
import pytest

import orchestrator
from orchestrator import InputError
from tests.support.plain import largest_difference
from tests.support.runs import column, result, toy, weights, written


def loaded(tmp_path, name, processes, **options):
    (tmp_path / "readers").mkdir(exist_ok=True)
    training = {"loader_processes": processes, "micro_batch_size": 3}
    return toy("Loaded", tmp_path / name, {"folder": str(tmp_path / "readers"), **options}, training=training)


def readers(tmp_path):
    return [int(file.name) for file in (tmp_path / "readers").iterdir()]


def test_loader_processes_change_neither_augmentation_nor_a_resume_and_end_with_the_run(ranks, tmp_path):
    ranks.train(loaded(tmp_path, "direct", 0), 1)
    assert not readers(tmp_path)
    ranks.train(loaded(tmp_path, "ahead", 2), 3, stop_after=2)
    ranks.train(loaded(tmp_path, "ahead", 1), 2)
    assert largest_difference(weights(tmp_path / "direct"), weights(tmp_path / "ahead")) < 1e-12
    assert column(tmp_path / "ahead", "val_loss") == pytest.approx(column(tmp_path / "direct", "val_loss"), abs=1e-12)
    assert len(readers(tmp_path)) >= 8
    assert not any(map(psutil.pid_exists, readers(tmp_path)))


def test_bad_input_in_a_loader_process_is_one_line_and_leaves_no_process(tmp_path):
    with pytest.raises(InputError) as caught:
        orchestrator.run(loaded(tmp_path, "run", 2, bad=7), in_process=True)
    assert str(caught.value) == "example 7 is damaged."
    assert readers(tmp_path) and not any(map(psutil.pid_exists, readers(tmp_path)))


def test_ctrl_c_reaches_no_loader_process_so_the_run_saves(command, tmp_path):
    config = loaded(tmp_path, "run", 1)
    config["training"]["duration"] = "1M steps"
    run = command("run", written(config, tmp_path / "config.yaml"), "--in-process", "evaluation.every=100%")
    run.wait_until(lambda: "  lr " in run.stdout)
    run.press_ctrl_c()
    run.finish(130)
    assert result(tmp_path / "run")["reason"] == "a signal asked it to stop"
    assert not run.processes()
