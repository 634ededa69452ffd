import random

import numpy as np
import pytest
from PIL import Image

from orchestrator.tasks.images.framing import BadImage, decode
from tests.tasks.images.pictures import EVERY_AUGMENTATION, encoded, noise, open_task, tinted, write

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
    with pytest.raises(BadImage, match="-3 to 7"):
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


PICTURE = noise(0, 8, 10)


def draws(root, augment, picture=PICTURE, count=300):
    write(root, {"a/0.png": encoded(picture), "b/0.png": encoded(picture)})
    examples = open_task(root, {"augment": augment}).dataset("train")
    random.seed(0)
    return [examples[0][0].transpose(1, 2, 0) for _ in range(count)]


def different(pictures):
    return {picture.tobytes() for picture in pictures}


def test_nothing_is_changed_unless_it_is_asked_for(tmp_path):
    assert different(draws(tmp_path, {})) == different([PICTURE])


def test_a_flip_mirrors_left_and_right(tmp_path):
    assert different(draws(tmp_path, {"flip": True})) == different([PICTURE, PICTURE[:, ::-1]])


def test_a_shift_takes_every_offset_and_fills_with_black(tmp_path):
    padded = np.pad(PICTURE, ((1, 1), (1, 1), (0, 0)))
    expected = [padded[top : top + 8, left : left + 10] for top in range(3) for left in range(3)]
    assert different(draws(tmp_path, {"shift": 1})) == different(expected)


def test_a_crop_keeps_from_the_given_fraction_to_all_of_the_area(tmp_path):
    down, across = np.mgrid[:100, :100]
    ramps = np.dstack([down, across, across]).astype(np.uint8)
    areas = [np.ptp(crop[..., 0]) / 99 * np.ptp(crop[..., 1]) / 99 for crop in draws(tmp_path, {"crop": 0.4}, ramps)]
    assert np.quantile(areas, [0, 0.5, 1]) == pytest.approx([0.4, 0.7, 1], abs=0.04)


@pytest.mark.parametrize(("name", "measure"), [("brightness", np.mean), ("contrast", np.std)])
def test_brightness_and_contrast_vary_by_the_given_fraction(tmp_path, name, measure):
    dim = PICTURE // 2 + 50
    factors = [measure(picture) / measure(dim) for picture in draws(tmp_path, {name: 0.3}, dim)]
    assert (min(factors), max(factors)) == pytest.approx((0.7, 1.3), abs=0.02)


def test_held_out_images_are_never_augmented(tmp_path):
    plain, augmented = (
        open_task(tinted(tmp_path), {"augment": augment}, validation=0.3) for augment in ({}, EVERY_AUGMENTATION)
    )

    def pictures(task, split):
        return different(pixels for pixels, _ in task.dataset(split))

    assert pictures(plain, "validation") == pictures(augmented, "validation")
    assert not pictures(plain, "train") & pictures(augmented, "train")
