"""How private memory and the time to the first step grow with the data.

    python benchmarks/memory/compare.py

It needs Linux, and 8 GB free in the temporary folder. Private memory is RssAnon, sampled every 5 ms; mapped
files are not in it, since workers share them and the system can drop them. Each run is one `--in-process`
worker, timed from the start of its process. The sizes take turns, and each figure is the median of the rounds.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import psutil
from workloads import table, tokens

STEPS = 100
TABLE_SIZES = {"100 MB": 10**8, "1 GB": 10**9}
WORKLOADS = {
    "wide": (partial(table, columns=100), TABLE_SIZES),
    "narrow": (partial(table, columns=4), TABLE_SIZES),
    "tokens": (tokens, {"1.5M": 1_500_000, "1.5B": 1_500_000_000, "15B": 15_000_000_000}),
}


class Watched:
    """An orchestrator command on the config in a folder."""

    def __init__(self, folder, *arguments):
        shutil.rmtree(folder / "run", ignore_errors=True)
        self._folder, self._start, self.peak = folder, time.perf_counter(), 0
        command = [sys.executable, "-m", "orchestrator", arguments[0], folder / "config.yaml", *arguments[1:]]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "ORCHESTRATOR_CACHE": str(folder / "cache")}
        with (folder / "log").open("w") as log:
            self.process = psutil.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT)

    def wait(self, steps=None):
        """Return the seconds from the start to that many steps, or to the end."""
        while self.process.poll() is None:
            if found := re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text()):
                self.peak = max(self.peak, int(found[1]) * 1024 / 1e6)
            metrics = self._folder / "run/metrics.jsonl"
            if steps and metrics.exists() and metrics.read_bytes().count(b"\n") >= steps:
                break
            time.sleep(0.005)
        if self.process.returncode:
            sys.exit((self._folder / "log").read_text())
        return time.perf_counter() - self._start


def prepare(folder, config):
    config["training"] |= {"duration": f"{STEPS} steps", "log_every": "1 step"}
    config |= {"evaluation": {"every": "1M steps"}, "resources": {"gpus": "none"}, "output": "run"}
    (folder / "config.yaml").write_text(json.dumps(config))
    plan = Watched(folder, "plan")
    seconds = plan.wait()
    return {"first `plan`, which builds any cache: MB": plan.peak, "first `plan`: seconds": seconds}


def train(folder):
    run = Watched(folder, "run", "--in-process", "training.duration=1M steps")
    try:
        seconds, processor_seconds = run.wait(steps=1), sum(run.process.cpu_times()[:2])
        run.wait(STEPS)
    finally:
        run.process.kill()
        run.process.wait()
    return {
        "first step: seconds": seconds,
        "first step: CPU seconds": processor_seconds,
        f"worker, {STEPS} steps: MB": run.peak,
    }


def evaluate(folder):
    run = Watched(folder, "run", "--in-process")
    run.wait()
    return {"worker, with an evaluation: MB": run.peak}


def measure(make, sizes, rounds):
    figures = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as root:
        folders = {label: Path(root, str(size)) for label, size in sizes.items()}
        for folder in folders.values():
            folder.mkdir()
        for stage in [lambda folder: prepare(folder, make(folder, int(folder.name))), *[train] * rounds, evaluate]:
            for label, folder in folders.items():
                for name, value in stage(folder).items():
                    figures[name][label].append(value)
    return {name: [statistics.median(values) for values in by_size.values()] for name, by_size in figures.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=WORKLOADS, action="append")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for name in options.only or WORKLOADS:
        make, sizes = WORKLOADS[name]
        print(f"\n| {name} | {' | '.join(sizes)} | largest / smallest |\n{'| --- ' * (len(sizes) + 2)}|")
        for figure, values in measure(make, sizes, options.rounds).items():
            cells = " | ".join(f"{value:,.1f}" for value in values)
            print(f"| {figure} | {cells} | {values[-1] / values[0]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
