import numpy as np
import pytest
from PIL import Image

from orchestrator.tasks.images.framing import BadImage, decode
from tests.tasks.images.pictures import encoded, noise

COLOUR = noise(0, 6, 10)
GREY = COLOUR[..., 0]
# How a camera stores a picture that it tags with each EXIF orientation.
STORED = {
    1: COLOUR,
    2: COLOUR[:, ::-1],
    3: COLOUR[::-1, ::-1],
    4: COLOUR[::-1],
    5: COLOUR.swapaxes(0, 1),
    6: np.rot90(COLOUR),
    7: COLOUR[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(COLOUR, -1),
}


def shown(content):
    return np.asarray(decode(content, at_least=1000)[0])


def with_orientation(pixels, orientation, kind):
    (exif := Image.Exif())[0x0112] = orientation
    return encoded(pixels, kind, exif=exif, **({"quality": 100, "subsampling": 0} if kind == "JPEG" else {}))


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "JPEG"])
@pytest.mark.parametrize("orientation", STORED)
def test_a_rotated_photo_is_upright(orientation, kind):
    image, size = decode(with_orientation(STORED[orientation], orientation, kind), at_least=1000)
    assert size == (10, 6)
    np.testing.assert_allclose(np.asarray(image, int), COLOUR, atol=4 if kind == "JPEG" else 0)


def test_damaged_exif_leaves_the_picture_as_it_is_stored():
    np.testing.assert_array_equal(shown(encoded(COLOUR, exif=b"Exif\0\0nonsense")), COLOUR)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_are_scaled_and_not_clipped(kind):
    np.testing.assert_array_equal(shown(encoded(GREY.astype(np.uint16) * 257, kind)), GREY)


def test_floats_run_from_0_to_1_and_others_are_refused():
    np.testing.assert_array_equal(shown(encoded(GREY.astype(np.float32) / 255, "TIFF")), GREY)
    with pytest.raises(BadImage, match="values run from -3 to 7"):
        shown(encoded(np.array([[-3, 7]], np.float32), "TIFF"))


@pytest.mark.parametrize("colours", [COLOUR, GREY[..., None]], ids=["RGBA", "LA"])
def test_what_is_transparent_lies_on_white(colours):
    alpha = noise(1, 6, 10)[..., :1]
    expected = colours * (alpha / 255) + 255 - alpha
    np.testing.assert_allclose(shown(encoded(np.dstack([colours, alpha]))), expected.squeeze(), atol=1)


@pytest.mark.parametrize("kind", ["PNG", "GIF"])
def test_a_palette_gives_its_colours_and_its_transparency(kind):
    image = Image.fromarray(np.array([[0, 1, 2]], np.uint8))
    image.putpalette([200, 0, 0, 0, 90, 0, 0, 0, 0])
    assert shown(encoded(image, kind, transparency=2)).tolist() == [[[200, 0, 0], [0, 90, 0], [255, 255, 255]]]


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_magenta_and_yellow_ink_give_red(kind):
    red = shown(encoded(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), kind))
    assert red[4, 4].tolist() == [255, 0, 0]


def test_one_bit_gives_black_and_white():
    np.testing.assert_array_equal(shown(encoded(GREY > 127)), 255 * (GREY > 127))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "BMP", "GIF"])
def test_a_file_that_is_cut_off_is_refused_even_by_the_quickest_decoding(kind):
    whole = encoded(noise(0, 64, 64), kind)
    with pytest.raises(BadImage):
        decode(whole[: len(whole) * 9 // 10], at_least=1)


def test_a_large_jpeg_is_decoded_small_but_keeps_the_pixels_asked_for():
    image, size = decode(encoded(noise(0, 200, 400), "JPEG"), at_least=40)
    assert (image.size, size) == ((100, 50), (400, 200))
