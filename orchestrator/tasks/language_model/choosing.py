"""The model's sizes and its vocabulary, from the options and from the run that it starts from."""

import json
from collections.abc import Collection

from orchestrator.config.language_model import BYTES, CHARACTERS, GPT2_TOKENIZER, PRESETS, LanguageModelOptions
from orchestrator.errors import InputError
from orchestrator.tasks.language_model.corpus import Corpus
from orchestrator.tasks.language_model.fitted import Shape, Vocabulary
from orchestrator.tasks.language_model.tokenizers import BYTE_VOCABULARY, KEY, fetch_vocabulary

_UNFETCHED_GPT2 = Vocabulary(tokenizer=GPT2_TOKENIZER, size=50_257, end_of_text=50_256)
_ASSUMED_CHARACTERS = 100


def choose_shape(options: LanguageModelOptions, origin: Shape | None) -> Shape:
    sizes = origin.model_dump() if origin and not options.preset else PRESETS[options.preset or "small"]
    shape = Shape(**{name: getattr(options, name) or size for name, size in sizes.items()})
    key = "task.options.heads"
    if shape.width % shape.heads:
        raise InputError(f"{key}: {shape.heads} heads do not divide a width of {shape.width}. Change one.", key=key)
    if origin and origin.width == shape.width and origin.heads != shape.heads:
        # The weights would load, since no tensor's shape tells the heads.
        raise InputError(
            f"{key}: the run in task.init_from has {origin.heads} heads, and its weights mean nothing with "
            f"{shape.heads}. Set this to {origin.heads}.",
            key=key,
        )
    return shape


def choose_vocabulary(
    options: LanguageModelOptions, origin: Vocabulary | None, corpora: Collection[Corpus], estimate: bool
) -> tuple[Vocabulary, list[str]]:
    """The vocabulary, and warnings. A plan may have no corpora."""
    name, has_text = options.tokenizer or GPT2_TOKENIZER, any(corpus.is_text for corpus in corpora)
    if origin:
        _check_agrees(options, origin)
        is_wanted = origin == _UNFETCHED_GPT2 and has_text
        return fetch_vocabulary(GPT2_TOKENIZER) if is_wanted else origin, []
    if options.vocabulary_size:
        return Vocabulary(tokenizer=None, size=options.vocabulary_size), []
    if name == BYTES:
        return BYTE_VOCABULARY, []
    if name == GPT2_TOKENIZER and not has_text:
        return (_UNFETCHED_GPT2, []) if estimate else _gpt2_for_token_files()
    if not corpora:
        size = _ASSUMED_CHARACTERS if name == CHARACTERS else _UNFETCHED_GPT2.size
        return Vocabulary(tokenizer=name, size=size), [f"The vocabulary of {size:,} is assumed too."]
    return _characters(corpora) if name == CHARACTERS else fetch_vocabulary(name), []


def _characters(corpora: Collection[Corpus]) -> Vocabulary:
    if not all(corpus.is_text for corpus in corpora):
        raise InputError(
            f"{KEY}: the characters are learnt from text, and a .bin file has only ids. Give the text, or replace "
            "this with task.options.vocabulary_size.",
            key=KEY,
        )
    characters = "".join(sorted({character for corpus in corpora for character in corpus.characters()}))
    return Vocabulary(tokenizer=CHARACTERS, size=len(characters), characters=characters)


def _gpt2_for_token_files() -> tuple[Vocabulary, list[str]]:
    """Training on ids needs only their number, and many clusters cannot reach the hub."""
    try:
        return fetch_vocabulary(GPT2_TOKENIZER), []
    except InputError as error:
        return _UNFETCHED_GPT2, [f"The run keeps no tokenizer, so generate and export will have to fetch it. {error}"]


def _check_agrees(options: LanguageModelOptions, origin: Vocabulary) -> None:
    if options.vocabulary_size not in (None, origin.size):
        key = "task.options.vocabulary_size"
    elif options.tokenizer not in (None, origin.tokenizer) and not _has_same_tokens(str(options.tokenizer), origin):
        key = KEY
    else:
        return
    kind = f"the tokenizer {origin.tokenizer}" if origin.tokenizer else "no tokenizer"
    raise InputError(
        f"{key}: the run in task.init_from has {kind} and {origin.size:,} ids, and its weights mean nothing with "
        "others. Remove this setting to keep them.",
        key=key,
    )


def _has_same_tokens(name: str, origin: Vocabulary) -> bool:
    """One tokenizer goes by many names."""
    if name in (CHARACTERS, BYTES) or not origin.files:
        return False
    ours, theirs = (json.loads(one.files["tokenizer.json"]) for one in (fetch_vocabulary(name), origin))
    return all(ours["model"].get(part) == theirs["model"].get(part) for part in ("vocab", "merges"))
