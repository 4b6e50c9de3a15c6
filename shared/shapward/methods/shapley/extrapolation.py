"""Detection of values that are far outside a background, as after a change of unit or of coding."""

from typing import NamedTuple

import numpy as np

from shapward.array_types import BoolArray, FloatArray

MIN_BACKGROUND_VALUES = 10
"""With fewer non-missing values, the range of a feature is too uncertain to reject a value."""
_MAX_RANGE_WIDTHS = 2
_MIN_RATIO = 2
_MIN_BINARY_CLASS_ROWS = 20


class FeatureSupport(NamedTuple):
    """The accepted values of each feature. Every field has shape (n_features,); NaN means no bound."""

    minimum: FloatArray
    maximum: FloatArray
    lower_bound: FloatArray
    upper_bound: FloatArray
    min_positive_value: FloatArray
    """Values between zero and this bound are rejected, even if zero itself is accepted."""
    is_binary: FloatArray
    """1 if only `minimum` and `maximum` are accepted."""

    def find_rejected_values(self, rows: FloatArray) -> BoolArray:
        """Return a mask of the values of `rows` that are far outside the background."""
        is_third_value = ~(np.isclose(rows, self.minimum) | np.isclose(rows, self.maximum) | np.isnan(rows))
        return (
            (rows < self.lower_bound)
            | (rows > self.upper_bound)
            | ((rows > 0) & (rows < self.min_positive_value))
            | ((self.is_binary == 1) & is_third_value)
        )

    def find_outliers(self, rows: FloatArray) -> BoolArray:
        """Return a mask of the values of `rows` that are outside the range by more than its width."""
        range_width = self.maximum - self.minimum
        return (rows < self.minimum - range_width) | (rows > self.maximum + range_width)


def estimate_support(background: FloatArray) -> FeatureSupport:
    """Return the support of each column of `background`. A column of NaN accepts every value."""
    return FeatureSupport(
        *np.array([_compute_bounds(column[~np.isnan(column)]) for column in background.T]).T
    )


def _compute_bounds(values: FloatArray) -> tuple[float, ...]:
    """Return the fields of `FeatureSupport` for the non-missing `values` of one feature."""
    minimum, maximum = (values.min(), values.max()) if len(values) else (np.nan, np.nan)
    if len(values) < MIN_BACKGROUND_VALUES or minimum == maximum:
        return minimum, maximum, np.nan, np.nan, np.nan, False
    is_integer = not (values % 1).any()
    extreme_counts = (values == minimum).sum(), (values == maximum).sum()
    is_binary = (
        is_integer and sum(extreme_counts) == len(values) and min(extreme_counts) >= _MIN_BINARY_CLASS_ROWS
    )
    margin = _MAX_RANGE_WIDTHS * (maximum - minimum)
    lower_bound, upper_bound, min_positive_value = minimum - margin, maximum + margin, np.nan
    if minimum >= 0:
        # A change of unit multiplies values. The accepted ratio grows with the length of each tail.
        positive_values = values[values > 0]
        median, smallest_value = np.median(positive_values), positive_values.min()
        if len(positive_values) >= MIN_BACKGROUND_VALUES:
            min_positive_value = smallest_value / max(_MIN_RATIO, median / smallest_value)
        is_count = is_integer and minimum <= 1
        if minimum > 0 and not is_count:
            upper_bound = min(upper_bound, maximum * max(_MIN_RATIO, np.sqrt(maximum / median)))
        if is_count or minimum == 0:
            lower_bound = 0
        elif minimum > median / 10:
            lower_bound = max(lower_bound, min_positive_value)
    return minimum, maximum, lower_bound, upper_bound, min_positive_value, is_binary
