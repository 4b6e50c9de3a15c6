"""Conditional draws from a mixture, in the notation of `dependence.mixture.parameters.Mixture`.

The known scores x_S are a noisy linear measurement of the factors y. With P the inverse residual covariance
of S and A the loadings, their likelihood is exp(h @ y - y @ J @ y / 2), where J = A_S.T @ P @ A_S and
h = A_S.T @ P @ x_S. Each component's posterior is then Gaussian with precision `precisions[k] + J`.
"""

from typing import NamedTuple

import numpy as np

from shapward.array_types import FloatArray, IntArray
from shapward.games.dependence.mixture.encoding import CONTINUOUS_STATE
from shapward.games.dependence.mixture.gibbs_kernels import jit_vectorized
from shapward.trees import simd
from shapward.trees.bitsliced.compiler import DRAWS_PER_LANE
from shapward.trees.jit import jit_inline

_PAIR_COUNT = DRAWS_PER_LANE // 2
"""Draws d and d + _PAIR_COUNT have opposite noise, and share their component."""

_MAX_LOG_RATIO = 16
"""A component whose log posterior is this far below the largest is never drawn."""


class Measurement(NamedTuple):
    """The known scores of some rows. Missing scores are 0 in every array."""

    missing_mask: np.ndarray  # (rows, known)
    precision: FloatArray  # P: (known, known)
    weighted_loadings: FloatArray  # P @ A_S: (known, factors)
    weighted_scores: FloatArray  # P @ x_S: (rows, known)
    information: FloatArray  # J: (factors, factors)
    linear_terms: FloatArray  # h: (rows, factors)
    slopes: FloatArray  # the regression of the unknown residuals on the known ones: (known, unknown)


class Noise(NamedTuple):
    """Antithetic noise for each random stream, as float32 (streams, size, draws)."""

    factors: FloatArray  # standard normal
    missing_scores: FloatArray  # standard normal
    residuals: FloatArray  # of the unknown scores, given the known residuals
    stream_of_lane: IntArray
    strata_offsets: FloatArray  # (lanes,), uniform


@jit_vectorized
def _factorize_posteriors(precisions: FloatArray, information: FloatArray, roots: FloatArray) -> FloatArray:
    """Write the Cholesky factors of `precisions + information` to `roots`, with reciprocal diagonals.

    Return minus the log determinant of each factor.
    """
    n_factors, _, n_components = precisions.shape
    inverse_determinants, row_stride = np.ones(n_components), n_factors * n_components
    for block in range(0, n_components, simd.LANES):
        for i in range(n_factors):
            for j in range(i + 1):
                row_i, row_j = i * row_stride + block, j * row_stride + block
                entry = simd.load(precisions, row_i + j * n_components) + simd.splat(information[i, j])
                for offset in range(0, j * n_components, n_components):
                    entry -= simd.load(roots, row_i + offset) * simd.load(roots, row_j + offset)
                if j < i:
                    entry *= simd.load(roots, row_j + j * n_components)
                simd.store(roots, row_i + j * n_components, entry)
            for lane in range(simd.LANES):
                k = np.uint64(block + lane)
                roots[i, i, k] = 1 / np.sqrt(roots[i, i, k])
                inverse_determinants[k] *= roots[i, i, k]
    return np.log(inverse_determinants)


@jit_vectorized
def _whiten_missing_scores(measurement: Measurement, row: int) -> FloatArray:
    """Return inv(L) @ [P @ A_S, P @ x_S, slopes] on the row's missing scores M, where L @ L.T = P_MM.

    The Gram matrix of the result is what the missing scores must not contribute to J and h.
    """
    missing_indices = np.flatnonzero(measurement.missing_mask[row])
    n_factors, n_missing = len(measurement.information), len(missing_indices)
    root = np.empty((n_missing, n_missing))
    whitened = np.empty((n_missing, n_factors + 1 + measurement.slopes.shape[1]))
    for i, score_index in enumerate(missing_indices):
        for column in range(n_factors):
            whitened[i, column] = measurement.weighted_loadings[score_index, column]
        whitened[i, n_factors] = measurement.weighted_scores[row, score_index]
        for column in range(measurement.slopes.shape[1]):
            whitened[i, n_factors + 1 + column] = measurement.slopes[score_index, column]
        for j in range(i + 1):
            entry = measurement.precision[score_index, missing_indices[j]]
            for m in range(j):
                entry -= root[i, m] * root[j, m]
            root[i, j] = entry / root[j, j] if j < i else np.sqrt(entry)
            for column in range(whitened.shape[1]):
                if j < i:
                    whitened[i, column] -= root[i, j] * whitened[j, column]
                else:
                    whitened[i, column] /= root[i, i]
    return whitened


