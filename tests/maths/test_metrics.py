import math

import numpy as np
import pytest
from sklearn import metrics as oracle

from orchestrator.tasks.metrics import accuracy, auroc, f1, mae, rmse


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


def test_one_nan_output_makes_every_figure_nan():
    scores, labels = tied_scores(3, seed=0)
    scores[7, 0] = np.nan
    assert all(math.isnan(metric(scores, labels)) for metric in (accuracy, f1, auroc))
    assert all(math.isnan(metric(scores[:, 0], scores[:, 1])) for metric in (rmse, mae))
