"""Real edits to the data of each built-in task, as a resume and a restarted worker meet them."""

import json
import os
import shutil

import numpy as np
import pytest

import orchestrator
from orchestrator.config.loading import load_config
from orchestrator.errors import InputError
from orchestrator.planning.task_info import inspect_task, load_new_task
from orchestrator.tasks import data_changes
from orchestrator.tasks.loading import LoadedTask
from orchestrator.tasks.tabular import data
from tests.support.runs import ROOT
from tests.tasks.huggingface import tiny
from tests.tasks.images import pictures
from tests.tasks.language_model.corpora import TINY, prose, saved

FORMATS = ROOT / "tests/store/formats/1"
PARTS = ("train/a", "train/b", "validation/a", "validation/b")


def tabular(folder):
    for number, part in enumerate(PARTS):
        rows = "".join(f"{100 * number + n + 1000},{('cat', 'dog')[n % 2]}\n" for n in range(40))
        saved(folder / f"{part}.csv", f"x,label\n{rows}")
    return {"name": "tabular"}


def huggingface(folder):
    for part in PARTS:
        saved(folder / f"{part}.jsonl", "".join(f"{json.dumps(row)}\n" for row in tiny.reviews(9, ("cat", "dog"))))
    return {"name": "huggingface", "options": {"model": str(FORMATS / "bert")}}


def text(folder):
    for part in PARTS:
        saved(folder / f"{part}.txt", f"{prose(50)} cat dog {prose(50)}")
    return {"name": "language-model", "options": TINY}


def tokens(folder):
    for part in PARTS[1::2]:  # 8 MB, of which 4 are sampled
        saved(folder / f"{part}.bin", np.arange(4 << 20 if "train" in part else 99, dtype="<u2") % 7 + 1)
    return {"name": "language-model", "options": TINY | {"tokenizer": None, "vocabulary_size": 9}}


def images(folder):
    for split in ("train", "validation"):
        levels = {f"{name}/{n}.bmp": 10 * n + len(name) for name in ("cat", "horse") for n in range(3)}
        pixels = {path: np.full((4, 4), level, np.uint8) for path, level in levels.items()}
        pictures.write(folder / split, {path: pictures.encoded(image, "BMP") for path, image in pixels.items()})
    return {"name": "images"}


def parquet_images(folder):
    for part in PARTS:
        pictures.write_parquet(folder / f"{part}.parquet", range(4), label=[0, 1, 0, 1])
    return {"name": "images"}


def config_at(folder, task):
    data = {"train": str(folder / "train"), "validation": str(folder / "validation")}
    data |= {"target": "label"} if task["name"] in ("tabular", "huggingface") else {}
    return load_config({"task": task, "data": data, "training": {"duration": "1 step"}})[0]


def started(folder, make):
    config = config_at(folder, task := make(folder))
    return task, json.loads(json.dumps(inspect_task(load_new_task(config), config).data_state))


def reopen(folder, task, data_state):
    """All that a worker has done before its first step, and the first thing that a resume does."""
    return LoadedTask(config_at(folder, task), [], data_state).examples("train")


