"""The per-row steps of the mixture's Gibbs sampler."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from shapward.array_types import FloatArray, IntArray

jit_vectorized: Callable[[Any], Any] = numba.njit(
    nogil=True, cache=True, error_model="numpy", fastmath={"arcp", "contract", "nsz", "reassoc"}
)
"""Permits reordered sums, which LLVM needs to vectorize a reduction. NaN and infinity keep their meaning."""

_BLOCK_ROWS = 64
"""Rows are whitened in blocks that stay in the cache."""


@jit_vectorized
def accumulate_moments(
    factors: FloatArray, states: IntArray, components: IntArray, moments: FloatArray, state_counts: FloatArray
) -> None:
    """Add each row's outer product to `moments[component]`, and count its states in `state_counts`."""
    for row in range(len(factors)):
        component = np.uint64(components[row])
        for i in range(factors.shape[1]):
            for j in range(factors.shape[1]):
                moments[component, i, j] += factors[row, i] * factors[row, j]
        for i in range(states.shape[1]):
            state_counts[np.uint64(states[row, i]), component] += 1


@jit_vectorized
def compute_log_posteriors(
    factors: FloatArray,
    whitener_matrix: FloatArray,
    states: IntArray,
    log_weights: FloatArray,
    log_probabilities: FloatArray,
) -> FloatArray:
    """Return log posteriors (n_rows, n_components), shifted so that each row's maximum is 0.

    `factors` ends in a column of ones, and `factors @ whitener_matrix` has each row's whitened factors as
    (n_factors, n_components). `log_probabilities` has shape (n_states, n_components). Results are at least
    -40, which keeps their exponentials from being subnormal.
    """
    n_rows, n_factors, n_components = len(factors), factors.shape[1] - 1, len(log_weights)
    log_posteriors = np.empty((n_rows, n_components), np.float32)
    whitened_block = np.empty((_BLOCK_ROWS, whitener_matrix.shape[1]), np.float32)
    whitened_factors = whitened_block.reshape(_BLOCK_ROWS, n_factors, n_components)
    for row in range(n_rows):
        if row % _BLOCK_ROWS == 0 and n_factors:
            factor_block = factors[row : row + _BLOCK_ROWS]
            np.dot(factor_block, whitener_matrix, whitened_block[: len(factor_block)])
        for k in range(n_components):
            log_posteriors[row, k] = log_weights[k]
        for i in range(n_factors):
            for k in range(n_components):
                log_posteriors[row, k] -= np.float32(0.5) * whitened_factors[row % _BLOCK_ROWS, i, k] ** 2
        for i in range(states.shape[1]):
            state = np.uint64(states[row, i])
            for k in range(n_components):
                log_posteriors[row, k] += log_probabilities[state, k]
        maximum = log_posteriors[row, 0]
        for k in range(n_components):
            maximum = max(maximum, log_posteriors[row, k])
        for k in range(n_components):
            log_posteriors[row, k] = max(log_posteriors[row, k] - maximum, np.float32(-40))
    return log_posteriors


@jit_vectorized
def sample_components(posteriors: FloatArray, uniforms: FloatArray) -> IntArray:
    """Return one component per row, in proportion to `posteriors` (n_rows, n_components)."""
    components = np.zeros(len(posteriors), np.int64)
    for row in range(len(posteriors)):
        total = np.float32(0)
        for k in range(posteriors.shape[1]):
            total += posteriors[row, k]
        remainder = total * np.float32(uniforms[row])
        for k in range(posteriors.shape[1] - 1):
            remainder -= posteriors[row, k]
            components[row] += remainder > 0
    return components


@jit_vectorized
def impute_scores(
    scores: FloatArray,
    missing_indices: IntArray,
    noise: FloatArray,
    components: IntArray,
    precisions: FloatArray,
    linear_term: FloatArray,
    mean_weights: FloatArray,
    row_means: FloatArray,
) -> None:
    """Redraw the scores at `missing_indices` in place, each given the rest of its row.

    Each entry is a row, a column, and that column's position in `precisions[k]` and `mean_weights[k]`, which
    are restricted to the columns with missing scores.

    In component k, a row's log density is `h @ x - x @ precisions[k] @ x / 2` plus a constant, where
    `h = linear_term + mean_weights[k] @ row_means[row]`.
    """
    for i in range(len(missing_indices)):
        row, column = np.uint64(missing_indices[i, 0]), np.uint64(missing_indices[i, 1])
        component, position = np.uint64(components[row]), np.uint64(missing_indices[i, 2])
        gradient = linear_term[column]
        for j in range(row_means.shape[1]):
            gradient += mean_weights[component, position, j] * row_means[row, j]
        product = np.float32(0)
        for j in range(scores.shape[1]):
            product += precisions[component, position, j] * scores[row, j]
        precision = precisions[component, position, column]
        scores[row, column] += (gradient - product) / precision + noise[i] / np.sqrt(precision)
