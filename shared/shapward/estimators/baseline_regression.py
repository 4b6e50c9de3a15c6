"""The mean of baseline games' Shapley values, with sparse third-order interactions as control variates.

The error of a paired regression comes from interactions of odd order. In a tree ensemble a few triples of
players cause most of it, and all games share these triples, although not their coefficients.
"""

import itertools

import numpy as np
from scipy.special import chdtri

from shapward.array_types import FloatArray, IntArray
from shapward.estimators.balanced_design import BalancedRegression

MIN_PAIRS_PER_PLAYER = 2.2
"""With fewer pairs, the residuals have too few degrees of freedom to estimate interactions."""

MAX_CANDIDATE_PLAYERS = 16
MIN_SIGNAL_TO_NOISE = 0.5
SELECTION_PASS_COUNT = 3
"""Each pass detects weaker triples, because the stronger ones no longer contribute to the residuals."""

LEVERAGE_EXPONENT = 1.3
"""1 gives leave-one-out residuals. The excess compensates for selecting triples on the same residuals."""


def estimate_mean_values(
    regression: BalancedRegression, permutations: IntArray, differences: FloatArray, totals: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the mean values over the background and their variances, both of shape (n_games, n_players).

    `differences` has shape (n_background, n_games, n_pairs) and `totals` (n_background, n_games). For
    background row b, player j is column `permutations[b, j]` of `regression.pairs`.
    """
    values, residuals = regression.fit_games(differences.reshape(totals.size, -1), totals.ravel())
    values, residuals = values.reshape(*totals.shape, -1), residuals.reshape(differences.shape)

    def unpermute_players(array: FloatArray) -> FloatArray:
        return np.take_along_axis(array, permutations[:, None], 2)

    if len(regression.pairs) >= MIN_PAIRS_PER_PLAYER * permutations.shape[1]:
        importances = np.square(unpermute_players(values)).sum((0, 1))
        values, residuals = _adjust_for_triples(regression, permutations, importances, values, residuals)
    variances = regression.compute_variances(residuals.reshape(totals.size, -1)).reshape(values.shape)
    return unpermute_players(values).mean(0), unpermute_players(variances).mean(0) / len(permutations)


def _adjust_for_triples(
    regression: BalancedRegression,
    permutations: IntArray,
    importances: FloatArray,
    values: FloatArray,
    residuals: FloatArray,
) -> tuple[FloatArray, FloatArray]:
    """Return `values` and `residuals` after forward selection of the triples that explain `residuals`."""
    candidate_players = np.argsort(-importances, kind="stable")[:MAX_CANDIDATE_PLAYERS]
    triples = np.array(list(itertools.combinations(candidate_players.tolist(), 3)), int)
    signals, adjusted_values, adjusted_residuals = np.zeros(len(triples)), values, residuals
    for _ in range(SELECTION_PASS_COUNT):
        if not len(triples) or not adjusted_residuals.any():
            break
        scores, null_mean, min_score = _score_triples(regression, permutations, triples, adjusted_residuals)
        is_added = (scores > min_score) & (signals == 0)
        if not is_added.any() or not null_mean:
            break
        signals[is_added] = scores[is_added] - null_mean
        adjusted_values, adjusted_residuals = values.copy(), residuals.copy()
        for i, permutation in enumerate(permutations):
            _remove_triples(
                regression,
                permutation[triples[signals > 0]],
                signals[signals > 0] / null_mean,
                adjusted_values[i],
                adjusted_residuals[i],
            )
    return adjusted_values, adjusted_residuals


def _score_triples(
    regression: BalancedRegression, permutations: IntArray, triples: IntArray, residuals: FloatArray
) -> tuple[FloatArray, float, float]:
    """Return each triple's squared covariance with `residuals`, its null mean and the selection threshold."""
    # In small coalitions a product is nearly linear in the indicators, so these pairs get little weight.
    size_fractions, residual_scale = regression.pairs.mean(1), np.abs(residuals).max()
    pair_weights = size_fractions * (1 - size_fractions) / residual_scale
    weighted_residuals, scores = (residuals * pair_weights).astype(np.float32), np.zeros(len(triples))
    for permutation, game_residuals in zip(permutations, weighted_residuals, strict=True):
        scores += np.square(game_residuals @ regression.compute_products(permutation[triples]).T).sum(0)
    scores *= residual_scale**2
    # A score without signal is approximately chi-squared (Satterthwaite). The median gives its scale.
    game_variances = np.square(weighted_residuals).sum(2, dtype=float)
    degrees_of_freedom = game_variances.sum() ** 2 / np.square(game_variances).sum()
    null_median, null_maximum = chdtri(degrees_of_freedom, [0.5, 1 / len(triples)]) / degrees_of_freedom
    null_mean = np.median(scores) / null_median
    return scores, null_mean, max(null_maximum, 1 + MIN_SIGNAL_TO_NOISE) * null_mean


def _remove_triples(
    regression: BalancedRegression,
    triples: IntArray,
    signal_to_noise: FloatArray,
    values: FloatArray,
    residuals: FloatArray,
) -> None:
    """Fit `triples` to `residuals` by ridge regression, and subtract their error from `values`, in place.

    `residuals` are replaced by leave-one-out residuals, so that the variances include the ridge's error.
    """
    triple_errors, regressors = regression.fit_triples(triples)
    gram_matrix = regressors @ regressors.T
    gram_matrix += np.diag(gram_matrix.diagonal() / signal_to_noise + 1e-6)
    ridge_operator = np.linalg.inv(gram_matrix) @ regressors
    coefficients = residuals @ ridge_operator.T
    values -= coefficients @ triple_errors
    residuals -= coefficients @ regressors
    ridge_leverages = np.einsum("ij,ij->j", regressors, ridge_operator)
    residuals /= np.maximum(1 - ridge_leverages / regression.residual_fractions, 0.1) ** LEVERAGE_EXPONENT
