"""Numba kernels for Gaussian rows with row-specific missing entries.

With precision K, a row's missing entries m are conditionally normal with covariance inv(K[m, m]) and mean
-inv(K[m, m]) (K x)[m], where x[m] = 0. Each row therefore requires a factorization of size len(m) only.
"""

from typing import NamedTuple

import numba
import numpy as np

from shapward.array_types import FloatArray, IntArray
from shapward.trees import simd
from shapward.trees.bitsliced.compiler import DRAWS_PER_LANE


class PrecisionProducts(NamedTuple):
    """Products of the precision matrix with incomplete rows and with complete centres."""

    rows: FloatArray  # (rows, entries), with NaN for missing values
    precision: FloatArray
    row_products: FloatArray  # float32 (rows, entries): K times each row
    centre_products: FloatArray  # float32 (entries, centres)


@numba.njit(nogil=True, cache=True)
def _factor_missing_covariance(
    row: FloatArray, precision: FloatArray, missing_indices: IntArray, whitening_factor: FloatArray
) -> int:
    """Return the number k of missing entries in `row`, and write their indices m to `missing_indices`.

    `whitening_factor[:k, :k]` is set to the lower triangular R with R.T @ R = inv(precision[m, m]).
    """
    missing_count = 0
    for j in range(len(row)):
        if np.isnan(row[j]):
            missing_indices[missing_count] = j
            missing_count += 1
    # Gram-Schmidt on the unit vectors, in the inner product that K defines.
    for a in range(missing_count):
        squared_norm = precision[missing_indices[a], missing_indices[a]]
        for c in range(a):
            whitening_factor[a, c] = 0.0
        whitening_factor[a, a] = 1.0
        for b in range(a):
            inner_product = 0.0
            for c in range(b + 1):
                inner_product += whitening_factor[b, c] * precision[missing_indices[a], missing_indices[c]]
            squared_norm -= inner_product * inner_product
            for c in range(b + 1):
                whitening_factor[a, c] -= inner_product * whitening_factor[b, c]
        for c in range(a + 1):
            whitening_factor[a, c] /= np.sqrt(squared_norm)
    return missing_count


@numba.njit(nogil=True, cache=True)
def impute_missing(rows: FloatArray, precision: FloatArray) -> FloatArray:
    """Replace each NaN in `rows` by its conditional mean, and return the summed conditional covariances."""
    entry_count = rows.shape[1]
    missing_indices, whitening_factor, conditional_covariance = (
        np.empty(entry_count, np.int64),
        np.empty((entry_count, entry_count)),
        np.zeros((entry_count, entry_count)),
    )
    precision_product = np.empty(entry_count)
    for i in range(len(rows)):
        missing_count = _factor_missing_covariance(rows[i], precision, missing_indices, whitening_factor)
        for a in range(missing_count):
            rows[i, missing_indices[a]] = 0.0
        for a in range(missing_count):
            precision_product[a] = 0.0
            for j in range(entry_count):
                precision_product[a] -= precision[missing_indices[a], j] * rows[i, j]
        for a in range(missing_count):
            whitened_value = 0.0
            for b in range(a + 1):
                whitened_value += whitening_factor[a, b] * precision_product[b]
            for b in range(a + 1):
                rows[i, missing_indices[b]] += whitening_factor[a, b] * whitened_value
                for c in range(a + 1):
                    conditional_covariance[missing_indices[b], missing_indices[c]] += (
                        whitening_factor[a, b] * whitening_factor[a, c]
                    )
    return conditional_covariance


@numba.njit(nogil=True, cache=True)
def marginalize_missing_features(products: PrecisionProducts, log_weights: FloatArray) -> None:
    """Remove the contribution of each row's missing features from `log_weights`, in place.

    `log_weights` has shape (n_rows, n_centres) and equals -0.5 times the squared Mahalanobis distance.
    """
    rows, entry_count = products.rows, products.rows.shape[1]
    missing_indices, whitening_factor = np.empty(entry_count, np.int64), np.empty((entry_count, entry_count))
    whitened_differences = np.empty(log_weights.shape[1], np.float32)
    for i in range(len(rows)):
        for a in range(
            _factor_missing_covariance(rows[i], products.precision, missing_indices, whitening_factor)
        ):
            for centre_index in range(len(whitened_differences)):
                whitened_differences[centre_index] = 0
            for b in range(a + 1):
                weight, row_product = (
                    np.float32(whitening_factor[a, b]),
                    products.row_products[i, missing_indices[b]],
                )
                centre_products = products.centre_products[missing_indices[b]]
                for centre_index in range(len(whitened_differences)):
                    whitened_differences[centre_index] += weight * (
                        row_product - centre_products[centre_index]
                    )
            for centre_index in range(len(whitened_differences)):
                log_weights[i, centre_index] += (
                    np.float32(0.5) * whitened_differences[centre_index] * whitened_differences[centre_index]
                )


@numba.njit(nogil=True, cache=True)
def add_missing_value_draws(
    products: PrecisionProducts,
    centre_indices: IntArray,
    slopes: FloatArray,
    noise: FloatArray,
    stream_of_lane: IntArray,
    draw_pool: FloatArray,
) -> None:
    """Sample the missing entries of each lane's row, and add their linear effect to `draw_pool`.

    `slopes` has shape (n_unknown, n_entries). Draw j of a lane uses the centre `centre_indices[lane, j]`
    and the noise `noise[stream_of_lane[lane], :, j]`.
    """
    rows, entry_count = products.rows, products.rows.shape[1]
    missing_indices, whitening_factor = np.empty(entry_count, np.int64), np.empty((entry_count, entry_count))
    product_differences, whitened_draws = (
        np.empty((entry_count, DRAWS_PER_LANE), np.float32),
        np.empty(DRAWS_PER_LANE, np.float32),
    )
    for i in range(len(rows)):
        missing_count = _factor_missing_covariance(
            rows[i], products.precision, missing_indices, whitening_factor
        )
        for lane in range(i, len(draw_pool) if missing_count else 0, len(rows)):
            for a in range(missing_count):
                row_product, centre_products = (
                    products.row_products[i, missing_indices[a]],
                    products.centre_products[missing_indices[a]],
                )
                for j in range(DRAWS_PER_LANE):
                    product_differences[a, j] = (
                        centre_products[np.uint64(centre_indices[lane, j])] - row_product
                    )
                for j in range(DRAWS_PER_LANE):
                    whitened_draws[j] = noise[stream_of_lane[lane], a, j]
                for b in range(a + 1):
                    _add_scaled_draws(
                        whitening_factor[a, b], product_differences, b * DRAWS_PER_LANE, whitened_draws, 0
                    )
                for unknown_index in range(len(slopes)):
                    slope = 0.0
                    for b in range(a + 1):
                        slope += slopes[unknown_index, missing_indices[b]] * whitening_factor[a, b]
                    _add_scaled_draws(
                        slope,
                        whitened_draws,
                        0,
                        draw_pool,
                        (lane * len(slopes) + unknown_index) * DRAWS_PER_LANE,
                    )


@numba.njit(inline="always")
def _add_scaled_draws(
    multiplier: float, source: FloatArray, source_offset: int, target: FloatArray, target_offset: int
) -> None:
    for vector_offset in range(0, DRAWS_PER_LANE, simd.LANES):
        source_vector, target_vector = (
            simd.load(source, source_offset + vector_offset),
            simd.load(target, target_offset + vector_offset),
        )
        simd.store(
            target,
            target_offset + vector_offset,
            simd.multiply_add(simd.splat(np.float32(multiplier)), source_vector, target_vector),
        )
