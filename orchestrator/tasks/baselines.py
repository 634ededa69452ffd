"""The validation metrics of a trivial model, which ignores its inputs. Targets come in chunks, to bound the memory."""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np

from orchestrator.tasks.metrics import Floats, Integers, accuracy_from_counts, f1_from_counts


class TrivialModel(NamedTuple):
    predicts: Literal["commonest class", "training mean"]
    metrics: dict[str, float]


def commonest_class(train: Iterable[Integers], validation: Iterable[Integers], classes: int) -> TrivialModel:
    """Always the commonest class of training. The loss is that of each class's frequency there."""
    trained, rows = _counts(train, classes), _counts(validation, classes)
    is_predicted, occurs = np.arange(classes) == trained.argmax(), rows > 0
    counts = np.stack([rows, is_predicted * rows.sum(), is_predicted * rows])
    with np.errstate(divide="ignore"):  # a class that training lacks makes it infinite
        loss = -np.dot(rows[occurs], np.log(trained[occurs] / trained.sum())) / rows.sum()
    metrics = {"loss": float(loss), "accuracy": accuracy_from_counts(counts), "f1": f1_from_counts(counts)}
    return TrivialModel("commonest class", metrics | {"auroc": 0.5 if occurs.sum() > 1 else math.nan})


def _counts(labels: Iterable[Integers], classes: int) -> Integers:
    return sum((np.bincount(part, minlength=classes) for part in labels), np.zeros(classes, np.int64))


def training_mean(train: Iterable[Floats], validation: Iterable[Floats], deviation: float) -> TrivialModel:
    """Always the mean of training. The targets and the loss are standardised, and the other metrics are not."""
    total, count = np.sum([(part.sum(), len(part)) for part in train], axis=0)
    errors = (part - total / count for part in validation)
    squares, sizes, rows = np.sum([(np.square(part).sum(), np.abs(part).sum(), len(part)) for part in errors], axis=0)
    loss, size = float(squares / rows), float(sizes / rows)
    return TrivialModel("training mean", {"loss": loss, "rmse": math.sqrt(loss) * deviation, "mae": size * deviation})
