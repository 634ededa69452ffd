"""Encoding the rows of a table as tokens, with a mark on each token that the loss scores."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from os.path import commonprefix
from typing import Any, TypeVar

from orchestrator.data.tables import Table
from orchestrator.tasks.huggingface.chat import TEMPLATE_KEY, Chat, ChatTemplate, TemplateError
from orchestrator.tasks.huggingface.conversations import ChatReader
from orchestrator.tasks.huggingface.forms import (
    SYSTEM,
    TOOLS,
    VARIABLES,
    check_no_bad_answers,
    check_prompt_is_complete,
    instructions,
    text_cells,
)
from orchestrator.tasks.huggingface.messages import MessageReader
from orchestrator.tasks.huggingface.pretokenized import TokenReader
from orchestrator.tasks.huggingface.state import IGNORE_KEY, EncoderSettings

T = TypeVar("T")
_CHUNK_ROWS = 256  # enough for the tokenizer's threads; its results take a hundred bytes a token
_WHOLE_WORDS = re.compile(r".*\S(?=\s)", re.DOTALL)


@dataclass(frozen=True)
class EncodedRow:
    """One row's tokens, cut to the maximum length."""

    tokens: list[int]
    marks: list[int]
    """For each token: whether it is scored or, in classification, its token type."""
    lost: int = 0
    """The tokens that were cut off."""
    is_blank: bool = False
    """Whether there is nothing to learn from."""
    boundary: int = 0
    """Where its second sequence starts, if it has two."""

    @classmethod
    def unscored(cls, tokens: list[int], lost: int = 0) -> "EncodedRow":
        return cls(tokens, [0] * len(tokens), lost)

    def followed_by(self, second: "EncodedRow") -> "EncodedRow":
        tokens, marks = self.tokens + second.tokens, self.marks + second.marks
        is_blank = self.is_blank or second.is_blank
        return EncodedRow(tokens, marks, self.lost + second.lost, is_blank, len(self.tokens))


