"""Gaussian kernel weights between rows and centres, and weighted sampling of centres."""

import numba
import numpy as np

from shapward.array_types import FloatArray, IntArray
from shapward.games.dependence.missing_value_kernels import PrecisionProducts, marginalize_missing_features
from shapward.trees import simd
from shapward.trees.bitsliced.compiler import DRAWS_PER_LANE
from shapward.trees.bitsliced.quantization import search_sorted

MIN_LOG_WEIGHT = -60
"""Much smaller log weights would give subnormal float32 values, whose arithmetic is slow."""


def compute_log_densities(
    rows: FloatArray, centres: FloatArray, precision: FloatArray
) -> tuple[FloatArray, PrecisionProducts]:
    """Return Gaussian log densities (n_rows, n_centres) and the precision products of `rows` and `centres`.

    The densities use each row's non-missing entries, and are defined up to an additive constant per row.
    """
    imputed_rows, centre_products = np.nan_to_num(rows), precision @ centres.T
    products = PrecisionProducts(
        np.ascontiguousarray(rows),
        np.ascontiguousarray(precision),
        np.ascontiguousarray(imputed_rows @ precision, np.float32),
        np.ascontiguousarray(centre_products, np.float32),
    )
    squared_norms = (centres.T * centre_products).sum(0, keepdims=True)
    augmented_rows = np.concatenate([imputed_rows, np.full((len(rows), 1), -0.5)], axis=1, dtype=np.float32)
    log_weights = augmented_rows @ np.concatenate([centre_products, squared_norms], dtype=np.float32)
    if np.isnan(rows).any():
        marginalize_missing_features(products, log_weights)
    return log_weights, products


def to_weights(log_weights: FloatArray) -> FloatArray:
    """Exponentiate `log_weights` in place, after subtracting each row's maximum to prevent underflow."""
    log_weights -= log_weights.max(1, keepdims=True)
    return np.exp(np.maximum(log_weights, MIN_LOG_WEIGHT, out=log_weights), out=log_weights)


def sample_centres(
    weights: FloatArray, repeat_count: int, rng: np.random.Generator
) -> tuple[IntArray, FloatArray]:
    """Sample centre indices (repeat_count * n_rows, n_draws) from `weights` by systematic sampling.

    Each centre's draw count is within 1 of its expectation. The second result is the relative position of
    each draw, from 0 to 1, within its centre's interval of the cumulative weights.
    """
    centre_indices = np.empty((repeat_count * len(weights), DRAWS_PER_LANE), np.uint32)
    relative_positions = np.empty(centre_indices.shape, np.float32)
    _sample_systematically(weights, rng.random(len(centre_indices)), centre_indices, relative_positions)
    return centre_indices, relative_positions


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _sample_systematically(
    weights: FloatArray, random_offsets: FloatArray, centre_indices: IntArray, relative_positions: FloatArray
) -> None:
    centre_count = weights.shape[1]
    cumulative_weights = np.zeros(centre_count + 1)
    for i in range(len(weights)):
        total_weight = 0.0
        for centre_index in range(centre_count):
            total_weight += weights[i, centre_index]
            cumulative_weights[centre_index + 1] = total_weight
        for lane in range(i, len(centre_indices), len(weights)):
            for vector_offset in range(0, DRAWS_PER_LANE, simd.LANES):
                sample_points = simd.convert_dtype(simd.get_lane_indices(), np.float64) + simd.splat(
                    vector_offset + random_offsets[lane]
                )
                sample_points *= simd.splat(total_weight * (1 - 1e-12) / DRAWS_PER_LANE)
                centre_vector = search_sorted(cumulative_weights, sample_points)
                interval_start, interval_end = (
                    simd.gather(cumulative_weights, centre_vector),
                    simd.gather(cumulative_weights, centre_vector + simd.splat(np.uint32(1))),
                )
                simd.store(centre_indices, lane * DRAWS_PER_LANE + vector_offset, centre_vector)
                simd.store(
                    relative_positions,
                    lane * DRAWS_PER_LANE + vector_offset,
                    simd.convert_dtype(
                        (sample_points - interval_start) / (interval_end - interval_start), np.float32
                    ),
                )
