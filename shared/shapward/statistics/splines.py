"""Natural cubic spline bases."""

from itertools import pairwise

import numpy as np

from shapward.array_types import FloatArray, IntArray


def build_natural_spline_basis(x: FloatArray, df: int) -> FloatArray:
    """Return a natural cubic spline basis (n_rows, <= `df`) with knots at quantiles of the distinct `x`."""
    return build_indexed_spline_basis(*np.unique(x, return_inverse=True), df)


def build_indexed_spline_basis(distinct_values: FloatArray, indices: IntArray, df: int) -> FloatArray:
    """Return the natural spline basis of `distinct_values[indices]`. `distinct_values` must be sorted.

    SciPy's `CubicSpline` is slower (benchmark `statistics-spline`), and its different rounding changes
    `p_adjusted`, which is computed in float32, by up to 1e-7.
    """
    knot_count = min(df + 1, len(distinct_values))
    if knot_count < 2:
        return np.empty((len(indices), 0))
    knots = np.interp(
        np.linspace(0, len(distinct_values) - 1, knot_count), np.arange(len(distinct_values)), distinct_values
    )
    # A cardinal basis (1 at one knot, 0 at the others) stays well conditioned for closely spaced knots.
    knot_values, interval_widths = np.eye(knot_count)[:, 1:], np.diff(knots)
    second_derivatives = np.zeros_like(knot_values)
    if knot_count > 2:
        tridiagonal_matrix = (
            np.diag((interval_widths[:-1] + interval_widths[1:]) / 3)
            + np.diag(interval_widths[1:-1] / 6, 1)
            + np.diag(interval_widths[1:-1] / 6, -1)
        )
        second_derivatives[1:-1] = np.linalg.solve(
            tridiagonal_matrix, np.diff(np.diff(knot_values, axis=0) / interval_widths[:, None], axis=0)
        )
    # Polynomial coefficients of each interval, in the relative position (0 to 1) within the interval.
    left_curvatures, right_curvatures = (
        end_derivatives * interval_widths[:, None] ** 2 / 6
        for end_derivatives in (second_derivatives[:-1], second_derivatives[1:])
    )
    coefficients = np.stack(
        [
            knot_values[:-1],
            np.diff(knot_values, axis=0) - 2 * left_curvatures - right_curvatures,
            3 * left_curvatures,
            right_curvatures - left_curvatures,
        ],
        -1,
    )
    columns = np.empty((knot_count - 1, len(distinct_values)))
    interval_bounds = [0, *np.searchsorted(distinct_values, knots[1:-1]), len(distinct_values)]
    for interval, (start, stop) in enumerate(pairwise(interval_bounds)):
        position = (distinct_values[start:stop] - knots[interval]) / interval_widths[interval]
        squared_position = position * position
        columns[:, start:stop] = coefficients[interval] @ np.array(
            [np.ones(len(position)), position, squared_position, squared_position * position]
        )
    return columns.take(indices, axis=1).T
