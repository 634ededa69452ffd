"""The nested state of optimizers, schedulers and callbacks as JSON, with its tensors apart."""

import math
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

_SEQUENCES = {"list": list, "tuple": tuple}


def to_json_and_tensors(state: Any) -> tuple[Any, dict[str, Any]]:
    """JSON, in which a key stands for each value that JSON cannot hold, and those values.

    A key follows from the value's place alone, so ranks that hold shards of one tensor give it the same.
    """
    tensors: dict[str, Any] = {}

    def encode(value: Any, path: str) -> Any:
        if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
            return value
        if type(value) is float:
            return {"float": repr(value)}
        if type(value) in (dict, OrderedDict):
            return {
                "dict": [[encode(key, f"{path}.keys()[{key!r}]"), at(one, path, key)] for key, one in value.items()]
            }
        if type(value) in _SEQUENCES.values():
            return {type(value).__name__: [at(one, path, place) for place, one in enumerate(value)]}
        tensors[path] = value
        return {"tensor": path}

    def at(value: Any, path: str, key: object) -> Any:
        return encode(value, f"{path}[{key!r}]")

    return encode(state, "state"), tensors


def from_json_and_tensors(encoded: Any, tensors: Mapping[str, Any]) -> Any:
    if not isinstance(encoded, dict):
        return encoded
    ((kind, content),) = encoded.items()
    if kind == "dict":
        return {from_json_and_tensors(key, tensors): from_json_and_tensors(one, tensors) for key, one in content}
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](from_json_and_tensors(one, tensors) for one in content)
    return float(content) if kind == "float" else tensors[content]
