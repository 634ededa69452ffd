"""Reading the rows of a table as chats, whichever columns they are spread over."""

from collections.abc import Collection, Iterator
from itertools import takewhile
from typing import Any

from orchestrator.data.files import COLUMNAR
from orchestrator.data.tables import Table
from orchestrator.storage.paths import StoragePath
from orchestrator.tasks.huggingface.chat import Chat, Message
from orchestrator.tasks.huggingface.forms import HISTORY, SYSTEM, TOOLS, VARIABLES, instructions, optional_cells
from orchestrator.tasks.huggingface.messages import BadCell, MessageReader, is_sharegpt, parsed, without_nulls
from orchestrator.tasks.huggingface.state import IGNORE_KEY, TextColumns


class ChatReader:
    """Reads one table's rows. A prompt's own turns get the weight 0, so that only what answers it is scored."""

    def __init__(self, table: Table, columns: TextColumns, reader: MessageReader, ignored: Collection[str]) -> None:
        self._table, self._columns, self._reader = table, columns, reader
        # Such a file gives every object the keys of all the others, so there a null was never written.
        self._fills_in_nulls = StoragePath(table.paths[0]).extension in COLUMNAR
        self._beside = {name: optional_cells(table, name, ignored) for name in (TOOLS, SYSTEM, VARIABLES, HISTORY)}
        self._cells: dict[str, list[Any]] = {}

    def chats(self) -> Iterator[list[Chat]]:
        """Each row's chat, or its chosen and its rejected one."""
        columns = self._columns
        for row in range(len(self._table)):
            if columns.kind == "chat":
                yield [self._chat(row, self._prompt(row))]
                continue
            prompt, answers = self._prompt_and_answers(row)
            context = [one | {"weight": 0} if one["role"] == "assistant" else one for one in prompt]
            yield [self._chat(row, context + answer) for answer in answers]

    def prompts(self) -> Iterator[list[Chat]]:
        """Each row's chat up to where the model is to answer."""
        for row in range(len(self._table)):
            prompt = self._prompt(row) if self._columns.inputs else self._prompt_and_answers(row)[0]
            yield [self._chat(row, prompt[:-1] if prompt[-1]["role"] == "assistant" else prompt)]

    def _prompt(self, row: int) -> list[Message]:
        columns = self._columns
        if columns.kind != "instruction":
            role = None if columns.kind == "chat" else "user"
            return self._turns(columns.inputs[0], row, role) if columns.inputs else []
        if columns.kind not in self._cells:
            self._cells[columns.kind] = instructions(self._table, columns)
        history = self._value(self._beside[HISTORY][row]) or []
        if not (isinstance(history, list) and all(map(_is_exchange, history))):
            raise self._table.error(HISTORY, row, 'is not a list of pairs, as in [["question", "answer"]]. Mend it.')
        texts = [*(text for pair in history for text in pair), self._cells[columns.kind][row]]
        return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]

    def _prompt_and_answers(self, row: int) -> tuple[list[Message], list[list[Message]]]:
        names = self._columns.names[len(self._columns.inputs) :]
        prompt, answers = self._prompt(row), [self._turns(name, row, "assistant") for name in names]
        if all(answer[0]["role"] == "assistant" for answer in answers) and prompt:
            return prompt, answers
        # The answers are whole chats, which start with the prompt.
        pairs = zip(*(answer[:-1] for answer in answers), strict=False)
        shared = [turns[0] for turns in takewhile(lambda turns: turns[0] == turns[-1], pairs)]
        prompt = prompt[:-1] if prompt and prompt[-1]["role"] == "assistant" else prompt
        if prompt and len(answers) == 1:  # which shares all with itself
            last = prompt[-1]["content"].strip()
            shared = shared[: next((n for n, one in enumerate(shared, 1) if last in one["content"]), 0)]
        said = "\n".join(message["content"] for message in shared)
        if not shared or any(message["content"].strip() not in said for message in prompt):
            problem = "neither starts with the assistant's turn, nor with the row's prompt. Make it do one of these."
            raise self._table.error(names[0], row, problem)
        return shared, [answer[len(shared) :] for answer in answers]

    def _turns(self, name: str, row: int, role: str | None) -> list[Message]:
        """A cell's messages. With `role`, plain text is one turn of that role."""
        if name not in self._cells:
            self._cells[name] = self._table.values(name)
        value = self._value(cell := self._cells[name][row])
        if role and type(cell) in (str, int) and not self._reader.holds_messages(value):
            return [{"role": role, "content": str(cell)}]
        try:
            if cell is None:
                raise BadCell("has no value. Fill it in or remove the row.")
            return self._reader.read([value] if role and isinstance(value, dict) else value)
        except BadCell as error:
            raise self._table.error(name, row, str(error)) from None

    def _chat(self, row: int, messages: list[Message]) -> Chat:
        system, variables = self._beside[SYSTEM][row], self._value(self._beside[VARIABLES][row]) or {}
        if isinstance(system, list | dict):
            raise self._table.error(SYSTEM, row, f"is not text. Save it as text, or add {SYSTEM} to {IGNORE_KEY}.")
        if system and (text := str(system).strip()):
            first = messages[0] if messages else {"role": "", "content": ""}
            if first["role"] != "system":
                messages = [{"role": "system", "content": str(system)}, *messages]
            elif text not in first["content"]:
                problem = f"is not the chat's own system message. Remove one, or add {SYSTEM} to {IGNORE_KEY}."
                raise self._table.error(SYSTEM, row, problem)
        if not isinstance(variables, dict):
            raise self._table.error(
                VARIABLES, row, 'is not a JSON object, such as {"enable_thinking": false}. Mend it.'
            )
        return Chat(messages, self._tools(row), variables)

    def _tools(self, row: int) -> list[dict[str, Any]] | None:
        if not (tools := self._value(self._beside[TOOLS][row])):
            return None
        if not (isinstance(tools, list) and all(isinstance(parsed(tool), dict) for tool in tools)):
            raise self._table.error(
                TOOLS, row, f"is not a list of JSON objects. Mend it, or add {TOOLS} to {IGNORE_KEY}."
            )
        tools, first = list(map(parsed, tools)), self._cells.get(self._columns.names[0])
        if first and is_sharegpt(parsed(first[row])):  # which leaves out what OpenAI's form has around each
            return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
        return tools

    def _value(self, cell: Any) -> Any:
        return without_nulls(cell) if self._fills_in_nulls and not isinstance(cell, str) else parsed(cell)


def _is_exchange(pair: Any) -> bool:
    return isinstance(pair, list) and len(pair) == 2 and all(isinstance(text, str) for text in pair)