@jit_vectorized
def sample_scores(
    precisions: FloatArray,
    prior_linear_terms: FloatArray,
    log_priors: FloatArray,
    measurement: Measurement,
    centres: FloatArray,
    factor_slopes: FloatArray,
    noise: Noise,
) -> tuple[FloatArray, IntArray]:
    """Return the unknown scores (n_lanes, n_unknown, n_draws) and their components (n_lanes, n_pairs).

    `prior_linear_terms` (n_factors, n_components) is each component's precision times its mean. `log_priors`
    (n_rows, n_components) has the terms of the log posterior that do not depend on the scores. A draw is
    `centres[row] + factor_slopes @ y` plus residual noise. Components are sampled systematically.
    Their number must be a multiple of `simd.LANES`, and all arrays must be C-contiguous.
    """
    n_factors, _, n_components = precisions.shape
    n_rows, n_lanes, n_unknown = len(centres), len(noise.stream_of_lane), len(factor_slopes)
    scores = np.empty((n_lanes, n_unknown, DRAWS_PER_LANE), np.float32)
    components = np.empty((n_lanes, _PAIR_COUNT), np.uint32)
    complete_roots, row_roots = np.empty(precisions.shape), np.empty(precisions.shape)
    complete_log_scales = _factorize_posteriors(precisions, measurement.information, complete_roots)
    information, linear_terms = measurement.information.copy(), np.empty(n_factors)
    whitened_means, log_posteriors = np.empty((n_factors, n_components)), np.empty(n_components)
    cumulative_weights = np.empty(n_components)
    factors = np.empty((n_factors, DRAWS_PER_LANE), np.float32)
    missing_draws = np.empty(noise.missing_scores.shape[1:], np.float32)
    zero_offsets = np.zeros(n_unknown)
    for row in range(n_rows):
        roots, log_scales = complete_roots, complete_log_scales
        for i in range(n_factors):
            linear_terms[i] = measurement.linear_terms[row, i]
        whitened = _whiten_missing_scores(measurement, row)
        if len(whitened):
            for i in range(n_factors):
                for j in range(i + 1):
                    information[i, j] = measurement.information[i, j]
                for m in range(len(whitened)):
                    linear_terms[i] -= whitened[m, i] * whitened[m, n_factors]
                    for j in range(i + 1):
                        information[i, j] -= whitened[m, i] * whitened[m, j]
            roots, log_scales = row_roots, _factorize_posteriors(precisions, information, row_roots)

        for block in range(0, n_components, simd.LANES):
            log_posterior = simd.load(log_priors, row * n_components + block)
            for i in range(n_factors):
                root_row = i * n_factors * n_components + block
                mean = simd.load(prior_linear_terms, i * n_components + block) + simd.splat(linear_terms[i])
                for offset in range(0, i * n_components, n_components):
                    mean -= simd.load(roots, root_row + offset) * simd.load(whitened_means, offset + block)
                mean *= simd.load(roots, root_row + i * n_components)
                simd.store(whitened_means, i * n_components + block, mean)
                log_posterior += simd.splat(0.5) * mean * mean
            simd.store(log_posteriors, block, log_posterior)
        maximum, total_weight = log_posteriors[0] + log_scales[0], 0.0
        for k in range(n_components):
            log_posteriors[k] += log_scales[k]
            maximum = max(maximum, log_posteriors[k])
        for k in range(n_components):
            if log_posteriors[k] > maximum - _MAX_LOG_RATIO:
                total_weight += np.exp(np.float32(log_posteriors[k] - maximum))
            cumulative_weights[k] = total_weight

        missing_loadings, missing_offsets = whitened[:, :n_factors], -whitened[:, n_factors]
        missing_slopes = whitened[:, n_factors + 1 :].T
        for lane in range(row, n_lanes, n_rows):
            stream, k = noise.stream_of_lane[lane], 0
            for pair in range(_PAIR_COUNT):
                quantile = (pair + noise.strata_offsets[lane]) * total_weight / _PAIR_COUNT
                while k < n_components - 1 and cumulative_weights[k] < quantile:
                    k += 1
                components[lane, pair] = k
            _solve_factors(roots, whitened_means, components[lane], noise.factors[stream], factors)

            _multiply_draws(factor_slopes, factors, noise.residuals[stream], centres[row], scores[lane])
            if len(whitened):
                # The missing scores' whitened residuals, which then move the unknown scores.
                _multiply_draws(
                    missing_loadings, factors, noise.missing_scores[stream], missing_offsets, missing_draws
                )
                _multiply_draws(missing_slopes, missing_draws, scores[lane], zero_offsets, scores[lane])
    return scores, components


