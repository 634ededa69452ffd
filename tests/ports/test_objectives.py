import pytest
import torch
from torch.nn.functional import cross_entropy, mse_loss, normalize

from orchestrator.data.seeding import seed_from
from tests.ports import loop
from tests.ports.classifier import network, points
from tests.ports.loop import BATCH, STEPS
from tests.ports.objectives import NODES, TIMES, Denoiser, GraphNetwork, Towers, graph, teacher, with_dropout


def similarities(model, x):
    return normalize(model.left(x[:, :3])) @ normalize(model.right(x[:, 3:])).T


def contrastive(model, x):
    logits = similarities(model, x) * model.log_scale.exp()
    loss = -(logits.log_softmax(0).diag() + logits.log_softmax(1).diag()).mean() / 2
    return loss, (logits.argmax(1) == torch.arange(len(x))).double().mean()


def plain_clip():
    def forward(model, batch, step):
        return dict(zip(["train_loss", "train_matched"], contrastive(model, batch[0]), strict=True))

    def validate(model, step):
        x = points("validation")[0].double()
        loss, matched = sum(torch.stack(contrastive(model, part)) * len(part) for part in x.split(BATCH)) / len(x)
        is_found = (similarities(model, x).topk(5).indices == torch.arange(len(x))[:, None]).any(1)
        return {"val_loss": loss, "val_matched": matched, "val_recall": is_found.double().mean()}

    return loop.train(loop.built(Towers), forward=forward, validate=validate)


def test_clip_takes_its_negatives_from_the_whole_global_batch(port):
    port.check("objectives.py:Clip", plain_clip())


@pytest.mark.parametrize(("workers", "micro_batch_size"), [(1, "auto"), (2, 1), (3, "auto"), (3, BATCH)])
def test_clips_recall_and_validation_loss_follow_neither_workers_nor_micro_batches(port, workers, micro_batch_size):
    training = {"micro_batch_size": micro_batch_size}
    port.check_route([(workers, None)], "objectives.py:Clip", plain_clip(), training=training)


def test_diffusion_draws_the_same_noise_on_any_workers(port):
    def denoising(model, clean, *seed_parts):
        parts = loop.micro_batches([clean], *seed_parts)
        drawn = [(torch.randn_like(part), torch.randint(TIMES, (len(part),))) for [part] in parts]
        noise, times = map(torch.cat, zip(*drawn, strict=True))
        return mse_loss(model(clean, noise, times), noise)

    expected = loop.train(
        loop.built(Denoiser),
        forward=lambda model, batch, step: {"train_loss": denoising(model, batch[0], "dropout", step)},
        validate=lambda model, step: {"val_loss": denoising(model, points("validation")[0].double(), "evaluation")},
    )
    port.check("objectives.py:Diffusion", expected, evaluation={"keep": "last"})


def test_a_teacher_is_cast_and_frozen_but_not_saved(port):
    student, frozen = loop.built(network), teacher().double().eval().requires_grad_(False)

    def distilled(x, y):
        logits, wanted = student(x.double()), (frozen(x.double()) / 2).softmax(1)
        return cross_entropy(logits, y) + 4 * (wanted * (wanted.log() - (logits / 2).log_softmax(1))).sum(1).mean()

    expected = loop.train(
        student,
        forward=lambda model, batch, step: {"train_loss": distilled(*batch)},
        validate=lambda model, step: {"val_loss": distilled(*points("validation"))},
    )
    port.check("objectives.py:Distillation", expected)


def test_a_sparse_graph_is_one_example(port):
    x, y, adjacency = loop.doubled(graph())

    def scores(model, split, prefix):
        return loop.scores(lambda x: model(x, adjacency)[NODES[split]], x, y[NODES[split]], prefix)

    def forward(model, batch, step):
        seed_from(0, "dropout", step, 0)
        return {"train_loss": scores(model, "train", "train")["train_loss"]}

    expected = loop.train(
        loop.built(GraphNetwork),
        batches=range(STEPS),
        forward=forward,
        validate=lambda model, step: scores(model, "validation", "val"),
    )
    port.check("objectives.py:FullGraph", expected, training={"global_batch_size": 1, "micro_batch_size": 1})


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_nothing(port, reentrant):
    def forward(model, batch, step):
        logits = torch.cat([model(x) for x, _ in loop.micro_batches(batch, "dropout", step)])
        return {"train_loss": cross_entropy(logits, batch[1])}

    expected = loop.train(loop.built(with_dropout), forward=forward)
    port.check("objectives.py:Recomputed", expected, options={"reentrant": reentrant})
