import subprocess
import sys
import threading

import pytest
import torch

from orchestrator.engine.distributed import World
from orchestrator.engine.entry import default_callbacks, train
from orchestrator.engine.heartbeat import Heartbeat
from orchestrator.launch.ray_backend.watchdog import HeartbeatReport, Watchdog, describe_loss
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


@pytest.mark.parametrize("phase", ["starting", "forming the process group", "compiling", "saving for the last time"])
@pytest.mark.parametrize("answers", [True, False])
def test_a_long_phase_is_reported_at_the_limit_and_at_each_doubling(phase, answers):
    watchdog, said = Watchdog(LIMIT, now=0), {}
    for now in range(0, 5 * LIMIT, LIMIT // 5):
        watchdog.hear(HeartbeatReport(0, "host0", 1, 7, None, 9, "stack of 0"), now)
        if answers or not now:
            watchdog.hear(HeartbeatReport(1, "host1", 1, 7, phase, 8, "stack of 1"), now)
        if stall := watchdog.stall(now):
            said[now] = stall
    assert list(said) == [1.2 * LIMIT, 2.2 * LIMIT, 4.2 * LIMIT]
    assert all(text.startswith("Rank 1 on host1") and "stack of 1" in text for text in said.values())
    assert (phase if answers else "not answered") in said[1.2 * LIMIT]


@pytest.mark.parametrize(("ending", "has_crashed"), [("ctypes.string_at(0)", True), ("os.kill(os.getpid(), 9)", False)])
def test_a_crash_is_shown_with_its_stack_and_only_a_kill_is_put_down_to_memory(tmp_path, ending, has_crashed):
    with (tmp_path / "log").open("w") as log:
        script = f"import ctypes, os\ndef decode(): {ending}\ndecode()"
        subprocess.run([sys.executable, "-X", "faulthandler", "-c", script], stderr=log, cwd=tmp_path)
    cause = describe_loss([str(tmp_path / "elsewhere"), str(tmp_path / "log")])
    assert ("Segmentation fault" in cause and "in decode" in cause, "memory" in cause) == (has_crashed, not has_crashed)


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
