"""Training runs that take turns.

A machine's speed drifts by more than the differences measured here. So all contestants are started and then frozen
with SIGSTOP, and in each round every one is thawed for about a second, with all its processes, Ray's included.
A turn is a whole number of steps. Its first few are not timed, while the caches warm and the loaders' queues settle.
Loaders are frozen too, so they do not work ahead between turns. A timer that came due meanwhile fires in those
first steps, so a longer --turn gives rare housekeeping more of its weight.
"""

import math
import statistics

from benchmarks.speed import clock
from benchmarks.speed.contestants.commands import command
from benchmarks.speed.processes import Family, in_turn, say

SETTLE_SECONDS = 0.2


class Contestant:
    """It starts at once, takes so many untimed and then timed `steps`, and waits."""

    def __init__(self, name, workload, workers, scratch, *, cores=None, steps=(3, 3), overrides=(), variables=None):
        say(f"{workload.title}: starting {name} on {workers} worker(s)")
        folder = scratch.folder()
        self._batch_size, self.clock = workload.global_batch_size, clock.Clock(folder / "clock", workers)
        self.clock.grant(*steps)
        arguments = [*command(name, workload, workers, folder), *overrides]
        variables = {clock.PATH: str(folder / "clock")} | (variables or {})
        self.family = Family(arguments, folder, scratch, device=workload.device, variables=variables, cores=cores)
        self._paces = []

    def take_turn(self, seconds):
        """Return examples per second."""
        pace = statistics.median(self._paces or [self.clock.steps_per_second])
        self.clock.grant(math.ceil(pace * SETTLE_SECONDS), max(round(pace * seconds), 2))
        self.family.thaw()
        self.family.wait_until(self.clock.all_are_waiting)
        self.family.freeze()
        self._paces.append(self.clock.steps_per_second)
        return self._paces[-1] * self._batch_size


def race(starters, options):
    """From a function that starts each contestant, to its examples per second in each round."""
    contestants = {}
    for name, start in starters.items():
        contestants[name] = contestant = start()
        if options.device == "cpu":  # whose few cores several starts of Ray would overload
            contestant.family.wait_until(contestant.clock.all_are_waiting)
    for contestant in contestants.values():
        contestant.family.wait_until(contestant.clock.all_are_waiting)
    # Only now, so that none is ever frozen for longer than a round, which no health check minds.
    for contestant in contestants.values():
        contestant.family.freeze()
    say(f"{options.rounds} round(s), after one to warm up")
    for contestant in contestants.values():
        contestant.take_turn(options.turn)
    rates = {name: [] for name in contestants}
    for name in in_turn(contestants, options.rounds):
        rates[name].append(contestants[name].take_turn(options.turn))
    return rates
