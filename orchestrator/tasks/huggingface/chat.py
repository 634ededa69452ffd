"""Chat templates: rendering a conversation, and finding the assistant's turns in the text.

Few templates mark the assistant's turns, so the turns are found by comparing renderings.
"""

import re
from datetime import datetime
from itertools import pairwise
from os.path import commonprefix
from typing import Any

from orchestrator.errors import InputError

Message = dict[str, Any]

TEMPLATE_KEY = "task.options.chat_template"
_MARK = "\ue000"  # of the private use area, so in no template


class TemplateError(Exception):
    """The template refuses a conversation."""


def choose_template(tokenizer: Any, given: str | None, model: str) -> str:
    """The text of the template to use: the given one, or else the tokenizer's."""
    if given is None and not tokenizer.chat_template:
        raise InputError(
            f"The rows are chats, but {model} has no chat template. Choose a chat model, give a template's text in "
            f"{TEMPLATE_KEY}, or use prompt and completion columns.",
            key="task.options.model",
        )
    if given is not None and "messages" not in given:
        raise InputError(
            f"{TEMPLATE_KEY} must be the text of a Jinja template that writes out `messages`.", key=TEMPLATE_KEY
        )
    # Some templates write today's date, which would give a resume other tokens.
    return re.sub(
        r"""strftime_now\((["'])(.*?)\1\)""",
        lambda call: repr(datetime.now().strftime(call[2])),
        given or tokenizer.get_chat_template(),
    )


class ChatTemplate:
    """Renders conversations, and tells the assistant's text from the rest."""

    def __init__(self, tokenizer: Any, template: str) -> None:
        self._tokenizer, self._template = tokenizer, template
        self.end_tokens = self._find_end_tokens()
        """The special tokens that end an assistant's turn."""
        self._end_token = re.compile("|".join(map(re.escape, self.end_tokens)))

    def prompt(self, messages: list[Message]) -> str:
        """The text after which the assistant answers."""
        return self._render(messages, add_generation_prompt=True)

    def segments(self, messages: list[Message]) -> list[str]:
        """The rendered text, cut alternately into context and assistant's turn, up to the last such turn."""
        whole, cuts = self._render(messages), [0]
        for number, message in enumerate(messages):
            if message["role"] == "assistant":
                start = max(self._start(messages, number, whole), cuts[-1])
                cuts += [start, self._end(messages[: number + 1], whole, start)]
        return [whole[start:end] for start, end in pairwise(cuts)]

    def _start(self, messages: list[Message], number: int, whole: str) -> int:
        if number and whole.startswith(prompt := self.prompt(messages[:number])):
            return len(prompt)
        # The template writes earlier turns differently once more follow, so see where a changed answer first shows.
        changed = [*messages[:number], messages[number] | {"content": _MARK}, *messages[number + 1 :]]
        return len(commonprefix([whole, self._render(changed)]))  # noqa: RUF071

    def _end(self, so_far: list[Message], whole: str, start: int) -> int:
        limit = len(text) if whole.startswith(text := self._render(so_far)) else len(whole)
        content = so_far[-1]["content"].strip()
        if self._end_token.search(content) and (place := whole.find(content, start, limit)) >= 0:
            start = place + len(content)
        match = self._end_token.search(whole, start, limit)
        return match.end() if match else max(limit, start)

    def _find_end_tokens(self) -> list[str]:
        # A last turn may end with another token than an earlier one.
        exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}]
        try:
            tails = self._render(exchange * 2).split(_MARK)[1:]
        except TemplateError as error:
            raise InputError(
                f"The chat template fails: {error}. Give another in {TEMPLATE_KEY}.", key=TEMPLATE_KEY
            ) from None
        added = "|".join(re.escape(token) for token in self._tokenizer.get_added_vocab() if token.strip())
        end_tokens = [found[0] for tail in tails if added and (found := re.search(added, tail))]
        if not tails or len(end_tokens) < len(tails):
            raise InputError(
                "The chat template does not end the assistant's turns with a special token, so the model could not "
                f"learn to stop. Give one in {TEMPLATE_KEY} that writes {{{{ eos_token }}}} after each.",
                key=TEMPLATE_KEY,
            )
        return list(dict.fromkeys(end_tokens))

    def _render(self, messages: list[Message], **options: bool) -> str:
        try:
            return str(
                self._tokenizer.apply_chat_template(messages, chat_template=self._template, tokenize=False, **options)
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise TemplateError(str(error).strip().rstrip(".")) from None
