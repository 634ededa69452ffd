"""Text generation with a causal model, for `predict` and `generate`."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from orchestrator.errors import InputError
from orchestrator.tasks.builtin import Sampling
from orchestrator.tasks.huggingface.chat import Chat, TemplateError
from orchestrator.tasks.huggingface.encoding import Encoder
from orchestrator.tasks.huggingface.model import keeping_float64
from orchestrator.tasks.huggingface.objectives import Batch
from orchestrator.tasks.huggingface.state import context_length


class TextGenerator:
    """Completes prompts up to a stop token or the end of the model's context."""

    def __init__(self, encoder: Encoder, config: Any, generation: dict[str, Any]) -> None:
        self._encoder, self._tokenizer = encoder, encoder.tokenizer
        self.context = context_length(config, self._tokenizer, classifies=False)
        end_tokens = self._tokenizer.convert_tokens_to_ids(encoder.chat.end_tokens) if encoder.chat else []
        usual = generation.get("eos_token_id")
        stops = [*end_tokens, self._tokenizer.eos_token_id, *(usual if isinstance(usual, list) else [usual])]
        self.stops = [token for token in dict.fromkeys(stops) if token is not None]

    def complete(self, model: Any, batch: Batch, max_tokens: int) -> list[str]:
        """The greedy completion of each row."""
        lengths = batch["attention_mask"].sum(1).tolist()
        prompts = [tokens[:length] for tokens, length in zip(batch["input_ids"], lengths, strict=True)]
        # Rows with less room left in the context go apart, so that none is cut short by its neighbours.
        by_room, completions = defaultdict(list), {}
        for row, length in enumerate(lengths):
            by_room[min(max_tokens, self.context - length)].append(row)
        for room, rows in by_room.items():
            generated = self._generate(model, [prompts[row] for row in rows], Sampling(room, 0, None))
            for row, tokens in zip(rows, generated.tolist(), strict=True):
                completions[row] = self._text(prompts[row].tolist(), tokens)
        return [completions[row] for row in range(len(prompts))]

    def stream(self, model: Any, text: str, sampling: Sampling) -> Iterator[str]:
        """Yield the completion of a text, piece by piece."""
        prompt, shown = self._prompt(text), ""
        sampling = Sampling(min(sampling.max_tokens, self.context - len(prompt)), sampling.temperature, sampling.top_k)
        generated: list[int] = []
        for token in self._tokens(model, torch.tensor(prompt, device=model.device), sampling):
            generated.append(token)
            # A token may end in the middle of a character.
            so_far = self._text(prompt, generated).rstrip("\N{REPLACEMENT CHARACTER}")
            yield so_far[len(shown) :]
            shown = max(shown, so_far, key=len)
        yield self._text(prompt, generated)[len(shown) :]

    def too_long(self, length: int) -> str:
        return f"has {length:,} tokens, which leaves no room in the model's context of {self.context:,}. Shorten it."

    def _prompt(self, text: str) -> list[int]:
        if chat := self._encoder.chat:
            try:
                text = chat.prompt(Chat([{"role": "user", "content": text}]))
            except TemplateError as error:
                raise InputError(f"The chat template refuses the prompt: {error}.") from None
        (tokens,) = self._encoder.prompts([text])
        if len(tokens) >= self.context:
            raise InputError(f"The prompt {self.too_long(len(tokens))}")
        return tokens

    def _tokens(self, model: Any, prompt: Tensor, sampling: Sampling) -> Iterator[int]:
        streamer = _Streamer()
        kind = prompt.device.type  # autocast belongs to a thread
        autocast = torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        with ThreadPoolExecutor(1) as pool:
            job = pool.submit(autocast(self._generate), model, [prompt], sampling, streamer=streamer)
            job.add_done_callback(lambda _: streamer.tokens.put(None))
            try:
                yield from iter(streamer.tokens.get, None)
            finally:
                streamer.is_cancelled = True
            job.result()

    def _generate(self, model: Any, prompts: list[Tensor], sampling: Sampling, **options: Any) -> Tensor:
        tokens = pad_sequence(prompts, batch_first=True, padding_value=self.stops[0], padding_side="left")
        mask = pad_sequence([torch.ones_like(prompt) for prompt in prompts], batch_first=True, padding_side="left")
        if sampling.temperature:
            options |= {"temperature": float(sampling.temperature), "top_k": sampling.top_k or 0}
        with keeping_float64(model):
            generated: Tensor = model.generate(
                input_ids=tokens,
                attention_mask=mask,
                max_new_tokens=sampling.max_tokens,
                do_sample=sampling.temperature > 0,
                eos_token_id=self.stops,
                pad_token_id=self.stops[0],
                use_cache=True,
                **options,
            )
        return generated[:, tokens.shape[1] :]

    def _text(self, prompt: list[int], generated: list[int]) -> str:
        """Decode a completion together with its prompt, since alone it could lose its first space."""
        answer = list(takewhile(lambda token: token not in self.stops, generated))
        before, both = self._tokenizer.decode([prompt, prompt + answer], clean_up_tokenization_spaces=False)
        text = str(both[len(before) :])
        return text.lstrip() if self._encoder.chat else text


class _Streamer:
    """The streamer to which transformers' `generate` hands the prompt, and then each token."""

    def __init__(self) -> None:
        self.tokens: SimpleQueue[int | None] = SimpleQueue()
        self.is_cancelled = False

    def put(self, tokens: Tensor) -> None:
        if self.is_cancelled:
            raise InterruptedError
        if tokens.ndim == 1:
            self.tokens.put(int(tokens[0]))

    def end(self) -> None:
        pass
