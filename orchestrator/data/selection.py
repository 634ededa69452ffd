"""Choosing the commit, subset and split that each of a run's locations stands for.

A new run chooses once, and stores its choices. So its workers and resumes need neither the files nor the network to
know them, and a run from before they were stored goes on with all the files that it started with.
"""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from posixpath import splitext

from pydantic import BaseModel

from orchestrator.config.data import DataConfig
from orchestrator.config.sources import Source
from orchestrator.data.files import hub_files, listing_at, part_of, reading
from orchestrator.data.hub import HubLocation, is_on_hub
from orchestrator.data.layouts import SPLIT_WORDS, Layout, Splits, role_of, show_splits
from orchestrator.data.splits import HELD_OUT, locations_of, sources_by_key, split_of
from orchestrator.errors import InputError, did_you_mean
from orchestrator.formatting import abbreviated_list, byte_size, counted
from orchestrator.storage.buckets import is_uri
from orchestrator.storage.paths import StoragePath

_MAX_BYTES_FOR_A_PLAN = 1 << 30


class Choice(BaseModel, frozen=True):
    """What is read of one location. None stands for no such thing."""

    commit: str | None = None
    subset: str | None = None
    split: str | None = None

    def applied_to(self, location: str) -> str:
        """The location as `find_files` takes it."""
        pinned = str(replace(HubLocation.of(location), revision=self.commit)) if self.commit else location
        return part_of(pinned, self.subset, self.split)


class Selection(BaseModel):
    """A run's choices, by the keys of `locations_of`."""

    format_version: int = 1
    choices: dict[str, Choice] = {}
    commits: dict[str, str] = {}
    """The commit of each `repository@revision`."""
    description: list[str] = []
    warnings: list[str] = []

    def applied_to(self, data: DataConfig) -> DataConfig:
        """The section that a task is given, whose locations stand for the chosen files alone."""
        at = {key: self.choices.get(key, Choice()).applied_to(place) for key, place in locations_of(data).items()}
        changes: dict[str, object] = {key: place for key, place in at.items() if key == split_of(key)}
        if sources := sources_by_key(data):
            changes["train"] = [one.model_copy(update={"path": at[key]}) for key, one in sources.items()]
        return data.model_copy(update=changes)


def select(
    data: DataConfig, extensions: Collection[str], commits: Mapping[str, str] | None = None, estimate: bool = False
) -> Selection:
    """Choose for a new run. `commits` has those that are pinned already, as by a search's first trial."""
    selector = _Selector(extensions, Selection(commits=dict(commits or {})), estimate)
    sources = sources_by_key(data)
    for key, location in locations_of(data).items():
        role, source = split_of(key), sources.get(key)
        source = source or Source(path=location)
        split = source.split or getattr(data.splits, role)
        setting = f"the split of the source {source.name}" if source.name else f"data.splits.{role}"
        request = _Request(location, f"data.{key}", role, source.subset, data.subset, split, setting)
        try:
            selector.selection.choices[key] = selector.choose(request)
        except InputError as error:
            raise InputError(f"data.{role}: {error}", key=f"data.{role}") from None
    if data.subset and data.subset not in {choice.subset for choice in selector.selection.choices.values()}:
        found = abbreviated_list(selector.subsets_seen) or "none"
        message = f"data.subset: the data has no subset {data.subset}. It has {found}."
        raise InputError(message + did_you_mean(data.subset, selector.subsets_seen), key="data.subset")
    return selector.selection


def select_for_evaluation(location: str, subset: str | None, extensions: Collection[str]) -> tuple[str, list[str]]:
    """What to read of a location that was given to a command, and sentences that say so."""
    selector = _Selector(extensions, Selection(), estimate=False)
    choice = selector.choose(_Request(location, "--data", "test", None, subset, None, None))
    return choice.applied_to(location), selector.selection.description


