"""The examples of tasks of one's own, against plain loops."""

import runpy

import pytest
import torch

from orchestrator.config.loading import load_config
from tests.support import plain
from tests.support.runs import ROOT, column, weights


def example(name, output, **overrides):
    settings = {"training.precision": "float64", "training.log_every": "1 step", "evaluation.every": "100%"}
    settings |= {"optimizer.warmup": None, "optimizer.schedule": "constant", "output": output}
    settings |= {key.replace("__", "."): value for key, value in overrides.items()}
    return load_config(ROOT / "examples" / name / "config.yaml", settings)[0].model_dump()


def source(name):
    return runpy.run_path(str(ROOT / "examples" / name / "task.py"))


def test_the_potential_on_2_workers_matches_a_plain_loop_over_single_structures(ranks, tmp_path):
    config = example("potential", tmp_path, task__options={"size": 45}, training__duration="6 steps")
    config["training"] |= {"global_batch_size": 16, "micro_batch_size": 3}
    result = ranks.train(config, 2)

    task = source("potential")["Clusters"](size=45)
    torch.manual_seed(0)
    model, data = task.model().double(), task.dataset("train")

    def errors(structures):
        each = [(s, model(s["positions"], s["pairs"], torch.zeros(len(s["forces"]), dtype=int), 1)) for s in structures]
        energy = torch.cat([predicted[0] - s["energy"] for s, predicted in each])
        return energy, torch.cat([predicted[1] - s["forces"] for s, predicted in each])

    def loss(rows):
        energy, forces = errors([data[row] for row in rows])
        return energy.square().mean() + 10 * forces.square().sum(1).mean()

    losses = plain.train(model, torch.optim.AdamW(model.parameters(), lr=2e-2), loss, plain.batches(45, 16, 6), clip=10)
    assert column(tmp_path, "train_loss") == pytest.approx(losses, rel=1e-10)
    assert plain.largest_difference(weights(tmp_path), model.state_dict()) < 1e-10
    assert result.final["val_forces_mae"] == pytest.approx(errors(task.dataset("validation"))[1].abs().mean().item())


def test_the_potentials_forces_are_its_energys_slope():
    names = source("potential")
    model, structure = names["Potential"](8, 8).double(), names["cluster"](torch.Generator().manual_seed(3))
    positions, rest = structure["positions"], (structure["pairs"], torch.zeros(len(structure["forces"]), dtype=int), 1)
    nudge = torch.zeros_like(positions).index_put((torch.tensor(0), torch.tensor(1)), torch.tensor(1e-6, dtype=float))
    slope = (model(positions + nudge, *rest)[0] - model(positions - nudge, *rest)[0]) / 2e-6
    assert model(positions, *rest)[1][0, 1].item() == pytest.approx(-slope.item(), rel=1e-5)


def test_the_moving_average_survives_a_resume_on_other_workers_and_equals_torchs(ranks, tmp_path):
    config = example("ema", tmp_path, training__duration="7 steps")
    assert ranks.train(config, 2, stop_after=3).status == "interrupted"
    ranks.train(config, 3)

    names = source("ema")
    torch.manual_seed(0)
    network, (inputs, rings) = names["Rings"]().model().double().network, names["rings"](4096, 1)
    average = torch.optim.swa_utils.AveragedModel(
        network, avg_fn=lambda old, new, steps: old.lerp(new, 9 / (int(steps) + 9))
    )
    average.update_parameters(network)

    def loss(rows):
        logits = torch.cat([network(inputs[rows[start : start + 64]].double()) for start in range(0, 256, 64)])
        return torch.nn.functional.cross_entropy(logits, rings[rows])

    optimizer = torch.optim.AdamW(network.parameters(), lr=1e-2)
    optimizer.register_step_post_hook(lambda *_: average.update_parameters(network))
    plain.train(network, optimizer, loss, plain.batches(4096, 256, 7))
    expected = dict(average.module.named_parameters())
    saved = weights(tmp_path)
    assert plain.largest_difference({name: saved[f"average.{name}"] for name in expected}, expected) < 1e-10
    assert saved["average.1.running_mean"].abs().max() > 0


def test_the_recommender_stops_itself_alike_on_1_and_3_workers(ranks, tmp_path):
    results = [ranks.train(example("dict-batches", tmp_path / f"{n}", evaluation__every="1 epoch"), n) for n in (1, 3)]
    assert [result.status for result in results] == ["early_stopped"] * 2
    assert results[0].steps == results[1].steps and results[0].best["val_ordered"] > 0.98
    assert plain.largest_difference(weights(tmp_path / "1"), weights(tmp_path / "3")) < 1e-10
