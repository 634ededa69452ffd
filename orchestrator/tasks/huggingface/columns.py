"""Which columns are read, and to what end."""

from typing import Literal

from orchestrator.config.huggingface import HuggingFaceOptions
from orchestrator.data.tables import Table
from orchestrator.data.tables.sheet import matching
from orchestrator.errors import InputError
from orchestrator.tasks.huggingface.fitted import Columns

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
