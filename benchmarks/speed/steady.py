"""Examples per second once training is under way, and what a second worker adds."""

import pkgutil
from functools import partial

from benchmarks.speed.contestants.commands import PEERS
from benchmarks.speed.table import Ratio
from benchmarks.speed.turns import Contestant, race

WORKLOADS = {"mlp": "mlp:Mlp", "gpt": "gpt:Gpt", "fine-tune": "fine_tune:FineTune", "images": "images:Images"}
_ONLY_ON = {"sorted": "fine-tune", "find-unused": "mlp"}
_AGAINST_HAND_TUNED, _WHEN_FINDING_UNUSED = 0.98, 0.92
_LEADS = {("mlp", "accelerate"): 1.25, ("mlp", "lightning"): 1.6, ("fine-tune", "accelerate"): 1.3}
RATE = "{:,.0f} examples/s"


def prepared(name, options, scratch, **settings):
    workload_class = pkgutil.resolve_name(f"benchmarks.speed.workloads.{WORKLOADS[name]}")
    return workload_class(scratch.folder(), options, **settings)


def throughput(part, options, scratch):
    workload = prepared(part, options, scratch, device=options.device, workers=options.workers)
    names = ["ours", *(name for name in options.against if _ONLY_ON.get(name, part) == part)]
    if "find-unused" in names:
        names.append("hand-tuned")
    rates = race({name: partial(Contestant, name, workload, options.workers, scratch) for name in names}, options)

    rows = []
    for name in filter(rates.__contains__, PEERS):
        target = _AGAINST_HAND_TUNED if name in ("hand-tuned", "sorted") else _LEADS.get((part, name))
        rows.append(Ratio(f"{workload.title}, against {PEERS[name]}", rates["ours"], rates[name], RATE, target))
    if "find-unused" in rates:
        what = f"{workload.title} with `find_unused_parameters`, against {PEERS['hand-tuned']}"
        rows.insert(1, Ratio(what, rates["find-unused"], rates["hand-tuned"], RATE, _WHEN_FINDING_UNUSED))
    return rows


def speed_up(options, scratch):
    """On CPUs a contestant has as many cores as workers, for all its processes."""
    workload = prepared("gpt", options, scratch, device=options.device, workers=2)
    starters = {
        f"{name} on {workers}": partial(
            Contestant, name, workload, workers, scratch, cores=workers if options.device == "cpu" else None
        )
        for name in ("ours", "hand-tuned")
        for workers in (1, 2)
    }
    rates = race(starters, options)
    ours, theirs = (
        [two / one for one, two in zip(rates[f"{name} on 1"], rates[f"{name} on 2"], strict=True)]
        for name in ("ours", "hand-tuned")
    )
    what = f"{workload.title}, speed-up from 1 worker to 2, against {PEERS['hand-tuned']}'s"
    return [Ratio(what, ours, theirs, "{:.2f}×", at_least=1, raw=rates)]
