"""Saving in the background, against a real full disk, real kills and a writer that wakes too late."""

import errno
import multiprocessing
import os
import signal
import threading
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import orchestrator
from orchestrator import InputError, TrainingError
from orchestrator.storage.locks import Superseded
from orchestrator.storage.logs import Appender
from orchestrator.storage.paths import StoragePath
from orchestrator.storage.retry import StorageFailure
from orchestrator.store.background import BackgroundWriter, HostCopy
from orchestrator.store.checkpoint_writer import CheckpointWriter
from orchestrator.store.checkpoints import newest_checkpoint, rewind
from orchestrator.store.records import State
from orchestrator.store.run_folder import MetricsFile, RunFolder, WriteFence, lock_output, read_metrics
from orchestrator.store.weights import read_weights
from tests.support.command import wait_until
from tests.support.disks import SmallDisk
from tests.support.plain import largest_difference
from tests.support.runs import result, rows, toy, weights


def filled(value, size=4):
    model = torch.nn.Linear(size, size, bias=False)
    torch.nn.init.constant_(model.weight, value)
    return model


def value_in(file):
    (value,) = read_weights(StoragePath.of(file))["weight"].unique().tolist()
    return value


def fence_on(path):
    (fence := WriteFence(StoragePath.of(path))).claim()
    return fence


def saver_in(path, background, before_checkpoint=None):
    metrics = SimpleNamespace(sync=before_checkpoint) if before_checkpoint else None
    return CheckpointWriter(fence_on(path).folder, 2, background, metrics)


@pytest.fixture
def disk(tmp_path_factory):
    with closing(SmallDisk(tmp_path_factory.mktemp("disk"), megabytes=4)) as small:
        yield small


def test_a_checkpoint_holds_its_own_step_though_training_and_a_new_best_overtake_it(tmp_path):
    may_write, model, moment = threading.Event(), filled(1), torch.ones(3)
    with BackgroundWriter(print) as background:
        saver = saver_in(tmp_path, background, before_checkpoint=may_write.wait)
        saver.keep_best(model.state_dict(), step=1)
        model.weight.data.fill_(2)
        saver.save(State(step=2, best={"step": 1}), model.state_dict(), optimizer := {"state": [moment], "lr": 0.1})
        model.weight.data.fill_(3)
        moment.zero_()
        optimizer["lr"] = 0.2
        saver.keep_best(model.state_dict(), step=3)
        assert not (tmp_path / "checkpoints").exists()
        may_write.set()
    checkpoint = newest_checkpoint(RunFolder(tmp_path))
    checkpoint.load_weights(model)
    stored = checkpoint.read_state()
    assert (model.weight.unique().item(), stored["state"][0].tolist(), stored["lr"]) == (2, [1, 1, 1], 0.1)
    assert (value_in(checkpoint.best_weights), value_in(tmp_path / "model.safetensors")) == (1, 3)


def test_a_snapshot_uses_its_memory_again_and_keeps_the_layout():
    snapshot, tensor = HostCopy(), torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
    first = snapshot.take({"a": tensor})["a"]
    second = snapshot.take({"a": tensor + 1, "sparse": torch.eye(2).to_sparse()})
    assert (second["a"].data_ptr(), second["a"].stride()) == (first.data_ptr(), tensor.stride())
    assert torch.equal(second["a"], tensor + 1) and torch.equal(second["sparse"].to_dense(), torch.eye(2))


def test_the_best_model_comes_back_if_it_is_moved_away_during_the_run(tmp_path):
    with BackgroundWriter(print) as background:
        (saver := saver_in(tmp_path, background)).keep_best(filled(1).state_dict(), step=1)
        wait_until((tmp_path / "model.safetensors").exists)
        (tmp_path / "model.safetensors").unlink()
        saver.save(State(step=2, best={"step": 1}), filled(2).state_dict(), {})
    assert value_in(tmp_path / "model.safetensors") == 1


def test_optimizer_state_that_could_not_be_loaded_is_refused_at_the_save(tmp_path):
    with pytest.raises(InputError, match="without running code"), BackgroundWriter(print) as background:
        saver_in(tmp_path, background).save(State(step=1), filled(1).state_dict(), {"odd": threading.Event})


