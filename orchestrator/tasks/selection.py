"""The commits, subsets and splits that a run of a built-in task reads, which it stores with its data state."""

import pkgutil
from collections.abc import Collection, Mapping
from contextlib import suppress

from orchestrator.config.schema import Config
from orchestrator.data.progress import log
from orchestrator.data.selection import Selection, select, select_for_evaluation
from orchestrator.errors import InputError
from orchestrator.registry import task_spec
from orchestrator.tasks.builtin import DataState, check_readable

_KEY = "selection"


def selection_for(
    config: Config, data_state: DataState | None, commits: Mapping[str, str] | None, estimate: bool
) -> Selection:
    if data_state or not config.task.is_built_in:
        return stored_selection(data_state)
    return select(config.data, extensions_of(config), commits, estimate)


def stored_selection(data_state: DataState | None) -> Selection:
    """A run from before this was stored reads all the files of its locations."""
    if stored := (data_state or {}).get(_KEY):
        check_readable(stored, Selection().format_version)
    return Selection(**stored or {})


def as_data_state(selection: Selection) -> DataState:
    return {_KEY: selection.model_dump()} if selection.choices else {}


def selection_warnings(selection: Selection, config: Config) -> list[str]:
    if selection.choices or not config.task.is_built_in:
        return selection.warnings
    with suppress(InputError):  # a new run would be refused, but this one may go on
        if any(choice.split for choice in select(config.data, extensions_of(config)).choices.values()):
            return [
                "This run continues with all the files of its folders, held-out splits too, as it began. "
                "With --restart, each setting takes its own split."
            ]
    return []


def location_to_evaluate(location: str, config: Config) -> str:
    """The part of a location that `evaluate --data` reads."""
    if not config.task.is_built_in:
        return location
    chosen, sentences = select_for_evaluation(location, config.data.subset, extensions_of(config))
    for sentence in sentences:
        log(sentence)
    return chosen


def extensions_of(config: Config) -> Collection[str]:
    """Those that a built-in task reads in a folder."""
    spec = task_spec(config.task.name)
    assert spec is not None
    return tuple(pkgutil.resolve_name(spec.extensions))
