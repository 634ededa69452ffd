"""Telling a hang from slow work, by the heartbeats that every rank sends."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from orchestrator.formatting import abbreviated_list
from orchestrator.launch.stalls import MAY_BE_SLOW, describe_stall, describe_time

LOSS = "Its process was killed or crashed, or its node went away."
NO_WORKER = f"Ray has started no worker within resources.hang_timeout; ray.log may say why. {MAY_BE_SLOW}"
_CRASH = "Fatal Python error: "
_CRASH_BYTES, _CRASH_LINES = 1 << 16, 14


@dataclass(frozen=True)
class HeartbeatReport:
    """One rank's heartbeat, and where it is."""

    rank: int
    host: str
    step: int
    beats: int
    phase: str | None
    """What it is doing for which it is not restarted, however long it takes."""
    collectives: int
    """How many it has entered. Those that wait have entered one more than the rank they wait for."""
    stack: str


class Watchdog:
    """Finds hangs. Times are those at which reports arrive, so the hosts' clocks need not agree."""

    def __init__(self, limit: float | None, now: float) -> None:
        self._limit, self._last_progress = limit, now
        self._told_at = 0.0
        self._finished: set[int] = set()
        self._latest: dict[int, tuple[HeartbeatReport, float]] = {}

    def hear(self, report: HeartbeatReport, now: float) -> None:
        if report.rank in self._finished:
            return
        before = self._latest.get(report.rank)
        if before is None or (before[0].beats, before[0].phase) != (report.beats, report.phase):
            self._last_progress, self._told_at = now, 0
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

    @property
    def is_in_a_phase(self) -> bool:
        return any(report.phase for report, _ in self._latest.values())

    def hang(self, now: float) -> str | None:
        """A description of the hang, if there is one that calls for a restart."""
        if self._limit is None:
            return None
        silences = self._silences(now)
        # A rank that starts may hold Python's lock for long, in an import or while it reads data.
        if any(silence > self._limit * (3 if report.phase else 1) for report, silence in silences.items()):
            return self._describe(now, self._limit)
        is_heard = all(silence < self._limit / 2 for silence in silences.values())  # or silence is the better account
        is_stuck = silences and is_heard and not self.is_in_a_phase and now - self._last_progress > self._limit
        return self._describe(now, self._limit) if is_stuck else None

    def stall(self, now: float) -> str | None:
        """Where the ranks are, once none has made progress for the limit, and again after each doubling of it."""
        if not (self._limit and self._latest) or now - self._last_progress <= (due := 2 * self._told_at or self._limit):
            return None
        self._told_at = due
        return f"{self._describe(now, due)}\n{MAY_BE_SLOW}"

    def _silences(self, now: float) -> dict[HeartbeatReport, float]:
        return {report: now - heard for report, heard in self._latest.values()}

    def _describe(self, now: float, seconds: float) -> str:
        silences = self._silences(now)
        if silent := [report for report, silence in silences.items() if silence > seconds / 2]:
            why = "Its process is frozen or in one long call, or its node cut off. It was last seen here"
            return f"{_named(silent)} not answered for {describe_time(seconds)}. {why}:\n{silent[0].stack}"
        fewest = min(report.collectives for report in silences)
        stuck = sorted((report for report in silences if report.collectives == fewest), key=lambda report: report.rank)
        others = ", and the others wait for it" if len(stuck) < len(silences) else ""
        lines = []
        for phase in dict.fromkeys(report.phase for report in stuck):
            alike = [report for report in stuck if report.phase == phase]
            what = f"{_named(alike)} {describe_stall(phase, seconds)}{others}"
            lines.append(f"{what}. Rank {alike[0].rank} is here:\n{alike[0].stack}")
        return "\n".join(lines)


def describe_loss(error_logs: list[str]) -> str:
    """Why workers have gone, by their logs. Python notes a crash there, and a kill leaves nothing."""
    advice = "After a crash, ray.log has the stack."
    for log in filter(Path.is_file, map(Path, error_logs)):  # on another host, it is not there
        with suppress(OSError), log.open("rb") as file:
            file.seek(max(log.stat().st_size - _CRASH_BYTES, 0))
            _, has_crashed, account = file.read().decode(errors="replace").rpartition(_CRASH)
            if has_crashed:
                lines = account.partition("Extension modules")[0].splitlines()
                return "Its process crashed: " + "\n".join([*filter(None, lines)][:_CRASH_LINES])
            advice = "It left no sign of a crash. If the kernel killed it for want of memory, `dmesg` says so."
    return f"{LOSS} {advice}"


def name_ranks(hosts: Mapping[int, str]) -> str:
    names = abbreviated_list([f"{rank} on {host}" for rank, host in sorted(hosts.items())])
    return f"{'Ranks' if len(hosts) > 1 else 'Rank'} {names}" if hosts else "A worker"


def _named(reports: list[HeartbeatReport]) -> str:
    return name_ranks({report.rank: report.host for report in reports}) + (" has" if len(reports) == 1 else " have")
