"""From the rows of a table to tokens."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

from orchestrator.data.tables import Table
from orchestrator.tasks.huggingface.base import library
from orchestrator.tasks.huggingface.cells import Message, conversations, texts
from orchestrator.tasks.huggingface.chat import Chat, Unwritable
from orchestrator.tasks.huggingface.fitted import Reading
from orchestrator.tasks.pretrained import from_files

_ROWS_AT_ONCE = 256  # enough for the tokenizer's threads; its results take a hundred bytes a token
T = TypeVar("T")


@dataclass(frozen=True)
class Encoded:
    tokens: list[int]
    marks: list[int]
    """For each token: whether it is scored or, in classification, its token type."""
    is_cut: bool = False
    is_blank: bool = False
    """Whether there is nothing to learn from."""


class Encoder:
    def __init__(self, reading: Reading) -> None:
        self.reading, self.columns = reading, reading.columns
        self.tokenizer = from_files(library().AutoTokenizer, reading.tokenizer)
        self.chat = Chat(self.tokenizer, reading.chat_template) if reading.chat_template else None
        framed, (bare,) = self.tokenizer("a")["input_ids"], self._bare(["a"])
        # A template writes its own opening. What a tokenizer puts after a text would close a prompt.
        self._opening = framed[: framed.index(bare[0])] if bare and bare[0] in framed and not self.chat else []
        fillers = (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id, self.tokenizer.pad_token_id, 0)
        self._filler = next(token for token in fillers if token is not None)

    def examples(self, table: Table) -> Iterator[Encoded]:
        """The rows as they are learnt."""
        columns = self.columns
        if columns.kind == "classification":
            return _in_chunks(self._classified, self._texts(table, columns.inputs))
        if self.chat:
            return _in_chunks(self._scored, self._written(table, self.chat.segments))
        rows = self._texts(table, columns.names)
        return _in_chunks(self._scored, rows if columns.target else [("", *row) for row in rows])

    def questions(self, table: Table) -> Iterator[Encoded]:
        """The rows as they are predicted for."""
        if self.columns.kind == "classification":
            return self.examples(table)
        if chat := self.chat:
            prompts = self._written(table, lambda messages: chat.prompt(_unanswered(messages)))
        else:
            prompts = texts(table, self.columns.inputs[0])
        return (Encoded(tokens, [0] * len(tokens)) for tokens in _in_chunks(self.prompts, prompts))

    def prompts(self, prompts: Sequence[str]) -> list[list[int]]:
        return [self._opening + tokens or [self._filler] for tokens in self._bare(prompts)]

    def _classified(self, rows: Sequence[Sequence[str]]) -> Iterator[Encoded]:
        whole, limit = self.tokenizer(*map(list, zip(*rows, strict=True))), self.reading.max_length
        for number, row in enumerate(rows):
            fields = {name: values[number] for name, values in whole.items()}
            if is_cut := len(fields["input_ids"]) > limit:
                cut = self.tokenizer(*([text] for text in row), truncation=True, max_length=limit)
                fields = {name: values[0] for name, values in cut.items()}
            tokens = fields["input_ids"] or [self._filler]
            marks = fields.get("token_type_ids") or [0] * len(tokens)
            yield Encoded(tokens, marks, is_cut, is_blank=not "".join(row).strip())

    def _scored(self, rows: Sequence[Sequence[str]]) -> Iterator[Encoded]:
        """Each row is given and scored text in turn."""
        later = self._following([(row[n - 1], row[n]) for row in rows for n in range(1, len(row))])
        for row, first in zip(rows, self._bare([row[0] if row else "" for row in rows]), strict=True):
            tokens = self._opening + first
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

    def _cut(self, tokens: list[int], marks: list[int]) -> Encoded:
        limit = self.reading.max_length
        marks = [0, *marks[1:limit]]
        # What follows the last scored token changes no loss.
        length = len(marks) - marks[::-1].index(1) if any(marks) else 1
        return Encoded(tokens[:length] or [self._filler], marks[:length], len(tokens) > limit, is_blank=not any(marks))

    def _following(self, seams: list[tuple[str, str]]) -> Iterator[list[int]]:
        """The tokens of each text, where the text before it keeps the tokens that it has alone.

        A prompt is tokenized alone when the model is used, so no token may span the seam. But tokenized apart, a
        completion would get the space that SentencePiece puts before a text.
        """
        befores, joined = self._bare([before for before, _ in seams]), self._bare(list(map("".join, seams)))
        for (_, text), before, both in zip(seams, befores, joined, strict=True):
            if both[: len(before)] != before:
                before, both, alone = self._bare(["\n", "\n" + text, text])
                if both[: len(before)] != before:
                    before, both = [], alone
            yield both[len(before) :]

    def _bare(self, parts: Sequence[str]) -> list[list[int]]:
        return self.tokenizer(list(parts), add_special_tokens=False)["input_ids"] if parts else []

    def _texts(self, table: Table, names: list[str]) -> list[tuple[str, ...]]:
        return list(zip(*(texts(table, name) for name in names), strict=True))

    def _written(self, table: Table, write: Callable[[list[Message]], T]) -> list[T]:
        name, written = self.columns.inputs[0], []
        for row, messages in enumerate(conversations(table, name)):
            try:
                written.append(write(messages))
            except Unwritable as error:
                raise table.error(name, row, f"is refused by the chat template: {error}. Mend the row.") from None
        return written


def _unanswered(messages: list[Message]) -> list[Message]:
    return messages[:-1] if messages[-1]["role"] == "assistant" else messages


def _in_chunks(encode: Callable[[Any], Iterable[T]], rows: Sequence[Any]) -> Iterator[T]:
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        yield from encode(rows[start : start + _ROWS_AT_ONCE])
