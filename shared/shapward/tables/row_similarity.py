"""Measure how similar the rows are that share a value in a column."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shapward.array_types import FloatArray, IntArray

_MAX_MEASUREMENT_COLUMNS = 48
_MAX_PAIRS = 400
_MIN_REPEATED_ROWS, _MIN_REPEATED_FRACTION = 15, 0.05
_MIN_GROUPS, _MIN_GROUPS_FOR_WIDE_LIMIT = 4, 20
_WIDE_DISTANCE_LIMIT, _NARROW_DISTANCE_LIMIT = 0.3, 0.1
"""Limits of within-group over between-group distance. Few groups are often sites or diagnoses."""
_MIN_BETWEEN_DISTANCE = 0.3
_MIN_MATCHING_WEIGHT = 1.5
_MIN_MATCHING_FRACTION, _MIN_MATCHING_FRACTION_FOR_RARE_REPEATS = 0.4, 0.7
"""The fraction of columns that must match. Rare repeats also occur in derived columns like survey weights."""
_RARE_REPEAT_FRACTION = 1 / 3


class _Distances(NamedTuple):
    """Mean squared rank differences by measurement column. The expectation for random row pairs is 1."""

    within: FloatArray
    """Between rows with the same code."""
    between: FloatArray
    """Between rows with consecutive codes."""
    weights: FloatArray


class RowSimilarity:
    """Compares rows grouped by one of `columns`, each an array of sorted codes with -1 for missing values."""

    def __init__(self, columns: Sequence[IntArray]) -> None:
        rng = np.random.default_rng(0)
        self._columns, self._row_order = columns, rng.permutation(len(columns[0]))
        varying_indices = [index for index, codes in enumerate(columns) if codes.max() > 0]
        self._measurement_indices = rng.permutation(varying_indices)[:_MAX_MEASUREMENT_COLUMNS]
        self._ranks = np.full((len(self._row_order), len(self._measurement_indices)), np.nan, np.float32)
        self._weights = np.zeros(len(self._measurement_indices))
        for position, column_index in enumerate(self._measurement_indices):
            known_mask = columns[column_index] >= 0
            codes = columns[column_index][known_mask]
            if np.ptp(codes):
                counts = np.bincount(codes)
                ranks = (np.cumsum(counts) - counts / 2)[codes]
                self._ranks[known_mask, position] = ranks / (ranks.std() * 2**0.5)
                # Gini impurity: agreement in a rare indicator is weak evidence of identity.
                self._weights[position] = 1 - ((counts / len(codes)) ** 2).sum()

    def compute_within_distance(self, column_index: int) -> float:
        """Return the distance of rows that share a value: 0 for identical rows, 1 for independent rows."""
        distances = self._compute_distances(column_index)
        return (
            float(np.average(distances.within, weights=distances.weights)) if distances.weights.any() else 1
        )

    def has_near_identical_groups(self, column_index: int, is_site: bool) -> bool:
        """Return whether rows that share a value are near-identical, and rows with adjacent values are not.

        The second condition distinguishes an id from a measurement that is correlated with other columns.
        """
        codes = self._columns[column_index]
        repeat_counts = np.sort(np.maximum(np.bincount(codes[codes >= 0]) - 1, 0))
        group_count = np.count_nonzero(repeat_counts)
        # The most frequent value is not counted, because it is often zero or a placeholder.
        repeat_count = repeat_counts[:-1].sum()
        if group_count < _MIN_GROUPS or repeat_count < max(
            _MIN_REPEATED_ROWS, _MIN_REPEATED_FRACTION * len(codes)
        ):
            return False
        within, between, weights = self._compute_distances(column_index)
        limit = (
            _NARROW_DISTANCE_LIMIT
            if is_site or group_count < _MIN_GROUPS_FOR_WIDE_LIMIT
            else _WIDE_DISTANCE_LIMIT
        )
        has_rare_repeats = repeat_count < _RARE_REPEAT_FRACTION * len(codes)
        min_fraction = _MIN_MATCHING_FRACTION_FOR_RARE_REPEATS if has_rare_repeats else _MIN_MATCHING_FRACTION
        matching_weight = weights[
            (within < limit * np.minimum(between, 1)) & (between > _MIN_BETWEEN_DISTANCE)
        ].sum()
        return bool(matching_weight >= max(_MIN_MATCHING_WEIGHT, min_fraction * weights.sum()))

    def _compute_distances(self, column_index: int) -> _Distances:
        codes = self._columns[column_index]
        rows = self._row_order[codes[self._row_order] >= 0]
        rows = rows[np.argsort(codes[rows], kind="stable")]
        sorted_codes = codes[rows]
        is_same_code = sorted_codes[1:] == sorted_codes[:-1]
        # Each group has the same total weight, whatever its size.
        pair_weights = np.where(
            is_same_code, 1 / np.maximum(np.bincount(sorted_codes) - 1, 1)[sorted_codes[1:]], 0
        )
        within, observed_fractions = self._average_pair_distances(rows, pair_weights)
        between, _ = self._average_pair_distances(rows, 1.0 * ~is_same_code)
        weights = self._weights * observed_fractions * (self._measurement_indices != column_index)
        return _Distances(within, between, weights)

    def _average_pair_distances(
        self, rows: IntArray, pair_weights: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return each column's mean distance of consecutive `rows`, and its fraction of non-missing pairs."""
        if not pair_weights.any():
            return np.zeros(len(self._weights)), np.zeros(len(self._weights))
        cumulative_weights = np.cumsum(pair_weights)
        quantiles = (np.arange(_MAX_PAIRS) + 0.5) / _MAX_PAIRS
        pair_indices = np.searchsorted(cumulative_weights, quantiles * cumulative_weights[-1])
        distances = (self._ranks[rows[pair_indices]] - self._ranks[rows[pair_indices + 1]]) ** 2
        observed_counts = (~np.isnan(distances)).sum(axis=0)
        return np.nansum(distances, axis=0) / np.maximum(observed_counts, 1), observed_counts / _MAX_PAIRS
