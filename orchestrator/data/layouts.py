"""The subsets and splits of a folder that is laid out as data sets on the Hugging Face Hub are.

A folder declares them in its README or in `dataset_dict.json`, or else the names of its files show them.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from posixpath import basename, dirname, join, normpath
from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from orchestrator.errors import InputError
from orchestrator.storage.paths import StoragePath

ARROW = (".arrow",)
SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev"),
    "test": ("test", "testing", "eval", "evaluation"),
}
"""What each of our splits is called in other people's folders."""

Splits = dict[str, list[str]]
"""The names of each split's files."""

_SAVED_TO_DISK = ("dataset_info.json", "dataset_dict.json")
_SHARD = re.compile(r"[-_.]\d+-of-\d+.*")
_ABOUT_THE_DATA = re.compile(
    r"(?i)(readme|licen[cs]e|copying|notice|requirements)(\.\w+)?|(dataset_(infos?|dict)|state|config)\.json"
)


@dataclass(frozen=True)
class Listing:
    """The files below a folder, wherever it is."""

    names: Sequence[str]
    """Their paths below the folder, sorted."""
    fetch: Callable[[Sequence[str]], list[StoragePath]]
    """Makes some of them readable, which may take a download."""

    def text(self, name: str) -> str:
        file = self.fetch([name])[0]
        with file.filesystem.open_input_stream(file.path) as stream:
            return str(stream.read().decode("utf-8-sig", "replace"))

    def with_extensions(self, extensions: Collection[str]) -> list[str]:
        """The files to read. Arrow files count only where there are no others, of which they may be a cache."""
        names = [name for name in self.names if _extension(name) in extensions]
        # Beside other files, an archive tends to be the download that they were unpacked from.
        if not all(_is_archive(name) or is_about_the_data(name) for name in self.names):
            names = [name for name in names if not _is_archive(name)]
        shards = [name for name in names if _extension(name) in ARROW]
        saved = {dirname(name) for name in self.names if shards and basename(name) in _SAVED_TO_DISK}
        notes = {name for name in names if dirname(name) in saved and _extension(name) == ".txt"}
        return sorted(set(names) - notes - set(shards)) or self._saved_shards(shards)

    def data_files(self, extensions: Collection[str]) -> list[str]:
        """As `with_extensions`. For a task that reads JSON Lines, .json or else .txt files do where it finds none."""
        others = ([".json"], [".txt"]) if ".jsonl" in extensions else ()
        for wanted in (extensions, *others):
            if names := [name for name in self.with_extensions(wanted) if not is_about_the_data(name)]:
                return names
        return []

    def _saved_shards(self, names: list[str]) -> list[str]:
        """The Arrow files that `save_to_disk` lists, without what `map` or an earlier save has left beside them."""
        present, shards = set(self.names), []
        for folder, own in _grouped(names, dirname).items():
            if (state := join(folder, "state.json")) in present:
                with suppress(ValueError, KeyError, TypeError):  # another program's file
                    own = [join(folder, file["filename"]) for file in json.loads(self.text(state))["_data_files"]]
                if missing := [basename(name) for name in own if name not in present]:
                    raise InputError(f"{self.fetch([state])[0]} lists {missing[0]}, which is missing. Copy it again.")
            shards += own
        return sorted(shards)


class Label(NamedTuple):
    """What a file's path says of it."""

    subset: str
    split: str
    is_split: bool
    """False where `split` is only the name by which the file can be asked for."""


