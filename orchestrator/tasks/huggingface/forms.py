"""The forms that rows come in: which columns make each one, and which other columns would be ignored."""

from collections.abc import Collection, Sequence
from typing import Any

from orchestrator.data.tables import Table
from orchestrator.data.tables.sheet import loosely, matching
from orchestrator.errors import InputError
from orchestrator.formatting import abbreviated_list
from orchestrator.tasks.huggingface.messages import parsed
from orchestrator.tasks.huggingface.spec import HuggingFaceOptions
from orchestrator.tasks.huggingface.state import IGNORE_KEY, ObjectiveName, TextColumns

TOOLS, SYSTEM, VARIABLES, HISTORY = "tools", "system", "chat_template_kwargs", "history"
LABELS, PADDING, MASKS = "labels", "attention_mask", ("completion_mask", "assistant_masks", "loss_mask")
COLUMN_OPTIONS = ("text", "prompt", "completion", "messages", "chosen", "rejected")

_CHAT = TextColumns(kind="chat", inputs=["messages"])
_COMPLETION = TextColumns(kind="completion", inputs=["prompt"], target="completion")
_TEXT = TextColumns(kind="text", inputs=["text"])
_TOKENS = TextColumns(kind="tokens", inputs=["input_ids"])
_INSTRUCTIONS = [
    TextColumns(kind="instruction", inputs=["instruction", *beside], target=answer)
    for beside in (["input"], ["context"], [])
    for answer in ("output", "response")
]
_PREFERENCES = [
    TextColumns(kind="preference", inputs=prompt, target="chosen", rejected="rejected")
    for prompt in (["prompt"], ["conversations"], ["question"], ["query"], ["instruction"], ["input"], ["messages"], [])
]
_OTHER_CAUSAL = [
    *(TextColumns(kind="chat", inputs=[name]) for name in ("conversations", "conversation")),
    *_INSTRUCTIONS,
    TextColumns(kind="completion", inputs=["prompt"], target="response"),
    _TOKENS,
]
_SOURCES_AND_TARGETS = [
    TextColumns(kind="completion", inputs=[source], target=target)
    for source, target in (
        *(("source", "target"), ("input", "target"), ("inputs", "targets"), ("article", "highlights")),
        *((source, "summary") for source in ("document", "dialogue", "article", "text")),
    )
]
_SEQ2SEQ = [_COMPLETION, *_INSTRUCTIONS, *_SOURCES_AND_TARGETS, _TOKENS]
_CLASSIFIED = (
    ("text", "text_pair"),
    ("text",),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
)
KNOWN_FORMS = [_CHAT, _COMPLETION, _TEXT, *_PREFERENCES, *_OTHER_CAUSAL]
# Names under which data sets keep something that is meant to change what is learnt.
_MEANT_FOR_TRAINING = (
    *("chosen", "rejected", "instruction", "conversations", "functions", HISTORY, "reasoning", "thinking"),
    *("weight", "weights", "image", "images", "audio", "videos", "position_ids", "seq_lengths", *MASKS),
    *("system_prompt", "context", "response", "input_ids", "label", "kto_tag"),
)


def named_columns(options: HuggingFaceOptions) -> list[str]:
    given = (getattr(options, option) for option in COLUMN_OPTIONS[1:])
    return [*options.text, *filter(None, given)]


def expected_names(options: HuggingFaceOptions, target: str | None) -> list[str]:
    """The column names by which a text file's header line is recognised."""
    given = [*filter(None, [target]), *named_columns(options)]
    return given or list(dict.fromkeys(name for form in (*KNOWN_FORMS, *_SOURCES_AND_TARGETS) for name in form.names))


def has_columns(names: Sequence[str], wanted: Sequence[str]) -> bool:
    return all(matching(name, list(names)) for name in wanted)


