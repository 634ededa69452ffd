"""A script that reports what a cluster's head has. It runs on an old Python too, with nothing installed."""

from __future__ import annotations

import glob
import hashlib
import json
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path

REPLY_PREFIX = "The cluster has: "
_MAX_SIZES = 10_000  # each costs a round trip on a network disk


@dataclass(frozen=True)
class HeadInfo:
    """A head's Python, packages and files, which decide what must be uploaded and installed."""

    python: str
    python_version: str
    machine: str
    home: str
    versions: dict[str, str]
    requires: dict[str, list[str]]
    sizes: dict[str, int | None]
    """The `size_at` of each path that was probed."""
    listings: dict[str, str]
    """The `listing_digest` of each path that was to be compared."""

    def has(self, path: str) -> bool:
        return self.sizes[path] is not None

    def expanded(self, path: str) -> str:
        return self.home + path[1:] if path.partition("/")[0] == "~" else path


def size_at(text: str) -> int | None:
    """A file's bytes, 0 for a folder or a glob with a match, and None where there is nothing."""
    try:
        path = Path(text).expanduser()
        if path.exists():
            return path.stat().st_size if path.is_file() else 0
        return 0 if any(glob.iglob(str(path), recursive=True)) else None  # noqa: PTH207
    except OSError:
        return None


def listing_digest(text: str) -> str:
    """A digest of the names of all files that a path or glob stands for, and of their sizes, evenly sampled."""
    path = str(Path(text).expanduser())
    found = [path] if os.path.lexists(path) else glob.glob(path, recursive=True)  # noqa: PTH207
    files = sorted({file for one in found for file in _files_in(one, ())})
    start = len(os.path.commonpath(found)) if found else 0
    sizes = [size_at(file) for file in files[:: len(files) // _MAX_SIZES + 1]]
    return hashlib.sha256(json.dumps([[file[start:] for file in files], sizes]).encode()).hexdigest()


def _files_in(path: str, within: tuple[Path, ...]) -> Iterator[str]:
    with suppress(OSError):
        if not Path(path).is_dir():
            yield path
        elif (real := Path(path).resolve()) not in within:
            for entry in list(os.scandir(path)):
                if not entry.name.startswith(".") and entry.name != "__pycache__":
                    yield from _files_in(entry.path, (*within, real)) if entry.is_dir() else [entry.path]


def probe(paths: list[str], compared: list[str]) -> HeadInfo:
    # Reversed, so that of two with one name, that which an import would find stays.
    installed = {one.metadata["Name"]: one for one in reversed(list(metadata.distributions())) if one.metadata}
    return HeadInfo(
        python=sys.executable,
        python_version=platform.python_version(),
        machine=platform.machine(),
        home=str(Path.home()),
        versions={name: one.version for name, one in installed.items() if name and one.version},
        requires={name: one.requires or [] for name, one in installed.items() if name and one.version},
        sizes={path: size_at(path) for path in paths},
        listings={path: listing_digest(path) for path in compared if size_at(path) is not None},
    )


if __name__ == "__main__":
    print(REPLY_PREFIX + json.dumps(asdict(probe(*json.loads(Path("paths.json").read_text())))))
