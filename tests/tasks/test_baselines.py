import numpy as np
import pytest

from orchestrator.tasks.baselines import commonest_class
from tests.support.dummies import dummy_metrics


@pytest.mark.parametrize("counts", [[30, 10], [10, 30], [20, 20], [5, 30, 30, 10]])
def test_the_commonest_class_is_that_of_training_and_scores_as_the_dummy_classifier(counts):
    train = np.repeat(np.arange(len(counts)), counts)
    validation = np.repeat(np.arange(len(counts)), [n + 3 for n in reversed(counts)])
    found = commonest_class(np.array_split(train, 3), np.array_split(validation, 2), len(counts))
    assert found.metrics == pytest.approx(dummy_metrics(train, validation))


def test_a_class_that_training_lacks_makes_the_loss_infinite():
    found = commonest_class([np.array([0, 1])], [np.array([2, 2])], 3).metrics
    assert found == pytest.approx({"loss": np.inf, "accuracy": 0, "f1": 0, "auroc": np.nan}, nan_ok=True)
