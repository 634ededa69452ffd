"""From a file's bytes to the picture that a viewer shows."""

from io import BytesIO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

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


class BadImage(Exception):
    """The message is the cause alone. Whoever knows the place adds it."""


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
    """`ImageOps.exif_transpose` also rewrites the metadata, and so fails on odd tags that a viewer ignores."""
    try:
        return _UPRIGHTING.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError):
        return None


def _displayed(image: Image.Image) -> Image.Image:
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
    """pillow's own conversion clips at 255, which leaves a 16-bit picture almost wholly white."""
    values, white = np.asarray(image), 1 if image.mode == "F" else _WHITE_16
    if not (values.min() >= 0 and values.max() <= white):
        raise BadImage(f"its values run from {values.min():g} to {values.max():g}, where 0 is black and {white} white")
    return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
