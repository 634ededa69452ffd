"""Between a `Framing` and the image processors of transformers, which are too slow to train with."""

from typing import Any

import numpy as np
from PIL import Image

from orchestrator.errors import InputError
from orchestrator.tasks.images.framing import Framing, as_pixels

_MOST_LEVELS_APART = 2  # of 255


def framing_of(processor: Any, channels: int) -> Framing:
    """Raises ValueError for a processor that gives no fixed size."""
    size, crop = dict(processor.size or {}), dict(getattr(processor, "crop_size", None) or {})
    side, share = size.get("shortest_edge"), getattr(processor, "crop_pct", None)
    resized: tuple[int, int] | int | None = (size["height"], size["width"]) if "height" in size else side
    if getattr(processor, "do_center_crop", False) and crop:
        height, width = crop["height"], crop["width"]
        resized = int(side / share) if side and share else resized
    elif side and share:  # ConvNeXt's rule, which ResNet and others use
        height, width, resized = side, side, int(side / share) if side < 384 else (side, side)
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


def check_agreement(processor: Any, framing: Framing, name: str) -> None:
    """Some processors have steps of their own. Without them the pretrained weights would be fed wrongly."""
    down, across = np.mgrid[: 2 * framing.height, : 3 * framing.width]
    ramps = np.stack([down / down.max(), across / across.max(), 1 - across / across.max()], axis=2)
    probe = Image.fromarray((255 * ramps).astype(np.uint8)).convert("L" if framing.channels == 1 else "RGB")
    normalised = processor(probe, return_tensors="np")["pixel_values"][0]
    mean, deviation = (np.reshape(values, (-1, 1, 1)) for values in (framing.mean, framing.deviation))
    ours = as_pixels(framing.framed(probe))
    if normalised.shape != ours.shape or abs(255 * (normalised * deviation + mean) - ours).max() > _MOST_LEVELS_APART:
        raise InputError(
            f"task.options.model: the image processor of {name} does more than resize, crop and normalise. "
            "Choose another model, or write a task of your own.",
            key="task.options.model",
        )


def at_size(framing: Framing, height: int, width: int) -> Framing:
    """The same share of the picture in a frame of another size."""
    down, across = height / framing.height, width / framing.width
    if isinstance(framing.resized, int):
        resized: tuple[int, int] | int = round(framing.resized * max(down, across))
    else:
        resized = round(framing.resized[0] * down), round(framing.resized[1] * across)
    return framing.model_copy(update={"height": height, "width": width, "resized": resized})


def processor_for(transformers: Any, framing: Framing) -> Any:
    """BiT's processor can express any framing."""
    resized = framing.resized
    return transformers.BitImageProcessorPil(
        size={"shortest_edge": resized} if isinstance(resized, int) else {"height": resized[0], "width": resized[1]},
        crop_size={"height": framing.height, "width": framing.width},
        resample=framing.resample,
        image_mean=framing.mean,
        image_std=framing.deviation,
        do_convert_rgb=framing.channels == 3,
    )
