"""The examples of tasks of one's own, against plain loops."""

import runpy

import pytest
import torch
from torch.nn.functional import cross_entropy, normalize
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from orchestrator.config.loading import load_config
from tests.support import plain
from tests.support.runs import ROOT, column, weights

IN_FLOAT32 = {"training__precision": "float32", "training__log_every": "100%"}


def example(name, output, **overrides):
    settings = {"training.precision": "float64", "training.log_every": "1 step", "evaluation.every": "100%"}
    settings |= {"optimizer.warmup": None, "optimizer.schedule": "constant", "output": output}
    settings |= {key.replace("__", "."): value for key, value in overrides.items()}
    return load_config(ROOT / "examples" / name / "config.yaml", settings)[0].model_dump()


def source(name):
    return runpy.run_path(str(ROOT / "examples" / name / "task.py"))


def full_batches(size, batch_size, steps):
    return [rows for rows in plain.batches(size, batch_size, 2 * steps) if len(rows) == batch_size][:steps]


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


def test_the_image_recipe_survives_a_resume_on_other_workers_and_equals_torchs_average(ranks, tmp_path):
    """Without mixup, whose draws a plain loop cannot repeat. The last 2 steps are past the short batch."""
    config = example("image-recipe", tmp_path, training__duration="33 steps", optimizer__schedule="onecycle")
    config["task"]["options"] |= {"mixup": 0, "width": 2}
    assert ranks.train(config, 2, stop_after=3).status == "interrupted"
    ranks.train(config, 3)

    names = source("image-recipe")
    torch.manual_seed(0)
    model, (pictures, labels) = names["Shapes"](width=2).model().double(), names["shapes"](4000, 1)
    average, accuracies = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=True), []

    def loss(rows):
        logits = torch.cat([model(part) for part in pictures[rows].double().split(64)])
        accuracies.append((logits.argmax(1) == labels[rows]).double().mean().item())
        return cross_entropy(logits, labels[rows], label_smoothing=0.1)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9, nesterov=True, weight_decay=5e-4)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.2, 33, cycle_momentum=False)
    optimizer.register_step_post_hook(lambda *_: average.update_parameters(model))
    plain.train(model, optimizer, loss, full_batches(4000, 128, 33), scheduler=scheduler)
    expected = {name: one for name, one in average.module.state_dict().items() if one.is_floating_point()}
    saved = weights(tmp_path)
    assert plain.largest_difference({name: saved[name] for name in expected}, expected) < 1e-10
    assert column(tmp_path, "train_accuracy") == accuracies


def test_the_image_recipe_mixes_only_in_training_and_learns(ranks, tmp_path):
    result = ranks.train(example("image-recipe", tmp_path, training__duration="5 epochs", **IN_FLOAT32), 1)
    names = source("image-recipe")
    model, (pictures, labels) = names["Shapes"]().model().eval(), names["shapes"](1000, 3)
    model.load_state_dict(weights(tmp_path))
    assert result.test["test_loss"] == pytest.approx(cross_entropy(model(pictures), labels).item(), rel=1e-5)
    assert result.test["test_accuracy"] > 0.8  # chance is 0.25


def test_the_contrastive_model_on_3_workers_matches_a_plain_loop_over_whole_batches(ranks, tmp_path):
    result = ranks.train(example("contrastive", tmp_path, training__duration="35 steps"), 3)

    names = source("contrastive")
    torch.manual_seed(0)
    model, (pictures, captions) = names["Towers"](64).double(), names["pairs"]()

    def similarities(rows):
        return normalize(model.image(pictures[rows].double())) @ normalize(model.text(captions[rows])).T

    def loss(rows):
        logits, labels = model.logit_scale.exp() * similarities(rows), torch.arange(256)
        return (cross_entropy(logits, labels) + cross_entropy(logits.T, labels)) / 2

    towers = [*model.image.parameters(), *model.text.parameters()]
    groups = [{"params": towers, "weight_decay": 0.1}, {"params": [model.logit_scale], "weight_decay": 0}]
    losses = plain.train(model, torch.optim.AdamW(groups, lr=5e-3), loss, full_batches(8000, 256, 35))
    assert column(tmp_path, "train_loss") == pytest.approx(losses, rel=1e-10)
    assert plain.largest_difference(weights(tmp_path), model.state_dict()) < 1e-10
    recall = (similarities(slice(8000, 9000)).argmax(1) == torch.arange(1000)).double().mean().item()
    assert result.final["val_recall_at_1"] == pytest.approx(recall) and recall > 0.8  # chance is 0.001


def test_the_gan_draws_rings_that_cover_the_data_better_than_its_mean_does(ranks, tmp_path):
    result = ranks.train(example("gan", tmp_path, training__duration="400 steps", **IN_FLOAT32), 1)
    real = source("gan")["rings"](512, 2).flatten(1)
    assert result.final["val_real_to_fake"] < 0.75 * (real - real.mean(0)).norm(dim=1).mean()
    assert result.kept == "last" and list(tmp_path.glob("orchestrator-media/val_samples*/*.png"))


@pytest.mark.parametrize("name", ["gan", "image-recipe"])
def test_the_noise_and_the_mixing_are_the_same_on_1_and_3_workers(name, ranks, tmp_path):
    one, three = (ranks.train(example(name, tmp_path / f"{n}", training__duration="4 steps"), n) for n in (1, 3))
    assert one.final == pytest.approx(three.final, rel=1e-10)
    assert plain.largest_difference(weights(tmp_path / "1"), weights(tmp_path / "3")) < 1e-10


def test_the_recommender_stops_itself_alike_on_1_and_3_workers(ranks, tmp_path):
    results = [ranks.train(example("dict-batches", tmp_path / f"{n}", evaluation__every="1 epoch"), n) for n in (1, 3)]
    assert [result.status for result in results] == ["early_stopped"] * 2
    assert results[0].steps == results[1].steps and results[0].best["val_ordered"] > 0.98
    assert plain.largest_difference(weights(tmp_path / "1"), weights(tmp_path / "3")) < 1e-10
