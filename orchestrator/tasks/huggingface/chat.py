"""Chat templates: rendering a conversation, and finding the assistant's turns in the text.

Few templates mark the assistant's turns, so the turns are found by comparing renderings.
"""

import copy
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from functools import cached_property, partial
from itertools import pairwise
from os.path import commonprefix
from typing import Any, NamedTuple

from orchestrator.errors import Fix, InputError

Message = dict[str, Any]

TEMPLATE_KEY = "task.options.chat_template"
THOUGHT_FIELDS = ("reasoning_content", "thinking", "reasoning", "thought")
ALPACA_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token }}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ m.content + '\\n\\n' }}"
    "{% elif m.role == 'user' %}{{ '### Instruction:\\n' + m.content + '\\n\\n' }}"
    "{% elif m.role == 'assistant' %}{{ '### Response:\\n' + m.content + eos_token }}{% endif %}{% endfor %}"
    "{{ '### Response:\\n' if add_generation_prompt }}"
)
"""For instructions, where the model has no template of its own."""
_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_END_OF_THOUGHT = "</think>"
_MARK = "\ue000"  # of the private use area, so in no template
_EXCHANGE = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _MARK}]


class Chat(NamedTuple):
    """A conversation, and the tools that the assistant may call in it."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] | None = None
    """For the template, such as `enable_thinking`."""

    def up_to(self, count: int) -> "Chat":
        return self._replace(messages=self.messages[:count])

    def replacing(self, number: int, message: Message) -> "Chat":
        return self._replace(messages=[*self.messages[:number], message, *self.messages[number + 1 :]])


class TemplateError(Exception):
    """The template refuses a conversation."""


def choose_template(tokenizer: Any, given: str | None, model: str) -> str:
    """The text of the template to use: the given one, or else the tokenizer's."""
    if given is None and not tokenizer.chat_template:
        raise InputError(
            f"The rows are chats, but {model} has no chat template. Choose a chat model, such as {_CHAT_MODEL}, "
            f"give a template's text in {TEMPLATE_KEY}, or use prompt and completion columns.",
            key="task.options.model",
            fix=Fix({"task.options.model": _CHAT_MODEL}, f"The rows are chats, so the model is {_CHAT_MODEL}."),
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
        self._written_forms: set[int] = set()
        self._keeps_thoughts = False

    def prompt(self, chat: Chat) -> str:
        """The text after which the assistant answers."""
        return self._render(chat, add_generation_prompt=True)

    @cached_property
    def thought_fields(self) -> list[str]:
        """The names under which the template takes an assistant's reasoning."""
        plain = self._render(exchange := Chat(_EXCHANGE))
        trials = {name: exchange.replacing(1, _EXCHANGE[1] | {name: "?"}) for name in THOUGHT_FIELDS}
        return [name for name, chat in trials.items() if not self._renders_as(chat, plain)]

    def segments(self, chat: Chat, to_the_end: bool = False) -> list[str]:
        """The rendered text, cut alternately into context and scored turn, up to the last such turn.

        With `to_the_end`, a turn that is the chat's last takes in what the template writes after it.
        """
        whole, cuts = self._render(chat), [0]
        for number, message in enumerate(chat.messages):
            if message["role"] == "assistant" and message.get("weight") != 0:
                start = max(self._start(chat, number, whole, cuts[-1]), cuts[-1])
                is_open = to_the_end and number == len(chat.messages) - 1
                cuts += [start, len(whole) if is_open else self._end(chat, number, whole, start)]
        return [whole[start:end] for start, end in pairwise(cuts)]

    def with_fitting_arguments(self, chat: Chat) -> Chat:
        """The chat with its calls' arguments as objects or as JSON in a string, whichever the template takes."""
        written = [call.get("arguments") for message in chat.messages for call in _calls(message)]
        if not (texts := [arguments for arguments in written if isinstance(arguments, str)]):
            if written and not self._can_render(chat):
                as_text = partial(json.dumps, ensure_ascii=False)
                return chat._replace(messages=[_with_arguments(message, as_text) for message in chat.messages])
            return chat
        with suppress(TemplateError):
            whole = self._render(chat)
            if all(text in whole and json.dumps(text) not in whole for text in texts):
                return chat
        return chat._replace(messages=[_with_arguments(message, _parsed) for message in chat.messages])

    def unwritten_field(self, chat: Chat) -> tuple[str, str] | None:
        """The name and a description of the first field without which the rendered text would be the same."""
        variables = (
            name for name, value in (chat.variables or {}).items() if value is not None and not _is_empty(value)
        )
        if unknown := [name for name in variables if name not in self._template]:
            return "chat_template_kwargs", f"{unknown[0]!r} in chat_template_kwargs"
        if number := self._turn_with_lost_thought(chat):
            return "content", f"a thought before {_END_OF_THOUGHT} in message {number}"
        trials = list(_without_each_field(chat))
        # Whether a template writes a field hangs on the roles and fields around it, so most rows need no trial.
        form = hash((*(message["role"] for message in chat.messages), *(trial[:3] for trial in trials)))
        if form in self._written_forms:
            return None
        whole = self._render(chat)
        for number, name, description, without in trials:
            if self._renders_as(without(), whole):
                # Many templates write a thought only while its turn is the last, as the model will see it in use.
                is_thought = name not in ("content", "tool_calls", "tools") and number < len(chat.messages) - 1
                so_far = chat.up_to(number + 1)
                if not is_thought or self._renders_as(without().up_to(number + 1), self._render(so_far)):
                    return name, description
        self._written_forms.add(form)
        return None

    def _turn_with_lost_thought(self, chat: Chat) -> int | None:
        """The number of a scored turn whose content starts with a thought that is cut out even from a last turn."""
        for number, message in enumerate(() if self._keeps_thoughts else chat.messages):
            thought, found, _ = message["content"].partition(_END_OF_THOUGHT)
            is_scored = message["role"] == "assistant" and message.get("weight") != 0
            if is_scored and found and thought.replace("<think>", "").strip():
                marked = message | {"content": message["content"].replace(found, _MARK + found, 1)}
                self._keeps_thoughts = _MARK in self._render(chat.up_to(number + 1).replacing(number, marked))
                return None if self._keeps_thoughts else number + 1
        return None

    def _renders_as(self, chat: Chat, text: str) -> bool:
        with suppress(TemplateError):
            return self._render(chat) == text
        return False

    def _can_render(self, chat: Chat) -> bool:
        with suppress(TemplateError):
            return bool(self._render(chat))
        return False

    def _start(self, chat: Chat, number: int, whole: str, earliest: int) -> int:
        if number and whole.startswith(prompt := self.prompt(chat.up_to(number))):
            return len(prompt)
        # The template writes earlier turns differently once more follow, so see where a changed answer first shows.
        if _is_plain(message := chat.messages[number]):
            return _common_prefix(whole, self._render(chat.replacing(number, message | {"content": _MARK})))
        if number and not self._header:  # as in Mistral's, where a turn starts as the one before it ends
            return self._end_as_last(chat, number - 1, whole, earliest)
        first = _common_prefix(whole, self._render(chat.replacing(number, _marked(message, "{mark}{text}"))))
        header = whole.rfind(self._header, earliest, first)
        return first if header < 0 else header + len(self._header)

    def _end(self, chat: Chat, number: int, whole: str, start: int) -> int:
        """Where a turn ends: at the first end token after all of its text, since each of its parts may have one."""
        message, so_far = chat.messages[number], self._render(chat.up_to(number + 1))
        limit = len(so_far) if whole.startswith(so_far) else len(whole)
        match = self._end_token.search(whole, start, limit)
        if match and _is_plain(message) and message["content"].strip() in whole[start : match.start()]:
            return match.end()
        last = self._last_of(chat, number, whole) or start
        if not whole.startswith(so_far) and number + 1 < len(chat.messages):
            following = chat.replacing(number + 1, _marked(chat.messages[number + 1], "{mark}{text}"))
            limit = _common_prefix(whole, self._render(following))
        if match := self._end_token.search(whole, max(start, last), limit):
            return match.end()
        return self._end_as_last(chat, number, whole, start)  # a call may have an end token of its own

    def _end_as_last(self, chat: Chat, number: int, whole: str, start: int) -> int:
        """Where a message ends, with what follows its words also when the chat stops there."""
        last, so_far = self._last_of(chat, number, whole) or start, self._render(chat.up_to(number + 1))
        closing = so_far[self._last_of(chat.up_to(number + 1), number, so_far) or len(so_far) :]
        return max(start, last + _common_prefix(whole[last:], closing))

    def _last_of(self, chat: Chat, number: int, text: str) -> int | None:
        """Where a message's own words end in the chat's `text`, if it has any there."""
        changed = self._render(chat.replacing(number, _marked(chat.messages[number], "{text}{mark}")))
        return None if changed == text else len(text) - _common_prefix(text[::-1], changed[::-1])

    @cached_property
    def _header(self) -> str:
        """What opens an earlier turn of the assistant. The last may have more, such as the start of a thought."""
        asked, answered = Chat(_EXCHANGE[:1]), self._render(Chat(_EXCHANGE * 2))
        return answered[_common_prefix(answered, self._render(asked)) : _common_prefix(answered, self.prompt(asked))]

    def _find_end_tokens(self) -> list[str]:
        # A last turn may end with another token than an earlier one.
        try:
            tails = self._render(Chat(_EXCHANGE * 2)).split(_MARK)[1:]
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

    def _render(self, chat: Chat, **options: bool) -> str:
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    chat.messages,
                    tools=chat.tools,
                    chat_template=self._template,
                    tokenize=False,
                    **options,
                    **chat.variables or {},
                )
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise TemplateError(str(error).strip().rstrip(".")) from None


