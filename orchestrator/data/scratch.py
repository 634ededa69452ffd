"""Arrays that may not fit in memory: making them in memory-mapped files, and working on them in chunks."""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

CHUNK_LENGTH = 1 << 18


@dataclass(frozen=True)
class Scratch:
    """Makes arrays in memory or, given a folder, in files that the system pages in and out."""

    folder: Path | None = None

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike, name: str | None = None) -> NDArray[Any]:
        """An uninitialised array. Its file stays in the folder as `name`.npy, or without a name is temporary."""
        if self.folder is None:
            return np.empty(shape, dtype)
        shape = shape if isinstance(shape, tuple) else (shape,)
        if name is not None:
            return _mapped(self.folder / f"{name}.npy", shape, dtype)
        with tempfile.NamedTemporaryFile(dir=self.folder) as file:
            return _mapped(Path(file.name), shape, dtype)

    def sorted(self, values: NDArray[Any]) -> NDArray[Any]:
        copy = self.empty(len(values), values.dtype)
        copy[:] = values
        copy.sort()
        return copy


IN_MEMORY = Scratch()


def _mapped(path: Path, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    array = np.lib.format.open_memmap(path, "w+", dtype, shape)
    if hasattr(os, "posix_fallocate"):  # on a full disk, a write to a sparse mapping kills the process
        with path.open("r+b") as file:
            os.posix_fallocate(file.fileno(), 0, path.stat().st_size)
    return np.asarray(array)


def chunks(values: NDArray[Any], overlap: int = 0) -> Iterator[NDArray[Any]]:
    """Consecutive views of an array, short enough to work on. Each also has the first `overlap` values of the next."""
    return (values[start : start + CHUNK_LENGTH + overlap] for start in range(0, len(values) - overlap, CHUNK_LENGTH))