class Encoder:
    """Turns rows and prompts into tokens."""

    def __init__(self, settings: EncoderSettings, tokenizer: Any = None) -> None:
        """`tokenizer` is the one in `settings`, if that has been loaded already."""
        self.settings, self.columns = settings, settings.columns
        self._checks_rows = settings.ignore is not None
        self.ignored = [TOOLS, SYSTEM, VARIABLES, "weight"] if settings.ignore is None else settings.ignore
        self.tokenizer = settings.load_tokenizer() if tokenizer is None else tokenizer
        self.chat = ChatTemplate(self.tokenizer, settings.chat_template) if settings.chat_template else None
        framed, (bare,) = self.tokenizer("a")["input_ids"], self.tokenize(["a"])
        # A template writes its own opening. What a tokenizer puts after a text would close a prompt.
        self.opening = framed[: framed.index(bare[0])] if bare and bare[0] in framed and not self.chat else []
        """The tokens that go before a text."""
        fillers = (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id, self.tokenizer.pad_token_id, 0)
        self._filler = next(token for token in fillers if token is not None)

    def examples(self, table: Table) -> Iterator[EncodedRow]:
        """Encode the rows for training and evaluation."""
        columns, objective = self.columns, self.settings.objective
        if objective == "classification":
            return _in_chunks(self._encode_framed, self._texts(table, columns.inputs))
        if self._checks_rows:
            check_no_bad_answers(table, columns, self.ignored)
            check_prompt_is_complete(table, columns, bool(self.chat), self.ignored)
        if objective == "seq2seq":
            return map(EncodedRow.followed_by, self._sources(table), self._targets(table))
        if columns.kind == "tokens":
            return (self._cut(*row) for row in self._token_reader(table).causal_rows())
        rows = _in_chunks(self._encode_causal, self._segments(table))
        return map(EncodedRow.followed_by, rows, rows) if objective == "preference" else rows

    def prediction_inputs(self, table: Table) -> Iterator[EncodedRow]:
        """Encode the rows for `predict`, without their targets."""
        if self.settings.objective == "classification":
            return self.examples(table)
        if self._checks_rows:
            check_prompt_is_complete(table, self.columns, bool(self.chat), self.ignored)
        if self.settings.objective == "seq2seq":
            return self._sources(table)
        if self.columns.kind == "tokens":
            prompts = (tokens or [self._filler] for tokens in self._token_reader(table).sources())
            return map(EncodedRow.unscored, prompts)
        if template := self.chat:
            texts = self._rendered(table, template, ChatReader.prompts, template.prompt)
        else:
            texts = instructions(table, self.columns) if self.columns.inputs else [row[0] for row in self._pairs(table)]
        return map(EncodedRow.unscored, _in_chunks(self.prompts, texts))

    def prompts(self, prompts: Sequence[str]) -> list[list[int]]:
        if self.settings.objective == "seq2seq":
            return [row.tokens for row in self._encode_framed([(self.settings.prefix + text,) for text in prompts])]
        return [self.opening + tokens or [self._filler] for tokens in self.tokenize(prompts)]

    def continuations(self, seams: list[tuple[str, str]]) -> Iterator[list[int]]:
        """The tokens of each text, where the text before it keeps the tokens that it has alone.

        A prompt is tokenized alone when the model is used, so no token may span the seam. But tokenized apart, a
        completion would get the space that SentencePiece puts before a text.
        """
        befores, joined = self.tokenize([before for before, _ in seams]), self.tokenize(list(map("".join, seams)))
        for (_, text), before, both in zip(seams, befores, joined, strict=True):
            if both[: len(before)] != before:
                before, both, alone = self.tokenize(["\n", "\n" + text, text])
                if both[: len(before)] != before:
                    before, both = [], alone
            yield both[len(before) :]

    def tokenize(self, parts: Sequence[str]) -> list[list[int]]:
        return self.tokenizer(list(parts), add_special_tokens=False)["input_ids"] if parts else []

    def _segments(self, table: Table) -> Sequence[Sequence[str]]:
        """Each sequence's texts, which are alternately context and scored. A preference is two sequences."""
        is_preference = self.settings.objective == "preference"
        if template := self.chat:
            return self._rendered(
                table, template, ChatReader.chats, lambda chat: template.segments(chat, is_preference)
            )
        if is_preference:
            return [(prompt, answer) for prompt, *answers in self._pairs(table) for answer in answers]
        rows = self._texts(table, self.columns.names)
        return rows if self.columns.target else [("", *row) for row in rows]

    def _pairs(self, table: Table) -> list[tuple[str, ...]]:
        """Each row's prompt and two answers. Without a column, the prompt is the start that they share."""
        rows = self._texts(table, self.columns.names)
        chosen = str(self.columns.target)
        for number, (first, *others) in enumerate(rows):
            if self.columns.inputs:
                if first.strip() and all(answer.startswith(first) for answer in others):
                    way = f"Remove it from both answers, or add {self.columns.inputs[0]} to {IGNORE_KEY}."
                    raise table.error(chosen, number, f"repeats the prompt. {way}")
            elif start := _WHOLE_WORDS.match(commonprefix([first, *others])):  # noqa: RUF071
                rows[number] = (start[0], *(text[start.end() :] for text in (first, *others)))
            else:
                problem = "shares no start with the rejected answer, so the row has no prompt"
                raise table.error(chosen, number, f"{problem}. Name its column in task.options.prompt.")
        return rows

    def _sources(self, table: Table) -> Iterator[EncodedRow]:
        if self.columns.kind == "tokens":
            rows: Iterator[EncodedRow] = map(self._cut_whole, self._token_reader(table).sources())
        else:
            texts = [(self.settings.prefix + text,) for text in instructions(table, self.columns)]
            rows = _in_chunks(self._encode_framed, texts)
        return (EncodedRow.unscored(row.tokens, row.lost) for row in rows)

    def _targets(self, table: Table) -> Iterator[EncodedRow]:
        if self.columns.kind == "tokens":
            return map(self._cut_whole, self._token_reader(table).targets())
        return _in_chunks(self._encode_targets, text_cells(table, str(self.columns.target), key=self.columns.keys[1]))

    def _encode_targets(self, texts: Sequence[str]) -> Iterator[EncodedRow]:
        limit = self.settings.max_length
        for text, whole in zip(texts, self.tokenizer(text_target=list(texts))["input_ids"], strict=True):
            if self.tokenizer.eos_token_id not in whole:
                yield self._cut_whole(self._ended(whole))
                continue
            is_cut = len(whole) > limit
            tokens = (
                self.tokenizer(text_target=text, truncation=True, max_length=limit)["input_ids"] if is_cut else whole
            )
            yield EncodedRow(tokens, [1] * len(tokens), len(whole) - len(tokens))

    def _encode_framed(self, rows: Sequence[Sequence[str]]) -> Iterator[EncodedRow]:
        """Encode a text or a pair for an encoder, with all that the tokenizer puts around it."""
        whole, limit = self.tokenizer(*map(list, zip(*rows, strict=True))), self.settings.max_length
        for number, row in enumerate(rows):
            fields = {name: values[number] for name, values in whole.items()}
            if lost := max(len(fields["input_ids"]) - limit, 0):
                cut = self.tokenizer(*([text] for text in row), truncation=True, max_length=limit)
                fields = {name: values[0] for name, values in cut.items()}
            tokens = fields["input_ids"] or [self._filler]
            marks = fields.get("token_type_ids") or [0] * len(tokens)
            yield EncodedRow(tokens, marks, lost, is_blank=not "".join(row).strip())

    def _encode_causal(self, rows: Sequence[Sequence[str]]) -> Iterator[EncodedRow]:
        later = self.continuations([(row[n - 1], row[n]) for row in rows for n in range(1, len(row))])
        for row, first in zip(rows, self.tokenize([row[0] if row else "" for row in rows]), strict=True):
            tokens = self.opening + first
            if not tokens and self.columns.kind != "text":
                tokens = [self._filler]  # for the first scored token to be predicted from
            marks = [0] * len(tokens)
            for number, part in enumerate(islice(later, max(len(row) - 1, 0)), 1):
                if not self.chat:  # of two answers, one may be to say nothing
                    part = self._ended(part) if row[1].strip() or self.columns.rejected else []
                tokens += part
                marks += [number % 2] * len(part)
            yield self._cut(tokens, marks)

    def _ended(self, tokens: list[int]) -> list[int]:
        end = self.tokenizer.eos_token_id
        return tokens if tokens[-1:] == [end] else [*tokens, end]

    def _cut(self, tokens: list[int], marks: list[int]) -> EncodedRow:
        limit = self.settings.max_length
        marks = [0, *marks[1:limit]]
        # What follows the last scored token changes no loss.
        length = len(marks) - marks[::-1].index(1) if any(marks) else 1
        lost = max(len(tokens) - limit, 0)
        return EncodedRow(tokens[:length] or [self._filler], marks[:length], lost, is_blank=not any(marks))

    def _cut_whole(self, tokens: list[int]) -> EncodedRow:
        kept = tokens[: self.settings.max_length] or [self._filler]
        return EncodedRow(kept, [1] * len(kept), max(len(tokens) - len(kept), 0))

    def _texts(self, table: Table, names: list[str]) -> list[tuple[str, ...]]:
        return list(zip(*(text_cells(table, name) for name in names), strict=True))

    def _token_reader(self, table: Table) -> TokenReader:
        return TokenReader(table, self.columns.inputs[0], len(self.tokenizer), self.ignored)

    def _rendered(
        self,
        table: Table,
        template: ChatTemplate,
        chats_of: Callable[[ChatReader], Iterator[list[Chat]]],
        render: Callable[[Chat], T],
    ) -> list[T]:
        settings, rendered = self.settings, []
        thoughts = template.thought_fields if self._checks_rows else ()
        reader = MessageReader(settings.message_fields, settings.roles, self.ignored, thoughts)
        for row, chats in enumerate(chats_of(ChatReader(table, self.columns, reader, self.ignored))):
            for written in chats:
                try:
                    chat = template.with_fitting_arguments(written) if self._checks_rows else written
                    problem = self._checks_rows and _problem_with(chat, template)
                    rendered.append(render(chat))
                except TemplateError as error:
                    problem = f"is refused by the chat template: {error}. Mend the row."
                if problem:
                    raise table.error(self.columns.names[0], row, problem)
        return rendered


def _problem_with(chat: Chat, template: ChatTemplate) -> str | None:
    """What training would ignore of the chat, as the end of an error message, if anything."""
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


def _in_chunks(encode: Callable[[Any], Iterable[T]], rows: Sequence[Any]) -> Iterator[T]:
    for start in range(0, len(rows), _CHUNK_ROWS):
        yield from encode(rows[start : start + _CHUNK_ROWS])
