import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import safetensors.torch
import torch
from sklearn import metrics as oracle
from sklearn.datasets import load_digits
from sklearn.dummy import DummyRegressor

import orchestrator
from orchestrator.commands.inference import open_run, predict
from orchestrator.errors import InputError
from orchestrator.reporting.console import Console
from tests.support.dummies import dummy_metrics
from tests.support.plain import largest_difference
from tests.support.runs import weights
from tests.tasks.tabular.tasks import KINDS, PETS, X, batch_of, open_task

DIGITS = Path(__file__).parents[3] / "examples" / "digits" / "digits.csv"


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
    loaded = open_task(train, data_state=json.loads(json.dumps(task.data_state))).model().float().eval()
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
    assert "data.test: In 1 of 3 rows, 'colour'" in task.warnings()[0]
    assert scores(task, trained(task, epochs=20))["accuracy"] == 1


@pytest.mark.parametrize("labels", [PETS, X[::-1]], ids=["classification", "regression"])
def test_a_worker_gets_the_drivers_examples_from_what_was_fitted(any_size, write, labels):
    train = write(x=X, kind=KINDS, label=labels)
    driver = open_task(train, test=0.1)
    worker = open_task(train, data_state=json.loads(json.dumps(driver.data_state)), test=0.1)
    for split, size in {"test": 6, "validation": 12, "train": 42}.items():
        assert len(worker.dataset(split)) == size
        torch.testing.assert_close(batch_of(worker, split), batch_of(driver, split), rtol=0, atol=0)
    assert worker.describe() == driver.describe()
    assert open_task(train).dataset("test") is None


def test_training_rows_that_changed_since_the_start_are_refused(any_size, write):
    data_state = open_task(write(x=X, label=PETS)).data_state
    with pytest.raises(InputError, match="have changed"):
        open_task(write(x=X[::-1], label=PETS), data_state=data_state).dataset("train")


def test_single_rows_collate_to_the_same_batch(write):
    task = open_task(write(x=X, label=PETS))
    examples = task.dataset("train")
    torch.testing.assert_close(task.collate([examples[3], examples[0]]), examples.__getitems__([3, 0]))


@pytest.mark.parametrize("labels", [PETS, X[::-1]], ids=["classification", "regression"])
@pytest.mark.parametrize("precision", [torch.float64, torch.float32, torch.bfloat16])
def test_the_loss_is_a_sum_that_reaches_every_parameter_in_any_precision(write, labels, precision):
    task = open_task(write(x=X, kind=KINDS, label=labels), {"bins": 4})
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


@pytest.fixture
def saved(write):
    """A task as a run folder gives it, with the training data gone, and a model."""

    def saved(labels=PETS):
        data_state = open_task(train := write(x=X, kind=KINDS, label=labels)).data_state
        Path(train).unlink()
        task = open_task(train, data_state=data_state)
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
    assert list(rows[0]) == [*given, "prediction", "probability", "probability_cat", "probability_dog"]
    for name, values in given.items():
        assert [row[name] for row in rows] == list(map(str, values))
    assert [row["prediction"] for row in rows] == [PETS[number] for number in probabilities.argmax(1)]
    assert {row["prediction"] for row in rows} == {"cat", "dog"}
    np.testing.assert_allclose([row["probability"] for row in rows], probabilities.max(1), rtol=1e-12)
    np.testing.assert_allclose([[row[f"probability_{pet}"] for pet in PETS[:2]] for row in rows], probabilities, 1e-12)


def test_classes_of_any_spelling_name_columns_that_clash_with_no_input(write, tmp_path):
    train = write(x=X, probability_yes=X, label=["yes", "=1+1", '"a, b"'] * 20)
    config = {"task": {"name": "tabular"}, "data": {"train": train, "target": "label"}, "output": str(tmp_path / "run")}
    orchestrator.run(config, {"training.duration": "1 step", "resources.gpus": "none"}, in_process=True)
    predict(open_run(tmp_path / "run"), train, tmp_path / "out.csv", Console(io.StringIO()))
    table = pd.read_csv(tmp_path / "out.csv")
    each = ["probability_=1+1", "probability_a, b", "probability_yes"]
    assert list(table) == ["x", "input_probability_yes", "label", "prediction", "probability", *each]
    assert table[each].sum(axis=1).tolist() == pytest.approx([1] * 60)


