"""Random changes to a training image. What is drawn, and in which order, decides the weights."""

import math
import random

from PIL import ImageEnhance, ImageOps

from orchestrator.config.images import Augment
from orchestrator.tasks.images.decoding import decode
from orchestrator.tasks.images.framing import Box, Framing, Pixels, as_pixels

_MOST_STRETCH = 4 / 3


def augmented_pixels(content: bytes, framing: Framing, augment: Augment) -> Pixels:
    zoom = math.sqrt(_MOST_STRETCH / augment.crop) if augment.crop else 1
    # The smallest crop must still have as many pixels as the frame.
    image, _ = decode(content, max(framing.decoded_side, math.ceil(zoom * max(framing.height, framing.width))))
    image = framing.framed(image, _random_box(*image.size, framing, augment.crop) if augment.crop else None)
    if augment.brightness:
        image = ImageEnhance.Brightness(image).enhance(1 + _within(augment.brightness))
    if augment.contrast:
        image = ImageEnhance.Contrast(image).enhance(1 + _within(augment.contrast))
    if augment.shift:
        left, top = (round(_within(augment.shift + 0.5)) for _ in range(2))
        image = image.crop((left, top, left + image.width, top + image.height))
    if augment.flip and random.random() < 0.5:
        image = ImageOps.mirror(image)
    return as_pixels(image)


def describe(augment: Augment) -> list[str]:
    changes = {
        f"cropped to {augment.crop or 1:.0%} or more of its area": augment.crop,
        f"changed in brightness by up to {augment.brightness:.0%}": augment.brightness,
        f"changed in contrast by up to {augment.contrast:.0%}": augment.contrast,
        f"shifted by up to {augment.shift} pixel(s)": augment.shift,
        "mirrored": augment.flip,
    }
    chosen = ", ".join(change for change, amount in changes.items() if amount)
    return [f"Each training image is randomly {chosen}."] if chosen else []


def _random_box(width: int, height: int, framing: Framing, smallest: float) -> Box:
    """Near the shape that evaluation shows the model: the frame's, or the picture's own where that is stretched."""
    area = width * height * (smallest + (1 - smallest) * random.random())
    shape = framing.width / framing.height if isinstance(framing.resized, int) else width / height
    shape *= _MOST_STRETCH ** _within(1)
    across, down = min(math.sqrt(area * shape), width), min(math.sqrt(area / shape), height)
    across, down = min(area / down, width), min(area / across, height)  # one side makes up for what the other lacks
    left, top = (width - across) * random.random(), (height - down) * random.random()
    return left, top, min(left + across, width), min(top + down, height)


def _within(limit: float) -> float:
    """Of Python's draws, only `random()` is promised to stay the same in every version."""
    return limit * (2 * random.random() - 1)
