"""Strike real runs with real faults at seeded moments, and check that each ends with the undisturbed run's checksum.

    sudo .venv/bin/python -m benchmarks.chaos

It needs root for its namespaces, within which nothing can reach another machine or outlive it.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from random import Random
from statistics import median

import orchestrator
from benchmarks.chaos import faults, hosts
from benchmarks.chaos.victim import Victim, config_for
from orchestrator.reporting.console import suppress_stdout
from tests.support.command import wait_until
from tests.support.plain import largest_difference
from tests.support.reproducible import bits
from tests.support.runs import result, weights

_INSIDE = "CHAOS_HAS_ITS_NAMESPACES"


def main():
    kinds = {fault.__name__: fault for fault in faults.ON_ONE_MACHINE + faults.ON_A_CLUSTER}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--machine-runs", type=int, default=6, help="each meets every fault of one machine")
    parser.add_argument("--cluster-runs", type=int, default=2, help="each meets every fault of a cluster")
    parser.add_argument("--only", nargs="+", choices=kinds, default=list(kinds), metavar="FAULT")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument(
        "--sharding",
        choices=["none", "optimizer", "full"],
        default="none",
        help="full is compared in float64, to 1e-10",
    )
    parser.add_argument("--json", type=Path, help="write each run's faults and result here")
    options = parser.parse_args()
    enter_namespaces()

    random, reports = Random(options.seed), []
    with tempfile.TemporaryDirectory() as scratch:
        undisturbed = Path(scratch, "undisturbed")
        with suppress_stdout():
            orchestrator.run(config_for(scratch, undisturbed, options.steps, options.sharding), in_process=True)
        schedule = [faults.ON_ONE_MACHINE] * options.machine_runs + [faults.ON_A_CLUSTER] * options.cluster_runs
        for number, group in enumerate(schedule, 1):
            chosen = [fault for fault in random.sample(group, len(group)) if fault.__name__ in options.only]
            if chosen:
                print(f"Run {number} of {len(schedule)}", flush=True)
                reports.append(disturbed_run(Path(scratch, str(number)), chosen, undisturbed, options, random))
    summarise(reports)
    if options.json:
        options.json.write_text(json.dumps(reports, indent=1))


def enter_namespaces():
    if _INSIDE not in os.environ:
        os.environ.pop("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", None)  # each node has an address of its own
        own = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        reaper = ["bash", "-c", '"$@"; exit $?', "chaos"]
        os.execvpe(own[0], [*own, *reaper, *sys.orig_argv], os.environ | {_INSIDE: "1"})
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/run"], check=True)
    hosts.ip("link set lo up")
    hosts.connect()


def disturbed_run(folder, chosen, undisturbed, options, random):
    (disk := folder / "disk").mkdir(parents=True)
    (folder / "slow").touch()
    with ExitStack() as stack:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200m", "tmpfs", disk], check=True)
        stack.callback(subprocess.run, ["umount", "--lazy", disk], check=True)
        cluster = stack.enter_context(hosts.Hosts()) if chosen[0] in faults.ON_A_CLUSTER else None
        if cluster:
            cluster.start()
        workers = {"min": 2, "max": 3} if cluster else 3
        run = Victim(folder, config_for(folder, disk / "run", options.steps, options.sharding, workers), cluster)
        stack.push(lambda failure, *_: show(run) if failure else None)
        run.wait_for_new_workers(0, count=3)
        met = [strike(run, fault, random) for fault in chosen]
        (folder / "slow").unlink()
        run.command.finish(0)

        run.wait_until_all_have_gone()
        if cluster:
            for host in set(hosts.NODES) - {host for host, _ in run.workers}:
                cluster.kill(cluster.by_name[host])  # nothing can end a worker on a node that is still cut off
            wait_until(lambda: not cluster.actors_left(), seconds=30)
        ended = result(run.output)
        if options.sharding != "full":
            print(f"  the checksum is {ended['checksum']}, and no process is left", flush=True)
            assert bits({"output": run.output}) == bits({"output": undisturbed})
        else:
            difference = largest_difference(weights(run.output), weights(undisturbed))
            print(f"  the weights differ by {difference:.1e}, and no process is left", flush=True)
            assert difference < 1e-10
        return {"faults": met, "result": ended}


def strike(run, fault, random):
    if run.hosts:
        faults.bring_lost_node_back(run)
    time.sleep(random.uniform(0.5, 4))
    course = fault(run, random)
    next(course)
    began, known = time.monotonic(), len(run.groups)
    next(course)
    seconds = time.monotonic() - began
    repeated = run.steps_repeated if len(run.groups) > known else 0
    next(course, None)
    print(f"  {fault.__name__}: went on after {seconds:.1f} s, and took {repeated} steps again", flush=True)
    return {"fault": fault.__name__, "seconds": seconds, "steps_repeated": repeated}


def show(run):
    told = [line for line in run.said.splitlines() if " lr " not in line]
    ray_log = (run.output / "ray.log").read_text(errors="replace").splitlines()
    print(*told, run.command.stderr, *ray_log[-60:], sep="\n", file=sys.stderr)


def summarise(reports):
    by_kind = defaultdict(list)
    for met in (met for report in reports for met in report["faults"]):
        by_kind[met["fault"]].append(met)
    print(f"\n{'fault':24}{'count':>6}{'median s':>10}{'most s':>8}{'most steps again':>18}")
    for kind, all_met in sorted(by_kind.items()):
        seconds, repeated = [met["seconds"] for met in all_met], max(met["steps_repeated"] for met in all_met)
        print(f"{kind:24}{len(all_met):6}{median(seconds):10.1f}{max(seconds):8.1f}{repeated:18}")
    checksums = ", ".join({report["result"]["checksum"] or "the undisturbed weights" for report in reports})
    print(f"{sum(map(len, by_kind.values()))} faults in {len(reports)} runs. All ended with {checksums}.")


if __name__ == "__main__":
    main()
