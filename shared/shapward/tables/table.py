"""The intermediate representation of a table between parsing and DataFrame conversion or storage."""

from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from shapward.tables.column_buffer import ColumnBuffer

INVALID_DATES_NOTE = "{count} date(s) outside the years 1 to 9999 were read as missing."


@dataclass(frozen=True, eq=False)
class Column:
    name: Any
    """A string, or an integer if the file has no header. None for an unnamed index level."""
    buffer: ColumnBuffer
    levels: list[Any] | None = None
    """The categories of a categorical column, in the order of their codes."""
    ordered: bool = False
    labels: dict[str, Any] | None = None
    """The value labels of SPSS and Stata, as {label: code} or {label: [codes]}."""
    is_mixed: bool = False
    """Whether the column is stored as text although most of its cells are numeric."""
    settled: bool = False
    """Whether the `missing_codes` option has resolved which of the column's values are missing codes."""
    notes: tuple[str, ...] = ()
    missing_codes: tuple[str, ...] = ()
    """The values that the `missing_codes` option declared missing in this column."""

    def replace_values(self, values: pa.Array, *notes: str) -> "Column":
        return replace(
            self, buffer=self.buffer.spill_buffer.create_column(values), notes=(*self.notes, *notes)
        )


@dataclass(eq=False)
class Table:
    columns: list[Column]
    index: list[Column] = field(default_factory=list)
    """The index levels of the source DataFrame. Empty for a default RangeIndex."""
    id_column: str | None = None
    is_from_frame: bool = False
    """Whether the source is a DataFrame. Its index identifies the rows, so id detection is skipped."""
    notes: list[str] = field(default_factory=list)
    is_sparse: bool = False
    """Whether the source is a sparse matrix, whose absent entries are stored as zeros."""

    @property
    def row_count(self) -> int:
        return self.columns[0].buffer.row_count if self.columns else 0

    def get_column(self, name: str | None) -> Column | None:
        return next((column for column in self.columns if str(column.name) == name), None)


@dataclass(eq=False)
class RawTable:
    """Unparsed string cells from a format without column types. Empty cells are null."""

    column_names: list[Any]
    column_buffers: list[ColumnBuffer]
    notes: list[str] = field(default_factory=list)
    separator: str | None = None


def is_text(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_string(data_type))


def is_number(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_floating(data_type) or pa.types.is_integer(data_type))
