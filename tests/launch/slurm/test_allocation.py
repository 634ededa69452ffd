"""From what SLURM tells each task to the run's workers. The variables are those that SLURM 22.05 sets."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest

from orchestrator.config.resources import ResourcesConfig
from orchestrator.errors import InputError
from orchestrator.launch.slurm.allocation import (
    allocated_devices,
    current_step,
    pool_by_host,
    predict_devices,
    task_resources,
)
from orchestrator.machine import core_count
from orchestrator.planning.devices import Devices, check_memory, choose_local
from orchestrator.planning.gpus import Gpu

STEP = {"JOB_ID": 7, "STEP_ID": 0, "STEP_NUM_TASKS": 2, "STEP_NUM_NODES": 1, "STEP_NODELIST": "a", "PROCID": 0}
STEP |= {"NODEID": 0, "LOCALID": 0, "CPUS_ON_NODE": 8}


@pytest.fixture
def in_slurm(monkeypatch):
    def enter(mask=None, **variables):
        for name in [name for name in os.environ if name.startswith(("SLURM_", "CUDA_"))]:
            monkeypatch.delenv(name)
        for name, value in (STEP | variables).items():
            if value is not None:
                monkeypatch.setenv(f"SLURM_{name}", str(value))
        if mask is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)

    return enter


@pytest.fixture
def tasks(in_slurm, machine_with_gpus):
    """Given each host's GPU count and its tasks' masks. Each task is bound to two cores of its own."""
    machine_with_gpus(8)

    def make(*hosts):
        made = []
        for node, (gpus, masks) in enumerate(hosts):
            for local, mask in enumerate(masks):
                in_slurm(mask, PROCID=len(made), NODEID=node, GPUS_ON_NODE=gpus or None)
                made.append(replace(task_resources(current_step(), ""), cores=frozenset({2 * local, 2 * local + 1})))
        return made

    return make


def layout(tasks, **resources):
    pooled = pool_by_host(tasks, ResourcesConfig(**resources))
    return [(host.task, host.workers, "".join(gpu.number for gpu in host.gpus), host.cpus) for host in pooled]


@pytest.mark.parametrize(
    ("hosts", "expected"),
    [
        pytest.param([(2, ["2", "3"])], [(0, 2, "23", 4)], id="gpus per task"),
        pytest.param([(2, ["2,3", "2,3"])], [(0, 2, "23", 4)], id="gpus per node"),
        pytest.param([(3, ["0,1,2"]), (3, ["5,6,7"])], [(0, 3, "012", 2), (1, 3, "567", 2)], id="a task per node"),
        pytest.param([(3, ["0", "1", "2"]), (1, ["0"])], [(0, 3, "012", 6), (3, 1, "0", 2)], id="uneven hosts"),
        pytest.param([(8, [None, None])], [(0, 8, "01234567", 4)], id="no binding"),
        pytest.param([(0, [None, None]), (0, ["NoDevFiles"])], [(0, 2, "", 4), (2, 1, "", 2)], id="no gpus given"),
    ],
)
def test_each_host_gets_a_worker_for_each_gpu_or_else_each_task_on_the_tasks_cores(tasks, hosts, expected):
    assert layout(tasks(*hosts)) == expected


def test_gpus_none_gives_a_cpu_worker_for_each_task(tasks):
    assert layout(tasks((4, ["0,1,2,3"] * 2)), gpus="none") == [(0, 2, "", 4)]


def test_the_allocation_overrides_the_laptops_workers_and_gpus_and_says_so(tasks):
    resources = ResourcesConfig(workers=2, gpus=[6, 4])
    devices = allocated_devices(pool_by_host(tasks((4, "0123")), resources), resources, torch_has_cuda=True)
    assert (devices.workers, devices.kind, [gpu.number for gpu in devices.gpus]) == (4, "cuda", ["0", "1", "2", "3"])
    on_workers, on_gpus = devices.warnings
    assert ("resources.workers" in on_workers, "4 GPUs" in on_workers, "resources.gpus" in on_gpus) == (True,) * 3


@pytest.mark.parametrize(
    ("hosts", "resources", "words"),
    [
        ([(2, ["0", "0"])], {}, "hides the GPUs .* --gpus-per-node=2 --ntasks-per-node=2.*allow-task-sharing"),
        ([(2, [None, None])], {}, "CUDA_VISIBLE_DEVICES .* --gpus-per-node=2"),
        ([(2, ["0,1"] * 4)], {}, r"need 4 GPUs.* 2\."),
        ([(2, ["0", "1"])], {"address": "auto"}, "resources.address=null"),
    ],
)
def test_an_allocation_that_cannot_work_is_refused_with_the_way_out(tasks, hosts, resources, words):
    with pytest.raises(InputError, match=words):
        layout(tasks(*hosts), **resources)


def test_one_cpu_for_a_gpu_and_several_mig_slices_are_warned_of(tasks):
    resources, two = ResourcesConfig(), tasks((2, ["MIG-a", "MIG-b"]))
    hosts = pool_by_host([replace(task, cores=frozenset({task.task})) for task in two], resources)
    on_mig, on_cpus = allocated_devices(hosts, resources, torch_has_cuda=True).warnings
    assert ("MIG slices" in on_mig, "--cpus-per-task" in on_cpus) == (True, True)


def test_hidden_gpus_are_known_by_their_uuids_when_each_task_has_several(tasks):
    confined = []
    for task in tasks((4, ["0,1", "0,1"])):
        own = tuple(Gpu(number, f"GPU-{task.task}{number}", "Card") for number in "01")
        confined.append(replace(task, gpus=own, reachable_gpus=own))
    with pytest.raises(InputError, match=r"hides the GPUs .* --gpus-per-node=4"):
        layout(confined)


@pytest.mark.parametrize(
    ("mask", "variables", "workers"),
    [
        ("0", {"STEP_TASKS_PER_NODE": "3,1", "GPUS_ON_NODE": 3}, 4),
        ("0,1,2,3", {"STEP_TASKS_PER_NODE": "1(x3)", "GPUS_ON_NODE": 4}, 12),
        (None, {"STEP_TASKS_PER_NODE": "2(x2),1"}, 5),
    ],
)
def test_one_task_alone_foresees_the_runs_workers(in_slurm, mask, variables, workers):
    in_slurm(mask, **variables)
    assert predict_devices(ResourcesConfig(workers=2), torch_has_cuda=True).workers == workers


@pytest.mark.parametrize(
    "variables",
    [
        pytest.param({"STEP_NUM_TASKS": 1}, id="one task"),
        pytest.param({"STEP_ID": None, "STEP_NUM_TASKS": None, "NTASKS": 4}, id="a batch script"),
    ],
)
def test_what_is_not_one_of_several_tasks_stays_an_ordinary_run(in_slurm, variables):
    in_slurm(**variables)
    assert current_step() is None


@pytest.mark.parametrize(("nodes", "first"), [("gpu[08-11,14],x1", "gpu08"), ("a,b", "a"), ("r[1-2]n[03,5]", "r1n03")])
def test_task_0_is_sought_on_the_first_host_of_the_list(in_slurm, nodes, first):
    in_slurm(STEP_NODELIST=nodes)
    assert current_step().first_host == first


def test_an_ordinary_run_in_a_job_keeps_to_the_cpus_memory_and_gpus_that_it_was_given(in_slurm, machine_with_gpus):
    machine_with_gpus(8)
    in_slurm(STEP_NUM_TASKS=1, CPUS_ON_NODE=1, MEM_PER_CPU=512)
    devices = choose_local(ResourcesConfig(), torch_has_cuda=True)
    assert (core_count(), devices.kind, devices.gpus) == (1, "cpu", ())
    assert "no GPUs" in devices.warnings[0]
    with pytest.raises(InputError, match=r"3 workers .* 0\.5 GiB.* --mem"):
        check_memory(Devices(3, "cpu"))


@pytest.mark.parametrize(("has_terminal", "is_a_task"), [(True, "False"), (False, "True")])
def test_the_shell_of_srun_pty_is_no_task_but_those_that_it_starts_through_a_wrapper_are(
    in_slurm, has_terminal, is_a_task
):
    in_slurm(PTY_PORT=4000, TASK_PID=os.getpid())
    take_terminal = "os.login_tty(os.openpty()[1]); " if has_terminal else ""
    ask = f"from {current_step.__module__} import current_step; print(bool(current_step()), file=out, flush=True)"
    code = f"import os; out = open(os.dup(1), 'w'); {take_terminal}{ask}; os._exit(0)"
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, start_new_session=not has_terminal
    )
    assert done.stdout.strip() == is_a_task


@pytest.mark.parametrize("mask", [None, "NoDevFiles"])
def test_gpus_that_slurm_did_not_give_are_warned_of_with_both_ways_out(tasks, mask):
    def warnings(resources):
        return allocated_devices(
            pool_by_host(tasks((0, [mask, mask])), resources), resources, torch_has_cuda=True
        ).warnings

    (warning,) = warnings(ResourcesConfig())
    assert "--gpus-per-node" in warning and "CUDA_VISIBLE_DEVICES=0,1,..." in warning
    assert choose_local(ResourcesConfig(), torch_has_cuda=True).warnings == (warning,)
    assert warnings(ResourcesConfig(gpus="none")) == ()


def test_without_gres_the_users_mask_names_each_hosts_gpus(tasks, in_slurm):
    assert layout(tasks((0, ["0,1"] * 2), (0, ["0,1"] * 2))) == [(0, 2, "01", 4), (2, 2, "01", 4)]
    with pytest.raises(InputError, match="CUDA_VISIBLE_DEVICES names 8, but"):
        layout(tasks((0, ["7,8"] * 2)))
    in_slurm("0,1", STEP_TASKS_PER_NODE="2(x2)")
    for devices, workers in (
        (predict_devices(ResourcesConfig(), True), 4),
        (choose_local(ResourcesConfig(), True), 2),
    ):
        assert (devices.kind, devices.workers) == ("cuda", workers)
