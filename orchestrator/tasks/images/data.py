"""The datasets of the images task. They hold no open file and no lock, so a forked process can read them.

Decoding every image once before training, and keeping what that shows.
"""

import hashlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.config.data import DataConfig
from orchestrator.data.cache import CacheEntry, Progress
from orchestrator.data.sampler import Indices
from orchestrator.errors import InputError, did_you_mean
from orchestrator.formatting import abbreviated_list
from orchestrator.tasks.images.framing import BadImage, Pixels, decode
from orchestrator.tasks.images.sources import UNLABELLED, Label, Labels, Source, Stretch

_LAYOUT_VERSION = 1
_FACTS = np.dtype([("width", "<u4"), ("height", "<u4"), ("is_colour", "?"), ("digest", "V12")])
_IMAGES_PER_JOB, _MAX_THREADS = 32, 16
_MAX_FAULTS = 50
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
    count = f"At least {_MAX_FAULTS}" if len(faults) >= _MAX_FAULTS else str(len(faults))
    lines = "".join(f"\n  {place}: {cause}" for place, cause in faults[:_MAX_FAULTS])
    return InputError(f"{count} images cannot be read. Replace or remove them:{lines}")


def _build(source: Source, folder: Path) -> None:
    progress, start = Progress(f"Checking the {source.size:,} images of {source.location}", "images"), 0
    faults: list[tuple[str, BadImage]] = []  # gathered, so that each one does not cost the user another pass
    with (
        ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as threads,  # pillow decodes without the GIL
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
            if len(faults) >= _MAX_FAULTS:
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


@dataclass(frozen=True)
class Labelled:
    """The images of a source that have a class."""

    source: Source
    checked: Checked
    rows: Indices
    targets: NDArray[np.int32]
    """For every image of the source."""

    def facts(self) -> NDArray[Any]:
        return self.checked.facts if self.checked.is_sample else self.checked.facts[self.rows]

    def checksum(self) -> str:
        """Of contents, classes and order, so that a copy has the same."""
        digest = hashlib.sha256(self.facts()["digest"].tobytes())
        digest.update(self.targets[self.rows].astype("<i4").tobytes())
        return digest.hexdigest()

    def left_out(self) -> list[str]:
        """Sentences on what is there and is not used."""
        sentences = [self.source.unread] if self.source.unread else []
        if len(unlabelled := np.flatnonzero(self.targets == UNLABELLED)):
            first = self.source.place(int(unlabelled[0]))
            sentences.append(f"{len(unlabelled):,} image(s) have no class and are left out, such as {first}.")
        return sentences


def targets_of(source: Source, labels: Labels, classes: Sequence[Label]) -> NDArray[np.int32]:
    targets = labels.places_in(classes)
    if (unknown := (targets == UNLABELLED) & (labels.codes != UNLABELLED)).any():
        row = int(unknown.argmax())
        name = labels.names[labels.codes[row]]
        raise InputError(
            f"{source.place(row)} has the class {name!r}, which data.train lacks: it has {abbreviated_list(classes)}."
            f"{did_you_mean(str(name), map(str, classes))} Correct or remove it, or train on that class too."
        )
    if (targets == UNLABELLED).all():
        raise InputError(
            f"No image at {source.location} has a class: every label is -1 or missing. "
            "Such images can only be given to predict."
        )
    return targets


class Images:
    """Pixels, each with the number of its class."""

    def __init__(self, labelled: Labelled, rows: Indices, pixels: Callable[[bytes], Pixels]) -> None:
        self._labelled, self._rows, self._pixels = labelled, rows, pixels

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> tuple[Pixels, int]:
        row, labelled = int(self._rows[index]), self._labelled
        try:
            return self._pixels(labelled.checked.content(row)), int(labelled.targets[row])
        except BadImage as cause:  # it changed after the check
            raise unreadable([(labelled.source.place(row), cause)]) from None


class UnlabelledImages:
    def __init__(self, source: Source, start: int, stretch: Stretch, pixels: Callable[[bytes], Pixels]) -> None:
        self._source, self._start, self._stretch, self._pixels = source, start, stretch, pixels

    def __len__(self) -> int:
        return self._stretch.size

    def __getitem__(self, index: int) -> tuple[Pixels, int]:
        row = range(len(self))[index]
        try:
            return self._pixels(self._stretch.content(row)), UNLABELLED
        except BadImage as cause:
            raise unreadable([(self._source.place(self._start + row), cause)]) from None
