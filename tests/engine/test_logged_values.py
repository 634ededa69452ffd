import pytest
import torch

import orchestrator
from orchestrator import InputError
from orchestrator.store.media import MediaReader
from orchestrator.store.run_folder import RunFolder
from tests.support import plain
from tests.support.hooked import SIZE, Fit, mean_loss, start, table
from tests.support.reproducible import bits, reproducible
from tests.support.runs import column, hooked, rows


@pytest.mark.parametrize(
    ("workers", "as_on_a_gpu", "processes"), [((1,), False, 1), ((3,), False, 0), ((2, 3), True, 0)], ids=str
)
def test_sums_and_the_gradient_norm_are_those_of_the_whole_batch(ranks, tmp_path, workers, as_on_a_gpu, processes):
    config = hooked(tmp_path, "Logs", training={"loader_processes": processes})
    ranks.train_in_parts(config, *workers, as_on_a_gpu=as_on_a_gpu)
    model, x, expected = start(Fit()), table()[0], []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step, batch in enumerate(plain.batches(SIZE, 8, 6), 1):
        optimizer.zero_grad()
        mean_loss(model, batch).backward()
        row = {"grad_norm": torch.nn.utils.clip_grad_norm_(model.parameters(), torch.inf).item()}
        optimizer.step()
        row |= {"train_x": x[batch, 0].mean().item(), "train_rows": sum(batch) / len(batch)}
        row |= {"train_epoch": (step - 1) // 3, "train_fetched_in": step, "train_bias": model[4].bias.item()}
        expected.append(row | ({"train_seventh": x[7].mean().item()} if step > 1 and 7 in batch else {}))
    usual = ("step", "examples", "lr", "train_loss")
    logged = [{key: row[key] for key in row if key not in usual} for row in rows(tmp_path) if "lr" in row]
    assert logged == [pytest.approx(row, abs=1e-12) for row in expected]
    assert column(tmp_path, "val_x") == pytest.approx([table("validation")[0][:, 0].mean().item()] * 2, abs=1e-12)
    assert column(tmp_path, "val_fetched_in") == [3, 6]


def test_sums_have_the_same_bits_on_any_workers(ranks, tmp_path):
    one, several = (reproducible("hooked.py:Logs", tmp_path / name) for name in "ab")
    ranks.train(one, 1)
    ranks.train_in_parts(several, 3, 2)
    assert bits(one) == bits(several)


def test_images_and_text_are_those_of_the_first_batch_and_each_is_stored_once(ranks, tmp_path):
    config = hooked(tmp_path, "Shows", training={"log_every": "2 steps"}, evaluation={"keep": "last"})
    ranks.train_in_parts(config, 3, 1, 2, steps=1, as_on_a_gpu=True)
    items = {(item.name, item.step): item.file.read_bytes() for item in MediaReader(RunFolder(tmp_path)).items()}
    texts = {key: content.decode() for key, content in items.items() if "square" not in key[0]}
    expected = {("train_note", step): f"after {step}" for step in range(1, 7)}
    expected |= {("train_rows", 2 * n): str(batch[0]) for n, batch in enumerate([*plain.batches(SIZE, 8, 6)][1::2], 1)}
    assert texts == expected | {("val_rows", 3): "0", ("val_rows", 6): "0", ("test_rows", 6): "0"}
    assert items.keys() - texts.keys() == {("val_square", 3), ("val_square", 6), ("test_square", 6)}


def test_compiled_code_logs_and_is_not_compiled_again_for_a_logged_step(tmp_path):
    training = {"compile": True, "micro_batch_size": 7, "global_batch_size": 7, "log_every": "3 steps"}
    for steps in (1, 6):
        file, training["duration"] = tmp_path / f"graphs{steps}", f"{steps} steps"
        config = hooked(tmp_path / str(steps), "Compiled", {"file": str(file)}, training=training)
        orchestrator.run(config, in_process=True)
    assert (tmp_path / "graphs1").read_text() == (tmp_path / "graphs6").read_text() != ""
    expected = [table()[0][batch, 0].mean().item() for batch in plain.batches(SIZE, 7, 6)][2::3]
    assert column(tmp_path / "6", "train_x") == pytest.approx(expected, abs=1e-12)


def test_outside_a_run_log_does_nothing_and_context_is_refused(tmp_path):
    orchestrator.run(hooked(tmp_path, "Fit"), in_process=True)
    assert orchestrator.log("loss", object()) is None
    with pytest.raises(InputError, match="outside a run"):
        orchestrator.context()
