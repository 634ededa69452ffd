"""From the rows of a table to tokens.

Settling how rows become tokens: the tokenizer, its padding and template, and the longest row.

Which columns are read, and to what end.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal, TypeVar

from orchestrator.data.tables import Table
from orchestrator.data.tables.sheet import matching
from orchestrator.errors import InputError
from orchestrator.tasks.huggingface import chat
from orchestrator.tasks.huggingface.chat import Chat, Message, Unwritable, conversations, texts
from orchestrator.tasks.huggingface.spec import HuggingFaceOptions
from orchestrator.tasks.huggingface.state import KEY, Base, Columns, Fitted, Reading, context_length, library
from orchestrator.tasks.pretrained import as_files, from_files

_ROWS_AT_ONCE = 256  # enough for the tokenizer's threads; its results take a hundred bytes a token
T = TypeVar("T")

_AUTO_MAX_LENGTH = 2048  # one stray row as long as a modern context would run out of memory hours into a run
_LENGTH = "task.options.max_length"

_CAUSAL: dict[Literal["text", "completion", "chat"], tuple[str, ...]] = {
    "chat": ("messages",),
    "completion": ("prompt", "completion"),
    "text": ("text",),
}
_CLASSIFIED = (
    ("text", "text_pair"),
    ("text",),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
)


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


def choose_reading(
    base: Base, config: Any, columns: Columns, options: HuggingFaceOptions, origin: Fitted | None
) -> Reading:
    """A classifier's `config` is told the padding token, by which a decoder finds a row's last token."""
    tokenizer, classifies, template = base.tokenizer(), columns.kind == "classification", None
    if origin and from_files(library().AutoTokenizer, origin.reading.tokenizer).get_vocab() != tokenizer.get_vocab():
        message = f"task.init_from was trained with another vocabulary than {base.name} has. Set {KEY} as in that run."
        raise InputError(message, key="task.init_from")
    if classifies:
        _agree_on_padding(tokenizer, config.get_text_config(), base.name)
        config.pad_token_id = tokenizer.pad_token_id
    elif columns.kind != "chat" and tokenizer.eos_token_id is None:
        raise InputError(f"{KEY}: the tokenizer of {base.name} has no end-of-text token to end a row with.", key=KEY)
    if columns.kind == "chat":
        inherited = origin.reading.chat_template if origin else None
        template = chat.choose_template(tokenizer, options.chat_template or inherited, base.name)
    elif options.chat_template:
        raise InputError(f"{chat.KEY} is for rows of messages, which these are not. Remove it.", key=chat.KEY)

    context = context_length(config, tokenizer, classifies=classifies)
    max_length = min(context, _AUTO_MAX_LENGTH) if options.max_length == "auto" else options.max_length
    least = tokenizer.num_special_tokens_to_add(pair=len(columns.inputs) > 1) + 2
    if not least <= max_length <= context:
        raise InputError(f"{_LENGTH} must lie between {least} and {context:,} for {base.name}.", key=_LENGTH)
    return Reading(columns=columns, tokenizer=as_files(tokenizer), max_length=max_length, chat_template=template)


def _agree_on_padding(tokenizer: Any, config: Any, name: str) -> None:
    size = getattr(config, "vocab_size", None) or len(tokenizer)
    candidates = (tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id)
    padding = next((token for token in candidates if token is not None and token < size), None)
    if padding is None:
        raise InputError(f"{KEY}: the tokenizer of {name} has no token to pad with. Give it a pad_token.", key=KEY)
    tokenizer.pad_token_id = config.pad_token_id = padding
    tokenizer.padding_side = "right"  # so that the export pads as training did


def expected_names(options: HuggingFaceOptions, target: str | None) -> list[str]:
    """Names by which a text file's header is known."""
    given = [name for name in (target, *options.text, options.prompt, options.completion, options.messages) if name]
    return given or [name for names in _CAUSAL.values() for name in names]


def choose_columns(table: Table, options: HuggingFaceOptions, target: str | None) -> Columns:
    if options.objective == "causal" and target:
        raise InputError(
            "data.target is for classification, but the objective is causal. Remove it.", key="data.target"
        )
    if options.objective == "classification" and not target:
        raise InputError(f"data.target must name the column of classes. {_listed(table)}", key="data.target")
    return _for_classification(table, options, target) if target else _for_causal(table, options)


def _for_classification(table: Table, options: HuggingFaceOptions, target: str) -> Columns:
    if options.prompt or options.completion or options.messages:
        raise InputError(
            "data.target asks for classification, which reads task.options.text and no prompt, completion or "
            "messages. Remove one or the other.",
            key="data.target",
        )
    target = table.find(target, "data.target")
    others = [name for name in table.names if name != target]
    texts = options.text or next((list(names) for names in _CLASSIFIED if _has(others, names)), [])
    if not texts:
        texts = [name for name in others if isinstance(table.values(name)[0], str) and not table.holds_numbers(name)]
        if len(texts) != 1:
            message = f"task.options.text must name the column to classify, or a pair of them. {_listed(table)}"
            raise InputError(message, key="task.options.text")
    texts = [table.find(name, "task.options.text") for name in texts]
    if target in texts:
        raise InputError(f"task.options.text: {target!r} is the target, so it cannot be read.", key="task.options.text")
    return Columns(kind="classification", inputs=texts, target=target)


def _for_causal(table: Table, options: HuggingFaceOptions) -> Columns:
    given = {"text": options.text and options.text[0]} | options.model_dump(
        include={"prompt", "completion", "messages"}
    )
    named = [kind for kind, roles in _CAUSAL.items() if any(given[role] for role in roles)]
    kinds = named or [kind for kind, roles in _CAUSAL.items() if _has(table.names, roles)]
    if len(kinds) != 1:
        raise InputError(
            f"It is not clear what to learn from. {_listed(table)} Name the columns in task.options: text, or prompt "
            "and completion, or messages. For classification, set data.target.",
            key="task.options",
        )
    labels = [name for wanted in ("label", "labels") for name in matching(wanted, table.names)]
    if kinds == ["text"] and options.objective == "auto" and (labels or len(options.text) > 1):
        raise InputError(
            f"These rows look meant for classification. {_listed(table)} Set data.target to the column of classes, "
            "or task.options.objective to causal to learn the text itself.",
            key="data.target",
        )
    if len(options.text) > 1:
        message = "task.options.text: a causal model learns one text. For two, set prompt and completion."
        raise InputError(message, key="task.options.text")
    first, *second = (table.find(given[role] or role, f"task.options.{role}") for role in _CAUSAL[kinds[0]])
    return Columns(kind=kinds[0], inputs=[first], target=second[0] if second else None)


def _has(names: list[str], wanted: tuple[str, ...]) -> bool:
    return all(matching(name, names) for name in wanted)


def _listed(table: Table) -> str:
    return f"{table.paths[0]} has the columns {', '.join(repr(name[:60]) for name in table.names[:12])}."
