import re

import numpy as np
import pytest
import torch

from orchestrator.data.tables import sheet
from orchestrator.errors import InputError
from tests.tasks.tabular.tasks import KINDS, PETS, X, batch_of, open_task

AMOUNTS = list(range(60))


def test_options_force_a_column_categorical_or_leave_it_out(write):
    train = write(zip=[8001, "10115", "E1"] * 20, flag=[True, False] * 30, leak=PETS, x=X, label=PETS)
    task = open_task(train, {"categorical": ["ZIP"], "ignore": "leak"})
    assert {"Number columns (1): x.", "Category columns (2): zip, flag."} <= set(task.describe())


@pytest.mark.parametrize(
    ("labels", "objective", "outputs"),
    [
        (PETS, "auto", 2),
        ([1, 5, 10] * 20, "auto", 3),
        ([0.5, 1.5] * 30, "auto", 1),
        (list(range(100, 130)) * 2, "auto", 1),
        (list(range(100, 130)) * 2, "classification", 30),
        ([1, 5, 10] * 20, "regression", 1),
    ],
)
def test_the_objective_follows_the_target_unless_it_is_set(any_size, write, labels, objective, outputs):
    task = open_task(write(x=X, label=labels), {"objective": objective})
    assert task.model().head.out_features == outputs
    assert ("regression" if outputs == 1 else "classification") in task.describe()[1]


@pytest.mark.parametrize(
    ("columns", "warning"),
    [
        ({"name": [f"Person {n}" for n in range(60)]}, "'name' is left out"),
        ({"row": range(60)}, "'row' .* row number"),
        ({"userId": range(0, 600, 10)}, "'userId' .* an ID"),
        ({"void": [""] * 60}, "'void' is left out"),
        ({"colour": ["red", "Red", "blue"] * 20}, "letter case.*: Red, red"),
        ({"label": [*PETS[1:], "dgo"]}, "typing errors: dgo"),
        ({"label": list(range(30)) * 2}, "from 0 to 29"),
    ],
)
def test_what_looks_wrong_gets_a_warning(any_size, write, columns, warning):
    (only,) = open_task(write(**{"x": X, "label": PETS, **columns})).warnings()
    assert re.search(warning, only)


def test_validating_on_a_training_file_gets_a_warning(write):
    train = write(x=X, label=PETS)
    assert "not held out" in open_task(train, validation=train).warnings()[0]


def test_only_the_most_common_categories_are_stored(any_size, write, monkeypatch):
    monkeypatch.setattr(sheet, "SHEET_BYTES", 8000)
    task = open_task(write(code=[f"c{n % 1500}" for n in range(4000)], label=[0, 1] * 2000), validation=None)
    assert set(task.data_state["columns"]["categories"][0]["categories"]) == {f"c{n}" for n in range(1000)}


@pytest.mark.parametrize(
    ("columns", "settings", "message"),
    [
        ({"label": ["cat", "", *PETS[2:]]}, {}, r"train\.csv:3: column 'label' .* no value"),
        ({"label": [1.5, "NaN", *X[2:]]}, {}, r"train\.csv:3: column 'label' .* no value"),
        ({"x": [1, 2, "x3", *X[3:]]}, {}, r"train\.csv:4: column 'x' has 'x3'.*task\.options\.categorical"),
        ({"label": [*[1.5, 2] * 29, 3, 104.5]}, {}, r"train\.csv:61: .* row of totals"),
        ({"label": ["cat"] * 60}, {}, "nothing to learn"),
        ({"label": [2.5] * 60}, {}, "nothing to learn"),
        ({"label": [f"{n} kg" for n in range(60)]}, {}, "60 different texts"),
        ({}, {"target": None}, r"data\.target must name"),
        ({}, {"target": "lable"}, r"no column 'lable'.*Did you mean label\?"),
        ({}, {"options": {"ignore": ["y"]}}, "no column 'y'"),
        ({}, {"options": {"ignore": ["x"]}}, "to predict 'label' from"),
        ({}, {"options": {"categorical": ["label"]}}, "is the target"),
        ({}, {"options": {"objective": "regression"}}, r"train\.csv:2: column 'label' has 'cat'"),
    ],
)
def test_data_that_cannot_be_trained_on_is_refused(any_size, write, columns, settings, message):
    with pytest.raises(InputError, match=message):
        open_task(write(**{"x": X, "label": PETS, **columns}), **settings)


@pytest.mark.parametrize("split", ["validation", "test"])
def test_a_class_that_train_lacks_is_named_with_its_row(any_size, write, split):
    held_out = write("other.csv", x=[1, 2], label=["cat", "fox"])
    with pytest.raises(InputError, match=r"other\.csv:3: column 'label' .* class 'fox'"):
        open_task(write(x=X, label=PETS), **{split: held_out})


