"""Transformation of columns to the standardised scores on which dependence is modelled."""

import numpy as np
from scipy.special import ndtri

from shapward.array_types import FloatArray, IntArray
from shapward.games.samplers.coordinate_transforms import (
    CoordinateTransform,
    LinearTransform,
    QuantileTransform,
)

MAX_CATEGORIES = 30
MIN_CATEGORY_ROWS = 5

MAX_CONTRASTS, MIN_ROWS_PER_CONTRAST, MAX_CONTRAST_ELEMENTS = 128, 20, 2_000_000
"""Limits on the number of contrasts of a column that has more than `MAX_CATEGORIES` categories."""


class NumericScorer:
    """Standardises numeric columns: their values, or their normal scores if `use_copula` is true."""

    def __init__(self, columns: FloatArray, use_copula: bool) -> None:
        self._sorted_columns, self._use_copula = np.ascontiguousarray(np.sort(columns.T)), use_copula
        self._observed_counts = (~np.isnan(columns)).sum(0)
        raw_scores = self._compute_raw_scores(columns)
        self._mean, self._standard_deviation = (
            np.nanmean(raw_scores, axis=0),
            np.nanstd(raw_scores, axis=0, ddof=1),
        )

    def _compute_raw_scores(self, values: FloatArray) -> FloatArray:
        if not self._use_copula:
            return values
        doubled_ranks = np.empty(values.T.shape)
        for j, column in enumerate(values.T):
            sorted_values = self._sorted_columns[j, : self._observed_counts[j]]
            doubled_ranks[j] = (
                sorted_values.searchsorted(column) + sorted_values.searchsorted(column, "right") + 1
            )
        doubled_ranks[np.isnan(values.T)] = np.nan
        return ndtri(doubled_ranks / (2 * self._observed_counts[:, None] + 2)).T

    def __call__(self, values: FloatArray) -> FloatArray:
        return (self._compute_raw_scores(values) - self._mean) / self._standard_deviation

    @property
    def standardized_origin(self) -> FloatArray:
        """The standardised value of a raw score of zero. With ties, it differs slightly from the mean."""
        return -self._mean / self._standard_deviation

    def create_transform(
        self, column_index: int, mean_score: float, match_marginal: bool
    ) -> CoordinateTransform:
        """Return the transform of column `column_index` for draws centred on `mean_score`.

        Ties reduce the variance of normal scores below 1, so draws undersample the tails. `match_marginal`
        rescales the draws to unit variance, so that they follow the column's marginal distribution.
        """
        raw_transform = LinearTransform(
            self._mean[column_index] + mean_score * self._standard_deviation[column_index],
            self._standard_deviation[column_index],
        )
        if not self._use_copula:
            return raw_transform
        sorted_values = self._sorted_columns[column_index, : self._observed_counts[column_index]]
        is_discrete = len(np.unique(sorted_values)) <= min(
            MAX_CATEGORIES, len(sorted_values) / MIN_CATEGORY_ROWS
        )
        return QuantileTransform(
            sorted_values, LinearTransform(mean_score, 1.0) if match_marginal else raw_transform, is_discrete
        )


class CategoryScorer:
    """Uncorrelated contrasts of a column's frequent categories, centred over the non-missing rows.

    Categories are indexed by first occurrence, so that the result is independent of their codes.
    """

    def __init__(self, column: FloatArray) -> None:
        self._categories, first_occurrences, category_counts = np.unique(
            column[~np.isnan(column)], return_index=True, return_counts=True
        )
        self._category_indices = np.argsort(np.argsort(first_occurrences))
        category_counts = category_counts[np.argsort(first_occurrences)]
        max_contrasts = min(
            MAX_CONTRASTS, len(column) // MIN_ROWS_PER_CONTRAST, MAX_CONTRAST_ELEMENTS // len(column)
        )
        frequent_indices = np.argsort(-category_counts, kind="stable")[
            : min(max(max_contrasts, MAX_CATEGORIES), len(category_counts) - 1)
        ]
        frequent_indices = frequent_indices[category_counts[frequent_indices] >= MIN_CATEGORY_ROWS]
        proportions = category_counts[frequent_indices] / category_counts.sum()
        cholesky_factor = np.linalg.cholesky(
            (np.diag(proportions) - np.outer(proportions, proportions))
            * category_counts.sum()
            / (len(column) - 1)
        )
        self._contrasts = (
            (np.arange(len(category_counts))[:, None] == frequent_indices) - proportions
        ) @ np.linalg.inv(cholesky_factor).T
        self.background_indices = self.encode_categories(column)

    def rotate_contrasts(self, rotation: FloatArray) -> None:
        self._contrasts = self._contrasts @ rotation

    def encode_categories(self, values: FloatArray) -> IntArray:
        """Return the category index of each of `values`, or -1 if it is missing or not in the background."""
        sorted_indices = np.minimum(np.searchsorted(self._categories, values), len(self._categories) - 1)
        return np.where(
            self._categories[sorted_indices] == values, self._category_indices[sorted_indices], -1
        )

    def __call__(self, values: FloatArray) -> FloatArray:
        category_indices = self.encode_categories(values)
        return np.where(category_indices[:, None] < 0, np.nan, self._contrasts[category_indices])
