"""Decoding every image once before training, and keeping what that shows."""

import hashlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.config.data import DataConfig
from orchestrator.data.cache import CacheEntry
from orchestrator.data.progress import Progress
from orchestrator.errors import InputError
from orchestrator.tasks.images.decoding import BadImage, decode
from orchestrator.tasks.images.source import Source

_LAYOUT_VERSION = 1
_FACTS = np.dtype([("width", "<u4"), ("height", "<u4"), ("is_colour", "?"), ("digest", "V12")])
_IMAGES_PER_JOB, _MOST_THREADS = 32, 16
_MOST_FAULTS = 50
_QUICK_IMAGES, _QUICK_BYTES, _SAMPLE = 2000, 64 << 20, 32


@dataclass(frozen=True)
class Checked:
    content: Callable[[int], bytes]
    facts: NDArray[Any]
    """One record of `_FACTS` for each image, or for each of a sample."""
    is_sample: bool = False


def check(source: Source, data: DataConfig, *, estimate: bool) -> Checked:
    entry = CacheEntry(data, "images", [_LAYOUT_VERSION, source.key()])
    if estimate and not entry.exists and (source.size > _QUICK_IMAGES or source.bytes_stored > _QUICK_BYTES):
        return _sample(source)
    folder = entry.built(partial(_build, source))
    if source.content:
        return Checked(source.content, np.memmap(folder / "facts", _FACTS, "r"))
    images = np.memmap(folder / "images", np.uint8, "r").data
    ends = np.memmap(folder / "ends", "<i8", "r").view(np.ndarray)
    return Checked(lambda row: bytes(images[ends[row] : ends[row + 1]]), np.memmap(folder / "facts", _FACTS, "r"))


def unreadable(faults: list[tuple[str, BadImage]]) -> InputError:
    if len(faults) == 1:
        return InputError(f"{faults[0][0]} cannot be read as an image: {faults[0][1]}. Replace or remove it.")
    count = f"At least {_MOST_FAULTS}" if len(faults) >= _MOST_FAULTS else str(len(faults))
    lines = "".join(f"\n  {place}: {cause}" for place, cause in faults[:_MOST_FAULTS])
    return InputError(f"{count} images cannot be read. Replace or remove them:{lines}")


def _build(source: Source, folder: Path) -> None:
    progress, start = Progress(f"Checking the {source.size:,} images of {source.location}", "images"), 0
    faults: list[tuple[str, BadImage]] = []  # gathered, so that each one does not cost the user another pass
    with (
        ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as threads,  # pillow decodes without the GIL
        (folder / "facts").open("wb") as facts,
        (folder / "images").open("wb") as images,
        (folder / "ends").open("wb") as ends,
    ):
        ends.write(bytes(8))
        for stretch in source.stretches():
            rows = range(stretch.size)
            jobs = [rows[first : first + _IMAGES_PER_JOB] for first in rows[::_IMAGES_PER_JOB]]
            for found, bad in threads.map(partial(_inspect, stretch.content), jobs):
                facts.write(found.tobytes())
                faults += [(source.place(start + row), cause) for row, cause in bad]
                progress.advance(len(found))
            if len(faults) >= _MOST_FAULTS:
                break
            if source.content is None and not faults:
                for row in rows:
                    images.write(stretch.content(row))
                    ends.write(images.tell().to_bytes(8, "little"))
            start += stretch.size
    if faults:
        raise unreadable(faults)


def _inspect(content: Callable[[int], bytes], rows: range) -> tuple[NDArray[Any], list[tuple[int, BadImage]]]:
    facts, faults = np.zeros(len(rows), _FACTS), []
    for place, row in enumerate(rows):
        try:
            stored = content(row)
            image, size = decode(stored, at_least=1)  # however small the result, the whole file is read
            facts[place] = (*size, image.mode == "RGB", hashlib.sha256(stored).digest()[: _FACTS["digest"].itemsize])
        except BadImage as cause:
            faults.append((row, cause.with_traceback(None)))
    return facts, faults


def _sample(source: Source) -> Checked:
    """For a plan, in which a few images stand in for all."""
    if source.content:
        content, size = source.content, source.size
    else:
        first = next(source.stretches())
        content, size = first.content, first.size
    rows = range(0, size, max(size // _SAMPLE, 1))
    facts, faults = _inspect(content, rows)
    if faults:
        raise unreadable([(source.place(row), cause) for row, cause in faults])
    return Checked(lambda row: content(rows[row % len(rows)]), facts, is_sample=True)
