"""Examples per second once training is under way, and what a second worker adds."""

import pkgutil
from functools import partial

from benchmarks.speed.contestants.commands import OURS, PEERS
from benchmarks.speed.table import Ratio
from benchmarks.speed.turns import Contestant, race
from benchmarks.speed.workloads.gpt import SMALL

WORKLOADS = {"mlp": "mlp:Mlp", "gpt": "gpt:OwnGpt", "fine-tune": "fine_tune:FineTune", "images": "images:Images"}
_AGAINST_HAND_TUNED = {"mlp": 0.97, "gpt": 0.99, "fine-tune": 0.98, "images": 0.98}
_WHEN_REPRODUCIBLE = {"mlp": 0.90, "gpt": 0.95}
_LEADS = {("mlp", "accelerate"): 1.25, ("mlp", "lightning"): 1.6, ("fine-tune", "accelerate"): 1.3}
RATE = "{:,.0f} examples/s"


def prepared(name, options, scratch, **settings):
    workload_class = pkgutil.resolve_name(f"benchmarks.speed.workloads.{WORKLOADS[name]}")
    return workload_class(scratch.folder(), options, **settings)


def throughput(part, options, scratch):
    workload = prepared(part, options, scratch, device=options.device, workers=options.workers)
    peers = [name for name in PEERS if name in options.against and (name != "sorted" or part == "fine-tune")]
    has_reproducible = part in _WHEN_REPRODUCIBLE and "hand-tuned" in peers
    rates = _race(["ours", *peers, *["reproducible"] * has_reproducible], workload, options, scratch)
    rows = []
    for name in peers:
        target = _AGAINST_HAND_TUNED[part] if name in ("hand-tuned", "sorted") else _LEADS.get((part, name))
        rows.append(Ratio(f"{workload.title}, against {PEERS[name]}", rates["ours"], rates[name], RATE, target))
    return rows + ([_reproducible(workload.title, rates, _WHEN_REPRODUCIBLE[part])] if has_reproducible else [])


def accumulating(options, scratch):
    """Here a reproducible run sends a gradient for each micro-batch, and DDP one for each step."""
    workload = prepared("gpt", options, scratch, device=options.device, workers=options.workers, accumulation=4)
    rates = _race(["ours", "hand-tuned", "reproducible"], workload, options, scratch)
    title = f"{workload.title} at accumulation {workload.accumulation(options.workers)}"
    ours = Ratio(f"{title}, against {PEERS['hand-tuned']}", rates["ours"], rates["hand-tuned"], RATE)
    return [ours, _reproducible(title, rates, _WHEN_REPRODUCIBLE["gpt"])]


def sharding(options, scratch):
    """On CPUs, also a model that is twice as wide, for which more is sent."""
    rows = []
    for width in (128, 256) if options.device == "cpu" else (None,):
        settings = {"device": options.device, "workers": options.workers, "shape": SMALL | {"width": width}}
        workload = prepared("gpt", options, scratch, **settings)
        start = partial(Contestant, workload=workload, workers=options.workers, scratch=scratch)
        ours = {mode: partial(start, "ours", overrides=[f"training.sharding={mode}"]) for mode in ("full", "optimizer")}
        rates = race(ours | {name: partial(start, name) for name in ("fsdp", "hand-tuned")}, options)
        scratch.end_processes()
        title = workload.title + (f" of width {width}" if width else "")
        rows.append(Ratio(f"{title}, `full`, against hand-written FSDP2", rates["full"], rates["fsdp"], RATE, 0.97))
        what = f"{title}, `optimizer`, against {PEERS['hand-tuned']}"
        rows.append(Ratio(what, rates["optimizer"], rates["hand-tuned"], RATE, 0.85))
    return rows


def _race(names, workload, options, scratch):
    def start(name):
        flags = ["--in-process"] if options.in_process and name in OURS else []
        return Contestant(name, workload, options.workers, scratch, overrides=flags)

    return race({name: partial(start, name) for name in names}, options)


def _reproducible(title, rates, target):
    what = f"{title}, `reproducible`, against {PEERS['hand-tuned']}"
    return Ratio(what, rates["reproducible"], rates["hand-tuned"], RATE, target)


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
