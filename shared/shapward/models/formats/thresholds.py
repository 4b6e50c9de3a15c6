"""Converts split thresholds so that `value < threshold` in float64 equals the library's comparison."""

import numpy as np

from shapward.array_types import FloatArray


def convert_le_threshold(threshold: FloatArray) -> FloatArray:
    """Return t such that `value < t` equals `value <= threshold` in float64."""
    with np.errstate(over="ignore"):
        return np.nextafter(threshold, np.inf)


def convert_float32_lt_threshold(threshold: FloatArray) -> FloatArray:
    """Return t such that `value < t` equals `float32(value) < float32(threshold)`.

    t is the smallest float64 that rounds to `float32(threshold)`.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        upper_float32 = threshold.astype(np.float32)
        lower_float32 = np.nextafter(upper_float32, np.float32(-np.inf))
        # Rounding treats infinity as if it were the next power of two.
        upper_bound, lower_bound = (
            np.clip(bound.astype(np.float64), -(2.0**128), 2.0**128)
            for bound in (upper_float32, lower_float32)
        )
        midpoint = (upper_bound + lower_bound) / 2
        return np.where(
            midpoint.astype(np.float32) == upper_float32, midpoint, np.nextafter(midpoint, np.inf)
        )


def convert_float32_le_threshold(threshold: FloatArray) -> FloatArray:
    """Return t such that `value < t` equals `float32(value) <= threshold`, for a float64 `threshold`."""
    with np.errstate(over="ignore"):
        nearest_float32 = threshold.astype(np.float32)
        next_float32 = np.where(
            nearest_float32 > threshold, nearest_float32, np.nextafter(nearest_float32, np.float32(np.inf))
        )
    return convert_float32_lt_threshold(next_float32)
