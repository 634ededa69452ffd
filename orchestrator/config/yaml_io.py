"""Reading and writing YAML, with the line of each key.

Size limits refuse a wrong file or a runaway alias before it fills the memory.
"""

import io
import json
import math
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import MantissaNoDotYAML1_1Warning, MarkedYAMLError, YAMLError
from ruamel.yaml.events import AliasEvent
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from orchestrator.errors import InputError

Keys = tuple[str | int, ...]
"""The path to a value: names in mappings, and indices in lists."""

MAX_BYTES = 2 << 20
MAX_VALUES = 100_000
MAX_DEPTH = 64
_TOO_LONG = f"is over the limit of {MAX_BYTES >> 20} MB"
_TOO_MANY = f"is over the limit of {MAX_VALUES:,} keys and values"
_TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels"
_ADVICE = "Keep data in a file of its own, and give its path."

_ODD_SPACE = "[\xa0\u2000-\u200b\u202f\u3000]"
_PASTED = re.compile(rf"\s*?(?:[\w.]+:?)?{_ODD_SPACE}")
_ODD_KEY = rf"{_ODD_SPACE}.*|.*{_ODD_SPACE}"
_RETYPE = "this has a no-break or other odd space, as text copied from a page does. Type plain spaces instead."

_NAME_KEYS = ("output", "data.train", "data.target", "task.import_from", "task.init_from", "tune.start_from")
_MAX_KEY_DEPTH = 4  # no setting lies deeper
_MAX_SECTIONS = 100  # past this it is no config, and a message for each key would help nobody
_HEADER_BYTES = 1000  # room for the comment above a stored config


class UnusableYaml(Exception):
    """Valid YAML that cannot be used, with the line at fault."""

    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


@dataclass
class YamlTree:
    """One document of a file."""

    values: Any = None
    lines: dict[Keys, int] = field(default_factory=dict)
    texts: dict[Keys, str] = field(default_factory=dict)
    """Each scalar as it is typed."""
    repeats: list[tuple[Keys, int]] = field(default_factory=list)
    """Each key that is given a second time, with that line."""


@dataclass
class Document:
    """A config's values, with lines and typed texts by dotted key."""

    values: dict[str, Any]
    lines: dict[str, int] = field(default_factory=dict)
    """The line of each dotted key."""
    texts: dict[str, str] = field(default_factory=dict)
    """The values that must be taken as typed; see `stays_text`."""
    repeats: list[tuple[str, int]] = field(default_factory=list)
    """Each key that is given a second time, with that line."""
    heading: str = ""
    """The file's first line."""

    def __post_init__(self) -> None:
        check_size(self.values, "The config")


def read_document(path: Path, shown: str | None = None) -> Document:
    """Read a config file. Messages call it `shown`, if the path is only that of a download."""
    shown = shown or str(path)
    content = _read_text(path, shown, "config")
    trees = [tree for tree in _parse_trees(content, shown) if tree.values is not None]
    if len(trees) > 1:
        raise InputError(f"{shown}:{trees[1].lines[()]}: a config is one YAML document. Remove the `---` above this.")
    if not trees or not isinstance((tree := trees[0]).values, dict) or len(tree.values) > _MAX_SECTIONS:
        raise InputError(f"{shown}: expected sections of settings, such as `task:` and `training:`.")
    return Document(
        tree.values,
        lines={key: line for keys, line in tree.lines.items() if (key := _setting(keys))},
        texts={key: text for keys, text in tree.texts.items() if (key := _setting(keys)) and stays_text(key, text)},
        repeats=[(key, line) for keys, line in tree.repeats if (key := _setting(keys))],
        heading=content.partition("\n")[0],
    )


def read_trees(path: Path, noun: str, version: tuple[int, int] | None = None) -> list[YamlTree]:
    """Read each document of a YAML file. `noun` names the kind of file in messages, and `version` is YAML's."""
    return _parse_trees(_read_text(path, str(path), noun), str(path), version)


def parse_yaml(text: str) -> Any:
    return _new_yaml().load(text)


def dump_yaml(values: dict[str, Any]) -> str:
    """Write a config as YAML. With its defaults it is larger than its file, so the limits are checked again."""
    subject = "The config, written out with its overrides and defaults,"
    check_size(values, subject)
    yaml, text = _new_yaml(), io.StringIO()
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.width = 4096
    yaml.dump(values, text)
    if len(text.getvalue().encode()) > MAX_BYTES - _HEADER_BYTES:
        raise InputError(f"{subject} {_TOO_LONG}. {_ADVICE}")
    return text.getvalue()


