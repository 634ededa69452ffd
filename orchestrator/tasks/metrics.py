"""Classification and regression metrics of a whole split: from all its outputs, or from running totals.

`scores` has a row per example and a column per class. `labels` holds column numbers. With two classes,
the second is the positive one. A NaN among the model's outputs makes the metric NaN.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Floats = NDArray[np.floating]
Integers = NDArray[np.integer]

MAX_SCORES_KEPT = 1 << 24  # rows × classes, which take up to 25 bytes each
_MAX_CLASS_COLUMNS, _TOP_CLASSES = 100, 5
_SCORES_AT_ONCE = 1 << 18
_MIN_BINS, _BINS_PER_CLASS, _MAX_BINS = 1 << 18, 1024, 1 << 23  # the first and the last are for all classes together


def accuracy(scores: Floats, labels: Integers) -> float:
    return math.nan if np.isnan(scores).any() else accuracy_from_counts(_class_counts(scores, labels))


def f1(scores: Floats, labels: Integers) -> float:
    """F1 of the positive class. With more than two, the mean over those that occur or are predicted."""
    return math.nan if np.isnan(scores).any() else f1_from_counts(_class_counts(scores, labels))


def _class_counts(scores: Floats, labels: Integers) -> Integers:
    """Three counts for each class: its rows, its predictions, and its right predictions."""
    predicted = scores.argmax(axis=1)
    groups = (labels, predicted, labels[predicted == labels])
    return np.stack([np.bincount(classes, minlength=scores.shape[1]) for classes in groups])


def accuracy_from_counts(counts: Integers) -> float:
    rows, _, hits = counts
    return float(hits.sum() / rows.sum())


def f1_from_counts(counts: Integers) -> float:
    rows, predictions, hits = counts
    per_class = 2 * hits / np.maximum(rows + predictions, 1)
    return float(per_class[1] if len(rows) == 2 else per_class[rows + predictions > 0].mean())


def auroc(scores: Floats, labels: Integers) -> float:
    """Area under the ROC curve. With more than two classes, the one-against-rest mean over those that occur.

    It is NaN where only one class occurs.
    """
    present = np.unique(labels)
    if np.isnan(scores).any() or len(present) < 2:
        return math.nan
    positives = [1] if scores.shape[1] == 2 else present.tolist()
    return float(np.mean([_fraction_outranked(scores[labels == c, c], scores[labels != c, c]) for c in positives]))


def _fraction_outranked(positives: Floats, negatives: Floats) -> float:
    """The fraction of pairs in which the positive scores higher. A tie counts as half."""
    negatives = np.sort(negatives)
    below = np.searchsorted(negatives, positives, side="left")
    below_or_tied = np.searchsorted(negatives, positives, side="right")
    return float(np.mean(below + below_or_tied) / (2 * len(negatives)))


def rmse(predictions: Floats, targets: Floats) -> float:
    return float(np.sqrt(np.mean(np.square(predictions - targets))))


def mae(predictions: Floats, targets: Floats) -> float:
    return float(np.mean(np.abs(predictions - targets)))


CLASSIFICATION_METRICS = {"accuracy": accuracy, "f1": f1, "auroc": auroc}
REGRESSION_METRICS = {"rmse": rmse, "mae": mae}


def classification_metrics(logits: Tensor, labels: Tensor) -> dict[str, float]:
    probabilities = torch.empty(logits.shape, dtype=torch.float64)
    for rows in _stretches(logits):
        probabilities[rows] = logits[rows].double().softmax(dim=1)
    return {name: metric(probabilities.numpy(), labels.numpy()) for name, metric in CLASSIFICATION_METRICS.items()}


def class_predictions(
    logits: Tensor, classes: Sequence[Any], dtype: torch.dtype, names: Sequence[str] | None = None
) -> dict[str, Any]:
    """The columns that `predict` writes for a classifier. `names` spell the classes, where `str` would not.

    Each class has a column of probabilities. Of many classes, only the likeliest few are written.
    """
    if len(classes) <= _MAX_CLASS_COLUMNS:
        probabilities = logits.softmax(1, dtype).cpu()
        highest, numbers = probabilities.max(dim=1)
        each = {f"probability_{name}": probabilities[:, number] for number, name in enumerate(names or classes)}
        return {"prediction": [classes[number] for number in numbers.tolist()], "probability": highest, **each}
    found = []
    for rows in _stretches(logits):
        probabilities = logits[rows].softmax(1, dtype)
        for _ in range(_TOP_CLASSES):  # not `topk`, which takes any of several equal classes
            found.append(top := probabilities.max(dim=1))
            probabilities.scatter_(1, top.indices[:, None], -1)
    columns: dict[str, Any] = {}
    for rank in range(_TOP_CLASSES):
        prefix, tops = f"top{rank + 1}_" if rank else "", found[rank::_TOP_CLASSES]
        columns[f"{prefix}prediction"] = [classes[number] for top in tops for number in top.indices.tolist()]
        columns[f"{prefix}probability"] = torch.cat([top.values for top in tops])
    return columns


def _stretches(logits: Tensor) -> list[slice]:
    """Slices of so few rows that copies of them in float64 take little memory."""
    size = max(_SCORES_AT_ONCE // logits.shape[1], 1)
    return [slice(start, start + size) for start in range(0, len(logits), size)]


class ExactSum:
    """A sum of floats that is the same in any order: their mantissas are added as integers, for each exponent."""

    _EXPONENTS, _HALF = np.arange(-1073, 1025), 27

    def __init__(self) -> None:
        self._halves, self._not_finite = np.zeros((2, len(self._EXPONENTS)), np.int64), 0.0

    def add(self, values: Floats) -> None:
        is_finite = np.isfinite(values)
        self._not_finite += float(values[~is_finite].sum())
        fractions, exponents = np.frexp(values[is_finite])
        halves = divmod(np.ldexp(fractions, 2 * self._HALF).astype(np.int64), 1 << self._HALF)
        for sums, half in zip(self._halves, halves, strict=True):
            np.add.at(sums, exponents - self._EXPONENTS[0], half)

    @classmethod
    def total(cls, sums: Sequence[Self]) -> float:
        high, low = np.sum([one._halves for one in sums], axis=0)
        parts = np.ldexp(np.ldexp(high, cls._HALF) + low, cls._EXPONENTS - 2 * cls._HALF)
        return float(parts.sum()) + sum(one._not_finite for one in sums)


class ErrorTotals:
    """RMSE and MAE from running sums of standardised errors, in the target's own units."""

    def __init__(self, deviation: float) -> None:
        self._deviation, self._count, self._squares, self._sizes = deviation, 0, ExactSum(), ExactSum()

    def add(self, outputs: Mapping[str, Tensor]) -> None:
        errors = (outputs["outputs"][:, 0].double() - outputs["targets"]).numpy()
        self._count += len(errors)
        self._squares.add(np.square(errors))
        self._sizes.add(np.abs(errors))

    def metrics(self, others: Sequence[Self]) -> dict[str, float]:
        every = (self, *others)
        count = sum(one._count for one in every)
        squares, sizes = ExactSum.total([one._squares for one in every]), ExactSum.total([one._sizes for one in every])
        return {"rmse": math.sqrt(squares / count) * self._deviation, "mae": sizes / count * self._deviation}


