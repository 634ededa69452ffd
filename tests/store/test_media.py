import io
import json
import pickle

import numpy as np
import pytest
import torch
from PIL import Image

from orchestrator import InputError
from orchestrator.storage.paths import StoragePath
from orchestrator.store.media import MediaReader, MediaWriter, as_media, is_media
from orchestrator.store.run_folder import RunFolder, WriteFence

RGB = np.arange(30, dtype=np.uint8).reshape(2, 5, 3)


def pixels(value):
    return np.asarray(Image.open(io.BytesIO(pickle.loads(pickle.dumps(as_media("x", value))).content))).tolist()


def stored(folder):
    return [(item.step, item.name, item.file.read_bytes()) for item in MediaReader(folder).items()]


def test_numbers_and_vectors_are_not_media():
    assert all(map(is_media, ["", Image.new("L", (1, 1)), torch.ones(1, 1), np.ones((2, 2, 2))]))
    assert not any(map(is_media, [1, 0.5, None, torch.ones(()), torch.ones(3), np.ones(3), np.float32(1), [[1]]]))


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (torch.tensor([[-1, 0.2, 1, 7, torch.nan, torch.inf]], requires_grad=True), [[0, 51, 255, 255, 0, 255]]),
        (torch.tensor([[0.25, 1]], dtype=torch.bfloat16), [[64, 255]]),
        (np.array([[1e300, 0.2]]), [[255, 51]]),
        (torch.eye(2, dtype=torch.bool).to_sparse(), [[255, 0], [0, 255]]),
        (RGB, RGB.tolist()),
        (torch.from_numpy(RGB).permute(2, 0, 1), RGB.tolist()),
        (RGB[:1], RGB[0].tolist()),  # 1×5×3 fits both readings, and is C×H×W
        (Image.fromarray(RGB[:1]), RGB[:1].tolist()),
        (Image.new("LA", (1, 1), (9, 100)), [[[9, 9, 9, 100]]]),
        (Image.new("CMYK", (1, 1), (255, 0, 0, 0)), [[[0, 255, 255]]]),
        (Image.new("I;16", (1, 1), 13107), [[51]]),
        (np.array([7, 8, 9], np.uint8).reshape(3, 1, 1, 1), [[7, 0, 0, 8], [0] * 4, [0] * 4, [9, 0, 0, 0]]),
    ],
)
def test_an_image_keeps_its_pixels(value, expected):
    assert pixels(value) == expected


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (torch.ones(2, 5, 6), r"\(2, 5, 6\).*C×H×W.*count="),
        (np.ones((2, 8, 8, 3)), r"\(2, 8, 8, 3\).*N×C×H×W"),
        (torch.ones(1, 1, 1, 1, 1), "Reshape"),
        (torch.ones(0, 3, 8, 8), "empty"),
        (torch.ones(4, 4, dtype=torch.int64), r"\(4, 4\), int64.*uint8"),
        (torch.ones(()).expand(10**6, 3, 224, 224), "16,777,216 pixels"),
        (torch.ones(1, 16_001), "16,000 along a side"),
        pytest.param("x" * 1_000_001, "1,000,001 characters", id="text"),
        ([[0.5]], "list"),
    ],
)
def test_what_is_no_image_or_too_large_is_refused(value, words):
    with pytest.raises(InputError, match=f"'val_samples'.*{words}"):
        as_media("val_samples", value)


def test_a_step_is_replaced_and_a_resume_drops_the_later_ones(tmp_path):
    writer = MediaWriter(folder := RunFolder(tmp_path), 0)
    writer.write(1, [])
    assert [*tmp_path.iterdir()] == []
    for step in (1, 2, 10):
        writer.write(step, [as_media("a", RGB), as_media("b", "first")])
        writer.write(step, [as_media("a", f"é{step}")])
    writer.write(1, [as_media("b", "second")])
    MediaWriter(folder, 2)
    assert stored(folder) == [(1, "a", "é1".encode()), (1, "b", b"second"), (2, "a", "é2".encode()), (2, "b", b"first")]


def test_a_bucket_holds_them_too(s3):
    writer = MediaWriter(folder := RunFolder(s3.new_prefix()), 0)
    for step in (1, 2):
        writer.write(step, [as_media("a/b", f"text {step}")])
    MediaWriter(folder, 1)
    assert (stored(RunFolder(folder.archive())), stored(folder)) == ([(1, "a/b", b"text 1")], [])


def test_any_names_stay_apart_and_within_the_folder(tmp_path):
    names = ["a/b", "a_b", "A/B", "../../up", "/", ".", "", "nul\0", "猫" * 300, "x" * 300, "x" * 301]
    MediaWriter(folder := RunFolder(tmp_path / "run"), 0).write(1, [as_media(name, name) for name in names])
    assert stored(folder) == [(1, name, name.encode()) for name in sorted(names)]
    assert len({file.parent.name.casefold() for file in tmp_path.glob("run/orchestrator-media/*/*.txt")}) == len(names)


def test_a_later_format_is_refused_and_a_lost_name_is_left_out(tmp_path):
    MediaWriter(folder := RunFolder(tmp_path), 0).write(1, [as_media("a", "text")])
    (file,) = tmp_path.rglob("name.json")
    assert json.loads(file.read_text()) == {"format_version": 1, "name": "a"}
    file.write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="format version 2"):
        stored(folder)
    file.write_text("{")
    assert stored(folder) == []


def test_a_restart_archives_the_media_and_leaves_a_users_own(tmp_path):
    (tmp_path / "media").mkdir()
    (folder := RunFolder(tmp_path)).check_nothing_foreign()
    MediaWriter(folder, 0).write(1, [as_media("a", "text")])
    earlier = RunFolder(folder.archive())
    assert (stored(folder), stored(earlier), (tmp_path / "media").exists()) == ([], [(1, "a", b"text")], True)


def test_a_worker_that_was_replaced_writes_nothing(tmp_path):
    first, second = WriteFence(StoragePath.of(tmp_path)), WriteFence(StoragePath.of(tmp_path))
    first.claim()
    writer = MediaWriter(first.folder, 0)
    second.claim()
    with pytest.raises(Exception, match="taken over"):
        writer.write(1, [as_media("a", "text")])
    assert not RunFolder(tmp_path).media.exists()
