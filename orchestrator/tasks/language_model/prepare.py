"""Preparing a new run or a plan: choosing the model's sizes and vocabulary, and reading the corpus."""

import json
from collections.abc import Collection

from orchestrator.config.data import DataConfig
from orchestrator.data.splits import HELD_OUT, locations_of, split_of
from orchestrator.errors import InputError
from orchestrator.formatting import counted
from orchestrator.tasks.language_model.corpus import Corpus, sources_in, span_of
from orchestrator.tasks.language_model.spec import BYTES, CHARACTERS, GPT2_TOKENIZER, PRESETS, LanguageModelOptions
from orchestrator.tasks.language_model.state import LanguageModelState, Shape, Vocabulary
from orchestrator.tasks.language_model.token_files import TokenStream
from orchestrator.tasks.language_model.tokenizers import BYTE_VOCABULARY, TOKENIZER_KEY, fetch_vocabulary

_UNFETCHED_GPT2 = Vocabulary(tokenizer=GPT2_TOKENIZER, size=50_257, end_of_text=50_256)
_ASSUMED_CHARACTERS, _ASSUMED_TOKENS = 100, 100 * 10**9  # by a plan without data
_AMPLE_HELD_OUT = 10**7


def fit(
    data: DataConfig, options: LanguageModelOptions, origin: LanguageModelState | None, estimate: bool
) -> tuple[LanguageModelState, dict[str, TokenStream]]:
    """Return what the run stores, and the stream of each split that has files of its own."""
    if data.train is None and not estimate:
        raise InputError(
            "data.train is not set. Pass data.train=PATH: text, JSON Lines, Parquet or .bin tokens.", key="data.train"
        )
    shape = choose_shape(options, origin.shape if origin else None)
    corpora, conventions = {}, None
    for split, location in locations_of(data).items():  # train comes first
        corpora[split] = Corpus(location, data, options.text, estimate, conventions if split in HELD_OUT else None)
        conventions = conventions or corpora[split].conventions()
    vocabulary, caveats = _choose_vocabulary(options, origin.vocabulary if origin else None, corpora.values(), estimate)
    streams: dict[str, TokenStream] = {}
    width = None
    for split, corpus in corpora.items():
        streams[split] = corpus.stream(vocabulary, width if split in HELD_OUT else None)
        width = width if split in HELD_OUT else width or streams[split].width
    warnings = [warning for stream in streams.values() for warning in stream.warnings]
    if data.train is None:
        streams["train"] = TokenStream.placeholder(_ASSUMED_TOKENS, "assumed")
        warnings.append(f"data.train is not set, so this assumes {_ASSUMED_TOKENS:,} tokens. Pass data.train=PATH.")
    lengths = {
        split: sum(_checked_length(split, key, streams[key], data, shape) for key in sources_in(split, data).values())
        for split in ("train", *HELD_OUT)
        if split == "train" or getattr(data, split)
    }
    state = LanguageModelState(
        shape=shape,
        vocabulary=vocabulary,
        lengths={split: stream.length for split, stream in streams.items()},
        checksums={split: stream.checksum for split, stream in streams.items()},
        conventions=conventions,
        token_width=width,
        description=_description(shape, vocabulary, streams, lengths),
        warnings=warnings + caveats + (_warnings(data, corpora, lengths) if data.train else []),
    )
    return state, streams


def choose_shape(options: LanguageModelOptions, origin: Shape | None) -> Shape:
    """The model's sizes: each from its option, or else the preset, or else the run in `task.init_from`."""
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


def _choose_vocabulary(
    options: LanguageModelOptions, origin: Vocabulary | None, corpora: Collection[Corpus], estimate: bool
) -> tuple[Vocabulary, list[str]]:
    """Return the vocabulary, and warnings about it. A plan may have no corpora."""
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
            f"{TOKENIZER_KEY}: the characters are learnt from text, and a .bin file has only ids. Give the text, or "
            "replace this with task.options.vocabulary_size.",
            key=TOKENIZER_KEY,
        )
    characters = "".join(sorted({character for corpus in corpora for character in corpus.characters()}))
    return Vocabulary(tokenizer=CHARACTERS, size=len(characters), characters=characters)


