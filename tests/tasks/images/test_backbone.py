import shutil

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

import orchestrator
from orchestrator.errors import InputError
from tests.support import plain
from tests.support.runs import weights
from tests.tasks.images.pictures import EVERY_AUGMENTATION, config, encoded, invoke, noise, open_task, tinted

SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 8}
SCALING = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
MODELS = {
    "resnet": (
        transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], layer_type="basic", num_labels=3),
        transformers.ConvNextImageProcessorPil(size={"shortest_edge": 16}, crop_pct=0.8, **SCALING),
    ),
    "vit": (
        transformers.ViTConfig(**SMALL, intermediate_size=8, hidden_dropout_prob=0.2),
        transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}, **SCALING),
    ),
    "dinov2": (
        transformers.Dinov2Config(**SMALL),
        transformers.BitImageProcessorPil(size={"shortest_edge": 19}, crop_size=16, **SCALING),
    ),
}


def saved(name, root, dtype=torch.float32):
    model_config, processor = MODELS[name]
    torch.manual_seed(1)
    transformers.AutoModelForImageClassification.from_config(model_config).to(dtype).save_pretrained(root / name)
    processor.save_pretrained(root / name)
    return str(root / name)


@pytest.fixture
def images(tmp_path):
    return tinted(tmp_path / "images")


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("shape", "levels"), [((37, 50), 0), ((50, 37), 0), ((9, 9), 0), ((10, 400), 1)])
def test_the_pixels_are_those_of_the_models_own_processor(images, tmp_path, name, shape, levels):
    model = open_task(images, {"model": saved(name, tmp_path)}, estimate=True).blank_model()
    model.network = torch.nn.Identity()
    expected = MODELS[name][1](Image.fromarray(noise(0, *shape)), return_tensors="pt")["pixel_values"]
    rounding = (levels + 0.001) / 255 / min(SCALING["image_std"])
    torch.testing.assert_close(model(model.read(encoded(noise(0, *shape)))), expected, atol=rounding, rtol=0)


def test_the_body_is_pretrained_in_float32_and_the_head_is_new_even_where_the_old_one_fits(images, tmp_path):
    task = open_task(images, {"model": saved("resnet", tmp_path, torch.bfloat16)})
    stored, states = load_file(tmp_path / "resnet/model.safetensors"), []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        states.append(task.model().network.state_dict())
    assert {key for key in stored if not torch.equal(stored[key].float(), states[0][key])} == {
        "classifier.1.weight",
        "classifier.1.bias",
    }
    heads = [state["classifier.1.weight"] for state in states]
    assert torch.equal(heads[0], heads[1]) and not torch.equal(heads[0], heads[2])
    assert {tensor.dtype for tensor in states[0].values()} == {torch.float32, torch.int64}


@pytest.mark.parametrize("name", MODELS)
def test_every_trainable_parameter_gets_a_gradient(images, tmp_path, name):
    task = open_task(images, {"model": saved(name, tmp_path)})
    model = task.model()
    task.loss(model, task.collate(list(task.dataset("train")))).total.backward()
    idle = {key: parameter.requires_grad for key, parameter in model.named_parameters() if parameter.grad is None}
    assert idle == ({"network.dinov2.embeddings.mask_token": False} if name == "dinov2" else {})


def test_a_vit_with_dropout_gets_the_same_weights_on_two_workers_and_across_a_resume(ranks, images, tmp_path):
    options = {"model": saved("vit", tmp_path), "augment": EVERY_AUGMENTATION}
    ranks.train(config(images, tmp_path / "one", options, micro_batch_size=2), 1)
    ranks.train(config(images, tmp_path / "two", options, micro_batch_size=2), 2, stop_after=2)
    ranks.train(config(images, tmp_path / "two", options, micro_batch_size=2), 2)
    assert plain.largest_difference(weights(tmp_path / "one"), weights(tmp_path / "two")) < 1e-12


def test_training_the_head_leaves_the_body_and_its_running_statistics_alone(ranks, images, tmp_path):
    ranks.train(config(images, tmp_path / "run", {"model": saved("resnet", tmp_path), "method": "head"}), 2)
    stored, trained = load_file(tmp_path / "resnet/model.safetensors"), weights(tmp_path / "run")
    changed = {key for key in stored if not torch.equal(stored[key].double(), trained[f"network.{key}"].double())}
    assert changed == {"classifier.1.weight", "classifier.1.bias"}
    assert trained["network.classifier.1.bias"].any()


@pytest.mark.parametrize(("name", "size"), [("vit", "auto"), ("resnet", "auto"), ("resnet", [24, 32])])
def test_an_export_gives_transformers_the_same_logits_and_labels(images, tmp_path, name, size):
    options = {"model": saved(name, tmp_path), "image_size": size}
    orchestrator.run(config(images, tmp_path / "run", options, precision="float32"), in_process=True)
    shutil.rmtree(images), shutil.rmtree(tmp_path / name)
    run = shutil.move(tmp_path / "run", tmp_path / "moved")
    invoke("export", run, "--out", tmp_path / "out")

    ours, picture = orchestrator.load_model(run), noise(0, 40, 50)
    theirs = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "out")
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path / "out", backend="pil")
    expected = theirs(**processor(picture, return_tensors="pt")).logits
    torch.testing.assert_close(ours(ours.read(encoded(picture))), expected, atol=1e-6, rtol=0)
    assert theirs.config.id2label == {0: "blue", 1: "green", 2: "red"}


def test_a_model_that_cannot_be_used_is_refused_before_training(images, tmp_path):
    def refused(message, origin=None, **options):
        with pytest.raises(InputError, match=message):
            open_task(images, options, origin=origin)

    vit, resnet = saved("vit", tmp_path), saved("resnet", tmp_path)
    refused("32 high", model=vit, image_size=32)
    refused(f"Set task.options.model to {vit}", origin=open_task(images, {"model": vit}).data_state)
    refused("cannot load nobody/nothing", model="nobody/nothing")
    transformers.GPT2Config().save_pretrained(tmp_path / "text")
    refused("classify.*gpt2", model=str(tmp_path / "text"))
    transformers.MobileViTImageProcessorPil(size=16, crop_size=16).save_pretrained(vit)
    refused("image processor", model=vit)
    (tmp_path / "resnet/model.safetensors").write_bytes(b"cut off")
    refused("weights are damaged", model=resnet)
