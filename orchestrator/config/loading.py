"""Loading a file or dict, with `key.path=value` overrides, as a checked `Config` whose paths are absolute."""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from pathlib import Path, PurePath
from typing import Any

from pydantic import ValidationError
from ruamel.yaml.error import YAMLError

from orchestrator.config.placeholders import describe_placeholder, find_placeholders
from orchestrator.config.problems import describe_problems
from orchestrator.config.relocation import relocate, stored_configs
from orchestrator.config.schema import Config
from orchestrator.config.sources import map_locations
from orchestrator.config.tune import searched_setting
from orchestrator.config.yaml_io import (
    Document,
    UnusableYaml,
    check_size,
    is_list,
    parse_yaml,
    read_document,
    stays_text,
)
from orchestrator.errors import InputError
from orchestrator.storage.buckets import check_no_credentials, is_uri
from orchestrator.storage.paths import StoragePath

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]
Overrides = Iterable[str] | Mapping[str, Any]

DATA_PATH_KEYS = ("data.train", "data.validation", "data.test")
CLASS_KEYS = ("task.name", "optimizer.name")
PRETRAINED_KEYS = ("task.options.model", "task.options.tokenizer")
"""Options of built-in tasks that hold a name or a folder."""

_PRETRAINED_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")
_PATH_KEYS = (*DATA_PATH_KEYS, "data.cache", "output", "task.import_from", "task.init_from", "tune.start_from")
_FOLLOWING_A_RUN = (*_PATH_KEYS, *CLASS_KEYS, *PRETRAINED_KEYS)
_SECTIONS = [name for name in Config.model_fields if name != "output"]
_MAX_KEY_SHOWN = 80


@dataclass(frozen=True)
class Origins:
    """Where each setting was given, for messages and for relative paths."""

    path: Path | None
    lines: Mapping[str, int]
    overridden: tuple[str, ...]
    uri: str | None = None
    """The file's URI if it lies in a bucket, where it has no folder for relative paths to start from."""
    warnings: tuple[str, ...] = ()
    """What the user must know of a stored config that is not where it was written."""

    def place(self, key: str) -> str:
        """The start of a message about the key: its file and line, or "override"."""
        if self.is_overridden(key):
            return "override"
        line = self.line(key)
        return f"{self.uri or self.path or 'config'}" + (f":{line}" if line else "")

    def line(self, key: str) -> int:
        """The key's line, or else its nearest section's, or else 0."""
        while key and key not in self.lines:
            key = key.rpartition(".")[0]
        return self.lines.get(key, 0)

    def folder(self, key: str) -> Path:
        """The folder that a relative path in this setting starts from."""
        return Path.cwd() if self.path is None or self.uri or self.is_overridden(key) else self.path.resolve().parent

    def is_overridden(self, key: str) -> bool:
        return any(
            f"{key}.".startswith(f"{given}.") or (given.startswith(f"{key}.") and key not in self.lines)
            for given in self.overridden
        )


@contextmanager
def loaded(
    source: ConfigSource, overrides: Overrides | None = None, log: Callable[[str], object] | None = None
) -> Iterator[Config]:
    """Yield the config, and put the file and line before any later error about one of its settings."""
    config, origins = load_config(source, overrides)
    for warning in origins.warnings:
        (log or partial(print, file=sys.stderr))(f"Warning: {warning}")
    try:
        yield config
    except InputError as error:
        if error.key is None:
            raise
        raise InputError(f"{origins.place(error.key)}: {error}") from error.__cause__


def load_config(
    source: ConfigSource, overrides: Overrides | None = None, *, as_written: bool = False
) -> tuple[Config, Origins]:
    """Read and check a config. One `InputError` lists every problem found.

    A stored config follows its folder to a new place. `as_written` takes a file of ours with its paths as they are.
    """
    if isinstance(source, Mapping):
        path, document = None, Document(plain_values(source))
    else:
        path = StoragePath.from_user(source, "CONFIG")
        if path.name.startswith("--"):
            raise InputError(f"There is no option {path}. --help lists the options.")
        document = _read(path)
    changes = parse_overrides(overrides or ())
    uri = str(path) if path and path.bucket else None
    origins = Origins(Path(str(path)) if path else None, document.lines, tuple(changes), uri)
    values = document.values
    for key, text in document.texts.items():
        values = with_override(values, key, text)
    if path and not as_written:
        relocation = relocate(path, replace(document, values=values), _FOLLOWING_A_RUN)
        values, origins = relocation.values, replace(origins, warnings=relocation.warnings(origins.is_overridden))
    values = {"output": f"runs/{PurePath(path.name).stem if path else 'run'}", **values}
    for key, value in changes.items():
        values = with_override(values, key, value)
    values |= {name: {} for name in _SECTIONS if values.get(name) is None}

    problems = [
        (line, f"{path}:{line}: {key} is given twice, first on line {document.lines[key]}. Keep one.")
        for key, line in document.repeats
    ]
    _refuse_credentials(values := _as_stored(values), origins)
    found = {} if as_written else _unfilled(values, origins)
    try:
        config = Config.model_validate(values)
    except ValidationError as error:
        task_name = str(values["task"].get("name")).lower() if isinstance(values["task"], Mapping) else ""
        found = dict(describe_problems(error, task_name)) | found
    problems += [(origins.line(key), f"{origins.place(key)}: {text}") for key, text in found.items()]
    if problems:
        raise InputError("\n".join(text for _, text in sorted(problems)))
    _refuse_uris(config, origins)
    return _with_absolute_paths(config, origins), origins


