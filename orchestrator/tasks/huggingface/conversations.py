"""Reading the chats of a table as they were written, and refusing rows that say more than would be learnt."""

import json
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from orchestrator.data.files import PARQUET
from orchestrator.data.tables import Table
from orchestrator.data.tables.sheet import loosely, matching
from orchestrator.storage.paths import StoragePath
from orchestrator.tasks.huggingface.chat import Chat, Message
from orchestrator.tasks.huggingface.state import IGNORE_KEY, TextColumns

TOOLS = "tools"
_EXAMPLE = '[{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]'
_ALPACA = ("instruction", "input")
_BESIDE_MESSAGES = ("system", "chat_template_kwargs")


def read_chats(table: Table, name: str, ignored: Collection[str]) -> list[Chat]:
    """The chats in a column, each with its row's tools, and without the `ignored` fields."""
    chats = []
    for row, (cell, tools) in enumerate(zip(table.values(name), tool_cells(table, ignored), strict=True)):
        messages, tools = _as_written(cell, table), _as_written(tools, table)
        if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
            advice = "Rename ShareGPT's from and value, and join content that is in parts."
            raise table.error(name, row, f"is not a list of messages with a role and text, as in {_EXAMPLE}. {advice}")
        if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
            raise table.error(TOOLS, row, f"is not a list of JSON objects. Mend it, or add {TOOLS} to {IGNORE_KEY}.")
        chats.append(Chat([_message(message, ignored) for message in messages], tools or None))
    return chats


def tool_cells(table: Table, ignored: Collection[str]) -> list[Any]:
    return _cells(table, TOOLS, ignored) or [None] * len(table)


def check_no_preferences(table: Table, columns: TextColumns, ignored: Collection[str]) -> None:
    """Refuse an answer that its row marks as a bad one."""
    for row, label in enumerate([] if columns.kind == "text" else _cells(table, "label", [*ignored, *columns.names])):
        if str(label).lower() == "false":
            problem = "is false, but the row would be learnt like any other, as preferences are no objective here"
            raise table.error("label", row, f"{problem}. Remove such rows, or add label to {IGNORE_KEY}.")


def check_parts_of_prompts(table: Table, columns: TextColumns, ignored: Collection[str]) -> None:
    """Refuse the columns in which well-known formats keep a part of the prompt, unless the prompt has it too."""
    if columns.kind == "text":
        return
    first, unread = columns.inputs[0], [*ignored, *columns.names]
    parts = _BESIDE_MESSAGES if columns.kind == "chat" else (*_BESIDE_MESSAGES, TOOLS)
    for name in (*parts, *(_ALPACA if loosely(first) in _ALPACA else ())):
        if cells := _cells(table, name, unread):
            for row, (cell, given) in enumerate(zip(cells, table.values(first), strict=True)):
                if cell and str(cell).strip() not in _text_of(given):
                    advice = f"Write it into {first!r}, or add {name} to {IGNORE_KEY}."
                    raise table.error(name, row, f"is not read, so the model would not see it. {advice}")


def without_nulls(value: Any, kept: Collection[str] = ()) -> Any:
    """Drop the keys whose value is null, except inside the values of the `kept` keys."""
    if isinstance(value, dict):
        members = ((key, member) for key, member in value.items() if member is not None)
        return {key: member if key in kept else without_nulls(member, kept) for key, member in members}
    return [without_nulls(member, kept) for member in value] if isinstance(value, list) else value


def _cells(table: Table, wanted: str, unread: Collection[str]) -> list[Any]:
    """The cells of a column that may be absent."""
    names = [] if wanted in map(loosely, unread) else matching(wanted, table.names)
    return table.values(names[0]) if names else []


def _as_written(cell: Any, table: Table) -> Any:
    if isinstance(cell, str):
        return _parsed(cell)
    # Parquet gives every object the keys of all the others, so there a null was never written.
    return without_nulls(cell) if StoragePath(table.paths[0]).extension in PARQUET else cell


def _parsed(text: str) -> Any:
    with suppress(json.JSONDecodeError):
        return json.loads(text)
    return text


def _text_of(cell: Any) -> str:
    messages = _parsed(cell) if isinstance(cell, str) else cell
    if isinstance(messages, list) and messages and all(map(_is_message, messages)):
        return "\n".join(message.get("content") or "" for message in messages)
    return str(cell)


def _is_message(value: Any) -> bool:
    if not (isinstance(value, dict) and isinstance(value.get("role"), str)):
        return False
    content, calls = value.get("content"), value.get("tool_calls")
    return isinstance(content, str) or (content is None and calls is not None)


def _message(written: Message, ignored: Collection[str]) -> Message:
    # A template may ask only whether a field is there. In a call's arguments, null is a value like any other.
    fields = without_nulls(written, kept=("arguments",))
    return {"content": ""} | {name: value for name, value in fields.items() if name == "role" or name not in ignored}
