"""Selection of a feature's interaction partner, and the test of that interaction."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy import special

from shapward.array_types import BoolArray, FloatArray, IntArray
from shapward.statistics.features import MIN_CATEGORY_ROWS, Feature
from shapward.statistics.hypothesis_tests import ConfidenceInterval

_MAX_SAMPLE_ROWS = 10_000
_ROWS_PER_BIN = 4

MIN_RELATIVE_EFFECT_SIZE = 0.05
"""The minimum size of a reported interaction, as a fraction of the contribution's standard deviation."""


class PartnerSearch:
    """The heuristic of `shap.utils.approximate_interactions`, for all candidates at once.

    Rows are sorted by the target feature and binned. A candidate column's score is the sum over bins of its
    |correlation| with the target's contribution. Missingness and unordered categories are indicator columns.
    """

    def __init__(self, features: Mapping[int, Feature], n_rows: int) -> None:
        self._sample_indices = np.linspace(0, n_rows - 1, min(n_rows, _MAX_SAMPLE_ROWS)).round().astype(int)
        column_players, candidate_columns = [], []
        for player, feature in features.items():
            feature_columns = [
                row_mask[self._sample_indices] for row_mask in feature.get_missing_category_mask().values()
            ]
            if not feature.is_ordered:
                feature_columns += [
                    feature.values[self._sample_indices] == category_code
                    for category_code in feature.distinct_values
                ]
            elif len(feature.distinct_values) > 1:
                feature_columns.append(np.nan_to_num(feature.z_scores[self._sample_indices]))
            column_players += [player] * len(feature_columns)
            candidate_columns += feature_columns
        self._column_players = np.array(column_players, int)
        self._candidate_columns = (
            np.array(candidate_columns, float)
            .reshape(len(column_players), len(self._sample_indices))
            .T.copy()
        )

    def find_partner(self, player: int, target: Feature, contribution: FloatArray) -> int | None:
        sort_order = np.argsort(target.values[self._sample_indices])  # same tie order as shap
        bin_size = max(min(len(sort_order) // 10, 50), 1)
        scores = np.zeros(len(self._column_players))
        for start in range(0, len(sort_order), bin_size):
            bin_indices = sort_order[start : start + bin_size]
            y, x = contribution[self._sample_indices[bin_indices]], self._candidate_columns[bin_indices]
            # Subtracting the first element makes a constant column exactly zero.
            y, x = y - y[0], x - x[0]
            y, x = y - y.mean(), x - x.mean(axis=0)
            norm_products = np.sqrt(np.einsum("ij,ij->j", x, x) * (y @ y))
            scores += np.abs(y @ x) / np.where(norm_products > 0, norm_products, 1)
        scores[self._column_players == player] = -1
        return int(self._column_players[scores.round(6).argmax()]) if (scores >= 0).any() else None


class InteractionTest(NamedTuple):
    """An interaction's p-value, and the region, stratum and estimate of its most significant contrast."""

    p_value: float
    region: str | None = None
    stratum: str | None = None
    estimate: ConfidenceInterval = ConfidenceInterval(np.nan, np.nan, np.nan)


def compute_interaction_test(
    target: Feature,
    contribution: FloatArray,
    regions: Mapping[str, BoolArray],
    strata: Mapping[str, BoolArray],
) -> InteractionTest:
    """Test whether `contribution` differs between `strata` among rows with the same value of `target`.

    Rows are compared only within bins of tied or adjacent target values, which removes a main effect of any
    shape, also for correlated features. Each stratum has a robust z statistic in each of `regions`, and
    their sum of squares is tested as χ².
    """
    target_values = np.where(target.observed_mask, target.values, np.inf)
    strata = {
        stratum: row_selector
        for stratum, row_selector in strata.items()
        if row_selector.sum() >= MIN_CATEGORY_ROWS
    }
    if len(strata) < 2 or _is_step_function(target_values, contribution):
        return InteractionTest(1.0)
    tested_strata = list(strata)[1:] if len(strata) == 2 else list(strata)
    chi_squares, df = dict.fromkeys(tested_strata, 0.0), dict.fromkeys(tested_strata, 0)
    strongest_by_stratum: dict[str, tuple[float, str, ConfidenceInterval]] = {}
    included_mask = np.any(list(strata.values()), axis=0)
    for region, region_mask in regions.items():
        row_selector = np.flatnonzero(region_mask & included_mask)
        bin_indices = _assign_bins(target_values[row_selector])
        bin_sizes = np.bincount(bin_indices)[bin_indices]
        centred_contribution = (
            contribution[row_selector]
            - np.bincount(bin_indices, contribution[row_selector])[bin_indices] / bin_sizes
        )
        for stratum in tested_strata:
            stratum_mask = strata[stratum][row_selector]
            centred_indicator = stratum_mask - np.bincount(bin_indices, stratum_mask)[bin_indices] / bin_sizes
            # Centring a bin removes one of its degrees of freedom.
            corrected_squares = centred_indicator**2 * bin_sizes / np.maximum(bin_sizes - 1, 1)
            if min(np.sum(centred_indicator > 0), np.sum(centred_indicator < 0)) < MIN_CATEGORY_ROWS or not (
                corrected_squares @ centred_contribution**2
            ):
                continue
            variance = max(
                corrected_squares @ centred_contribution**2,
                corrected_squares.sum() * np.mean(centred_contribution[centred_indicator != 0] ** 2),
            )
            z_squared = float((centred_indicator @ centred_contribution) ** 2 / variance)
            chi_squares[stratum], df[stratum] = chi_squares[stratum] + z_squared, df[stratum] + 1
            if z_squared >= strongest_by_stratum.get(stratum, (0.0,))[0]:
                effect_size = float(
                    centred_indicator @ centred_contribution / (centred_indicator @ centred_indicator)
                )
                standard_error = float(
                    np.sqrt(corrected_squares @ (centred_contribution - effect_size * centred_indicator) ** 2)
                    / (centred_indicator @ centred_indicator)
                )
                strongest_by_stratum[stratum] = (
                    z_squared,
                    region,
                    ConfidenceInterval.from_standard_error(
                        effect_size, standard_error, np.sum(centred_indicator != 0) - 1
                    ),
                )
    if not strongest_by_stratum:
        return InteractionTest(1.0)
    p_values = {
        stratum: float(special.chdtrc(df[stratum], chi_squares[stratum])) for stratum in strongest_by_stratum
    }
    best_stratum = min(p_values, key=lambda stratum: (p_values[stratum], -chi_squares[stratum]))
    return InteractionTest(
        min(p_values[best_stratum] * len(tested_strata), 1.0),
        strongest_by_stratum[best_stratum][1],
        best_stratum,
        strongest_by_stratum[best_stratum][2],
    )


def _assign_bins(x: FloatArray) -> IntArray:
    """Return each row's bin index. Bins span adjacent values of `x`; a frequent value has a separate bin."""
    _, value_indices, value_counts = np.unique(x, return_inverse=True, return_counts=True)
    block_indices = (np.cumsum(value_counts) - value_counts) // _ROWS_PER_BIN
    frequent_value_mask = value_counts >= _ROWS_PER_BIN
    return np.cumsum((np.diff(block_indices, prepend=0) > 0) | frequent_value_mask, dtype=np.int64)[
        value_indices
    ]


def _is_step_function(x: FloatArray, y: FloatArray) -> bool:
    """Return whether `y` is a step function of `x` only, as in an additive tree model."""
    tolerance = 1e-5 * np.abs(y).max()
    sort_order = np.lexsort((y, x))
    jump_mask = np.abs(np.diff(y[sort_order])) > tolerance
    if (jump_mask & (x[sort_order][1:] == x[sort_order][:-1])).any():
        return False
    # Dependence on a second feature makes values of y recur, so there are more jumps than distinct values.
    return bool(jump_mask.sum() <= min(np.sum(np.diff(np.sort(y)) > tolerance) + 1, len(y) / 2))