def stays_text(key: str, text: str) -> bool:
    """Whether YAML would lose something by reading this as a number: a folder 007, or a batch of 1.024."""
    is_size = key.endswith("batch_size") and ".options." not in key
    return key in _NAME_KEYS or (is_size and re.fullmatch(r"\d+\.\d{3}", text) is not None)


def is_list(value: Any) -> bool:
    """Whether a config takes this for a list."""
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)


def check_size(values: Any, place: str, depth: int = 0) -> None:
    """Refuse values in memory that exceed the limits. `depth` is the number of keys that they will stand under."""
    count = length = 0
    above: set[int] = set()

    def visit(value: Any, level: int) -> None:
        nonlocal count, length
        count += math.prod(value.shape) if hasattr(value, "tolist") and hasattr(value, "shape") else 1
        length += len(value) if isinstance(value, str | bytes) else 0
        if id(value) in above:
            raise InputError(f"{place}: a value contains itself. Give it a copy instead.")
        if level > MAX_DEPTH or count > MAX_VALUES or length > MAX_BYTES:
            problem = _TOO_DEEP if level > MAX_DEPTH else _TOO_MANY if count > MAX_VALUES else _TOO_LONG
            raise InputError(f"{place} {problem}. {_ADVICE}")
        if isinstance(value, Mapping | set | frozenset) or is_list(value):
            above.add(id(value))
            for member in _members(value):
                visit(member, level + 1)
            above.remove(id(value))

    visit(values, depth)


def _members(container: Any) -> list[Any]:
    """A list's members, or a mapping's keys and values in turn. One that computes them, as OmegaConf's do, may fail."""
    try:
        members = chain.from_iterable(container.items()) if isinstance(container, Mapping) else container
        return list(islice(members, MAX_VALUES + 1))
    except Exception as error:
        reason = " ".join(str(error).split())
        raise InputError(f"A value of the config cannot be read: {reason}. Fill it in first.") from None


class _Size(NamedTuple):
    values: int
    characters: int
    levels: int


class _MeasuringComposer(Composer):
    """Checks the limits while nodes are read, counting an alias as all that it stands for.

    Building the values first would expand every merge key.
    """

    def __init__(self, loader: Any = None) -> None:
        super().__init__(loader)
        self._values = self._characters = self._level = self._deepest = 0
        self._anchored: dict[Node, _Size] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.parser.peek_event()
        line = event.start_mark.line + 1
        if isinstance(event, AliasEvent):
            node = super().compose_node(parent, index)
            if node not in self._anchored:
                raise UnusableYaml(line, f"the alias *{event.anchor} refers to a value that contains it. Remove it.")
            self._add(self._anchored[node], line, f"with the alias *{event.anchor} written out, this")
        else:
            node = self._measured(parent, index, event, line)
        if isinstance(parent, MappingNode) and index is None and not isinstance(node, ScalarNode):
            raise UnusableYaml(line, "a key must be plain text. Fill in any {{ template }}, or put quotes round it.")
        return node

    def _measured(self, parent: Any, index: Any, event: Any, line: int) -> Any:
        values, characters, deepest = self._values, self._characters, self._deepest
        self._deepest = self._level
        self._add(_Size(1, len(getattr(event, "value", "")), 0), line, "this")
        self._level += 1
        node = super().compose_node(parent, index)
        self._level -= 1
        if event.anchor is not None:
            levels = self._deepest - self._level
            self._anchored[node] = _Size(self._values - values, self._characters - characters, levels)
        self._deepest = max(deepest, self._deepest)
        return node

    def _add(self, size: _Size, line: int, subject: str) -> None:
        self._values += size.values
        self._characters += size.characters
        self._deepest = max(self._deepest, self._level + size.levels)
        for amount, maximum, problem in (
            (self._deepest, MAX_DEPTH, _TOO_DEEP),
            (self._values, MAX_VALUES, _TOO_MANY),
            (self._characters, MAX_BYTES, _TOO_LONG),
        ):
            if amount > maximum:
                raise UnusableYaml(line, f"{subject} {problem}. {_ADVICE}")


def _new_yaml() -> YAML:
    # The pure parser follows YAML 1.2, where 1e-4 is a number and `no` is text.
    yaml = YAML(typ="safe", pure=True)
    yaml.Composer = _MeasuringComposer
    yaml.allow_duplicate_keys = True  # reported along with the other problems
    return yaml


