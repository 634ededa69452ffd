"""From an image file's bytes to the pixels that a model takes: decoding, resizing, cropping and augmentation."""

import math
import random
from io import BytesIO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageEnhance, ImageOps, UnidentifiedImageError
from pydantic import BaseModel

from orchestrator.formatting import counted
from orchestrator.tasks.images.spec import Augment

Pixels = NDArray[np.uint8]
"""Channels, height, width."""
Box = tuple[float, float, float, float]
"""Left, top, right, bottom."""

EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff"),
    *(".jp2", ".pbm", ".pgm", ".ppm", ".pnm"),
)
# Named, because for some other formats pillow would start another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF")
_UPRIGHTING = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_GREY_MODES = ("1", "L", "LA")
_WHITE_16 = 65535
_MAX_FRAMES_RESIZED = 16  # the largest area, in frames, that a picture is resized to before its centre is cut out
_MAX_STRETCH = 4 / 3


class BadImage(Exception):
    """An image cannot be decoded. The message is the cause alone, and the caller adds the place."""


class Framing(BaseModel):
    """How a picture becomes a model's input: it is resized, its centre is cut out, and it is normalised."""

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
        """The side to decode at. At twice what is needed, a JPEG's coarse scaling hardly shows in the result."""
        return 2 * (self.resized if isinstance(self.resized, int) else max(self.resized))

    def pixels(self, content: bytes) -> Pixels:
        image, _ = decode(content, self.decoded_side)
        return as_pixels(self.framed(image))

    def framed(self, image: Image.Image, box: Box | None = None) -> Image.Image:
        """Fill the frame with the picture's centre, or with the part in `box`."""
        mode = "L" if self.channels == 1 else "RGB"
        image = image.resize((self.width, self.height), self.resample, box) if box else self._centre(image)
        return image if image.mode == mode else image.convert(mode)

    def _centre(self, image: Image.Image) -> Image.Image:
        """Resize and crop to exactly the pixels that transformers' image processors give."""
        if isinstance(self.resized, int):
            width, height = (self.resized * side // min(image.size) for side in image.size)
        else:
            height, width = self.resized
        width, height = max(width, self.width), max(height, self.height)
        left, top = (width - self.width) // 2, (height - self.height) // 2
        right, bottom = left + self.width, top + self.height
        if width * height <= _MAX_FRAMES_RESIZED * self.width * self.height:
            return image.resize((width, height), self.resample).crop((left, top, right, bottom))
        # A long strip, enlarged whole, could fill the memory. Resizing only its centre differs in rounding alone.
        across, down = image.width / width, image.height / height
        box = left * across, top * down, min(right * across, image.width), min(bottom * down, image.height)
        return self.framed(image, box)


def as_pixels(image: Image.Image) -> Pixels:
    return np.asarray(image).reshape(image.height, image.width, -1).transpose(2, 0, 1)


def decode(content: bytes, at_least: int) -> tuple[Image.Image, tuple[int, int]]:
    """Return the picture upright, opaque and in mode L or RGB, and its full width and height.

    A JPEG is decoded at 1/2, 1/4 or 1/8 of that, which is much quicker, where both sides keep `at_least` pixels.
    """
    if not content:
        raise BadImage("it is empty")
    try:
        image: Image.Image = Image.open(BytesIO(content), formats=_FORMATS)
        full_size = image.size
        image.draft(None, (at_least, at_least))
        image.load()
        turn = _uprighting(image)
        image = _displayed(image)
    except UnidentifiedImageError:
        raise BadImage("it is not in a known image format") from None
    except (BadImage, MemoryError):
        raise
    except Exception as error:  # pillow's decoders raise a dozen kinds
        raise BadImage(str(error).rstrip(".") or type(error).__name__) from None
    if turn is None:
        return image, full_size
    keeps_sides = turn in (_UPRIGHTING[2], _UPRIGHTING[3], _UPRIGHTING[4])
    return image.transpose(turn), full_size if keeps_sides else (full_size[1], full_size[0])


def _uprighting(image: Image.Image) -> Image.Transpose | None:
    """The turn that the EXIF orientation asks for, if any.

    `ImageOps.exif_transpose` also rewrites the metadata, and so fails on odd tags that a viewer ignores.
    """
    try:
        return _UPRIGHTING.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError):
        return None


def _displayed(image: Image.Image) -> Image.Image:
    """The picture as a viewer shows it: opaque, on white, and in mode L or RGB."""
    if image.mode.startswith(("I", "F")):
        return _in_eight_bits(image)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms

        screen = ImageCms.createProfile("sRGB")
        image = ImageCms.profileToProfile(image, BytesIO(profile), screen, outputMode="RGB") or image
    mode = "L" if image.mode in _GREY_MODES else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Scale a 16-bit or float picture. pillow's own conversion clips at 255, which leaves it almost wholly white."""
    values, white = np.asarray(image), 1 if image.mode == "F" else _WHITE_16
    if not (values.min() >= 0 and values.max() <= white):
        raise BadImage(f"its values run from {values.min():g} to {values.max():g}, where 0 is black and {white} white")
    return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))


def augmented_pixels(content: bytes, framing: Framing, augment: Augment) -> Pixels:
    """The pixels of a training image, changed at random. What is drawn, and in which order, decides the weights."""
    zoom = math.sqrt(_MAX_STRETCH / augment.crop) if augment.crop else 1
    # The smallest crop must still have as many pixels as the frame.
    image, _ = decode(content, max(framing.decoded_side, math.ceil(zoom * max(framing.height, framing.width))))
    image = framing.framed(image, _random_box(*image.size, framing, augment.crop) if augment.crop else None)
    if augment.brightness:
        image = ImageEnhance.Brightness(image).enhance(1 + _uniform(augment.brightness))
    if augment.contrast:
        image = ImageEnhance.Contrast(image).enhance(1 + _uniform(augment.contrast))
    if augment.shift:
        left, top = (round(_uniform(augment.shift + 0.5)) for _ in range(2))
        image = image.crop((left, top, left + image.width, top + image.height))
    if augment.flip and random.random() < 0.5:
        image = ImageOps.mirror(image)
    return as_pixels(image)


def describe_augmentation(augment: Augment) -> list[str]:
    changes = {
        f"cropped to {augment.crop or 1:.0%} or more of its area": augment.crop,
        f"changed in brightness by up to {augment.brightness:.0%}": augment.brightness,
        f"changed in contrast by up to {augment.contrast:.0%}": augment.contrast,
        f"shifted by up to {counted(augment.shift, 'pixel')}": augment.shift,
        "mirrored": augment.flip,
    }
    chosen = ", ".join(change for change, amount in changes.items() if amount)
    return [f"Each training image is randomly {chosen}."] if chosen else []


def _random_box(width: int, height: int, framing: Framing, smallest: float) -> Box:
    """A random crop, near the shape that evaluation shows: the frame's, or the picture's own if that is stretched."""
    area = width * height * (smallest + (1 - smallest) * random.random())
    shape = framing.width / framing.height if isinstance(framing.resized, int) else width / height
    shape *= _MAX_STRETCH ** _uniform(1)
    across, down = min(math.sqrt(area * shape), width), min(math.sqrt(area / shape), height)
    across, down = min(area / down, width), min(area / across, height)  # one side makes up for what the other lacks
    left, top = (width - across) * random.random(), (height - down) * random.random()
    return left, top, min(left + across, width), min(top + down, height)


def _uniform(limit: float) -> float:
    """Draw from -limit to limit with `random()`, the only draw that Python keeps the same in every version."""
    return limit * (2 * random.random() - 1)
