"""A job's bundle: an archive of this package, the config and the uploaded files, and how a node unpacks it.

We make the archive ourselves, since Ray would leave out what .gitignore names. Ray extracts it to a temporary folder
that differs on each node, so the uploaded files are copied from there to a folder that lasts.
"""

import hashlib
import json
import os
import shutil
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from orchestrator.config.yaml_io import dump_yaml
from orchestrator.errors import InputError
from orchestrator.installation import PACKAGE_FOLDER
from orchestrator.launch.jobs.paths import files_in
from orchestrator.storage.locks import file_lock
from orchestrator.storage.paths import StoragePath
from orchestrator.store.formats import read_versioned, write_versioned

FileList = dict[str, tuple[str, int, int]]
"""By each file's path on the submitting machine: the hash of its contents, its mode, and when it was modified."""

WORKER_HOOK = f"{__name__}.unpack_here"
CONFIG = "submitted-config.yaml"

_CONTENTS, _SPEC, _FILE_LIST = "submitted-contents", "submitted-order.json", "submitted-list.json"
_PLACED, _LOCK = ".placed.json", ".placing"
_UNKNOWN = ("", 0, 0)


@dataclass(frozen=True)
class JobSpec:
    """What the job is to do. Only the package in the same bundle reads it, so it needs no version."""

    command: str
    restart: bool
    extend: bool
    root: str
    links: dict[str, str]
    incidental: list[str]
    """Files that are uploaded only because they lie beside the code, and that a task is unlikely to read."""
    working_folder: str
    config_file: str
    """With `lines` and `overridden`, it lets an error on the cluster name the user's own file and line."""
    lines: dict[str, int]
    overridden: list[str]

    @property
    def kind(self) -> str:
        return "search" if self.command == "tune" else "run"


def write_bundle(path: Path, spec: JobSpec, values: dict[str, Any], files: list[Path], context: object = None) -> str:
    """Write the archive. Return a digest of what the job runs, and of `context`: its variables and packages."""
    listed: FileList = {}
    with ZipFile(path, "w") as archive:

        def add(name: str, content: bytes | str) -> None:
            entry = ZipInfo(name)  # with no date, so that Ray knows an archive that it has already
            entry.external_attr = 0o644 << 16
            archive.writestr(entry, content, ZIP_DEFLATED, compresslevel=1)

        for file in files_in(PACKAGE_FOLDER):
            add(str(file.relative_to(PACKAGE_FOLDER.parent)), file.read_bytes())
        stored = set()
        for file in files:
            content, status = file.read_bytes(), file.stat()
            listed[str(file)] = (name := _hash(content), status.st_mode & 0o777, status.st_mtime_ns)
            if name not in stored:
                stored.add(name)
                add(f"{_CONTENTS}/{name}", content)
        add(CONFIG, config := dump_yaml(values))
        add(_SPEC, json.dumps(asdict(spec)))
        add(_FILE_LIST, json.dumps(listed))
    return _hash(json.dumps([spec.command, config, spec.links, inputs_of(spec, listed), context]).encode())


def inputs_of(spec: JobSpec, files: FileList) -> dict[str, str]:
    """The hash of each file that the task may read."""
    incidental = set(spec.incidental)
    return {name: entry[0] for name, entry in files.items() if name not in incidental}


def read_bundle(folder: Path) -> tuple[JobSpec, FileList]:
    return JobSpec(**json.loads((folder / _SPEC).read_bytes())), json.loads((folder / _FILE_LIST).read_bytes())


def _hash(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=16).hexdigest()


def unpack_here() -> None:
    """Unpack the bundle in the working folder. Ray calls this in each new worker, where nodes may share no disk."""
    try:
        unpack(Path.cwd())
    except OSError as error:
        message = (
            f"{socket.gethostname()} cannot keep the job's files in {read_bundle(Path.cwd())[0].root}: {error}. With a "
            "URI as output, every node must be able to write to the path of the head's home folder."
        )
        print(message, file=sys.stderr, flush=True)  # Ray ends the worker, and may not pass the error on
        raise InputError(message) from None