@pytest.mark.parametrize("room", [0, 100_000, 400_000])  # for nothing, for part of the weights, and for them alone
def test_a_save_that_finds_the_disk_full_leaves_what_was_there_and_nothing_else(disk, room):
    def files():
        return {file: file.read_bytes() for file in (disk.path / "run").rglob("*") if file.is_file()}

    (disk.path / "run").mkdir()
    with pytest.raises(StorageFailure, match="No space left on device"), BackgroundWriter(print) as background:
        (saver := saver_in(disk.path / "run", background)).save(State(step=1), filled(1, 256).state_dict(), {})
        wait_until((disk.path / "run/model.safetensors").exists)
        background.make_way("checkpoint")
        before = files()
        disk.fill(but_for=room)
        saver.save(State(step=2), filled(2, 256).state_dict(), {"moment": torch.ones(256, 256)})
    assert files() == before


def test_lines_that_a_full_disk_refuses_are_written_whole_once_there_is_room(disk):
    lines = [f"{number:0999}\n" for number in range(20)]
    with closing(Appender(disk.path / "log")) as log:
        log.append(lines[0])
        disk.fill()
        for line in lines[1:]:
            log.append(line)
        with pytest.raises(OSError, match="No space"):
            log.sync()
        disk.make_room()
    assert (disk.path / "log").read_text() == "".join(lines)


@pytest.mark.parametrize("room_returns", [True, False])
def test_training_goes_on_over_a_full_disk_and_ends_as_if_it_had_not_been(disk, tmp_path, monkeypatch, room_returns):
    def train(output):
        sections = {"checkpoints": {"every": "2 steps"}, "evaluation": {"every": "2 steps"}}
        return orchestrator.run(toy("Points", output, training={"duration": "80 steps"}, **sections), in_process=True)

    def log(console, text):
        said.append(text)
        if text.startswith("step  3/80") and not is_resumed:
            wait_until((output / "checkpoints/step-000000002/manifest.json").exists)
            disk.fill()
        if text.startswith("step 75/80") and room_returns:
            disk.make_room()

    train(tmp_path)
    said, output, is_resumed = [], disk.path / "run", False
    monkeypatch.setattr("orchestrator.reporting.console.Console.log", log)
    if not room_returns:
        with pytest.raises(TrainingError, match=r"No space left.* resumes"):
            train(output)
        assert any(text.startswith("step 80/80") for text in said)
        assert orchestrator.load_model(output) and newest_checkpoint(RunFolder(output)).state.step == 2
        disk.make_room()
        is_resumed = True
        train(output)
    else:
        train(output)
        assert "Saving works again" in (output / "train.log").read_text()
    assert any("checkpoint of step 4" in text and "No space left" in text for text in said)
    assert (result(output)["status"], rows(output)) == ("completed", rows(tmp_path))
    assert largest_difference(weights(output), weights(tmp_path)) == 0


def save_for_ever(path, first_step):
    torch.set_num_threads(1)
    with BackgroundWriter(print) as background:
        saver = saver_in(path, background)
        for step in range(first_step, 10**6):
            saver.keep_best(filled(step, 128).state_dict(), step)
            saver.save(
                State(step=step, best={"step": step}), filled(step, 128).state_dict(), {"moment": torch.full([9], step)}
            )


@pytest.fixture
def saving_process(tmp_path):
    """Starts a process that does nothing but save, and returns it once it is well under way."""
    started = []

    def start(first_step):
        started.append(multiprocessing.get_context("fork").Process(target=save_for_ever, args=(tmp_path, first_step)))
        started[-1].start()
        wait_until(lambda: any(int(path.name[5:]) > first_step for path in tmp_path.glob("checkpoints/step-*")), 60)
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.join()


