"""Prediction metrics, with confidence intervals from a bootstrap over subjects."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats

from shapward.array_types import FloatArray, IntArray
from shapward.outcomes.base import Outcome, OutcomeType, TrainableOutcomeType
from shapward.outcomes.binary import BINARY
from shapward.outcomes.continuous import CONTINUOUS
from shapward.outcomes.count import COUNT
from shapward.statistics.logistic import BootstrapLogisticRegression
from shapward.statistics.outcome_test import OutcomeTest

RESAMPLE_COUNT = 400
MAX_CALIBRATION_BINS, MIN_BIN_ROWS = 10, 20
_STRONG_EVIDENCE_P_VALUE = 1e-3
"""Below this p-value, a model is better than chance even if its squared error exceeds the baseline's."""

_MetricsFunction = Callable[[FloatArray], dict[str, float]]
"""A function that maps row weights, which sum to 1, to the metric values."""


def build_metrics_table(
    y: FloatArray, predictions: FloatArray, outcome_type: OutcomeType, subject_indices: IntArray, seed: int
) -> pd.DataFrame:
    """Return the metrics of `predictions` against `y`. Columns: metric, value, lower, upper (95%), rows."""
    subjects, subject_codes = np.unique(subject_indices, return_inverse=True)
    rng = np.random.default_rng([seed, 3])
    with np.errstate(all="ignore"):
        compute_metrics = _METRIC_SETS[outcome_type].build_metrics_function(y, predictions)
        point_estimates = pd.Series(compute_metrics(np.full(len(y), 1 / len(y))))
        resample_counts = (
            np.bincount(rng.integers(len(subjects), size=len(subjects)), minlength=len(subjects))[
                subject_codes
            ]
            for _ in range(RESAMPLE_COUNT)
        )
        bootstrap_metrics = pd.DataFrame(
            compute_metrics(row_counts / row_counts.sum()) for row_counts in resample_counts
        )
    bootstrap_metrics = bootstrap_metrics.where(np.isfinite(bootstrap_metrics))
    columns = {
        "value": point_estimates,
        "lower": bootstrap_metrics.quantile(0.025),
        "upper": bootstrap_metrics.quantile(0.975),
    }
    metrics_table = pd.DataFrame(columns)
    return metrics_table.where(np.isfinite(metrics_table)).reset_index(names="metric").assign(rows=len(y))


def compute_primary_metric(
    y: FloatArray, predictions: FloatArray, outcome_type: TrainableOutcomeType
) -> float:
    """Return the value of `outcome_type.primary_metric`, or NaN if it is not finite."""
    with np.errstate(all="ignore"):
        metric_values = _METRIC_SETS[outcome_type].build_metrics_function(y, predictions)(
            np.full(len(y), 1 / len(y))
        )
    value = metric_values[outcome_type.primary_metric]
    return value if np.isfinite(value) else np.nan


def compare_with_baseline(
    outcome: Outcome, predictions: FloatArray, baseline: FloatArray, row_type: str
) -> dict[str, Any] | None:
    """Test whether `predictions` correlate with `outcome` and outperform `baseline`, the training mean."""
    test_result = OutcomeTest(
        (predictions - baseline)[:, None], (), outcome, row_type, False
    ).compute_performance()
    if test_result is None:
        return None
    has_lower_error = np.mean((outcome.values - predictions) ** 2) < np.mean((outcome.values - baseline) ** 2)
    is_better_than_chance = test_result["better_than_chance"] and (
        has_lower_error or test_result["p"] < _STRONG_EVIDENCE_P_VALUE
    )
    return {
        "correlation": test_result["correlation"],
        "p": test_result["p"],
        "better_than_chance": bool(is_better_than_chance),
    }


