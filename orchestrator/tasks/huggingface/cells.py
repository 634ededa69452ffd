"""Cells as texts and conversations, or an error that names the row."""

import json
from contextlib import suppress
from typing import Any

from orchestrator.data.tables import Table

Message = dict[str, Any]

_EXAMPLE = '[{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]'


def texts(table: Table, name: str) -> list[str]:
    """Exactly as the file has them: spaces count, and NA is a word."""
    values = table.values(name)
    for row, value in enumerate(values):
        if value is None:
            raise table.error(name, row, "has no value. Fill it in or remove the row.")
        # How a fraction or a boolean was spelt is lost by now.
        if type(value) not in (str, int):
            advice = "A conversation belongs in task.options.messages." if type(value) is list else "Save it as text."
            raise table.error(name, row, f"holds {str(value)[:60]}, which is not text. {advice}")
    return [str(value) for value in values]


def conversations(table: Table, name: str) -> list[list[Message]]:
    found = []
    for row, value in enumerate(table.values(name)):
        if isinstance(value, str):
            with suppress(json.JSONDecodeError):
                value = json.loads(value)
        messages = _without_nulls(value)
        if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
            raise table.error(name, row, f"is not a list of messages with a role and text, as in {_EXAMPLE}.")
        found.append([{"content": "", **message} for message in messages])
    return found


def _is_message(value: Any) -> bool:
    if not (isinstance(value, dict) and isinstance(value.get("role"), str)):
        return False
    return isinstance(value.get("content", "" if "tool_calls" in value else None), str)


def _without_nulls(value: Any) -> Any:
    """Arrow gives every message the keys that any message has, and a template may ask only whether a key is there."""
    if isinstance(value, dict):
        return {key: _without_nulls(member) for key, member in value.items() if member is not None}
    return [_without_nulls(member) for member in value] if isinstance(value, list) else value


def canonical(cell: Any) -> Any:
    """The cell without what depends on the file's format and on the types of its neighbours."""
    if isinstance(cell, str) and cell.startswith("[{"):
        with suppress(json.JSONDecodeError):
            cell = json.loads(cell)
    return _without_nulls(cell) if isinstance(cell, list) else str(cell)
