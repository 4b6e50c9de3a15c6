"""Correlations of a feature with `values * sign(main effect)`, for thousands of pairs.

Both edges of a pair rank the same magnitudes with different signs, so one sort of |values| is sufficient:
in ascending magnitude, the ranks of positive values increase from zero and those of negative values decrease.
SciPy's `spearmanr` and `pearsonr` would take a minute for all pairs (benchmark `statistics-correlations`).
"""

from collections.abc import Iterable, Sequence

import numba
import numpy as np

from shapward.array_types import FloatArray, IntArray
from shapward.statistics.features import Feature
from shapward.statistics.linear_algebra import normalize_vector


class CorrelationCalculator:
    """Stores features and the signs of `main_effects` (n_rows, n_players) in the kernel's memory layout."""

    def __init__(self, features: Sequence[Feature | None], main_effects: FloatArray) -> None:
        self._main_effect_signs = np.ascontiguousarray(np.sign(main_effects).T, np.int8)
        self._feature_scores = np.full((len(features), len(main_effects), 2), np.nan, np.float32)
        for scores, feature in zip(self._feature_scores, features, strict=True):
            if feature is not None and feature.is_ordered and len(feature.distinct_values) > 1:
                for i, column in enumerate((feature.ranks, feature.values)):
                    scores[feature.observed_mask, i] = normalize_vector(column[feature.observed_mask])
        self._positive_signs = np.ones(len(main_effects), np.int8)
        self._row_indices = np.arange(len(main_effects), dtype=np.uint64)

    def measure_node(self, player: int, main_effect: FloatArray) -> tuple[float, float, float]:
        """Return the mean |`main_effect`|, and its Spearman and Pearson correlations with the feature."""
        main_effect = np.array(main_effect, np.float32)
        correlations = _compute_correlations(
            self._sort_by_magnitude(main_effect),
            main_effect,
            self._positive_signs,
            self._feature_scores[player],
        )
        return float(np.abs(main_effect).mean(dtype=np.float64)), *correlations

    def measure_pairs(self, pairs: IntArray, values: Iterable[FloatArray]) -> FloatArray:
        """Return shape (n_pairs, 5): mean |value|, then Spearman and Pearson of edges j → k and k → j."""
        measures = np.full((len(pairs), 5), np.nan)
        for pair_measures, (j, k), raw_values in zip(measures, pairs, values, strict=True):
            pair_values = np.array(raw_values, np.float32)
            pair_measures[0] = np.abs(pair_values).mean(dtype=np.float64)
            if pair_measures[0] > 0:
                sorted_keys = self._sort_by_magnitude(pair_values)
                pair_measures[1:3] = _compute_correlations(
                    sorted_keys, pair_values, self._main_effect_signs[k], self._feature_scores[j]
                )
                pair_measures[3:5] = _compute_correlations(
                    sorted_keys, pair_values, self._main_effect_signs[j], self._feature_scores[k]
                )
        return measures

    def _sort_by_magnitude(self, values: FloatArray) -> IntArray:
        """Return sorted keys that pack |value| and row index; `argsort` is several times slower."""
        keys = np.abs(values).view(np.uint32).astype(np.uint64)
        keys <<= np.uint64(32)
        keys |= self._row_indices
        keys.sort()
        return keys.view(np.int64)


@numba.njit(nogil=True, cache=True)
def _compute_correlations(
    sorted_keys: IntArray, values: FloatArray, signs: IntArray, scores: FloatArray
) -> tuple[float, float]:
    """Return the Spearman and Pearson correlations of `values * signs` with a feature's non-missing rows.

    `scores` has shape (n_rows, 2): the feature's ranks and values, each centred and of unit norm. Centring
    makes the result invariant to an offset in the ranks of `values`, so zeros are assigned rank 0.
    """
    row_count = value_sum = sum_of_squares = product_sum = 0.0
    positive_count = negative_count = positive_score_sum = negative_score_sum = rank_product_sum = (
        tie_correction
    ) = 0.0
    positive_ties = negative_ties = positive_tie_score = negative_tie_score = 0.0
    for i in range(len(sorted_keys)):
        row_index = sorted_keys[i] & 0xFFFFFFFF
        rank_score = np.float64(scores[row_index, 0])
        if rank_score == rank_score:
            value = np.float64(values[row_index]) * signs[row_index]
            row_count += 1
            value_sum += value
            sum_of_squares += value * value
            product_sum += value * scores[row_index, 1]
            is_positive, is_negative = np.float64(value > 0), np.float64(value < 0)
            positive_ties += is_positive
            negative_ties += is_negative
            positive_tie_score += is_positive * rank_score
            negative_tie_score += is_negative * rank_score
        if i + 1 == len(sorted_keys) or sorted_keys[i + 1] >> 32 != sorted_keys[i] >> 32:
            rank_product_sum += positive_tie_score * (
                positive_count + positive_ties / 2
            ) - negative_tie_score * (negative_count + negative_ties / 2)
            tie_correction += (
                positive_ties * positive_ties * positive_ties + negative_ties * negative_ties * negative_ties
            )
            positive_count += positive_ties
            negative_count += negative_ties
            positive_score_sum += positive_tie_score
            negative_score_sum += negative_tie_score
            positive_ties = negative_ties = positive_tie_score = negative_tie_score = 0.0
    zero_count = row_count - positive_count - negative_count
    rank_sum_of_squares = (
        row_count * row_count * row_count - zero_count * zero_count * zero_count - tie_correction
    ) / 12
    sum_of_squares -= value_sum * value_sum / max(row_count, 1.0)
    if rank_sum_of_squares <= 0 or sum_of_squares <= 0:
        return np.nan, np.nan
    rank_product_sum += (positive_score_sum - negative_score_sum) * zero_count / 2
    spearman, pearson = rank_product_sum / np.sqrt(rank_sum_of_squares), product_sum / np.sqrt(sum_of_squares)
    return min(max(spearman, -1.0), 1.0), min(max(pearson, -1.0), 1.0)
