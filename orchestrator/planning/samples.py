"""Noticing that the data of a user's own task has changed, by a fixed sample of its examples.

Only the examples can be seen, and they may differ for other reasons: randomness that our seeds do not reach, edited
code, another torch or processor. A resume is refused only when none of these can be the cause.
"""

import hashlib
import json
import pickle
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from orchestrator.config.schema import Config
from orchestrator.data.examples import Examples
from orchestrator.data.sketches import Sketch, are_alike, sketch_of
from orchestrator.errors import InputError
from orchestrator.formatting import abbreviated_list
from orchestrator.tasks.loading import LoadedTask

FORMAT_VERSION = 1
_SPLITS = ("train", "validation")
_SAMPLE_SIZE, _SECONDS_A_SPLIT = 64, 2.0
_FETCHES_TO_CONFIRM, _MAX_CONFIRMED, _SECONDS_TO_CONFIRM = 8, 4, 600

Samples = dict[str, dict[str, Sketch]]
"""Sketches by split, and then by the example's number."""


def check_samples(loaded: LoadedTask, config: Config, code: Mapping[Path, Path]) -> tuple[dict[str, Any], list[str]]:
    """Refuse data that differs from the run's stored sample. Return the record to store, and warnings."""
    sizes = {split: len(loaded.examples(split) or ()) for split in _SPLITS}
    earlier, warnings = loaded.earlier_data_state or {}, []
    record = {"format_version": FORMAT_VERSION, "circumstances": _environment_digest(config, code), "sizes": sizes}
    # Other sizes are refused with the plan, which gives both numbers.
    if (earlier.get("format_version"), earlier.get("sizes")) == (FORMAT_VERSION, sizes):
        is_comparable = earlier["circumstances"] == record["circumstances"] and not torch.cuda.is_initialized()
        now, differing = _compared(loaded, earlier["samples"])
        if not differing:
            if is_comparable:
                return earlier, []
        elif is_comparable and _are_the_same_in_a_new_process(config, loaded.code.folders, now):
            raise InputError(
                f"The data of {type(loaded.task).__name__} has changed since this run started: {_named(differing)}. "
                "Put the earlier data back, or start afresh with --restart."
            )
        else:
            cause = "randomness" if is_comparable else "a change of code, torch, NumPy or processor"
            warnings.append(
                f"Some examples are not what they were when this run last started: {_named(differing)}. That may "
                f"come from {cause}, so the run goes on. If the data has changed, start afresh with --restart."
            )
    return record | {"samples": {split: _steady_sample(loaded.examples(split)) for split in _SPLITS}}, warnings


def _steady_sample(examples: Examples | None) -> dict[str, Sketch]:
    """Sketches of evenly spaced examples, or none if any differs on a second fetch. Reading may use a stream up."""
    if not examples or examples.is_stream:
        return {}
    spread = np.linspace(0, len(examples) - 1, min(len(examples), _SAMPLE_SIZE)).astype(np.int64).tolist()
    sample, deadline = {}, time.monotonic() + _SECONDS_A_SPLIT
    for number in spread[::8] + [number for place, number in enumerate(spread) if place % 8]:  # wide, if cut short
        if (sketch := _steady_sketch(examples, number, fetches=3)) is None:
            return {}
        sample[str(number)] = sketch
        if time.monotonic() > deadline:
            break
    return sample


def _steady_sketch(examples: Examples | None, number: int, fetches: int) -> Sketch | None:
    if examples is None or examples.is_stream:
        return None
    try:
        first, *others = (sketch_of(examples.batch(np.array([number]), epoch=0)) for _ in range(fetches))
    except Exception:  # such as a collate that needs two examples; a real fault is for training to report
        return None
    return first if all(are_alike(first, other) for other in others) else None


def _compared(loaded: LoadedTask, earlier: Samples) -> tuple[Samples, dict[str, list[int]]]:
    """The sample as it is now, and the first few examples that are, time after time, not what they were."""
    now: Samples = {}
    differing: dict[str, list[int]] = {}
    for split, sample in earlier.items():
        examples, now[split] = loaded.examples(split), {}
        for number, was in sample.items():
            if (sketch := _steady_sketch(examples, int(number), fetches=1)) is None:
                continue
            now[split][number] = sketch
            if not are_alike(sketch, was) and len(differing.get(split, ())) < _MAX_CONFIRMED:
                again = _steady_sketch(examples, int(number), _FETCHES_TO_CONFIRM)
                if again and are_alike(again, sketch):
                    differing.setdefault(split, []).append(int(number))
    return now, differing


def _are_the_same_in_a_new_process(config: Config, folders: Sequence[Path], samples: Samples) -> bool:
    """Whether a new process gets this whole sample too. Randomness at import or in `dataset()` shows only there."""
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "same")
        # The path comes first, since this package may be importable only through it.
        start = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as m; m._compare_in_child()"
        question = pickle.dumps((config.model_dump(), folders, samples, answer))
        try:
            command = [sys.executable, "-c", start, *map(str, sys.path)]
            subprocess.run(command, input=question, capture_output=True, timeout=_SECONDS_TO_CONFIRM, check=False)
        except (OSError, subprocess.TimeoutExpired):
            return False
        return answer.exists()


def _compare_in_child() -> None:
    values, folders, samples, answer = pickle.load(sys.stdin.buffer)
    loaded = LoadedTask(Config.model_validate(values), folders)
    for split, sample in samples.items():
        for number, sketch in sample.items():
            if not are_alike(_steady_sketch(loaded.examples(split), int(number), fetches=1) or [], sketch):
                return
    answer.touch()


def _environment_digest(config: Config, code: Mapping[Path, Path]) -> str:
    """A digest of all that may decide the examples, apart from the data."""
    versions = [str(torch.__version__), np.__version__, *platform.python_version_tuple()[:2]]
    machine = [platform.machine(), torch.backends.cpu.get_cpu_capability()]
    digest = hashlib.blake2b(digest_size=12)
    digest.update(json.dumps([versions, machine, config.training.seed], default=str).encode())
    for name in sorted(code):
        digest.update(code[name].read_bytes())
    return digest.hexdigest()


def _named(numbers: dict[str, list[int]]) -> str:
    return ", and ".join(
        f"{split} {'examples' if len(sample) > 1 else 'example'} {abbreviated_list(sorted(sample))}"
        for split, sample in numbers.items()
    )
