"""A conversation as its template writes it, cut into what the model is given and what it says.

Few templates mark the assistant's turns, so the turns are found by comparing renderings.

Cells as texts and conversations, or an error that names the row.
"""

import json
import re
from contextlib import suppress
from datetime import datetime
from itertools import pairwise
from os.path import commonprefix
from typing import Any

from orchestrator.data.tables import Table
from orchestrator.errors import InputError

Message = dict[str, Any]

_EXAMPLE = '[{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]'

KEY = "task.options.chat_template"
_MARK = "\ue000"  # of the private use area, so in no template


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


class Unwritable(Exception):
    """The template refuses a conversation."""


def choose_template(tokenizer: Any, given: str | None, model: str) -> str:
    if given is None and not tokenizer.chat_template:
        raise InputError(
            f"The rows are chats, but {model} has no chat template. Choose a chat model, give a template's text in "
            f"{KEY}, or use prompt and completion columns.",
            key="task.options.model",
        )
    if given is not None and "messages" not in given:
        raise InputError(f"{KEY} must be the text of a Jinja template that writes out `messages`.", key=KEY)
    # Some templates write today's date, which would give a resume other tokens.
    return re.sub(
        r"""strftime_now\((["'])(.*?)\1\)""",
        lambda call: repr(datetime.now().strftime(call[2])),
        given or tokenizer.get_chat_template(),
    )


class Chat:
    def __init__(self, tokenizer: Any, template: str) -> None:
        self._tokenizer, self._template = tokenizer, template
        self.closers = self._find_closers()
        """The special tokens that end an assistant's turn."""
        self._closer = re.compile("|".join(map(re.escape, self.closers)))

    def prompt(self, messages: list[Message]) -> str:
        """The text after which the assistant answers."""
        return self._render(messages, add_generation_prompt=True)

    def segments(self, messages: list[Message]) -> list[str]:
        """Given and said text in turn, up to the end of the assistant's last turn."""
        whole, cuts = self._render(messages), [0]
        for number, message in enumerate(messages):
            if message["role"] == "assistant":
                start = max(self._start(messages, number, whole), cuts[-1])
                cuts += [start, self._end(messages[: number + 1], whole, start)]
        return [whole[start:end] for start, end in pairwise(cuts)]

    def _start(self, messages: list[Message], number: int, whole: str) -> int:
        if number and whole.startswith(prompt := self.prompt(messages[:number])):
            return len(prompt)
        # The template writes earlier turns differently once more follow, so see where a changed answer first shows.
        changed = [*messages[:number], messages[number] | {"content": _MARK}, *messages[number + 1 :]]
        return len(commonprefix([whole, self._render(changed)]))  # noqa: RUF071

    def _end(self, so_far: list[Message], whole: str, start: int) -> int:
        limit = len(text) if whole.startswith(text := self._render(so_far)) else len(whole)
        content = so_far[-1]["content"].strip()
        if self._closer.search(content) and (place := whole.find(content, start, limit)) >= 0:
            start = place + len(content)
        closer = self._closer.search(whole, start, limit)
        return closer.end() if closer else max(limit, start)

    def _find_closers(self) -> list[str]:
        """A last turn may end with another token than an earlier one."""
        exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}]
        try:
            tails = self._render(exchange * 2).split(_MARK)[1:]
        except Unwritable as error:
            raise InputError(f"The chat template fails: {error}. Give another in {KEY}.", key=KEY) from None
        added = "|".join(re.escape(token) for token in self._tokenizer.get_added_vocab() if token.strip())
        closers = [found[0] for tail in tails if added and (found := re.search(added, tail))]
        if not tails or len(closers) < len(tails):
            raise InputError(
                "The chat template does not end the assistant's turns with a special token, so the model could not "
                f"learn to stop. Give one in {KEY} that writes {{{{ eos_token }}}} after each.",
                key=KEY,
            )
        return list(dict.fromkeys(closers))

    def _render(self, messages: list[Message], **options: bool) -> str:
        try:
            return str(
                self._tokenizer.apply_chat_template(messages, chat_template=self._template, tokenize=False, **options)
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise Unwritable(str(error).strip().rstrip(".")) from None
