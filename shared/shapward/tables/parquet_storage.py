"""Table storage as Parquet, with categories, labels, index and id column in the schema metadata."""

from collections.abc import Iterable
from dataclasses import replace
from os import PathLike
from typing import IO, Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, ConfigDict, ValidationError

from shapward.errors import TableError
from shapward.tables.column_buffer import BATCH_CELL_COUNT, SpillBuffer
from shapward.tables.dataframe_conversion import from_frame, to_frame
from shapward.tables.table import Column, Table

FORMAT_VERSION = 1
_METADATA_KEY = b"shapward.table"

PathOrStream = str | PathLike[str] | IO[bytes]
_CategoryValue = bool | int | float | str


class _ColumnMetadata(BaseModel):
    """The stored fields of a `Column`, excluding its values. Names must match those of `Column`."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    name: int | str | None
    levels: list[_CategoryValue] | None = None
    ordered: bool = False
    labels: dict[str, _CategoryValue | list[_CategoryValue]] | None = None
    settled: bool = False
    missing_codes: tuple[str, ...] = ()


class TableMetadata(BaseModel):
    model_config = _ColumnMetadata.model_config

    format: int
    columns: dict[str, _ColumnMetadata]
    index: dict[str, _ColumnMetadata]
    id_column: str | None
    notes: list[str]
    sparse: bool = False

    def build_table(self, columns_by_key: dict[str, Column]) -> Table:
        """Build a `Table` by applying this metadata to the Parquet columns in `columns_by_key`."""

        def restore_columns(metadata_by_key: dict[str, _ColumnMetadata]) -> list[Column]:
            return [
                replace(columns_by_key[key], **dict(column_metadata))
                for key, column_metadata in metadata_by_key.items()
                if key in columns_by_key
            ]

        return Table(
            restore_columns(self.columns),
            restore_columns(self.index),
            self.id_column,
            True,
            list(self.notes),
            self.sparse,
        )


def read_table_metadata(schema: pa.Schema) -> TableMetadata | None:
    """Return the table metadata in `schema`, or None if it is absent or does not match the columns."""
    if _METADATA_KEY not in (schema.metadata or {}):
        return None
    try:
        table_metadata = TableMetadata.model_validate_json(schema.metadata[_METADATA_KEY])
    except ValidationError:
        table_metadata = None
    if table_metadata is None or table_metadata.format > FORMAT_VERSION:
        raise TableError(
            f"The table was stored by a newer Shapward (supported format: {FORMAT_VERSION}). Upgrade "
            "Shapward."
        )
    return table_metadata if [*table_metadata.columns, *table_metadata.index] == schema.names else None


def write_table(table: Table, target: PathOrStream) -> None:
    columns = {str(column.name): column for column in table.columns}
    index = {f"__shapward_index_{level_index}__": level for level_index, level in enumerate(table.index)}
    table_metadata = TableMetadata(
        format=FORMAT_VERSION,
        columns={key: _build_column_metadata(column) for key, column in columns.items()},
        index={key: _build_column_metadata(level) for key, level in index.items()},
        id_column=table.id_column,
        notes=table.notes,
        sparse=table.is_sparse,
    )
    columns_by_key = columns | index
    schema = pa.schema(
        [(key, column.buffer.type) for key, column in columns_by_key.items()],
        metadata={_METADATA_KEY: table_metadata.model_dump_json(exclude_defaults=True)},
    )
    dictionary_columns = [field.name for field in schema if not pa.types.is_floating(field.type)]
    row_group_size = max(2 * BATCH_CELL_COUNT // max(len(columns_by_key), 1), 512)
    with pq.ParquetWriter(
        target, schema, use_dictionary=dictionary_columns, write_statistics=False
    ) as writer:
        for start in range(0, table.row_count, row_group_size):
            arrays = [
                column.buffer.load_values(start, start + row_group_size) for column in columns_by_key.values()
            ]
            writer.write_batch(pa.record_batch(arrays, schema=schema), row_group_size=row_group_size)


def _build_column_metadata(column: Column) -> _ColumnMetadata:
    return _ColumnMetadata(**{name: getattr(column, name) for name in _ColumnMetadata.model_fields})


def write_frame(frame: pd.DataFrame, target: PathOrStream) -> None:
    """Write `frame` to `target` as Parquet. `read_table` restores its values, categories, names and index."""
    write_table(from_frame(frame, SpillBuffer()), target)


def load_table(source: PathOrStream, columns: Iterable[Any] | None = None) -> pd.DataFrame:
    """Load the table that `store_table` wrote to `source`. It equals `read_table` of the original files.

    If `columns` is specified, load only those columns and the id column. Unknown names are ignored.
    """
    with pq.ParquetFile(source, pre_buffer=False) as file:
        table_metadata = read_table_metadata(file.schema_arrow)
        if table_metadata is None:
            raise TableError("source is a Parquet file without matching Shapward metadata. Use read_table.")
        requested_keys = (
            set(table_metadata.columns) if columns is None else {table_metadata.id_column, *map(str, columns)}
        )
        keys = [*(key for key in table_metadata.columns if key in requested_keys), *table_metadata.index]
        row_count, spill_buffer, columns_by_key = file.metadata.num_rows, SpillBuffer(), {}
        columns_per_batch = max(BATCH_CELL_COUNT // max(row_count, 1), 1)
        for start in range(0, len(keys), columns_per_batch):
            batch = file.read(keys[start : start + columns_per_batch], use_threads=False)
            for key, chunks in zip(batch.column_names, batch.columns, strict=True):
                columns_by_key[key] = Column(key, spill_buffer.create_column(chunks.combine_chunks()))
    table = table_metadata.build_table(columns_by_key)
    columns_by_key.clear()
    return to_frame(table, row_count)
