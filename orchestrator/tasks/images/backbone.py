"""A pretrained model of transformers, with a new head."""

import copy
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from orchestrator.config.images import ImagesOptions
from orchestrator.errors import InputError
from orchestrator.tasks.images.fitted import Backbone
from orchestrator.tasks.images.framing import Framing
from orchestrator.tasks.images.preprocessor import at_size, check_agreement, framing_of, processor_for
from orchestrator.tasks.images.source import Label
from orchestrator.tasks.pretrained import as_files, fetching, from_files, import_transformers
from orchestrator.words import some_of

_KEY = "task.options.model"
_HEADS = ("classifier", "head", "dist_head")
_HEAD_DEVIATION = 0.01


def describe_backbone(options: ImagesOptions, earlier: Framing | None) -> tuple[Backbone, Framing]:
    """Reads only the model's two configs."""
    transformers, name = _transformers(), options.model
    with fetching(name, _KEY):
        hub = transformers.utils.hub
        revision = None if Path(name).is_dir() else hub.extract_commit_hash(hub.cached_file(name, "config.json"), None)
        pinned = {"revision": revision, "trust_remote_code": False}
        config = transformers.AutoConfig.from_pretrained(name, **pinned)
        if type(config) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
            raise ValueError(f"transformers cannot classify images with a {config.model_type} model")
        channels = getattr(getattr(config, "vision_config", config), "num_channels", 3)
        if channels not in (1, 3):
            raise ValueError(f"it takes {channels} channels, and an image has 1 or 3")
        processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil", **pinned)
        own = framing_of(processor, channels)
        check_agreement(processor, own, name)
    framing = earlier or own
    if options.image_size not in ("auto", (framing.height, framing.width)):
        framing = at_size(framing, *options.image_size)
    backbone = Backbone(
        name=name,
        revision=revision,
        model_type=config.model_type,
        config=as_files(config),
        preprocessor=as_files(processor if framing == own else processor_for(transformers, framing)),
        unused=[],
    )
    return backbone, framing


def try_out(backbone: Backbone, framing: Framing, classes: list[Label]) -> tuple[Backbone, list[str]]:
    """Fetch the weights once for all workers, and pass one image through. Return the findings and warnings."""
    network, lacking = _load(backbone, classes)
    try:
        with torch.enable_grad():
            network(torch.zeros(1, framing.channels, framing.height, framing.width)).logits.sum().backward()
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"{backbone.name} cannot take images {framing.height} high and {framing.width} wide: "
            f"{str(error).rstrip('.')}. Set task.options.image_size to auto, or to the size that the model names.",
            key="task.options.image_size",
        ) from None
    unused = [name for name, parameter in network.named_parameters() if parameter.grad is None]
    lacking = [name for name in lacking if name not in unused]
    warnings = [f"{backbone.name} has no fitting weights for {some_of(lacking, 3)}, which start at random."]
    return backbone.model_copy(update={"unused": unused}), warnings if lacking else []


def has_batch_norm(backbone: Backbone, classes: list[Label]) -> bool:
    with fetching(backbone.name, _KEY), torch.device("meta"):
        return any(isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d) for module in blank(backbone, classes).modules())


def pretrained(backbone: Backbone, classes: list[Label]) -> nn.Module:
    with torch.random.fork_rng(devices=[]):  # so that the head does not depend on what loading draws
        network, _ = _load(backbone, classes)
    # Loading keeps an old head that happens to have as many classes.
    for name, module in network.named_modules():
        if _is_head(name) and isinstance(module, nn.Linear):
            nn.init.normal_(module.weight, std=_HEAD_DEVIATION)
            nn.init.zeros_(module.bias)
    for name in backbone.unused:
        network.get_parameter(name).requires_grad_(False)
    return network.train()


def blank(backbone: Backbone, classes: list[Label]) -> nn.Module:
    auto_class = _transformers().AutoModelForImageClassification
    return cast(nn.Module, auto_class.from_config(_config(backbone, classes), dtype=torch.float32))


def keep_only_the_head_training(network: nn.Module) -> None:
    """Evaluation mode also stops BatchNorm's running statistics, which freezing leaves moving."""
    for name, parameter in network.named_parameters():
        if not _is_head(name):
            parameter.requires_grad_(False)
    for name, part in network.named_children():
        part.train(_is_head(name) or isinstance(part, nn.Dropout))  # dropout at this level belongs to the head


def export(network: nn.Module, backbone: Backbone, folder: Path) -> None:
    cast(Any, copy.deepcopy(network).float()).save_pretrained(folder)
    for name, text in backbone.preprocessor.items():
        (folder / Path(name).name).write_text(text, encoding="utf-8")


def _load(backbone: Backbone, classes: list[Label]) -> tuple[nn.Module, list[str]]:
    """Also return the weights outside the head that the model's files lack."""
    with fetching(backbone.name, _KEY):
        from safetensors import SafetensorError

        try:
            network, report = _transformers().AutoModelForImageClassification.from_pretrained(
                backbone.name,
                config=_config(backbone, classes),
                revision=backbone.revision,
                dtype=torch.float32,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                trust_remote_code=False,
            )
        except SafetensorError as error:
            raise ValueError(f"its weights are damaged: {error}") from None
        if not any(_is_head(name) for name, _ in network.named_parameters()):
            raise ValueError(f"the head of a {backbone.model_type} model is not known")
    lacking = [*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]
    return network, sorted(name for name in lacking if not _is_head(name))


def _config(backbone: Backbone, classes: list[Label]) -> Any:
    config = from_files(_transformers().AutoConfig, backbone.config)
    config.id2label = dict(enumerate(map(str, classes)))
    config.label2id = {name: number for number, name in config.id2label.items()}
    config.problem_type = "single_label_classification"
    return config


def _is_head(name: str) -> bool:
    return name.partition(".")[0] in _HEADS


def _transformers() -> Any:
    return import_transformers("A pretrained image model", _KEY)
