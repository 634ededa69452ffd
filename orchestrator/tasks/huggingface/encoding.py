"""Encoding the rows of a table as tokens, with a mark on each token that the loss scores."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

from orchestrator.data.tables import Table
from orchestrator.tasks.huggingface.chat import ChatTemplate, Message, TemplateError
from orchestrator.tasks.huggingface.state import EncoderSettings

T = TypeVar("T")
_CHUNK_ROWS = 256  # enough for the tokenizer's threads; its results take a hundred bytes a token
_EXAMPLE = '[{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]'


@dataclass(frozen=True)
class EncodedRow:
    """One row's tokens, cut to the maximum length."""

    tokens: list[int]
    marks: list[int]
    """For each token: whether it is scored or, in classification, its token type."""
    is_cut: bool = False
    is_blank: bool = False
    """Whether there is nothing to learn from."""


class Encoder:
    """Turns rows and prompts into tokens."""

    def __init__(self, reading: EncoderSettings) -> None:
        self.reading, self.columns = reading, reading.columns
        self.tokenizer = reading.load_tokenizer()
        self.chat = ChatTemplate(self.tokenizer, reading.chat_template) if reading.chat_template else None
        framed, (bare,) = self.tokenizer("a")["input_ids"], self._tokenize(["a"])
        # A template writes its own opening. What a tokenizer puts after a text would close a prompt.
        self._prefix = framed[: framed.index(bare[0])] if bare and bare[0] in framed and not self.chat else []
        fillers = (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id, self.tokenizer.pad_token_id, 0)
        self._filler = next(token for token in fillers if token is not None)

    def examples(self, table: Table) -> Iterator[EncodedRow]:
        """Encode the rows for training and evaluation."""
        columns = self.columns
        if columns.kind == "classification":
            return _in_chunks(self._encode_classification, self._texts(table, columns.inputs))
        if self.chat:
            return _in_chunks(self._encode_causal, self._rendered(table, self.chat.segments))
        rows = self._texts(table, columns.names)
        return _in_chunks(self._encode_causal, rows if columns.target else [("", *row) for row in rows])

    def prediction_inputs(self, table: Table) -> Iterator[EncodedRow]:
        """Encode the rows for `predict`, without their targets."""
        if self.columns.kind == "classification":
            return self.examples(table)
        if chat := self.chat:
            prompts = self._rendered(table, lambda messages: chat.prompt(_unanswered(messages)))
        else:
            prompts = _text_cells(table, self.columns.inputs[0])
        return (EncodedRow(tokens, [0] * len(tokens)) for tokens in _in_chunks(self.prompts, prompts))

    def prompts(self, prompts: Sequence[str]) -> list[list[int]]:
        return [self._prefix + tokens or [self._filler] for tokens in self._tokenize(prompts)]

    def _encode_classification(self, rows: Sequence[Sequence[str]]) -> Iterator[EncodedRow]:
        whole, limit = self.tokenizer(*map(list, zip(*rows, strict=True))), self.reading.max_length
        for number, row in enumerate(rows):
            fields = {name: values[number] for name, values in whole.items()}
            if is_cut := len(fields["input_ids"]) > limit:
                cut = self.tokenizer(*([text] for text in row), truncation=True, max_length=limit)
                fields = {name: values[0] for name, values in cut.items()}
            tokens = fields["input_ids"] or [self._filler]
            marks = fields.get("token_type_ids") or [0] * len(tokens)
            yield EncodedRow(tokens, marks, is_cut, is_blank=not "".join(row).strip())

    def _encode_causal(self, rows: Sequence[Sequence[str]]) -> Iterator[EncodedRow]:
        """Encode rows whose texts are alternately context and scored."""
        later = self._continuations([(row[n - 1], row[n]) for row in rows for n in range(1, len(row))])
        for row, first in zip(rows, self._tokenize([row[0] if row else "" for row in rows]), strict=True):
            tokens = self._prefix + first
            if not tokens and self.columns.kind != "text":
                tokens = [self._filler]  # for the first scored token to be predicted from
            marks = [0] * len(tokens)
            for number, part in enumerate(islice(later, max(len(row) - 1, 0)), 1):
                if not self.chat:
                    part = self._ended(part) if row[1].strip() else []
                tokens += part
                marks += [number % 2] * len(part)
            yield self._cut(tokens, marks)

    def _ended(self, tokens: list[int]) -> list[int]:
        end = self.tokenizer.eos_token_id
        return tokens if tokens[-1:] == [end] else [*tokens, end]

    def _cut(self, tokens: list[int], marks: list[int]) -> EncodedRow:
        limit = self.reading.max_length
        marks = [0, *marks[1:limit]]
        # What follows the last scored token changes no loss.
        length = len(marks) - marks[::-1].index(1) if any(marks) else 1
        return EncodedRow(
            tokens[:length] or [self._filler], marks[:length], len(tokens) > limit, is_blank=not any(marks)
        )

    def _continuations(self, seams: list[tuple[str, str]]) -> Iterator[list[int]]:
        """The tokens of each text, where the text before it keeps the tokens that it has alone.

        A prompt is tokenized alone when the model is used, so no token may span the seam. But tokenized apart, a
        completion would get the space that SentencePiece puts before a text.
        """
        befores, joined = self._tokenize([before for before, _ in seams]), self._tokenize(list(map("".join, seams)))
        for (_, text), before, both in zip(seams, befores, joined, strict=True):
            if both[: len(before)] != before:
                before, both, alone = self._tokenize(["\n", "\n" + text, text])
                if both[: len(before)] != before:
                    before, both = [], alone
            yield both[len(before) :]

    def _tokenize(self, parts: Sequence[str]) -> list[list[int]]:
        return self.tokenizer(list(parts), add_special_tokens=False)["input_ids"] if parts else []

    def _texts(self, table: Table, names: list[str]) -> list[tuple[str, ...]]:
        return list(zip(*(_text_cells(table, name) for name in names), strict=True))

    def _rendered(self, table: Table, render: Callable[[list[Message]], T]) -> list[T]:
        name, rendered = self.columns.inputs[0], []
        for row, messages in enumerate(_chat_cells(table, name)):
            try:
                rendered.append(render(messages))
            except TemplateError as error:
                raise table.error(name, row, f"is refused by the chat template: {error}. Mend the row.") from None
        return rendered