@dataclass(frozen=True)
class _Request:
    location: str
    name: str
    role: str
    """Our split that the location is given for."""
    subset: str | None
    usual_subset: str | None
    """`data.subset`, which a location without subsets ignores."""
    split: str | None
    setting: str | None
    """Where the user can name a split."""

    def advice(self, example: str) -> str:
        named = f"Name one in {self.setting}, as in {example}, or give" if self.setting else "Give"
        return f"{named} the files themselves, with a glob."


@dataclass
class _Selector:
    extensions: Collection[str]
    selection: Selection
    estimate: bool
    subsets_seen: dict[str, None] = field(default_factory=dict)

    def choose(self, request: _Request) -> Choice:
        choice = Choice(commit=self._commit(request.location) if is_on_hub(request.location) else None)
        with reading(request.location):
            location = choice.applied_to(request.location)
            if (listing := listing_at(location) if self._may_hold_data(location) else None) is not None:
                choice = choice.model_copy(update=self._part(request, Layout(listing, self.extensions)))
            elif (request.subset or request.split) and (
                is_uri(location) or os.path.lexists(location) or "*" in location
            ):
                raise InputError(
                    f"{location} is no folder of data files, so it has no {request.subset or request.split}."
                )
            if choice.commit:
                self._check_download(request, choice.applied_to(request.location))
        return choice

    def _may_hold_data(self, location: str) -> bool:
        """False for a folder of images, whose list of files would take much memory."""
        if is_uri(location) or ".jsonl" in self.extensions:
            return True
        names = (name for _, _, names in os.walk(location) for name in names)
        return any(StoragePath(name).extension in self.extensions for name in names)

    def _commit(self, location: str) -> str:
        given, commits = HubLocation.of(location), self.selection.commits
        if (name := f"{given.repo}@{given.revision}") not in commits:
            commits[name] = given.pinned().revision
        sentence = f"{given.repo} is read at commit {commits[name][:8]}."
        self.selection.description += [] if sentence in self.selection.description else [sentence]
        return commits[name]

    def _check_download(self, request: _Request, location: str) -> None:
        hub, names = hub_files(location, self.extensions)
        if not hub.is_listed:
            self.selection.warnings.append(
                f"The Hub could not be asked which files {hub.repo} has, so {request.name} takes the "
                f"{counted(len(names), 'file')} in its cache. Run `orchestrator prepare` with a network to be sure."
            )
        if self.estimate and (size := hub.missing_bytes(names)) > _MAX_BYTES_FOR_A_PLAN:
            raise InputError(
                f"a plan would have to download {byte_size(size)} of {hub.repo}. Run `orchestrator prepare` first, or "
                "name fewer files."
            )

    def _part(self, request: _Request, layout: Layout) -> dict[str, str | None]:
        """Choose the subset and the split of a folder, as the fields of a `Choice`."""
        subsets = list(layout.declared) or sorted({label.subset for label in layout.labels(None).values()} - {""})
        self.subsets_seen |= dict.fromkeys(subsets)
        subset = request.subset or request.usual_subset
        if subset and not layout.splits(subset):
            if request.subset or len(subsets) > 1:
                found = f"It has {abbreviated_list(subsets) or 'none'}.{did_you_mean(subset, subsets)}"
                raise InputError(f"{request.location} has no subset {subset}. {found}")
            subset = None
        if not (request.split or self._has_splits(request, layout, subset)):
            self._warn_of_all_files(request, layout, subset)
            self._describe(request, layout, subset, None, subsets)
            return {"subset": subset}
        if len(subsets) > 1 and not (subset := subset or layout.default_subset):
            where = "Name one in data.subset, or in a source's subset" if request.setting else "Give one's files"
            raise InputError(f"{request.location} has the subsets {abbreviated_list(subsets)}. {where}.")
        if not layout.declared:
            _check_unambiguous(request, layout, subset)
        split = _choose_split(request, splits := layout.splits(subset))
        _check_one_format(request, splits[split])
        self._describe(request, layout, subset, split, subsets)
        return {"subset": subset, "split": split}

    def _has_splits(self, request: _Request, layout: Layout, subset: str | None) -> bool:
        if not layout.declared:
            return show_splits(layout.labels(subset).values())
        # Where nothing is held out, a folder on a disk gives all its files, as it always has.
        is_held_out = any(role_of(split) != "train" for splits in layout.declared.values() for split in splits)
        return is_held_out or bool(subset) or is_on_hub(request.location)

    def _warn_of_all_files(self, request: _Request, layout: Layout, subset: str | None) -> None:
        if request.role != "train":
            return
        labels = layout.labels(subset)
        roles = {name: role_of(label.split) for name, label in labels.items() if label.is_split}
        held_out = [
            name
            for name, role in roles.items()
            if role in HELD_OUT and ("train" in roles.values() or labels[name].split.lower() in SPLIT_WORDS[str(role)])
        ]
        if len(layout.declared) > 1:
            names = abbreviated_list(layout.declared)
            warning = f"takes all the subsets of {request.location}: {names}. To take one, set data.subset."
        elif held_out and len(held_out) < len(labels):
            warning = (
                f"takes all of {request.location}, also {held_out[0]}. If that is held out, give a glob without it."
            )
        else:
            return
        self.selection.warnings.append(f"{request.name} {warning}")

    def _describe(
        self, request: _Request, layout: Layout, subset: str | None, split: str | None, subsets: list[str]
    ) -> None:
        if not (subset or split):
            return
        taken = " of ".join(f"the {kind} {name}" for kind, name in (("split", split), ("subset", subset)) if name)
        others = {
            "splits": [name for name in layout.splits(subset) if split not in (None, name)],
            "subsets": [name for name in subsets if subset not in (None, name)],
        }
        left = "; ".join(f"other {kind}: {abbreviated_list(names)}" for kind, names in others.items() if names)
        files = counted(len(layout.files_of(subset, split)), "file")
        self.selection.description.append(
            f"{request.name} takes {taken}, {files}{f' (it leaves out the {left})' if left else ''}."
        )


