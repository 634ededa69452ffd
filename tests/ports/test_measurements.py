import torch
from torch.nn.functional import cross_entropy

from tests.ports import loop
from tests.ports.classifier import points
from tests.ports.loop import History


def test_the_gradient_norm_before_clipping_and_a_tasks_own_sums_are_logged(port):
    model, after_steps = loop.built(), History()
    expected = loop.train(
        model,
        forward=lambda model, batch, step: loop.scores(model, *batch, "train"),
        clip=0.5,
        after_step=lambda step: after_steps.log(step, train_head_norm=model[4].weight.norm()),
    )
    expected.columns |= after_steps.columns
    norms = expected.columns["grad_norm"].values()
    assert min(norms) < 0.5 < max(norms)
    port.check("measurements.py:Watched", expected, training={"clip_grad_norm": 0.5})


def test_each_term_of_a_loss_is_logged_with_its_own_count(port):
    def terms(model, x, y, prefix):
        logits = model(x.double())
        label, z = cross_entropy(logits[y != 0], y[y != 0]), 0.05 * logits.logsumexp(1).square().mean()
        return {f"{prefix}_loss": label + z, f"{prefix}_loss_label": label, f"{prefix}_loss_z": z}

    expected = loop.train(
        loop.built(),
        forward=lambda model, batch, step: terms(model, *batch, "train"),
        validate=lambda model, step: terms(model, *points("validation"), "val"),
    )
    port.check("measurements.py:TwoTerms", expected)


def test_named_validation_sets_are_scored_apart_and_together(port):
    clean, noisy = points("validation", 7, noise=0.1), points("validation", noise=2)

    def validate(model, step):
        both = loop.scores(model, *map(torch.cat, zip(clean, noisy, strict=True)))
        apart = loop.scores(model, *clean, "val_clean") | loop.scores(model, *noisy, "val_noisy")
        return apart | {"val_loss": both["val_loss"]}

    port.check("measurements.py:CleanAndNoisy", loop.train(loop.built(), validate=validate))
