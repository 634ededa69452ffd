"""Noticing a location that holds the held-out images as well as the training ones."""

import re
from collections.abc import Sequence
from os.path import commonpath
from pathlib import Path

from orchestrator.errors import InputError

_TRAINING = {"train", "training"}
HELD_OUT = {"test", "testing", "val", "valid", "validation", "dev", "eval"}


def refuse_mixed_folders(root: Path, folders: Sequence[str]) -> None:
    """A train is also a vehicle, and ImageNet has both a "bullet train" and a "test tube"."""
    training, held_out = _mentioning(_TRAINING, folders), _mentioning(HELD_OUT, folders)
    exact = {folder.lower() for folder in folders}
    are_most = 2 * len({*training, *held_out}) > len(folders)
    if training and held_out and (are_most or (exact & _TRAINING and exact & HELD_OUT)):
        raise InputError(
            f"{root} holds the folders {training[0]} and {held_out[0]}, which are splits and not classes. Set "
            f"data.train to {root / training[0]}, and data.validation or data.test to {root / held_out[0]}. "
            "If they are classes, rename one.",
            key="data.train",
        )


def refuse_mixed_files(paths: Sequence[str]) -> None:
    """The Hub keeps train-00000.parquet and test-00000.parquet in one folder."""
    names = [path.removeprefix(commonpath(paths)).lstrip("/") for path in paths]
    training, held_out = _mentioning(_TRAINING, names), _mentioning(HELD_OUT, names)
    if (trained := [name for name in training if name not in held_out]) and (
        others := [name for name in held_out if name not in training]
    ):
        raise InputError(
            f"{commonpath(paths)} holds both {trained[0]} and {others[0]}, so held-out images would be trained on. "
            "Give data.train only the training files, with a glob such as train-*.parquet.",
            key="data.train",
        )


def _mentioning(words: set[str], names: Sequence[str]) -> list[str]:
    return [name for name in names if words & set(re.findall("[a-z]+", name.lower()))]
