"""Tables in CSV, TSV, Parquet and JSON Lines files, read as people save them."""

from orchestrator.data.tables.labels import Label, Labels
from orchestrator.data.tables.table import IN_FOLDERS, Table, read_pieces, read_table

__all__ = ["IN_FOLDERS", "Label", "Labels", "Table", "read_pieces", "read_table"]
