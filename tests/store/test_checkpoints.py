import json
import os
import shutil
import zlib

import pytest
import torch

from orchestrator import InputError
from orchestrator.events import Note, Started
from tests.support.plain import largest_difference
from tests.support.runs import column, rows, toy, weights


def config_for(output, **checkpoints):
    return toy(
        "Sentences",
        output,
        {"dropout": 0.3, "validation": 7},
        training={"duration": "3 epochs", "micro_batch_size": 2},
        optimizer={"name": "adamw", "lr": 0.01, "warmup": "4 steps", "schedule": "cosine"},
        checkpoints=checkpoints,
    )


@pytest.fixture(scope="module")
def unbroken(ranks, tmp_path_factory):
    output = tmp_path_factory.mktemp("unbroken")
    ranks.train(config_for(output), 2)
    return output


def assert_same_run(output, unbroken):
    assert largest_difference(weights(output), weights(unbroken)) < 1e-10
    assert rows(output) == [pytest.approx(row, abs=1e-10) for row in rows(unbroken)]


def resumed_step(ranks):
    return next(event.state.step for event in ranks.events if isinstance(event, Started))


def notes(ranks):
    return " ".join(event.text for event in ranks.events if isinstance(event, Note))


def names(output):
    return sorted(path.name for path in (output / "checkpoints").iterdir())


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
@pytest.mark.parametrize("stop_after", [1, 5, 7])
def test_stopped_on_two_workers_and_resumed_on_three(ranks, tmp_path, unbroken, stop_after, as_on_a_gpu):
    stopped = ranks.train(config_for(tmp_path), 2, stop_after, as_on_a_gpu)
    assert stopped.status == "interrupted"
    assert stop_after <= stopped.steps <= stop_after + as_on_a_gpu
    ranks.train(config_for(tmp_path), 3, as_on_a_gpu=as_on_a_gpu)
    assert resumed_step(ranks) == stopped.steps
    assert_same_run(tmp_path, unbroken)


def cut_short(name):
    return lambda folder: os.truncate(folder / name, (folder / name).stat().st_size // 2)


def flip_a_bit(folder):
    data = bytearray((folder / "model.safetensors").read_bytes())
    data[-1] ^= 1
    (folder / "model.safetensors").write_bytes(data)


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: (folder / "manifest.json").unlink(),
        lambda folder: (folder / "optimizer.pt").unlink(),
        *map(cut_short, ["manifest.json", "model.safetensors", "optimizer.pt"]),
        flip_a_bit,
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(ranks, tmp_path, unbroken, damage):
    config = config_for(tmp_path, every="3 steps")
    ranks.train(config, 2, stop_after=11)
    damage(tmp_path / "checkpoints/step-000000011")
    with (tmp_path / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 12, "exam')
    ranks.train(config, 3)
    assert resumed_step(ranks) == 9
    assert "step-000000011" in notes(ranks)
    assert_same_run(tmp_path, unbroken)


def test_with_no_whole_checkpoint_it_refuses_rather_than_start_over(ranks, tmp_path):
    ranks.train(config_for(tmp_path), 1, stop_after=6)
    flip_a_bit(tmp_path / "checkpoints/step-000000006")
    before = rows(tmp_path)
    with pytest.raises(InputError, match=r"No checkpoint is intact.*--restart"):
        ranks.train(config_for(tmp_path), 1)
    assert (rows(tmp_path), names(tmp_path)) == (before, ["step-000000006"])


def test_going_back_also_takes_the_model_back_to_the_best_of_that_time(ranks, tmp_path):
    def scripted(script):
        sections = {"evaluation": {"every": "1 step"}, "checkpoints": {"every": "2 steps"}, "optimizer": {"lr": 1}}
        return toy("Scripted", tmp_path, {"script": script}, training={"duration": "4 steps"}, **sections)

    ranks.train(scripted([2, 3, 1, 5]), 1)
    shutil.rmtree(tmp_path / "checkpoints/step-000000004")
    result = ranks.train(scripted([2, 3, 4, 5]), 1)
    assert result.best["step"] == weights(tmp_path)["weight"].item() - 1 == 1
    assert column(tmp_path, "val_loss") == [2, 3, 4, 5]


@pytest.mark.parametrize(
    ("every", "keep", "steps"),
    [
        ("4 steps", 2, [12, 15]),
        ("1 epoch", 9, [5, 10, 15]),
        ("50 examples", 9, [7, 14, 15]),
        ("1e-9 s", 3, [13, 14, 15]),
    ],
)
def test_checkpoints_come_at_any_interval_and_the_newest_are_kept(ranks, tmp_path, every, keep, steps):
    ranks.train(config_for(tmp_path, every=every, keep=keep), 2)
    assert names(tmp_path) == [f"step-{step:09d}" for step in steps]


def rewrite_manifest(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def test_loading_a_checkpoint_runs_no_code(ranks, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    ranks.train(config_for(tmp_path), 1, stop_after=1)
    folder = tmp_path / "checkpoints/step-000000001"
    torch.save(MakesAFolder(), folder / "optimizer.pt")
    data = (folder / "optimizer.pt").read_bytes()
    fingerprint = {"bytes": len(data), "crc32": zlib.crc32(data)}
    rewrite_manifest(folder, lambda manifest: manifest["files"].update({"optimizer.pt": fingerprint}))
    with pytest.raises(InputError, match="without running code"):
        ranks.train(config_for(tmp_path), 1)
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_of_a_newer_format_is_refused_not_taken_for_damage(ranks, tmp_path):
    ranks.train(config_for(tmp_path, every="1 step"), 1, stop_after=2)
    rewrite_manifest(tmp_path / "checkpoints/step-000000002", lambda manifest: manifest.update(format_version=3))
    with pytest.raises(InputError, match="format version 3"):
        ranks.train(config_for(tmp_path), 1)
