"""Smoothed univariate effects: a player's contribution, regressed on that player's features only.

The raw contribution cannot be tested against the outcome: through the model's interactions, a noise
feature's contribution depends on informative features. The smoothed effect is a function of the player's
features only, so it is associated with the outcome only if they are.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from shapward.array_types import FloatArray
from shapward.statistics.features import MIN_CATEGORY_ROWS, Feature
from shapward.statistics.linear_algebra import (
    compute_principal_axes,
    compute_residuals,
    has_variation,
    normalize_vector,
    orthonormalize_columns,
)
from shapward.statistics.splines import build_indexed_spline_basis

SPLINE_DF = 4
MAX_SPLINE_DF = 11
ROWS_PER_COLUMN = 10

PAIR_POLYNOMIAL_DEGREE = 3
"""Pair tests need flexible main effects, because the product of correlated features is nearly a square."""

_RIDGE_PENALTIES = np.geomspace(1e-2, 1e3, 11)


class EffectStatistic(NamedTuple):
    """An effect of shape (n_rows,), and the parameters that convert its z statistic to a p-value."""

    effect: FloatArray
    basis_dimension: int = 0
    """0 if `effect` is independent of the tested outcomes, otherwise the dimension of its basis."""
    test_count: int = 1

    def compute_p_value(self, z: float) -> float:
        """Return the one-sided p-value of `z`. Within a fixed basis, z² is bounded by its χ² (Scheffé)."""
        if not self.basis_dimension:
            return float(special.ndtr(-z))
        return (
            min(self.test_count * float(special.chdtrc(self.basis_dimension, z * z)), 1.0) if z > 0 else 1.0
        )


def build_feature_basis(feature: Feature, df: int) -> FloatArray:
    """Return an orthonormal basis for `feature`, including a missingness indicator.

    The basis spans a rank spline with `df` degrees of freedom, or the category indicators.
    """
    observed_mask = feature.observed_mask
    columns: list[np.ndarray] = []
    if feature.is_ordered and len(feature.distinct_values) > df + 1:
        columns.append(build_indexed_spline_basis(*feature.rank_encoding, df))
    else:
        categories, category_counts = np.unique(feature.values[observed_mask], return_counts=True)
        # Rare categories are merged with the most frequent one, which is the reference and has no column.
        non_reference_indices = np.argsort(-category_counts, kind="stable")[1:]
        columns.append(
            (
                feature.values
                == categories[
                    non_reference_indices[category_counts[non_reference_indices] >= MIN_CATEGORY_ROWS], None
                ]
            ).T
        )
    if MIN_CATEGORY_ROWS <= observed_mask.sum() <= len(observed_mask) - MIN_CATEGORY_ROWS:
        columns.append(~observed_mask[:, None])
    return orthonormalize_columns(np.hstack(columns) if len(columns) > 1 else columns[0])


def build_adjustment_basis(features: Sequence[Feature], polynomial_degree: int = 1) -> FloatArray:
    """Return columns that adjust for the main effects of `features`. Their number grows with the row count.

    Ranks compress the tails, so powers of the z-scores up to `polynomial_degree` are included.
    """
    df = _choose_spline_df(
        features, int(np.clip(round(len(features[0].values) ** (1 / 3) / 2), SPLINE_DF, MAX_SPLINE_DF))
    )
    columns = [build_feature_basis(feature, df) for feature in features]
    for feature in features:
        if feature.is_ordered and len(feature.distinct_values) > df + 1:
            imputed_z_scores = np.where(feature.observed_mask, feature.z_scores, 0)
            columns += [
                normalize_vector(imputed_z_scores ** (i + 1))[:, None] for i in range(polynomial_degree)
            ]
    return np.hstack(columns)


def estimate_univariate_effect(
    contribution: FloatArray, features: Sequence[Feature], is_out_of_fold: bool
) -> list[EffectStatistic]:
    """Return the statistics of `contribution` smoothed on `features`; none if either is constant."""
    df = _choose_spline_df(features, SPLINE_DF - is_out_of_fold)
    basis = np.hstack([build_feature_basis(feature, df) for feature in features])
    trends = [
        normalize_vector(feature.ranks) for feature in features if feature.is_ordered and is_out_of_fold
    ]
    return _smooth_contribution(contribution, basis, trends, is_out_of_fold)


def estimate_pair_effect(
    contribution: FloatArray,
    first_feature: Feature,
    second_feature: Feature,
    main_effect_columns: FloatArray,
    is_out_of_fold: bool,
) -> list[EffectStatistic]:
    """Return the statistics of the two features' interaction, adjusted for `main_effect_columns`."""
    main_effect_basis = orthonormalize_columns(main_effect_columns)
    first_basis, second_basis = (
        build_feature_basis(feature, 3 - is_out_of_fold)[:, :6] for feature in (first_feature, second_feature)
    )
    tensor_product_basis = (first_basis.T[:, None] * second_basis.T).reshape(
        -1, len(first_basis)
    ).T * np.sqrt(len(first_basis))
    trends = (
        [normalize_vector(first_feature.ranks) * normalize_vector(second_feature.ranks)]
        if first_feature.is_ordered and second_feature.is_ordered
        else []
    )
    basis = orthonormalize_columns(compute_residuals(tensor_product_basis, main_effect_basis), 1e-3)
    return _smooth_contribution(
        compute_residuals(contribution, main_effect_basis),
        basis,
        [compute_residuals(trend, main_effect_basis) for trend in trends],
        is_out_of_fold,
    )


