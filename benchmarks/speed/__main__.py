"""How fast orchestrator trains and starts, beside a hand-tuned DDP loop, Accelerate, Lightning and Ray Train.

    pip install accelerate lightning
    python -m benchmarks.speed --fashion-mnist FOLDER --corpus tinyshakespeare.txt
    python -m benchmarks.speed --only gpt --against hand-tuned --corpus tinyshakespeare.txt
    python -m benchmarks.speed --only baseline-step baseline-start --baseline CHECKOUT --corpus tinyshakespeare.txt

It needs Linux and the dev, huggingface and images extras. Run nothing else meanwhile. The parts:

    mlp, gpt, fine-tune, images   examples per second in the steady state (workloads/, turns.py)
    accumulation                  the GPT with four micro-batches a worker
    sharding                      the GPT under full and optimizer, against hand-written FSDP2 and DDP
    speed-up                      the GPT on 2 workers against 1
    memory                        a worker's peak, always on 2 CPU workers (memory.py)
    start                         a tiny job from start to exit, always on CPUs (starting.py)
    imports                       what --help and a config error import
    baseline-step, baseline-start the MLP, the GPT and the tiny job against another checkout, if --baseline names one

Each ratio is ours to the other's within one round, and the table has the median and quartiles over the rounds.
With --device cuda, all the contestants of a part hold their GPU memory at once.
Every connection is over loopback, but the peers' rendezvous store, which is torch's, listens on all interfaces.
"""

import argparse
import importlib.util
import json
import signal
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path

from benchmarks.speed import baseline, memory, starting, steady
from benchmarks.speed.contestants.commands import PEERS
from benchmarks.speed.processes import Failure, Scratch
from benchmarks.speed.table import HEADER, machine

PARTS = {
    **{name: partial(steady.throughput, name) for name in steady.WORKLOADS},
    "accumulation": steady.accumulating,
    "sharding": steady.sharding,
    "speed-up": steady.speed_up,
    "memory": memory.peak,
    "start": starting.start_to_exit,
    "imports": starting.imports,
}
BASELINE_PARTS = {"baseline-step": baseline.step, "baseline-start": baseline.start}


def count(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def read_options():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.speed", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--only", nargs="+", choices=PARTS | BASELINE_PARTS, default=list(PARTS), metavar="PART")
    add("--against", nargs="+", choices=PEERS, default=list(PEERS), metavar="NAME", help=", ".join(PEERS))
    add("--baseline", type=Path, metavar="CHECKOUT", help="another checkout of orchestrator, for the baseline parts")
    add("--rounds", type=count, default=20, help="of turns (default: 20)")
    add("--turn", type=float, default=1.0, metavar="SECONDS", help="about how long a turn is timed (default: 1)")
    add("--start-rounds", type=count, default=3, help="(default: 3)")
    add("--memory-rounds", type=count, default=1, help="(default: 1)")
    add("--workers", type=int, choices=[1, 2, 4, 8], default=2, help="in the steady state (default: 2)")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="cuda takes bfloat16, GPT-2 small and BERT-base")
    add("--in-process", action="store_true", help="run ours without Ray, in the first four parts with --workers 1")
    add("--fashion-mnist", type=Path, default="/usr/share/datasets/fashion-mnist", help="the folder of its idx files")
    add("--corpus", type=Path, help="Tiny Shakespeare, or other text with a blank line between speeches")
    add("--photos", type=Path, help="a folder of JPEGs to cut pictures from (default: scikit-learn's two)")
    add("--json", type=Path, metavar="FILE", help="write every round's figures here")
    options = parser.parse_args()

    parts = set(options.only)
    if options.in_process and (options.workers > 1 or parts - set(steady.WORKLOADS)):
        parser.error(f"--in-process: add --workers 1, and --only with some of {', '.join(steady.WORKLOADS)}.")
    if parts & set(BASELINE_PARTS) and not (options.baseline and (options.baseline / "orchestrator").is_dir()):
        parser.error("--baseline: name the folder of another checkout of orchestrator.")
    if parts & {"mlp", "baseline-step"} and not (options.fashion_mnist / "train-images-idx3-ubyte.gz").is_file():
        parser.error(f"--fashion-mnist: {options.fashion_mnist} has no train-images-idx3-ubyte.gz.")
    needs_corpus = parts & {"gpt", "fine-tune", "accumulation", "sharding", "speed-up", "memory", "baseline-step"}
    if needs_corpus and not (options.corpus and options.corpus.is_file()):
        parser.error("--corpus: every part that trains the GPT or fine-tunes needs a text file.")
    if options.photos and not any(options.photos.glob("*.jpg")):
        parser.error(f"--photos: {options.photos} has no .jpg file.")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}.")
    for name in ("accelerate", "lightning"):
        if parts & set(steady.WORKLOADS) and name in options.against and not importlib.util.find_spec(name):
            parser.error(f"{PEERS[name]} is not installed. Run `pip install {name}`, or leave it out of --against.")
    return options


def main():
    options = read_options()
    for ending in (signal.SIGTERM, signal.SIGHUP):  # a frozen process would otherwise stay for ever
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    record = {"command": sys.argv[1:], "machine": machine(options.device), "rows": [], "failed": []}
    print(f"{record['machine']}\n\n{HEADER}", flush=True)
    for part in options.only:
        try:
            with Scratch() as scratch:
                rows = (PARTS | BASELINE_PARTS)[part](options, scratch)
        except Failure as failure:
            print(f"{part} failed: {failure}", file=sys.stderr)
            record["failed"].append(part)
            rows = []
        for row in rows:
            print(row, flush=True)
        record["rows"] += [{"part": part, **asdict(row)} for row in rows]
        if options.json:
            options.json.write_text(json.dumps(record, indent=1))
    sys.exit(1 if record["failed"] else 0)


if __name__ == "__main__":
    main()