def _unanswered(messages: list[Message]) -> list[Message]:
    return messages[:-1] if messages[-1]["role"] == "assistant" else messages


def _in_chunks(encode: Callable[[Any], Iterable[T]], rows: Sequence[Any]) -> Iterator[T]:
    for start in range(0, len(rows), _CHUNK_ROWS):
        yield from encode(rows[start : start + _CHUNK_ROWS])


def canonical_cell(cell: Any) -> Any:
    """A cell in a form that depends neither on the file's format nor on the types of its neighbours."""
    if isinstance(cell, str) and cell.startswith("[{"):
        with suppress(json.JSONDecodeError):
            cell = json.loads(cell)
    return _without_nulls(cell) if isinstance(cell, list) else str(cell)


def _text_cells(table: Table, name: str) -> list[str]:
    """A column's texts exactly as the file has them: spaces count, and NA is a word."""
    values = table.values(name)
    for row, value in enumerate(values):
        if value is None:
            raise table.error(name, row, "has no value. Fill it in or remove the row.")
        # How a fraction or a boolean was spelt is lost by now.
        if type(value) not in (str, int):
            advice = "A conversation belongs in task.options.messages." if type(value) is list else "Save it as text."
            raise table.error(name, row, f"holds {str(value)[:60]}, which is not text. {advice}")
    return [str(value) for value in values]


def _chat_cells(table: Table, name: str) -> list[list[Message]]:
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
    """Drop null keys: Arrow gives every message all keys, and a template may ask only whether one is there."""
    if isinstance(value, dict):
        return {key: _without_nulls(member) for key, member in value.items() if member is not None}
    return [_without_nulls(member) for member in value] if isinstance(value, list) else value
