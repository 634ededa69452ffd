"""The `language-model` task, with the sampling of text from its model and the export to transformers."""

from collections.abc import Iterator, Mapping
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from orchestrator.config.data import DataConfig
from orchestrator.data.mixture import Mixture, sources_of
from orchestrator.data.splits import locations_of, split_of
from orchestrator.errors import InputError
from orchestrator.maths.flops import transformer_flops
from orchestrator.storage.paths import StoragePath
from orchestrator.task import Loss
from orchestrator.tasks.builtin import BuiltInTask, ChangedData, Sampling, decaying_only_matrices
from orchestrator.tasks.language_model.corpus import Corpus, sources_in, span_of
from orchestrator.tasks.language_model.documents import Piece
from orchestrator.tasks.language_model.model import GPT2, NO_TARGET, KVCache
from orchestrator.tasks.language_model.prepare import fit
from orchestrator.tasks.language_model.spec import BYTES, CHARACTERS, LanguageModelOptions
from orchestrator.tasks.language_model.state import LanguageModelState, Vocabulary
from orchestrator.tasks.language_model.token_files import Batch, TokenStream, Windows
from orchestrator.tasks.language_model.tokenizers import END_OF_TEXT, Tokenizer, fetch_vocabulary, tokenizer_of
from orchestrator.tasks.pretrained import from_files, import_transformers


class LanguageModelTask(BuiltInTask):
    """Predicts each token of a corpus from those before it."""

    def __init__(
        self,
        data: DataConfig,
        options: dict[str, Any],
        seed: int,
        data_state: dict[str, Any] | None,
        *,
        origin: dict[str, Any] | None = None,
        estimate: bool = False,
    ) -> None:
        self._data, self._options = data, LanguageModelOptions(**options)
        self._streams: dict[str, TokenStream] = {}
        if data_state is None:
            earlier = LanguageModelState.stored(origin) if origin else None
            self._state, self._streams = fit(data, self._options, earlier, estimate)
        else:
            self._state = LanguageModelState.stored(data_state)
            if estimate:  # a plan for a resume, whose cache may be gone
                self._streams = {
                    split: TokenStream.placeholder(size, "") for split, size in self._state.lengths.items()
                }
        self.data_state = self._state.model_dump(mode="json")
        self._shape, self._vocabulary = self._state.shape, self._state.vocabulary
        self.tokens_per_example = self._shape.context

    def model(self) -> GPT2:
        return GPT2(self._shape, self._vocabulary.size, self._options.dropout)

    def parameter_count(self) -> int:
        return self._shape.parameter_count(self._vocabulary.size)

    def optimizer(self, model: nn.Module, lr: float) -> list[dict[str, Any]]:
        return decaying_only_matrices(model)

    def dataset(self, split: str) -> Any:
        if split != "train" and getattr(self._data, split) is None:
            return None
        parts = {name: self._windows(split, source) for name, source in sources_in(split, self._data).items()}
        named = {name: part for name, part in parts.items() if name}
        return Mixture(named, self._data) if named and split == "train" else named or parts[None]

    def check_unchanged(self, split: str) -> None:
        self._windows(split_of(split), split)

    def _windows(self, split: str, source: str) -> Windows:
        if source not in self._streams:
            self._streams[source] = self._read_again(source)
        span = span_of(split, self._data, self._streams[source].length)
        # A training example is always whole, so that a count of examples is one of tokens.
        return Windows(self._streams[source], span, self._shape.context, keeps_rest=split != "train")

    def dataset_at(self, path: str) -> Windows:
        stream = self._read(path)
        if stream.length < 2:
            raise InputError(f"{path} has {stream.length} token(s), so there is none to predict.")
        return Windows(stream, range(stream.length), self._shape.context, keeps_rest=True)

    def files_at(self, location: str) -> list[StoragePath]:
        return Corpus(location, self._data, self._options.text).files

    def compares_only_samples(self, location: str) -> bool:
        return not Corpus(location, self._data, self._options.text).is_text

    def collate(self, examples: Any) -> Any:
        # `Windows.__getitems__` has made the batch already. Single examples come as a list.
        return tuple(super().collate(examples)) if isinstance(examples, list) else examples

    def loss(self, model: nn.Module, batch: Batch) -> Loss:
        tokens, targets = batch
        total, count = cast(GPT2, model).summed_loss(tokens, targets), (targets != NO_TARGET).sum()
        return Loss(total, count, {} if model.training else {"sums": torch.stack([total.double(), count])[None]})

    def flops_per_example(self, model: nn.Module) -> float:
        gpt, shape = cast(GPT2, model), self._shape
        matrices = [gpt.lm_head.weight, *(weight for weight in gpt.transformer.h.parameters() if weight.ndim == 2)]
        trained = sum(weight.numel() for weight in matrices if weight.requires_grad)
        return transformer_flops(shape.context, sum(map(torch.numel, matrices)), trained, shape.layers, shape.width)

    def metrics(self, outputs: Mapping[str, Tensor]) -> Mapping[str, float]:
        total, count = outputs["sums"].sum(0)
        return {"perplexity": (total / count).exp().item()}

    def metric_names(self) -> list[str]:
        return ["perplexity"]

    def describe(self) -> list[str]:
        return self._state.description + ([self.dataset("train").describe()] if sources_of(self._data) else [])

    def warnings(self) -> list[str]:
        return self._state.warnings

    def generate(self, model: nn.Module, prompt: str, sampling: Sampling) -> Iterator[str]:
        return _generate(cast(GPT2, model), self._vocabulary, prompt, sampling)

    def export(self, model: nn.Module, folder: Path) -> None:
        _export(cast(GPT2, model), self._vocabulary, self._options.dropout, folder)

    def _read(self, location: str, *, is_train: bool = False) -> TokenStream:
        trained, width = (None, None) if is_train else (self._state.conventions, self._state.token_width)
        return Corpus(location, self._data, self._options.text, trained=trained).stream(self._vocabulary, width)

    def _read_again(self, split: str) -> TokenStream:
        location = locations_of(self._data)[split]
        stream = self._read(location, is_train=split_of(split) == "train")
        if stream.checksum != self._state.checksums[split]:
            raise ChangedData("tokens", location, split)
        return stream


