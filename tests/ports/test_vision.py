import torch
from torch.nn.functional import cross_entropy, one_hot
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from orchestrator.data.seeding import seed_from
from tests.ports import loop
from tests.ports.classifier import CLASSES
from tests.ports.loop import BATCH, MICRO_BATCH, STEPS
from tests.ports.vision import DECAY, images, mixup, resnet
from tests.support import plain


def test_a_resnets_weight_average_is_evaluated_and_kept(port):
    x, y = images("train")
    model = loop.built(resnet)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(DECAY), use_buffers=True)

    def forward(model, indices, step):
        total, epoch = 0, (step - 1) // 4
        for number, part in enumerate(torch.tensor(indices).split(MICRO_BATCH)):
            seed_from(0, "train", epoch, int(part[-1]))
            mixed, targets = loop.doubled(mixup(x[part], one_hot(y[part], CLASSES).float()))
            seed_from(0, "dropout", step, number)
            total += cross_entropy(model(mixed), targets, label_smoothing=0.1) * len(part)
        return {"train_loss": total / len(indices)}

    def update_average(step):
        average.update_parameters(model)
        for name, counter in model.named_buffers():  # torch averages BatchNorm's counters too, and truncates them
            if not counter.is_floating_point():
                average.module.get_buffer(name).copy_(counter)

    def validate(model, step):
        x, y = loop.doubled(images("validation"))
        return loop.scores(model, x, y) | {"val_loss": cross_entropy(model(x), y, label_smoothing=0.1)}

    expected = loop.train(
        model,
        batches=plain.batches(len(y), BATCH, STEPS),
        forward=forward,
        after_step=update_average,
        evaluated=average.module,
        validate=validate,
    )
    port.warning = "BatchNorm.*micro-batch"
    port.check("vision.py:ImageRecipe", expected)
