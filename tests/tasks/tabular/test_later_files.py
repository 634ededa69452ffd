"""Files other than data.train: read as it was, and compared with it."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import orchestrator
from orchestrator.commands import inference
from orchestrator.config.data import DataConfig
from orchestrator.reporting.console import Console
from orchestrator.tasks.tabular.data import encoded_at
from orchestrator.tasks.tabular.state import TableColumns
from tests.tasks.tabular.tasks import KINDS, PETS, X, batch_of, open_task

KM = np.arange(1000, 10_000, 250)
STANDARDISED = pytest.approx((8500 - KM.mean()) / KM.std())


@pytest.fixture
def german(tmp_path):
    """A training file, and one whose 8.500 would be 8.5 by its own unused column."""
    rows = [f"{km // 1000}.{km % 1000:03};0,{km % 7};{'far' if km > 5000 else 'near'}\n" for km in KM]
    (tmp_path / "train.csv").write_text("km;share;label\n" + "".join(rows))
    (tmp_path / "new.csv").write_text("km;share;version;label\n8.500;0;2.1;far\n")
    return str(tmp_path / "train.csv"), str(tmp_path / "new.csv")


def as_released(data_state):
    state = json.loads(json.dumps(data_state))
    del state["conventions"], state["origin_conventions"]
    for column in state["columns"]["numbers"]:
        del column["extremes"], column["gap_fraction"]
    return state


def test_predict_and_evaluate_read_a_number_as_training_did(german, tmp_path, capsys):
    train, new = german
    config = {
        "task": {"name": "tabular", "options": {"hidden_sizes": []}},
        "data": {"train": train, "target": "label", "validation": None},
        "training": {"duration": "30 steps", "global_batch_size": 36},
        "optimizer": {"lr": 0.1},
        "output": str(tmp_path / "run"),
    }
    orchestrator.run(config, in_process=True)
    capsys.readouterr()
    run, console = inference.open_run(tmp_path / "run"), Console(sys.stdout)
    inference.predict(run, new, tmp_path / "out.csv", console)
    assert (tmp_path / "out.csv").read_text().splitlines()[1].startswith("8.500,0,2.1,far,far,")
    assert inference.evaluate(run, new, None, console)["accuracy"] == 1
    assert "Warning" not in capsys.readouterr().err


def test_held_out_files_are_read_as_the_training_file_by_the_driver_and_the_workers(any_size, german):
    train, new = german
    driver = open_task(train, validation=new, test=new)
    worker = open_task(train, data_state=driver.data_state, validation=new, test=new)
    worker.check_unchanged("test")
    for task in (driver, worker):
        assert [batch_of(task, split)[0][0, 0].item() for split in ("validation", "test")] == [STANDARDISED] * 2


def test_a_table_is_read_as_that_of_the_run_that_it_starts_from(any_size, german):
    train, new = german
    driver = open_task(new, origin=open_task(train, validation=None).data_state, validation=None)
    worker = open_task(new, data_state=driver.data_state, validation=None)
    assert batch_of(worker, "train")[0][0, 0].item() == STANDARDISED


def test_a_released_run_reads_a_number_as_its_training_did(german):
    train, new = german
    task = open_task(train, data_state=as_released(open_task(train, validation=None).data_state))
    assert task.dataset_at(new).inputs[0, 0] == STANDARDISED


def test_a_released_run_with_two_decimal_marks_warns_of_a_number_that_either_fits(tmp_path, capsys):
    rows = [f"{number}.5;{number},25;{'ab'[number % 2]}\n" for number in range(20)]
    (train := tmp_path / "train.csv").write_text("weight;price;label\n" + "".join(rows))
    (new := tmp_path / "new.csv").write_text("weight;price;label\n2.500;3;a\n")
    task = open_task(str(train), data_state=as_released(open_task(str(train), validation=None).data_state))
    task.dataset_at(str(new))
    assert "some columns of the training data have a decimal comma" in capsys.readouterr().err


def test_a_released_run_that_misread_its_validation_file_resumes_with_a_warning(german, capsys):
    train, new = german
    state = as_released(open_task(train, validation=new).data_state)
    misread = encoded_at(new, DataConfig(target="label"), TableColumns(**state["columns"]), None)
    task = open_task(train, data_state=state | {"held_out_checksums": {"validation": misread.checksum}}, validation=new)
    task.check_unchanged("validation")
    assert task.dataset("validation").inputs[0, 0] == pytest.approx((8.5 - KM.mean()) / KM.std())
    assert "--restart" in capsys.readouterr().err


def test_a_file_that_contradicts_training_gets_a_warning(any_size, german, capsys):
    train, new = german
    Path(new).write_text("km;share;label\n8.500;0.5;far\n")
    task = open_task(train, validation=new)
    task.dataset_at(new)
    list(task.inputs_at(new))
    assert "new.csv:2: column 'km' has 8.500" in task.warnings()[0]
    assert capsys.readouterr().err.count("new.csv:2: column 'km' has 8.500") == 2


USUAL = {"x": X, "kind": KINDS, "sparse": ["", *X[1:]], "same": [1] * 60, "label": X}


@pytest.mark.parametrize(
    ("columns", "warning"),
    [
        ({"x": [*X[1:], 19850412]}, "1 of 60 rows, 'x' is far .* 19850412"),
        ({"x": [-500, *X[1:]]}, "1 of 60 rows, 'x' is far .* -500"),
        ({"x": X + 7}, "60 of 60 rows, 'x' is outside"),
        ({"x": ["", "NA", *X[2:]]}, "2 of 60 rows, 'x' has no value"),
        ({"sparse": [""] * 60}, "60 of 60 rows, 'sparse' has no value"),
        ({"kind": ["d"] * 60}, "60 of 60 rows, 'kind' has a category"),
        ({"x": 1.5 * X, "sparse": [""] * 9 + [1] * 51, "same": [2] * 60}, None),
    ],
)
def test_rows_unlike_those_of_training_get_a_warning_wherever_they_are_read(any_size, write, capsys, columns, warning):
    train, new = write(**USUAL), write("new.csv", **USUAL | columns)
    planned = open_task(train, validation=new)
    saved = open_task(train, data_state=planned.data_state, validation=new)
    saved.dataset("validation")
    saved.dataset_at(new)
    list(saved.inputs_at(new))
    found = [*planned.warnings(), *re.findall("Warning: .*", capsys.readouterr().err)]
    assert [bool(re.search(warning, sentence)) for sentence in found] == ([True] * 4 if warning else [])


def test_a_target_in_another_unit_gets_a_warning(write, capsys):
    open_task(write(x=X, label=X)).dataset_at(write("new.csv", x=X, label=100 * X))
    assert "'label' is far" in capsys.readouterr().err


def test_a_released_run_warns_of_far_values_by_its_scaling(write, capsys):
    task = open_task(train := write(x=X, label=PETS))
    list(open_task(train, data_state=as_released(task.data_state)).inputs_at(write("new.csv", x=[3, 40])))
    assert "1 of 2 rows, 'x' is far" in capsys.readouterr().err


def test_many_columns_share_a_few_warnings(write):
    train = write(**{f"x{n}": X for n in range(20)}, label=PETS)
    warnings = open_task(train, test=write("new.csv", **{f"x{n}": [99] for n in range(20)}, label=["cat"])).warnings()
    assert len(warnings) == 3 and "x3, x4" in warnings[-1]
