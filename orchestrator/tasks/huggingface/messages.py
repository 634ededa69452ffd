"""Bringing a list of messages, in OpenAI's form or ShareGPT's, into the one form that chat templates take."""

import ast
import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from orchestrator.tasks.huggingface.chat import THOUGHT_FIELDS, Message

_EXAMPLE = '[{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]'
_SHAREGPT_FIELDS = {"from": "role", "value": "content"}
_CALL = "function_call"
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response"), "tool"),
    **{role: role for role in ("system", "developer", _CALL)},
}
_TEXT_PARTS, _THOUGHT_PARTS = ("text", "input_text", "output_text"), ("thinking", "reasoning")


class BadCell(Exception):
    """What is wrong with a cell, and the way out. Its reader adds the file and the row."""


@dataclass(frozen=True)
class MessageReader:
    """Reads lists of messages."""

    fields: Mapping[str, str]
    """Our name for each key that the files call otherwise."""
    roles: Mapping[str, str]
    ignored: Collection[str] = ()
    thought_fields: Collection[str] = ()
    """Those that the template writes."""

    def holds_messages(self, cell: Any) -> bool:
        """Whether a parsed cell is meant to be one message or several."""
        first = cell[0] if isinstance(cell, list) and cell else cell
        return isinstance(first, dict) and _is_message(self._renamed(first))

    def read(self, cell: Any) -> list[Message]:
        if not (isinstance(cell, list) and cell and all(isinstance(one, dict) for one in cell)):
            raise BadCell(f"is not a list of messages with a role and text, as in {_EXAMPLE}. Mend the row.")
        messages = [self._renamed(written) for written in cell]
        for number, message in enumerate(messages, 1):
            if not _is_message(message):
                raise BadCell(
                    f"lacks a role or its text in message {number}, which has {', '.join(message) or 'no keys'}. Mend "
                    "it, or name the keys in task.options.message_fields."
                )
        # Where one turn is the assistant's by that name, the others' roles are for the template to judge.
        is_standard = not is_sharegpt(cell) and any(message["role"] == "assistant" for message in messages)
        return [self._message(one, number, is_standard, is_sharegpt(cell)) for number, one in enumerate(messages, 1)]

    def _renamed(self, written: Message) -> Message:
        # A template may ask only whether a field is there. In a call's arguments, null is a value like any other.
        fields = without_nulls(written, kept=("arguments",))
        names = {**({} if "role" in fields else _SHAREGPT_FIELDS), **self.fields}
        return {names.get(name, name): value for name, value in fields.items()}

    def _message(self, written: Message, number: int, is_standard: bool, needs_known_role: bool) -> Message:
        message = {"content": ""} | {name: value for name, value in written.items() if name not in self.ignored}
        known = _ROLES.get(written["role"].strip().lower())
        role = self.roles.get(written["role"]) or (known if known == "assistant" or not is_standard else None)
        if role is None and needs_known_role:
            example = json.dumps({written["role"]: "assistant"}, ensure_ascii=False)
            raise BadCell(
                f"has an unknown speaker in message {number}. Give it a role in task.options.roles: {example}."
            )
        message["role"] = role or written["role"]
        if not isinstance(message["content"], str):
            message |= self._joined(message, number)
        if message["role"] == _CALL:
            message |= {"role": "assistant", "content": "", "tool_calls": _calls_in(message["content"], number)}
        unwritten = [name for name in THOUGHT_FIELDS if name in message and name not in self.thought_fields]
        if unwritten and self.thought_fields and not message.keys() & self.thought_fields:
            message[next(iter(self.thought_fields))] = message.pop(unwritten[0])
        return message

    def _joined(self, message: Message, number: int) -> Message:
        """The content that is given in parts, as one text, and any thought among them."""
        parts, texts = message["content"], {"content": ""}
        for given in parts if isinstance(parts, list) else [None]:
            part = given if isinstance(given, dict) else {"type": "text", "text": given}
            if (kind := str(part.get("type", "text"))) in self.ignored:
                continue
            if kind not in (*_TEXT_PARTS, *_THOUGHT_PARTS):
                advice = f"Remove it, or add {kind} to task.options.ignore."
                raise BadCell(f"has a part of type {kind} in message {number}, and only text is learnt. {advice}")
            if not isinstance(text := part.get("text", part.get(kind)), str):
                raise BadCell(f"has content in message {number} that is not text. Save it as text.")
            name = "content" if kind in _TEXT_PARTS else "thinking"
            texts[name] = texts.get(name, str(message.get(name, ""))) + text
        return texts


def _is_message(fields: Message) -> bool:
    return isinstance(fields.get("role"), str) and bool(fields.keys() & {"content", "tool_calls"})


def is_sharegpt(cell: Any) -> bool:
    first = cell[0] if isinstance(cell, list) and cell else None
    return isinstance(first, dict) and first.get("from") is not None and first.get("role") is None


def parsed(cell: Any) -> Any:
    """A cell's value, where a text file can hold a list or an object only as JSON, or as pandas writes it."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return ast.literal_eval(cell) if cell.startswith("[{'") else json.loads(cell)
    return cell


def without_nulls(value: Any, kept: Collection[str] = ()) -> Any:
    """Drop the keys whose value is null, except inside the values of the `kept` keys."""
    if isinstance(value, dict):
        members = ((key, member) for key, member in value.items() if member is not None)
        return {key: member if key in kept else without_nulls(member, kept) for key, member in members}
    return [without_nulls(member, kept) for member in value] if isinstance(value, list) else value


def _calls_in(text: str, number: int) -> list[Message]:
    """ShareGPT writes a turn's calls as its text."""
    calls = found if isinstance(found := parsed(text), list) else [found]
    if not all(isinstance(call, dict) and "name" in call for call in calls):
        raise BadCell(f'has a call in message {number} that is not JSON such as {{"name": "f", "arguments": {{}}}}.')
    return [{"type": "function", "function": call} for call in calls]
