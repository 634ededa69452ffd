"""From a picture of any size to the pixels that a model takes."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel

from orchestrator.tasks.images.decoding import decode

Pixels = NDArray[np.uint8]
"""Channels, height, width."""
Box = tuple[float, float, float, float]
"""Left, top, right, bottom."""


class Framing(BaseModel):
    """A picture is resized, and then its centre is cut out."""

    height: int
    width: int
    channels: int
    resized: tuple[int, int] | int
    """A height and width to stretch to, or the length of the shorter side."""
    resample: int
    mean: list[float]
    deviation: list[float]
    """For each channel, of values from 0 to 1."""

    @property
    def decoded_side(self) -> int:
        """Twice what is needed: from there, a JPEG's coarse scaling hardly shows in the result."""
        return 2 * (self.resized if isinstance(self.resized, int) else max(self.resized))

    def pixels(self, content: bytes) -> Pixels:
        image, _ = decode(content, self.decoded_side)
        return as_pixels(self.framed(image))

    def framed(self, image: Image.Image, box: Box | None = None) -> Image.Image:
        mode = "L" if self.channels == 1 else "RGB"
        # Resizing only the part that is kept is quicker, and bounds the memory that a long strip takes.
        image = image.resize((self.width, self.height), self.resample, box or self._centre(*image.size))
        return image if image.mode == mode else image.convert(mode)

    def _centre(self, width: int, height: int) -> Box:
        """Rounded as transformers' image processors do."""
        if isinstance(self.resized, int):
            new_height, new_width = (self.resized * side // min(width, height) for side in (height, width))
        else:
            new_height, new_width = self.resized
        new_height, new_width = max(new_height, self.height), max(new_width, self.width)
        left, top = (new_width - self.width) // 2, (new_height - self.height) // 2
        return (
            left * width / new_width,
            top * height / new_height,
            (left + self.width) * width / new_width,
            (top + self.height) * height / new_height,
        )


def as_pixels(image: Image.Image) -> Pixels:
    return np.asarray(image).reshape(image.height, image.width, -1).transpose(2, 0, 1)
