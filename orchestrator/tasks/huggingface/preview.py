"""Rows as the model sees them, for `plan --show-rows`."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from orchestrator.tasks.huggingface.batches import Example

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # which a terminal would obey


def shown_row(example: Example, tokenizer: Any, sequence_names: Sequence[str], classes: Sequence[str]) -> str:
    """The decoded row, with each scored stretch, or the class, between [[ and ]]."""
    if classes:
        text = (
            f"{''.join(_stretches(tokenizer, example.tokens, [0] * len(example.tokens)))} [[{classes[example.label]}]]"
        )
    else:
        texts = ("".join(_stretches(tokenizer, one.tokens, one.marks)) for one in example.sequences())
        text = "\n".join(f"{name}: {own}" if name else own for name, own in zip(sequence_names, texts, strict=True))
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def _stretches(tokenizer: Any, tokens: Any, marks: Any) -> Iterator[str]:
    """Decode each run of scored or unscored tokens, with the scored ones in brackets.

    Each is decoded after all before it, since alone it could lose its first space.
    """
    before, end = "", 0
    for is_scored, run in groupby(marks):
        end += len(list(run))
        so_far = tokenizer.decode(list(map(int, tokens[:end])), clean_up_tokenization_spaces=False)
        so_far = so_far.rstrip("\N{REPLACEMENT CHARACTER}") if end < len(tokens) else so_far  # half of a character
        text, before = so_far[len(before) :], so_far
        yield f"[[{text}]]" if is_scored else text
