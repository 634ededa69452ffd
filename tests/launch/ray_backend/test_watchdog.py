import threading

import pytest
import torch

from orchestrator.engine.distributed import Heartbeat, World
from orchestrator.engine.entry import default_callbacks, train
from orchestrator.launch.ray_backend.watchdog import HeartbeatReport, Watchdog
from orchestrator.launch.ray_backend.worker import heartbeat_report
from orchestrator.tasks.loading import LoadedTask
from tests.support.ranks import Driver
from tests.support.runs import job_for, toy

LIMIT = 600


def first_hang(*ranks, seconds=20 * LIMIT):
    """Each rank is a function from the time to its beats, excuse and collectives, or to None while it is silent."""
    watchdog = Watchdog(LIMIT, now=0)
    for now in range(0, seconds, LIMIT // 5):
        for rank, state_at in enumerate(ranks):
            if state := state_at(now):
                watchdog.hear(HeartbeatReport(rank, f"host{rank}", 1, *state, stack=f"stack of {rank}"), now)
        if hang := watchdog.hang(now):
            return now, hang
    return None


def waiting(now):
    return 7, None, 9


def test_the_rank_that_the_others_wait_for_is_named_with_its_stack():
    now, hang = first_hang(waiting, lambda now: (7, None, 8), waiting)
    assert LIMIT < now <= 1.2 * LIMIT
    assert hang.startswith("Rank 1 on host1") and "10 minutes" in hang and hang.endswith("stack of 1")


def test_ranks_that_all_wait_are_all_named():
    assert first_hang(waiting, waiting)[1].startswith("Ranks 0 on host0, 1 on host1")


@pytest.mark.parametrize("phase", [None, "saving"])
def test_a_rank_that_falls_silent_is_named_whatever_it_was_doing(phase):
    _, hang = first_hang(waiting, lambda now: (now, phase, 9) if now < 1000 else None)
    assert hang.startswith("Rank 1 on host1") and "not answered" in hang


@pytest.mark.parametrize(
    "slow",
    [lambda now: (now // (LIMIT - 130), None, 8), lambda now: (7, "saving", 8), lambda now: (7, "compiling", 8)],
    ids=["evaluating", "saving", "compiling"],
)
def test_waiting_for_a_rank_that_is_at_work_is_no_hang(slow):
    assert first_hang(waiting, slow) is None


def test_a_rank_that_has_finished_is_not_missed_while_rank_0_saves():
    watchdog = Watchdog(LIMIT, now=0)
    watchdog.hear(HeartbeatReport(1, "host", 9, 9, None, 9, ""), now=0)
    watchdog.forget(1)
    watchdog.hear(HeartbeatReport(1, "host", 9, 9, None, 9, ""), now=1)
    watchdog.hear(HeartbeatReport(0, "host", 9, 9, "saving", 9, ""), now=9 * LIMIT)
    assert watchdog.hang(now=9 * LIMIT) is None


@pytest.mark.parametrize(("limit", "away", "is_hung"), [(LIMIT, 0, True), (LIMIT, LIMIT + 1, False), (None, 0, False)])
def test_silence_is_no_hang_while_no_one_listened_or_without_a_limit(limit, away, is_hung):
    watchdog = Watchdog(limit, now=0)
    watchdog.hear(HeartbeatReport(0, "host", 9, 9, None, 9, ""), now=0)
    watchdog.disregard(away)
    assert bool(watchdog.hang(now=LIMIT + 2)) == is_hung


def test_a_compilation_is_seen_on_the_stack():
    heartbeat, reports = Heartbeat(), []
    heartbeat.beat()

    def backend(graph, inputs):
        reports.append(heartbeat_report(0, heartbeat, threading.get_ident()))
        return graph

    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
    assert (reports[0].phase, heartbeat_report(0, heartbeat, threading.get_ident()).phase) == ("compiling", None)


def test_each_batch_is_a_beat_and_only_opening_data_and_metrics_are_excused(tmp_path, monkeypatch):
    job = job_for(toy("Ranked", tmp_path, training={"duration": "1 step", "micro_batch_size": 4}), 1)
    loaded, world, seen = LoadedTask(job.config, job.folders), World(0, 1, torch.device("cpu")), []
    for name in ("dataset", "loss", "metrics"):

        def watched(*arguments, name=name, method=getattr(loaded.task, name)):  # noqa: B008
            seen.append((name, world.heartbeat.beats, world.heartbeat.current_phase))
            return method(*arguments)

        monkeypatch.setattr(loaded.task, name, watched)
    train(loaded, job.config, job.plan, world, Driver(), default_callbacks(job.output))
    assert [(name, phase) for name, _, phase in seen] == [
        ("dataset", "starting"),
        *[("loss", None)] * 2,
        ("dataset", "opening the data"),
        *[("loss", None)] * 3,
        ("metrics", "working out the metrics"),
    ]
    assert len({beats for name, beats, _ in seen if name == "loss"}) == 5
