"""Alignment of user-supplied Shapley values with the rows and columns of `data`."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from shapward.array_types import IntArray
from shapward.errors import TableError, format_names
from shapward.models.schema.column_matching import find_matching_columns
from shapward.statistics.linear_algebra import normalize_vector
from shapward.tables import get_row_ids
from shapward.tables.id_columns import is_id_header

_MIN_ALIGNMENT_Z_SCORE = 3


class TableWithIds(NamedTuple):
    """A table with its row ids and the name of its id column. Each is None if the table has none."""

    table: pd.DataFrame
    ids: pd.Index | None
    id_column: str | None


def detect_row_ids(table: pd.DataFrame, id_column: str | None = None) -> TableWithIds:
    """Detect the row ids of `table`.

    The sources are `id_column`, an index column written by pandas, the id column that `read_table` detected,
    and a non-default index.
    """
    if table.columns.has_duplicates:
        raise TableError(
            f"Duplicate column names: {format_names(table.columns[table.columns.duplicated()])}. Rename them."
        )
    if id_column is None and table.columns[0] == "Unnamed: 0":
        id_column = "Unnamed: 0"
    ids = get_row_ids(table, id_column)
    is_fractional = pd.api.types.is_float_dtype(ids) and (ids.to_numpy(float) % 1 > 0).any()
    if ids is table.index or is_fractional:
        return TableWithIds(table, None if _is_default_index(table.index) else table.index, None)
    return TableWithIds(table, ids, ids.name if ids.name in table else None)


def detect_value_ids(values: pd.DataFrame, data: TableWithIds) -> TableWithIds:
    """Detect the row ids of `values`.

    Shapley values are fractional, so a non-fractional column is an id column if it copies ids from `data`,
    or if it is the first column and is unique.
    """
    values_with_ids = detect_row_ids(values)
    if values_with_ids.id_column is None:
        for column_name in values.columns.intersection(data.table.columns):
            if _is_copied_id_column(column_name, values[column_name], data.table[column_name]):
                return detect_row_ids(values, column_name)
    for column_name in (data.id_column, values.columns[0]):
        if (
            column_name not in values
            or str(column_name).isdigit()
            or pd.api.types.is_float_dtype(values[column_name].infer_objects())
        ):
            continue
        is_feature = column_name in data.table and not values[column_name].isin(data.table[column_name]).all()
        if column_name == data.id_column or (
            values_with_ids.id_column is None and values[column_name].is_unique and not is_feature
        ):
            return detect_row_ids(values, column_name)
    return values_with_ids


def infer_feature_names(
    data: TableWithIds,
    feature_count: int,
    requested_features: list[str] | None,
    excluded_columns: Collection[str],
) -> list[str]:
    """Return the names of the `data` columns that correspond to `feature_count` unnamed value columns."""
    column_names = requested_features or [
        str(column_name)
        for column_name in data.table
        if column_name != data.id_column and column_name not in excluded_columns
    ]
    if len(column_names) == feature_count:
        return column_names
    hint = "Pass only the feature columns, or list them in `features` in the order of the value columns."
    if feature_count == len(column_names) + 1:
        hint = "If the last column is the base value, as in XGBoost and LightGBM output, remove it."
    raise TableError(
        f"The values are for {feature_count} features, but the data has {len(column_names)} "
        f"({format_names(column_names)}). {hint}"
    )


def select_columns(column_names: Sequence[str], data: pd.DataFrame) -> pd.DataFrame:
    """Return the column of `data` that matches each of `column_names`, renamed to that name."""
    if len(set(column_names)) < len(column_names):
        raise TableError(f"Feature names must be unique, got {format_names(column_names)}.")
    candidate_indices = find_matching_columns(column_names, data.columns)
    if unmatched_names := [
        column_name
        for column_name, column_indices in zip(column_names, candidate_indices, strict=True)
        if len(column_indices) != 1
    ]:
        raise TableError(
            f"The value columns {format_names(unmatched_names)} have no unique match among the data columns "
            f"({format_names(data.columns)}). If they are groups, define them in `groups`; if they are ids, "
            "set `id_column`."
        )
    columns = (
        data.iloc[:, [column_indices[0] for column_indices in candidate_indices]]
        .set_axis(column_names, axis=1)
        .infer_objects()
    )
    # Parquet cannot store an object column that mixes numbers and strings.
    return columns.astype(
        {column_name: "string" for column_name, dtype in columns.dtypes.items() if dtype == "object"}
    )


def match_rows(
    data: TableWithIds, features: pd.DataFrame, values: pd.DataFrame, value_ids: pd.Index | None
) -> IntArray:
    """Return the `data` row index for each row of `values`: by id if both have ids, otherwise by position.

    If only one table has ids and they are a permutation of the row numbers, both alignments are possible.
    The alignment by id is then used if its alignment score exceeds both that by position and a minimum.
    """
    data_ids = data.ids
    if value_ids is not None and value_ids.name is not None and value_ids.name in data.table:
        data_ids = pd.Index(data.table[value_ids.name])
    lookup_ids = pd.RangeIndex(len(values)) if value_ids is None else value_ids
    indices_by_id = _find_row_indices(
        pd.RangeIndex(len(features)) if data_ids is None else data_ids, lookup_ids
    )
    if (
        indices_by_id is None
        and data.id_column is not None
        and lookup_ids.name is None
        and value_ids is not None
    ):
        indices_by_id = _find_row_indices(data.table.index, lookup_ids)
    if (data_ids is None or value_ids is None) and len(features) == len(values):
        indices_by_position = np.arange(len(values))
        if indices_by_id is None or (indices_by_id == indices_by_position).all():
            return indices_by_position
        is_id_match_better = compute_alignment_score(features.iloc[indices_by_id], values) > max(
            compute_alignment_score(features, values), _MIN_ALIGNMENT_Z_SCORE
        )
        return indices_by_id if is_id_match_better else indices_by_position
    if indices_by_id is not None:
        return indices_by_id
    if data_ids is None or value_ids is None:
        raise create_row_count_error(len(features), len(values))
    if (
        not data_ids.is_unique
        and (duplicate_ids := data_ids[data_ids.duplicated()].unique()).isin(value_ids).any()
    ):
        raise TableError(
            "`data` and `values` have different row orders and cannot be aligned, because the ids "
            f"{format_names(duplicate_ids)} repeat. Sort both tables in the same order."
        )
    unknown_ids = value_ids[~value_ids.astype(str).isin(data_ids.astype(str))]
    raise TableError(
        f"{len(unknown_ids):,} row ids of `values` are not in `data` "
        f"({format_names(unknown_ids, 4)}). Pass tables with the same rows and ids."
    )


def create_row_count_error(data_row_count: int, value_row_count: int) -> TableError:
    return TableError(
        f"`data` has {data_row_count:,} rows, but `values` has {value_row_count:,}. Pass exactly the "
        "explained rows."
    )


def compute_alignment_score(features: pd.DataFrame, values: pd.DataFrame) -> float:
    """Return a z-score for the dependence of `values` on `features`; it is high if their rows are aligned.

    The score is the maximum lag-1 autocorrelation of a value column sorted by its feature, times
    sqrt(n_rows), over the five numeric features whose values vary most. It is infinite if there is none.
    """
    numeric_features = features.select_dtypes(["number", "bool"])
    z_scores = [
        normalize_vector(sorted_values[1:])
        @ normalize_vector(sorted_values[:-1])
        * np.sqrt(len(sorted_values))
        for column_name in values.loc[:, values.columns.isin(numeric_features.columns)]
        .std()
        .nlargest(5)
        .index
        if len(
            sorted_values := values[column_name].to_numpy(float)[
                np.argsort(numeric_features[column_name].to_numpy(float, na_value=np.nan))
            ]
        )
        > 2
    ]
    return float(max(z_scores, default=np.inf))


def _is_copied_id_column(column_name: str, value_column: pd.Series, data_column: pd.Series) -> bool:
    """Return whether `value_column` contains ids from `data_column`. SAS and SPSS store ids as floats."""
    if pd.api.types.is_float_dtype(value_column):
        float_values = value_column.to_numpy(float, na_value=np.nan)
        if (float_values != np.floor(float_values)).any():
            return False
    distinct_count = value_column.nunique()
    return (
        distinct_count > 2
        and (distinct_count == len(value_column) or is_id_header(column_name))
        and bool(value_column.isin(data_column).all())
    )


def _is_default_index(index: pd.Index) -> bool:
    return index.name is None and index.equals(pd.RangeIndex(len(index)))


def _find_row_indices(data_ids: pd.Index, lookup_ids: pd.Index) -> IntArray | None:
    if data_ids.dtype != lookup_ids.dtype and not (
        data_ids.dtype.kind in "iuf" and lookup_ids.dtype.kind in "iuf"
    ):
        data_ids, lookup_ids = data_ids.map(str), lookup_ids.map(str)
    if data_ids.equals(lookup_ids):
        return np.arange(len(data_ids))
    if not data_ids.is_unique:
        return None
    row_indices = data_ids.get_indexer(lookup_ids)
    return None if (row_indices < 0).any() else row_indices
