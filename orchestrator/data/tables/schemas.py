"""One schema for rows from files, or stretches of JSON Lines, whose columns and types differ."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from orchestrator.data.tables.sheet import matching


def common_schema(known: pa.Schema, new: pa.Schema) -> pa.Schema:
    """The columns of both. Where no type holds the values of both, text does."""
    types = dict(zip(known.names, known.types, strict=True))
    unclaimed = [name for name in known.names if name not in new.names]
    for field in new:
        name = field.name if field.name in types else next(iter(matching(field.name, unclaimed)), field.name)
        pair = [pa.schema([(name, kind)]) for kind in (types.get(name, field.type), field.type)]
        try:
            types[name] = pa.unify_schemas(pair, promote_options="permissive").types[0]
        except pa.ArrowException:
            types[name] = pa.string()
    return pa.schema(types)


def conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    unclaimed = [name for name in table.column_names if name not in schema.names]
    present = set(table.column_names)
    columns = []
    for field in schema:
        names = [field.name] if field.name in present else matching(field.name, unclaimed)
        columns.append(_cast(table[names[0]], field.type) if names else pa.nulls(len(table), field.type))
    return pa.table(columns, schema=schema)


def as_text(values: Sequence[Any]) -> pa.Array:
    texts = [value if value is None or isinstance(value, str) else json.dumps(value, default=str) for value in values]
    return pa.array(texts, pa.string())


def _cast(values: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray | pa.Array:
    with suppress(pa.ArrowException):
        return values.cast(kind, safe=False)
    return as_text(values.to_pylist()) if kind == pa.string() else pa.array(values.to_pylist(), kind)
