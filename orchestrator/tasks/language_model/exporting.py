"""Writing the model and its tokenizer as transformers saves them."""

from pathlib import Path
from typing import Any

import torch

from orchestrator.config.language_model import BYTES, CHARACTERS
from orchestrator.tasks.language_model.fitted import Vocabulary
from orchestrator.tasks.language_model.model import GPT2
from orchestrator.tasks.language_model.tokenizers import END_OF_TEXT, fetch_vocabulary
from orchestrator.tasks.pretrained import from_files, import_transformers


def export(model: GPT2, vocabulary: Vocabulary, dropout: float, folder: Path) -> None:
    transformers, shape = import_transformers("export"), model.shape
    if vocabulary.tokenizer:
        tokenizer = _tokenizer(transformers, vocabulary)
        tokenizer.model_max_length = shape.context
        # GPT-2 would add the embedding of each token type, which some tokenizers give, to that of the token.
        names = ["input_ids", "attention_mask"]
        tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = names
        tokenizer.save_pretrained(folder)
    config = transformers.GPT2Config(
        vocab_size=vocabulary.size,
        n_positions=shape.context,
        n_embd=shape.width,
        n_layer=shape.layers,
        n_head=shape.heads,
        bos_token_id=vocabulary.end_of_text,
        eos_token_id=vocabulary.end_of_text,
        **dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), dropout),
    )
    with torch.device("meta"):
        theirs = transformers.GPT2LMHeadModel(config)
    theirs.load_state_dict(model.state_dict(), assign=True)
    theirs.tie_weights()
    theirs.save_pretrained(folder)


def _tokenizer(transformers: Any, vocabulary: Vocabulary) -> Any:
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

    if vocabulary.tokenizer == CHARACTERS:
        backend = Tokenizer(models.WordLevel({character: id_ for id_, character in enumerate(vocabulary.characters)}))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated"), decoders.Fuse()
        return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    if vocabulary.tokenizer == BYTES:
        # A printable byte is written as itself, and the others, in order, as the characters from 256 on.
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        stand_ins = (symbol for symbol in alphabet if ord(symbol) > 255)
        symbols = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
        backend = Tokenizer(models.BPE({symbol: id_ for id_, symbol in enumerate([*symbols, END_OF_TEXT])}, []))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END_OF_TEXT)
    return from_files(transformers.AutoTokenizer, vocabulary.files or fetch_vocabulary(str(vocabulary.tokenizer)).files)
