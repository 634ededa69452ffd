"""Checkpoints of format 2: each rank's own files, the best model by reference, and frozen weights stored once."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import orchestrator
from orchestrator import InputError
from orchestrator.commands.inference import open_run
from orchestrator.events import Started
from orchestrator.storage.paths import StoragePath
from orchestrator.store.frozen import unchanged
from orchestrator.store.packing import pack
from orchestrator.store.run_folder import RunFolder
from orchestrator.store.tensor_files import open_tensors, write_tensors
from tests.support.plain import largest_difference
from tests.support.runs import job_for, weights
from tests.support.sharded import gap, plain_stack, stack

WIDE = {"width": 300}
FROZEN_BYTES = 8 * 300 * (13 + 2 * 33)
BEST_AT_2 = {"keep": "best", "mode": "max"}


def resumed_step(ranks):
    return next(event.state.step for event in ranks.events if isinstance(event, Started))


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def frozen(output, sharding="none", does="", **sections):
    """All but the last block's output layer is frozen."""
    config = stack(output, sharding, does, options=WIDE, **sections)
    config["task"]["freeze"] = ["embedding", "blocks.[01]", "blocks.2.[uo]*"]
    return config


def freeze(model):
    for part in filter(None, (model.embedding, *model.blocks[:2], model.blocks[2].up, model.blocks[2].other)):
        part.requires_grad_(False)


@pytest.fixture(scope="module")
def expected():
    return plain_stack(prepare=freeze, **WIDE)


def test_a_file_has_the_bytes_that_safetensors_writes_and_is_read_by_rows(tmp_path):
    types = (torch.bool, torch.int16, torch.bfloat16, torch.float32, torch.float64, torch.int64, torch.complex128)
    state = {f"é{number}": (torch.rand(5, 3) * 9).to(dtype).T for number, dtype in enumerate(types)}
    state |= {"lone": torch.tensor(2.0), "empty": torch.zeros(0, 2), "extra": {"unit": "feet"}}
    save_file(pack(state), tmp_path / "theirs", {"step": "3"})
    receipt = write_tensors(state, tmp_path / "ours", {"step": "3"})
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()
    assert receipt["bytes"] == (tmp_path / "ours").stat().st_size
    stored = open_tensors([StoragePath.of(tmp_path / "theirs")]).values
    assert torch.equal(stored["é2"][1:3], state["é2"][1:3])
    assert (stored["lone"].read().tolist(), stored["extra"]) == (2, {"unit": "feet"})


def test_a_sharded_checkpoint_is_safetensors_and_json_and_each_rank_writes_its_rows(ranks, tmp_path):
    ranks.train(stack(tmp_path, "full"), 3)
    files = [path for path in (tmp_path / "checkpoints").rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".safetensors", ".json"}
    parts = [load_file(path)["embedding.weight"] for path in sorted(tmp_path.glob("checkpoints/step-*/model-*"))]
    assert [len(part) for part in parts] == [5, 5, 3]
    assert torch.equal(torch.cat(parts), weights(tmp_path)["embedding.weight"])


def cut_short(name):
    return lambda folder: os.truncate(folder / name, (folder / name).stat().st_size - 1)


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: (folder / "manifest.json").unlink(),
        lambda folder: (folder / "optimizer-00001.safetensors").unlink(),
        *map(cut_short, ["model-00001.safetensors", "state.json"]),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(ranks, tmp_path, damage):
    config = stack(tmp_path, "full", checkpoints={"every": "3 steps"})
    ranks.train(config, 2, stop_after=5)
    damage(tmp_path / "checkpoints/step-000000005")
    ranks.train(config, 2)
    assert resumed_step(ranks) == 3
    assert gap(tmp_path, plain_stack()[-1]) < 1e-10


@pytest.mark.parametrize("lost", ["checkpoints/best-000000002/model-00001.safetensors", "model.safetensors"])
def test_the_best_model_outlives_the_loss_of_either_of_its_copies(ranks, tmp_path, lost):
    config = stack(tmp_path, "full", evaluation=BEST_AT_2)
    ranks.train(config, 2, stop_after=5)
    (tmp_path / lost).unlink()
    ranks.train(config, 3)
    assert resumed_step(ranks) == 5
    assert gap(tmp_path, plain_stack()[1]) < 1e-10


