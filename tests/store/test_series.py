import numpy as np
import pytest

from orchestrator import InputError
from orchestrator.reporting.page import charts
from orchestrator.reporting.page.charts import read_series


def test_a_figure_that_is_null_is_a_gap_and_one_that_is_absent_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(charts, "_BYTES_AT_A_TIME", 100)
    (path := tmp_path / "metrics.jsonl").write_text(
        '{"step": 1, "examples": 4, "train_loss": 0.5}\n'
        '{"step": 1, "examples": 4, "val_loss": 0.7}\n'
        '{"step": 2, "examples": 8, "seconds": 1.5, "train_loss": null, "noise_scale": 9}\n'
        "\0\0\0\n"
        '{"step": 3, "examples": 12, "train_loss": 0.25}\n'
        '{"step": 4, "examples": 16, "train_loss": 0.1'
    )
    found, damaged = read_series(path)
    assert (set(found), damaged) == ({"train_loss", "val_loss", "noise_scale"}, [4])
    np.testing.assert_array_equal(found["train_loss"].values, [0.5, np.nan, 0.25])
    np.testing.assert_array_equal(found["train_loss"].at, [[1, 4, np.nan], [2, 8, 1.5], [3, 12, np.nan]])
    assert (found["val_loss"].values.tolist(), found["noise_scale"].steps.tolist()) == ([0.7], [2])


@pytest.mark.parametrize("row", ['{"loss": 1}', '{"step": null}', '{"step": 1, "loss": "low"}', "{}"])
def test_a_row_that_no_run_wrote_is_refused(tmp_path, row):
    (path := tmp_path / "metrics.jsonl").write_text(row + "\n")
    with pytest.raises(InputError, match=r"metrics\.jsonl: a row with .* lacks a step or is not all numbers"):
        read_series(path)