def _read_text(path: Path, shown: str, noun: str) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(f"{shown}: the {noun} {_TOO_LONG}. Is it the right file? {_ADVICE}")
        return re.sub(r"\r\n?", "\n", content.decode("utf-8-sig"))
    except OSError as error:
        raise InputError(f"{shown}: cannot read the {noun}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{shown}: the {noun} is not UTF-8 text. Save it again as UTF-8.") from None


def _parse_trees(text: str, shown: str, version: tuple[int, int] | None = None) -> list[YamlTree]:
    yaml, trees, as_json = _new_yaml(), [], None
    with suppress(ValueError, RecursionError):
        as_json = json.loads(text)
    check_size(as_json, shown)  # YAML's parser would take many seconds to find that a JSON data file is too large
    if version:
        yaml.version = version
    try:
        for root in yaml.compose_all(text):
            trees.append(tree := YamlTree(lines={(): root.start_mark.line + 1}))
            _note_lines(root, (), tree)  # first, since building the values moves merged keys about
            with warnings.catch_warnings(action="ignore", category=MantissaNoDotYAML1_1Warning):
                tree.values = yaml.constructor.construct_document(root)
    except UnusableYaml as error:
        raise InputError(f"{shown}:{error.line}: {error}") from None
    except MarkedYAMLError as error:
        raise InputError(_syntax_problem(shown, text, error)) from None
    except (YAMLError, ValueError, KeyError, AssertionError) as error:  # the last two for !!bool x, and %YAML 1.9
        raise InputError(f"{shown}: this is not valid YAML: {' '.join(str(error).split())[:200]}") from None
    return trees


def _note_lines(node: Node, keys: Keys, tree: YamlTree) -> None:
    members: list[tuple[str | int, Node, Node]] = []
    if len(keys) == 1 and isinstance(node, ScalarNode) and re.match(rf"\w+:{_ODD_SPACE}", node.value):
        raise UnusableYaml(node.start_mark.line + 1, _RETYPE)
    if isinstance(node, MappingNode):
        members = [(str(key.value), key, value) for key, value in node.value]
    elif isinstance(node, SequenceNode):
        members = [(place, value, value) for place, value in enumerate(node.value)]
    elif isinstance(node, ScalarNode) and not str(node.tag).endswith(":null"):
        tree.texts[keys] = node.value
    for name, start, value in members:
        below, line = (*keys, name), start.start_mark.line + 1
        if len(keys) <= 1 and re.fullmatch(_ODD_KEY, str(name)):
            raise UnusableYaml(line, _RETYPE)
        if below in tree.lines:
            tree.repeats.append((below, line))
        else:
            tree.lines[below] = line
            _note_lines(value, below, tree)


def _syntax_problem(shown: str, text: str, error: MarkedYAMLError) -> str:
    lines = text.removesuffix("\n").split("\n")
    number = min(error.problem_mark.line + 1, len(lines))
    line = lines[number - 1]
    if "\t" in line:
        where = f" at {key[1]}" if (key := re.match(r"\s*([\w.]+):", line)) else ""
        return f"{shown}:{number}: there is a tab{where}. YAML allows only spaces; replace the tabs."
    if line.startswith("```"):
        return f"{shown}:{number}: this is a Markdown fence. Remove it, and the one that closes it."
    for nearby in range(number, max(number - 3, 0), -1):
        if _PASTED.match(lines[nearby - 1]):
            return f"{shown}:{nearby}: {_RETYPE}"
        if assigned := re.match(r"\s*([\w.]+) *=", lines[nearby - 1]):
            return f"{shown}:{nearby}: this is YAML, so write `{assigned[1]}: value`, with a colon and not =."
        if tight := re.match(r"\s*(\w+):(?=\S)", lines[nearby - 1]):
            return f"{shown}:{nearby}: put a space after `{tight[1]}:`."
    context = f" ({error.context} from line {error.context_mark.line + 1})" if error.context_mark else ""
    return f"{shown}:{number}: this is not valid YAML: {error.problem}{context}. Check indentation and quotes."


def _setting(keys: Keys) -> str:
    """The dotted key, or nothing where no setting can lie."""
    names = [name for name in keys if isinstance(name, str)]
    return ".".join(names) if len(names) == len(keys) <= _MAX_KEY_DEPTH else ""