def unpack(bundle: Path) -> None:
    """Write or remove only the files that differ from the last submission's, so that what the task wrote stays."""
    spec, files = read_bundle(bundle)
    _place(Path(spec.root), files, spec.links, lambda name: bundle / _CONTENTS / files[name][0])
    Path(spec.root + spec.working_folder).mkdir(parents=True, exist_ok=True)


def back_up_replaced(bundle: Path, backup: Path) -> None:
    """Copy what `unpack` would overwrite or remove. If it would change nothing, `backup` is not made."""
    spec, files = read_bundle(bundle)
    before = _placed(root := Path(spec.root))
    differing = _differing(before["files"], files)
    if (root / _PLACED).exists() and (differing or before["links"] != spec.links):
        for name in (f"/{_PLACED}", *differing):
            if (file := Path(f"{root}{name}")).is_file() and not any(map(Path(name).is_relative_to, before["links"])):
                (copy := Path(f"{backup}{name}")).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(file, copy)


def restore_backup(backup: Path, root: Path) -> None:
    """Undo `unpack`, from what `back_up_replaced` kept."""
    before = _placed(backup)
    differing = _differing(before["files"], _placed(root)["files"])
    untouched = {name: entry for name, entry in before["files"].items() if name not in differing}
    _place(root, untouched, before["links"], lambda name: Path(f"{backup}{name}"))
    shutil.copytree(backup, root, dirs_exist_ok=True)


def _place(root: Path, files: FileList, links: dict[str, str], source: Callable[[str], Path]) -> None:
    root.mkdir(parents=True, exist_ok=True)
    with file_lock(root / _LOCK):
        before = _placed(root)
        stale = _differing(before["files"], files)
        stale |= {name for name in files if not Path(f"{root}{name}").exists() and source(name).exists()}
        if not stale and before["links"] == links:
            return
        # Links go first, so that nothing is ever written or removed through one.
        for name in before["links"]:
            if Path(f"{root}{name}").is_symlink():
                _remove(Path(f"{root}{name}"), root)
        for name in stale - files.keys():
            _remove(Path(f"{root}{name}"), root)
        unfinished = {name: _UNKNOWN if name in stale else entry for name, entry in files.items()}
        write_versioned(StoragePath.of(root / _PLACED), {"files": unfinished, "links": dict.fromkeys(links, "")})
        for name in stale & files.keys():
            (target := Path(f"{root}{name}")).parent.mkdir(parents=True, exist_ok=True)
            target.unlink(missing_ok=True)
            shutil.copyfile(source(name), target)
            _, mode, modified = files[name]
            target.chmod(mode)
            os.utime(target, ns=(modified, modified))  # the data's caches are keyed by it
        for name, there in links.items():
            (link := Path(f"{root}{name}")).parent.mkdir(parents=True, exist_ok=True)
            for folder, _, _ in os.walk(link, topdown=False):  # empty ones may be left from before
                Path(folder).rmdir()
            link.symlink_to(there)
        write_versioned(StoragePath.of(root / _PLACED), {"files": files, "links": links})


def _differing(one: FileList, other: FileList) -> set[str]:
    """The names whose contents or mode differ."""
    return {name for name in one | other if tuple(one.get(name, ())[:2]) != tuple(other.get(name, ())[:2])}


def _placed(root: Path) -> dict[str, Any]:
    return read_versioned(StoragePath.of(root / _PLACED)) if (root / _PLACED).exists() else {"files": {}, "links": {}}


def _remove(path: Path, root: Path) -> None:
    """Remove a file, and the folders that it leaves empty: one of those could pass for a class of images."""
    path.unlink(missing_ok=True)
    with suppress(OSError):
        while (path := path.parent) != root:
            path.rmdir()
