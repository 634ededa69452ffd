from types import SimpleNamespace

import pytest
import torch

from orchestrator import InputError
from tests.support import plain
from tests.support.hooked import SIZE, Fit, TakesTurns, mean_loss, start, table
from tests.support.reproducible import bits, reproducible
from tests.support.runs import hooked, last_weights, rows

SKIPPING = {"on_non_finite": "skip", "clip_grad_norm": 0.5}


def take_turns():
    model, task, logged = start(TakesTurns()), TakesTurns(), []
    phases = task.optimizer(model, 0.1)
    for step, batch in enumerate(plain.batches(SIZE, 8, 6), 1):
        logged.append(row := {})
        for phase, optimizers in phases.items():
            if (phase, step) == ("b", 2):
                continue
            model.zero_grad()
            fit = size = 0
            for part in torch.tensor(batch).split(3):
                terms = task.loss(model, [column[part] for column in table()], SimpleNamespace(step=step, phase=phase))
                fit, size = fit + terms["fit"].total / len(batch), size + terms["size"].total / (2 * len(batch))
            (fit + size).backward()
            optimizers = optimizers if phase == "b" else [optimizers]
            own = [parameter for optimizer in optimizers for parameter in optimizer.param_groups[0]["params"]]
            row[f"grad_norm_{phase}"] = torch.nn.utils.clip_grad_norm_(own, 0.5).item()
            row |= {f"train_loss_{phase}": (fit + size).item(), f"train_loss_{phase}_fit": fit.item()}
            for optimizer in optimizers:
                optimizer.step()
        row |= {"train_loss": sum(row[f"train_loss_{phase}"] for phase in phases) if step != 2 else None}
    return model.state_dict(), logged


@pytest.mark.parametrize(("workers", "nests"), [((1,), False), ((1,), True), ((2,), False), ((3, 2), True)], ids=str)
def test_phases_that_share_a_layer_repeat_and_skip_match_a_plain_loop(ranks, tmp_path, workers, nests):
    result = ranks.train_in_parts(hooked(tmp_path, "TakesTurns", {"nests": nests}, training=SKIPPING), *workers)
    weights, expected = take_turns()
    assert plain.largest_difference(last_weights(tmp_path), weights) < 1e-12
    logged = [row for row in rows(tmp_path) if "lr" in row]
    assert [{key: row[key] for key in own} for row, own in zip(logged, expected, strict=True)] == [
        pytest.approx(row, abs=1e-12) for row in expected
    ]
    assert result.skipped_steps == 1 and {"lr_a", "lr_b_0", "lr_b_1"} < logged[0].keys()


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_phases_keep_the_same_bits(ranks, tmp_path, precision):
    training = SKIPPING | {"precision": precision, "global_batch_size": 8}
    one, several = (reproducible("hooked.py:TakesTurns", tmp_path / name, training=training) for name in "ab")
    ranks.train(one, 1)
    ranks.train_in_parts(several, 3, 2)
    assert bits(one) == bits(several)


def test_the_noise_scale_of_phases_is_refused(ranks, tmp_path):
    with pytest.raises(InputError, match=r"training\.noise_scale"):
        ranks.train(hooked(tmp_path, "TakesTurns", training={"noise_scale": "1 step"}), 1)


def test_muon_from_the_config_takes_the_hidden_matrices_and_leaves_the_rest_to_adamw(ranks, tmp_path):
    options = {"weight_decay": 0.2, "betas": [0.8, 0.9], "momentum": 0.7}
    ranks.train_in_parts(hooked(tmp_path, "Fit", optimizer={"name": "muon", "options": options}), 2, 3)
    model = start(Fit())
    hidden = [model[0].weight, model[2].weight]
    muon = torch.optim.Muon(hidden, 0.1, weight_decay=0.2, momentum=0.7, adjust_lr_fn="match_rms_adamw")
    adamw = torch.optim.AdamW([model[0].bias, model[2].bias, *model[4].parameters()], 0.1, (0.8, 0.9), weight_decay=0.2)
    for batch in plain.batches(SIZE, 8, 6):
        model.zero_grad()
        mean_loss(model, batch).backward()
        muon.step()
        adamw.step()
    assert plain.largest_difference(last_weights(tmp_path), model.state_dict()) < 1e-12