def _common_prefix(first: str, second: str) -> int:
    """The length of the start that two texts have in common."""
    return len(commonprefix([first, second]))  # noqa: RUF071


def _is_plain(message: Message) -> bool:
    return not _fields(message).keys() - {"content"}


def _fields(message: Message) -> Message:
    """The fields that have something to say. Many templates pair a call and its result by their order alone."""
    unsaid = {"role", "weight", "id", "tool_call_id", *(["name"] if message["role"] == "tool" else [])}
    return {name: value for name, value in message.items() if name not in unsaid and not _is_empty(value)}


def _is_empty(value: Any) -> bool:
    return value in ([], {}) or (isinstance(value, str) and not value.strip())


def _without_each_field(chat: Chat) -> Iterator[tuple[int, str, str, Callable[[], Chat]]]:
    """For each field: its message's index, its name, a description, and a way to make the chat without it."""
    if chat.tools:
        yield 0, "tools", "the row's tools", partial(chat._replace, tools=None)
    for number, message in enumerate(chat.messages):
        where = f"of message {number + 1} ({message['role']})"
        for name, value in _fields(message).items():
            without = {"content": ""} | {key: member for key, member in message.items() if key != name}
            yield number, name, f"{name!r} {where}", partial(chat.replacing, number, without)
            for later in range(1, len(value)) if name == "tool_calls" and isinstance(value, list) else ():
                fewer = message | {name: value[:later] + value[later + 1 :]}
                yield number, name, f"call {later + 1} {where}", partial(chat.replacing, number, fewer)


