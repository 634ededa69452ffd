import json
import math
import pkgutil
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from sklearn import metrics as oracle

import orchestrator
from orchestrator.config.data import DataConfig
from orchestrator.registry import task_spec
from orchestrator.tasks.metrics import ClassTotals, ExactSum, accuracy, auroc, class_predictions, f1, mae, rmse


def tied_scores(classes, seed):
    """Probabilities with few different values, and labels that follow them loosely."""
    random = np.random.default_rng(seed)
    labels = random.integers(classes, size=200)
    weights = random.integers(1, 4, size=(200, classes)) + np.eye(classes)[labels]
    return weights / weights.sum(axis=1, keepdims=True), labels


@pytest.mark.parametrize("seed", range(3))
def test_two_classes_match_scikit_learn(seed):
    scores, labels = tied_scores(2, seed)
    assert accuracy(scores, labels) == pytest.approx(oracle.accuracy_score(labels, scores.argmax(1)))
    assert f1(scores, labels) == pytest.approx(oracle.f1_score(labels, scores.argmax(1)))
    assert auroc(scores, labels) == pytest.approx(oracle.roc_auc_score(labels, scores[:, 1]))


@pytest.mark.parametrize("seed", range(3))
def test_several_classes_match_scikit_learns_macro_averages(seed):
    scores, labels = tied_scores(5, seed)
    assert f1(scores, labels) == pytest.approx(oracle.f1_score(labels, scores.argmax(1), average="macro"))
    assert auroc(scores, labels) == pytest.approx(oracle.roc_auc_score(labels, scores, multi_class="ovr"))


@pytest.mark.parametrize("is_predicted", [True, False])
def test_a_class_that_the_split_lacks_does_not_spoil_the_averages(is_predicted):
    scores, labels = tied_scores(4, seed=0)
    scores, labels = scores[labels < 3] * [1, 1, 1, is_predicted], labels[labels < 3]
    assert f1(scores, labels) == pytest.approx(oracle.f1_score(labels, scores.argmax(1), average="macro"))
    assert auroc(scores, labels) == pytest.approx(oracle.roc_auc_score(np.eye(3)[labels], scores[:, :3]))


def test_with_no_positive_row_f1_is_0_and_auroc_is_undefined():
    scores, labels = np.array([[0.9, 0.1], [0.8, 0.2]]), np.array([0, 0])
    assert f1(scores, labels) == 0
    assert math.isnan(auroc(scores, labels))


def test_errors_match_scikit_learn():
    predictions, targets = np.random.default_rng(0).normal(size=(2, 50))
    assert rmse(predictions, targets) == pytest.approx(oracle.root_mean_squared_error(targets, predictions))
    assert mae(predictions, targets) == pytest.approx(oracle.mean_absolute_error(targets, predictions))


def test_one_nan_output_makes_every_metric_nan():
    scores, labels = tied_scores(3, seed=0)
    scores[7, 0] = np.nan
    assert all(math.isnan(metric(scores, labels)) for metric in (accuracy, f1, auroc))
    assert all(math.isnan(metric(scores[:, 0], scores[:, 1])) for metric in (rmse, mae))


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("sureness", [0.02, 1, 8])
def test_totals_from_several_ranks_give_scikit_learns_metrics(classes, sureness):
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(classes, (30_000,), generator=generator)
    logits = sureness * (torch.randn(len(labels), classes, generator=generator) + torch.eye(classes)[labels])
    totals = [ClassTotals(classes) for _ in range(3)]
    for number, rows in enumerate(torch.arange(len(labels)).split(4000)):
        totals[number % 3].add({"outputs": logits[rows], "targets": labels[rows]})
    found, scores = totals[0].metrics(totals[1:]), logits.double().softmax(1)
    assert found["accuracy"] == pytest.approx(oracle.accuracy_score(labels, scores.argmax(1)))
    average = "binary" if classes == 2 else "macro"
    assert found["f1"] == pytest.approx(oracle.f1_score(labels, scores.argmax(1), average=average))
    expected = oracle.roc_auc_score(labels, scores[:, 1] if classes == 2 else scores, multi_class="ovr")
    assert found["auroc"] == pytest.approx(expected, abs=1e-5)


