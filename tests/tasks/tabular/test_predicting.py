from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

from orchestrator.errors import InputError
from tests.tasks.tabular.tasks import PETS, X, open_task

KINDS = ["a", "b", "c"] * 20


@pytest.fixture
def saved(write):
    """A task as a run folder gives it, with the training data gone, and a model."""

    def saved(labels=PETS):
        fitted = open_task(train := write(x=X, kind=KINDS, label=labels)).fitted
        Path(train).unlink()
        task = open_task(train, fitted=fitted)
        torch.manual_seed(0)
        return task, task.blank_model().double().eval().requires_grad_(False)

    return saved


def predicted(task, model, path):
    rows = []
    for inputs in task.inputs_at(path):
        columns = task.predict(model, task.collate(inputs.dataset.__getitems__(range(len(inputs.dataset)))))
        named = {name: values if isinstance(values, list) else values.numpy() for name, values in columns.items()}
        rows += pa.table(inputs.rows.to_pydict() | named).to_pylist()
    return rows


def test_rows_come_back_in_order_as_written_with_the_models_class_and_probability(saved, write, as_if_big):
    task, model = saved()
    as_if_big()
    given = {"": range(60), "KIND": ["c", "new", "a"] * 20, "id": ["007"] * 60, "label": [""] * 60, "X": 9 * X}
    rows = predicted(task, model, write("new.csv", **given))

    probabilities = model(torch.tensor(9 * X[:, None]), torch.tensor([[3], [0], [1]] * 20)).softmax(1).numpy()
    assert list(rows[0]) == [*given, "prediction", "probability"]
    for name, values in given.items():
        assert [row[name] for row in rows] == list(map(str, values))
    assert [row["prediction"] for row in rows] == [PETS[number] for number in probabilities.argmax(1)]
    assert {row["prediction"] for row in rows} == {"cat", "dog"}
    np.testing.assert_allclose([row["probability"] for row in rows], probabilities.max(1), rtol=1e-12)


def test_an_amount_is_predicted_in_the_targets_units_for_one_row_with_a_gap(saved, write):
    task, model = saved(5e9 + X)
    (row,) = predicted(task, model, write("new.csv", x=[""], kind=["b"]))
    assert list(row) == ["x", "kind", "prediction"]
    assert row["prediction"] == model(torch.tensor([[np.nan]]), torch.tensor([[2]])).item()
    assert row["prediction"] == pytest.approx(5e9, abs=5)


@pytest.mark.parametrize(
    ("labels", "second"),
    [(["3", "10"], 10), (["0.0", "1.0"], 1.0), (["false", "true"], True), (["001", "007"], "007"), (["1", "x"], "x")],
)
def test_a_prediction_has_the_type_that_the_labels_are_spelt_in(write, labels, second):
    task = open_task(write(x=X, label=labels * 30), {"objective": "classification"})
    model = task.model().double().requires_grad_(False)
    model.head.bias[1] = 100
    prediction = predicted(task, model, write("new.csv", x=[1]))[0]["prediction"]
    assert (prediction, type(prediction)) == (second, type(second))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"x": [1]}, r"new\.csv has no column 'kind'"),
        ({"x": [*X, "oops"], "kind": [*KINDS, "a"]}, r"new\.csv:62: column 'x' has 'oops'"),
        ({"x": [], "kind": []}, "has no rows"),
    ],
)
def test_rows_that_cannot_be_predicted_for_are_named(saved, write, as_if_big, columns, message):
    task, model = saved()
    as_if_big()
    with pytest.raises(InputError, match=message):
        predicted(task, model, write("new.csv", **columns))


def test_many_unknown_categories_get_a_warning(saved, write, capsys):
    predicted(*saved(), write("new.csv", x=[1, 2], kind=["A", "b"]))
    assert "In 1 of 2 input rows, 'kind' has a category that the model does not know" in capsys.readouterr().err


def test_labelled_rows_are_scored_with_the_stored_scaling_and_classes(saved, write):
    task, model = saved()
    examples = task.dataset_at(write("new.csv", Label=["dog", "dog"], kind=["c", "a"], x=[4, -1]))
    logits = model(torch.tensor([[4.0], [-1.0]]), torch.tensor([[3], [1]]))
    expected = -logits.log_softmax(1)[:, 1].sum()
    torch.testing.assert_close(task.loss(model, examples.__getitems__([0, 1])).total, expected)
