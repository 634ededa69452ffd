"""The datasets of the images task. They hold no open file and no lock, so a forked process can read them."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orchestrator.data.order import Indices
from orchestrator.errors import InputError, did_you_mean
from orchestrator.tasks.images.checking import Checked, unreadable
from orchestrator.tasks.images.decoding import BadImage
from orchestrator.tasks.images.framing import Pixels
from orchestrator.tasks.images.source import UNLABELLED, Label, Labels, Source, Stretch
from orchestrator.words import some_of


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
            f"{source.place(row)} has the class {name!r}, which data.train lacks: it has {some_of(classes)}."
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
