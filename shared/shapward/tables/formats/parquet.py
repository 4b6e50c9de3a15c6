"""Reader for Parquet files written by `write_frame` or by other programs."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shapward.errors import TableError, format_names
from shapward.tables import limits
from shapward.tables.column_buffer import BATCH_CELL_COUNT, SpillBuffer
from shapward.tables.dataframe_conversion import normalize_array
from shapward.tables.number_formats import mask_values
from shapward.tables.parquet_storage import read_table_metadata
from shapward.tables.table import INVALID_DATES_NOTE, Column, Table


def read_parquet(path: Path, spill_buffer: SpillBuffer) -> Table:
    with pq.ParquetFile(path) as file:
        file_metadata, schema = file.metadata, file.schema_arrow
    row_groups = [file_metadata.row_group(group_index) for group_index in range(file_metadata.num_row_groups)]
    row_count = max(file_metadata.num_rows, sum(row_group.num_rows for row_group in row_groups))
    limits.check_shape(row_count, file_metadata.num_columns)
    limits.check_compression_ratio(
        sum(row_group.total_byte_size for row_group in row_groups), path.stat().st_size
    )
    if len(set(schema.names)) < len(schema.names):
        duplicate_names = [name for name, name_count in Counter(schema.names).items() if name_count > 1]
        raise TableError(
            f"The file has duplicate column names: {format_names(duplicate_names)}. Rename them."
        )
    nested_columns = [
        field.name for field in schema if getattr(field.type, "storage_type", field.type).num_fields
    ]
    flat_schema = schema.empty_table().drop_columns(nested_columns).schema if nested_columns else schema
    columns = {column.name: column for column in _read_columns(path, flat_schema, row_count, spill_buffer)}
    if table_metadata := read_table_metadata(schema):
        return table_metadata.build_table(columns)
    table = Table(list(columns.values()))
    if nested_columns:
        table.notes.append(f"Columns of lists or records were left out: {format_names(nested_columns)}.")
    try:
        _restore_index(table, (schema.pandas_metadata or {}).get("index_columns", []), spill_buffer)
    except (ValueError, KeyError, TypeError, AttributeError):
        table.notes.append("The index that pandas saved with the table could not be read.")
    return table


def _read_columns(
    path: Path, schema: pa.Schema, row_count: int, spill_buffer: SpillBuffer
) -> Iterator[Column]:
    """Yield the columns of `schema` from the file at `path`, reading them in batches.

    Text columns are read dictionary-encoded and their decoded size is checked first, because a small file
    can repeat a long string in every row.
    """
    text_columns = [
        field.name for field in schema if "string" in str(field.type) or "binary" in str(field.type)
    ]
    columns_per_batch = max(BATCH_CELL_COUNT // max(row_count, 1), 1)
    column_names, total_text_bytes = schema.names, 0
    with pq.ParquetFile(path, read_dictionary=text_columns, pre_buffer=False) as file:
        for start in range(0, len(column_names), columns_per_batch):
            batch = file.read(column_names[start : start + columns_per_batch], use_threads=False)
            for name, chunks in zip(batch.column_names, batch.columns, strict=True):
                text_bytes = sum(map(_count_text_bytes, chunks.chunks))
                total_text_bytes += text_bytes
                limits.check_limit(text_bytes, limits.MAX_COLUMN_BYTES, "bytes in one column")
                limits.check_compression_ratio(
                    total_text_bytes, max(path.stat().st_size, row_count * len(column_names) // 8)
                )
                values, notes = _convert_values(chunks)
                column = Column(name, spill_buffer.create_column(values), notes=notes)
                if pa.types.is_dictionary(field_type := schema.field(name).type):
                    categories = normalize_array(chunks.combine_chunks().dictionary).to_pylist()
                    column = replace(column, levels=categories, ordered=field_type.ordered)
                yield column


def _convert_values(chunks: pa.ChunkedArray) -> tuple[pa.Array, tuple[str, ...]]:
    """Return the values in `chunks` and notes on them. One invalid string or date does not fail the file."""
    try:
        values = normalize_array(chunks)
    except pa.ArrowInvalid:
        if "binary" not in str(chunks.type):
            raise
        texts = [
            None if cell is None else cell.decode("utf-8", "backslashreplace") for cell in chunks.to_pylist()
        ]
        return pa.array(texts, pa.string()), (
            "Bytes that are not UTF-8 were written as escapes, such as \\xb5.",
        )
    if pa.types.is_date(values.type):
        is_invalid = pc.or_(pc.less(values, date.min), pc.greater(values, date.max))
        if is_invalid.true_count:
            return mask_values(values, is_invalid), (INVALID_DATES_NOTE.format(count=is_invalid.true_count),)
    return values, ()


def _count_text_bytes(chunk: pa.Array) -> int:
    if not pa.types.is_dictionary(chunk.type):
        return 0
    return pc.sum(pc.binary_length(chunk.dictionary).take(chunk.indices)).as_py() or 0


def _restore_index(table: Table, index_descriptors: list[Any], spill_buffer: SpillBuffer) -> None:
    """Restore the pandas index in `table`. A named index becomes the id column; an unnamed one remains."""
    for descriptor in index_descriptors:
        if isinstance(descriptor, dict):
            if (descriptor["start"], descriptor["step"], descriptor["name"]) == (0, 1, None):
                continue
            range_values = pa.array(descriptor["start"] + descriptor["step"] * np.arange(table.row_count))
            column = Column(descriptor["name"], spill_buffer.create_column(range_values))
        elif (stored_column := table.get_column(descriptor)) is not None:
            table.columns.remove(stored_column)
            column = (
                replace(stored_column, name=None)
                if descriptor.startswith("__index_level_")
                else stored_column
            )
        else:
            continue
        if column.name is None or table.get_column(column.name):
            table.index.append(column)
        else:
            table.columns.insert(0, column)
            table.id_column = str(column.name) if len(index_descriptors) == 1 else None
