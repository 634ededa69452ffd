import re

import pytest

from orchestrator import InputError
from orchestrator.config.resources import ResourcesConfig
from orchestrator.planning.devices import Capacity, Devices, Nodes, choose_local, choose_on_cluster


@pytest.fixture
def choose(machine_with_gpus, monkeypatch):
    def choose(installed, visible=None, torch_has_cuda=True, mig="", **resources):
        machine_with_gpus(installed, mig=mig)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        return choose_local(ResourcesConfig(**resources), torch_has_cuda)

    return choose


@pytest.mark.parametrize(
    ("visible", "resources", "chosen"),
    [
        ("6,4", {"workers": 2}, "6,4"),
        ("6, 4", {}, "6,4"),
        ("GPU-66666666-aaaa,GPU-4444", {}, "6,4"),
        ("6,4,1", {"workers": 1}, "6"),
        ("6,-1,4", {}, "6"),
        (None, {"gpus": [6, 4]}, "6,4"),
        ("2,GPU-4444,6", {"gpus": [6, 4]}, "6,4"),
        (None, {}, "0,1,2,3,4,5,6,7"),
        ("MIG-abc", {}, "MIG-abc"),
    ],
)
def test_exactly_the_named_gpus_are_chosen_with_one_worker_each(choose, visible, resources, chosen):
    devices = choose(8, visible, **resources)
    assert devices.environment == {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": chosen}
    assert (devices.kind, devices.workers) == ("cuda", len(chosen.split(",")))


@pytest.mark.parametrize(("installed", "visible", "gpus"), [(0, None, "auto"), (2, "", "auto"), (2, "0", "none")])
def test_a_cpu_run_hides_every_gpu(choose, installed, visible, gpus):
    devices = choose(installed, visible, gpus=gpus)
    assert (devices.kind, devices.workers, devices.environment["CUDA_VISIBLE_DEVICES"]) == ("cpu", 1, "")


@pytest.mark.parametrize(
    ("installed", "visible", "resources", "words"),
    [
        (2, None, {"gpus": [6]}, "no GPU 6.* 0, 1"),
        (0, None, {"gpus": [0]}, "nvidia-smi lists no GPU"),
        (2, None, {"workers": 3}, "resources.workers: 3 .* 2 .*: 0, 1"),
        (8, "6,4", {"gpus": [0]}, "GPU 0 .*CUDA_VISIBLE_DEVICES=6,4"),
        (2, "0,6", {}, "names 6 .* 0, 1"),
        (2, "GPU-", {}, "names GPU- but"),
        (0, "6,4", {}, "=6,4 .*lists no GPU"),
        (2, None, {"gpus": [5], "mig": "0"}, "no GPU 5"),
        (2, "9", {"mig": "0"}, "names 9"),
        (2, "0,0", {}, "names 0 twice"),
        (2, None, {"gpus": [0], "torch_has_cuda": False}, "built without CUDA"),
    ],
)
def test_an_impossible_request_is_refused_with_what_there_is(choose, installed, visible, resources, words):
    with pytest.raises(InputError, match=words):
        choose(installed, visible, **resources)


def test_falling_back_to_cpus_is_never_silent(choose):
    assert "although there are GPUs" in choose(2, torch_has_cuda=False).warnings[0]
    assert "CUDA_VISIBLE_DEVICES=6,4" in choose(0, "6,4", torch_has_cuda=False).warnings[0]
    assert "nvidia-smi lists no GPU" in choose(0).warnings[0]


@pytest.mark.parametrize(("file", "words"), [("nvidiactl", "nvidia-smi.* not on the PATH"), ("kfd", "AMD")])
def test_a_gpu_that_no_nvidia_smi_lists_is_explained(tmp_path, monkeypatch, file, words):
    monkeypatch.setattr("os.environ", {"PATH": str(tmp_path)})
    monkeypatch.setattr("orchestrator.planning.gpus.DEVICE_FILES", tmp_path)
    assert choose_local(ResourcesConfig(), True).warnings == ()
    (tmp_path / file).touch()
    assert re.match(f"Training on CPUs: .*{words}", choose_local(ResourcesConfig(), True).warnings[0])
    with pytest.raises(InputError, match=words):
        choose_local(ResourcesConfig(gpus=[0]), True)


def test_the_cards_of_a_driver_that_knows_fewer_fields_are_listed(tmp_path, monkeypatch):
    (script := tmp_path / "nvidia-smi").write_text(
        '#!/bin/sh\ncase $1 in *compute_cap*) exit 2;; esac\necho "0, GPU-a, T4"'
    )
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert [gpu.name for gpu in choose_local(ResourcesConfig(), True).gpus] == ["T4"]


@pytest.mark.parametrize(
    ("visible", "mig", "chosen", "for_trials"),
    [("MIG-a,MIG-b", "0", "MIG-a", 2), ("0,1,2,3", "0,1", "0", 4), (None, "0,1", "0", 2), (None, "0", "1", 2)],
    ids=["by UUID", "numbered by SLURM", "divided cards", "beside a whole card"],
)
def test_a_run_takes_one_mig_slice_and_says_so(choose, monkeypatch, visible, mig, chosen, for_trials):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    devices = choose(2, visible, mig=mig)
    assert (devices.workers, devices.environment["CUDA_VISIBLE_DEVICES"]) == (1, chosen)
    assert "MIG slices" in devices.warnings[0] and len(devices.for_lone_trials) == for_trials
    with pytest.raises(InputError, match=r"2 workers .* MIG slices"):
        choose(2, visible, mig=mig, workers=2)


def test_more_cpu_workers_than_cores_are_allowed_with_a_warning(choose, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1})
    assert re.match("3 workers .* 2 cores", choose(0, workers=3, gpus="none").warnings[0])


HEAD = {"CPU": 4}
A100S, T4S = {"CPU": 16, "GPU": 4, "accelerator_type:A100": 1}, {"CPU": 4, "GPU": 1, "accelerator_type:T4": 1}
CLUSTER = Capacity(now=[Nodes(HEAD), Nodes(A100S)], maximum=[Nodes(HEAD), Nodes(A100S, 2), Nodes(T4S, 3)])


def on_cluster(**resources):
    return choose_on_cluster(ResourcesConfig(**resources), CLUSTER, "the cluster")


def test_automatic_workers_are_the_gpus_that_a_cluster_has_now():
    assert on_cluster() == Devices(4, "cuda")


@pytest.mark.parametrize(
    ("resources", "maximum"),
    [
        ({}, 11),
        ({"gpus": "none"}, 48),
        ({"accelerator": "T4"}, 3),
        ({"cpus_per_worker": 8}, 4),
        ({"placement": "strict_pack"}, 4),
        ({"placement": "strict_spread"}, 5),
    ],
)
def test_a_cluster_is_judged_by_what_its_autoscaler_may_add(resources, maximum):
    assert on_cluster(workers=maximum, **resources).workers == maximum
    with pytest.raises(InputError, match=f"{maximum + 1} workers need .* at most {maximum}"):
        on_cluster(workers=maximum + 1, **resources)


def test_a_range_is_planned_for_all_that_the_cluster_can_hold_and_must_fit_at_its_smallest():
    assert on_cluster(workers={"min": 1, "max": 99}).workers == 11
    with pytest.raises(InputError, match=r"12 workers need .* at most 11"):
        on_cluster(workers={"min": 12, "max": 99})


def test_a_type_of_gpu_that_a_cluster_lacks_is_refused_with_those_it_has():
    with pytest.raises(InputError, match=r"a100.* A100, T4.* A100\?"):
        on_cluster(accelerator="a100")