def test_the_baseline_of_an_amount_is_the_dummy_regressors(any_size, write):
    amounts = np.exp(X) + 100
    task = open_task(write(x=X, label=amounts))
    train, validation = (amounts[task.dataset(split).rows] for split in ("train", "validation"))
    mean = DummyRegressor().fit(train, train).predict(validation)
    rmse, mae = oracle.root_mean_squared_error(validation, mean), oracle.mean_absolute_error(validation, mean)
    expected = {"loss": rmse**2 / train.var(), "rmse": rmse, "mae": mae}
    assert task.baseline() == ("training mean", pytest.approx(expected, rel=1e-6))


def test_the_baseline_of_classes_is_measured_on_the_validation_file(any_size, write):
    train, validation = ["cat", "dog", "dog"] * 20, ["cat"] * 7 + ["dog"] * 3
    task = open_task(write(x=X, label=train), validation=write("validation.csv", x=X[:10], label=validation))
    assert task.baseline() == ("commonest class", pytest.approx(dummy_metrics(train, validation)))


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
    assert "1 of 2 rows, 'kind'" in capsys.readouterr().err


def test_labelled_rows_are_scored_with_the_stored_scaling_and_classes(saved, write):
    task, model = saved()
    examples = task.dataset_at(write("new.csv", Label=["dog", "dog"], kind=["c", "a"], x=[4, -1]))
    logits = model(torch.tensor([[4.0], [-1.0]]), torch.tensor([[3], [1]]))
    expected = -logits.log_softmax(1)[:, 1].sum()
    torch.testing.assert_close(task.loss(model, examples.__getitems__([0, 1])).total, expected)


def test_bins_lie_between_the_quantiles_of_the_training_rows(any_size, write):
    x = np.random.default_rng(0).permutation([0, 1, 2, 3, 4, 14, 24, 64, 104])
    train = write(x=x, flag=[0, 1, 1] * 3, label=PETS[:9])
    options, held = {"bins": 4, "hidden_sizes": []}, write("held.csv", x=[-50, 3, 84], flag=[0] * 3, label=PETS[:3])
    task = open_task(train, options, open_task(train, options, validation=held).data_state, validation=held)
    model, seen = task.model().double(), []
    model.head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    task.loss(model, batch_of(task, "validation", dtype=torch.float64))
    model(torch.tensor([[-50.0, 0], [3, 0], [84, 0]]))
    # The edges are 0, 2, 4, 24 and 104. A column of two values has no bins.
    expected = torch.tensor([[-1, -1, -1, -1], [1, 0, -1, -1], [1, 1, 1, 0.5]], dtype=torch.float64)
    torch.testing.assert_close([inputs[:, 2:] for inputs in seen], [expected] * 2, rtol=0, atol=1e-5)


def test_a_wide_table_gets_fewer_bins(write):
    task = open_task(write(**{f"x{n}": X for n in range(255)}, label=PETS), {"bins": 16})
    assert task.model().hidden[0].in_features == 255 * (1 + 2048 // 256)


def test_bins_and_dates_give_the_same_weights_on_two_workers_and_across_a_resume(ranks, write, tmp_path):
    train = write(x=X, day=[f"20{n:02}-0{1 + n % 9}-15" for n in range(60)], label=PETS)

    def train_on(workers, name, **how):
        training = {"duration": "4 steps", "global_batch_size": 8, "precision": "float64"}
        task, output = {"name": "tabular", "options": {"bins": 4, "dates": "parts"}}, str(tmp_path / name)
        data = {"train": train, "target": "label", "validation": None}
        ranks.train({"task": task, "data": data, "training": training, "output": output}, workers, **how)
        return weights(output)

    train_on(2, "resumed", stop_after=2)
    assert largest_difference(train_on(1, "whole"), train_on(2, "resumed")) < 1e-10
