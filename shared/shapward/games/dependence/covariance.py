"""Positive definite covariance estimates for few rows, collinear columns and missing values."""

from collections.abc import Iterator

import numpy as np
from scipy.special import chdtrc

from shapward.array_types import BoolArray, FloatArray, IntArray

MIN_ROWS_PER_COLUMN = 5
MIN_SHRINKAGE = 1e-3
"""Makes the covariance of collinear columns invertible, with negligible effect on the other columns."""

EM_ITERATIONS = 30


def choose_shrinkage(scores: FloatArray) -> float:
    """Return the shrinkage intensity, in [0, 1], for standardised `scores` whose missing values are zero."""
    n_rows, n_columns = scores.shape
    if n_rows < MIN_ROWS_PER_COLUMN * n_columns:
        return estimate_shrinkage(scores)
    is_singular = n_columns and np.linalg.eigvalsh(_compute_correlation(scores))[0] < 1e-9 * n_columns
    return MIN_SHRINKAGE if is_singular else 0.0


def estimate_shrinkage(scores: FloatArray) -> float:
    """Return the Schäfer-Strimmer shrinkage intensity for the correlation matrix of `scores`."""
    n_rows, n_columns = scores.shape
    normalized_scores = scores / np.sqrt((scores**2).mean(0) + 1e-30)
    correlation = normalized_scores.T @ normalized_scores / n_rows
    off_diagonal_mask = ~np.eye(n_columns, dtype=bool)
    sampling_variance = ((normalized_scores**2).T @ normalized_scores**2 / n_rows - correlation**2)[
        off_diagonal_mask
    ].sum() / (n_rows - 1)
    return float(
        np.clip(sampling_variance / max((correlation[off_diagonal_mask] ** 2).sum(), 1e-12), MIN_SHRINKAGE, 1)
    )


def shrink_covariance(covariance: FloatArray, shrinkage: float) -> FloatArray:
    return (1 - shrinkage) * covariance + shrinkage * np.diag(np.diag(covariance))


def fit_moments(scores: FloatArray, shrinkage: float) -> tuple[FloatArray, FloatArray]:
    """Return the covariance of standardised `scores`, and `scores` with missing values (NaN) imputed.

    Missing values are handled by expectation-maximisation: pairwise correlations need not be positive
    definite, and mean imputation would attenuate all correlations.
    """
    if not np.isnan(scores).any():
        return shrink_covariance(scores.T @ scores / (len(scores) - 1), shrinkage), scores
    from shapward.games.dependence.missing_value_kernels import impute_missing

    imputed_scores, conditional_covariance = (
        np.nan_to_num(scores),
        np.diag(np.isnan(scores).sum(0).astype(float)),
    )
    for _ in range(EM_ITERATIONS):
        mean = imputed_scores.mean(0)
        centred_scores = imputed_scores - mean
        covariance = shrink_covariance(
            (centred_scores.T @ centred_scores + conditional_covariance) / (len(scores) - 1),
            max(shrinkage, MIN_SHRINKAGE),
        )
        imputed_scores = np.ascontiguousarray(scores - mean)
        conditional_covariance = impute_missing(
            imputed_scores, np.ascontiguousarray(np.linalg.inv(covariance))
        )
        imputed_scores += mean
    return covariance, imputed_scores


def find_uncorrelated_blocks(scores: FloatArray, block_ids: IntArray, candidate_mask: BoolArray) -> BoolArray:
    """Return the mask of columns whose block has no significant correlation (1% level) with another block.

    Missing values in `scores` must be zero. Each block is tested only against those in `candidate_mask`.
    """
    correlation, uncorrelated_mask = _compute_correlation(scores), np.zeros(len(block_ids), bool)
    for block_mask in (block_ids == block_id for block_id in np.unique(block_ids)):
        comparison_mask = candidate_mask & ~block_mask
        uncorrelated_mask[block_mask] = not _find_significant_blocks(
            correlation[np.ix_(block_mask, comparison_mask)], block_ids[comparison_mask], len(scores)
        ).any()
    return uncorrelated_mask


def find_correlated_directions(
    scores: FloatArray, block_ids: IntArray
) -> Iterator[tuple[IntArray, FloatArray, int]]:
    """Yield (column indices, rotation, count of correlated directions) for each multi-column block.

    The columns within a block must be uncorrelated. A categorical column has many contrasts, but usually
    only one or two depend on other features. Spurious correlations of the others accumulate and concentrate
    the weights on one background row. The strongest directions are therefore extracted one at a time, until
    the residual correlation is not significant at the 1% level.
    """
    correlation = _compute_correlation(scores)
    for block_mask in (block_ids == block_id for block_id in np.flatnonzero(np.bincount(block_ids) > 1)):
        cross_correlation, rotation, direction_count = (
            correlation[np.ix_(block_mask, ~block_mask)],
            np.eye(block_mask.sum()),
            0,
        )
        while direction_count < len(cross_correlation):
            residual_correlation = rotation[:, direction_count:].T @ cross_correlation
            if not (
                significant_mask := _find_significant_blocks(
                    residual_correlation, block_ids[~block_mask], len(scores)
                )
            ).any():
                break
            rotation[:, direction_count:] = (
                rotation[:, direction_count:] @ np.linalg.svd(residual_correlation[:, significant_mask])[0]
            )
            direction_count += 1
        yield np.flatnonzero(block_mask), rotation, direction_count


def _compute_correlation(scores: FloatArray) -> FloatArray:
    normalized_scores = scores / np.sqrt((scores**2).sum(0))
    return normalized_scores.T @ normalized_scores


def _find_significant_blocks(cross_correlation: FloatArray, block_ids: IntArray, n_rows: int) -> BoolArray:
    """Return the mask of `cross_correlation` columns whose block is significant in a chi-square test."""
    _, block_of_column, block_widths = np.unique(block_ids, return_inverse=True, return_counts=True)
    chi_square_statistic = n_rows * np.bincount(block_of_column, (cross_correlation**2).sum(0))
    return (chdtrc(len(cross_correlation) * block_widths, chi_square_statistic) * len(block_widths) <= 0.01)[
        block_of_column
    ]
