import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from sklearn import metrics as oracle
from sklearn.datasets import load_digits

from orchestrator.data.tables import sheet
from orchestrator.errors import InputError
from tests.tasks.tabular.tasks import PETS, X, batch_of, open_task

DIGITS = Path(__file__).parents[3] / "examples" / "digits" / "digits.csv"


@pytest.fixture(params=["small", "big"])
def any_size(request, as_if_big):
    if request.param == "big":
        as_if_big()


def trained(task, epochs):
    torch.manual_seed(0)
    model = task.model().float()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(epochs):
        for rows in torch.randperm(len(task.dataset("train"))).split(64):
            loss = task.loss(model, batch_of(task, "train", rows.tolist()))
            optimizer.zero_grad()
            (loss.total / loss.count).backward()
            optimizer.step()
    return model.eval()


def scores(task, model, split="validation"):
    return task.metrics(task.loss(model, batch_of(task, split)).outputs)


def test_the_defaults_learn_the_digits():
    task = open_task(str(DIGITS))
    metrics = scores(task, trained(task, epochs=20))
    assert list(metrics) == task.metric_names() == ["accuracy", "f1", "auroc"]
    assert metrics["accuracy"] >= 0.96
    assert task.warnings() == []


def test_the_example_holds_scikit_learns_digits():
    rows = np.loadtxt(DIGITS, delimiter=",", skiprows=1)
    np.testing.assert_array_equal(rows, np.column_stack(load_digits(return_X_y=True)))


def test_a_saved_model_takes_raw_values_and_answers_in_the_targets_units_with_the_data_gone(write):
    # Within one minute, which float32 cannot tell apart.
    time = 1_700_000_000 + np.random.default_rng(1).uniform(0, 60, 60).round(1)
    amount = 5e9 + 0.5 + 3 * (time - time.min())
    train = write(time=time, label=amount)
    task = open_task(train, validation=write("validation.csv", time=time[:20], label=amount[:20]))
    model = trained(task, epochs=60)
    metrics = scores(task, model)

    Path(train).unlink()
    loaded = open_task(train, fitted=json.loads(json.dumps(task.fitted))).model().float().eval()
    loaded.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
    predicted = loaded(torch.tensor(time[:20, None])).detach().numpy()

    assert metrics["rmse"] == pytest.approx(oracle.root_mean_squared_error(amount[:20], predicted), rel=1e-3)
    assert metrics["mae"] == pytest.approx(oracle.mean_absolute_error(amount[:20], predicted), rel=1e-3)
    assert metrics["rmse"] < amount.std() / 10


def test_scaling_is_fitted_on_the_training_rows_alone(write):
    inputs = batch_of(open_task(write(x=np.exp(3 * X), label=PETS), validation=0.5), "train")[0]
    assert inputs.mean().item() == pytest.approx(0, abs=1e-6)
    assert inputs.std(correction=0).item() == pytest.approx(1)


def test_a_gap_becomes_the_mean_and_a_flag_and_a_constant_column_stays_zero(any_size, write):
    train = write(x=[1, "", 3, ""], same=[0.1] * 4, label=PETS[:4])
    task = open_task(train, validation=write("validation.csv", label=["dog"], same=[1e9], x=[5]))
    assert batch_of(task, "train")[0].tolist() == [[-1, 0, 0], [0, 0, 1], [1, 0, 0], [0, 0, 1]]
    assert batch_of(task, "validation")[0].tolist() == [[3, 0, 0]]


def test_categories_are_learnt_and_an_unseen_one_is_unknown(any_size, write):
    train = write(colour=["red", "blue", ""] * 20, label=["a", "b", "c"] * 20)
    task = open_task(train, test=write("test.csv", colour=["blue", "", "green"], label=["b", "c", "a"]))
    assert batch_of(task, "test")[1].tolist() == [[2], [1], [0]]
    assert "In 1 of 3 test rows, 'colour'" in task.warnings()[0]
    assert scores(task, trained(task, epochs=20))["accuracy"] == 1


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
        ({"row": range(60)}, "'row' looks like a row number"),
        ({"userId": range(0, 600, 10)}, "'userId' looks like a row number or an ID"),
        ({"void": [""] * 60}, "'void' is left out"),
        ({"colour": ["red", "Red", "blue"] * 20}, "letter case are kept apart: Red, red"),
        ({"label": [*PETS[1:], "dgo"]}, "typing errors: dgo"),
        ({"label": list(range(30)) * 2}, "every whole number from 0 to 29"),
    ],
)
def test_what_looks_wrong_gets_a_warning(any_size, write, columns, warning):
    (only,) = open_task(write(**{"x": X, "label": PETS, **columns})).warnings()
    assert warning in only


