import pytest
import torch

import orchestrator
from orchestrator import InputError
from orchestrator.data.seeding import seed_from
from tests.support import plain
from tests.support.hooked import SIZE, Pairs, start, table
from tests.support.reproducible import bits, reproducible
from tests.support.runs import column, hooked, last_weights


def in_one_graph(task, micro_batch_size):
    """Keeps every micro-batch's activations, as a plain loop with enough memory would."""
    model, steps = start(task), iter(range(1, 7))

    def mean_loss(batch):
        step, parts = next(steps), []
        for number, part in enumerate(torch.tensor(batch).split(micro_batch_size)):
            seed_from(0, "dropout", step, number)
            parts.append(task.embed(model, [column[part] for column in table()]))
        return task.joint_loss(model, {name: torch.cat([one[name] for one in parts]) for name in parts[0]}).total / len(
            batch
        )

    losses = plain.train(model, torch.optim.SGD(model.parameters(), 0.1), mean_loss, plain.batches(SIZE, 8, 6), clip=1)
    batches = zip(*(column.split(8) for column in table("validation")), strict=True)
    return model.state_dict(), losses, sum(task.loss(model.eval(), batch).total.item() for batch in batches) / SIZE


@pytest.mark.parametrize(
    ("workers", "micro_batch_size", "is_plain"),
    [((1,), 3, False), ((2,), 3, False), ((3, 2), 3, False), ((1,), 8, False), ((3,), 1, True), ((2,), 4, True)],
    ids=str,
)
def test_the_gradient_buffers_and_figures_are_those_of_one_graph(ranks, tmp_path, workers, micro_batch_size, is_plain):
    training = {"micro_batch_size": micro_batch_size, "clip_grad_norm": 1, "find_unused_parameters": not is_plain}
    result = ranks.train_in_parts(hooked(tmp_path, "Pairs", {"is_plain": is_plain}, training=training), *workers)
    weights, losses, validation_loss = in_one_graph(Pairs(is_plain), 8 if is_plain else micro_batch_size)
    assert plain.largest_difference(last_weights(tmp_path), weights) < 1e-12
    assert column(tmp_path, "train_loss") == pytest.approx(losses, abs=1e-12)
    assert (result.final["val_loss"], result.final["val_in_order"]) == (pytest.approx(validation_loss, abs=1e-12), 1)
    assert column(tmp_path, "train_size") == [8, 8, 5] * 2
    means = [table()[0][batch, 0].mean().item() / 2 for batch in plain.batches(SIZE, 8, 6)]
    assert column(tmp_path, "train_x") == pytest.approx(means, abs=1e-12)
    assert "buffer" not in ranks.warnings and (ranks.warnings == "" or not is_plain)


@pytest.mark.parametrize(
    ("task", "precision"), [("Pairs", "float32"), ("Pairs", "bfloat16"), ("Everything", "float16")]
)
def test_a_joint_loss_keeps_the_same_bits(ranks, tmp_path, task, precision):
    training = {"precision": precision, "global_batch_size": 9, "micro_batch_size": 3}
    one, several = (reproducible(f"hooked.py:{task}", tmp_path / name, training=training) for name in "ab")
    ranks.train(one, 1)
    ranks.train_in_parts(several, 3, 2)
    assert bits(one) == bits(several)


@pytest.mark.parametrize(("micro_batch_size", "calls"), [(8, "8"), (4, "4 4 4 4")])
def test_only_a_worker_with_several_micro_batches_embeds_them_again(tmp_path, micro_batch_size, calls):
    training = {"micro_batch_size": micro_batch_size, "duration": "1 step"}
    orchestrator.run(
        hooked(tmp_path / "run", "Pairs", {"file": str(tmp_path / "calls")}, training=training), in_process=True
    )
    assert (tmp_path / "calls").read_text().split() == calls.split()


@pytest.mark.parametrize(
    ("how", "training", "words"),
    [
        ("own generator", {}, "embedded again"),
        ("one norm", {}, "write the buffer norm"),
        ("temperature", {}, r"'t' the shape \[\]"),
        ("ragged", {}, "same names, types and shapes"),
        ("", {"noise_scale": "1 step"}, r"training\.noise_scale"),
    ],
)
def test_what_would_give_another_gradient_is_refused(ranks, tmp_path, how, training, words):
    with pytest.raises(InputError, match=words):
        ranks.train(hooked(tmp_path, "Pairs", {"how": how, "is_plain": True}, training=training), 1)