class Layout:
    """How a folder's files with these extensions divide into subsets and splits."""

    def __init__(self, listing: Listing, extensions: Collection[str]) -> None:
        self._listing, self._extensions = listing, extensions
        self.files = listing.data_files(extensions)

    @cached_property
    def declared(self) -> dict[str, Splits]:
        """The subsets that the folder declares and has files of."""
        if "dataset_dict.json" in self._listing.names:
            with suppress(ValueError, KeyError, TypeError):
                names = json.loads(self._listing.text("dataset_dict.json"))["splits"]
                splits = {name: own for name in names if (own := _below(self.files, name))}
                return {"default": splits} if splits else {}
        subsets = {}
        for config in self._configs:
            with suppress(KeyError, TypeError, re.error):
                if splits := self._declared_splits(config):
                    subsets[str(config.get("config_name", "default"))] = splits
        return subsets

    @property
    def default_subset(self) -> str | None:
        marked = [str(config.get("config_name")) for config in self._configs if config.get("default")]
        names = [name for name in (*marked, "default") if name in self.declared]
        return next(iter(names or (self.declared if len(self.declared) == 1 else ())), None)

    def labels(self, subset: str | None) -> dict[str, Label]:
        """The label of each file by its path alone: of all of them, or of those in a subset's own folder."""
        for folder in (subset, f"data/{subset}") if subset else ():
            if own := _below(self.files, folder):
                return {name: label_of(name.removeprefix(f"{folder}/")) for name in own}
        return {} if subset else {name: label_of(name) for name in self.files}

    def splits(self, subset: str | None) -> Splits:
        if self.declared:
            return self.declared.get(subset or self.default_subset or "", {})
        labels = self.labels(subset)
        return _grouped(labels, lambda name: labels[name].split)

    def files_of(self, subset: str | None, split: str | None) -> list[str]:
        splits = self.splits(subset)
        return sorted(splits.get(split, ()) if split else {name for names in splits.values() for name in names})

    @cached_property
    def _configs(self) -> list[dict[str, Any]]:
        """The `configs` block of the README's header."""
        text = self._listing.text("README.md") if "README.md" in self._listing.names else ""
        if header := re.match(r"\s*---[ \t]*\r?\n(.*?)\n---", text, re.DOTALL):
            with suppress(YAMLError, KeyError, TypeError, ValueError):
                return [dict(config) for config in YAML(typ="safe").load(header[1])["configs"]]
        return []

    def _declared_splits(self, config: dict[str, Any]) -> Splits:
        folder, given = str(config.get("data_dir") or "."), config.get("data_files")
        if given is None:
            labels = {name: label_of(name) for name in _below(self.files, folder)}
            named = [name for name, label in labels.items() if role_of(label.split) and label.is_split]
            return _grouped(named, lambda name: labels[name].split) or ({"train": list(labels)} if labels else {})
        if isinstance(given, list) and all(isinstance(entry, dict) for entry in given):
            given = {entry["split"]: entry["path"] for entry in given}
        splits = {}
        for split, patterns in (given if isinstance(given, dict) else {"train": given}).items():
            paths = [normpath(join(folder, one)) for one in ([patterns] if isinstance(patterns, str) else patterns)]
            matched = Listing(matching(self._listing.names, paths), self._listing.fetch)
            if names := matched.data_files(self._extensions):
                splits[str(split)] = names
        return splits


def label_of(name: str) -> Label:
    """The label that `sst2/train-00000-of-00002.parquet` or `data/test/a.jsonl` has."""
    *folders, file = name.split("/")
    parts = [*folders, re.sub(r"(?i)\.\w+(\.(gz|bz2|zst|lz4))?$", "", file)]
    stems = [re.sub(r"^\d+[-_. ]+|(?<=[^\d_. -])[-_. \d]+$", "", _SHARD.sub("", part)) for part in parts]
    place = next((place for place, stem in enumerate(stems) if role_of(stem)), None)
    if place is None and not _SHARD.search(file):
        return Label("", next((stem for stem in stems if stem != "data"), "data"), is_split=False)
    place = len(folders) if place is None else place
    return Label("/".join(folder for folder in folders[:place] if folder != "data"), stems[place], is_split=True)


def role_of(split: str) -> str | None:
    """Which of our splits one called `train_sft` or `wiki.valid` is, if it has the word for exactly one."""
    words = set(re.findall(r"[^\W\d_]+", split.lower()))
    roles = [role for role, own in SPLIT_WORDS.items() if words.intersection(own)]
    return roles[0] if len(roles) == 1 else None


def show_splits(labels: Collection[Label]) -> bool:
    """Whether these files are split, and do not just have such words in their names, as `blood_test.txt` does.

    Two names must differ in that word alone, or every file must have one beside a plain `train`.
    """
    roles = defaultdict(set)
    for split in {label.split for label in labels if label.is_split}:
        if role := role_of(split):
            rest = [word for word in re.findall(r"[^\W\d_]+", split.lower()) if word not in SPLIT_WORDS[role]]
            roles[tuple(rest)].add(role)
    has_twins = any(len(own) > 1 and ("train" in own or not rest) for rest, own in roles.items())
    strays = sum(not label.is_split for label in labels)
    has_held_out = any(own - {"train"} for own in roles.values())
    return 2 * strays <= len(labels) if has_twins else "train" in roles[()] and has_held_out and not strays


def matching(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    """The names that match a glob. Only `**` crosses a slash."""
    wildcards = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}

    def translated(part: re.Match[str]) -> str:
        is_set = len(text := part[0]) > 2 and text[0] == "["
        return wildcards.get(text) or (text.replace("[!", "[^") if is_set else re.escape(text))

    plain = set(patterns)
    globs = [re.sub(r"\*\*/|\*\*|\[[^]]+\]|.", translated, one) for one in plain if re.search(r"[*?[]", one)]
    pattern = re.compile("|".join(globs))
    return [name for name in names if name in plain or pattern.fullmatch(name)]


def _below(names: Iterable[str], folder: str) -> list[str]:
    prefix = f"{normpath(folder)}/".removeprefix("./")
    return [name for name in names if name.startswith(prefix)]


def _grouped(names: Iterable[str], key: Callable[[str], str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return dict(groups)


def _extension(name: str) -> str:
    return StoragePath(name).extension


def _is_archive(name: str) -> bool:
    return name.lower().endswith((".xz", ".zip"))


def is_about_the_data(name: str) -> bool:
    return _extension(name) in (".txt", ".json", ".md") and bool(_ABOUT_THE_DATA.fullmatch(basename(name)))