def test_only_the_newest_checkpoints_and_the_best_models_that_they_need_are_kept(ranks, tmp_path):
    config = stack(tmp_path, "optimizer", evaluation={"keep": "best"}, checkpoints={"every": "1 step", "keep": 3})
    ranks.train(config, 2)
    manifests = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("checkpoints/step-*/manifest.json"))]
    assert [one["state"]["step"] for one in manifests] == [5, 6, 7]
    needed = {f"best-{one['state']['best']['step']:09}" for one in manifests}
    assert {path.name for path in tmp_path.glob("checkpoints/best-*")} == needed


def test_a_rank_that_cannot_write_one_checkpoint_costs_only_that_one(ranks, tmp_path, monkeypatch):
    failing = "save.path.mkdir() if (rank, save.step) != (1, 4) else open('/')"
    fault = ("orchestrator.store.sharded_writer:ShardedWriter._write_part", "save.path.mkdir()", failing)
    monkeypatch.setattr(ranks, "fault", fault)
    ranks.train(stack(tmp_path, "full", checkpoints={"every": "2 steps", "keep": 9}), 2)
    assert [path.name[-1] for path in sorted((tmp_path / "checkpoints").iterdir())] == ["2", "6", "7"]
    assert "could not save the checkpoint of step 4" in ranks.notes
    assert gap(tmp_path, plain_stack()[-1]) < 1e-10


@pytest.mark.parametrize("keep", ["best", "last"])
def test_frozen_weights_are_stored_once_under_any_sharding(ranks, tmp_path, expected, keep):
    sections = {"evaluation": {"keep": keep}, "checkpoints": {"every": "1 step"}}
    for sharding, workers, steps in (("full", 3, 2), ("none", 1, 1), ("optimizer", 2, 2), ("full", 2, None)):
        result = ranks.train(frozen(tmp_path, sharding, **sections), workers, steps)
        stored = [key for file in tmp_path.glob("checkpoints/*/model-*") for key in load_file(file)]
        assert "blocks.2.down.weight" in stored and "embedding.weight" not in stored
    assert gap(tmp_path, expected[(result.best["step"] if keep == "best" else 7) - 1]) < 1e-10


@pytest.mark.parametrize("sharding", ["none", "full"])
def test_frozen_weights_from_another_run_come_back_without_that_run(ranks, tmp_path, sharding):
    ranks.train(stack(tmp_path / "origin", "none", options=WIDE), 1)
    origin, config = weights(tmp_path / "origin"), frozen(tmp_path / "run", sharding)
    config["task"]["init_from"] = str(tmp_path / "origin")
    ranks.train(config, 2, stop_after=2)
    (tmp_path / "run/model.safetensors").unlink()
    ranks.run(job := job_for(config, 2), stop_after=2)
    shutil.rmtree(tmp_path / "origin")
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    ranks.run(job)
    expected = plain_stack(prepare=lambda model: (model.load_state_dict(origin, strict=False), freeze(model)), **WIDE)
    assert gap(tmp_path / "run", expected[-1]) < 1e-10

    shutil.rmtree(tmp_path / "run")
    damaged = shutil.copytree(tmp_path / "copy", tmp_path / "run") / "model.safetensors"
    place = (data := damaged.read_bytes()).index(origin["embedding.weight"].numpy().tobytes())
    damaged.write_bytes(data[:place] + data[place + 8 : place + 16] + data[place : place + 8] + data[place + 16 :])
    with pytest.raises(InputError, match=r"needs the frozen weights embedding\.weight.*Restore that file"):
        ranks.run(job)


@pytest.mark.parametrize(
    ("sharding", "damage"), [("none", lambda data: data[:-9]), ("full", lambda data: data[:-4096] + bytes(4096))]
)
def test_a_resume_mends_damaged_frozen_weights_that_the_task_can_make_again(
    ranks, tmp_path, expected, sharding, damage
):
    ranks.train(config := frozen(tmp_path, sharding), 2, stop_after=3)
    (file := tmp_path / "model.safetensors").write_bytes(damage(file.read_bytes()))
    ranks.train(config, 2)
    assert gap(tmp_path, expected[-1]) < 1e-10


