"""Telling a hang from slow work, by the heartbeats that every rank sends."""

from collections.abc import Mapping
from dataclasses import dataclass

from orchestrator.formatting import abbreviated_list, counted

LOSS = "Its process was killed or crashed, perhaps for want of memory, or its node went away."


@dataclass(frozen=True)
class HeartbeatReport:
    """One rank's heartbeat, and where it is."""

    rank: int
    host: str
    step: int
    beats: int
    phase: str | None
    """What it is doing that may take any time."""
    collectives: int
    """How many it has entered. Those that wait have entered one more than the rank they wait for."""
    stack: str


class Watchdog:
    """Finds hangs. Times are those at which reports arrive, so the hosts' clocks need not agree."""

    def __init__(self, limit: float | None, now: float) -> None:
        self._limit, self._last_progress = limit, now
        self._finished: set[int] = set()
        self._latest: dict[int, tuple[HeartbeatReport, float]] = {}

    def hear(self, report: HeartbeatReport, now: float) -> None:
        if report.rank in self._finished:
            return
        before = self._latest.get(report.rank)
        if before is None or report.phase or (before[0].beats, before[0].phase) != (report.beats, None):
            self._last_progress = now
        self._latest[report.rank] = report, now

    def forget(self, rank: int) -> None:
        """Expect no more of a rank that has finished, though rank 0 may still be saving."""
        self._finished.add(rank)
        self._latest.pop(rank, None)

    def disregard(self, seconds: float) -> None:
        """Leave out a time in which we were not listening, as after Ctrl-Z."""
        self._last_progress += seconds
        self._latest = {rank: (report, heard + seconds) for rank, (report, heard) in self._latest.items()}

    @property
    def step(self) -> int:
        return max((report.step for report, _ in self._latest.values()), default=0)

    def hang(self, now: float) -> str | None:
        """A description of the hang, if there is one."""
        if self._limit is None:
            return None
        silences = {report: now - heard for report, heard in self._latest.values()}
        time = counted(self._limit / 60, "minute") if self._limit >= 120 else counted(self._limit, "second")
        # A rank that starts may hold Python's lock for long, in an import or while it reads data.
        if any(silence > self._limit * (3 if report.phase else 1) for report, silence in silences.items()):
            silent = [report for report, silence in silences.items() if silence > self._limit / 2]
            why = "Its process is frozen, or its node cut off. It was last seen here"
            return f"{_named(silent)} not answered for {time}. {why}:\n{silent[0].stack}"
        is_heard = all(silence < self._limit / 2 for silence in silences.values())  # or silence is the better account
        if silences and is_heard and now - self._last_progress > self._limit:
            fewest = min(report.collectives for report in silences)
            stuck = [report for report in silences if report.collectives == fewest]
            others = ", and the others wait for it" if len(stuck) < len(silences) else ""
            first = min(stuck, key=lambda report: report.rank)
            return f"{_named(stuck)} made no progress for {time}{others}. Rank {first.rank} is here:\n{first.stack}"
        return None


def name_ranks(hosts: Mapping[int, str]) -> str:
    names = abbreviated_list([f"{rank} on {host}" for rank, host in sorted(hosts.items())])
    return f"{'Ranks' if len(hosts) > 1 else 'Rank'} {names}" if hosts else "A worker"


def _named(reports: list[HeartbeatReport]) -> str:
    return name_ranks({report.rank: report.host for report in reports}) + (" has" if len(reports) == 1 else " have")
