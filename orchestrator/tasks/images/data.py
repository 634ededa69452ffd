"""The datasets of the images task, and the check that decodes every image once before training.

The datasets hold no open file and no lock, so a forked process can read them.
"""

import hashlib
from collections.abc import Callable, Sequence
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
from orchestrator.data.sampler import Indices
from orchestrator.errors import InputError, did_you_mean
from orchestrator.formatting import abbreviated_list
from orchestrator.machine import core_count
from orchestrator.tasks.images.framing import BadImage, Pixels, decode
from orchestrator.tasks.images.sources import UNLABELLED, ImageLabels, ImageSource, Label

_LAYOUT_VERSION = 1
_FACTS = np.dtype([("width", "<u4"), ("height", "<u4"), ("is_colour", "?"), ("digest", "V12")])
_IMAGES_PER_JOB, _MAX_THREADS = 32, 16
_MAX_FAILURES = 50
_QUICK_IMAGES, _QUICK_BYTES, _SAMPLE = 2000, 64 << 20, 32


@dataclass(frozen=True)
class CheckedImages:
    """Images that are known to decode: a reader of their bytes, and what decoding showed."""

    content: Callable[[int], bytes]
    facts: NDArray[Any]
    """One record of `_FACTS` for each image, or for each of a sample."""
    is_sample: bool = False


@dataclass(frozen=True)
class LabelledImages:
    """The images of a source that have a class."""

    source: ImageSource
    checked: CheckedImages
    rows: Indices
    targets: NDArray[np.int32]
    """The class index of every image of the source, or UNLABELLED."""

    @classmethod
    def of(cls, source: ImageSource, checked: CheckedImages, targets: NDArray[np.int32]) -> "LabelledImages":
        return cls(source, checked, np.flatnonzero(targets != UNLABELLED), targets)

    def dataset(self, rows: Indices, pixels: Callable[[bytes], Pixels]) -> "ImageDataset":
        return ImageDataset(self.source, rows, self.checked.content, pixels, self.targets)

    def facts(self) -> NDArray[Any]:
        return self.checked.facts if self.checked.is_sample else self.checked.facts[self.rows]

    def checksum(self) -> str:
        """A checksum of contents, classes and order, which is the same for a copy."""
        digest = hashlib.sha256(self.facts()["digest"].tobytes())
        digest.update(self.targets[self.rows].astype("<i4").tobytes())
        return digest.hexdigest()

    def left_out(self) -> list[str]:
        """Warnings about the files and images that are not used."""
        sentences = [self.source.unread] if self.source.unread else []
        if len(unlabelled := np.flatnonzero(self.targets == UNLABELLED)):
            first = self.source.place(int(unlabelled[0]))
            sentences.append(f"{len(unlabelled):,} image(s) have no class and are left out, such as {first}.")
        return sentences


@dataclass(frozen=True, eq=False)
class ImageDataset:
    """Some rows of a source as pixels, each with its class index, which is UNLABELLED without `targets`."""

    source: ImageSource
    rows: Indices | range
    content: Callable[[int], bytes]
    pixels: Callable[[bytes], Pixels]
    targets: NDArray[np.int32] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Pixels, int]:
        row = int(self.rows[index])
        try:
            return self.pixels(self.content(row)), UNLABELLED if self.targets is None else int(self.targets[row])
        except BadImage as cause:  # it is unchecked, or it changed after the check
            raise unreadable_error([(self.source.place(row), cause)]) from None


def targets_of(source: ImageSource, labels: ImageLabels, classes: Sequence[Label]) -> NDArray[np.int32]:
    """Each image's class index, or UNLABELLED. A label that is not among the classes is refused."""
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


def check_images(source: ImageSource, data: DataConfig, *, estimate: bool) -> CheckedImages:
    """Decode every image, unless the cache has the outcome. With `estimate`, a large source is only sampled."""
    entry = CacheEntry(data, "images", [_LAYOUT_VERSION, source.key()])
    if estimate and not entry.exists and (source.size > _QUICK_IMAGES or source.bytes_stored > _QUICK_BYTES):
        return _sample(source)
    folder = entry.ensure_built(partial(_build, source))
    facts = np.memmap(folder / "facts", _FACTS, "r")
    if source.content:
        return CheckedImages(source.content, facts)
    images = np.memmap(folder / "images", np.uint8, "r").data
    ends = np.memmap(folder / "ends", "<i8", "r").view(np.ndarray)
    return CheckedImages(lambda row: bytes(images[ends[row] : ends[row + 1]]), facts)


def unreadable_error(failures: list[tuple[str, BadImage]]) -> InputError:
    """The error for images that cannot be decoded, each given with its place."""
    if len(failures) == 1:
        return InputError(f"{failures[0][0]} cannot be read as an image: {failures[0][1]}. Replace or remove it.")
    count = f"At least {_MAX_FAILURES}" if len(failures) >= _MAX_FAILURES else str(len(failures))
    lines = "".join(f"\n  {place}: {cause}" for place, cause in failures[:_MAX_FAILURES])
    return InputError(f"{count} images cannot be read. Replace or remove them:{lines}")


def _build(source: ImageSource, folder: Path) -> None:
    progress = Progress(f"Checking the {source.size:,} images of {source.location}", "images")
    failures: list[tuple[str, BadImage]] = []  # gathered, so that each one does not cost the user another pass
    with (
        ThreadPoolExecutor(min(core_count(), _MAX_THREADS)) as threads,  # pillow decodes without the GIL
        (folder / "facts").open("wb") as facts,
        (folder / "images").open("wb") as images,
        (folder / "ends").open("wb") as ends,
    ):
        ends.write(bytes(8))
        for chunk in source.chunks():
            rows = chunk.rows
            jobs = [rows[first : first + _IMAGES_PER_JOB] for first in range(0, len(rows), _IMAGES_PER_JOB)]
            for found, bad in threads.map(partial(_inspect, chunk.content), jobs):
                facts.write(found.tobytes())
                failures += [(source.place(row), cause) for row, cause in bad]
                progress.advance(len(found))
            if len(failures) >= _MAX_FAILURES:
                break
            if source.content is None and not failures:
                for row in rows:
                    images.write(chunk.content(row))
                    ends.write(images.tell().to_bytes(8, "little"))
    if failures:
        raise unreadable_error(failures)


def _inspect(content: Callable[[int], bytes], rows: range) -> tuple[NDArray[Any], list[tuple[int, BadImage]]]:
    facts, failures = np.zeros(len(rows), _FACTS), []
    for place, row in enumerate(rows):
        try:
            stored = content(row)
            image, size = decode(stored, at_least=1)  # however small the result, the whole file is read
            facts[place] = (*size, image.mode == "RGB", hashlib.sha256(stored).digest()[: _FACTS["digest"].itemsize])
        except BadImage as cause:
            failures.append((row, cause.with_traceback(None)))
    return facts, failures


def _sample(source: ImageSource) -> CheckedImages:
    """Check a few images, which stand in for all in a plan."""
    if source.content:
        content, size = source.content, source.size
    else:
        first = next(source.chunks())
        content, size = first.content, len(first.rows)
    rows = range(0, size, max(size // _SAMPLE, 1))
    facts, failures = _inspect(content, rows)
    if failures:
        raise unreadable_error([(source.place(row), cause) for row, cause in failures])
    return CheckedImages(lambda row: content(rows[row % len(rows)]), facts, is_sample=True)
