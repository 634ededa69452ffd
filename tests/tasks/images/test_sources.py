import os
import shutil
import tracemalloc

import pyarrow.parquet
import pytest

from orchestrator.errors import InputError
from orchestrator.tasks.images import data
from orchestrator.tasks.images.sources import ImageFolder
from tests.tasks.images.pictures import contents, flat, open_task, write, write_parquet

PETS = {"cat/a.png": 1, "cat/b.png": 2, "dog/a.png": 3}
READ = [(1, "cat"), (2, "cat"), (3, "dog")]


def test_nested_linked_upper_case_and_underscored_files_are_read_in_sorted_order(tmp_path, monkeypatch):
    root = write(tmp_path / "pets", {"cat/_DSC0001.PNG": 1, "cat/b/deep/x.Png": 2, "cat/c.png": 3})
    (root / "dog").symlink_to(write(tmp_path / "elsewhere", {"a.png": 5}))
    (root / "cat/d.png").symlink_to(write(tmp_path, {"one": 4}) / "one")
    (root / "cat/loop").symlink_to(root)
    listdir = os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: sorted(listdir(path), reverse=True))
    assert contents(open_task(root)) == [(1, "cat"), (2, "cat"), (3, "cat"), (4, "cat"), (5, "dog")]


def test_litter_is_ignored_and_what_else_is_unread_is_counted(tmp_path):
    litter = [".DS_Store", "cat/Thumbs.db", "cat/._a.png", "__MACOSX/cat/a.png", ".ipynb_checkpoints/a.png"]
    write(tmp_path, PETS | dict.fromkeys([*litter, "cat/photo.heic", "dog/notes.txt"], b"x") | {"cover.png": 9})
    task = open_task(tmp_path)
    assert contents(task) == READ
    unread, loose = task.warnings()
    assert unread.startswith("2 file(s)") and "cat/photo.heic" in unread
    assert loose.startswith("1 image(s)") and "no class" in loose and "cover.png" in loose


def test_a_table_beside_the_images_does_not_replace_them(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"file_name": ["cat/a.png"]}), write(tmp_path, PETS) / "metadata.parquet")
    assert contents(open_task(tmp_path)) == READ


@pytest.mark.parametrize("pattern", ["*/*.png", "**/*.png", "**", "[cd]*"])
def test_a_glob_takes_its_classes_from_below_its_fixed_part(tmp_path, pattern):
    assert contents(open_task(write(tmp_path, PETS) / pattern)) == READ


def test_numbered_classes_are_sorted_by_value_and_accents_have_one_spelling(tmp_path):
    train = write(tmp_path / "a", {"10/a.png": 1, "2/a.png": 2, "cafe\u0301/a.png": 3})
    task = open_task(train, validation=str(write(tmp_path / "b", {"caf\u00e9/a.png": 4})))
    assert task.data_state["classes"] == ["2", "10", "caf\u00e9"]
    assert contents(task, task.dataset("validation")) == [(4, "caf\u00e9")]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train/cat/a.png": 1, "test/cat/a.png": 2}, "are splits.*data.train to .*/train,"),
        ({"seg_train/cat/a.png": 1, "seg_test/cat/a.png": 2, "seg_pred/a.png": 3}, "are splits"),
        ({"pets/cat/a.png": 1, "pets/dog/a.png": 2}, "only the class 'pets'"),
        ({"a.png": 1, "b.png": 2}, "class folders, as"),
        (PETS | {"eel/a.heic": b"x"}, "eel has no images.* 1 .* eel/a.heic"),
        (PETS | {"dog/b.jpg": b"<html>"}, "dog/b.jpg .*known image format"),
        (PETS | {"cat/c.png": b"", "dog/b.png": flat(1)[:45]}, r"2 images .*\n.*cat/c.png: it is empty\n.*dog/b.png"),
        ({"cat/a.txt": b"x"}, "no file.*ends in"),
    ],
)
def test_a_wrong_folder_is_refused_with_its_cause(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        open_task(write(tmp_path, files))


@pytest.mark.parametrize("classes", [["car", "train"], ["ant", "bullet train", "cat", "test tube"]])
def test_a_train_may_be_a_class(tmp_path, classes):
    assert open_task(write(tmp_path, {f"{name}/a.png": 1 for name in classes})).data_state["classes"] == classes


def test_a_broken_link_and_a_mistyped_path_are_named(tmp_path):
    (write(tmp_path / "pets", PETS) / "eel").symlink_to(tmp_path / "unmounted")
    with pytest.raises(InputError, match=r"pets/eel links to .*unmounted"):
        open_task(tmp_path / "pets")
    with pytest.raises(InputError, match="Did you mean pets"):
        open_task(tmp_path / "pest")


def test_held_out_images_may_lack_a_class_but_not_add_one(tmp_path):
    train = write(tmp_path / "a", PETS)
    task = open_task(train, test=str(write_parquet(tmp_path / "b.parquet", [7], label=["dog"])))
    assert contents(task, task.dataset("test")) == [(7, "dog")]
    with pytest.raises(InputError, match=r"Dog/a.png .*'Dog'.*data.train.*Did you mean dog"):
        open_task(train, validation=str(write(tmp_path / "c", {"Dog/a.png": 1})))


def test_fractions_take_the_classes_in_proportion_and_no_image_twice(tmp_path):
    write(tmp_path, {f"{'cat' if level < 30 else 'dog'}/{level}.png": level for level in range(40)})
    task = open_task(tmp_path, validation=0.2, test=0.1)
    splits = [contents(task, task.dataset(split)) for split in ("train", "validation", "test")]
    assert [(len(split), sum(name == "dog" for _, name in split)) for split in splits] == [(28, 7), (8, 2), (4, 1)]
    assert sorted(level for split in splits for level, _ in split) == list(range(40))


def test_a_copy_resumes_and_a_changed_image_or_class_does_not(tmp_path):
    data_state = open_task(write(tmp_path / "a", PETS)).data_state
    copy = shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copy)
    assert contents(open_task(copy, data_state=data_state)) == READ
    write(tmp_path / "a", {"cat/b.png": 9})
    (copy / "cat/b.png").rename(copy / "dog/0.png")
    for changed in (tmp_path / "a", copy):
        with pytest.raises(InputError, match="have changed"):
            open_task(changed, data_state=data_state).dataset("train")


def test_images_are_checked_once_and_one_that_breaks_later_is_still_named(tmp_path, monkeypatch):
    open_task(write(tmp_path, PETS))
    monkeypatch.delattr(data, "decode")
    examples = open_task(tmp_path).dataset("train")
    (tmp_path / "dog/a.png").unlink()
    with pytest.raises(InputError, match=r"dog/a.png .*no such file"):
        examples[2]


def test_a_plan_for_many_images_decodes_few_and_a_listing_keeps_no_object_for_each(tmp_path):
    image, cache = flat(1), tmp_path / "cache"
    root = write(tmp_path / "many", {f"{number % 2}/{number}.png": image for number in range(2500)})
    write(root, {"1/999.png": b"broken, and not in the sample"})
    task = open_task(root, estimate=True, validation=0.2, cache=str(cache))
    assert (len(task.dataset("train")), task.dataset("validation")[499][0].shape) == (2000, (1, 4, 4))
    assert not cache.exists()

    tracemalloc.start()
    folder = ImageFolder(str(root))
    blocks = len(tracemalloc.take_snapshot().traces)
    tracemalloc.stop()
    assert blocks < folder.size / 10