def test_totals_of_many_classes_rank_an_unsure_models_scores():
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(20, (400,), generator=generator)
    logits = 0.3 * torch.randn(400, 10_000, generator=generator).index_put_((torch.arange(400), labels), torch.ones(1))
    totals, scores = ClassTotals(10_000), logits.double().softmax(1)
    totals.add({"logits": logits, "labels": labels})
    expected = oracle.roc_auc_score(np.eye(20)[labels], scores[:, :20])
    assert totals.metrics([])["auroc"] == pytest.approx(expected, abs=1e-3)


def test_of_thousands_of_classes_the_five_likeliest_are_predicted():
    logits = torch.randn(60, 10_000, generator=torch.Generator().manual_seed(0))
    logits[0] = 0  # of equal classes the first is predicted, as accuracy counts it
    columns = class_predictions(logits, [f"k{number}" for number in range(10_000)], torch.float64)
    ranked = logits.double().softmax(1).sort(dim=1, descending=True, stable=True)
    assert len(columns) == 10
    for rank, prefix in enumerate(["", "top2_", "top3_", "top4_", "top5_"]):
        assert columns[f"{prefix}prediction"] == [f"k{number}" for number in ranked.indices[:, rank].tolist()]
        torch.testing.assert_close(columns[f"{prefix}probability"], ranked.values[:, rank], rtol=0, atol=0)


def test_totals_stay_small_at_the_most_classes():
    tracemalloc.start()
    try:
        totals = ClassTotals(100_000)
        totals.add({"logits": torch.zeros(100, 100_000), "labels": torch.arange(100)})
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["tabular", "images", "huggingface"])
def test_a_built_in_classifier_keeps_no_logits_once_rows_times_classes_is_large(name):
    state = json.loads((Path(__file__).parents[1] / f"store/formats/1/{name}/task.json").read_text())["fitted"]
    (state["columns"]["target"] if name == "tabular" else state)["classes"] = list(map(str, range(10_000)))
    task_class = pkgutil.resolve_name(task_spec(name).task_class)
    task = task_class(DataConfig(), {"model": "unused"} if name == "huggingface" else {}, 0, state)
    assert task.totals(1000) is None and isinstance(task.totals(40_000), ClassTotals)


@pytest.mark.parametrize("is_regression", [False, True])
def test_a_large_split_is_evaluated_alike_on_1_and_3_workers(ranks, tmp_path, is_regression):
    x = np.random.default_rng(0).normal(size=(2, 100_100))
    label = 3 * x.sum(0) if is_regression else (x.sum(0) > 0).astype(int)
    for name, rows in (("train", slice(50)), ("validation", slice(50, None))):
        pyarrow.parquet.write_table(pa.table({"x": x[0, rows], "y": label[rows]}), tmp_path / f"{name}.parquet")
    config = {
        "task": {"name": "tabular", "options": {"hidden_sizes": [4]}},
        "data": {"train": f"{tmp_path}/train.parquet", "validation": f"{tmp_path}/validation.parquet", "target": "y"},
        "training": {"duration": "1 step", "precision": "float64"},
        "evaluation": {"batch_size": 3000},
    }
    orchestrator.run(config | {"output": str(tmp_path / "one")}, in_process=True)
    final = ranks.train(config | {"output": str(tmp_path / "three")}, 3).final
    outputs = orchestrator.load_model(tmp_path / "one")(torch.tensor(x[0, 50:, None])).detach()
    if is_regression:
        assert final["val_rmse"] == pytest.approx(oracle.root_mean_squared_error(label[50:], outputs))
        assert final["val_mae"] == pytest.approx(oracle.mean_absolute_error(label[50:], outputs))
    else:
        assert final["val_accuracy"] == oracle.accuracy_score(label[50:], outputs.argmax(1))
        assert final["val_auroc"] == pytest.approx(oracle.roc_auc_score(label[50:], outputs.softmax(1)[:, 1]), abs=1e-5)


def test_an_exact_sum_is_the_same_however_the_numbers_are_shared_out():
    values = np.random.default_rng(0).lognormal(0, 8, 1000)

    def total(parts):
        sums = [ExactSum() for _ in range(parts)]
        for one, part in zip(sums, np.array_split(values[::-1] if parts % 2 else values, parts), strict=True):
            one.add(part)
        return ExactSum.total(sums)

    assert total(1) == total(2) == total(7) == pytest.approx(math.fsum(values), rel=1e-15)
    values[3] = math.inf
    assert total(2) == math.inf
