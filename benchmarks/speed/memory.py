"""Rank 0's peak memory while it trains, on a GPT that is large enough for a needless copy of it to show.

The measure is anonymous resident memory, sampled every 2 ms. Our workers are forks. This counts in full the pages
that a fork shares with its parent, which PSS and USS would not, and leaves out the libraries' mapped files, of which
RSS counts fewer in a fork. Ours saves every other step. From its peak go the checkpoint's snapshot, which is the
weights and AdamW's two moments, and Ray's own, which is what the hand-tuned loop gains as a Ray Train worker.
"""

import re
from pathlib import Path

from benchmarks.speed.processes import in_turn
from benchmarks.speed.steady import prepared
from benchmarks.speed.table import Ratio
from benchmarks.speed.turns import Contestant

SHAPE = {"layers": 6, "heads": 6, "width": 384, "context": 64}
STEPS = 7


def peak(options, scratch):
    workload = prepared("gpt", options, scratch, device="cpu", workers=2, shape=SHAPE)
    parameters = sum(parameter.numel() for parameter in workload.model().parameters())
    snapshot = 3 * 4 * parameters / 1e6
    peaks = {name: [] for name in ("ours", "hand-tuned", "hand-tuned-on-ray", "reproducible")}
    for name in in_turn(peaks, options.memory_rounds):
        peaks[name].append(_peak_megabytes(name, workload, scratch))

    beyond = [ours - snapshot - (on_ray - alone) for ours, alone, on_ray, _ in zip(*peaks.values(), strict=True)]
    what = f"a worker's peak memory, GPT of {parameters / 1e6:.0f}M parameters, against hand-tuned DDP"
    return [
        Ratio(what, peaks["ours"], peaks["hand-tuned"], "{:,.0f} MB"),
        Ratio(
            f"the same, beyond Ray's own and a snapshot of {snapshot:.0f} MB",
            beyond,
            peaks["hand-tuned"],
            "{:,.0f} MB",
            at_most=1.15,
            raw=peaks,
        ),
        Ratio(
            "the same whole peak, `reproducible`, against ours",
            peaks["reproducible"],
            peaks["ours"],
            "{:,.0f} MB",
            at_most=1.1,
        ),
    ]


def _peak_megabytes(name, workload, scratch):
    overrides = ["checkpoints.every=2 steps"] if name in ("ours", "reproducible") else []
    contestant, samples = Contestant(name, workload, 2, scratch, steps=(1, STEPS - 1), overrides=overrides), []

    def sampled_to_the_end():
        status = Path(f"/proc/{contestant.clock.process}/status").read_text()
        samples.append(int(re.search(r"RssAnon:\s*(\d+)", status)[1]) * 1024 / 1e6)
        return contestant.clock.all_are_waiting()

    contestant.family.wait_until(lambda: contestant.clock.process)
    contestant.family.wait_until(sampled_to_the_end, every=0.002)
    contestant.family.kill()
    return max(samples)
