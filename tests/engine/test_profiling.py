"""A sleep takes at least its time, so these bound each activity from below, and never from above."""

import gzip
import json

import pytest

import orchestrator
from orchestrator.commands.run import run
from orchestrator.config.loading import load_config
from orchestrator.engine.profiling import RankUsage, bottleneck, usage_of
from orchestrator.events import WorkerInfo
from orchestrator.launch.job import Options
from orchestrator.maths.flops import peak_flops
from orchestrator.reporting.console import Console
from orchestrator.store.records import Usage
from tests.support.runs import column, result, toy

SLOW = "paced.py:Slow"


def reading(rank=0, data=0.0, compute=0.0, waiting=0.0, micro_batches=10, device="CPU"):
    seconds = {"starting": 50, "data": data, "compute": compute, "waiting": waiting, "evaluation": 7, "saving": 3}
    return RankUsage(WorkerInfo(rank, f"node{rank}", 1, device), seconds, micro_batches, 1000 + rank, None)


@pytest.mark.parametrize(("place", "least"), [("data", 5 * 0.02), ("compute", 5 * 0.02), ("evaluation", 2 * 0.02)])
def test_time_is_put_down_to_where_it_was_spent(ranks, tmp_path, place, least):
    usage = ranks.train(toy(SLOW, tmp_path, {"place": place, "seconds": 0.02, "validation": 8}), 1).usage
    assert usage.seconds[place] >= least and usage.seconds["waiting"] == 0
    assert usage.examples_per_second * sum(usage.seconds[name] for name in ("data", "compute")) == pytest.approx(37)


def test_the_others_wait_for_a_slow_rank_which_is_named(ranks, tmp_path):
    usage = ranks.train(toy(SLOW, tmp_path, {"place": "compute", "seconds": 0.45, "on_rank": 1}), 2).usage
    assert usage.seconds["waiting"] > 5 * 0.45 / 4
    assert usage.bottleneck.startswith("Rank 1 on ") and "computes more slowly" in usage.bottleneck


def test_a_resumed_run_counts_its_earlier_time(ranks, tmp_path):
    config = toy(SLOW, tmp_path, {"place": "data", "seconds": 0.02})
    ranks.train(config, 1, stop_after=5)
    assert ranks.train(config, 1).usage.seconds["data"] >= 4 * 0.02
    times = column(tmp_path, "seconds")
    assert times == sorted(times) and times[-1] >= 6 * 0.02


@pytest.mark.parametrize(
    ("readings", "words"),
    [
        ([reading(0, 1, 8, 1), reading(1, 1, 8.5, 0.5)], None),
        ([reading(0, 0.5, 0.5)], None),
        ([reading(0, 4, 6)], "Loading is the bottleneck: 40%"),
        ([reading(0, 4, 5, 1), reading(1, 4, 5.5, 0.5)], "Loading is the bottleneck"),
        ([reading(0, 0, 6, 4), reading(1, 0, 10), reading(2, 0, 6, 4)], "Rank 1 on node1 is the bottleneck"),
        ([reading(0, 0, 6, 4), reading(1, 4, 6)], "wait for it 40% of the time. It waits longer for its data"),
        ([reading(0, 0, 10, micro_batches=20), reading(1, 0, 5, 5)], "It gets more micro-batches"),
    ],
)
def test_the_bottleneck_is_named_only_where_there_is_one(readings, words):
    assert bottleneck(readings) is None if words is None else words in bottleneck(readings)


def test_the_share_of_peak_flops_is_of_all_the_gpus_over_the_steps_alone():
    readings = [reading(rank, 1, 8, 1, device="GPU 0 (NVIDIA A100-SXM4-80GB, GPU-aa)") for rank in range(2)]
    usage = usage_of(readings, 1000, 3.12e12, Usage(reading(0, 0, 30).seconds, 20, 5000))
    assert usage.flops_utilization == pytest.approx(1000 * 3.12e12 / 10 / (2 * 312e12))
    assert (usage.examples_per_second, usage.peak_memory_bytes) == ((1000 + 600) / 40, 5000)
    assert usage_of([reading(0, 1, 8)], 1000, 3.12e12, None).flops_utilization is None


def test_a_gpu_is_not_taken_for_one_whose_name_begins_alike():
    names = ["NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA A10G", "NVIDIA L4", "NVIDIA L40", "NVIDIA RTX A4000"]
    assert list(map(peak_flops, names)) == [989e12, 756e12, 70e12, 121e12, None, None]


def test_a_run_ends_by_saying_where_its_time_went(tmp_path, capsys):
    answer = orchestrator.run(toy("Points", tmp_path), in_process=True, verbose=True)
    said = capsys.readouterr().out
    assert "\nTime: " in said and "examples/s. A worker's peak memory: " in said
    stored = json.loads((tmp_path / "usage.json").read_text())
    assert stored["seconds"] == result(tmp_path)["usage"]["seconds"] == answer.usage.seconds
    assert 2**26 < stored["peak_memory_bytes"] < 2**36


@pytest.mark.parametrize(("steps", "traced"), [(20, 5), (3, 2), (1, 1)])
def test_a_profile_holds_whole_steps(tmp_path, steps, traced):
    config, _ = load_config(toy("Points", tmp_path / "run", training={"duration": f"{steps} steps"}))
    with (tmp_path / "said").open("w") as said:
        run(config, Options(in_process=True, profile=True), Console(said))
    events = json.loads(gzip.decompress((tmp_path / "run/trace.json.gz").read_bytes()))["traceEvents"]
    assert sum(event["name"] == "Optimizer.step#SGD.step" for event in events) == traced
    assert "trace.json.gz" in (tmp_path / "said").read_text()
