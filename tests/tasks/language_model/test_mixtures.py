"""Training on several corpora by their weights."""

import shutil

import pytest
import torch
from torch.nn.functional import cross_entropy

import orchestrator
from orchestrator.commands.inference import open_run
from orchestrator.commands.init import init
from orchestrator.errors import InputError
from orchestrator.tasks.language_model.task import LanguageModelTask
from tests.support.plain import largest_difference
from tests.support.runs import weights
from tests.tasks.language_model.corpora import config_for, prose, saved

TEXTS = {"web": prose(30, seed=1), "books": prose(300, seed=2)}


def mixed(folder, run="run", **sections):
    sources = [{"path": str(folder / "web.txt"), "weight": 3}, {"path": str(folder / "books.txt"), "weight": 1}]
    data = {"train": sources, "validation": 0.25}
    return config_for("", folder / run, {"tokenizer": "byte"}, data=data, **sections)


@pytest.fixture
def folder(tmp_path):
    for name, text in TEXTS.items():
        saved(tmp_path / f"project/{name}.txt", text)
    return tmp_path / "project"


def test_each_source_has_a_validation_loss_on_its_own_end(folder):
    config = mixed(folder, evaluation={"monitor": "val_web_perplexity", "every": "6 steps"})
    final = orchestrator.run(config, in_process=True).final
    model, sums = orchestrator.load_model(folder / "run"), {}
    for name, text in TEXTS.items():
        ids = torch.tensor(list(text.encode()))
        ids = ids[len(ids) * 3 // 4 :]
        windows = [ids[start : start + 9] for start in range(0, len(ids) - 1, 8)]
        total = sum(cross_entropy(model(one[None, :-1])[0], one[1:], reduction="sum").item() for one in windows)
        assert final[f"val_{name}_loss"] == pytest.approx(total / (len(ids) - 1), abs=1e-9)
        sums[total] = len(ids) - 1
    assert final["val_loss"] == pytest.approx(sum(sums) / sum(sums.values()), abs=1e-9)
    assert "75% from web" in " ".join(str(orchestrator.plan(config)).split())


def test_batches_follow_the_weights_and_not_the_sizes(folder, monkeypatch):
    seen, loss = [], LanguageModelTask.loss

    def watched(task, model, batch):
        seen.extend(bytes(row.tolist()) for row in batch[0] if orchestrator.context().step == 5 and model.training)
        return loss(task, model, batch)

    saved(folder / "web.txt", "w" * 50)
    monkeypatch.setattr(LanguageModelTask, "loss", watched)
    orchestrator.run(mixed(folder, training={"global_batch_size": 8}), in_process=True)
    assert (len(seen), seen.count(b"w" * 8)) == (8, 6)


def test_any_number_of_workers_and_a_resume_give_the_same_weights(folder, ranks):
    def config(run):
        return mixed(folder, run, training={"duration": "2 epochs", "global_batch_size": 33, "micro_batch_size": 8})

    ranks.train(config("one"), 1)
    assert ranks.train(config("resumed"), 2, stop_after=3).status == "interrupted"
    ranks.train(config("resumed"), 3)
    assert largest_difference(weights(folder / "one"), weights(folder / "resumed")) < 1e-10


def test_a_moved_run_finds_its_sources_and_names_the_one_that_changed(folder):
    orchestrator.run(mixed(folder), in_process=True)
    moved = shutil.move(folder, folder.with_name("moved"))
    assert list(open_run(moved / "run").loaded.examples("validation").sets) == ["web", "books"]
    saved(moved / "books.txt", prose(300, seed=3))
    with pytest.raises(InputError, match=r"moved/books\.txt was edited"):
        orchestrator.run(mixed(moved, training={"duration": "8 steps"}), in_process=True, extend=True)


def test_init_writes_each_sources_path_from_the_new_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)
    saved(folder / "web.txt", prose(300))
    project = init(folder / "new", "language-model", {"data.train": ["web.txt", {"path": "books.txt"}]})
    assert [source.path for source in project.config.data.train] == [f"{folder}/web.txt", f"{folder}/books.txt"]


def test_a_source_that_is_too_short_is_named(folder):
    saved(folder / "web.txt", "short")
    with pytest.raises(InputError, match=r"web\.txt leaves 3 token"):
        orchestrator.plan(mixed(folder))
