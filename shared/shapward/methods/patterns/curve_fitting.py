"""Linear, quadratic and sigmoid fits of a contribution on its feature (CLE-SH, equations 1 to 3)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import optimize, special

from shapward.array_types import FloatArray
from shapward.statistics.linear_algebra import normalize_vector
from shapward.statistics.regression import compute_f_test_p_value

CURVE_FAMILIES = ("linear", "quadratic", "sigmoid")

MIN_R2 = 0.1
"""A curve with a lower R² is rejected, regardless of its p-value."""

LINEARITY_R2_THRESHOLD = 0.99
"""A curve is replaced by the linear fit if a line explains this fraction of the curve's variance."""

_MAX_BINS = 256
_START_POINT_COUNT = 3


@dataclass(frozen=True)
class Curve:
    """A fit on the feature's z-scores. `coefficients` is (a, b), (a, b, c), or (a, b, L, x0) with a > 0."""

    family: str
    coefficients: tuple[float, ...]
    r2: float
    rmse: float
    p_value: float

    def __call__(self, z: FloatArray) -> FloatArray:
        if self.family != "sigmoid":
            return np.polyval(self.coefficients, z)
        a, b, amplitude, midpoint = self.coefficients
        return amplitude * special.expit(a * (z - midpoint)) + b

    def to_original_units(self, mean: float, standard_deviation: float) -> dict[str, float]:
        """Return the CLE-SH parameters for the unstandardized feature with this mean and deviation."""
        if self.family == "sigmoid":
            a, b, amplitude, midpoint = self.coefficients
            return {
                "a": a / standard_deviation,
                "b": b,
                "L": amplitude,
                "x0": mean + standard_deviation * midpoint,
            }
        polynomial = np.poly1d(self.coefficients)(
            np.poly1d([1 / standard_deviation, -mean / standard_deviation])
        )
        return {
            name: polynomial[len(self.coefficients) - 1 - i]
            for i, name in enumerate("abc"[: len(self.coefficients)])
        }


def fit_curve(family: str, z: FloatArray, y: FloatArray) -> Curve | None:
    """Fit `y` on the z-scores `z` by least squares. Return None for too few rows or distinct values.

    The p-value tests the CLE-SH parameter `a`. For the sigmoid it is an F-test against a constant (a = 0):
    the Wald test has no power for near-step functions, whose `a` is unbounded.
    """
    parameter_count = CURVE_FAMILIES.index(family) + 2
    if len(z) <= parameter_count + 1 or len(np.unique(z)) < parameter_count or np.ptp(y) == 0:
        return None
    coefficients = (
        _fit_sigmoid(z, y)
        if family == "sigmoid"
        else np.polynomial.polynomial.polyfit(z, y, parameter_count - 1)[::-1]
    )
    unscored_curve = Curve(family, tuple(map(float, coefficients)), 0, 0, 0)
    mean_squared_error = float(np.mean((y - unscored_curve(z)) ** 2))
    r2 = 1 - mean_squared_error / float(y.var())
    reduced_model_r2 = float(normalize_vector(z) @ normalize_vector(y)) ** 2 if family == "quadratic" else 0.0
    partial_r2 = (r2 - reduced_model_r2) / (1 - reduced_model_r2) if reduced_model_r2 < 1 - 1e-12 else 0.0
    return Curve(
        family,
        unscored_curve.coefficients,
        r2,
        mean_squared_error**0.5,
        compute_f_test_p_value(partial_r2, 3 if parameter_count == 4 else 1, len(z) - parameter_count),
    )


def select_best_curve(curves: Sequence[Curve], z: FloatArray, alpha: float) -> Curve | None:
    """Return the curve with the lowest RMSE among those significant at `alpha`.

    Return None if its R² is below `MIN_R2`, and the significant linear fit if the curve is nearly linear.
    """
    significant_curves = [curve for curve in curves if curve.p_value < alpha]
    best_curve = max(significant_curves, key=lambda curve: curve.r2, default=None)
    if best_curve is None or best_curve.r2 < MIN_R2:
        return None
    is_nearly_linear = (normalize_vector(best_curve(z)) @ normalize_vector(z)) ** 2 >= LINEARITY_R2_THRESHOLD
    return (
        significant_curves[0] if is_nearly_linear and significant_curves[0].family == "linear" else best_curve
    )