def test_a_held_out_row_without_a_class_is_named(any_size, write):
    with pytest.raises(InputError, match=r"other\.csv:3: column 'label' .* no value"):
        open_task(write(x=X, label=PETS), test=write("other.csv", x=[1, 2], label=["cat", ""]))


@pytest.fixture
def origin(write):
    return open_task(write("first.csv", x=X, kind=KINDS, label=["cat", "dog", "fox"] * 20)).data_state


def test_a_table_is_read_with_the_columns_and_classes_of_the_run_that_it_starts_from(origin, write):
    train = write(extra=X, KIND=["c", "d"] * 30, x=X + 5, label=["fox", "dog"] * 30)
    task = open_task(train, origin=origin, validation=None)
    assert task.data_state["columns"] == origin["columns"]
    inputs, categories, targets = batch_of(task, "train", [0, 1])
    (scaling,) = origin["columns"]["numbers"]
    assert inputs[:, 0].tolist() == pytest.approx((X[:2] + 5 - scaling["mean"]) / scaling["deviation"])
    assert (categories.tolist(), targets.tolist()) == ([[3], [0]], [2, 1])
    left_out, shifted, unknown = task.warnings()
    assert left_out.endswith(": extra.") and "'x' is outside" in shifted and "30 of 60 rows, 'kind'" in unknown


def test_a_class_that_the_earlier_run_lacks_gives_a_new_target_and_a_warning(origin, write):
    task = open_task(write(x=X, kind=KINDS, label=["cat", "owl"] * 30), origin=origin)
    assert task.data_state["columns"]["target"]["classes"] == ["cat", "owl"]
    assert task.data_state["columns"]["numbers"] == origin["columns"]["numbers"]
    assert "read differently" in task.warnings()[0]


def test_an_amount_keeps_its_scaling_and_another_amount_gets_its_own(write):
    first = open_task(write("first.csv", x=X, label=X))
    same = open_task(write(x=X, label=X + 1), origin=first.data_state)
    assert same.data_state["columns"] == first.data_state["columns"]

    other = open_task(write(x=X, price=1000 + X), origin=first.data_state, target="price")
    model = other.model()
    model.load_state_dict(first.model().state_dict())
    assert model(torch.zeros(1, 1)).item() == pytest.approx(1000, abs=5)


@pytest.mark.parametrize(
    ("columns", "settings", "message"),
    [
        ({}, {}, r"task\.init_from.*no column 'kind'"),
        ({"kind": KINDS}, {"options": {"ignore": "kind"}}, r"task\.options\.ignore has 'kind'"),
        ({"kind": KINDS}, {"options": {"categorical": "x"}}, r"task\.options\.categorical has 'x'"),
        ({"kind": KINDS}, {"target": "kind"}, r"data\.target has 'kind'"),
    ],
)
def test_columns_that_the_earlier_weights_cannot_take_are_refused(origin, write, columns, settings, message):
    with pytest.raises(InputError, match=message):
        open_task(write(x=X, label=PETS, **columns), origin=origin, **settings)


def test_an_origin_of_a_newer_format_is_refused(origin, write):
    with pytest.raises(InputError, match=r"task\.init_from .* format 3"):
        open_task(write(x=X, kind=KINDS, label=PETS), origin=origin | {"format_version": 3})


def written(form):
    return [form.format(amount) for amount in AMOUNTS]


def test_signs_give_the_examples_of_plain_numbers(write):
    plain = open_task(write("a.csv", price=AMOUNTS, share=[n / 100 for n in AMOUNTS], label=PETS))
    signed = open_task(write("b.csv", price=written("${}"), share=written("{}%"), label=PETS))
    np.testing.assert_array_equal(signed.dataset("train").inputs, plain.dataset("train").inputs)
    assert any("0.05 in share." in line for line in signed.describe())


@pytest.mark.parametrize(("trained", "given"), [("{}%", "{}"), ("{}", "{}%"), ("${}", "£{}")])
def test_predict_refuses_another_unit_than_training_had(write, trained, given):
    task = open_task(write(x=written(trained), label=PETS))
    with pytest.raises(InputError, match=r"new\.csv:3: column 'x' .* one unit"):
        list(task.inputs_at(write("new.csv", x=written(given))))


@pytest.mark.parametrize(("trained", "given"), [("${}", "{}"), ("{}", "${}")])
def test_a_currency_may_be_left_unsaid(write, trained, given):
    task = open_task(write(x=written(trained), label=PETS))
    (inputs,) = task.inputs_at(write("new.csv", x=written(given)))
    np.testing.assert_array_equal(inputs.dataset.inputs, task.dataset("train").inputs)
