import shutil

import pytest
import torch
from safetensors.torch import save_file

import orchestrator
from orchestrator import InputError
from orchestrator.events import Note
from tests.support import plain
from tests.support.runs import ROOT, column, toy, weights
from tests.support.toys import Layers, points


def layers(output, options=None, steps=4, **task):
    training = {"duration": f"{steps} steps", "micro_batch_size": 4}
    config = toy("Layers", output, options, training=training, evaluation={"every": "100%"})
    return config | {"task": config["task"] | task}


@pytest.fixture
def origin(ranks, tmp_path):
    ranks.train(layers(tmp_path / "origin", {"extra": True}), 1)
    return str(tmp_path / "origin")


def notes(ranks):
    return "\n".join(event.text for event in ranks.events if isinstance(event, Note))


@pytest.mark.parametrize("workers", [1, 3])
def test_a_new_head_on_a_frozen_body_follows_a_plain_loop(ranks, tmp_path, origin, workers):
    ranks.train(layers(tmp_path / "run", {"outputs": 2}, init_from=origin, freeze=["body"]), workers)

    torch.manual_seed(0)
    model, (inputs, targets) = Layers(outputs=2).model().double(), points(40, seed=len("train"))
    model.body.load_state_dict({k[5:]: v for k, v in weights(origin).items() if k.startswith("body.")})
    model.body.eval()
    losses = plain.train(
        model,
        torch.optim.SGD(model.head.parameters(), lr=0.1),
        lambda rows: (model(inputs[rows].double()) - targets[rows]).square().sum() / len(rows),
        plain.batches(40, 8, 4),
    )
    assert column(tmp_path / "run", "train_loss") == pytest.approx(losses, abs=1e-12)
    assert plain.largest_difference(weights(tmp_path / "run"), model.state_dict()) < 1e-12
    assert "7 of the model's 9 tensors loaded" in notes(ranks)
    assert "head.weight ([1, 8] there, [2, 8] here)" in notes(ranks)
    assert "so ignored (2): extra.bias, extra.weight" in notes(ranks)
    assert "18 of the model's 66 parameters are trained" in notes(ranks)


def test_a_model_is_found_inside_another_and_the_other_way_round(ranks, tmp_path, origin):
    options = {"extra": True, "wrapped": True}
    ranks.train(layers(tmp_path / "outer", options, init_from=origin, freeze="inner.body.*"), 1)
    assert "11 of the model's 11 tensors loaded, into its part inner" in notes(ranks)
    ranks.train(layers(tmp_path / "back", {"tied": True}, init_from=f"{tmp_path}/outer/model.safetensors"), 1)
    assert "11 of the model's 12 tensors loaded, from that model's part inner" in notes(ranks)
    assert "so left as built (1): again.bias" in notes(ranks)
    assert torch.equal(weights(tmp_path / "outer")["inner.body.0.weight"], weights(origin)["body.0.weight"])


def test_a_resume_goes_on_from_its_checkpoint_with_the_origin_gone(ranks, tmp_path, origin):
    ranks.train(layers(tmp_path / "whole", init_from=origin), 1)
    config = layers(tmp_path / "resumed", init_from=origin)
    orchestrator.run(config, in_process=True)
    (tmp_path / "resumed/result.json").unlink()
    shutil.rmtree(origin)
    assert orchestrator.run(config, in_process=True).status == "completed"
    assert plain.largest_difference(weights(tmp_path / "whole"), weights(tmp_path / "resumed")) < 1e-12


@pytest.mark.parametrize(
    ("task", "words"),
    [
        ({"init_from": "nowhere"}, "nowhere does not exist"),
        ({"init_from": "origin/metrics.jsonl"}, "is not a whole .safetensors file"),
        ({"init_from": "other"}, "nothing in .* fits the model"),
        ({"freeze": ["bdy"]}, "'bdy' matches no parameter. The model has body.0.weight"),
        ({"freeze": ["*"]}, "leaves no parameter to train"),
    ],
)
def test_a_start_that_cannot_work_is_refused(ranks, tmp_path, monkeypatch, origin, task, words):
    ranks.train(toy("Sentences", tmp_path / "other"), 1)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=words):
        orchestrator.run(layers(tmp_path / "run", **task), in_process=True)


def test_a_run_cannot_restart_from_its_own_weights(tmp_path):
    origin = orchestrator.run(layers(tmp_path), in_process=True).output
    with pytest.raises(InputError, match="this run's own folder"):
        orchestrator.run(layers(origin, init_from=origin), in_process=True, restart=True)


def test_adapters_are_never_left_behind(tmp_path, origin):
    save_file(weights(origin) | {"head.lora_A.default.weight": torch.ones(1, 8)}, tmp_path / "lora.safetensors")
    with pytest.raises(InputError, match="export command"):
        orchestrator.run(layers(tmp_path / "run", init_from=f"{tmp_path}/lora.safetensors"), in_process=True)


def test_weights_for_another_number_of_heads_are_refused(tmp_path, origin):
    (tmp_path / "origin/config.json").write_text('{"n_head": 2}')
    changes = {"data.train": __file__, "task.init_from": origin, "output": tmp_path / "run"}
    with pytest.raises(InputError, match="for 2 attention heads, and this model has 4"):
        orchestrator.plan(ROOT / "examples/shakespeare/config.yaml", changes)
