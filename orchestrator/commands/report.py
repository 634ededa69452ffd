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

Given = str | os.PathLike[str]

_HEAD_BYTES = 500


def report(given: Sequence[Given], out: Given | None = None) -> StoragePath:
    if not given:
        raise InputError("Give the folder of at least one run or search.")
    places = [_checked(_located(one, "RUN")) for one in given]
    target = _own_page(places[0] / "report.html") if out is None else _page_named(out)
    searches = [search for search in map(SearchFolder, dict.fromkeys(places)) if search.is_search]
    with_best = dict.fromkeys([*places, *(search.best_run for search in searches)])
    runs = [run for run in map(RunFolder, with_best) if run.is_run]
    names = _names([*dict.fromkeys([*places, *(run.path for run in runs)])])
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


def _located(given: Given, name: str) -> StoragePath:
    place = StoragePath.from_user(given, name)
    return StoragePath.of(os.path.normpath(place.absolute().path)) if place.local else place


def _is_reportable(place: StoragePath) -> bool:
    return RunFolder(place).is_run or SearchFolder(place).is_search


def _checked(place: StoragePath) -> StoragePath:
    if _is_reportable(place):
        return place
    if not place.exists():
        raise InputError(f"{place} does not exist. Give the folder that a config's output names.")
    if is_locked(place) or is_locked(SearchFolder(place).path):
        raise InputError(f"{place} is still being prepared. Try again once its command has printed its plan.")
    near = next(filter(_is_reportable, [place.parent, *place.children()]), None)
    advice = f"Did you mean {near}?" if near else "Give the folder that a config's output names."
    raise InputError(f"{place} is not the folder of a run or a search. {advice}")


def _own_page(target: StoragePath) -> StoragePath:
    if target.is_file():
        with target.open() as file:
            if SIGNATURE.encode() not in file.read(_HEAD_BYTES):
                raise InputError(f"{target} is not a report of ours, so it stays. Give another place with --out.")
    return target


def _page_named(out: Given) -> StoragePath:
    """The ending also keeps a slip from replacing a run's own files."""
    if not (target := _located(out, "--out")).name.lower().endswith((".html", ".htm")):
        raise InputError(f"--out: {target} does not end in .html. Give a file's name, such as report.html.")
    return target


def _names(places: Sequence[StoragePath]) -> dict[StoragePath, str]:
    """The shortest end of each path that tells it from the others. A search's `best` is no name by itself."""
    parts = {place: Path(place.path).parts for place in places}

    def name(place: StoragePath) -> str:
        own, others = parts[place], [parts[other] for other in places if other != place]
        lengths = range(1 + (place.name == "best"), len(own))
        return str(Path(*own[-next((n for n in lengths if all(own[-n:] != other[-n:] for other in others)), 0) :]))

    return {place: name(place) for place in places}
