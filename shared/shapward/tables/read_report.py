"""The report on how a table was parsed, which is also the response to an upload."""

from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel, ConfigDict, Field

from shapward.errors import format_names
from shapward.tables.missing_codes import detect_category_codes, detect_numeric_codes
from shapward.tables.table import Column, Table, is_number, is_text

_MAX_REPORTED_CATEGORIES = 20

_Code = bool | int | float | str
ColumnType = Literal["integer", "number", "boolean", "text", "category", "date", "mixed", "empty"]


class _Report(BaseModel):
    model_config = ConfigDict(frozen=True)


class ColumnReport(_Report):
    name: str
    type: ColumnType = Field(
        description="The inferred type. `mixed` is a numeric column with non-numeric cells."
    )
    missing: int = Field(description="The number of missing values.")
    levels: list[str] | None = Field(None, description="The categories, if the column has at most 20.")
    value_labels: dict[str, _Code | list[_Code]] | None = Field(
        None,
        description="SPSS or Stata value labels, as {label: code}, or {label: [codes]} if codes share it.",
    )
    suspect_codes: list[float] = Field(
        [], description="Probable missing codes. Jobs reject the column until `missing_codes` resolves them."
    )
    notes: list[str] = []


class JoinFileReport(_Report):
    """The row counts of one file of a join. The other counts add up to `rows_read`."""

    name: str
    rows_read: int
    rows_kept: int
    rows_without_id: int
    rows_unmatched: int = Field(description="Rows excluded because another file lacks their id.")
    rows_conflicting: int = Field(description="Rows excluded because their id has conflicting values.")
    rows_merged: int = Field(description="Exact copies of a kept row.")


class JoinReport(_Report):
    """The ids and columns that a join excluded, merged or renamed. Id lists have at most 1,000 entries."""

    n_unmatched: int
    unmatched_ids: list[str] = Field(description="Ids excluded because at least one file lacks them.")
    n_conflicting: int
    conflicting_ids: list[str] = Field(description="Ids excluded because their rows have conflicting values.")
    merged_rows: int = Field(description="The number of duplicate rows that were dropped.")
    merged_columns: list[str] = Field(description="Columns that occur in several files and were merged.")
    renamed_columns: dict[str, list[str]] = Field(description="The new names for each conflicting name.")
    files: list[JoinFileReport] = Field([], description="The rows read and kept, for each file.")

    def format_row_counts(self) -> str:
        return ", ".join(f"{file.rows_kept:,} of {file.rows_read:,} in {file.name}" for file in self.files)

    def count_dropped_rows(self) -> int:
        return sum(file.rows_read - file.rows_kept for file in self.files)


class TableReport(_Report):
    rows: int
    columns: list[ColumnReport]
    id_column: str | None = Field(None, description="The column that identifies the rows in results.")
    join: JoinReport | None = None
    notes: list[str] = []


def build_table_report(table: Table, join_report: JoinReport | None) -> TableReport:
    column_reports = [
        _describe_column(column, str(column.name) == table.id_column) for column in table.columns
    ]
    notes = list(table.notes)
    if flagged_columns := [column.name for column in column_reports if column.suspect_codes]:
        notes.append(
            f"Values in {format_names(flagged_columns)} look like missing codes. "
            "No job uses these columns until missing_codes says whether they are."
        )
    return TableReport(
        rows=table.row_count, columns=column_reports, id_column=table.id_column, join=join_report, notes=notes
    )


def _describe_column(column: Column, is_id: bool) -> ColumnReport:
    values = column.buffer.load_values()
    categories, candidate_codes, notes = column.levels, [], list(column.notes)
    if is_number(values.type) and categories is None:
        numbers = values.to_numpy(zero_copy_only=False)
        candidate_codes = detect_numeric_codes(numbers)
        if infinite_count := np.isinf(numbers).sum():
            notes.append(f"{infinite_count} value(s) are infinite.")
    elif not is_id and (is_text(values.type) or categories is not None):
        distinct_values = values.unique().drop_null().cast(pa.string())
        candidate_codes = detect_category_codes(
            distinct_values.filter(pc.starts_with(distinct_values, "-")).to_pylist()
        )
        if categories is None and len(distinct_values) <= _MAX_REPORTED_CATEGORIES and not column.is_mixed:
            categories = sorted(distinct_values.to_pylist())
    return ColumnReport(
        name=str(column.name),
        type=_classify_column(column),
        missing=values.null_count,
        levels=[str(category)[:100] for category in categories]
        if categories and len(categories) <= _MAX_REPORTED_CATEGORIES
        else None,
        value_labels=column.labels,
        suspect_codes=[] if column.settled or is_id else candidate_codes,
        notes=notes,
    )


def _classify_column(column: Column) -> ColumnType:
    data_type = column.buffer.type
    matches_by_type: dict[ColumnType, bool] = {
        "empty": column.buffer.null_count == column.buffer.row_count,
        "category": column.levels is not None,
        "mixed": column.is_mixed,
        "boolean": pa.types.is_boolean(data_type),
        "integer": pa.types.is_integer(data_type),
        "number": pa.types.is_floating(data_type),
        "date": pa.types.is_temporal(data_type),
    }
    return next((column_type for column_type, is_match in matches_by_type.items() if is_match), "text")
