import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from sklearn import metrics as oracle

import orchestrator
from orchestrator.tasks.metrics import ClassTotals


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("sureness", [0.02, 1, 8])
def test_totals_from_several_ranks_give_scikit_learns_figures(classes, sureness):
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
    figures = ranks.train(config | {"output": str(tmp_path / "three")}, 3).final
    outputs = orchestrator.load_model(tmp_path / "one")(torch.tensor(x[0, 50:, None])).detach()
    if is_regression:
        assert figures["val_rmse"] == pytest.approx(oracle.root_mean_squared_error(label[50:], outputs))
        assert figures["val_mae"] == pytest.approx(oracle.mean_absolute_error(label[50:], outputs))
    else:
        assert figures["val_accuracy"] == oracle.accuracy_score(label[50:], outputs.argmax(1))
        assert figures["val_auroc"] == pytest.approx(
            oracle.roc_auc_score(label[50:], outputs.softmax(1)[:, 1]), abs=1e-5
        )
