"""The expected values of a baseline."""

import numpy as np
from sklearn import metrics as oracle
from sklearn.dummy import DummyClassifier


def dummy_metrics(train, validation):
    """What scikit-learn's dummy classifier scores."""
    dummy, rows = DummyClassifier(strategy="prior").fit(train, train), np.zeros(len(validation))
    predicted, scores, classes = dummy.predict(rows), dummy.predict_proba(rows), dummy.classes_
    average = {"pos_label": classes[1]} if len(classes) == 2 else {"average": "macro"}
    return {
        "loss": oracle.log_loss(validation, scores, labels=classes),
        "accuracy": oracle.accuracy_score(validation, predicted),
        "f1": oracle.f1_score(validation, predicted, **average),
        "auroc": oracle.roc_auc_score(validation, scores[:, 1] if len(classes) == 2 else scores, multi_class="ovr"),
    }
