"""Finding out, for each location of a new run's data, what form its rows have."""

import re
from dataclasses import dataclass

from orchestrator.config.data import DataConfig
from orchestrator.data.splits import locations_of, split_of
from orchestrator.data.tables import Conventions, Table
from orchestrator.errors import InputError
from orchestrator.formatting import abbreviated_list
from orchestrator.tasks.huggingface.data import TableSource
from orchestrator.tasks.huggingface.forms import (
    COLUMN_OPTIONS,
    choose_columns,
    expected_names,
    has_columns,
    named_columns,
)
from orchestrator.tasks.huggingface.messages import MessageReader, parsed
from orchestrator.tasks.huggingface.raw_text import DocumentSource, are_text_files, starts_like_a_table
from orchestrator.tasks.huggingface.spec import HuggingFaceOptions
from orchestrator.tasks.huggingface.state import Form, ObjectiveName, TextColumns
from orchestrator.tasks.language_model.documents import Documents

_PRINTED_MESSAGES = re.compile(r"\[\{'(role|content|from|value)': ")


@dataclass(frozen=True)
class Location:
    """The files under one key of `locations_of`, and how they are read."""

    source: TableSource
    form: Form
    names: list[str]
    """All the columns that its first rows have."""


def open_source(location: str, data: DataConfig, form: Form, trained: Conventions | None) -> TableSource:
    """The source that reads a location in this form. `trained` is for all but a run's training files."""
    kind = DocumentSource if form.columns.kind == "documents" else TableSource
    return kind(location, data, form.columns.names, trained)


def find_locations(data: DataConfig, options: HuggingFaceOptions, objective: str) -> dict[str, Location]:
    """Find the form of the rows at each location.

    Held-out files are read as the training file is. Beside a mixture, each location has a form of its own.
    """
    locations: dict[str, Location] = {}
    for key, path in locations_of(data).items():
        if train := locations.get("train"):
            locations[key] = Location(open_source(path, data, train.form, train.form.conventions), train.form, [])
        else:
            locations[key] = _read_form(path, data, options, objective, is_one_of_many=key != "train")
    named, trained = named_columns(options), [one for key, one in locations.items() if split_of(key) == "train"]
    if "train" not in locations and not any(
        any(one.form.columns.keys) or has_columns(one.form.columns.names, named) for one in trained
    ):
        message = (
            f"task.options: no source of data.train has the columns {abbreviated_list(named)}. Name others, or none."
        )
        raise InputError(message, key="task.options")
    return locations


def objective_of(locations: dict[str, Location], given: str) -> ObjectiveName:
    """The objective that the forms are for. `given` is `auto` only where that is causal or preference."""
    kinds = {one.form.columns.kind == "preference": one.source.location for one in locations.values()}
    if len(kinds) > 1:
        message = (
            f"data.train: {kinds[True]} has preferences, and {kinds[False]} has not. Train on one after the other."
        )
        raise InputError(message, key="data.train")
    return ("preference" if True in kinds else "causal") if given == "auto" else given  # type: ignore[return-value]


def _read_form(
    path: str, data: DataConfig, options: HuggingFaceOptions, objective: str, is_one_of_many: bool
) -> Location:
    named = named_columns(options)
    source = TableSource(
        path,
        data,
        expected_names(options, data.target) + (expected_names(_unnamed(options), None) if is_one_of_many else []),
    )
    may_be_raw = objective in ("auto", "causal") and not data.target and are_text_files(source.files)
    if may_be_raw and (
        options.concatenate or ((is_one_of_many or not named) and not starts_like_a_table(source.files[0], data, named))
    ):
        columns = TextColumns(kind="documents", inputs=options.text[:1] or ["text"])
        conventions = Documents(source.files, path, data, columns.inputs[0]).conventions()
        form, names = Form(columns=columns, is_chat=False, conventions=conventions), []
    else:
        table = next(source.pieces())
        own = _unnamed(options) if is_one_of_many and not has_columns(table.names, named) else options
        columns, names = choose_columns(table, own, data.target, objective), table.names
        if options.concatenate and columns.kind == "text":
            columns = columns.model_copy(update={"kind": "documents"})
        is_chat = objective != "seq2seq" and _are_chats(table, columns, options)
        form = Form(columns=columns, is_chat=is_chat, conventions=table.conventions())
    return Location(open_source(path, data, form, None), form, names)


def _unnamed(options: HuggingFaceOptions) -> HuggingFaceOptions:
    return options.model_copy(update=dict.fromkeys(COLUMN_OPTIONS) | {"text": []})


def _are_chats(table: Table, columns: TextColumns, options: HuggingFaceOptions) -> bool:
    if columns.kind not in ("completion", "preference"):
        return columns.kind in ("chat", "instruction")
    reader = MessageReader(options.message_fields.renamed, {})
    first_cells = [parsed(table.values(name)[0]) for name in columns.names]
    for name, cell in zip(columns.names, first_cells, strict=True):
        if isinstance(cell, str) and _PRINTED_MESSAGES.match(cell):
            raise table.error(name, 0, "holds messages as NumPy prints them. Save the table as JSON Lines or Parquet.")
    # A lone object may be the very text that is to be learnt.
    return options.as_chat or any(isinstance(cell, list) and reader.holds_messages(cell) for cell in first_cells)
