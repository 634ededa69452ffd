"""The seconds from a command's start to its exit, for a job of 20 tiny steps and a checkpoint, and for no job at all.

The plain script's Ray and the one that is already running have Ray's default settings, apart from loopback and a
token. The latter is frozen while the other commands are timed.
"""

import json
import re
import time
from pathlib import Path

from benchmarks.speed.processes import Family, free_port, in_turn, say
from benchmarks.speed.table import Imports, Ratio

TINY = Path(__file__).resolve().with_name("tiny")
_SECONDS = "{:.1f} s"
_CATCHING_UP_SECONDS = 2
_IMPORT_ROUNDS = 5


def start_to_exit(options, scratch):
    head, address = _running_ray(scratch)
    ours = ["-m", "orchestrator", "run", tiny_config(scratch), "output=run"]
    on_running_ray = {
        "ours, Ray running": [*ours, f"resources.address={address}"],
        "TorchTrainer, Ray running": [TINY / "torch_trainer.py", address],
    }
    commands = {
        "ours": ours,
        "TorchTrainer": [TINY / "torch_trainer.py", "local"],
        **on_running_ray,
        "ours, in process": [*ours, "--in-process"],
        "torch": [TINY / "plain_torch.py"],
    }
    seconds = {name: [] for name in commands}
    for name in in_turn(commands, options.start_rounds):
        head.thaw()  # each time, so that it clears up after a job, and is never frozen for long enough to mind
        time.sleep(_CATCHING_UP_SECONDS)
        if name not in on_running_ray:
            head.freeze()
        seconds[name].append(timed(commands[name], scratch)[0])
        say(f"tiny job: {name}: {seconds[name][-1]:.1f} s")

    comparisons = [
        ("on 2 workers, against a TorchTrainer script", "ours", "TorchTrainer", 1),
        ("on a running Ray, against that script with its own Ray", "ours, Ray running", "TorchTrainer", 0.6),
        ("on a running Ray, against that script there too", "ours, Ray running", "TorchTrainer, Ray running", None),
        ("with `--in-process`, against a torch script", "ours, in process", "torch", 1.3),
    ]
    return [
        Ratio(f"start to exit {what}", seconds[own], seconds[other], _SECONDS, at_most=target)
        for what, own, other, target in comparisons
    ]


def imports(_, scratch):
    commands = {
        "`--help`": (["--help"], 0),
        "a config error": (["run", tiny_config(scratch), "optimizer.learning_rate=0.1"], 2),
    }
    rows = []
    for what, (arguments, status) in commands.items():
        command = ["-m", "orchestrator", *arguments]
        _, log = timed(["-X", "importtime", *command], scratch, status)
        imported = re.findall(r"^import time:.*\| +(torch|ray)$", log.read_text(), re.MULTILINE)
        rows.append(Imports(what, [timed(command, scratch, status)[0] for _ in range(_IMPORT_ROUNDS)], imported))
    return rows


def tiny_config(scratch):
    config = {
        "task": {"name": f"{TINY / 'task.py'}:Tiny"},
        "training": {"duration": "1 epoch", "global_batch_size": 32},
        "resources": {"workers": 2, "gpus": "none"},
    }
    (path := scratch.path / "tiny.yaml").write_text(json.dumps(config))
    return path


def _running_ray(scratch):
    port = free_port()
    settings = {
        "port": port,
        "num-cpus": 2,
        # Free ones, since the plain script's own Ray takes the usual ports.
        "dashboard-port": free_port(),
        "ray-client-server-port": free_port(),
        "dashboard-agent-listen-port": 0,
        "min-worker-port": 0,
        "max-worker-port": 0,
    }
    start = ["-u", "-m", "ray.scripts.scripts", "start", "--head", "--block"]
    head = Family([*start, *(f"--{name}={value}" for name, value in settings.items())], scratch.folder(), scratch)
    head.wait_until(lambda: "Ray runtime started" in head.log.read_text())
    return head, f"127.0.0.1:{port}"


def timed(arguments, scratch, status=0, variables=None):
    folder, start = scratch.folder(), time.perf_counter()
    family = Family(arguments, folder, scratch, variables=variables)
    family.wait_for_exit(status)
    seconds = time.perf_counter() - start
    family.kill()
    return seconds, family.log
