"""Faults that no CPU test can see. The tests beside this must catch each on the pretend GPU, and for its own reason."""

import inspect

import pytest
from _pytest.outcomes import Failed

from tests.gpu import test_engine as engine
from tests.gpu import test_tasks as tasks
from tests.support.planting import planted

pytestmark = [pytest.mark.gpu, pytest.mark.pretend_gpu]

PLAIN = engine.test_a_run_on_a_chosen_card_matches_a_plain_loop, {}
NO_WAIT = engine.test_a_step_never_makes_the_host_wait, {"precision": "float16", "task": "Sentences"}
DROPOUT = engine.test_dropout_on_three_ranks_and_across_a_resume_matches_one, {}
ONE_DEVICE = "Expected all tensors to be on the same device"

FAULTS = {
    "a step's result is read before it arrives": (
        ("engine.step_stats:_read", "copied.synchronize()", "pass"),
        PLAIN,
        "not finite",
    ),
    "a checkpoint is written before it arrives": (
        ("store.background:HostCopy.take", "torch.cuda.synchronize(device)", "pass"),
        (engine.test_a_copy_for_a_checkpoint_has_arrived_when_training_goes_on, {}),
        r"tensor\(nan\) ==",
    ),
    "a tally is left on the host": (
        ("engine.step_stats:StepStats.as_tensor", 'device.type == "cuda"', "False"),
        PLAIN,
        ONE_DEVICE,
    ),
    "a batch is left on the host": (
        ("engine.precision:Precision._place_tensor", "tensor.to(self.device, non_blocking=True)", "tensor"),
        PLAIN,
        ONE_DEVICE,
    ),
    "each micro-batch's loss is read": (
        ("engine.step_stats:StepStats.add", "number.is_cpu", "True"),
        NO_WAIT,
        r"synchronizing CUDA operation \(item\)",
    ),
    "each batch's copy blocks": (
        ("engine.precision:Precision._place_tensor", ", non_blocking=True", ""),
        NO_WAIT,
        "a blocking copy",
    ),
    "GPU 0 is current, and not the chosen card": (
        ("engine.entry:train", "torch.cuda.device(world.device) if", "torch.cuda.device(0) if"),
        PLAIN,
        "not finite",
    ),
    "autocast is the CPU's": (
        ("engine.precision:Precision.autocast", "self.device.type", '"cpu"'),
        (engine.test_each_precision_is_used_and_follows_the_float64_losses, {"precision": "bfloat16"}),
        "'torch.float32' == 'torch.bfloat16'",
    ),
    "the clock is read before the card gets there": (
        ("engine.profiling:DeviceStopwatch._read", " and self._unread[0][1].query()", ""),
        PLAIN,
        "completed before calculating",
    ),
    "a loader process pins its batches": (
        ("data.loader:_shared", "tensor.share_memory_()", "tensor.pin_memory()"),
        (engine.test_loader_processes_leave_the_losses_alone, {}),
        "forked subprocess",
    ),
    "memory is not probed": (
        ("engine.memory:fit_to_memory", 'world.device.type != "cuda"', "True"),
        (engine.test_an_automatic_micro_batch_is_cut_to_what_fits_before_the_first_step, {}),
        "out of memory",
    ),
    "the peak is the probe's": (
        ("engine.memory:probe_memory", "torch.cuda.reset_peak_memory_stats(world.device)", "pass"),
        (engine.test_the_peak_memory_is_the_runs_and_not_the_probes, {}),
        "total_memory",
    ),
    "predictions go to NumPy from the card": (
        ("commands.inference:_column", ".cpu()", ""),
        (tasks.test_a_users_own_task_predicts_as_on_a_cpu, {}),
        "to numpy",
    ),
    "the card's generator is not seeded": (
        ("data.seeding:seed_generators", "random.seed(seed)", "return random.seed(seed)"),
        DROPOUT,
        "< 1e-12",
    ),
    "NCCL is given a host tensor": (
        ("engine.distributed:World.any", ", device=self.device", ""),
        DROPOUT,
        "device type cpu",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(request, monkeypatch, fault):
    (name, *edit), (test, given), symptom = FAULTS[fault]
    needed = [key for key, one in inspect.signature(test).parameters.items() if one.default is one.empty]
    fixtures = {key: request.getfixturevalue(key) for key in needed if key not in given}
    if "ranks" in fixtures:
        monkeypatch.setattr(fixtures["ranks"], "fault", (f"orchestrator.{name}", *edit))
    with planted(f"orchestrator.{name}", *edit), pytest.raises((Exception, Failed), match=symptom):
        test(**fixtures, **given)
