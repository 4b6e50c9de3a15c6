"""Vectorized means of the inverse link over margins. A scalar `exp` would cost more than tree evaluation."""

from typing import Any

import numpy as np

from shapward.array_types import FloatArray, IntArray
from shapward.trees.jit import jit_inline, jit_kernel
from shapward.trees.simd import LANES, convert_dtype, load, multiply_add, reduce_sum, select, splat

_EXP2_COEFFICIENTS = tuple(
    np.float32(np.log(2) ** k / np.prod(np.arange(1, k + 1))) for k in range(6, -1, -1)
)
_QUARTER_LOG2_E = np.float32(0.25 / np.log(2))


@jit_kernel
def compute_mean_responses(
    margins: FloatArray,
    weights: FloatArray,
    observed_classes: IntArray,
    is_count: bool,
    scale: float,
    responses: FloatArray,
    means: FloatArray,
) -> None:
    """Average float32 `margins` (outputs, rows, columns) with `weights` (columns,).

    Write the mean margins to `means` (rows, outputs). Write to `responses` (rows,) the mean count if
    `is_count`, otherwise the mean probability of the class in `observed_classes`, for the margins times
    `scale`. A single output represents two classes, the first of which has a margin of zero.
    """
    n_outputs, n_rows, n_columns = margins.shape
    zero, one, scale_vector = splat(np.float32(0)), splat(np.float32(1)), splat(scale)
    for row in range(n_rows):
        sums, signed_scale = zero, splat(scale * np.float32(1 - 2 * observed_classes[row]))
        for column in range(0, n_columns, LANES):
            offset = row * n_columns + column
            if is_count:
                response = _approximate_exp(scale_vector * load(margins, offset))
            elif n_outputs == 1:
                response = one / (one + _approximate_exp(signed_scale * load(margins, offset)))
            else:
                observed_margin, inverse_probability = (
                    load(margins, observed_classes[row] * n_rows * n_columns + offset),
                    zero,
                )
                for output in range(n_outputs):
                    inverse_probability += _approximate_exp(
                        scale_vector * (load(margins, output * n_rows * n_columns + offset) - observed_margin)
                    )
                response = one / inverse_probability
            sums = multiply_add(response, load(weights, column), sums)
        responses[row] = reduce_sum(sums)
        for output in range(n_outputs):
            sums, offset = zero, (output * n_rows + row) * n_columns
            for column in range(0, n_columns, LANES):
                sums = multiply_add(load(margins, offset + column), load(weights, column), sums)
            means[row, output] = reduce_sum(sums)


@jit_inline
def _approximate_exp(x: Any) -> Any:
    """Return exp(x) to six digits for `x` clipped to ±41, as (2^n * Taylor series of the remainder)^4."""
    max_exponent, exponent = splat(np.float32(15)), x * splat(_QUARTER_LOG2_E)
    min_exponent = splat(np.float32(-15))
    exponent = select(
        exponent < min_exponent, min_exponent, select(exponent < max_exponent, exponent, max_exponent)
    )
    biased_exponent = convert_dtype(exponent + splat(np.float32(15.5)), np.int32)
    remainder, series = (
        exponent - (convert_dtype(biased_exponent, np.float32) - max_exponent),
        splat(np.float32(0)),
    )
    for coefficient in _EXP2_COEFFICIENTS:
        series = multiply_add(series, remainder, splat(coefficient))
    fourth_root = (
        series
        * convert_dtype(splat(np.int32(1)) << biased_exponent, np.float32)
        * splat(np.float32(2.0**-15))
    )
    return (fourth_root * fourth_root) * (fourth_root * fourth_root)
