"""`init`: a folder with a commented config that runs at once."""

import io
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.representer import RoundTripRepresenter, SafeRepresenter
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from orchestrator.config.json_schema import json_schema_text
from orchestrator.config.loading import flatten, load_config, with_override
from orchestrator.config.schema import Config
from orchestrator.config.sources import map_locations
from orchestrator.errors import Fix, InputError
from orchestrator.registry import task_spec
from orchestrator.reporting.data_summary import SUMMARY_FILE, summary_text
from orchestrator.storage.buckets import is_uri
from orchestrator.tasks.starter import InitRequest, Settings, Starter, own_task_starter

CONFIG_FILE = "config.yaml"
SCHEMA_FILE = "config.schema.json"

_HEADER = f"""\
# yaml-language-server: $schema={SCHEMA_FILE}
#
#     orchestrator run config.yaml                         trains, or resumes
#     orchestrator plan config.yaml resources.workers=8    says what would happen; any setting can follow like this
"""
_COMMENT_COLUMN = 30
_FLAGS = {"data.train": "--data", "data.target": "--target"}
_FIX_COMMENTS = {
    "data.columns": "the file has no header; rename these, and the target, as you like",
    "data.sheet": "the workbook has several tables",
    "data.unlabelled": "rows without a target are left out; or refuse",
}
_ANOTHER_SETTING = re.compile(r"\b(data\.(?!train|target)|task\.options\.)\w+")


@dataclass(frozen=True)
class Project:
    config: Config
    """The config as it is read back from the folder."""
    files: list[str]
    findings: list[str]
    """How the user's data was read, and what to look at."""


def init(folder: Path, task: str, given: Mapping[str, Any]) -> Project:
    """Write a project, or nothing on an error. `given` has dotted keys, and paths from the current folder."""
    if any(os.path.lexists(path) and not path.is_dir() for path in (folder, *folder.parents)):
        raise InputError(f"{folder} cannot be a folder, as a file is in the way. Choose another name.")
    if os.path.lexists(folder / CONFIG_FILE):
        raise _exists_error(folder / CONFIG_FILE)
    request = InitRequest(flatten(given))
    if "task.name" in request.given:
        raise InputError("Choose the task with --task, not with task.name.")
    if "data.target" in request.given and not request.has_data:
        raise InputError("--target names a column of your own data, so it needs --data.")
    if (make_starter := spec.starter if (spec := task_spec(task)) else own_task_starter) is None:
        raise InputError(f"init has no first config for the {task} task. Write one, or choose another --task.")
    starter = make_starter(request)
    settings, findings = starter.sized(starter.sample_examples or 1) | starter.settings, list[str]()
    config = _checked(settings, given)
    if config.data.validation is None:
        settings.pop("evaluation.early_stopping.patience", None)  # it would have nothing to watch
        config = _checked(settings, given)
    if request.has_data:
        fixes, from_data, findings = _read_with_fixes(starter, settings, given)
        settings |= {key: (value, _FIX_COMMENTS.get(key, "")) for key, value in fixes.items() if key not in settings}
        settings, given = settings | from_data, {**given, **fixes}

    resolved = flatten(config.model_dump(mode="json"))
    paths: dict[str, Any] = {
        key: _relative_to(folder, resolved[key])
        for key in request.given
        if _is_resolved(request.given[key], resolved.get(key))
    }
    if isinstance(resolved["data.train"], list):
        sources = [{name: value for name, value in one.items() if value} for one in resolved["data.train"]]
        paths["data.train"] = map_locations(sources, lambda path: path if is_uri(path) else _relative_to(folder, path))
    comments = {key: comment for key, (_, comment) in settings.items()}
    files = ({SUMMARY_FILE: summary_text(findings)} if request.has_data else starter.files()) | {
        SCHEMA_FILE: json_schema_text().encode(),
        CONFIG_FILE: commented_yaml(_nested(settings, {**given, **paths}), comments).encode(),  # last: it says "done"
    }
    _write(folder, files)
    return Project(load_config(folder / CONFIG_FILE)[0], sorted({name.partition("/")[0] for name in files}), findings)


