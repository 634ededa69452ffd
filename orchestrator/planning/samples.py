"""Noticing that the data of a user's own task has changed, by its examples and by the files that its options name.

Examples may differ for other reasons: randomness that our seeds do not reach, edited code, another torch or
processor. A resume is refused only when none of these can be the cause of a difference in a fixed sample.
"""

import hashlib
import json
import pickle
import platform
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from orchestrator.config.schema import Config
from orchestrator.data.examples import Examples
from orchestrator.data.sketches import Contents, Sketch, are_alike, sketch_of
from orchestrator.errors import InputError
from orchestrator.formatting import abbreviated_list
from orchestrator.maths.batching import ceil_divide
from orchestrator.shards import as_bytes
from orchestrator.tasks.data_changes import checksums_of_options
from orchestrator.tasks.loading import SPLITS, LoadedTask
from orchestrator.tasks.stream_records import changed_streams, stream_records

FORMAT_VERSION = 1
_SAMPLE_SIZE, _SECONDS_A_SPLIT = 64, 2.0
_FETCHES_TO_CONFIRM, _MAX_CONFIRMED, _SECONDS_TO_CONFIRM = 8, 4, 600
_BLOCK_SIZE, _MAX_BLOCKS, _SECONDS_FOR_BLOCKS = 64, 1024, 0.5
_BLOCK_FETCHES_TO_CONFIRM = 16  # more than for the sample, since no new process is asked
_ADVICE = "If the data has changed, start again with --restart."

Samples = dict[str, dict[str, Sketch]]
"""Sketches by split, and then by the example's number."""


def check_samples(loaded: LoadedTask, config: Config, code: Mapping[Path, Path]) -> tuple[dict[str, Any], list[str]]:
    """Refuse data that differs from the run's stored sample. Return the record to store, and warnings."""
    earlier = loaded.earlier_data_state or {}
    if earlier.get("format_version") != FORMAT_VERSION:
        earlier = {}
    sizes = {split: len(loaded.examples(split) or ()) for split in SPLITS}
    record: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "circumstances": _environment_digest(config, code),
        "sizes": sizes,
        "options": checksums_of_options(config, loaded.code.imported_at),
    }
    if streams := stream_records({split: loaded.examples(split) for split in SPLITS}):
        record["streams"] = streams
    of_streams = changed_streams(earlier.get("streams", {}), streams) if earlier else []
    # The plan of a resume refuses another size of the splits that decide its result.
    resized = {split: was for split, was in earlier.get("sizes", {}).items() if was != sizes[split]}
    warnings = [
        f"The {split} split had {was:,} examples, and has {sizes[split]:,} now. {_ADVICE}"
        for split, was in resized.items()
    ]
    warnings += [f"{change} {_ADVICE}" for change in of_streams]
    if earlier:
        is_comparable = earlier["circumstances"] == record["circumstances"] and not torch.cuda.is_initialized()
        if "options" not in earlier:  # that release fetched an example that `__getitems__` augments with `__getitem__`
            is_comparable &= not any(
                examples.augments_lists() for examples in filter(None, map(loaded.examples, SPLITS))
            )
        warnings += _check_examples(loaded, config, earlier, resized.keys(), is_comparable)
    files = earlier.get("options", {})
    if not warnings and (edited := [key for key, was in files.items() if record["options"].get(key, was) != was]):
        warnings.append(
            f"The files in {abbreviated_list(edited)} are not what they were at the last start, which matters only "
            f"if the task reads them. {_ADVICE}"
        )
    if not warnings and all(earlier.get(name) == value for name, value in record.items()):
        return earlier, []
    samples = {split: _steady_sample(loaded.examples(split)) for split in SPLITS}
    blocks = {split: list(_first_blocks(loaded.examples(split))) for split in SPLITS if samples[split]}
    return record | {"samples": samples, "blocks": blocks}, warnings


def _check_examples(
    loaded: LoadedTask, config: Config, earlier: dict[str, Any], resized: Collection[str], is_comparable: bool
) -> list[str]:
    """Refuse other examples where only the data can be the cause, and otherwise warn of them."""
    samples = {split: sample for split, sample in earlier["samples"].items() if split not in resized}
    now, differing = _compared(loaded, samples)
    # No weight depends on the test split, so a run may go on with a corrected one.
    may_refuse = is_comparable and differing.keys() - {"test"}
    if may_refuse and _are_the_same_in_a_new_process(config, loaded.code.folders, now):
        raise InputError(
            f"The data of {type(loaded.task).__name__} has changed since this run started: {_named(differing)}. "
            "Put the earlier data back, or start again with --restart."
        )
    places = [_named(differing)] if differing else []
    for split in [split for split in samples if split not in differing]:
        # Checksums allow for no rounding, so they count only where the sample shows that there is none.
        if 2 * sum(now[split].get(number) == was for number, was in samples[split].items()) > len(samples[split]):
            places += islice(_other_blocks(loaded.examples(split), split, earlier.get("blocks", {}).get(split, [])), 1)
    if not places:
        return []
    cause = "randomness" if is_comparable else "a change of code, torch, NumPy or processor"
    return [
        f"Some examples are not what they were at the last start: {', and '.join(places)}. That may also come from "
        f"{cause}. {_ADVICE}"
    ]


def _first_blocks(examples: Examples | None) -> Iterator[int]:
    """The checksums of as many blocks of examples as are quick to fetch, which show an edit that the sample misses."""
    deadline = time.monotonic() + _SECONDS_FOR_BLOCKS
    for block in range(min(ceil_divide(len(examples or ()), _BLOCK_SIZE), _MAX_BLOCKS)):
        if time.monotonic() > deadline or (checksum := _block_checksum(examples, block)) is None:
            return
        yield checksum


def _other_blocks(examples: Examples | None, split: str, checksums: Sequence[int]) -> Iterator[str]:
    """Name the blocks that are, time after time, not what they were."""
    for block, was in enumerate(checksums):
        if (now := _block_checksum(examples, block)) not in (was, None):
            if any(_block_checksum(examples, block) != now for _ in range(_BLOCK_FETCHES_TO_CONFIRM)):
                return  # they are random, so the first fetch of any other proves nothing either
            last = min((block + 1) * _BLOCK_SIZE, len(examples or ())) - 1
            yield f"one or more of {split} examples {block * _BLOCK_SIZE:,} to {last:,}"


def _block_checksum(examples: Examples | None, block: int) -> int | None:
    assert examples is not None
    contents, numbers = Contents(), np.arange(block * _BLOCK_SIZE, min((block + 1) * _BLOCK_SIZE, len(examples)))
    try:
        contents.dump(examples.batch(numbers, epoch=0))
        checksum = zlib.crc32(contents.text_bytes())
        for values in contents.numbers:
            if torch.is_tensor(values):
                values = as_bytes(values.detach().cpu().to_dense().contiguous()).numpy()
            checksum = zlib.crc32(values.tobytes(), checksum)
    except Exception:  # as for a sketch
        return None
    return checksum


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