def _marked(message: Message, form: str) -> Message:
    """The message with a mark before or after each of its texts, and one more argument in each call."""

    def mark(value: Any) -> Any:
        return value | {_MARK: _MARK} if isinstance(value, dict) else form.format(mark=_MARK, text=value)

    texts = {name: mark(value) for name, value in _fields(message).items() if isinstance(value, str)}
    return _with_arguments(message, mark) | texts


def _calls(message: Message) -> list[Message]:
    """The name and arguments of each call. OpenAI's form has them under "function"."""
    calls = message.get("tool_calls")
    found = [call.get("function", call) for call in calls if isinstance(call, dict)] if isinstance(calls, list) else []
    return [call for call in found if isinstance(call, dict)]


def _with_arguments(message: Message, change: Callable[[Any], Any]) -> Message:
    changed = copy.deepcopy(message)
    for call in _calls(changed):
        call["arguments"] = change(call.get("arguments", {}))
    return changed


def _parsed(arguments: Any) -> Any:
    if not isinstance(arguments, str):
        return arguments
    with suppress(json.JSONDecodeError):
        if isinstance(parsed := json.loads(arguments.strip() or "{}"), dict):
            return parsed
    raise TemplateError(f"it takes a call's arguments as a JSON object, which {arguments[:60]!r} is not")
