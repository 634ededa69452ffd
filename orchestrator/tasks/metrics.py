"""Figures of merit over a whole split. A NaN among the model's outputs makes the figure NaN.

`scores` has a row per example and a column per class. `labels` holds column numbers. With two classes,
the second is the positive one.

The metrics of a split that is too large to keep a row of outputs for each example.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Floats = NDArray[np.floating]
Labels = NDArray[np.integer]

_BINS, _MIN_BINS_A_CLASS = 1 << 18, 1024


def accuracy(scores: Floats, labels: Labels) -> float:
    if np.isnan(scores).any():
        return math.nan
    return float(np.mean(scores.argmax(axis=1) == labels))


def f1(scores: Floats, labels: Labels) -> float:
    """F1 of the positive class. With more than two, the mean over those that occur or are predicted."""
    if np.isnan(scores).any():
        return math.nan
    classes, predicted = scores.shape[1], scores.argmax(axis=1)
    hits = np.bincount(labels[predicted == labels], minlength=classes)
    mentions = np.bincount(labels, minlength=classes) + np.bincount(predicted, minlength=classes)
    per_class = 2 * hits / np.maximum(mentions, 1)
    return float(per_class[1] if classes == 2 else per_class[mentions > 0].mean())


def auroc(scores: Floats, labels: Labels) -> float:
    """Area under the ROC curve. With more than two classes, the one-against-rest mean over those that occur.

    It is NaN where only one class occurs.
    """
    present = np.unique(labels)
    if np.isnan(scores).any() or len(present) < 2:
        return math.nan
    positives = [1] if scores.shape[1] == 2 else present.tolist()
    return float(np.mean([_share_outranked(scores[labels == c, c], scores[labels != c, c]) for c in positives]))


def _share_outranked(positives: Floats, negatives: Floats) -> float:
    """The share of pairs in which the positive scores higher. A tie counts as half."""
    negatives = np.sort(negatives)
    below = np.searchsorted(negatives, positives, side="left")
    below_or_tied = np.searchsorted(negatives, positives, side="right")
    return float(np.mean(below + below_or_tied) / (2 * len(negatives)))


def rmse(predictions: Floats, targets: Floats) -> float:
    return float(np.sqrt(np.mean(np.square(predictions - targets))))


def mae(predictions: Floats, targets: Floats) -> float:
    return float(np.mean(np.abs(predictions - targets)))


CLASSIFICATION_METRICS = {"accuracy": accuracy, "f1": f1, "auroc": auroc}


class ErrorTotals:
    def __init__(self, deviation: float) -> None:
        self._deviation, self._sums = deviation, np.zeros(3)

    def add(self, outputs: Mapping[str, Tensor]) -> None:
        errors = (outputs["outputs"][:, 0].double() - outputs["targets"]).numpy()
        self._sums += len(errors), np.square(errors).sum(), np.abs(errors).sum()

    def metrics(self, others: Sequence[Self]) -> dict[str, float]:
        count, squares, sizes = sum((other._sums for other in others), self._sums).tolist()
        return {"rmse": math.sqrt(squares / count) * self._deviation, "mae": sizes / count * self._deviation}


class ClassTotals:
    """Accuracy and F1 are exact. AUROC counts two scores in one narrow bin as a tie."""

    def __init__(self, classes: int) -> None:
        self._positives = [1] if classes == 2 else list(range(classes))
        self._bins = max(_BINS // len(self._positives), _MIN_BINS_A_CLASS)
        self._counts = np.zeros((3, classes), np.int64)  # of each class: its rows, its predictions, and the hits
        self._scores = np.zeros((len(self._positives), 2, self._bins), np.int64)  # of the other rows, and of its own
        self._has_nan = False

    def add(self, outputs: Mapping[str, Tensor]) -> None:
        probabilities, labels = outputs["outputs"].double().softmax(dim=1), outputs["targets"].numpy()
        if probabilities.isnan().any():
            self._has_nan = True
            return
        predicted = probabilities.argmax(dim=1).numpy()
        for counts, classes in zip(self._counts, (labels, predicted, labels[predicted == labels]), strict=True):
            counts += np.bincount(classes, minlength=len(counts))
        # Log odds, squeezed into -1 to 1: a sure model's scores differ only in their far decimals.
        odds = probabilities[:, self._positives].logit().clamp(-1e4, 1e4)
        bins = ((odds / (odds.abs() + 4) + 1) / 2 * self._bins).long().numpy()
        is_own = (labels[:, None] == self._positives).astype(np.int64)
        np.add.at(self._scores, (np.arange(len(self._positives)), is_own, bins), 1)

    def metrics(self, others: Sequence[Self]) -> dict[str, float]:
        if any(totals._has_nan for totals in (self, *others)):
            return dict.fromkeys(("accuracy", "f1", "auroc"), math.nan)
        rows, predictions, hits = sum((other._counts for other in others), self._counts)
        f1 = 2 * hits / np.maximum(rows + predictions, 1)
        areas = [
            np.dot(own / own.sum(), (rest.cumsum() - rest / 2) / rest.sum())
            for rest, own in sum((other._scores for other in others), self._scores)
            if own.any() and rest.any()
        ]
        return {
            "accuracy": float(hits.sum() / rows.sum()),
            "f1": float(f1[1] if len(rows) == 2 else f1[rows + predictions > 0].mean()),
            "auroc": float(np.mean(areas)) if areas else math.nan,
        }
