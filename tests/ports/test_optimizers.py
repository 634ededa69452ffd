import math

import pytest
import torch
from torch.nn.functional import softplus
from torch.nn.utils import clip_grad_norm_
from torch.optim import Adam, AdamW, Muon

from orchestrator import InputError
from tests.ports import loop
from tests.ports.classifier import points
from tests.ports.loop import EVALUATE_EVERY, LR
from tests.ports.optimizers import NOISE, ScheduleFreeSgd, adversaries


def with_muon(muon_options, adamw_options, clip=math.inf):
    model = loop.built()
    muon = Muon([model[0].weight, model[2].weight], **muon_options)
    adamw = AdamW([model[0].bias, model[2].bias, model[4].weight, model[4].bias], **adamw_options)
    return loop.train(model, muon, adamw, clip=clip)


def test_a_tasks_muon_and_adamw_step_together_under_one_clip(port):
    expected = with_muon({"lr": LR / 2}, {"lr": LR}, clip=0.4)
    port.check("optimizers.py:MuonAndAdamW", expected, optimizer={"options": {}}, training={"clip_grad_norm": 0.4})


def test_muon_in_the_config_leaves_the_head_and_the_biases_to_adamw(port):
    shared = {"lr": LR, "weight_decay": 0.05}
    expected = with_muon(shared | {"adjust_lr_fn": "match_rms_adamw"}, shared)
    port.check("classifier.py:Classifier", expected, optimizer={"name": "muon", "options": {"weight_decay": 0.05}})


def test_an_optimizer_that_shards_itself_resumes_unless_its_shards_would_move(port):
    task, settings, expected = "optimizers.py:SelfSharding", {"options": {}}, loop.train(loop.built())
    port.warning = "optimizer's state"
    for route in ([(1, 3), (2, None)], [(3, 3), (3, None)]):
        port.check_route(route, task, expected, optimizer=settings)
    port.check_bits([[(1, None)], [(2, 5), (2, None)]], task, optimizer=settings)
    with pytest.raises(InputError, match="workers"):
        port.run(port.config(task, optimizer=settings), [(2, 3), (3, None)])


def test_a_schedule_free_optimizers_mean_is_evaluated_and_kept(port):
    model = loop.built()
    expected = loop.train(model, ScheduleFreeSgd(model.parameters(), LR))
    port.check("optimizers.py:ScheduleFree", expected, optimizer={"options": {}})


def test_a_gans_optimizers_take_turns(port):
    model, expected = loop.built(adversaries), loop.History()
    generator, critic = model.generator, model.critic
    optimizers = {name: Adam(part.parameters(), LR, (0.5, 0.99)) for name, part in model.items()}

    def fakes(real, *seed_parts, phase=()):
        parts = loop.micro_batches([real], *seed_parts, phase=phase)
        return generator(torch.cat([torch.randn(len(part), NOISE, dtype=float) for [part] in parts]))

    def critics_loss(real, fake):
        return softplus(-critic(real)).mean() + softplus(critic(fake.detach())).mean()

    def update(step, name, loss):
        model.zero_grad()
        loss.backward()
        norm = clip_grad_norm_(model[name].parameters(), 0.5)
        optimizers[name].step()
        expected.log(step, **{f"train_loss_{name}": loss, f"grad_norm_{name}": norm, f"lr_{name}": LR})
        return loss

    for step, (real, _) in enumerate(loop.batches_of(*points("train")), 1):
        expected.log(step, train_real_score=critic(real).mean())
        first = update(step, "critic", critics_loss(real, fakes(real, "dropout", step, phase=["critic"])))
        second = update(step, "generator", softplus(-critic(fakes(real, "dropout", step, phase=["generator"]))).mean())
        expected.log(step, train_loss=first + second)
        if step % EVALUATE_EVERY == 0:
            real = points("validation")[0].double()
            fake = fakes(real, "evaluation")
            distance = (real.mean(0) - fake.mean(0)).norm()
            expected.evaluated(step, model, val_loss=critics_loss(real, fake), val_distance=distance)

    sections = {"optimizer": {"options": {}}, "training": {"clip_grad_norm": 0.5}, "evaluation": {"keep": "last"}}
    port.check("optimizers.py:Gan", expected, **sections)
