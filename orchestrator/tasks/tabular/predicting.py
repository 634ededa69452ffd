"""Rows that need no target, and answers in the table's own labels."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from orchestrator.config.data import DataConfig
from orchestrator.data.progress import say
from orchestrator.data.tables import IN_FOLDERS, read_pieces, read_schema
from orchestrator.data.tables.files import find_files
from orchestrator.data.tables.scratch import IN_MEMORY
from orchestrator.errors import InputError
from orchestrator.tasks.builtin import Inputs
from orchestrator.tasks.tabular.columns import Columns
from orchestrator.tasks.tabular.examples import Examples
from orchestrator.tasks.tabular.features import unknown_category_warnings


def read_inputs(location: str, data: DataConfig, columns: Columns) -> Iterator[Inputs]:
    files, _ = find_files(location, IN_FOLDERS)
    names = [column.name for column in columns.numbers] + [column.name for column in columns.categories]
    schema = read_schema(files, location, data, names)
    size, unknown = 0, np.zeros(len(columns.categories), np.int64)
    for piece in read_pieces(files, location, data, names):
        examples = Examples.of(piece, columns, np.zeros(len(piece)), IN_MEMORY)
        size, unknown = size + len(piece), unknown + examples.unknown_categories()
        yield Inputs(examples, piece.as_arrow(schema))
    if not size:
        raise InputError(f"{location} has no rows of data.")
    for warning in unknown_category_warnings("input", size, unknown, columns):
        say(f"Warning: {warning}")


def typed_labels(classes: Sequence[str]) -> list[Any]:
    """The classes as numbers or booleans, if they are spelt just as those are. So 007 stays text."""
    if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", label) for label in classes):
        return [int(label) for label in classes]
    if all(re.fullmatch(r"-?(0|[1-9][0-9]{0,6})(\.0|\.[0-9]{0,7}[1-9])?", label) for label in classes):
        return [float(label) for label in classes]
    if set(classes) == {"false", "true"}:
        return [label == "true" for label in classes]
    return list(classes)