def _generate(model: GPT2, vocabulary: Vocabulary, prompt: str, sampling: Sampling) -> Iterator[str]:
    tokenizer = tokenizer_of(vocabulary, "generate")
    tokens = _starting_tokens(tokenizer, vocabulary, prompt)
    following = islice(_sample_tokens(model, tokens[:], sampling), sampling.max_tokens)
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
def _sample_tokens(model: GPT2, tokens: list[int], sampling: Sampling) -> Iterator[int]:
    context, device = model.shape.context, model.lm_head.weight.device
    caches = [KVCache(context) for _ in range(model.shape.layers)]
    while True:
        if len(tokens) <= context:
            hidden = model.transformer(torch.tensor([tokens[caches[0].length :]], device=device), caches)
        else:  # every token has moved to another position, so no key or value is of use again
            hidden = model.transformer(torch.tensor([tokens[-context:]], device=device))
        tokens.append(_sample_token(model.lm_head(hidden[0, -1]), sampling))
        yield tokens[-1]


def _sample_token(logits: Tensor, sampling: Sampling) -> int:
    if not sampling.temperature:
        return int(logits.argmax())
    best, ids = logits.double().topk(min(sampling.top_k or len(logits), len(logits)))
    return int(ids[torch.multinomial(((best - best[0]) / sampling.temperature).softmax(0), 1)])


def _export(model: GPT2, vocabulary: Vocabulary, dropout: float, folder: Path) -> None:
    """Write the model and its tokenizer as transformers saves them."""
    transformers, shape = import_transformers("export"), model.shape
    if vocabulary.tokenizer:
        tokenizer = _exported_tokenizer(transformers, vocabulary)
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


def _exported_tokenizer(transformers: Any, vocabulary: Vocabulary) -> Any:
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