def _choose_spline_df(features: Sequence[Feature], max_df: int) -> int:
    return int(np.clip(len(features[0].values) // (ROWS_PER_COLUMN * len(features)), 1, max_df))


def _smooth_contribution(
    contribution: FloatArray, basis: FloatArray, trends: list[FloatArray], is_out_of_fold: bool
) -> list[EffectStatistic]:
    """Smooth `contribution` by ridge regression on `basis`, with the lowest leave-one-out error penalty.

    For held-out rows, the effect is the leave-one-out prediction. Out of fold that does not prevent
    leakage, since the other folds' models were trained on the row's outcome. There the effect is restricted
    to `basis`, which is independent of the outcome, and is tested with Scheffé's bound. If its squared
    cosine with the first singular vector of `trends` is at least 0.5, that vector is tested as well.
    """
    left_vectors, singular_values = compute_principal_axes(basis)
    if not has_variation(contribution) or not len(singular_values):
        return []
    target = normalize_vector(contribution)
    shrinkages = singular_values**2 / (singular_values**2 + _RIDGE_PENALTIES[:, None])
    projections = left_vectors.T @ target
    # Leave-one-out residuals, of shape (n_penalties, n_rows).
    loo_residuals, leverages = (shrinkages * projections) @ left_vectors.T, shrinkages @ left_vectors.T**2
    loo_residuals -= target
    leverages -= 1
    loo_residuals /= leverages
    best_penalty_index = np.argmin(np.einsum("ij,ij->i", loo_residuals, loo_residuals))
    if not is_out_of_fold:
        return [EffectStatistic(normalize_vector(target - loo_residuals[best_penalty_index]))]
    effect = normalize_vector(left_vectors @ (shrinkages[best_penalty_index] * projections))
    if len(singular_values) == 1 or not trends:
        return [EffectStatistic(effect, len(singular_values))]
    trend = np.linalg.svd(np.column_stack(trends), full_matrices=False)[0][:, 0]
    statistics = [EffectStatistic(effect, len(singular_values), 2)]
    if (cosine := effect @ trend) ** 2 >= 0.5:
        statistics.append(EffectStatistic(normalize_vector(np.sign(cosine) * trend), 1, 2))
    return statistics
