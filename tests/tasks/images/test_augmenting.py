import random

import numpy as np
import pytest

from tests.tasks.images.pictures import EVERY_AUGMENTATION, encoded, noise, open_task, tinted, write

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


def test_a_crop_keeps_from_the_given_share_to_all_of_the_area(tmp_path):
    down, across = np.mgrid[:100, :100]
    ramps = np.dstack([down, across, across]).astype(np.uint8)
    areas = [np.ptp(crop[..., 0]) / 99 * np.ptp(crop[..., 1]) / 99 for crop in draws(tmp_path, {"crop": 0.4}, ramps)]
    assert np.quantile(areas, [0, 0.5, 1]) == pytest.approx([0.4, 0.7, 1], abs=0.04)


@pytest.mark.parametrize(("name", "measure"), [("brightness", np.mean), ("contrast", np.std)])
def test_brightness_and_contrast_vary_by_the_given_share(tmp_path, name, measure):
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