class ClassTotals:
    """Accuracy and F1 from running counts, and AUROC from a histogram, in which scores that share a bin are tied."""

    def __init__(self, classes: int) -> None:
        self._positives = slice(1, 2) if classes == 2 else slice(0, classes)
        count = self._positives.stop - self._positives.start
        self._bins = min(max(_MIN_BINS // count, _BINS_PER_CLASS), _MAX_BINS // count)
        self._counts = np.zeros((3, classes), np.int64)
        self._scores = np.zeros((count, 2, self._bins), np.uint32)  # of the other rows, and of its own
        self._has_nan = False

    def add(self, outputs: Mapping[str, Tensor]) -> None:
        """`outputs` has the logits and then the labels, under any names."""
        logits, labels = outputs.values()
        for rows in _stretches(logits):
            self._add(logits[rows].double().softmax(dim=1), labels[rows].numpy())

    def _add(self, probabilities: Tensor, labels: Integers) -> None:
        if probabilities[:, 0].isnan().any():  # a softmax is NaN for the whole row
            self._has_nan = True
            return
        self._counts += _class_counts(probabilities.numpy(), labels)
        # Log odds, squeezed into -1 to 1: a sure model's scores differ only in their far decimals. The bins are
        # narrowest at 0, which is moved to a blind guess, since an unsure model's scores crowd there.
        odds = probabilities[:, self._positives].logit().add_(math.log(probabilities.shape[1] - 1)).clamp_(-1e4, 1e4)
        places = odds.div_(odds.abs().add_(4)).add_(1).mul_(self._bins / 2).long().numpy()
        classes = np.arange(self._positives.start, self._positives.stop)
        places += 2 * self._bins * np.arange(len(classes))
        places[labels[:, None] == classes] += self._bins
        np.add.at(self._scores.reshape(-1), places.reshape(-1), np.uint32(1))

    def metrics(self, others: Sequence[Self]) -> dict[str, float]:
        if any(totals._has_nan for totals in (self, *others)):
            return dict.fromkeys(CLASSIFICATION_METRICS, math.nan)
        counts = sum((other._counts for other in others), self._counts)
        of_classes = zip(*(totals._scores for totals in (self, *others)), strict=True)
        areas = [
            np.dot(own / own.sum(), (rest.cumsum() - rest / 2) / rest.sum())
            for rest, own in (np.array(of_ranks, np.int64).sum(axis=0) for of_ranks in of_classes)
            if own.any() and rest.any()
        ]
        return {
            "accuracy": accuracy_from_counts(counts),
            "f1": f1_from_counts(counts),
            "auroc": float(np.mean(areas)) if areas else math.nan,
        }
