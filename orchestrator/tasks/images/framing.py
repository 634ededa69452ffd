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
_MOST_CUT_AWAY = 16  # frames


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
        """`box` is the part of the picture to fill the frame with, in place of its centre."""
        mode = "L" if self.channels == 1 else "RGB"
        image = image.resize((self.width, self.height), self.resample, box) if box else self._centre(image)
        return image if image.mode == mode else image.convert(mode)

    def _centre(self, image: Image.Image) -> Image.Image:
        """The very pixels that transformers' image processors give."""
        if isinstance(self.resized, int):
            width, height = (self.resized * side // min(image.size) for side in image.size)
        else:
            height, width = self.resized
        width, height = max(width, self.width), max(height, self.height)
        left, top = (width - self.width) // 2, (height - self.height) // 2
        right, bottom = left + self.width, top + self.height
        if width * height <= _MOST_CUT_AWAY * self.width * self.height:
            return image.resize((width, height), self.resample).crop((left, top, right, bottom))
        # A long strip, enlarged whole, could fill the memory. Resizing only its centre differs in rounding alone.
        across, down = image.width / width, image.height / height
        box = left * across, top * down, min(right * across, image.width), min(bottom * down, image.height)
        return self.framed(image, box)


def as_pixels(image: Image.Image) -> Pixels:
    return np.asarray(image).reshape(image.height, image.width, -1).transpose(2, 0, 1)