def choose_columns(table: Table, options: HuggingFaceOptions, target: str | None, objective: str) -> TextColumns:
    """The form of a table's rows. `objective` is `auto` where it is for the columns to tell causal from preference."""
    if target and objective not in ("auto", "classification"):
        message = f"data.target is for classification, but the objective is {objective}. Remove it."
        raise InputError(message, key="data.target")
    if objective == "classification" and not target:
        raise InputError(f"data.target must name the column of classes. {_list_columns(table)}", key="data.target")
    if target:
        return _for_classification(table, options, target)
    ignored = set(map(loosely, options.ignore))
    names = [name for name in table.names if loosely(name) not in ignored]
    if objective == "preference" or options.chosen or options.rejected:
        form = _for_preference(table, names, options, objective)
    elif objective == "seq2seq":
        form = _for_seq2seq(table, names, options)
    else:
        form = _for_causal(table, names, options, objective)
    first = {"chat": "messages", "text": "text"}.get(form.kind, "prompt")
    keys = {"target": "chosen" if form.rejected else "completion", "rejected": "rejected"}
    answers = {
        part: table.find(name, f"task.options.{key}") for part, key in keys.items() if (name := getattr(form, part))
    }
    return form.model_copy(
        update={"inputs": [table.find(name, f"task.options.{first}") for name in form.inputs]} | answers
    )


def _for_classification(table: Table, options: HuggingFaceOptions, target: str) -> TextColumns:
    if named_columns(options) != options.text:
        raise InputError(
            "data.target asks for classification, which reads task.options.text and no prompt, completion or "
            "messages. Remove one or the other.",
            key="data.target",
        )
    target = table.find(target, "data.target")
    others = [name for name in table.names if name != target]
    texts = options.text or next((list(names) for names in _CLASSIFIED if has_columns(others, names)), [])
    if not texts:
        texts = [name for name in others if isinstance(table.values(name)[0], str) and not table.holds_numbers(name)]
        if len(texts) != 1:
            message = f"task.options.text must name the column to classify, or a pair of them. {_list_columns(table)}"
            raise InputError(message, key="task.options.text")
    texts = [table.find(name, "task.options.text") for name in texts]
    if target in texts:
        raise InputError(f"task.options.text: {target!r} is the target, so it cannot be read.", key="task.options.text")
    return TextColumns(kind="classification", inputs=texts, target=target)


def _for_causal(table: Table, names: list[str], options: HuggingFaceOptions, objective: str) -> TextColumns:
    if options.messages:
        forms = [TextColumns(kind="chat", inputs=[options.messages])]
    elif options.prompt or options.completion:
        forms = [_named_completion(options)]
    elif options.text:
        forms = [TextColumns(kind="text", inputs=options.text[:1])]
    else:
        rarer = [*(_PREFERENCES if objective == "auto" else ()), *_OTHER_CAUSAL]
        forms = _fitting([_CHAT, _COMPLETION, _TEXT], names) or _fitting(rarer, names)[:1]
    if len(forms) != 1:
        raise InputError(
            f"It is not clear what to learn from. {_list_columns(table)} Name the columns in task.options: text, "
            "or prompt and completion, or messages. For classification, set data.target.",
            key="task.options",
        )
    labels = [name for wanted in ("label", LABELS) for name in matching(wanted, names)]
    if forms[0].kind == "text" and objective == "auto" and (labels or len(options.text) > 1):
        raise InputError(
            f"These rows look meant for classification. {_list_columns(table)} Set data.target to the column of "
            "classes, or task.options.objective to causal to learn the text itself.",
            key="data.target",
        )
    if len(options.text) > 1:
        message = "task.options.text: a causal model learns one text. For two, set prompt and completion."
        raise InputError(message, key="task.options.text")
    return forms[0]


