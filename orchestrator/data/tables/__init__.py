"""Tables in CSV, TSV, Parquet and JSON Lines files and in workbooks, read as people save them."""

from orchestrator.data.tables.conventions import Conventions
from orchestrator.data.tables.reader import IN_FOLDERS, read_pieces, read_schema, read_table
from orchestrator.data.tables.table import Label, Labels, Table

__all__ = ["IN_FOLDERS", "Conventions", "Label", "Labels", "Table", "read_pieces", "read_schema", "read_table"]
