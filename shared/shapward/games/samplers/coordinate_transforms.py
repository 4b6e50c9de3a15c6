"""Monotonic transforms from a sampler's coordinates to feature values.

Tree thresholds are converted to coordinates once, so draws are converted to feature values only for models
that are evaluated by prediction calls.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from scipy.special import ndtri

from shapward.array_types import FloatArray, IntArray

MAX_ABS_COORDINATE = 500
"""A threshold beyond this many standard deviations is treated as infinite, because no draw exceeds it."""

LINEAR, RANK_LOOKUP, NEAREST_QUANTILE, INTERPOLATED_QUANTILE = range(4)


class TransformParameters(NamedTuple):
    """Parameters of the conversion from a coordinate to a feature value. NaN is preserved.

    `offset + scale * coordinate` is the value (LINEAR), an index into `sorted_values` (RANK_LOOKUP), or a
    normal score that selects a quantile of `sorted_values` (NEAREST_QUANTILE, INTERPOLATED_QUANTILE).
    """

    transform_type: int
    offset: float = 0.0
    scale: float = 1.0
    sorted_values: FloatArray = np.empty(0)


class CoordinateTransform(Protocol):
    @property
    def parameters(self) -> TransformParameters: ...

    def transform_thresholds(self, thresholds: FloatArray) -> FloatArray:
        """Return the coordinates c such that coordinate < c is equivalent to value < `thresholds`."""


@dataclass(frozen=True)
class LinearTransform:
    offset: float
    scale: float

    @property
    def parameters(self) -> TransformParameters:
        return TransformParameters(LINEAR, self.offset, self.scale)

    def transform_thresholds(self, thresholds: FloatArray) -> FloatArray:
        infinite_limits = np.where(thresholds < self.offset, -np.inf, np.inf)
        in_range_mask = np.abs(thresholds - self.offset) < MAX_ABS_COORDINATE * self.scale
        return np.divide(thresholds - self.offset, self.scale, out=infinite_limits, where=in_range_mask)


@dataclass(frozen=True)
class QuantileTransform:
    """Transform from normal scores to values through the empirical quantiles of `sorted_values`."""

    sorted_values: FloatArray
    score_transform: LinearTransform
    is_discrete: bool = False
    """Whether the values may be category codes. If so, the nearest quantile replaces interpolation."""

    @property
    def parameters(self) -> TransformParameters:
        return self.score_transform.parameters._replace(
            transform_type=NEAREST_QUANTILE if self.is_discrete else INTERPOLATED_QUANTILE,
            sorted_values=self.sorted_values,
        )

    def transform_thresholds(self, thresholds: FloatArray) -> FloatArray:
        last_index = len(self.sorted_values) - 1
        upper_indices = np.searchsorted(self.sorted_values, thresholds)
        positions = np.where(upper_indices > last_index, last_index, 0.0)
        in_range_mask = (upper_indices > 0) & (upper_indices <= last_index)
        lower_values, upper_values = (
            self.sorted_values[upper_indices[in_range_mask] - 1],
            self.sorted_values[upper_indices[in_range_mask]],
        )
        positions[in_range_mask] = (
            upper_indices[in_range_mask]
            - 1
            + (
                0.5
                if self.is_discrete
                else (thresholds[in_range_mask] - lower_values) / (upper_values - lower_values)
            )
        )
        return self.score_transform.transform_thresholds(ndtri(positions / last_index))


@dataclass(frozen=True)
class RankTransform:
    """Transform from ranks in `sorted_values` to values. Unlike the values, ranks are exact in float32."""

    sorted_values: FloatArray

    def to_coordinates(self, values: FloatArray) -> FloatArray:
        # The mid-rank keeps all tied values on the same side of a quantized threshold.
        mid_ranks = (
            self.transform_thresholds(values) + np.searchsorted(self.sorted_values, values, "right")
        ) // 2
        return np.where(np.isnan(values), np.nan, mid_ranks)

    @property
    def parameters(self) -> TransformParameters:
        return TransformParameters(RANK_LOOKUP, sorted_values=self.sorted_values)

    def transform_thresholds(self, thresholds: FloatArray) -> FloatArray:
        return np.searchsorted(self.sorted_values, thresholds).astype(np.float64)


class CategoryTransform:
    """Identity transform for a categorical feature, whose coordinates are its category codes."""

    def to_coordinates(self, values: FloatArray) -> FloatArray:
        return values

    @property
    def parameters(self) -> TransformParameters:
        return TransformParameters(LINEAR)

    def transform_thresholds(self, thresholds: FloatArray) -> FloatArray:
        return thresholds


def create_observed_transform(column: FloatArray, is_categorical: bool) -> RankTransform | CategoryTransform:
    """Return the transform for draws that are copied from the background `column`."""
    return CategoryTransform() if is_categorical else RankTransform(np.sort(column[~np.isnan(column)]))


class FeatureTransforms(tuple[CoordinateTransform, ...]):
    """A tuple with one coordinate transform per feature."""

    @cached_property
    def parameter_arrays(self) -> tuple[IntArray, FloatArray, FloatArray, IntArray, FloatArray]:
        """Arrays of transform types, offsets, scales, start indices, and concatenated `sorted_values`."""
        transform_types, offsets, scales, sorted_values = zip(
            *(transform.parameters for transform in self), strict=True
        )
        value_offsets = np.cumsum([0, *map(len, sorted_values)])
        return (
            np.array(transform_types),
            np.array(offsets),
            np.array(scales),
            value_offsets,
            np.concatenate(sorted_values),
        )
