"""A step, a save and a resume on GPUs, without Ray."""

import json
from functools import partial

import pytest
import torch

import orchestrator
from orchestrator import InputError
from orchestrator.storage.paths import StoragePath
from orchestrator.store.background import HostCopy
from orchestrator.store.checkpoints import OPTIMIZER, Checkpoint
from tests.support import plain
from tests.support.gpus import last_cards, needs_two, on_a_gpu, private_bytes, step_without_waiting
from tests.support.plain import largest_difference
from tests.support.recipes import Recipe, rows_of
from tests.support.reproducible import bits, reproducible
from tests.support.runs import column, job_for, last_weights, recipe, toy, weights

pytestmark = pytest.mark.gpu


def test_a_run_on_a_chosen_card_matches_a_plain_loop(tmp_path):
    sections = {"training": {"micro_batch_size": 3, "clip_grad_norm": 0.3}, "optimizer": {"name": "adamw", "lr": 0.01}}
    config = on_a_gpu("Sentences", tmp_path, {"size": 33}, resources={"gpus": [*last_cards(1)]}, **sections)
    orchestrator.run(config, in_process=True)
    expected, losses = plain.train_sentences(33, 8, 6, partial(torch.optim.AdamW, lr=0.01), clip=0.3)
    assert largest_difference(weights(tmp_path), expected) < 1e-12
    assert column(tmp_path, "train_loss") == pytest.approx(losses, abs=1e-12)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_each_precision_is_used_and_follows_the_float64_losses(tmp_path, precision):
    config = on_a_gpu("on_cards.py:Observed", tmp_path / "run", {"folder": str(tmp_path)})
    orchestrator.run(config, {"training.precision": precision, "optimizer.lr": 0.01}, in_process=True)
    assert (tmp_path / "dtype0").read_text() == f"torch.{precision}"
    _, losses = plain.train_sentences(37, 8, 6, partial(torch.optim.SGD, lr=0.01))
    assert column(tmp_path / "run", "train_loss") == pytest.approx(losses, rel=0.05)


