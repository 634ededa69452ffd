"""Arrow files, and the folders that the `datasets` library saves."""

import io

import pyarrow as pa
import pytest
from datasets import ClassLabel, Dataset, DatasetDict, Features, Value, load_from_disk
from datasets import Image as ImageFeature
from PIL import Image

import orchestrator
from orchestrator.config.data import DataConfig
from orchestrator.data.files import find_files
from orchestrator.data.tables import IN_FOLDERS, read_pieces, read_table, sheet
from orchestrator.errors import InputError
from tests.support.plain import largest_difference
from tests.support.runs import weights
from tests.tasks.language_model.corpora import prose, tokens_at


def values(location, column):
    return list(read_table(str(location), DataConfig(), []).values(column))


def test_a_saved_folder_gives_the_shards_that_it_lists_and_no_leftovers(tmp_path):
    Dataset.from_dict({"x": [-1]}).save_to_disk(tmp_path)
    Dataset.from_dict({"x": range(10)}).save_to_disk(tmp_path, num_shards=3)
    load_from_disk(tmp_path).map(lambda row: {"x": 0})
    assert len(list(tmp_path.glob("*.arrow"))) == 5
    assert values(tmp_path, "x") == list(range(10))
    (tmp_path / "data-00001-of-00003.arrow").unlink()
    with pytest.raises(InputError, match=r"lists data-00001-of-00003\.arrow, which is missing"):
        values(tmp_path, "x")


def test_arrow_files_beside_other_tables_are_passed_over(tmp_path):
    Dataset.from_dict({"x": [1]}).save_to_disk(tmp_path / "cache")
    (tmp_path / "a.csv").write_text("x\n2\n")
    assert values(tmp_path, "x") == ["2"]


def test_class_labels_are_read_as_their_names(tmp_path):
    features = Features({"label": ClassLabel(names=["no", "yes"]), "x": Value("int64")})
    Dataset.from_dict({"label": [1, 0, -1, None], "x": [1, 0, -1, 1]}, features).save_to_disk(tmp_path)
    assert (values(tmp_path, "label"), values(tmp_path, "x")) == (["yes", "no", None, None], [1, 0, -1, 1])


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
def test_one_large_batch_of_either_format_is_read_in_pieces_that_know_their_rows(tmp_path, monkeypatch, new):
    monkeypatch.setattr(sheet, "SHEET_BYTES", 1 << 16)
    table = pa.table({"text": [f"{row:0100}" for row in range(10_000)]})
    with new(path := str(tmp_path / "a.arrow"), table.schema) as writer:
        writer.write_table(table)
    before, rows = pa.total_allocated_bytes(), []
    for piece in read_pieces(find_files(path, IN_FOLDERS)[0], path, DataConfig(), []):
        assert len(piece) < 1000 and pa.total_allocated_bytes() - before < 1 << 18
        assert f"a.arrow, row {len(rows) + 1}" in str(piece.error("text", 0, "is wrong"))
        rows += piece.values("text")
    assert rows == table["text"].to_pylist()


@pytest.mark.parametrize("damage", [lambda content: content[: len(content) // 2], lambda _: b"", lambda _: b"x,y\n1,2"])
def test_a_damaged_file_is_named(tmp_path, damage):
    Dataset.from_dict({"x": range(1000)}).save_to_disk(tmp_path)
    (file := next(tmp_path.glob("*.arrow"))).write_bytes(damage(file.read_bytes()))
    with pytest.raises(InputError, match=r"\.arrow cannot be read"):
        values(tmp_path, "x")


def test_a_language_model_gets_the_same_tokens_as_from_json_lines(tmp_path):
    texts = Dataset.from_dict({"text": [prose(20, seed) for seed in range(5)]})
    texts.save_to_disk(tmp_path / "saved", num_shards=2)
    (tmp_path / "saved/notes.txt").write_text("Made on Monday.")
    texts.to_json(tmp_path / "a.jsonl")
    assert tokens_at(tmp_path / "saved") == tokens_at(tmp_path / "a.jsonl")


def png(shade):
    Image.new("L", (8, 8), shade).save(file := io.BytesIO(), "PNG")
    return {"bytes": file.getvalue(), "path": None}


@pytest.mark.parametrize(
    ("task", "feature", "value"), [("tabular", Value("float64"), float), ("images", ImageFeature(), png)]
)
def test_a_saved_dict_and_the_hubs_parquet_train_as_the_files_of_their_splits_do(tmp_path, task, feature, value):
    def rows(start, stop):
        columns = {
            "x": [value(row) for row in range(start, stop)],
            "label": ["ab"[row % 2] for row in range(start, stop)],
        }
        return Dataset.from_dict(columns, Features({"x": feature, "label": Value("string")}))

    splits = DatasetDict(train=rows(0, 24), dev=rows(24, 30), unsupervised=rows(30, 40))
    splits.save_to_disk(tmp_path / "saved")
    for name, split in splits.items():
        split.to_parquet(tmp_path / f"hub/data/{name}-00000-of-00001.parquet")
    losses = set()
    for run, train, validation in [("a", "hub/*/train-*", "hub/*/dev-*"), ("b", "hub", "hub"), ("c", "saved", "saved")]:
        config = {
            "task": {"name": task},
            "data": {"train": f"{tmp_path}/{train}", "validation": f"{tmp_path}/{validation}", "target": "label"},
            "training": {"duration": "2 steps", "global_batch_size": 8, "loader_processes": 0},
            "resources": {"gpus": "none"},
            "output": str(tmp_path / run),
        }
        losses.add(orchestrator.run(config, in_process=True).final["val_loss"])
        assert largest_difference(weights(tmp_path / run), weights(tmp_path / "a")) == 0
    assert len(losses) == 1