def build_calibration_table(
    y: FloatArray, predictions: FloatArray, outcome_type: OutcomeType
) -> pd.DataFrame:
    """Return the mean of `y` in quantile bins of `predictions`, with a Wilson or Student t interval."""
    bins = np.array_split(
        np.argsort(predictions, kind="stable"), int(np.clip(len(y) // MIN_BIN_ROWS, 1, MAX_CALIBRATION_BINS))
    )
    compute_interval = _METRIC_SETS[outcome_type].compute_mean_interval
    records = [
        (len(rows), predictions[rows].mean(), y[rows].mean(), *compute_interval(y[rows])) for rows in bins
    ]
    return pd.DataFrame(records, columns=["rows", "predicted", "observed", "lower", "upper"])


def _compute_wilson_interval(y: FloatArray) -> tuple[float, float]:
    lower, upper = stats.binomtest(round(y.sum()), len(y)).proportion_ci(method="wilson")
    return lower, upper


def _compute_student_interval(y: FloatArray) -> tuple[float, float]:
    half_width = special.stdtrit(len(y) - 1, 0.975) * y.std() / np.sqrt(max(len(y) - 1, 1))
    return y.mean() - half_width, y.mean() + half_width


def _build_regression_metrics(y: FloatArray, predictions: FloatArray) -> _MetricsFunction:
    centred_outcome = y - y.mean()
    row_statistics = np.array(
        [centred_outcome, centred_outcome**2, (y - predictions) ** 2, np.abs(y - predictions)]
    )

    def compute_metrics(weights: FloatArray) -> dict[str, float]:
        mean, mean_square, squared_error, absolute_error = row_statistics @ weights
        variance = mean_square - mean**2
        return {
            "sd": np.sqrt(variance * len(y) / max(len(y) - 1, 1)),
            "rmse": np.sqrt(squared_error),
            "mae": absolute_error,
            "r2": 1 - squared_error / variance,
        }

    return compute_metrics


def _build_classification_metrics(y: FloatArray, predictions: FloatArray) -> _MetricsFunction:
    """Return a function that computes the classification metrics of `predictions` from row weights.

    The predictions are sorted once; scikit-learn's AUC sorts per resample (benchmark `statistics-bootstrap`).
    """
    logits = special.logit(np.clip(predictions, 1e-7, 1 - 1e-7))
    row_losses = np.array([(y - predictions) ** 2, np.logaddexp(0, logits) - y * logits])
    dense_ranks = np.unique(predictions, return_inverse=True)[1]
    slope_model = BootstrapLogisticRegression((logits - logits.mean())[:, None], y, offset=np.zeros(len(y)))
    intercept_model = BootstrapLogisticRegression(np.empty((len(y), 0)), y, offset=logits)

    def compute_metrics(weights: FloatArray) -> dict[str, float]:
        case_weights, control_weights = (
            np.bincount(dense_ranks, weights * y),
            np.bincount(dense_ranks, weights * (1 - y)),
        )
        auc = (
            case_weights
            @ (np.cumsum(control_weights) - control_weights / 2)
            / (case_weights.sum() * control_weights.sum())
        )
        brier, log_loss = row_losses @ weights
        return {
            "auc": auc,
            "brier": brier,
            "log_loss": log_loss,
            "calibration_slope": slope_model.fit_coefficients(weights)[1],
            "calibration_intercept": intercept_model.fit_coefficients(weights)[0],
        }

    return compute_metrics


class _MetricSet(NamedTuple):
    build_metrics_function: Callable[[FloatArray, FloatArray], _MetricsFunction]
    """Called with the outcomes and the predictions."""
    compute_mean_interval: Callable[[FloatArray], tuple[float, float]]
    """The 95% confidence interval of the mean outcome in a calibration bin."""


_REGRESSION_METRICS = _MetricSet(_build_regression_metrics, _compute_student_interval)
_METRIC_SETS: dict[OutcomeType, _MetricSet] = {
    CONTINUOUS: _REGRESSION_METRICS,
    COUNT: _REGRESSION_METRICS,
    BINARY: _MetricSet(_build_classification_metrics, _compute_wilson_interval),
}
