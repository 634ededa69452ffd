from itertools import islice
from statistics import mean

import torch
from torch.nn.functional import cross_entropy

from orchestrator.data.sampler import make_sampler
from tests.ports import loop
from tests.ports.classifier import points
from tests.ports.loop import BATCH, MICRO_BATCH, STEPS
from tests.ports.sampling import FOLDS, imbalanced, normalised


def batches_in_order(x, y, weights=None, drop_last=False):
    sampler = make_sampler(len(y), 0, True, weights)
    epochs = (torch.tensor(sampler.indices(epoch, 0, len(y))).split(BATCH) for epoch in range(STEPS))
    kept = (indices for epoch in epochs for indices in epoch if len(indices) == BATCH or not drop_last)
    return [(x[indices].double(), y[indices]) for indices in islice(kept, STEPS)]


def test_weights_make_rare_classes_as_common_as_the_others(port):
    def forward(model, batch, step):
        return {"train_loss": cross_entropy(model(batch[0]), batch[1]), "train_rare": (batch[1] != 0).double().mean()}

    x, y = imbalanced()
    weights = (1 / y.bincount()[y]).double().numpy()
    expected = loop.train(loop.built(), batches=batches_in_order(x, y, weights), forward=forward)
    assert (y != 0).double().mean() < 0.3 < 0.55 < mean(expected.columns["train_rare"].values())
    port.check("sampling.py:Balanced", expected)


def test_a_fold_is_held_out_of_training(port):
    x, y = points("train")
    is_held = torch.arange(len(y)) % FOLDS == 2
    expected = loop.train(
        loop.built(),
        batches=loop.batches_of(x[~is_held], y[~is_held]),
        validate=lambda model, step: loop.scores(model, x[is_held], y[is_held]),
    )
    port.check("sampling.py:Fold", expected, options={"fold": 2})


def test_a_dataset_of_columns_gives_dict_batches(port):
    port.check("sampling.py:FromTable", loop.train(loop.built()))


def test_drop_last_spares_batch_norm_a_batch_of_one(port):
    def forward(model, batch, step):
        return {"train_loss": cross_entropy(torch.cat([model(x) for x in batch[0].split(MICRO_BATCH)]), batch[1])}

    batches = batches_in_order(*points("train", 3 * BATCH + 1), drop_last=True)
    expected = loop.train(loop.built(normalised), batches=batches, forward=forward)
    port.warning = "BatchNorm.*micro-batch"
    port.check("sampling.py:OneLeftOver", expected, training={"drop_last": True})