def _gpt2_for_token_files() -> tuple[Vocabulary, list[str]]:
    """GPT-2's vocabulary, or only its size: that is all that ids need, and many clusters cannot reach the hub."""
    try:
        return fetch_vocabulary(GPT2_TOKENIZER), []
    except InputError as error:
        return _UNFETCHED_GPT2, [f"The run keeps no tokenizer, so generate and export will have to fetch it. {error}"]


def _check_agrees(options: LanguageModelOptions, origin: Vocabulary) -> None:
    if options.vocabulary_size not in (None, origin.size):
        key = "task.options.vocabulary_size"
    elif options.tokenizer not in (None, origin.tokenizer) and not _has_same_tokens(str(options.tokenizer), origin):
        key = TOKENIZER_KEY
    else:
        return
    kind = f"the tokenizer {origin.tokenizer}" if origin.tokenizer else "no tokenizer"
    raise InputError(
        f"{key}: the run in task.init_from has {kind} and {origin.size:,} ids, and its weights mean nothing with "
        "others. Remove this setting to keep them.",
        key=key,
    )


def _has_same_tokens(name: str, origin: Vocabulary) -> bool:
    """Whether `name` is just another name for the tokenizer of `origin`."""
    if name in (CHARACTERS, BYTES) or not origin.files:
        return False
    ours, theirs = (json.loads(one.files["tokenizer.json"]) for one in (fetch_vocabulary(name), origin))
    return all(ours["model"].get(part) == theirs["model"].get(part) for part in ("vocab", "merges"))


def _checked_length(split: str, source: str, stream: TokenStream, data: DataConfig, shape: Shape) -> int:
    """The tokens of a split in one of its streams."""
    length, location = len(span_of(split, data, stream.length)), locations_of(data).get(source)
    if split == "train" and length <= shape.context:
        raise InputError(
            f"{location} leaves {length:,} token(s) for training, and one example needs "
            f"{shape.context + 1:,}. Give more text, or lower task.options.context.",
            key="data.train",
        )
    if length < 2:
        raise InputError(
            f"data.{split} has {length} token(s) of {location}, so there is none to predict. Give more, or set it to "
            "null.",
            key=f"data.{split}",
        )
    return length


def _description(
    shape: Shape, vocabulary: Vocabulary, streams: dict[str, TokenStream], lengths: dict[str, int]
) -> list[str]:
    tokenizer = f"The tokenizer is {vocabulary.tokenizer}" if vocabulary.tokenizer else "There is no tokenizer"
    return [
        f"GPT-2 with {counted(shape.layers, 'layer')}, {counted(shape.heads, 'head')}, width {shape.width:,} "
        f"and context {shape.context:,}: {shape.parameter_count(vocabulary.size):,} parameters.",
        f"{tokenizer}, with a vocabulary of {vocabulary.size:,}.",
        *(f"data.{split} has {stream.length:,} tokens ({stream.source})." for split, stream in streams.items()),
        f"Tokens: {', '.join(f'{length:,} {split}' for split, length in lengths.items())}.",
    ]


def _warnings(data: DataConfig, corpora: dict[str, Corpus], lengths: dict[str, int]) -> list[str]:
    warnings = []
    trained_on = {file.path for key, corpus in corpora.items() if split_of(key) == "train" for file in corpus.files}
    for split in HELD_OUT:
        if split in corpora:
            if shared := [file.path for file in corpora[split].files if file.path in trained_on]:
                warnings.append(f"{shared[0]} is in both data.train and data.{split}, so it is not held out.")
        elif lengths.get(split, 0) > 10 * _AMPLE_HELD_OUT:
            fraction = getattr(data, split) * _AMPLE_HELD_OUT / lengths[split]
            warnings.append(
                f"data.{split} keeps {lengths[split]:,} tokens out of training, and each evaluation reads them all. "
                f"Ten million are plenty: set data.{split}={fraction:.1g}."
            )
    if data.target:
        warnings.append("A language model has no data.target. The column of text is task.options.text.")
    return warnings
