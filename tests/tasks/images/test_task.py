import json
import re
import shutil

import numpy as np
import pyarrow.csv
import pytest
import torch
from PIL import Image
from sklearn import metrics as oracle
from torch.nn.functional import cross_entropy

import orchestrator
from orchestrator.errors import InputError
from tests.support import plain
from tests.support.dummies import dummy_metrics
from tests.support.runs import ROOT, column, weights, written
from tests.tasks.images.pictures import EVERY_AUGMENTATION, config, encoded, invoke, noise, open_task, tinted, write

RANDOM = {"dropout": 0.2, "augment": EVERY_AUGMENTATION}


@pytest.fixture
def images(tmp_path):
    return tinted(tmp_path / "images")


def test_by_default_three_workers_match_a_plain_loop_over_the_files(ranks, images, tmp_path):
    values = config(images, tmp_path / "run")
    ranks.train(values | {"data": {"train": str(images), "validation": None}}, 3)

    files = sorted(images.glob("*/*.png"))
    inputs = torch.tensor(np.stack([Image.open(file) for file in files])).permute(0, 3, 1, 2).double() / 127.5 - 1
    targets, task = torch.arange(3).repeat_interleave(7), open_task(images)
    torch.manual_seed(0)
    model = task.model().double()
    losses = plain.train(
        model,
        torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.9),
        lambda rows: cross_entropy(model.network(inputs[rows]), targets[rows]),
        plain.batches(21, 6, steps=5),
    )
    assert plain.largest_difference(weights(tmp_path / "run"), model.state_dict()) < 1e-12
    assert column(tmp_path / "run", "train_loss") == pytest.approx(losses, abs=1e-12)


def test_dropout_and_augmentation_give_the_same_weights_on_any_workers_and_across_a_resume(ranks, images, tmp_path):
    def train(name, workers, **how):
        ranks.train(config(images, tmp_path / name, RANDOM, micro_batch_size=2), workers, **how)
        return weights(tmp_path / name)

    first = train("1", 1)
    assert plain.largest_difference(first, train("2", 2)) < 1e-12
    assert plain.largest_difference(first, train("3", 3)) < 1e-12
    assert plain.largest_difference(first, train("resumed", 1, stop_after=2)) > 1e-6
    assert plain.largest_difference(first, train("resumed", 1)) == 0


@pytest.mark.parametrize(
    ("shape", "options", "expected"),
    [
        ((1, 1), {}, (1, 1, 1)),
        ((3, 70, 3), {}, (3, 3, 70)),
        ((300, 400, 3), {}, (3, 96, 128)),
        ((9, 9), {"image_size": [33, 17], "colour": "rgb"}, (3, 33, 17)),
        ((9, 9, 3), {"image_size": 224, "colour": "gray"}, (1, 224, 224)),
    ],
)
def test_the_size_and_channels_follow_the_data_and_the_cnn_takes_any(tmp_path, shape, options, expected):
    image = encoded(np.zeros(shape, np.uint8))
    task = open_task(write(tmp_path, {"a/0.png": image, "b/0.png": image, "b/odd.png": 1}), options)
    pixels, _ = task.collate(list(task.dataset("train")))
    assert (pixels.dtype, pixels.shape[1:]) == (torch.uint8, expected)
    assert task.model()(pixels).shape == (3, 2)
    assert f"{expected[1]} × {expected[2]} in {'grey' if expected[0] == 1 else 'RGB'}" in " ".join(task.describe())


def test_the_metrics_are_scikit_learns_even_where_float32_probabilities_would_tie(images):
    generator = torch.Generator().manual_seed(0)
    targets = torch.randint(3, (2500,), generator=generator)
    logits = torch.randn(2500, 3, generator=generator) + torch.eye(3)[targets] + torch.tensor([19, 0, 0])
    predicted, probabilities = logits.argmax(1), logits.double().softmax(1)
    assert open_task(images).metrics({"logits": logits, "targets": targets}) == pytest.approx(
        {
            "accuracy": oracle.accuracy_score(targets, predicted),
            "f1": oracle.f1_score(targets, predicted, average="macro"),
            "auroc": oracle.roc_auc_score(targets, probabilities, multi_class="ovr"),
        }
    )


