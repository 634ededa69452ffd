import numpy as np
import pytest

from tests.tasks.tabular.tasks import PETS, X, open_task

AMOUNTS = [50, -100, -150, -200, -1250, -300] * 10


def cells(form):
    return [f'"{form.format(10 + n % 6)}"' for n in range(60)]


@pytest.mark.parametrize("loss", ["({:,.2f})", "{:,.2f}-", "(${:,.2f})", "({})"])
def test_amounts_that_are_mostly_losses_are_numbers(write, loss):
    written = [f'"{loss.format(-amount)}"' if amount < 0 else amount for amount in AMOUNTS]
    task = open_task(write(x=written, label=written), validation=None)
    columns = task.data_state["columns"]
    assert [columns["numbers"][0]["mean"], columns["target"]["mean"]] == pytest.approx([np.mean(AMOUNTS)] * 2)
    assert task.warnings() == []


@pytest.mark.parametrize(
    "form", ["{} kg", "{} EUR", "USD {}", "${}k", "{}.5M", "{}°C", "{} m2", "<{}", "{},-", "{}円", "1h {}m", "({})"]
)
def test_amounts_that_become_categories_or_classes_get_a_warning_unless_that_is_asked_for(write, form):
    train = write(weight=cells(form), label=cells(form))
    of_target, of_input = open_task(train).warnings()
    assert "'label'" in of_target and "'weight'" in of_input and form.format(10) in of_input
    assert open_task(train, {"objective": "classification", "categorical": "weight"}).warnings() == []


@pytest.mark.parametrize(
    "labels", [cells("1:{}"), cells("${}"), [100, 250, 800] * 20], ids=["durations", "dollars", "prices"]
)
def test_a_target_of_few_amounts_gets_a_warning(write, labels):
    (warning,) = open_task(write(x=X, label=labels)).warnings()
    assert "task.options.objective" in warning


@pytest.mark.parametrize(
    "labels",
    [
        *map(cells, ["A{}", "Class {}", "{}th", "{}A", "{}-99", "2024-01-{}", "{} Jan 2024", "20{}Q1", "{} PM"]),
        ["1 Poor", "2 Fair", "3 Good"] * 20,
        ["36 months", "60 months"] * 30,
        [2021, 2022, 2023] * 20,
        [1, 5, 10] * 20,
        PETS,
    ],
    ids=lambda labels: str(labels[0]),
)
def test_labels_that_are_no_amounts_get_no_warning(write, labels):
    assert open_task(write(x=labels, label=labels), {"dates": "parts"}).warnings() == []
