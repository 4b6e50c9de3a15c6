"""Matches a model's features to a table's columns."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import pandas as pd

from shapward.errors import TableError, format_names
from shapward.tables.number_formats import normalize_text


def normalize_for_matching(text: object) -> str:
    """Return `text` case-folded, NFKC-normalized and with whitespace collapsed."""
    return " ".join(unicodedata.normalize("NFKC", normalize_text(str(text))).casefold().split())


def make_placeholder_names(n_features: int) -> tuple[str, ...]:
    """Return the names f0, f1, ... for a model with `n_features` unnamed features."""
    return tuple(f"f{j}" for j in range(n_features))


def find_placeholder_prefix(features: Sequence[str]) -> str | None:
    """Return the prefix if `features` are the names that a library generates, such as f0, f1, ..."""
    return next(
        (
            prefix
            for prefix in ("f", "Column_", "x")
            if features and all(name == f"{prefix}{j}" for j, name in enumerate(features))
        ),
        None,
    )


def has_default_columns(table: pd.DataFrame) -> bool:
    """Return whether `table` has the column labels 0, 1, ..., as a DataFrame built from an array does."""
    return table.columns.equals(pd.RangeIndex(table.shape[1]))


def _normalize_column_name(name: object) -> str:
    # LightGBM stores a space as an underscore.
    return normalize_for_matching(name).replace(" ", "_")


def find_matching_columns(features: Sequence[str], columns: Iterable[object]) -> list[list[int]]:
    """Return, per feature, the indices of `columns` that match exactly, or else after normalization."""
    exact_matches, normalized_matches = defaultdict(list), defaultdict(list)
    feature_names = set(features)
    for column_index, column in enumerate(columns):
        if str(column) in feature_names:
            exact_matches[str(column)].append(column_index)
        else:
            normalized_matches[_normalize_column_name(column)].append(column_index)
    return [
        exact_matches.get(name)
        or (normalized_matches.get(_normalize_column_name(name), []) if normalized_matches else [])
        for name in features
    ]


def locate_features(
    features: Sequence[str], table: pd.DataFrame, *, has_feature_names: bool = True
) -> list[int]:
    """Return each feature's column index in `table`. Raise `TableError` if it is absent or ambiguous."""
    if not has_feature_names and has_default_columns(table) and table.shape[1] == len(features):
        return list(range(len(features)))
    columns = table.columns.tolist()
    if columns == list(features) and len(set(columns)) == len(columns):
        return list(range(len(features)))
    matches = find_matching_columns(features, columns)
    if absent_features := [
        name for name, column_indices in zip(features, matches, strict=True) if not column_indices
    ]:
        columns_description = (
            "no column names: pass a DataFrame" if has_default_columns(table) else format_names(table.columns)
        )
        raise TableError(
            f"The model needs {len(absent_features)} missing column(s): {format_names(absent_features)}. "
            f"Columns are matched by name, and the table has {columns_description}."
        )
    match_counts = Counter(column_index for column_indices in matches for column_index in column_indices)
    for name, column_indices in zip(features, matches, strict=True):
        if len(column_indices) > 1:
            raise TableError(
                f"Column {name!r} is duplicated, as {format_names(table.columns[column_indices])}. Keep one."
            )
        if match_counts[column_indices[0]] > 1:
            raise TableError(
                f"Column {str(table.columns[column_indices[0]])!r} matches several features, including "
                f"{name!r}. Use the model's exact feature names."
            )
    return [column_indices[0] for column_indices in matches]