@pytest.mark.parametrize("task", ["Sentences", "Layers", "recipes.py:Terms"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_a_step_never_makes_the_host_wait(tmp_path, precision, task, is_reproducible=False):
    training = {"precision": precision, "micro_batch_size": 4, "clip_grad_norm": 1, "reproducible": is_reproducible}
    assert step_without_waiting(toy(task, tmp_path, training=training, optimizer={"name": "adamw"})).loss > 0


@pytest.mark.parametrize("task", ["Sentences", "Layers"])
def test_nor_does_a_reproducible_step(tmp_path, task):
    test_a_step_never_makes_the_host_wait(tmp_path, "float16", task, is_reproducible=True)


def test_loader_processes_leave_the_losses_alone(tmp_path):
    orchestrator.run(on_a_gpu("Sentences", tmp_path, training={"loader_processes": 2}), in_process=True)
    _, losses = plain.train_sentences(37, 8, 6, partial(torch.optim.SGD, lr=0.1))
    assert column(tmp_path, "train_loss") == pytest.approx(losses, abs=1e-12)


def test_random_numbers_are_noticed_in_a_loader_process_and_on_the_card(tmp_path):
    orchestrator.run(on_a_gpu("on_cards.py:Noisy", tmp_path, training={"loader_processes": 1}), in_process=True)
    assert "(by collate(), loss())" in (tmp_path / "train.log").read_text()


def test_an_automatic_micro_batch_is_cut_to_what_fits_before_the_first_step(tmp_path):
    """Each example holds a twelfth of the GPU's memory, so 8 fit with the headroom and 16 do not."""
    config = on_a_gpu("on_cards.py:Bulky", tmp_path, training={"global_batch_size": 16})
    assert orchestrator.run(config, in_process=True).restarts == []
    assert json.loads((tmp_path / "plan.json").read_text())["micro_batch_size"] == 8
    expected, _ = plain.train_sentences(37, 16, 6, partial(torch.optim.SGD, lr=0.1))
    assert largest_difference(weights(tmp_path), expected) < 1e-12


def test_the_peak_memory_is_the_runs_and_not_the_probes(tmp_path):
    """The probe holds a tenth of the card."""
    peak = orchestrator.run(on_a_gpu("Sentences", tmp_path), in_process=True).usage.peak_gpu_memory_bytes
    assert 0 < peak < torch.cuda.get_device_properties(0).total_memory / 20


def test_a_gradient_that_overflows_float16_does_not_fail_the_probe(tmp_path):
    sections = {"training": {"precision": "float16", "global_batch_size": 1024}, "optimizer": {"name": "adamw"}}
    assert orchestrator.run(on_a_gpu("own_data.py:FarTargets", tmp_path, **sections), in_process=True).is_finished


def test_the_devices_own_clock_sees_it_wait_for_data(tmp_path):
    config = on_a_gpu("paced.py:Slow", tmp_path, {"place": "data", "seconds": 0.03})
    assert orchestrator.run(config, in_process=True).usage.seconds["data"] > 0.12


def test_a_copy_for_a_checkpoint_has_arrived_when_training_goes_on():
    on_the_card = torch.arange(1 << 24, dtype=torch.float32, device="cuda")
    assert HostCopy().take({"weight": on_the_card})["weight"][-1] == (1 << 24) - 1


def test_a_resume_maps_the_optimizers_state_and_takes_no_copy_of_it(tmp_path):
    size = 64 << 20
    torch.save({"step": torch.tensor(1.0), "moments": torch.ones(size // 4)}, tmp_path / OPTIMIZER)
    before = private_bytes()
    state = Checkpoint(StoragePath.of(tmp_path), None).read_state(is_mapped=True)
    assert state["moments"].max() == 1
    assert private_bytes() - before < size / 4
    (tmp_path / OPTIMIZER).write_bytes(b"")  # as a removed file is on NFS
    assert state["step"] == 1


@pytest.mark.parametrize("devices", [("auto", "none"), ("none", "auto")], ids=["to CPUs", "to a GPU"])
@pytest.mark.parametrize("name", ["Adagrad", "AdamW"])
def test_a_run_is_resumed_on_another_kind_of_device(tmp_path, name, devices):
    """In float32, since only then do the fused kernels take a scale."""
    sections = {"optimizer": {"name": f"torch.optim:{name}", "lr": 0.01}, "training": {"precision": "float32"}}
    config = on_a_gpu("on_cards.py:Stopped", tmp_path, **sections)
    with pytest.raises(KeyboardInterrupt):
        orchestrator.run(config, {"resources.gpus": devices[0]}, in_process=True)
    orchestrator.run(config, {"resources.gpus": devices[1]}, in_process=True)
    expected, _ = plain.train_sentences(37, 8, 6, partial(getattr(torch.optim, name), lr=0.01))
    assert largest_difference(weights(tmp_path), expected) < 1e-5


def test_what_a_task_draws_and_keeps_on_the_card_follows_the_seed_across_a_resume(tmp_path):
    def trained(name, steps, seed=0, **options):
        sections = {"training": {"duration": f"{steps} steps", "seed": seed}, "resources": {"gpus": [*last_cards(1)]}}
        config = on_a_gpu("on_cards.py:OnTheCard", tmp_path / name, **sections)
        return orchestrator.run(config, in_process=True, **options).final["val_loss"]

    whole = trained("whole", 4)
    trained("parts", 2)
    assert trained("parts", 4, extend=True) == pytest.approx(whole, abs=1e-12)
    assert trained("other", 4, seed=1) != pytest.approx(whole, abs=1e-6)


def test_the_memory_probe_leaves_the_tasks_log_alone(tmp_path):
    config = on_a_gpu("on_cards.py:Forgetful", tmp_path / "run", {"log": str(tmp_path / "log"), "forgets": False})
    orchestrator.run(config, in_process=True)
    assert (tmp_path / "log").read_text() == "x" * 6


def test_a_tensor_that_the_task_leaves_on_the_host_fails_with_the_way_out(tmp_path):
    config = on_a_gpu("on_cards.py:Forgetful", tmp_path / "run", {"log": str(tmp_path / "log"), "forgets": True})
    with pytest.raises(orchestrator.TrainingError, match="a buffer of the model"):
        orchestrator.run(config, in_process=True)


def on_ranks(ranks, config, workers, stop_after=None):
    return ranks.run(job_for(config, workers, "cuda"), stop_after)


@pytest.mark.parametrize(
    "parts",
    [
        {"layer": "batch norm"},
        {"layer": "cumulative norm", "optimizer": "two"},
        {"layer": "recomputed", "batch": "movable"},
        {"layer": "unused", "optimizer": "averaged", "hook": "decay"},
        {"optimizer": "sharded"},
    ],
)
def test_ranks_match_a_plain_loop_across_a_resume(ranks, tmp_path, parts):
    config = recipe(tmp_path, training={"micro_batch_size": 2}, size=18, **parts)
    assert on_ranks(ranks, config, 3, stop_after=2).status == "interrupted"
    on_ranks(ranks, config, 3)
    expected = plain.train_recipe(Recipe(size=18, **parts), micro_batch_size=2)
    assert largest_difference(last_weights(tmp_path), expected) < 1e-10


def test_dropout_on_three_ranks_and_across_a_resume_matches_one(ranks, tmp_path):
    one, three = (toy("Sentences", tmp_path / n, {"dropout": 0.5}, training={"micro_batch_size": 2}) for n in "13")
    on_ranks(ranks, one, 1)
    on_ranks(ranks, three, 3, stop_after=2)
    on_ranks(ranks, three, 3)
    assert largest_difference(weights(tmp_path / "3"), weights(tmp_path / "1")) < 1e-12


@pytest.mark.parametrize(
    ("task", "options", "training"),
    [
        ("resnet.py:ResNet", {}, {"precision": "bfloat16"}),
        ("resnet.py:ResNet", {}, {"precision": "float16", "micro_batch_size": 5}),
        ("recipes.py:Recipe", {"layer": "unused"}, {"noise_scale": "2 steps"}),
        ("recipes.py:Recipe", {"layer": "codebook"}, {}),
        ("unequal.py:Weighted", {}, {}),
    ],
    ids=["bfloat16", "float16", "unused", "codebook", "terms"],
)
def test_a_reproducible_run_has_the_same_bits_on_any_number_of_cards(ranks, tmp_path, task, options, training):
    one, several = (reproducible(task, tmp_path / name, options, training | {"duration": "4 steps"}) for name in "ab")
    assert torch.cuda.get_device_name() in on_ranks(ranks, one, 1).platform
    on_ranks(ranks, several, 3, stop_after=1)
    on_ranks(ranks, several, 2)
    assert bits(several) == bits(one)


def test_a_reproducible_run_that_does_not_fit_fails_with_advice_and_keeps_its_micro_batch(tmp_path):
    config = on_a_gpu("on_cards.py:Bulky", tmp_path, {"size": 128}, training={"global_batch_size": 128})
    with pytest.raises(orchestrator.TrainingError, match="not in a reproducible run"):
        orchestrator.run(config, {"training.reproducible": True}, in_process=True)


def test_gradients_travel_in_bfloat16_and_the_loss_stays_exact(ranks, tmp_path):
    on_ranks(ranks, toy("Sentences", tmp_path, training={"gradient_compression": "bfloat16", "duration": "3 steps"}), 2)
    expected, losses = plain.train_sentences(37, 8, 3, partial(torch.optim.SGD, lr=0.1))
    assert column(tmp_path, "train_loss")[0] == pytest.approx(losses[0], abs=1e-12)
    assert 1e-7 < largest_difference(weights(tmp_path), expected) < 3 * 0.1 * 2**-8


def test_terms_and_collectives_in_metrics(ranks, tmp_path):
    on_ranks(ranks, recipe(tmp_path / "a", "Heads", {"duration": "1 step", "micro_batch_size": 1}), 3)
    assert [value.item() for value in weights(tmp_path / "a").values()] == pytest.approx([0.1] * 3)
    on_ranks(ranks, recipe(tmp_path / "b", "Measured", kind="torchmetrics in metrics"), 2)
    total = sum(x.sum().item() for x, _ in rows_of("validation", 5))
    assert column(tmp_path / "b", "val_total") == pytest.approx([total] * 2, abs=1e-12)


def test_replicas_that_part_are_refused(ranks, tmp_path):
    with pytest.raises(InputError, match=r"copies of layer\.weight differ"):
        on_ranks(ranks, recipe(tmp_path, layer="bounded"), 2)


@needs_two
def test_sparse_gradients_train_on_one_gpu_and_are_refused_on_two(ranks, tmp_path):
    assert on_ranks(ranks, toy("Sentences", tmp_path / "1", {"sparse": True}), 1).is_finished
    with pytest.raises(InputError, match=r"embed is sparse.*sparse=False"):
        on_ranks(ranks, toy("Sentences", tmp_path / "2", {"sparse": True}), 2)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_the_notices_name_only_what_applies(ranks, tmp_path, precision):
    on_ranks(ranks, recipe(tmp_path / "a", training={"precision": precision}, layer="tied"), 2)
    assert ranks.notes == ""
    on_ranks(ranks, recipe(tmp_path / "b", training={"precision": precision}, layer="dropout", hook="in-batch"), 2)
    assert "(by layer)" in ranks.notes and "other examples" in ranks.warnings