def _for_preference(table: Table, names: list[str], options: HuggingFaceOptions, objective: str) -> TextColumns:
    answers = {"target": options.chosen or "chosen", "rejected": options.rejected or "rejected"}
    if objective not in ("auto", "preference") or options.text or options.completion or options.messages:
        message = "task.options: the preference objective, and no other, reads prompt, chosen and rejected."
        raise InputError(f"{message} Set the objective, or name other columns.", key="task.options")
    prompts = [[options.prompt]] if options.prompt else [form.inputs for form in _PREFERENCES]
    prompt = next((one for one in prompts if has_columns(names, one)), prompts[-1])
    if not has_columns(table.names, list(answers.values())):
        raise InputError(
            f"Preferences need the columns {answers['target']} and {answers['rejected']}. {_list_columns(table)} Name "
            "them in task.options.chosen and task.options.rejected.",
            key="task.options.chosen",
        )
    return TextColumns(kind="preference", inputs=prompt, target=answers["target"], rejected=answers["rejected"])


def _for_seq2seq(table: Table, names: list[str], options: HuggingFaceOptions) -> TextColumns:
    (name, _, source), (other, _, target) = (str(one).partition(".") for one in (options.prompt, options.completion))
    if source and target and name == other and has_columns(names, [name]):
        return TextColumns(kind="completion", inputs=[name], target=name, keys=(source, target))
    forms = [_named_completion(options)] if options.prompt or options.completion else _fitting(_SEQ2SEQ, names)
    if not forms or options.text or options.messages:
        raise InputError(
            f"An encoder and a decoder learn from a source and its target. {_list_columns(table)} Name the two in "
            "task.options.prompt and task.options.completion, or their keys, as in translation.en. For classification, "
            "set data.target.",
            key="task.options",
        )
    return forms[0]


def _named_completion(options: HuggingFaceOptions) -> TextColumns:
    return TextColumns(
        kind="completion", inputs=[options.prompt or "prompt"], target=options.completion or "completion"
    )


def _fitting(forms: list[TextColumns], names: list[str]) -> list[TextColumns]:
    return [form for form in forms if has_columns(names, form.names)]


def _list_columns(table: Table) -> str:
    return f"{table.paths[0]} has the columns {', '.join(repr(name[:60]) for name in table.names[:12])}."


def optional_columns(columns: TextColumns, is_chat: bool) -> tuple[str, ...]:
    """The columns that this form reads if a table has them."""
    if columns.kind == "tokens":
        return LABELS, PADDING, *MASKS
    return (TOOLS, SYSTEM, VARIABLES, *[HISTORY] * (columns.kind == "instruction")) if is_chat else ()


def optional_cells(table: Table, wanted: str, unread: Collection[str]) -> list[Any]:
    """The cells of a column that may be absent, in which case they are all None."""
    names = [] if wanted in map(loosely, unread) else matching(wanted, table.names)
    return table.values(names[0]) if names else [None] * len(table)


def text_cells(table: Table, name: str, missing: str | None = None, key: str | None = None) -> list[str]:
    """A column's texts exactly as the file has them: spaces count, and NA is a word."""
    values = [missing if value is None else value for value in table.values(name)]
    if key:
        values = [value.get(key) if isinstance(value, dict) else None for value in map(parsed, values)]
    for row, value in enumerate(values):
        if value is None:
            raise table.error(name, row, f"has no {key or 'value'}. Fill it in or remove the row.")
        # How a fraction or a boolean was spelt is lost by now.
        if type(value) not in (str, int):
            advice = "If the rows are chats, set task.options.as_chat." if type(value) is list else "Save it as text."
            raise table.error(name, row, f"holds {str(value)[:60]}, which is not text. {advice}")
    return [str(value) for value in values]


def instructions(table: Table, columns: TextColumns) -> list[str]:
    """Each row's prompt: its first input, and after an empty line any second one."""
    first, *others = columns.inputs
    rows = zip(
        text_cells(table, first, key=columns.keys[0]),
        *(text_cells(table, name, missing="") for name in others),
        strict=True,
    )
    return ["\n\n".join([text, *filter(str.strip, more)]) for text, *more in rows]