def _fit_sigmoid(z: FloatArray, y: FloatArray) -> tuple[float, ...]:
    """Return the least-squares sigmoid coefficients (a, b, L, x0) of `y` on `z`.

    Only the midpoint and the width are optimized, since L and b then follow by linear regression. A grid
    search on equal-frequency bins selects the start points, which are optimized on the bins. The best
    solution is then optimized on all rows.
    """
    sort_order = np.argsort(z, kind="stable")
    z, scale = z[sort_order], y.std()
    standardized_y = (y[sort_order] - y.mean()) / scale
    distinct_z = np.unique(z)
    bin_edges = np.unique(np.searchsorted(z, z[:: -(-len(z) // _MAX_BINS)], "right"))
    bin_starts = np.concatenate([[0], bin_edges[bin_edges < len(z)]])
    bin_counts = np.diff(bin_starts, append=len(z))
    binned_data = (
        np.add.reduceat(z, bin_starts) / bin_counts,
        np.add.reduceat(standardized_y, bin_starts) / bin_counts,
        bin_counts / len(z),
    )
    row_data = z, standardized_y, np.full(len(z), 1 / len(z))

    z_range = np.ptp(z)
    split_points = (distinct_z[:-1] + distinct_z[1:]) / 2
    midpoints = np.unique(np.quantile(split_points, np.linspace(0, 1, 48), method="nearest"))
    min_width = max(float(np.median(np.diff(distinct_z))) / 20, 1e-9)
    lower_bounds, upper_bounds = (
        np.array([z[0] - z_range, np.log(min_width)]),
        np.array([z[-1] + z_range, np.log(2 * z_range)]),
    )
    log_widths = np.linspace(lower_bounds[1] + 1, np.log(z_range / 2), 10)
    grid_sigmoids = special.expit((binned_data[0] - midpoints[:, None]) / np.exp(log_widths)[:, None, None])
    grid_sigmoids -= (grid_sigmoids @ binned_data[2])[..., None]
    explained_variances = (grid_sigmoids @ (binned_data[2] * binned_data[1])) ** 2 / np.maximum(
        grid_sigmoids**2 @ binned_data[2], 1e-18
    )

    def fit_linear_parameters(
        parameters: FloatArray, x: FloatArray, values: FloatArray, weights: FloatArray
    ) -> tuple[float, float, FloatArray]:
        midpoint, log_width = np.minimum(np.maximum(parameters, lower_bounds), upper_bounds)
        sigmoid_values = special.expit((x - midpoint) / np.exp(log_width))
        sigmoid_mean = weights @ sigmoid_values
        sigmoid_values -= sigmoid_mean
        amplitude = (
            (weights * sigmoid_values) @ values / max((weights * sigmoid_values) @ sigmoid_values, 1e-18)
        )
        return amplitude, sigmoid_mean, np.sqrt(weights) * (values - amplitude * sigmoid_values)

    def refine_parameters(
        parameters: FloatArray, data: tuple[FloatArray, FloatArray, FloatArray]
    ) -> tuple[float, FloatArray]:
        solution = optimize.leastsq(
            lambda parameter_step: fit_linear_parameters(parameters + parameter_step, *data)[2],
            [0, 0],
            ftol=1e-6,
            maxfev=90,
            factor=1,
            full_output=True,
        )
        return float(solution[2]["fvec"] @ solution[2]["fvec"]), np.clip(
            parameters + solution[0], lower_bounds, upper_bounds
        )

    width_indices = np.argsort(-explained_variances.max(axis=1), kind="stable")[:_START_POINT_COUNT]
    candidate_fits = [
        refine_parameters(
            np.array([midpoints[explained_variances[width_index].argmax()], log_widths[width_index]]),
            binned_data,
        )
        for width_index in width_indices
    ]
    parameters = refine_parameters(min(candidate_fits, key=lambda solution: solution[0])[1], row_data)[1]
    amplitude, sigmoid_mean, _ = fit_linear_parameters(parameters, *row_data)
    return (
        np.exp(-parameters[1]),
        y.mean() - scale * amplitude * sigmoid_mean,
        scale * amplitude,
        parameters[0],
    )
