"""The versioned JSON in which runs and searches store their records."""

import json
import math
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from orchestrator.errors import InputError
from orchestrator.storage.paths import StoragePath

FORMAT_VERSION = 1
"""Of every record but a checkpoint's manifest, which has versions of its own."""

_NO_FILE = (FileNotFoundError, IsADirectoryError, NotADirectoryError)

Record = TypeVar("Record")


class DamagedFile(InputError):
    """A stored file is missing, cut short, or not what was written."""


def write_versioned(path: StoragePath, values: Mapping[str, Any], version: int = FORMAT_VERSION) -> None:
    path.write_text(to_json({"format_version": version, **values}, indent=2) + "\n")


def read_versioned(path: StoragePath, newest: int = FORMAT_VERSION) -> dict[str, Any]:
    """Read what `write_versioned` wrote, or raise `DamagedFile`. A read that fails raises `OSError` instead."""
    try:
        values: dict[str, Any] = json.loads(path.read_text())
        version = int(values.pop("format_version"))
    except (*_NO_FILE, ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedFile(f"{path} is missing or damaged") from error
    if version > newest:
        raise InputError(
            f"{path} has format version {version}, and this orchestrator reads up to {newest}. Upgrade it."
        )
    return values


def read_record(path: StoragePath, record: type[Record]) -> Record:
    """Read a dataclass that a run or a search cannot do without."""
    try:
        return TypeAdapter(record).validate_python(read_versioned(path))
    except (ValidationError, DamagedFile):
        raise InputError(f"{path} is missing or damaged. Restore it, or start again with --restart.") from None


def to_json(values: Any, indent: int | None = None) -> str:
    """Strict JSON, which has no NaN or infinity: those become null."""
    return json.dumps(_finite(values), indent=indent, allow_nan=False)


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _finite(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(member) for member in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