def check_prompt_is_complete(table: Table, columns: TextColumns, is_chat: bool, ignored: Collection[str]) -> None:
    """Refuse the columns in which well-known forms keep a part of the prompt, unless the prompt has it too."""
    if not columns.inputs or columns.kind in ("text", "tokens"):
        return
    first, alpaca = columns.inputs[0], ("instruction", "input")
    for name in (*(() if is_chat else (SYSTEM, VARIABLES, TOOLS)), *(alpaca if loosely(first) in alpaca else ())):
        if any(cells := optional_cells(table, name, [*ignored, *columns.names])):
            for row, (cell, given) in enumerate(zip(cells, table.values(first), strict=True)):
                if cell and str(cell).strip() not in str(given):
                    way = f"Write it into {first!r}" if name in alpaca else "Set task.options.as_chat"
                    raise table.error(
                        name, row, f"is not read, so the model would not see it. {way}, or add {name} to {IGNORE_KEY}."
                    )


def check_no_bad_answers(table: Table, columns: TextColumns, ignored: Collection[str]) -> None:
    """Refuse an answer that its row marks as a bad one."""
    is_answer = columns.kind not in ("text", "preference")
    for row, label in enumerate(optional_cells(table, "label", [*ignored, *columns.names]) if is_answer else ()):
        if str(label).lower() == "false":
            problem = (
                "is false, but the row would be learnt like any other, as only paired preferences are an objective"
            )
            raise table.error("label", row, f"{problem}. Remove such rows, or add label to {IGNORE_KEY}.")


def describe_form(objective: ObjectiveName, columns: TextColumns, is_chat: bool) -> str:
    inputs, target = " and ".join(map(repr, columns.inputs)), repr(columns.target)
    if objective == "classification":
        return f"Classification: {target} is predicted from {inputs}."
    if all(columns.keys):
        inputs, target = (repr(f"{columns.target}.{key}") for key in columns.keys)
    if objective == "seq2seq":
        return f"Sequence to sequence: {target if columns.target else repr(LABELS)} is written from {inputs}."
    as_turns = ", as turns of a chat" if is_chat else ""
    if objective == "preference":
        after = inputs or "the start that they share"
        return f"Preference (DPO): {target} is preferred to {columns.rejected!r} after {after}{as_turns}."
    answered = f"{inputs} {'are' if len(columns.inputs) > 1 else 'is'} masked, and {target} is scored"
    return "Causal language modelling: " + {
        "text": f"all of {inputs} is scored, with an end-of-text token.",
        "documents": "the texts are joined, each with an end-of-text token, and cut into rows that are scored whole.",
        "tokens": f"the tokens in {inputs} are scored, but for those that {LABELS} or a mask leaves out.",
        "chat": f"of the chats in {inputs}, only the assistant's turns are scored.",
    }.get(columns.kind, f"{answered}{as_turns or ' with an end-of-text token'}.")


def unread_columns(names: list[str], columns: TextColumns, is_chat: bool, ignored: Collection[str]) -> list[str]:
    optional = set(optional_columns(columns, is_chat)) - set(map(loosely, ignored))
    return [name for name in names if name not in columns.names and loosely(name) not in optional]


def unread_warnings(location: str, unread: list[str], ignored: Collection[str]) -> list[str]:
    meant = [name for name in unread if loosely(name) in set(_MEANT_FOR_TRAINING) - set(map(loosely, ignored))]
    if not meant:
        return []
    ways = {
        "chosen": "For DPO, set task.options.objective to preference. ",
        "instruction": f"To score only the answers, add text to {IGNORE_KEY}. " * ("output" in map(loosely, unread)),
    }
    way = "".join(ways.get(loosely(name), "") for name in meant)
    problem = f"Training does not read {abbreviated_list(meant)} in {location}."
    return [f"{problem} {way}To train as it is, add {', '.join(meant)} to {IGNORE_KEY}."]
