"""A column or folder of IDs, taken for classes."""

import pyarrow as pa
import pytest

from orchestrator.config.data import DataConfig
from orchestrator.data.tables import read_table, sheet
from orchestrator.errors import InputError
from orchestrator.tasks.huggingface.data import LabelCodes
from orchestrator.tasks.images import prepare
from orchestrator.tasks.tabular import columns
from orchestrator.tasks.tabular.task import TabularTask
from tests.tasks.images import pictures


@pytest.fixture
def at_most_five_classes(monkeypatch):
    for module in (sheet, columns):
        monkeypatch.setattr(module, "MAX_CLASSES", 5)


def table_of(folder, labels):
    (path := folder / "table.csv").write_text("x,label\n" + "".join(f"{n},{one}\n" for n, one in enumerate(labels)))
    return DataConfig(train=str(path), target="label", validation=None)


def test_a_target_of_ids_is_refused_by_the_limit(tmp_path):
    with pytest.raises(InputError, match=r"'label'.* 100,000 classes.*an ID"):
        TabularTask(table_of(tmp_path, (f"user{n}" for n in range(100_001))), {}, 0, None)


def test_a_tables_classes_are_counted_by_meaning_and_not_by_spelling(tmp_path, at_most_five_classes):
    spellings, options = ["1", "1.0", "2", "2.0", "3", "3.0", "4", "5"], {"objective": "classification"}
    task = TabularTask(table_of(tmp_path, spellings), options, 0, None)
    assert task.data_state["columns"]["target"]["classes"] == ["1", "2", "3", "4", "5"]
    with pytest.raises(InputError, match="limit of 5 classes"):
        TabularTask(table_of(tmp_path, [*spellings, "6"]), options, 0, None)


def test_a_text_classifier_has_the_same_limit(tmp_path, at_most_five_classes):
    data = table_of(tmp_path, "abcdef")
    with pytest.raises(InputError, match="limit of 5 classes"):
        LabelCodes().of(read_table(data.train, data, ["label"]), "label")


def test_images_have_it_in_folders_and_in_one_or_several_parquet_files(tmp_path, at_most_five_classes):
    folders = pictures.write(tmp_path / "folders", {f"{n}/{k}.png": n for n in range(6) for k in range(2)})
    one = pictures.write_parquet(tmp_path / "one.parquet", range(6), label=pa.array(range(6)))
    for name, labels in (("a", [0, 1, 2]), ("b", [3, 4, 5])):
        pictures.write_parquet(tmp_path / f"several/{name}.parquet", range(3), label=labels)
    for location in (folders, one, tmp_path / "several"):
        with pytest.raises(InputError, match="limit of 5 classes"):
            pictures.open_task(location)


def test_a_folder_for_each_image_is_refused_before_any_is_decoded(tmp_path, monkeypatch):
    monkeypatch.setattr(prepare, "_MAX_LONE_IMAGES", 5)
    folders = pictures.write(tmp_path / "each", {f"{n}/image.png": b"not an image" for n in range(6)})
    with pytest.raises(InputError, match=r"6 classes.*IDs"):
        pictures.open_task(folders)
