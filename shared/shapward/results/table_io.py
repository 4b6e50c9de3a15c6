"""Write and read a result's tables as Parquet, CSV and JSON records."""

from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.csv

_FORMULA_PREFIX_PATTERN = r"^(?=[=@\t\r]|[+-](?!\d*\.?\d+$))"
"""Matches the start of a string that a spreadsheet would evaluate as a formula, except signed numbers."""


def write_table(table: pd.DataFrame, directory: Path, table_name: str) -> None:
    """Write `table` without its index as `<table_name>.parquet` and, with formulas escaped, as CSV."""
    dictionary_columns = [str(column) for column, dtype in table.dtypes.items() if dtype.kind != "f"]
    table.to_parquet(directory / f"{table_name}.parquet", index=False, use_dictionary=dictionary_columns)
    escaped_table = table.copy(deep=False)
    for column in table.select_dtypes(exclude="number"):
        escaped_table[column] = _escape_formulas(table[column])
    with (directory / f"{table_name}.csv").open("wb") as file:
        # Arrow writes numbers ten times as fast as pandas, but would quote every column name.
        escaped_table[:0].to_csv(
            file, index=False, header=list(_escape_formulas(table.columns.to_series())), lineterminator="\n"
        )
        arrow_table = pyarrow.Table.from_pandas(escaped_table, preserve_index=False)
        pyarrow.csv.write_csv(arrow_table, file, pyarrow.csv.WriteOptions(include_header=False))


def read_saved_table(directory: Path, table_name: str) -> pd.DataFrame:
    return pd.read_parquet(directory / f"{table_name}.parquet")


def write_indexed_table(table: pd.DataFrame, directory: Path, table_name: str) -> None:
    """Call `write_table` with the index of `table` as the first column, named `row` if it is unnamed."""
    index = table.index.to_flat_index()
    index_name = "row" if index.name is None else str(index.name)
    while index_name in table.columns:
        index_name += "_id"
    typed_index = index.astype(str) if index.dtype == object else index
    write_table(table.set_axis(typed_index.rename(index_name)).reset_index(), directory, table_name)


def read_indexed_table(directory: Path, table_name: str) -> pd.DataFrame:
    table = read_saved_table(directory, table_name)
    return table.set_index(table.columns[0])


def to_json_records(table: pd.DataFrame) -> list[dict[Any, Any]]:
    """Return the rows of `table` as JSON-serializable dicts, with None for missing values."""
    return table.astype(object).where(table.notna(), None).to_dict("records")


def _escape_formulas(values: pd.Series) -> pd.Series:
    return values.astype("string[python]").str.replace(_FORMULA_PREFIX_PATTERN, "'", regex=True)