def _nested(settings: Settings, given: Mapping[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = dict.fromkeys(Config.model_fields)
    ours = {key: value for key, (value, _) in settings.items()}
    if "training.per_worker_batch_size" in flatten(given):
        ours.pop("training.global_batch_size", None)
    for key, value in (*ours.items(), *given.items()):
        values = with_override(values, key, value)
    return {name: section for name, section in values.items() if section is not None}


def _checked(settings: Settings, given: Mapping[str, Any]) -> Config:
    return load_config(_nested(settings, given), given)[0]


def _read_with_fixes(
    starter: Starter, settings: Settings, given: Mapping[str, Any]
) -> tuple[dict[str, Any], Settings, list[str]]:
    """Read the data again with each fix that an error offers. Return the fixes, other settings, and lines to show."""
    fixes: dict[str, Any] = {}
    notes: list[str] = []
    while True:
        try:
            from_data, findings, suggested = _settings_from_data(starter, _checked(settings, {**given, **fixes}))
        except InputError as error:
            if error.fix is None or not _may_apply(error.fix, fixes, flatten(given)):
                raise _for_the_command_line(error, notes) from None
            fixes |= error.fix.settings
            notes += [f"Note: {line}" for line in error.fix.note.splitlines()]
        else:
            break
    if suggested:
        with suppress(InputError):  # as where it would leave no column
            more = fixes | suggested.settings
            from_data, findings, _ = _settings_from_data(starter, _checked(settings, {**given, **more}))
            fixes, notes = more, [*notes, f"Note: {suggested.note}"]
    return fixes, from_data, [*findings, *notes]


def _may_apply(fix: Fix, applied: Mapping[str, Any], given: Mapping[str, Any]) -> bool:
    """Whether a fix is new, and overrules nothing that the user has set. A list only grows."""
    overrules = any(key in given and not isinstance(value, list) for key, value in fix.settings.items())
    return not overrules and any(key not in applied for key in fix.settings)


def _for_the_command_line(error: InputError, notes: list[str]) -> InputError:
    flag = f"{_FLAGS[error.key]}: " if error.key in _FLAGS else ""
    # The setting that would fix the error is often not its `key`, and only the message names it.
    named = _ANOTHER_SETTING.search(str(error))
    hint = [f"A setting goes at the end of the command, as in {named[0]}=VALUE."] if named else []
    return InputError("\n".join([f"{flag}{error}", *notes, *hint]))


def _settings_from_data(starter: Starter, config: Config) -> tuple[Settings, list[str], Fix | None]:
    """Read the user's data as `plan` does. Return the settings that suit it, lines that describe it, and any advice."""
    from orchestrator.data.seeding import preserve_rng_state
    from orchestrator.planning.task_info import inspect_task, load_new_task
    from orchestrator.tasks.builtin import BuiltInTask

    with preserve_rng_state():
        info = inspect_task(loaded := load_new_task(config, estimate=True), config)
    settings = starter.sized(info.sizes["train"])
    assert isinstance(loaded.task, BuiltInTask)
    metrics = ["val_loss", *(f"val_{name}" for name in loaded.task.metric_names())]
    monitor = "val_rmse" if "val_rmse" in metrics else "val_loss"  # the same order, in the target's own units
    others = ", ".join(name for name in metrics if name != monitor)
    settings["evaluation.monitor"] = (monitor, f"the weights that do best on this are kept; or {others}")
    lines = [*info.description, *(f"Warning: {warning}" for warning in info.warnings)]
    return settings, lines, loaded.task.suggested_fix()


def _is_resolved(typed: Any, resolved: Any) -> bool:
    """Whether this is a path that was typed from the current folder."""
    return isinstance(resolved, str) and resolved.startswith("/") and not str(typed).startswith("/")


def _relative_to(folder: Path, path: str) -> str:
    relative = os.path.relpath(path, folder.resolve())
    # Without ./, a folder could be taken for a name on the Hub, and ~ for a home.
    return relative if relative.startswith("../") else f"./{relative}"


def _write(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write the files, and overwrite none. One that is there with the same bytes is left from an earlier `init`."""
    paths = {folder / name: data for name, data in files.items()}
    new = {path: data for path, data in paths.items() if not (path.is_file() and path.read_bytes() == data)}
    for path in new:
        for part in (path, *path.parents):
            if os.path.lexists(part) and (part == path or not part.is_dir()):
                raise _exists_error(part)
    for path, data in new.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            file.write(data)


def _exists_error(path: Path) -> InputError:
    return InputError(f"{path} is there already, and init overwrites nothing. Move it, or choose another folder.")


class _NullRepresenter(RoundTripRepresenter):
    """Writes None as `null`, where its parent leaves a blank."""


_NullRepresenter.add_representer(type(None), SafeRepresenter.represent_none)


def commented_yaml(values: Mapping[str, Any], comments: Mapping[str, str]) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.Representer, yaml.width = _NullRepresenter, 1 << 20
    yaml.brace_single_entry_mapping_in_flow_sequence = True
    text.write(_HEADER)
    for section, settings in values.items():
        text.write("\n")
        yaml.dump(_node({section: settings}, comments, ""), text)
    return text.getvalue()


def _node(value: Any, comments: Mapping[str, str], prefix: str) -> Any:
    if isinstance(value, Mapping):
        mapping = CommentedMap()
        for name, member in value.items():
            mapping[_node(name, {}, "")] = _node(member, comments, f"{prefix}{name}.")
            if (comment := comments.get(f"{prefix}{name}")) and not isinstance(member, Mapping):
                mapping.yaml_add_eol_comment(comment, name, _COMMENT_COLUMN)
        return mapping
    if isinstance(value, list):
        sequence = CommentedSeq(_node(member, {}, "") for member in value)
        sequence.fa.set_flow_style()
        return sequence
    # Only between double quotes does every line break and control character come back as it was.
    return DoubleQuotedScalarString(value) if isinstance(value, str) and not value.isprintable() else value