@jit_inline
def _multiply_draws(
    matrix: FloatArray, draws: FloatArray, addends: FloatArray, offsets: FloatArray, output: FloatArray
) -> None:
    """Write `matrix @ draws + addends + offsets[:, None]` to `output`. Columns are draws."""
    for i in range(len(matrix)):
        offset, start = simd.splat(np.float32(offsets[i])), i * DRAWS_PER_LANE
        first_half = simd.load(addends, start) + offset
        second_half = simd.load(addends, start + simd.LANES) + offset
        for j in range(matrix.shape[1]):
            entry = simd.splat(np.float32(matrix[i, j]))
            first_half += entry * simd.load(draws, j * DRAWS_PER_LANE)
            second_half += entry * simd.load(draws, j * DRAWS_PER_LANE + simd.LANES)
        simd.store(output, start, first_half)
        simd.store(output, start + simd.LANES, second_half)


@jit_inline
def _solve_factors(
    roots: FloatArray,
    whitened_means: FloatArray,
    components: IntArray,
    noise: FloatArray,
    factors: FloatArray,
) -> None:
    """Write `inv(root.T) @ (whitened_mean + noise)` for each draw's component to `factors`."""
    n_factors, component_indices = len(roots), simd.load(components, 0)
    n_components = roots.shape[2]
    for i in range(n_factors - 1, -1, -1):
        mean_indices = component_indices + simd.splat(np.uint32(i * n_components))
        mean = simd.convert_dtype(simd.gather(whitened_means, mean_indices), np.float32)
        deviation = simd.load(noise, i * DRAWS_PER_LANE)
        first_half, second_half = mean + deviation, mean - deviation
        for j in range(n_factors - 1, i - 1, -1):
            entry_offset = simd.splat(np.uint32((j * n_factors + i) * n_components))
            entry = simd.convert_dtype(simd.gather(roots, component_indices + entry_offset), np.float32)
            if j > i:
                first_half -= entry * simd.load(factors, j * DRAWS_PER_LANE)
                second_half -= entry * simd.load(factors, j * DRAWS_PER_LANE + simd.LANES)
            else:
                simd.store(factors, i * DRAWS_PER_LANE, first_half * entry)
                simd.store(factors, i * DRAWS_PER_LANE + simd.LANES, second_half * entry)


@jit_vectorized
def write_score_coordinates(
    scores: FloatArray,
    score_indices: IntArray,
    pool_indices: IntArray,
    score_ranges: FloatArray,
    grid_coordinates: FloatArray,
    draw_pool: FloatArray,
) -> None:
    """Write the nearest observed coordinate of `scores[:, u]` to `draw_pool[:, pool_indices[u]]`."""
    grid_size = np.float32(grid_coordinates.shape[1])
    zero, last_position = simd.splat(np.float32(0)), simd.splat(grid_size - np.float32(1))
    # The feature is the outer loop, so that its grid stays in the cache.
    for u in range(len(score_indices)):
        i = score_indices[u]
        lowest_score, grid_start = (
            simd.splat(score_ranges[i, 0]),
            simd.splat(np.int32(i * grid_coordinates.shape[1])),
        )
        scale = simd.splat(grid_size / (score_ranges[i, 1] - score_ranges[i, 0]))
        for lane in range(len(scores)):
            for d in range(0, DRAWS_PER_LANE, simd.LANES):
                position = (
                    simd.load(scores, (lane * scores.shape[1] + u) * DRAWS_PER_LANE + d) - lowest_score
                ) * scale
                position = simd.select(zero < position, position, zero)
                position = simd.select(position < last_position, position, last_position)
                coordinates = simd.gather(
                    grid_coordinates, grid_start + simd.convert_dtype(position, np.int32)
                )
                simd.store(
                    draw_pool, (lane * draw_pool.shape[1] + pool_indices[u]) * DRAWS_PER_LANE + d, coordinates
                )


@jit_vectorized
def write_state_coordinates(
    components: IntArray,
    uniforms: FloatArray,
    stream_of_lane: IntArray,
    state_ranges: IntArray,
    pool_indices: IntArray,
    cumulative_probabilities: FloatArray,
    state_coordinates: FloatArray,
    draw_pool: FloatArray,
) -> None:
    """Draw each unknown feature's state by inverse transform, and overwrite `draw_pool` for point masses.

    Feature u has the states `range(*state_ranges[u])`. `cumulative_probabilities` (n_components, n_states)
    restarts at each feature, and `uniforms` has shape (n_streams, n_unknown, n_draws).
    """
    for lane in range(len(components)):
        stream = np.uint64(stream_of_lane[lane])
        for u in range(len(pool_indices)):
            for d in range(DRAWS_PER_LANE):
                k, state = components[lane, d % _PAIR_COUNT], state_ranges[u, 0]
                state_count = state_ranges[u, 1] - state
                while state_count > 1:
                    half = state_count >> 1
                    is_above = (
                        cumulative_probabilities[k, np.uint64(state + half - 1)] < uniforms[stream, u, d]
                    )
                    state, state_count = state + half * is_above, state_count - half
                coordinate = state_coordinates[np.uint64(state)]
                if coordinate != CONTINUOUS_STATE:
                    draw_pool[lane, np.uint64(pool_indices[u]), d] = coordinate
