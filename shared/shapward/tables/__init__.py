"""Parsing, validation, joining and storage of input tables."""

from shapward.tables.id_columns import get_row_ids
from shapward.tables.missing_codes import validate_missing_codes
from shapward.tables.parquet_storage import load_table, write_frame
from shapward.tables.read_report import TableReport
from shapward.tables.reader import describe_table, read_table, store_table

__all__ = [
    "TableReport",
    "describe_table",
    "get_row_ids",
    "load_table",
    "read_table",
    "store_table",
    "validate_missing_codes",
    "write_frame",
]
