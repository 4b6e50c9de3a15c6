"""Empirical Bayes smoothing of noisy variance estimates."""

import numpy as np

from shapward.array_types import FloatArray

MIN_PRIOR_FRACTION = 0.25


def smooth_variances(variances: FloatArray, noise_variances: FloatArray) -> FloatArray:
    """Shrink `variances` (n_rows, n_players, n_outputs) towards a product of row and player effects.

    `variances` are unbiased and may be negative. `noise_variances` are their own sampling variances. The
    prior has a coefficient of variation of 1, and no result is below MIN_PRIOR_FRACTION of its prior mean.
    """
    row_means, player_means = (variances.mean(axis, keepdims=True).clip(0) for axis in (1, 0))
    overall_means = row_means.mean(axis=0, keepdims=True)
    row_effects = np.divide(row_means, overall_means, out=np.ones_like(row_means), where=overall_means > 0)
    priors = player_means * (1 + row_effects) / 2
    total_variances = priors**2 + noise_variances
    weights = np.divide(priors**2, total_variances, out=np.zeros_like(priors), where=total_variances > 0)
    return np.maximum(priors + weights * (variances - priors), MIN_PRIOR_FRACTION * priors)
