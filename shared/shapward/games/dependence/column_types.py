"""Classification of background columns as continuous (Gaussian draws) or discrete (copied from donors)."""

import math
from typing import NamedTuple

import numpy as np

from shapward.array_types import BoolArray, FloatArray, IntArray
from shapward.games.dependence.normal_scores import MAX_CATEGORIES

MAX_DISCRETE_VALUES = 12
MIN_ROWS_PER_STRATUM = 5

MAX_MIXED_STRATA, MAX_DISCRETE_STRATA = 128, 256
"""Strata counts up to which exact matching applies at any row count: with and without continuous columns."""

MAX_MODE_FRACTION = 2 / 3
"""A column is imbalanced if its mode exceeds this fraction. The published copula undersamples its other
values: an indicator with 10% prevalence is drawn 1% of the time, which biases every player's value."""


class ColumnTypes(NamedTuple):
    varying_mask: BoolArray
    continuous_mask: BoolArray  # the other columns are copied from donor rows
    exact_match_mask: BoolArray  # columns in which a donor must have the known category
    is_numeric_complete: bool  # whether every non-constant column is continuous and has no missing values
    uses_published_scores: bool  # whether the published normal scores are used without adjustment


def classify_columns(
    background: FloatArray, categorical_mask: BoolArray, adapt_column_types: bool
) -> ColumnTypes:
    """Classify the columns of `background` (n_rows, n_features).

    With `adapt_column_types`, numeric columns that would bias the copula count as discrete.
    """
    has_missing = np.isnan(background).any(0)
    value_counts = [np.unique(column[~np.isnan(column)], return_counts=True)[1] for column in background.T]
    distinct_counts = np.array([len(column_counts) for column_counts in value_counts])
    varying_mask = distinct_counts + has_missing > 1
    imbalanced_mask = (distinct_counts > 1) & [
        column_counts.max(initial=0) > MAX_MODE_FRACTION * column_counts.sum()
        for column_counts in value_counts
    ]
    integer_code_mask = (distinct_counts <= MAX_DISCRETE_VALUES) & [
        2 * (column_counts >= MIN_ROWS_PER_STRATUM).sum() > len(column_counts)
        for column_counts in value_counts
    ]

    discrete_mask, can_match = distinct_counts < 2, False
    if (categorical_mask & varying_mask).any() or (
        adapt_column_types
        and ((integer_code_mask | ~varying_mask).all() or (integer_code_mask & imbalanced_mask).any())
    ):
        discrete_mask, can_match = _find_discrete_columns(
            background, categorical_mask & varying_mask, distinct_counts
        )
    is_numeric_complete = not (varying_mask & (discrete_mask | has_missing)).any()
    uses_published_scores = is_numeric_complete and not (adapt_column_types and imbalanced_mask.any())
    return ColumnTypes(
        varying_mask,
        varying_mask & ~discrete_mask,
        varying_mask & discrete_mask & can_match,
        is_numeric_complete,
        uses_published_scores,
    )


def _find_discrete_columns(
    background: FloatArray, categorical_mask: BoolArray, distinct_counts: IntArray
) -> tuple[BoolArray, bool]:
    """Return the mask of discrete columns, and whether their strata have enough rows for exact matching."""
    for max_distinct_count, max_strata in ((MAX_DISCRETE_VALUES, MAX_DISCRETE_STRATA), (MAX_CATEGORIES, 0)):
        discrete_mask = categorical_mask | (distinct_counts <= max_distinct_count)
        if discrete_mask.all() and _can_match_exactly(background, max_strata):
            return discrete_mask, True
    for max_distinct_count in (MAX_DISCRETE_VALUES, 2):
        discrete_mask = categorical_mask | (distinct_counts <= max_distinct_count)
        if _can_match_exactly(background[:, discrete_mask], MAX_MIXED_STRATA):
            return discrete_mask, True
    return discrete_mask, False


def _can_match_exactly(columns: FloatArray, max_strata: int) -> bool:
    stratum_keys = np.nan_to_num(columns, nan=np.inf)
    combination_count = math.prod(len(np.unique(column)) for column in stratum_keys.T)
    return combination_count <= max_strata or MIN_ROWS_PER_STRATUM * len(
        np.unique(stratum_keys, axis=0)
    ) <= len(stratum_keys)
