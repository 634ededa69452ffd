"""Sampling text from the model."""

from collections.abc import Iterator
from itertools import islice, takewhile

import torch
from torch import Tensor

from orchestrator.errors import InputError
from orchestrator.tasks.builtin import Sampling
from orchestrator.tasks.language_model.fitted import Vocabulary
from orchestrator.tasks.language_model.model import GPT2, Memory
from orchestrator.tasks.language_model.texts import Piece
from orchestrator.tasks.language_model.tokenizers import Tokenizer, tokenizer_of


def generate(model: GPT2, vocabulary: Vocabulary, prompt: str, sampling: Sampling) -> Iterator[str]:
    tokenizer = tokenizer_of(vocabulary, "generate")
    tokens = _starting_tokens(tokenizer, vocabulary, prompt)
    following = islice(_following(model, tokens[:], sampling), sampling.max_tokens)
    # A token's text can depend on those before it, and a character can take several tokens.
    text = tokenizer.decode(tokens)
    shown = len(text)
    for token in takewhile(lambda token: token != vocabulary.end_of_text, following):
        tokens.append(token)
        text = tokenizer.decode(tokens)
        if len(whole := text.rstrip("\N{REPLACEMENT CHARACTER}")) > shown:
            yield whole[shown:]
            shown = len(whole)
    if text[shown:]:
        yield text[shown:]


def _starting_tokens(tokenizer: Tokenizer, vocabulary: Vocabulary, prompt: str) -> list[int]:
    if not prompt and vocabulary.end_of_text is not None:
        return [vocabulary.end_of_text]
    piece = Piece(prompt or "\n", lambda _, problem: InputError(f"--prompt: {problem}"))
    tokens: list[int] = tokenizer.encode([piece])[0].tolist()
    if not tokens:
        raise InputError("--prompt: this has no tokens, so the model has nothing to continue. Give some text.")
    return tokens


@torch.no_grad()
def _following(model: GPT2, tokens: list[int], sampling: Sampling) -> Iterator[int]:
    context, device = model.shape.context, model.lm_head.weight.device
    memories = [Memory(context) for _ in range(model.shape.layers)]
    while True:
        if len(tokens) <= context:
            hidden = model.transformer(torch.tensor([tokens[memories[0].length :]], device=device), memories)
        else:  # every token has moved to another position, so no key or value is of use again
            hidden = model.transformer(torch.tensor([tokens[-context:]], device=device))
        tokens.append(_choose(model.lm_head(hidden[0, -1]), sampling))
        yield tokens[-1]


def _choose(logits: Tensor, sampling: Sampling) -> int:
    if not sampling.temperature:
        return int(logits.argmax())
    best, ids = logits.double().topk(min(sampling.top_k or len(logits), len(logits)))
    return int(ids[torch.multinomial(((best - best[0]) / sampling.temperature).softmax(0), 1)])
