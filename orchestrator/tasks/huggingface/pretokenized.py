"""Reading rows that are tokens already: `input_ids`, with any labels and masks."""

from collections.abc import Collection, Iterator
from typing import Any

from orchestrator.data.tables import Table
from orchestrator.tasks.huggingface.chunked_loss import IGNORED
from orchestrator.tasks.huggingface.forms import LABELS, MASKS, PADDING, optional_cells
from orchestrator.tasks.huggingface.messages import parsed


class TokenReader:
    """Reads one table's rows."""

    def __init__(self, table: Table, name: str, vocabulary_size: int, ignored: Collection[str]) -> None:
        self._table, self._name, self._size = table, name, vocabulary_size
        optional = {one: optional_cells(table, one, ignored) for one in (LABELS, PADDING, *MASKS)}
        self._cells = {name: table.values(name)} | optional

    def causal_rows(self) -> Iterator[tuple[list[int], list[int]]]:
        """Each row's tokens without their padding, and whether each is scored."""
        for row in range(len(self._table)):
            tokens = self._tokens(self._name, row)
            marks = [1] * len(tokens)
            if self._cells[LABELS][row] is not None:
                labels = self._beside(LABELS, row, tokens)
                if any(label not in (IGNORED, token) for label, token in zip(labels, tokens, strict=True)):
                    problem = f"must have each token of {self._name} in its place, or {IGNORED}. Do not shift them."
                    raise self._table.error(LABELS, row, problem)
                marks = [int(label != IGNORED) for label in labels]
            for name in MASKS:
                marks = [mark & kept for mark, kept in zip(marks, self._mask(name, row, tokens), strict=True)]
            yield self._unpadded(tokens, row), self._unpadded(marks, row)

    def sources(self) -> Iterator[list[int]]:
        return (self._unpadded(self._tokens(self._name, row), row) for row in range(len(self._table)))

    def targets(self) -> Iterator[list[int]]:
        return (self._tokens(LABELS, row, skips=IGNORED) for row in range(len(self._table)))

    def _unpadded(self, values: list[int], row: int) -> list[int]:
        return [value for value, kept in zip(values, self._mask(PADDING, row, values), strict=True) if kept]

    def _tokens(self, name: str, row: int, skips: int | None = None) -> list[int]:
        tokens = [token for token in self._numbers(name, row) if token != skips]
        if (bad := next((token for token in tokens if not 0 <= token < self._size), None)) is not None:
            problem = f"has the token {bad}, and the model's tokenizer has {self._size:,}. Tokenize with that one."
            raise self._table.error(name, row, problem)
        return tokens

    def _mask(self, name: str, row: int, tokens: list[int]) -> list[int]:
        if self._cells[name][row] is None:
            return [1] * len(tokens)
        if not set(mask := self._beside(name, row, tokens)) <= {0, 1}:
            raise self._table.error(
                name, row, "must have only 0 and 1. Give one sequence a row: packing is done for you."
            )
        return mask

    def _beside(self, name: str, row: int, tokens: list[int]) -> list[int]:
        if len(values := self._numbers(name, row)) != len(tokens):
            problem = f"has {len(values):,} values for the {len(tokens):,} of {self._name}. Give one for each."
            raise self._table.error(name, row, problem)
        return values

    def _numbers(self, name: str, row: int) -> list[int]:
        cell: Any = parsed(self._cells[name][row])
        if not (isinstance(cell, list) and all(isinstance(value, int | float) and value % 1 == 0 for value in cell)):
            raise self._table.error(name, row, "is not a list of whole numbers, such as [1, 415, 2]. Mend the row.")
        return list(map(int, cell))