def parse_overrides(overrides: Overrides) -> dict[str, Any]:
    """Map each dotted key to its value. The text after `=` is read as YAML."""
    parsed = plain_values(overrides) if isinstance(overrides, Mapping) else _parse_texts(overrides)
    for key, value in parsed.items():
        check_size(value, f"The override {key[:_MAX_KEY_SHOWN]}", depth=key.count(".") + 1)
    return parsed


def plain_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """A mapping of any class as a dict, once it is known that all of it can be read."""
    if not isinstance(values, dict):
        check_size(values, "The config")
    return dict(values)


def with_override(values: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    """A copy of `values` with one dotted key set."""
    name, _, rest = key.partition(".")
    if not rest:
        return {**values, name: value}
    section = values.get(name)
    return {**values, name: with_override(dict(section) if isinstance(section, Mapping) else {}, rest, value)}


def replace_settings(config: Config, changes: Mapping[str, Any]) -> Config:
    """A checked copy of `config` with these dotted keys set."""
    values = config.model_dump()
    for key, value in changes.items():
        values = with_override(values, key, value)
    return Config.model_validate(values)


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Map each dotted key to its value."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {f"{prefix}{name}": value}
    return flat


def source_folders(config: Config) -> list[Path]:
    """The folders of the user's modules: that of each named file, and `task.import_from`."""
    sources = [name.rpartition(":")[0] for name in (config.task.name, config.optimizer.name)]
    folders = [Path(source).parent for source in sources if source.endswith(".py")]
    return [*folders, Path(config.task.import_from)] if config.task.import_from else folders


def _parse_texts(overrides: Iterable[str]) -> dict[str, Any]:
    parsed: dict[str, Any] = {}
    for override in [overrides] if isinstance(overrides, str) else overrides:
        key, equals, text = (part.strip() for part in override.partition("="))
        if key.startswith("-"):
            raise InputError(
                f"There is no option {key}. Settings follow the config without dashes, as in resources.workers=2; "
                "--help lists the options."
            )
        if not (key and equals):
            raise InputError(
                f"{override!r} is not an override. Write key.path=value, and quote a value with "
                'spaces, as in training.duration="5 epochs".'
            )
        parsed.pop(key, None)  # the last one wins, also over a section given in between
        check_size(text, f"The override {key[:_MAX_KEY_SHOWN]}")
        parsed[key] = _parse_value(key, text, override)
    return parsed


def _parse_value(key: str, text: str, override: str) -> Any:
    is_structured, is_text = text.startswith(("[", "{", '"', "'")), stays_text(key, text)
    try:
        value = parse_yaml(text)
    except UnusableYaml as error:
        if is_structured:
            raise InputError(f"override: {key[:_MAX_KEY_SHOWN]}: {error}") from None
        return text
    except (YAMLError, ValueError, KeyError):
        if is_structured:
            raise InputError(f"{override!r}: a bracket or quote is not closed.") from None
        return text
    # A bare path or name stays as typed, though YAML would see a comment, an alias or a mapping in it.
    is_plain = (isinstance(value, bool | int | float) and not is_text) or text.lower() in ("", "null", "~")
    return value if is_structured or (is_plain and "#" not in text) else text


def _read(path: StoragePath) -> Document:
    try:
        with path.local_copy() as file:
            return read_document(file, str(path))
    except FileNotFoundError:
        raise InputError(f"{path}: cannot read the config: No such file.") from None


def _refuse_credentials(values: Any, origins: Origins, key: str = "") -> None:
    """Refuse a URI with credentials. This comes before any other check, whose message might quote the value."""
    if isinstance(values, str):
        try:
            check_no_credentials(values)
        except InputError as error:
            raise InputError(f"{origins.place(key)}: {key}: {error}") from None
    elif isinstance(values, Mapping):
        for name, value in values.items():
            _refuse_credentials(value, origins, f"{key}.{name}".lstrip("."))
    elif isinstance(values, list):
        for value in values:
            _refuse_credentials(value, origins, key)


def _unfilled(values: dict[str, Any], origins: Origins) -> dict[str, str]:
    """A message for each setting with a placeholder, unless a path of that name exists or the stored run has it too."""

    def exists(key: str, found: re.Match[str]) -> bool:
        up_to_it = found.string[: found.end()] + found.string[found.end() :].partition("/")[0].partition(":")[0]
        return searched_setting(key) in _FOLLOWING_A_RUN and os.path.lexists(_joined(origins.folder(key), up_to_it))

    placeholders = [pair for pair in find_placeholders(values, _FOLLOWING_A_RUN) if not exists(*pair)]
    stored: list[Any] = []
    if placeholders and isinstance(values["output"], str):
        with suppress(InputError):  # a URI whose fault is reported with the other problems
            output = StoragePath.of(_joined(origins.folder("output"), values["output"]))
            folders = [output, output.parent] if output.name == "best" else [output]
            stored = [document.values for folder in folders for document in stored_configs(folder)]
    known = {found[0] for _, found in find_placeholders(stored, _FOLLOWING_A_RUN)}
    return {key: describe_placeholder(key, found[0]) for key, found in placeholders if found[0] not in known}


def _refuse_uris(config: Config, origins: Origins) -> None:
    given = flatten(config.model_dump())
    for key in ("data.cache", "task.import_from", *(PRETRAINED_KEYS if config.task.is_built_in else ())):
        if is_uri(str(given.get(key))):
            raise InputError(f"{origins.place(key)}: {key} cannot be a URI. Give a folder on each node's disk.")


def _as_stored(value: Any) -> Any:
    """The value as a stored config will give it back, so that a resume sees what the first start saw."""
    if isinstance(value, Mapping):
        return {_as_stored(key): _as_stored(member) for key, member in value.items()}
    if is_list(value):
        return [_as_stored(member) for member in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, os.PathLike | date):
        return str(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise InputError(f"A config holds only numbers, text, lists and mappings, so it cannot store {value!r}.")


def _with_absolute_paths(config: Config, origins: Origins) -> Config:
    def absolute(key: str, value: Any, folder: Path) -> Any:
        if key in DATA_PATH_KEYS:
            return map_locations(value, partial(_joined, folder))
        if not isinstance(value, str):
            return value
        if key in CLASS_KEYS:
            module, _, name = value.rpartition(":")
            return f"{_joined(folder, module)}:{name}" if module.endswith(".py") else value
        path = _joined(folder, value)
        if key in PRETRAINED_KEYS and config.task.is_built_in:
            is_folder = value[:1] in ".~" or any(Path(path, name).exists() for name in _PRETRAINED_FILES)
            return path if is_folder else value
        return path if key in _PATH_KEYS else value

    given = flatten(config.model_dump())
    keys = [key for key in _FOLLOWING_A_RUN if key in given]
    paths = {key: absolute(key, given[key], origins.folder(key)) for key in keys}
    paths["tune.space"] = {
        key: {
            kind: [absolute(key, value, origins.folder(f"tune.space.{key}")) for value in values]
            if kind != "whole"
            else values
            for kind, values in ranges.items()
        }
        for key, ranges in config.tune.space.items()
    }
    paths["tune.repeat"] = {
        key: [absolute(key, value, origins.folder(f"tune.repeat.{key}")) for value in values]
        for key, values in config.tune.repeat.items()
    }
    for key in CLASS_KEYS:
        module = given[key].rpartition(":")[0]
        if module and not module.endswith(".py") and (folder := _folder_holding(module, origins)):
            paths["task.import_from"] = paths["task.import_from"] or str(folder)
    return replace_settings(config, paths)


def _joined(folder: Path, text: str) -> str:
    return text if is_uri(text) else os.path.normpath(folder / os.path.expanduser(text))  # noqa: PTH111


def _folder_holding(module: str, origins: Origins) -> Path | None:
    """The config's folder or the current one, if the module lies there rather than being installed."""
    folders = [origins.path.resolve().parent] if origins.path and not origins.uri else []
    for folder in (*folders, Path.cwd()):
        path = folder.joinpath(*module.split("."))
        if path.with_suffix(".py").is_file() or (path / "__init__.py").is_file():
            return folder
    return None