def _check_unambiguous(request: _Request, layout: Layout, subset: str | None) -> None:
    labels = layout.labels(subset)
    if len(folders := {label.subset or "." for label in labels.values() if role_of(label.split)}) > 1:
        raise InputError(f"{request.location} has splits in {abbreviated_list(sorted(folders))}. Give one folder.")
    strays = [name for name, label in labels.items() if not label.is_split]
    if strays and not request.split:
        raise InputError(
            f"{request.location} is divided into splits, but {abbreviated_list(strays, 3)} belong(s) to none. "
            f"{request.advice(_candidates(request.role, layout.splits(subset), or_all=True)[0])} "
            f"To take every file, give {request.location}/**."
        )


def _candidates(role: str, splits: Splits, or_all: bool = False) -> list[str]:
    """The splits that may be meant for one of ours. Only a plain name is preferred to the others."""
    plain = [name for name in splits if name.lower() in SPLIT_WORDS[role]]
    evaluation = [name for name in splits if role == "validation" and name.lower() in ("eval", "evaluation")]
    return plain or [name for name in splits if role_of(name) == role] or evaluation or list(splits if or_all else ())


def _choose_split(request: _Request, splits: Splits) -> str:
    found = abbreviated_list(splits) or "none"
    if request.split:
        if request.split not in splits:
            hint = did_you_mean(request.split, splits)
            raise InputError(f"{request.location} has no split {request.split}. It has {found}.{hint}")
        return request.split
    names = _candidates(request.role, splits) or ([] if request.setting else _candidates("validation", splits))
    if len(names) != 1:
        problem = f"several splits for {request.role}" if names else f"no {request.role} split"
        example = (names or [name for name in splits if role_of(name) != "train"] or list(splits))[0]
        raise InputError(f"{request.location} has {problem}. It has {found}. {request.advice(example)}")
    return names[0]


def _check_one_format(request: _Request, names: list[str]) -> None:
    first: dict[str, str] = {}
    for name in names:
        stem = splitext(splitext(name)[0] if StoragePath(name).codec else name)[0]
        if first.setdefault(stem, name) != name:
            raise InputError(
                f"{request.location} holds both {first[stem]} and {name}, which may be the same rows twice. "
                "Choose one format with a glob."
            )