def replacing(old, new):
    """In the middle of the file, which keeps its size."""

    def edit(path):
        content = path.read_bytes()
        at = content.index(old, len(content) // 3)
        path.write_bytes(content[:at] + new + content[at + len(old) :])

    return edit


def between_two_samples(path):
    ids = np.fromfile(path, "<u2")
    ids[50_000] = 8
    ids.tofile(path)


def another_image_with_the_same_time(path):
    before = path.stat()
    path.write_bytes(pictures.encoded(np.full((4, 4), 200, np.uint8), "BMP"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


EDITS = {
    "a number": (tabular, "train/b.csv", replacing(b"1120", b"1121"), "b.csv was edited"),
    "a row's label": (tabular, "train/b.csv", replacing(b"cat", b"dog"), "b.csv was edited"),
    "a new class": (tabular, "train/b.csv", replacing(b"cat", b"cow"), "b.csv was edited"),
    "a validation label": (tabular, "validation/b.csv", replacing(b"cat", b"dog"), "b.csv was edited"),
    "a lost file": (tabular, "train/b.csv", os.remove, "b.csv was removed"),
    "a text's label": (huggingface, "train/b.jsonl", replacing(b'l": "cat', b'l": "dog'), "b.jsonl was edited"),
    "a text's new class": (huggingface, "validation/b.jsonl", replacing(b'l": "cat', b'l": "cow'), "b.jsonl was ed"),
    "a word": (text, "train/b.txt", replacing(b"cat", b"dog"), "b.txt was edited"),
    "a new character": (text, "validation/b.txt", replacing(b"cat", b"c@t"), "b.txt was edited"),
    "one token": (tokens, "train/b.bin", between_two_samples, "b.bin was edited"),
    "an image": (images, "train/cat/1.bmp", another_image_with_the_same_time, "cat/1.bmp was edited"),
    "a validation image": (images, "validation/cat/1.bmp", another_image_with_the_same_time, "cat/1.bmp was edited"),
    "an image's class": (
        *(images, "train/cat/2.bmp", lambda path: path.rename(path.parents[1] / "horse/-.bmp")),
        "horse/-.bmp was added; cat/2.bmp was removed",
    ),
    "a class folder": (images, "train/cat", lambda path: path.rename(path.with_name("cow")), "cow/2.bmp were added"),
    "labels in Parquet": (
        *(parquet_images, "train/b.parquet", lambda path: pictures.write_parquet(path, range(4), label=[1, 0, 0, 1])),
        "b.parquet was edited",
    ),
}


@pytest.mark.parametrize(("make", "name", "edit", "message"), EDITS.values(), ids=EDITS)
def test_an_edit_is_refused_before_any_step_with_the_file_named(tmp_path, make, name, edit, message):
    task, data_state = started(tmp_path, make)
    edit(tmp_path / name)
    with pytest.raises(InputError, match=rf"have changed.*{message}.*--restart\.$") as refusal:
        reopen(tmp_path, task, data_state)
    assert refusal.value.key == f"data.{name.partition('/')[0]}"
    assert f"{tmp_path}/{name.partition('/')[0]}/a." not in str(refusal.value)


@pytest.mark.parametrize("make", [tabular, huggingface, text, tokens, images, parquet_images])
def test_a_copy_with_new_times_in_another_place_goes_on(tmp_path, make):
    task, data_state = started(tmp_path / "first", make)
    size = len(reopen(tmp_path / "first", task, data_state))
    shutil.copytree(tmp_path / "first", tmp_path / "second", copy_function=shutil.copyfile)
    shutil.rmtree(tmp_path / "first")
    assert len(reopen(tmp_path / "second", task, data_state)) == size


def test_a_table_that_is_saved_again_with_the_same_values_goes_on(tmp_path):
    task, data_state = started(tmp_path, tabular)
    for path in tmp_path.rglob("*.csv"):
        path.write_bytes(path.read_bytes().replace(b",", b";").replace(b"\n", b"\r\n"))
    assert len(reopen(tmp_path, task, data_state)) == 80


def test_among_very_many_cached_files_the_one_written_since_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(data_changes, "MAX_FILES", 1)
    monkeypatch.setattr(data, "MAX_BYTES_IN_MEMORY", 0)
    task, data_state = started(tmp_path, tabular)
    replacing(b"cat", b"dog")(tmp_path / "validation/b.csv")
    with pytest.raises(InputError, match=rf"started: {tmp_path}/validation/b.csv was written since\."):
        reopen(tmp_path, task, data_state)


def test_corrected_validation_rows_can_still_be_evaluated(tmp_path):
    task, data_state = started(tmp_path, tabular)
    replacing(b"cat", b"dog")(tmp_path / "validation/b.csv")
    assert len(LoadedTask(config_at(tmp_path, task), [], data_state).examples("validation")) == 80


def test_a_run_from_before_files_were_listed_is_refused_too_and_left_as_it_was(tmp_path):
    project = shutil.copytree(FORMATS, tmp_path / "project")
    metrics = (project / "images/metrics.jsonl").read_bytes()
    min(path for path in (project / "pictures").iterdir()).rename(project / "pictures/renamed")
    with pytest.raises(InputError, match=r"(?s)pictures/renamed/.*may have changed.*--restart"):
        orchestrator.run(project / "images.yaml", in_process=True)
    assert (project / "images/metrics.jsonl").read_bytes() == metrics
