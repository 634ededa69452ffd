import hashlib

import pytest
import torch

import orchestrator
from orchestrator import InputError
from orchestrator.engine import callbacks
from tests.support.reproducible import bits, reproducible
from tests.support.runs import job_for, result


@pytest.mark.parametrize(
    ("task", "options", "workers", "named"),
    [
        ("recipes.py:Recipe", {"layer": "bounded"}, 1, "max_norm .* of layer"),
        ("recipes.py:Recipe", {"hook": "counter"}, 1, "self.calls"),
        ("unequal.py:Unequal", {"fault": "first batch"}, 2, "self.first"),
        ("unequal.py:Unequal", {"fault": "generator"}, 1, "self.generator"),
        ("unequal.py:Unequal", {"fault": "data"}, 1, "first.bias"),
        ("unequal.py:Unequal", {"fault": "late counter"}, 1, "self.seen"),
        ("unequal.py:Unequal", {"fault": "data later"}, 1, "changes first.bias"),
        ("unequal.py:Odd", {"layer": "extra state"}, 1, "layer._extra_state"),
        ("unequal.py:Unequal", {"fault": "later"}, 2, "changes first.bias"),
        ("unequal.py:Unequal", {"fault": "collective"}, 3, "collective"),
        ("unequal.py:Unequal", {"fault": "kernel"}, 1, "kernel for put_"),
        ("unequal.py:Unequal", {"fault": "rank"}, 2, "buffer step"),
        ("Sentences", {"sparse": True}, 1, "embed.weight is sparse"),
    ],
)
def test_what_cannot_be_made_equal_is_refused_by_name(ranks, tmp_path, task, options, workers, named):
    with pytest.raises(InputError, match=f"training.reproducible cannot hold.*{named}"):
        ranks.train(reproducible(task, tmp_path, options), workers)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"training.global_batch_size": None, "training.per_worker_batch_size": 4}, "per_worker_batch_size"),
        ({"training.gradient_compression": "bfloat16"}, "gradient_compression"),
        ({"evaluation.early_stopping.time_limit": "1 hour"}, "time_limit"),
    ],
)
def test_a_setting_that_follows_the_workers_or_the_clock_is_refused(tmp_path, changes, named):
    with pytest.raises(InputError, match=named) as refusal:
        orchestrator.plan(reproducible("Sentences", tmp_path), changes)
    assert "training.reproducible" in str(refusal.value)


def test_the_result_has_the_files_checksum_and_torch_is_left_as_it_was(tmp_path, capsys):
    torch.set_num_threads((threads := torch.get_num_threads()) + 1)
    try:
        found = orchestrator.run(reproducible("Sentences", tmp_path), in_process=True)
        assert torch.get_num_threads() == threads + 1 and not torch.are_deterministic_algorithms_enabled()
    finally:
        torch.set_num_threads(threads)
    checksum = hashlib.sha256((tmp_path / "model.safetensors").read_bytes()).hexdigest()
    assert found.checksum == result(tmp_path)["checksum"] == checksum
    assert checksum in capsys.readouterr().out and torch.__version__ in found.platform


def test_the_threads_of_the_calling_program_change_no_bit(ranks, tmp_path):
    configs = [reproducible("unequal.py:Odd", tmp_path / name, {"layer": "wide"}) for name in ("one", "three")]
    ranks.train(configs[0], 1)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        orchestrator.run(configs[1], in_process=True)
    finally:
        torch.set_num_threads(threads)
    assert bits(configs[0]) == bits(configs[1])


def test_a_resume_on_another_kind_of_device_is_warned_of_and_recorded(tmp_path, monkeypatch, capsys):
    config = reproducible("Sentences", tmp_path)
    first = orchestrator.run(config, in_process=True).platform
    monkeypatch.setattr(callbacks, "platform_of", lambda _: "another torch")
    longer = orchestrator.run(config, {"training.duration": "8 steps"}, in_process=True, extend=True)
    assert longer.platform == "another torch" and f"step 6 this run was computed by {first}" in longer.caveat
    assert " ".join(capsys.readouterr().out.split()).count(longer.caveat) == 2


def test_a_resume_that_loses_an_attribute_does_not_promise_its_checksum(ranks, tmp_path):
    config = reproducible("recipes.py:Recipe", tmp_path, {"hook": "step on self"})
    assert ranks.train(config, 2, stop_after=3).caveat is None
    assert "after step 3 lost self.step" in ranks.train(config, 2).caveat


def test_state_with_no_effect_so_far_is_warned_of(ranks, tmp_path):
    ranks.train(reproducible("unequal.py:Unequal", tmp_path, {"fault": "last batch"}), 2)
    assert "changes self.first" in ranks.warnings


def test_the_plan_has_one_micro_batch_size_and_says_what_it_costs(tmp_path):
    config = reproducible("Sentences", tmp_path, training={"global_batch_size": 32, "micro_batch_size": "auto"})
    assert {job_for(config, workers).plan.micro_batch_size for workers in (1, 2, 3, 64)} == {4}
    text = " ".join(str(orchestrator.plan(config, {"resources.workers": 2})).split())
    assert "up to 8 workers busy" in text and "2.5 times the traffic" in text and "to the last bit" in text
