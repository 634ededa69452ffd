"""Settling how rows become tokens: the tokenizer, its padding and template, and the longest row."""

from typing import Any

from orchestrator.config.huggingface import HuggingFaceOptions
from orchestrator.errors import InputError
from orchestrator.tasks.huggingface import chat
from orchestrator.tasks.huggingface.base import KEY, Base, context_length, library
from orchestrator.tasks.huggingface.fitted import Columns, Fitted, Reading
from orchestrator.tasks.pretrained import as_files, from_files

_AUTO_MAX_LENGTH = 2048  # one stray row as long as a modern context would run out of memory hours into a run
_LENGTH = "task.options.max_length"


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
