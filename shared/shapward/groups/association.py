"""Pairwise, scale-invariant association measures for numeric and categorical features."""

from itertools import combinations

import numpy as np
import pandas as pd

from shapward.array_types import BoolArray, FloatArray

MIN_COMPLETE_PAIRS = 10
"""Pairs with fewer complete rows get association 0, because small samples show spurious correlation."""

MIN_CATEGORY_FRACTION = 0.01
"""Categories below this fraction of the rows are pooled, so that ids and free text get association 0."""


def measure_association(rows: FloatArray, categorical_mask: BoolArray) -> FloatArray:
    """Return the symmetric (n_features, n_features) association matrix of `rows`, with values in [0, 1].

    Each entry uses the pairwise-complete rows. It is |Spearman's ρ| for two numeric features, the correlation
    ratio of the ranks for a categorical and a numeric feature, and Cramér's V for two categorical features.
    The last two are bias-corrected. `categorical_mask` marks the categorical features.
    """
    observed_mask = (~np.isnan(rows)).astype(np.float64)
    pair_counts = observed_mask.T @ observed_mask
    numeric_indices, categorical_indices = np.flatnonzero(~categorical_mask), np.flatnonzero(categorical_mask)
    ranks = pd.DataFrame(rows[:, numeric_indices]).rank()
    centered_ranks = (ranks - ranks.mean()).fillna(0).to_numpy()
    numeric_observed_mask = observed_mask[:, numeric_indices]
    one_hot_by_feature = {j: _encode_one_hot(rows[:, j]) for j in categorical_indices}

    squared_association = np.zeros(pair_counts.shape)
    with np.errstate(divide="ignore", invalid="ignore"):
        squared_association[np.ix_(numeric_indices, numeric_indices)] = (
            _compute_correlations(centered_ranks, numeric_observed_mask) ** 2
        )
        for j in categorical_indices:
            squared_association[j, numeric_indices] = squared_association[numeric_indices, j] = (
                _compute_adjusted_r2(one_hot_by_feature[j], centered_ranks, numeric_observed_mask)
            )
        for j, k in combinations(categorical_indices, 2):
            squared_association[j, k] = squared_association[k, j] = _compute_cramers_v_squared(
                one_hot_by_feature[j].T @ one_hot_by_feature[k]
            )
    squared_association[
        ~np.isfinite(squared_association) | (pair_counts < min(MIN_COMPLETE_PAIRS, len(rows)))
    ] = 0
    np.fill_diagonal(squared_association, 1)
    return np.sqrt(squared_association.clip(0, 1))


def _encode_one_hot(codes: FloatArray) -> FloatArray:
    """One-hot encode `codes` as (n_rows, n_categories), pooling rare categories. NaN gives a zero row."""
    observed_mask = ~np.isnan(codes)
    categories, category_counts = np.unique(codes[observed_mask], return_counts=True)
    frequent_indicators = (
        codes[:, None] == categories[category_counts >= max(2, MIN_CATEGORY_FRACTION * len(codes))]
    )
    return np.column_stack([frequent_indicators, observed_mask & ~frequent_indicators.any(axis=1)]).astype(
        np.float64
    )


def _compute_correlations(centered_ranks: FloatArray, observed_mask: FloatArray) -> FloatArray:
    """Compute the pairwise-complete correlations of the columns of `centered_ranks`.

    The pandas equivalent loops over the pairs (benchmark `statistics-association`).
    """
    pair_counts, rank_sums = observed_mask.T @ observed_mask, centered_ranks.T @ observed_mask
    scaled_variances = pair_counts * ((centered_ranks**2).T @ observed_mask) - rank_sums**2
    return (pair_counts * (centered_ranks.T @ centered_ranks) - rank_sums * rank_sums.T) / np.sqrt(
        scaled_variances * scaled_variances.T
    )


def _compute_adjusted_r2(
    one_hot: FloatArray, centered_ranks: FloatArray, observed_mask: FloatArray
) -> FloatArray:
    """Compute the adjusted R² of each column of `centered_ranks` regressed on `one_hot`."""
    category_counts, rank_sums, sum_of_squares = (
        one_hot.T @ observed_mask,
        one_hot.T @ centered_ranks,
        one_hot.any(axis=1) @ centered_ranks**2,
    )
    row_counts = category_counts.sum(axis=0)
    within_sum_of_squares = sum_of_squares - (rank_sums**2 / category_counts.clip(1)).sum(axis=0)
    total_sum_of_squares = sum_of_squares - rank_sums.sum(axis=0) ** 2 / row_counts
    return 1 - within_sum_of_squares / total_sum_of_squares * (row_counts - 1) / (
        row_counts - (category_counts > 0).sum(axis=0)
    )


def _compute_cramers_v_squared(contingency_table: FloatArray) -> float:
    """Compute Cramér's V² of `contingency_table`, rescaled to have expectation 0 under independence.

    SciPy's `chi2_contingency` has a high overhead for each pair (benchmark `statistics-contingency`).
    """
    contingency_table = contingency_table[contingency_table.any(axis=1)][:, contingency_table.any(axis=0)]
    degrees_of_freedom = np.array(contingency_table.shape) - 1
    if degrees_of_freedom.min() < 1:
        return 0.0
    phi_squared = (
        contingency_table**2 / np.outer(contingency_table.sum(axis=1), contingency_table.sum(axis=0))
    ).sum() - 1
    expected_phi_squared = degrees_of_freedom.prod() / (contingency_table.sum() - 1)
    return (phi_squared - expected_phi_squared) / (degrees_of_freedom.min() - expected_phi_squared)