def test_the_baseline_is_the_dummy_classifiers(images):
    for file in sorted(images.glob("blue/*.png"))[:3]:
        file.unlink()
    task = open_task(images, validation=0.3)
    train, validation = ([label for _, label in task.dataset(split)] for split in ("train", "validation"))
    assert task.baseline().metrics == pytest.approx(dummy_metrics(train, validation))


def test_the_manuals_run_learns_and_then_works_when_moved_without_its_data(tmp_path, monkeypatch):
    page = (ROOT / "docs/images.md").read_text()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ORCHESTRATOR_CACHE", str(tmp_path / "cache"))
    (tmp_path / "config.yaml").write_text(re.search("```yaml\n(.*?)```", page, re.DOTALL)[1])
    tinted(tmp_path / "pets")
    orchestrator.run("config.yaml", {"output": "first", "resources.gpus": "none"}, in_process=True)
    (tmp_path / "runs").mkdir()
    run = shutil.move("first", "runs/pets")
    shutil.rmtree("pets"), shutil.rmtree("cache")

    new = tinted(tmp_path / "new", ["red", "blue"], each=2)
    assert json.loads(invoke("evaluate", run, "--data", new, "--json").stdout)["accuracy"] == 1
    files = sorted(new.glob("*/*.png"))
    model = orchestrator.load_model(run)
    for location, expected in [
        (new, files),
        (new / "red", files[2:]),
        (new / "*/1.*", files[1::2]),
        (files[0], files[:1]),
    ]:
        invoke("predict", run, location, "--out", "out.csv")
        table = pyarrow.csv.read_csv("out.csv").to_pydict()
        probabilities = model(model.read(*expected)).softmax(1)
        assert table.pop("probability") == pytest.approx(probabilities.amax(1).tolist())
        for name, values in zip(["blue", "green", "red"], probabilities.T.tolist(), strict=True):
            assert table.pop(f"probability_{name}") == pytest.approx(values, abs=1e-6)
        assert table == {"path": list(map(str, expected)), "prediction": [file.parent.name for file in expected]}
        (tmp_path / "out.csv").unlink()

    Image.open(files[-1]).save("photo.jpg")
    exec(re.search("```python\n(.*?)```", page, re.DOTALL)[1], names := {})
    assert names["label"] == "red"
    with pytest.raises(TypeError, match="takes uint8 pixels"):
        model(torch.rand(1, 3, 12, 12))
    assert "load_model" in invoke("export", run, "--out", "exported", status=2).output


def test_a_corrupt_image_ends_the_command_with_status_2_before_training(images, tmp_path):
    write(images, {"red/cut.JPG": encoded(noise(0, 64, 64), "JPEG")[:-200]})
    path = written(config(images, tmp_path / "run"), tmp_path / "config.yaml")
    assert "red/cut.JPG" in invoke("run", path, "--in-process", status=2).output
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_an_earlier_run_gives_its_framing_and_its_classes_where_they_cover_the_new_ones(images, tmp_path):
    origin = open_task(images).data_state
    fewer = open_task(write(tmp_path / "fewer", {"red/a.png": 1, "green/a.png": 2}), origin=origin)
    assert [(pixels.shape, target) for pixels, target in fewer.dataset("train")] == [((3, 12, 12), n) for n in (1, 2)]
    other = open_task(write(tmp_path / "other", {"red/a.png": 1, "pink/a.png": 2}), origin=origin)
    assert (other.data_state["classes"], other.data_state["framing"]) == (["pink", "red"], origin["framing"])
    assert "(blue, green, red)" in other.warnings()[0]


def test_a_newer_format_is_refused_by_name(images):
    with pytest.raises(InputError, match="format 2"):
        open_task(images, data_state={"format_version": 2})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image_size": "12x12"}, r"\[height, width\]"),
        ({"augment": {"flipp": True}}, "Did you mean .*flip"),
        ({"augment": {"shift": 12}}, "shift.*12 × 12"),
        ({"model": "some/model", "dropout": 0.1}, "dropout.*cnn"),
    ],
)
def test_a_wrong_option_is_refused(images, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        orchestrator.plan(config(images, tmp_path / "run", options))
