"""The errors and warnings about a cluster file, each with its line and key, and the checks that both formats share."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jsonschema import Draft7Validator, ValidationError  # type: ignore[import-untyped]

from orchestrator.config.yaml_io import Keys, YamlTree
from orchestrator.errors import InputError, closest
from orchestrator.formatting import abbreviated_list

PLACEHOLDER = "replace-me"
_MAX_ERRORS = 20
_NEAR_MISS = 0.8  # the likeness from which an unknown key counts as a misspelt one
_TYPE_NAMES = {
    "object": "keys and values",
    "array": "a list",
    "string": "text",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
    "null": "empty",
}
NO_TOKEN = "so whoever reaches the cluster can run code on it."
MIN_SHM_BYTES = 10**9
SMALL_SHM = "gives /dev/shm under 1 GB. NCCL, loader processes and Ray's object store all live there."


class Review:
    """Collects the findings about one file, so that all are reported at once and in the order of their lines."""

    def __init__(self, path: Path, tree: YamlTree) -> None:
        self._path, self._tree = path, tree
        self._errors: list[tuple[int, str]] = []
        self._warnings: list[tuple[int, str]] = []
        for keys, line in tree.repeats:
            first = tree.lines[keys]
            self._errors.append((line, f"{_dotted(keys)} is given twice, first on line {first}. Keep one."))

    def refuse(self, keys: Keys, problem: str) -> None:
        """Record an error. `problem` continues a sentence that starts with the key, as "is missing." does."""
        self._errors.append(self._located(keys, problem))

    def warn(self, keys: Keys, problem: str) -> None:
        self._warnings.append(self._located(keys, problem))

    def raise_errors(self) -> None:
        if problems := self._in_order(self._errors):
            more = [f"There are {len(problems) - _MAX_ERRORS:,} more."] if len(problems) > _MAX_ERRORS else []
            raise InputError("\n".join(problems[:_MAX_ERRORS] + more))

    @property
    def warnings(self) -> list[str]:
        return self._in_order(self._warnings)

    @property
    def placeholders(self) -> list[str]:
        # An alias shares its anchor's very string, so each is named only where it is written.
        written = {id(text): keys for keys, text in reversed(self._tree.texts.items()) if PLACEHOLDER in text}
        return self._in_order(self._located(keys, "") for keys in written.values())

    def check_schema(self, values: Any, schema: Mapping[str, Any], *, is_complete: bool) -> None:
        """Check against a JSON schema. Unless it `is_complete`, an unknown key may be newer, and only warns."""
        for error in Draft7Validator(schema).iter_errors(values):
            keys = tuple(error.absolute_path)
            if error.validator == "additionalProperties":
                self.check_keys(keys, error.instance, error.schema.get("properties", ()), is_complete=is_complete)
            elif error.validator == "required":
                for name in error.validator_value:
                    if name not in error.instance and not any(
                        closest(key, [name], _NEAR_MISS) for key in error.instance
                    ):
                        self.refuse((*keys, name), "is missing.")
            else:
                self.refuse(keys, _describe(error))

    def check_keys(self, keys: Keys, given: Iterable[str], known: Iterable[str], *, is_complete: bool = False) -> None:
        names = sorted(known)
        for key in given:
            if key in names:
                continue
            if meant := closest(key, names, _NEAR_MISS):
                self.refuse((*keys, key), f"is not a key. Did you mean {meant}?")
            elif is_complete:
                self.refuse((*keys, key), f"is not a key. The choices are {abbreviated_list(names, 30)}.")
            else:
                self.warn((*keys, key), "is not a key that this check knows.")

    def check_spelling(self, keys: Keys, given: Iterable[str], known: Iterable[str]) -> None:
        """Refuse near misses of the known keys, in a mapping that takes any key."""
        names = list(known)
        self.check_keys(keys, [key for key in given if closest(key, names, cutoff=0.9)], names)

    def _located(self, keys: Keys, problem: str) -> tuple[int, str]:
        nearest = keys
        while nearest not in self._tree.lines:
            nearest = nearest[:-1]
        return self._tree.lines[nearest], f"{_dotted(keys) or 'The file'} {problem}".strip()

    def _in_order(self, findings: Iterable[tuple[int, str]]) -> list[str]:
        return [f"{self._path}:{line}: {text}" for line, text in sorted(set(findings))]


def check_pinned(keys: Keys, image: str, review: Review) -> None:
    tag = image.rpartition("/")[2].partition(":")[2]
    if not tag or tag.startswith(("latest", "nightly")):
        review.warn(keys, "names no fixed version, so a node that starts later may get another Ray or torch.")


def _dotted(keys: Keys) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys).removeprefix(".")


def _describe(error: ValidationError) -> str:
    """A schema error in words. It shows the value only where that is no secret: a word from a list, or a number."""
    given, expected = error.instance, error.validator_value
    match error.validator:
        case "type":
            kinds = [expected] if isinstance(expected, str) else expected
            wanted = " or ".join(_TYPE_NAMES[kind] for kind in kinds)
            if isinstance(given, int | float) and "string" in kinds:
                return f"must be {wanted}. Put quotes round it."
            if isinstance(given, str) and given.isdecimal() and {"integer", "number"} & set(kinds):
                return f"must be {wanted}. Take the quotes off."
            return f"must be {wanted}{', not empty' if given is None else ''}."
        case "enum":
            return f"must be one of {', '.join(expected)}, not {str(given)[:40]}."
        case "minimum":
            return f"must be at least {expected}, not {given}."
        case "minItems":
            return "must not be empty."
        case _:
            return f"must be {error.schema.get('description', f'within {error.validator} {expected}')}."
