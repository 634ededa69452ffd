"""Finding placeholders such as `${training.seed}`, which other tools fill in and a config would take for text."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from orchestrator.config.schema import Config
from orchestrator.config.tune import searched_setting

_ANY = re.compile(r"\$\{[^}]*\}|\{\{.*?\}\}|^\?\?\?$")
_SHELL = re.compile(r"\$\(.+?\)|\$([A-Za-z_]\w*)")
_SECTIONS = "|".join(name for name in Config.model_fields if name != "output")
# A prompt's ${question} or ${output} is the task's to fill in. These name a setting or one of OmegaConf's resolvers.
_OF_A_CONFIG = re.compile(
    rf"\$\{{\s*(?P<key>(?:{_SECTIONS})\.[\w.]+)\s*\}}|\$\{{output\}}(?=/)|\$\{{\s*(?:\.+\w|oc\.\w+:|(?:env|now|hydra):)[^}}]*\}}"
)
_FREE_TEXT = (
    "task.options.",
    "optimizer.options.",
    "task.freeze",
    "data.target",
    "data.missing",
    "data.columns",
    "data.sheet",
    "evaluation.monitor",
)


def find_placeholders(values: Any, path_keys: Collection[str], key: str = "") -> Iterator[tuple[str, re.Match[str]]]:
    """Yield each placeholder that cannot be meant as text, with the key of its setting."""
    if isinstance(values, Mapping):
        for name, value in values.items():
            yield from find_placeholders(value, path_keys, f"{key}.{name}".lstrip("."))
    elif isinstance(values, list):
        for value in values:
            yield from find_placeholders(value, path_keys, key)
    elif isinstance(values, str):
        setting = searched_setting(key)
        if setting.startswith(_FREE_TEXT):
            yield from ((key, found) for found in _OF_A_CONFIG.finditer(values) if _names_a_setting(found["key"]))
        elif found := _ANY.search(values):
            yield key, found
        elif setting in path_keys:
            yield from ((key, found) for found in _SHELL.finditer(values) if _is_a_variable(found[1]))


def describe_placeholder(key: str, placeholder: str) -> str:
    return (
        f"{key}: {placeholder} is not filled in, and would be taken as text. Write the value itself, or give it as an "
        "override, in which the shell fills in variables. In Python, run(OmegaConf.load(FILE)) fills in OmegaConf's."
    )


def _names_a_setting(key: str | None) -> bool:
    """Whether this is more than a template's `${data.question}`."""
    if key is None:
        return True
    section, name = key.split(".")[:2]
    return name in getattr(Config.model_fields[section].annotation, "model_fields", ())


def _is_a_variable(name: str | None) -> bool:
    return name is None or name in os.environ or (name.isupper() and len(name) > 1)
