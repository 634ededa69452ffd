"""The archive that becomes a job's working folder: this package, the config, and the files that travel.

It is an archive of our own making, since Ray would leave out what .gitignore names.

Putting the files that travelled where they stay. The job's own folder is temporary, and differs on each node.

Keeping what a run was given, when another submission brings other files.
"""

import hashlib
import json
import os
import shutil
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from orchestrator.config.differences import SUBMITTED
from orchestrator.config.yaml_io import dump_yaml
from orchestrator.errors import InputError
from orchestrator.installation import PACKAGE_FOLDER
from orchestrator.launch.jobs.paths import files_in
from orchestrator.storage.locks import LOCK_FILE, file_lock
from orchestrator.storage.paths import StoragePath, move
from orchestrator.storage.retry import Log
from orchestrator.store.formats import read_versioned, write_versioned
from orchestrator.store.run_folder import RunFolder
from orchestrator.store.search_folder import SearchFolder

CONFIG, CONTENTS = "submitted-config.yaml", "submitted-contents"
_ORDER, _FILES = "submitted-order.json", "submitted-list.json"

FileList = dict[str, tuple[str, int, int]]
"""By each file's path on the submitting machine: the hash of its contents, its mode, and when it was modified."""

WORKER_HOOK = f"{__name__}.unpack_here"
_PLACED, _LOCK = ".placed.json", ".placing"
_UNKNOWN = ("", 0, 0)


@dataclass(frozen=True)
class JobSpec:
    """Only the package that travels with it ever reads it, so it needs no version."""

    command: str
    restart: bool
    extend: bool
    root: str
    links: dict[str, str]
    incidental: list[str]
    """Files that travel only since they lie beside the code, and that a task is unlikely to read."""
    working_folder: str
    config_file: str
    """With `lines` and `overridden`, it lets an error on the cluster name the user's own file and line."""
    lines: dict[str, int]
    overridden: list[str]

    @property
    def kind(self) -> str:
        return "search" if self.command == "tune" else "run"


def write_bundle(path: Path, order: JobSpec, values: dict[str, Any], files: list[Path], setting: object = None) -> str:
    """Return a digest of what it runs, and of the `setting` that it runs in."""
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
                add(f"{CONTENTS}/{name}", content)
        add(CONFIG, config := dump_yaml(values))
        add(_ORDER, json.dumps(asdict(order)))
        add(_FILES, json.dumps(listed))
    return _hash(json.dumps([order.command, config, order.links, inputs_of(order, listed), setting]).encode())


def inputs_of(order: JobSpec, files: FileList) -> dict[str, str]:
    incidental = set(order.incidental)
    return {name: entry[0] for name, entry in files.items() if name not in incidental}


def read_bundle(folder: Path) -> tuple[JobSpec, FileList]:
    return JobSpec(**json.loads((folder / _ORDER).read_bytes())), json.loads((folder / _FILES).read_bytes())


def _hash(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=16).hexdigest()


def unpack_here() -> None:
    """Ray calls this in each worker as it starts, in the job's folder, where nodes need not share a disk."""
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
    """Only what differs from the last submission is written or removed, so what the task wrote there stays."""
    order, files = read_bundle(bundle)
    _place(Path(order.root), files, order.links, lambda name: bundle / CONTENTS / files[name][0])
    Path(order.root + order.working_folder).mkdir(parents=True, exist_ok=True)


def copy_what_is_replaced(bundle: Path, aside: Path) -> None:
    """Copy what `unpack` would overwrite or remove. If it would change nothing, `aside` is not made."""
    order, files = read_bundle(bundle)
    before = _placed(root := Path(order.root))
    differing = _differing(before["files"], files)
    if (root / _PLACED).exists() and (differing or before["links"] != order.links):
        for name in (f"/{_PLACED}", *differing):
            if (file := Path(f"{root}{name}")).is_file() and not any(map(Path(name).is_relative_to, before["links"])):
                (copy := Path(f"{aside}{name}")).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(file, copy)


def put_back(aside: Path, root: Path) -> None:
    """Undo `unpack`, from what `copy_what_is_replaced` kept."""
    before = _placed(aside)
    differing = _differing(before["files"], _placed(root)["files"])
    untouched = {name: entry for name, entry in before["files"].items() if name not in differing}
    _place(root, untouched, before["links"], lambda name: Path(f"{aside}{name}"))
    shutil.copytree(aside, root, dirs_exist_ok=True)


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
    """In contents or mode."""
    return {name for name in one | other if tuple(one.get(name, ())[:2]) != tuple(other.get(name, ())[:2])}


def _placed(root: Path) -> dict[str, Any]:
    return read_versioned(StoragePath.of(root / _PLACED)) if (root / _PLACED).exists() else {"files": {}, "links": {}}


def _remove(path: Path, root: Path) -> None:
    """With the folders that it leaves empty, one of which could pass for a class of images."""
    path.unlink(missing_ok=True)
    with suppress(OSError):
        while (path := path.parent) != root:
            path.rmdir()


class Given(NamedTuple):
    """The hashes of the files that a run was given, and the folder that it was submitted from."""

    files: dict[str, str]
    folder: str


def earlier_inputs(output: StoragePath) -> Given | None:
    if not _record(output).exists():
        return None
    values = read_versioned(_record(output))
    return Given(values["files"], values["folder"])


@contextmanager
def unpacked(bundle: Path, output: StoragePath, log: Log) -> Iterator[None]:
    """What is replaced goes to earlier/, and comes back if this submission ends before it has taken the run over."""
    order, files = read_bundle(bundle)
    root, inputs, began = Path(order.root), earlier_inputs(output), _when_begun(output)
    aside = Path(str(RunFolder(root.parent).new_archive("-files")), SUBMITTED)
    if order.restart:
        _move_contents(root, aside)
    elif RunFolder(output).has_progress or SearchFolder(output).read():
        copy_what_is_replaced(bundle, aside)
    try:
        unpack(bundle)
        _keep_inputs(output, Given(inputs_of(order, files), order.working_folder))
        os.chdir(order.root + order.working_folder)
        yield
    except BaseException:
        if _when_begun(output) == began:
            if aside.exists():
                _undo(root, aside, order.restart)
            _keep_inputs(output, inputs)
        raise
    finally:
        if aside.exists():
            log(f"The earlier submission's files that this one replaced are in {aside}")


def _undo(root: Path, aside: Path, was_moved: bool) -> None:
    if was_moved:
        for entry in _contents(root):
            entry.unlink() if entry.is_symlink() else StoragePath.of(entry).remove()
        _move_contents(aside, root)
    else:
        put_back(aside, root)
    shutil.rmtree(aside.parent)


def _move_contents(source: Path, target: Path) -> None:
    move({StoragePath.of(entry): StoragePath.of(target / entry.name) for entry in _contents(source)})


def _contents(root: Path) -> list[Path]:
    return [entry for entry in root.iterdir() if entry.name != LOCK_FILE]


def _when_begun(output: StoragePath) -> list[float | None]:
    """A run or a search writes these anew once nothing more can be refused."""
    marks = (RunFolder(output).plan, SearchFolder(output).config)
    return [mark.modified() if mark.exists() else None for mark in marks]


def _record(output: StoragePath) -> StoragePath:
    """In the output, since with a URI the files themselves go with the cluster."""
    return output / SUBMITTED / ".inputs.json"


def _keep_inputs(output: StoragePath, inputs: Given | None) -> None:
    if inputs:
        write_versioned(_record(output), inputs._asdict())
    else:
        _record(output).remove()
