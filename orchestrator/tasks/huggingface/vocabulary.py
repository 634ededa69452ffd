"""Fitting a tokenizer and a model's config to each other: new tokens, and the size of the vocabulary."""

from typing import Any

from orchestrator.tasks.huggingface.rows import RowStats
from orchestrator.tasks.huggingface.spec import HuggingFaceOptions
from orchestrator.tasks.huggingface.state import NewTokens, model_error


def fit_vocabulary(tokenizer: Any, config: Any, options: HuggingFaceOptions) -> NewTokens | None:
    """Change both in place. Return the tokens whose embeddings a pretrained model has to be given."""
    text_config, before, earlier_end = config.get_text_config(), len(tokenizer), tokenizer.eos_token_id
    tokenizer.add_tokens([*options.new_tokens, *filter(None, [options.eos_token])], special_tokens=True)
    if options.eos_token:
        tokenizer.eos_token = options.eos_token
    if options.tokenizer and not options.pretrained:
        text_config.vocab_size = options.config.get("vocab_size", len(tokenizer))
        text_config.bos_token_id, text_config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
        # An embedding that is marked as padding never trains, and that token may also end a text.
        text_config.pad_token_id = (tokenizer.pad_token_id or 0) if config.is_encoder_decoder else None
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None and not options.pretrained:
        config.decoder_start_token_id = config.pad_token_id
    if len(tokenizer) == before:
        return None
    # Many models have spare embeddings, which the new tokens take first.
    base_size, text_config.vocab_size = text_config.vocab_size, max(text_config.vocab_size, len(tokenizer))
    ids, end = list(range(before, len(tokenizer))), tokenizer.eos_token_id
    replaced = {end: earlier_end} if end in ids and earlier_end is not None else {}
    return NewTokens(ids=ids, base_size=base_size, replaced=replaced) if options.pretrained else None


def check_tokens(summary: RowStats, config: Any) -> None:
    """Refuse tokens for which the model has no embedding."""
    size = getattr(config.get_text_config(), "vocab_size", None)
    if size and summary.largest_token >= size:
        raise model_error(
            f"the tokenizer gives the token {summary.largest_token:,}, but the model has only {size:,} "
            "embeddings. Take the model's own tokenizer, and list added tokens in task.options.new_tokens."
        )
