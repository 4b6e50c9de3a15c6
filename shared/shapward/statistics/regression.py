"""Significance tests of linear and logistic regressions, their FDR adjustment, and the AUC."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from shapward.array_types import FloatArray
from shapward.statistics.average_ranks import compute_average_ranks
from shapward.statistics.linear_algebra import compute_residuals, normalize_vector
from shapward.statistics.logistic import (
    compute_deviance,
    compute_null_logits,
    compute_weighted_residuals,
    fit_logits,
)


def compute_q_values(p_values: ArrayLike) -> FloatArray:
    """Return Benjamini-Hochberg adjusted `p_values`. NaN entries stay NaN and do not count as tests.

    Importing `scipy.stats` would delay `validity` and `interaction_graph` (benchmark `statistics-import`).
    """
    q_values = np.array(p_values, float)
    test_count = np.sum(~np.isnan(q_values))
    descending_order = np.argsort(q_values)[:test_count][::-1]
    q_values[descending_order] = np.minimum.accumulate(
        q_values[descending_order] * test_count / np.arange(test_count, 0, -1)
    )
    return q_values


def compute_auc(outcome: FloatArray, scores: FloatArray) -> float:
    """Return the probability that a case (`outcome == 1`) scores above a control. Ties count as 0.5."""
    is_case = outcome == 1
    distinct_ranks, indices = compute_average_ranks(scores)
    mean_case_rank = distinct_ranks[indices[is_case]].mean()
    return float((mean_case_rank - (is_case.sum() + 1) / 2) / (~is_case).sum())


def compute_linear_p_value(outcome: FloatArray, basis: FloatArray) -> float:
    """Return the F-test p-value of `outcome` on an orthonormal `basis` against the intercept-only model.

    The orthonormal basis reduces least squares to one product (benchmark `statistics-ols`).
    """
    if not _is_testable(basis):
        return np.nan
    n_rows, df = basis.shape
    return compute_f_test_p_value(
        float(np.sum((basis.T @ normalize_vector(outcome)) ** 2)), df, n_rows - df - 1
    )


def compute_logistic_p_value(outcome: FloatArray, basis: FloatArray) -> float:
    """Return the likelihood-ratio p-value of `outcome` on an orthonormal `basis` against the null model."""
    if not _is_testable(basis):
        return np.nan
    null_deviance = compute_deviance(outcome, compute_null_logits(outcome))
    deviance_reduction = null_deviance - compute_deviance(outcome, fit_logits(outcome, basis))
    return float(special.chdtrc(basis.shape[1], max(deviance_reduction, 0)))


def _is_testable(basis: FloatArray) -> bool:
    """Return whether a regression on `basis` has at least one model and one residual degree of freedom."""
    n_rows, df = basis.shape
    return 0 < df < n_rows - 1


def compute_f_test_p_value(partial_r2: float, df: int, residual_df: int) -> float:
    """Return the F-test p-value of `df` terms that explain `partial_r2` of the reduced model's residuals."""
    return float(special.betaincc(df / 2, residual_df / 2, min(max(partial_r2, 0), 1)))


def compute_score_statistic(
    effect: FloatArray, residuals: FloatArray, variances: FloatArray | float, covariate_count: int
) -> float:
    """Return the score test's z for `effect` and `residuals`, both adjusted for `covariate_count` columns.

    The variance is the maximum of the model-based and the sandwich estimate. The former is too small with
    one extreme row, and the latter with a few rows that contain no case of a rare outcome.
    """
    squared_effect = effect**2
    variance = (
        max(np.sum(squared_effect * variances), squared_effect @ residuals**2)
        * len(effect)
        / (len(effect) - covariate_count)
    )
    return float(effect @ residuals / np.sqrt(variance)) if variance > 1e-20 else 0.0


def compute_linear_score(effect: FloatArray, outcome: FloatArray, basis: FloatArray) -> float:
    """Return the z statistic of `effect` in a linear regression, adjusted for an orthonormal `basis`."""
    residuals = compute_residuals(normalize_vector(outcome), basis)
    return compute_score_statistic(
        compute_residuals(effect, basis), residuals, float(residuals.var()), basis.shape[1] + 1
    )


def compute_logistic_score(
    effect: FloatArray, outcome: FloatArray, basis: FloatArray, logits: FloatArray
) -> float:
    """Return the z statistic of `effect`, given `logits` fitted to `outcome` on an orthonormal `basis`."""
    probabilities = special.expit(logits)
    weights = probabilities * (1 - probabilities)
    residual_effect = compute_weighted_residuals(effect, basis, weights)
    return compute_score_statistic(residual_effect, outcome - probabilities, weights, basis.shape[1] + 1)
