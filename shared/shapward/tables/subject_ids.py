"""Identify the rows that belong to the same subject."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from shapward.array_types import IntArray
from shapward.errors import OptionError, TableError, format_names
from shapward.tables.id_columns import (
    SITE_PATTERN,
    has_id_cardinality,
    is_id_header,
    is_person_id_header,
    is_subject_id_header,
)
from shapward.tables.row_similarity import RowSimilarity

INDEPENDENT_ROWS = "none"
"""The value of `subject_column` which declares that every row is a different subject."""

_UNNAMED_INDEX = "(index)"
_NEAR_UNIQUE_FRACTION = 0.9
_MAX_CLUSTERED_DISTANCE = 0.8
"""Rows that share a value are dependent if `RowSimilarity.compute_within_distance` is below this."""


class Subjects(NamedTuple):
    indices: IntArray
    """The zero-based subject index of each row, with shape (n_rows,)."""
    columns: list[str]
    """The declared column, or the detected columns whose values repeat."""


def identify_subjects(
    table: pd.DataFrame, id_column: object, subject_column: str | None, split_by: str | None = None
) -> Subjects:
    """Group the rows of `table` by `subject_column`, or by its id columns if that is None.

    Duplicate rows have the same subject. Without `subject_column`, raise TableError if a column other than
    `split_by` marks near-identical rows of different subjects.
    """
    row_count, columns = len(table), _collect_columns(table)
    if subject_column == INDEPENDENT_ROWS and subject_column not in columns:
        return Subjects(np.arange(row_count), [])
    id_names = [
        name
        for name, column in columns.items()
        if name == str(id_column) or _is_subject_id(name, column) or name == subject_column
    ]
    duplicate_keys = _find_duplicate_keys(
        table.drop(columns=[name for name in table if str(name) in id_names])
    )
    if subject_column is not None:
        subject_key = _factorize_subject_column(columns, subject_column)
        return Subjects(_merge_keys([subject_key, *duplicate_keys], row_count), [subject_column])

    keys = {name: factorize_column(columns[name]) for name in id_names}
    indices = _merge_keys([*keys.values(), *duplicate_keys], row_count)
    codes = {name: _compute_sorted_codes(column) for name, column in columns.items()}
    has_person_id = any(map(is_person_id_header, id_names))
    for name in [] if has_person_id else _rank_other_id_columns(columns, codes, id_names):
        if indices.max() + 1 > _NEAR_UNIQUE_FRACTION * row_count:
            keys[name] = factorize_column(columns[name])
            indices = _merge_keys([indices, keys[name]], row_count)
    marker_names = _find_marker_columns(codes, indices)
    if split_by in marker_names:
        keys[split_by] = factorize_column(columns[split_by])
        indices = _merge_keys([indices, keys[split_by]], row_count)
    elif marker_names:
        raise TableError(
            f"Rows that share a value of {format_names(marker_names)} are near-identical, like repeated "
            "measurements of one subject. Treating them as independent would inflate the metrics and the "
            "significance of the tests. Set subject_column to the column that identifies the subject, or "
            f"subject_column={INDEPENDENT_ROWS!r} if every row is a different subject."
        )
    return Subjects(indices, [name for name, key in keys.items() if key.max() + 1 < row_count])


def factorize_column(column: pd.Series) -> IntArray:
    """Return a zero-based category code for each value of `column`. Each missing value gets a unique code."""
    category_codes, categories = pd.factorize(column)
    category_codes[category_codes < 0] = len(categories) + np.arange((category_codes < 0).sum())
    return category_codes


def _collect_columns(table: pd.DataFrame) -> dict[str, pd.Series]:
    """Return the columns of `table` by name, with the index levels that are named or have repeated values."""
    index_levels = (table.index.get_level_values(level) for level in range(table.index.nlevels))
    return {
        _UNNAMED_INDEX if level.name is None else str(level.name): pd.Series(level)
        for level in index_levels
        if level.name is not None or level.has_duplicates
    } | {str(name): column for name, column in pd.DataFrame(table, copy=False).items()}


def _is_subject_id(name: str, column: pd.Series) -> bool:
    if is_person_id_header(name):
        return column.nunique() > 2
    return is_subject_id_header(name) and has_id_cardinality(column.nunique(), len(column))


def _factorize_subject_column(columns: dict[str, pd.Series], subject_column: str) -> IntArray:
    if subject_column not in columns:
        raise OptionError(
            f"subject_column={subject_column!r} is not a column of `data`. Available columns: "
            f"{format_names(columns)}."
        )
    column = columns[subject_column]
    if missing_count := int((column.isna() | column.isin([""])).sum()):
        raise TableError(
            f"subject_column={subject_column!r} must have no missing values, got {missing_count:,}."
        )
    return factorize_column(column)


def _find_duplicate_keys(measurements: pd.DataFrame) -> list[IntArray]:
    """Return a key that groups duplicate rows, or no key if there are none or they can occur by chance."""
    if measurements.empty:
        return []
    row_hash_codes = factorize_column(pd.util.hash_pandas_object(measurements, index=False))
    if row_hash_codes.max() == len(measurements) - 1:
        return []
    collision_probability = np.prod(
        [(values.value_counts(True, dropna=False) ** 2).sum() for _, values in measurements.items()]
    )
    return [row_hash_codes] if collision_probability * len(measurements) ** 2 < 0.1 else []


def _merge_keys(keys: Iterable[IntArray], row_count: int) -> IntArray:
    """Return the connected component of each row, where rows are adjacent if they are equal in any key."""
    first_rows = [np.arange(row_count), *(np.unique(key, return_index=True)[1][key] for key in keys)]
    edge_endpoints = np.tile(np.arange(row_count), len(first_rows)), np.concatenate(first_rows)
    return connected_components(
        sparse.coo_array((np.ones(len(edge_endpoints[0])), edge_endpoints), (row_count, row_count)), False
    )[1]


def _compute_sorted_codes(column: pd.Series) -> IntArray:
    """Return codes in the order of the values of `column`, with -1 for a missing value."""
    sortable_column = column.astype("string") if column.dtype == object else column
    return pd.factorize(sortable_column, sort=True)[0].astype(np.int32)


def _rank_other_id_columns(
    columns: dict[str, pd.Series], codes: dict[str, IntArray], id_names: list[str]
) -> list[str]:
    """Return the id columns with repeated values that are not in `id_names`, most similar rows first.

    An id with few values (`arm_id`), near-unique text and an unnamed index need not identify subjects, so
    they are returned only if the rows that share a value are dependent.
    """
    similarity, distances = None, {}
    for column_index, (name, column) in enumerate(columns.items()):
        distinct_count, known_count = int(codes[name].max()) + 1, int((codes[name] >= 0).sum())
        if name in id_names or not 2 < distinct_count < known_count or SITE_PATTERN.search(name):
            continue
        is_near_unique_text = (
            column.dtype.kind == "O" and distinct_count > _NEAR_UNIQUE_FRACTION * known_count
        )
        if is_id_header(name) or is_near_unique_text or name == _UNNAMED_INDEX:
            similarity = similarity or RowSimilarity(list(codes.values()))
            distance = similarity.compute_within_distance(column_index)
            if distance < _MAX_CLUSTERED_DISTANCE or (
                is_id_header(name) and has_id_cardinality(distinct_count, len(column))
            ):
                distances[name] = distance
    return sorted(distances, key=distances.__getitem__)


def _find_marker_columns(codes: dict[str, IntArray], subject_indices: IntArray) -> list[str]:
    """Return the columns whose repeated values mark near-identical rows of different subjects."""
    first_rows = np.unique(subject_indices, return_index=True)[1]
    similarity = RowSimilarity([column_codes[first_rows] for column_codes in codes.values()])
    return [
        name
        for index, name in enumerate(codes)
        if similarity.has_near_identical_groups(index, bool(SITE_PATTERN.search(name)))
    ]
