"""Encoding the rows of a table as tokens, with a mark on each token that the loss scores."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

from orchestrator.data.tables import Table
from orchestrator.tasks.huggingface.chat import TEMPLATE_KEY, Chat, ChatTemplate, TemplateError
from orchestrator.tasks.huggingface.conversations import (
    TOOLS,
    check_no_preferences,
    check_parts_of_prompts,
    read_chats,
    without_nulls,
)
from orchestrator.tasks.huggingface.state import IGNORE_KEY, EncoderSettings

T = TypeVar("T")
_CHUNK_ROWS = 256  # enough for the tokenizer's threads; its results take a hundred bytes a token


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
        self._checks_rows = reading.ignore is not None
        self.ignored = [TOOLS, "weight"] if reading.ignore is None else reading.ignore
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
        if self._checks_rows:
            check_no_preferences(table, columns, self.ignored)
            check_parts_of_prompts(table, columns, self.ignored)
        if self.chat:
            return _in_chunks(self._encode_causal, self._rendered(table, self.chat, self.chat.segments))
        rows = self._texts(table, columns.names)
        return _in_chunks(self._encode_causal, rows if columns.target else [("", *row) for row in rows])

    def prediction_inputs(self, table: Table) -> Iterator[EncodedRow]:
        """Encode the rows for `predict`, without their targets."""
        if self.columns.kind == "classification":
            return self.examples(table)
        if self._checks_rows:
            check_parts_of_prompts(table, self.columns, self.ignored)
        if template := self.chat:
            prompts = self._rendered(table, template, lambda chat: template.prompt(_unanswered(chat)))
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

    def _rendered(self, table: Table, template: ChatTemplate, render: Callable[[Chat], T]) -> list[T]:
        name, rendered = self.columns.inputs[0], []
        for row, written in enumerate(read_chats(table, name, self.ignored)):
            try:
                chat = template.with_fitting_arguments(written) if self._checks_rows else written
                problem = self._checks_rows and _problem_with(chat, template)
                rendered.append(render(chat))
            except TemplateError as error:
                problem = f"is refused by the chat template: {error}. Mend the row."
            if problem:
                raise table.error(name, row, problem)
        return rendered


def _problem_with(chat: Chat, template: ChatTemplate) -> str | None:
    """What the chat says that training would not heed."""
    for number, message in enumerate(chat.messages, 1):
        if message.get("weight", 0) not in ((0, 1) if message["role"] == "assistant" else (0,)):
            return (
                f"has the weight {message['weight']!r} in message {number}. Give an assistant's turn 0 or 1 and any "
                f"other none, or add weight to {IGNORE_KEY}."
            )
    if not (unwritten := template.unwritten_field(chat)):
        return None
    name, description = unwritten
    # Without its calls or its content, a turn would teach the model to answer nothing.
    advice = "mend the row" if name in ("content", "tool_calls") else f"add {name} to {IGNORE_KEY}"
    return (
        f"has {description}, which the chat template does not write. Choose a model or a {TEMPLATE_KEY} that does, "
        f"or {advice}."
    )


def _unanswered(chat: Chat) -> Chat:
    return chat.up_to(-1) if chat.messages[-1]["role"] == "assistant" else chat


def _in_chunks(encode: Callable[[Any], Iterable[T]], rows: Sequence[Any]) -> Iterator[T]:
    for start in range(0, len(rows), _CHUNK_ROWS):
        yield from encode(rows[start : start + _CHUNK_ROWS])


def canonical_cell(cell: Any) -> Any:
    """A cell in a form that depends neither on the file's format nor on the types of its neighbours."""
    if isinstance(cell, str) and cell.startswith("[{"):
        with suppress(json.JSONDecodeError):
            cell = json.loads(cell)
    return without_nulls(cell) if isinstance(cell, list) else str(cell)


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
