"""`report`: one page about some runs and searches. It only reads their folders, so they may be in use."""

import os
from collections.abc import Sequence
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.reporting.page.rendering import SIGNATURE, render
from orchestrator.reporting.page.runs import read_run
from orchestrator.reporting.page.searches import read_search
from orchestrator.storage.locks import is_locked
from orchestrator.storage.paths import StoragePath
from orchestrator.store.run_folder import RunFolder
from orchestrator.store.search_folder import SearchFolder

PathArgument = str | os.PathLike[str]

_HEAD_BYTES = 500


def report(given: Sequence[PathArgument], out: PathArgument | None = None) -> StoragePath:
    if not given:
        raise InputError("Give the folder of at least one run or search.")
    paths = [_check_reportable(_absolute(one, "RUN")) for one in given]
    target = _default_page(paths[0] / "report.html") if out is None else _named_page(out)
    searches = [search for search in map(SearchFolder, dict.fromkeys(paths)) if search.is_search]
    with_best = dict.fromkeys([*paths, *(search.best_run for search in searches)])
    runs = [run for run in map(RunFolder, with_best) if run.is_run]
    names = _names([*dict.fromkeys([*paths, *(run.path for run in runs)])])
    page = render(
        [read_run(run, names[run.path]) for run in runs],
        [read_search(search, names[search.output]) for search in searches],
    )
    try:
        target.parent.mkdir()
        with target.atomic_write() as partial:
            partial.write_text(page, encoding="utf-8", errors="replace")  # a folder's name need not be UTF-8
    except (PermissionError, FileExistsError, IsADirectoryError, NotADirectoryError) as error:
        raise InputError(f"Cannot write {target}: {error.strerror}. Give another place with --out.") from None
    return target


def _absolute(given: PathArgument, name: str) -> StoragePath:
    path = StoragePath.from_user(given, name)
    return StoragePath.of(os.path.normpath(path.absolute().path)) if path.local else path


def _is_reportable(path: StoragePath) -> bool:
    return RunFolder(path).is_run or SearchFolder(path).is_search


def _check_reportable(path: StoragePath) -> StoragePath:
    if _is_reportable(path):
        return path
    if not path.exists():
        raise InputError(f"{path} does not exist. Give the folder that a config's output names.")
    if is_locked(path) or is_locked(SearchFolder(path).path):
        raise InputError(f"{path} is still being prepared. Try again once its command has printed its plan.")
    near = next(filter(_is_reportable, [path.parent, *path.children()]), None)
    advice = f"Did you mean {near}?" if near else "Give the folder that a config's output names."
    raise InputError(f"{path} is not the folder of a run or a search. {advice}")


def _default_page(target: StoragePath) -> StoragePath:
    """Return the target, unless it is a file that we did not write."""
    if target.is_file():
        with target.open() as file:
            if SIGNATURE.encode() not in file.read(_HEAD_BYTES):
                raise InputError(f"{target} is not a report of ours, so it stays. Give another place with --out.")
    return target


def _named_page(out: PathArgument) -> StoragePath:
    """The page that `--out` names. Requiring .html also keeps a slip from replacing a run's own files."""
    if not (target := _absolute(out, "--out")).name.lower().endswith((".html", ".htm")):
        raise InputError(f"--out: {target} does not end in .html. Give a file's name, such as report.html.")
    return target


def _names(paths: Sequence[StoragePath]) -> dict[StoragePath, str]:
    """The shortest end of each path that tells it from the others. A search's `best` is no name by itself."""
    parts = {path: Path(path.path).parts for path in paths}

    def name(path: StoragePath) -> str:
        own, others = parts[path], [parts[other] for other in paths if other != path]
        lengths = range(2 if path.name == "best" else 1, len(own))
        return str(Path(*own[-next((n for n in lengths if all(own[-n:] != other[-n:] for other in others)), 0) :]))

    return {path: name(path) for path in paths}