def test_a_kill_at_any_moment_of_a_save_leaves_a_whole_checkpoint_and_a_whole_model(tmp_path, saving_process):
    step, said, model = 0, [], filled(0, 128)
    for delay in range(15):
        process = saving_process(step + 1)
        time.sleep(delay / 1000)
        process.kill()
        process.join()
        checkpoint = rewind(RunFolder(tmp_path), said.append)
        assert checkpoint.state.step > step
        step = checkpoint.state.step
        checkpoint.load_weights(model)
        assert checkpoint.read_state()["moment"][0] == model.weight.unique() == step
        assert value_in(tmp_path / "model.safetensors") >= step
    assert said and all("is incomplete" in text for text in said)
    fence_on(tmp_path)
    assert not list(tmp_path.glob(".*partial*"))


def test_a_frozen_writer_that_wakes_after_a_restart_changes_nothing(tmp_path, saving_process):
    for delay in range(5):
        frozen = saving_process(1000 * delay + 1)
        time.sleep(delay / 500)
        os.kill(frozen.pid, signal.SIGSTOP)
        os.waitpid(frozen.pid, os.WUNTRACED)
        with BackgroundWriter(print) as background:
            saver = saver_in(tmp_path, background)
            step = rewind(RunFolder(tmp_path), print).state.step + 1  # the one that the other was about to write
            saver.keep_best(filled(-1, 128).state_dict(), step)
            saver.save(State(step=step, best={"step": step}), filled(-1, 128).state_dict(), {})
        os.kill(frozen.pid, signal.SIGCONT)
        frozen.join(60)
        checkpoint = newest_checkpoint(RunFolder(tmp_path))
        assert (frozen.exitcode, checkpoint.state.step) == (1, step)
        assert value_in(checkpoint.best_weights) == value_in(tmp_path / "model.safetensors") == -1


def test_an_earlier_rank_0_can_add_no_row_and_learns_that_it_is_superseded(tmp_path):
    earlier, folder = fence_on(tmp_path).folder, RunFolder(tmp_path)
    with closing(MetricsFile(earlier.metrics, 0)) as old:
        old.append({"step": 1})
        fence_on(tmp_path)
        with closing(MetricsFile(folder.metrics, 1)) as new:
            old.append({"step": 2, "stale": True})
            new.append({"step": 2})
    assert read_metrics(folder.metrics) == [{"step": 1}, {"step": 2}]
    with pytest.raises(Superseded):
        earlier.path.check_fence()


def saved(path, step, value):
    with BackgroundWriter(print) as background:
        saver_in(path, background).save(State(step=step), filled(value).state_dict(), {})


def test_a_rank_0_that_wakes_just_before_its_checkpoint_leaves_its_successors_whole(tmp_path):
    with pytest.raises(Superseded), BackgroundWriter(print) as background:
        stale = saver_in(tmp_path, background, before_checkpoint=lambda: saved(tmp_path, 1, value=2))
        stale.save(State(step=1), filled(1).state_dict(), {})
    assert value_in(newest_checkpoint(RunFolder(tmp_path)).best_weights) == 2


def test_a_rank_0_that_wakes_in_its_resume_leaves_a_save_that_is_under_way(tmp_path):
    stale = fence_on(tmp_path)
    fence_on(tmp_path)
    (begun := tmp_path / "checkpoints/step-000000001").mkdir(parents=True)
    with pytest.raises(Superseded):
        rewind(stale.folder, print)
    assert begun.exists()


def test_a_new_command_shuts_out_an_earlier_rank_0_before_it_has_workers_of_its_own(tmp_path):
    stale = fence_on(tmp_path)
    (tmp_path / ".writer-notes").touch()
    with lock_output(StoragePath.of(tmp_path), print), pytest.raises(Superseded):
        stale.folder.path.check_fence()
    assert (tmp_path / ".writer-notes").exists()


@pytest.mark.parametrize("number", [errno.EIO, errno.ESTALE])
def test_a_failed_read_of_a_manifest_does_not_condemn_its_checkpoint(tmp_path, monkeypatch, number):
    def fail_once(*_, **__):
        monkeypatch.undo()
        raise OSError(number, os.strerror(number))

    for step in (1, 2):
        saved(tmp_path, step, value=step)
    monkeypatch.setattr(Path, "open", fail_once)
    with pytest.raises(OSError, match=os.strerror(number)):
        rewind(RunFolder(tmp_path), print)
    assert rewind(RunFolder(tmp_path), print).state.step == 2
