"""This checkout beside another one of orchestrator, to show that a change has slowed neither the step nor the start."""

from functools import partial

from benchmarks.speed import starting, steady
from benchmarks.speed.processes import in_turn, say
from benchmarks.speed.table import Ratio
from benchmarks.speed.turns import Contestant, race


def step(options, scratch):
    rows = []
    for part, workers in (("mlp", 1), ("mlp", options.workers), ("gpt", options.workers)):
        workload = steady.prepared(part, options, scratch, device=options.device, workers=workers)
        start = partial(Contestant, "ours", workload, workers, scratch)
        rates = race({name: partial(start, variables=variables) for name, variables in _checkouts(options)}, options)
        scratch.end_processes()
        what = f"{workload.title} on {workers} worker(s), against the baseline"
        rows.append(Ratio(what, rates["ours"], rates["baseline"], steady.RATE))
    return rows


def start(options, scratch):
    run = ["-m", "orchestrator", "run", starting.tiny_config(scratch), "output=run"]
    commands = {
        "on 2 workers": run,
        "with `--in-process`": [*run, "--in-process"],
        "of `--help`": ["-m", "orchestrator", "--help"],
    }
    rows, checkouts = [], dict(_checkouts(options))
    for what, arguments in commands.items():
        seconds = {name: [] for name in checkouts}
        for name in in_turn(checkouts, 1 + options.start_rounds):  # the first round compiles the modules
            seconds[name].append(starting.timed(arguments, scratch, variables=checkouts[name])[0])
            say(f"start to exit {what}: {name}: {seconds[name][-1]:.2f} s")
        ours, theirs = seconds["ours"][1:], seconds["baseline"][1:]
        rows.append(Ratio(f"start to exit {what}, against the baseline", ours, theirs, "{:.2f} s"))
    return rows


def _checkouts(options):
    """Each one's name, and the variables that make Python import it."""
    return [("ours", {}), ("baseline", {"PYTHONPATH": str(options.baseline.resolve())})]
