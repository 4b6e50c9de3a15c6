"""Applies the missing codes, units and spellings that were declared for one table to another."""

from collections.abc import Mapping, Sequence

import pandas as pd

from shapward.models.schema.column_matching import find_matching_columns, normalize_for_matching
from shapward.tables.missing_codes import apply_missing_codes, get_declared_codes
from shapward.tables.quantities import QuantityFormat, parse_quantities


def mask_declared_codes(table: pd.DataFrame, codes_by_column: Mapping[str, Sequence[str]]) -> pd.DataFrame:
    """Return `table` with `codes_by_column` as missing values. Names match as a model's features do."""
    if not codes_by_column:
        return table
    matches, column_names = (
        find_matching_columns(list(codes_by_column), table.columns),
        table.columns.tolist(),
    )
    return apply_missing_codes(
        table,
        {
            str(column_names[column_index]): codes
            for codes, column_indices in zip(codes_by_column.values(), matches, strict=True)
            for column_index in column_indices
        },
    )


def share_declared_codes(data: pd.DataFrame, background: pd.DataFrame) -> list[pd.DataFrame]:
    """Return `data` and `background`, each with the other's declared missing codes as missing values."""
    if data is background:
        return [data, background]
    return [
        mask_declared_codes(data, get_declared_codes(background)),
        mask_declared_codes(background, get_declared_codes(data)),
    ]


def replace_spellings(table: pd.DataFrame, spellings: Mapping[str, Mapping[str, str]]) -> pd.DataFrame:
    """Return `table` with each of `spellings`, {column: {normalized spelling: category}}, replaced."""
    if not spellings:
        return table
    table, matches = table.copy(deep=False), find_matching_columns(list(spellings), table.columns)
    for categories, column_indices in zip(spellings.values(), matches, strict=True):
        for j in column_indices:
            values = [categories.get(normalize_for_matching(value), value) for value in table.iloc[:, j]]
            table.isetitem(j, pd.array(values, object))
    return table


def convert_quantities(table: pd.DataFrame, quantity_formats: Mapping[str, QuantityFormat]) -> pd.DataFrame:
    """Return `table` with the columns in `quantity_formats` as numbers."""
    if not quantity_formats:
        return table
    table, matches = table.copy(deep=False), find_matching_columns(list(quantity_formats), table.columns)
    for quantity_format, column_indices in zip(quantity_formats.values(), matches, strict=True):
        for column_index in column_indices:
            table.isetitem(column_index, parse_quantities(table.iloc[:, column_index], quantity_format).array)
    return table
