"""Text generation for `predict` and `generate`."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import takewhile
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from orchestrator.errors import InputError
from orchestrator.tasks.builtin import NO_SYSTEM_PROMPT, Sampling
from orchestrator.tasks.huggingface.batches import Batch, rows_of
from orchestrator.tasks.huggingface.chat import Chat, TemplateError
from orchestrator.tasks.huggingface.encoding import Encoder
from orchestrator.tasks.huggingface.float64 import keeping_float64
from orchestrator.tasks.huggingface.state import context_length

_OPENINGS = ("decoder_start_token_id", "forced_bos_token_id")  # how a decoder's text begins


class TextGenerator:
    """Completes prompts up to a stop token or the end of the model's context."""

    def __init__(self, encoder: Encoder, config: Any, generation: dict[str, Any]) -> None:
        self._encoder, self._tokenizer = encoder, encoder.tokenizer
        self._has_encoder = encoder.settings.objective == "seq2seq"
        self._context = context_length(config, self._tokenizer, encoder.settings.objective)
        self._openings = {name: generation[name] for name in _OPENINGS if self._has_encoder and name in generation}
        end_tokens = self._tokenizer.convert_tokens_to_ids(encoder.chat.end_tokens) if encoder.chat else []
        usual = generation.get("eos_token_id")
        stops = [*end_tokens, self._tokenizer.eos_token_id, *(usual if isinstance(usual, list) else [usual])]
        self.stops = [token for token in dict.fromkeys(stops) if token is not None]
        start = {"decoder_start_token_id": config.decoder_start_token_id} if self._has_encoder else {}
        self.settings = start | generation | {"eos_token_id": self.stops}
        """For the generation_config.json of an export."""

    def complete(self, model: Any, batch: Batch, max_tokens: int) -> list[str]:
        """The greedy completion of each row."""
        prompts = rows_of(batch)
        # Rows with less room left in the context go apart, so that none is cut short by its neighbours.
        by_room, completions = defaultdict(list), {}
        for row, prompt in enumerate(prompts):
            by_room[min(max_tokens, self.room_after(len(prompt)))].append(row)
        for room, rows in by_room.items():
            generated = self._generate(model, [prompts[row] for row in rows], Sampling(room, 0, None))
            for row, tokens in zip(rows, generated.tolist(), strict=True):
                completions[row] = self._text(prompts[row].tolist(), tokens)
        return [completions[row] for row in range(len(prompts))]

    def stream(self, model: Any, text: str, sampling: Sampling, system: str | None = None) -> Iterator[str]:
        """Yield the completion of a text, piece by piece."""
        prompt, shown = self._prompt(text, system), ""
        sampling = replace(sampling, max_tokens=min(sampling.max_tokens, self.room_after(len(prompt))))
        generated: list[int] = []
        for token in self._tokens(model, torch.tensor(prompt, device=model.device), sampling):
            generated.append(token)
            # A token may end in the middle of a character.
            so_far = self._text(prompt, generated).rstrip("\N{REPLACEMENT CHARACTER}")
            yield so_far[len(shown) :]
            shown = max(shown, so_far, key=len)
        yield self._text(prompt, generated)[len(shown) :]

    def room_after(self, length: int) -> int:
        """The tokens that can be written after a prompt of this length."""
        return self._context - (1 if self._has_encoder else length)

    def too_long(self, length: int) -> str:
        return f"has {length:,} tokens, which leaves no room in the model's context of {self._context:,}. Shorten it."

    def _prompt(self, text: str, system: str | None) -> list[int]:
        if system is not None and not self._encoder.chat:
            raise InputError(NO_SYSTEM_PROMPT)
        if template := self._encoder.chat:
            before = [] if system is None else [{"role": "system", "content": system}]
            try:
                if template.unwritten_field(chat := Chat([*before, {"role": "user", "content": text}])):
                    raise TemplateError("it writes no system message. Put that text into --prompt")
                text = template.prompt(chat)
            except TemplateError as error:
                raise InputError(f"The chat template refuses the prompt: {error}.") from None
        (tokens,) = self._encoder.prompts([text])
        if self.room_after(len(tokens)) < 1:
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
        side = "right" if self._has_encoder else "left"
        tokens = pad_sequence(prompts, batch_first=True, padding_value=self.stops[0], padding_side=side)
        mask = pad_sequence([torch.ones_like(prompt) for prompt in prompts], batch_first=True, padding_side=side)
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
                **self._openings | options,
            )
        return generated[:, 1 if self._has_encoder else tokens.shape[1] :]

    def _text(self, prompt: list[int], generated: list[int]) -> str:
        """Decode a completion together with its prompt, since alone it could lose its first space."""
        answer = list(takewhile(lambda token: token not in self.stops, generated))
        if self._has_encoder:
            return str(self._tokenizer.decode(answer, skip_special_tokens=True))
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
