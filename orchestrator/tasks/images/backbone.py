"""A pretrained transformers model with a new head.

Its image processor is too slow to train with, so it is translated to a `Framing`, and back for an export.
"""

import copy
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from PIL import Image
from safetensors import SafetensorError
from torch import nn

from orchestrator.errors import InputError
from orchestrator.formatting import abbreviated_list
from orchestrator.tasks.images.framing import Framing, as_pixels
from orchestrator.tasks.images.sources import Label
from orchestrator.tasks.images.spec import ImagesOptions
from orchestrator.tasks.images.state import Backbone
from orchestrator.tasks.pretrained import as_files, fetching, from_files, import_transformers

_KEY = "task.options.model"
_HEADS = ("classifier", "head", "dist_head")
_HEAD_STD = 0.01
_MAX_LEVELS_APART = 2  # of 255


def read_backbone(options: ImagesOptions, earlier: Framing | None) -> tuple[Backbone, Framing]:
    """Read the model's config and its processor's, but no weights. `earlier` is the framing of `task.init_from`."""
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
        own = _framing_of(processor, channels)
        _check_agreement(processor, own, name)
    framing = earlier or own
    if options.image_size not in ("auto", (framing.height, framing.width)):
        framing = _at_size(framing, *options.image_size)
    backbone = Backbone(
        name=name,
        revision=revision,
        model_type=config.model_type,
        config=as_files(config),
        preprocessor=as_files(processor if framing == own else _processor_for(transformers, framing)),
        unused=[],
    )
    return backbone, framing


def check_backbone(backbone: Backbone, framing: Framing, classes: list[Label]) -> tuple[Backbone, list[str]]:
    """Fetch the weights once for all workers, and pass one image through.

    Return the backbone with its unused parameters named, and any warnings.
    """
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
    warning = f"{backbone.name} has no fitting weights for {abbreviated_list(lacking, 3)}, which start at random."
    return backbone.model_copy(update={"unused": unused}), [warning] if lacking else []


def pretrained_network(backbone: Backbone, classes: list[Label]) -> nn.Module:
    """The network with the pretrained weights and a new head."""
    with torch.random.fork_rng(devices=[]):  # so that the head does not depend on what loading draws
        network, _ = _load(backbone, classes)
    # Loading keeps an old head that happens to have as many classes.
    for name, module in network.named_modules():
        if _is_head(name) and isinstance(module, nn.Linear):
            nn.init.normal_(module.weight, std=_HEAD_STD)
            nn.init.zeros_(module.bias)
    for name in backbone.unused:
        network.get_parameter(name).requires_grad_(False)
    return network.train()


def blank_network(backbone: Backbone, classes: list[Label]) -> nn.Module:
    auto_class = _transformers().AutoModelForImageClassification
    return cast(nn.Module, auto_class.from_config(_config(backbone, classes), dtype=torch.float32))


def freeze_all_but_head(network: nn.Module) -> None:
    """Freeze the body, and put it in evaluation mode, without which BatchNorm's running statistics would move."""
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
    """Return the pretrained network, and the names of the weights outside the head that its files lack."""
    with fetching(backbone.name, _KEY):
        try:
            network, report = _transformers().AutoModelForImageClassification.from_pretrained(
                backbone.name,
                config=_config(backbone, classes),
                revision=backbone.revision,
                dtype=torch.float32,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                trust_remote_code=False,
                use_kernels=False,  # or a GPU would fetch them from the Hub, unpinned, in the middle of the run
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


def _framing_of(processor: Any, channels: int) -> Framing:
    """The framing that does what a processor does. Raises ValueError for one that gives no fixed size."""
    size, crop = dict(processor.size or {}), dict(getattr(processor, "crop_size", None) or {})
    side, fraction = size.get("shortest_edge"), getattr(processor, "crop_pct", None)
    resized: tuple[int, int] | int | None = (size["height"], size["width"]) if "height" in size else side
    if getattr(processor, "do_center_crop", False) and crop:
        height, width = crop["height"], crop["width"]
        resized = int(side / fraction) if side and fraction else resized
    elif side and fraction:  # ConvNeXt's rule, which ResNet and others use
        height, width, resized = side, side, int(side / fraction) if side < 384 else (side, side)
    elif isinstance(resized, tuple):
        height, width = resized
    else:
        raise ValueError("its preprocessor config gives no fixed image size")
    mean, deviation = (processor.image_mean, processor.image_std) if processor.do_normalize else (0.0, 1.0)
    return Framing(
        height=height,
        width=width,
        channels=channels,
        resized=resized or (height, width),
        resample=int(Image.Resampling.BILINEAR if processor.resample is None else processor.resample),
        mean=np.broadcast_to(mean, channels).tolist(),
        deviation=np.broadcast_to(deviation, channels).tolist(),
    )


def _check_agreement(processor: Any, framing: Framing, name: str) -> None:
    """Refuse a processor with steps of its own, without which the pretrained weights would be fed wrongly."""
    down, across = np.mgrid[: 2 * framing.height, : 3 * framing.width]
    ramps = np.stack([down / down.max(), across / across.max(), 1 - across / across.max()], axis=2)
    probe = Image.fromarray((255 * ramps).astype(np.uint8)).convert("L" if framing.channels == 1 else "RGB")
    normalised = processor(probe, return_tensors="np")["pixel_values"][0]
    mean, deviation = (np.reshape(values, (-1, 1, 1)) for values in (framing.mean, framing.deviation))
    ours = as_pixels(framing.framed(probe))
    if normalised.shape != ours.shape or abs(255 * (normalised * deviation + mean) - ours).max() > _MAX_LEVELS_APART:
        raise InputError(
            f"{_KEY}: the image processor of {name} does more than resize, crop and normalise. "
            "Choose another model, or write a task of your own.",
            key=_KEY,
        )


def _at_size(framing: Framing, height: int, width: int) -> Framing:
    """The framing that shows the same part of a picture at another size."""
    down, across = height / framing.height, width / framing.width
    if isinstance(framing.resized, int):
        resized: tuple[int, int] | int = round(framing.resized * max(down, across))
    else:
        resized = round(framing.resized[0] * down), round(framing.resized[1] * across)
    return framing.model_copy(update={"height": height, "width": width, "resized": resized})


def _processor_for(transformers: Any, framing: Framing) -> Any:
    """An image processor that does what the framing does. BiT's can express any framing."""
    resized = framing.resized
    return transformers.BitImageProcessorPil(
        size={"shortest_edge": resized} if isinstance(resized, int) else {"height": resized[0], "width": resized[1]},
        crop_size={"height": framing.height, "width": framing.width},
        resample=framing.resample,
        image_mean=framing.mean,
        image_std=framing.deviation,
        do_convert_rgb=framing.channels == 3,
    )