def test_validating_on_a_training_file_gets_a_warning(write):
    train = write(x=X, label=PETS)
    assert "data.validation is not held out" in open_task(train, validation=train).warnings()[0]


def test_only_the_most_common_categories_are_stored(any_size, write, monkeypatch):
    monkeypatch.setattr(sheet, "SHEET_BYTES", 8000)
    task = open_task(write(code=[f"c{n % 1500}" for n in range(4000)], label=[0, 1] * 2000), validation=None)
    assert set(task.fitted["columns"]["categories"][0]["categories"]) == {f"c{n}" for n in range(1000)}


@pytest.mark.parametrize(
    ("columns", "settings", "message"),
    [
        (
            {"label": ["cat", "", *PETS[2:]]},
            {},
            r"train\.csv:3: column 'label' is the target and has no value",
        ),
        ({"label": [1.5, "NaN", *X[2:]]}, {}, r"train\.csv:3: column 'label' is the target and has no value"),
        ({"x": [1, 2, "x3", *X[3:]]}, {}, r"train\.csv:4: column 'x' has 'x3'.*task\.options\.categorical"),
        ({"label": [*[1.5, 2] * 29, 3, 104.5]}, {}, r"train\.csv:61: .* row of totals"),
        ({"label": ["cat"] * 60}, {}, "nothing to learn"),
        ({"label": [2.5] * 60}, {}, "nothing to learn"),
        ({"label": [f"{n} kg" for n in range(60)]}, {}, "60 different texts"),
        ({}, {"target": None}, r"data\.target must name the column"),
        ({}, {"target": "lable"}, r"no column 'lable'.*Did you mean label\?"),
        ({}, {"options": {"ignore": ["y"]}}, "no column 'y'"),
        ({}, {"options": {"ignore": ["x"]}}, "no column to predict 'label' from"),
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
    with pytest.raises(InputError, match=r"other\.csv:3: column 'label' has the class 'fox'"):
        open_task(write(x=X, label=PETS), **{split: held_out})


def test_a_held_out_row_without_a_class_is_named(any_size, write):
    with pytest.raises(InputError, match=r"other\.csv:3: column 'label' is the target and has no value"):
        open_task(write(x=X, label=PETS), test=write("other.csv", x=[1, 2], label=["cat", ""]))


@pytest.mark.parametrize("labels", [PETS, X[::-1]], ids=["classification", "regression"])
def test_a_worker_gets_the_drivers_examples_from_what_was_fitted(any_size, write, labels):
    train = write(x=X, kind=["a", "b", "c"] * 20, label=labels)
    driver = open_task(train, test=0.1)
    worker = open_task(train, fitted=json.loads(json.dumps(driver.fitted)), test=0.1)
    for split, size in {"test": 6, "validation": 12, "train": 42}.items():
        assert len(worker.dataset(split)) == size
        torch.testing.assert_close(batch_of(worker, split), batch_of(driver, split), rtol=0, atol=0)
    assert worker.describe() == driver.describe()
    assert open_task(train).dataset("test") is None


def test_training_rows_that_changed_since_the_start_are_refused(any_size, write):
    fitted = open_task(write(x=X, label=PETS)).fitted
    with pytest.raises(InputError, match="have changed since this run started"):
        open_task(write(x=X[::-1], label=PETS), fitted=fitted).dataset("train")


def test_single_rows_collate_to_the_same_batch(write):
    task = open_task(write(x=X, label=PETS))
    examples = task.dataset("train")
    torch.testing.assert_close(task.collate([examples[3], examples[0]]), examples.__getitems__([3, 0]))


@pytest.mark.parametrize("labels", [PETS, X[::-1]], ids=["classification", "regression"])
@pytest.mark.parametrize("precision", [torch.float64, torch.float32, torch.bfloat16])
def test_the_loss_is_a_sum_that_reaches_every_parameter_in_any_precision(write, labels, precision):
    task = open_task(write(x=X, kind=["a", "b", "c"] * 20, label=labels))
    dtype = torch.promote_types(precision, torch.float32)
    model = task.model().to(dtype)
    with torch.autocast("cpu", enabled=precision is torch.bfloat16):
        both, first, second = (task.loss(model, batch_of(task, "train", r, dtype)) for r in ([0, 1], [0], [1]))
        outputs = task.loss(model.eval(), batch_of(task, "validation", dtype=dtype)).outputs
    both.total.backward()
    assert (both.count, both.outputs) == (2, {})
    assert both.total.item() == pytest.approx((first.total + second.total).item(), rel=1e-2)
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert np.isfinite(list(task.metrics(outputs).values())).all()
