import pyarrow as pa
import pyarrow.parquet
import pytest

from orchestrator.errors import InputError
from orchestrator.tasks.images import parquet
from tests.tasks.images.pictures import contents, flat, open_task, write_parquet


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(parquet, "_BATCH_ROWS", 2)
    monkeypatch.setattr(parquet, "_CHUNK_ROWS", 2)


def test_class_labels_keep_their_names_and_order_and_minus_one_is_left_out(tmp_path, short_chunks):
    names = ["zebra", "crane", "crane", "ant"]
    write_parquet(tmp_path / "1.parquet", [6], names, label=[0])
    write_parquet(tmp_path / "0.parquet", [1, 2, 3, 4, 5], names, label=[2, -1, 0, 1, None])
    task = open_task(tmp_path)
    assert task.data_state["classes"] == ["zebra", "crane (1)", "crane (2)", "ant"]
    assert contents(task) == [(1, "crane (2)"), (3, "zebra"), (4, "crane (1)"), (6, "zebra")]
    absent, unlabelled = task.warnings()
    assert absent.endswith("image: ant.")
    assert unlabelled.startswith("2 image(s)") and f"{tmp_path}/0.parquet, row 2." in unlabelled


def test_another_files_numbers_are_read_by_its_own_names(tmp_path):
    task = open_task(write_parquet(tmp_path / "a.parquet", [1, 2], ["cat", "dog"], label=[0, 1]))
    other = write_parquet(tmp_path / "b.parquet", [3], ["dog", "cat"], label=[0])
    assert contents(task, task.dataset_at(f"file://{other}")) == [(3, "dog")]


def test_a_later_file_is_read_by_the_columns_and_class_names_of_the_training_file(tmp_path):
    later = write_parquet(tmp_path / "b.parquet", [3], mask=[flat(9)], label=[1], labels=[0])
    train = write_parquet(tmp_path / "a.parquet", [1, 2], ["dog", "cat"], label=[0, 1])
    stored = open_task(train, validation=str(later)).data_state
    task = open_task(train, data_state=stored, validation=str(later))
    assert contents(task, task.dataset("validation")) == contents(task, task.dataset_at(str(later))) == [(3, "cat")]


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["b", "a"], ["a", "b"]),
        (pa.array(["b", "a"]).dictionary_encode(), ["a", "b"]),
        ([10, 9], [9, 10]),
        ([10.0, 9.0], [9, 10]),
        ([True, False], [False, True]),
    ],
)
def test_plain_bytes_and_plain_labels_are_read(tmp_path, labels, classes):
    table = pa.table({"png": pa.array([flat(1), flat(2)], pa.large_binary()), "kind": labels})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    task = open_task(tmp_path / "a.parquet", target="kind")
    assert repr(task.data_state["classes"]) == repr(classes)
    assert contents(task) == [(1, classes[1]), (2, classes[0])]


@pytest.mark.parametrize(
    ("levels", "names", "columns", "message"),
    [
        ([1, 2, 3, flat(4)[:45]], None, {"label": [0, 1, 0, 1]}, r"a.parquet, row 4 cannot"),
        ([1, None], None, {"label": [0, 1]}, "row 2 .*empty"),
        ([1, 2], ["a", "b"], {"label": [0, 2]}, "row 2: .* 2 .*no name"),
        ([1, 2], None, {"label": [1, 0.5]}, "row 2: .* 0.5 .*a class"),
        ([1, 2], None, {"label": [[0], [1]]}, "exactly one class"),
        ([1, 2], None, {"label": [-1, 1]}, "only the class 1.*besides -1"),
        ([1, 2], None, {"fine": [0, 1], "coarse": [0, 1]}, "fine, coarse.*data.target"),
        ([1, 2], None, {"label": [0, 1], "mask": [b"", b""]}, "image, mask.*task.options.image_column"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(tmp_path, short_chunks, levels, names, columns, message):
    with pytest.raises(InputError, match=message):
        open_task(write_parquet(tmp_path / "a.parquet", levels, names, **columns))


def test_files_that_do_not_belong_together_are_refused(tmp_path):
    write_parquet(tmp_path / "train-0.parquet", [1, 2], ["a", "b"], label=[0, 1])
    write_parquet(tmp_path / "test-0.parquet", [3], ["a", "b"], label=[-1])
    assert len(contents(open_task(tmp_path / "train-*.parquet"))) == 2
    with pytest.raises(InputError, match=r"train-0.parquet and test-0.parquet"):
        open_task(tmp_path)
    with pytest.raises(InputError, match=r"test-0.parquet.*predict"):
        open_task(tmp_path / "train-0.parquet", test=str(tmp_path / "test-0.parquet"))
    write_parquet(tmp_path / "train-1.parquet", [4], label=[1])
    with pytest.raises(InputError, match=r"ClassLabel .*train-0.parquet.* int .*train-1.parquet"):
        open_task(tmp_path / "train-*.parquet")


def test_a_download_that_is_cut_off_is_named(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", [1, 2], label=[0, 1])
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match=r"a.parquet cannot be read"):
        open_task(path)


def test_inputs_come_in_row_order_with_the_other_columns(tmp_path, short_chunks):
    task = open_task(write_parquet(tmp_path / "a.parquet", [1, 2], label=[0, 1]))
    inputs = list(task.inputs_at(str(write_parquet(tmp_path / "b.parquet", [5, 4, 3, 2, b"x"], id=list("vwxyz")))))
    assert pa.concat_tables(part.rows for part in inputs).to_pydict() == {"id": list("vwxyz")}
    assert [pixels[0, 0, 0] for part in inputs[:-1] for pixels, _ in part.dataset] == [5, 4, 3, 2]
    with pytest.raises(InputError, match=r"b.parquet, row 5 cannot"):
        inputs[-1].dataset[0]