def test_a_run_starts_from_a_checkpoint_in_parts_and_not_from_one_part(ranks, tmp_path, expected):
    ranks.train(frozen(tmp_path / "origin", "full", checkpoints={"every": "6 steps"}), 2)
    config = stack(tmp_path / "run", "none", options=WIDE, optimizer={"lr": 0})
    config["task"]["init_from"] = str(tmp_path / "origin/checkpoints/step-000000006")
    ranks.train(config, 1)
    assert gap(tmp_path / "run", expected[5]) < 1e-10
    with pytest.raises(InputError, match="only a part of a checkpoint"):
        orchestrator.plan(config, {"task.init_from": f"{config['task']['init_from']}/model-00000.safetensors"})


@pytest.mark.parametrize(("sharding", "does"), [("optimizer", "unfreezes"), ("full", "average in the model")])
def test_a_frozen_weight_that_the_task_changes_is_saved(ranks, tmp_path, sharding, does):
    config = stack(tmp_path, sharding, does, options=WIDE, checkpoints={"every": "1 step"})
    ranks.train_in_parts(config, 2, 1, 3)
    assert gap(tmp_path, plain_stack(does, **WIDE)[-1]) < 1e-10


def test_a_step_that_keeps_the_best_model_and_saves_reads_the_frozen_weights_once(tmp_path, monkeypatch, expected):
    calls = []
    monkeypatch.setattr(
        "orchestrator.store.frozen.unchanged", lambda *given: calls.append(given[1]) or unchanged(*given)
    )
    orchestrator.run(frozen(tmp_path, evaluation={"every": "100%", "keep": "best"}), in_process=True)
    assert sum(map(bool, calls)) == 2  # the other is when the best model is loaded for the test
    assert gap(tmp_path, expected[-1]) < 1e-10


def test_a_run_in_format_1_goes_on_without_its_frozen_weights_in_each_checkpoint(tmp_path, monkeypatch, expected):
    config = frozen(tmp_path, evaluation=BEST_AT_2, training={"duration": "4 steps"})
    with monkeypatch.context() as earlier:
        earlier.setattr("orchestrator.store.frozen.MIN_BYTES", 1 << 40)
        best = orchestrator.run(config, in_process=True).best["step"]
    assert (tmp_path / "checkpoints/step-000000004/optimizer.pt").exists()
    result = orchestrator.run(config, {"training.duration": "7 steps"}, in_process=True, extend=True)
    assert size_of(tmp_path / "checkpoints/step-000000007") < FROZEN_BYTES
    assert result.best["step"] == best and gap(tmp_path, expected[best - 1]) < 1e-10
    stored = open_run(tmp_path, step=7).model.named_parameters()
    assert largest_difference(dict(stored), expected[-1]) < 1e-10
    with pytest.raises(InputError, match=r"--step: .* has the weights of step .*4, 7, and not of 5"):
        open_run(tmp_path, step=5)


def test_a_search_starts_from_a_checkpoint_whose_frozen_weights_only_its_run_has(tmp_path):
    orchestrator.run(stack(tmp_path / "origin", "none", options=WIDE), in_process=True)
    config = frozen(tmp_path / "run")
    config["task"]["init_from"] = str(tmp_path / "origin")
    reached = orchestrator.run(config, in_process=True).final["val_loss"]
    search = {"tune.goal": "speed", "tune.start_from": tmp_path / "run", "tune.budget": "1 trial", "optimizer.lr": 1e-9}
    orchestrator.tune(config, search | {"output": tmp_path / "search"}, in_process=True)
    (trial,) = json.loads((tmp_path / "search/search/search.json").read_text())["trials"]
    assert trial["ending"]["curve"][0][1] == pytest.approx(reached, rel=1e-4)


def test_a_large_frozen_model_is_not_written_again_until_the_run_stops(tmp_path, monkeypatch, expected):
    monkeypatch.setattr("orchestrator.store.model_file.MAX_REWRITTEN_BYTES", FROZEN_BYTES // 2)
    config, folder = frozen(tmp_path, checkpoints={"every": "1 step"}), RunFolder(tmp_path)
    with monkeypatch.context() as crash, pytest.raises(orchestrator.TrainingError):
        crash.setattr("orchestrator.engine.loop._finish", None)
        orchestrator.run(config, in_process=True)
    assert gap(tmp_path, expected[0]) < 1e-10 and folder.model_update.size() < FROZEN_BYTES / 4
    assert largest_difference(dict(orchestrator.load_model(tmp_path).named_parameters()), expected[-1]) < 1e-10
    orchestrator.run(config, in_process=True)
    assert gap(tmp_path, expected[-1]) < 1e-10 and not folder.model_update.exists()
