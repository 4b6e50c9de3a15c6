"""Timing of sampling baselines at the same error, relative to reference values, as Shapward."""

from collections.abc import Callable, Iterable
from time import process_time
from typing import Any, NamedTuple

import numpy as np

from benchmarks.harness import Timing
from benchmarks.matrix.baselines import build_predict_function, to_numeric_array
from benchmarks.matrix.cases import CheckResult
from benchmarks.matrix.workloads import MatrixWorkload
from benchmarks.reference_values import REFERENCE_ROW_COUNT, PredictFunction, estimate_true_error

TOLERANCE_BY_SIZE = {"small": 0.02, "large": 0.05}
"""Small workloads use the default tolerance. That of large ones is still below every baseline's default."""

TOLERANCE_FACTOR = 1.25
"""Maximum ratio of true error to tolerance, for Shapward and baselines. It allows for noise on few rows."""

MAX_TRIAL_SECONDS = 0.5

ExplainFunction = Callable[[np.ndarray, int], np.ndarray]
"""Maps (rows, sampling budget) to a baseline's values."""


class BaselineCost(NamedTuple):
    """The cost for a baseline to reach the error limit."""

    predictions_per_row: float
    bias: float = 0  # relative error that does not decrease with the budget


class CountingPredictor:
    """A predict function wrapper that counts the predicted rows."""

    def __init__(self, predict_function: PredictFunction) -> None:
        self._predict_function, self.prediction_count = predict_function, 0

    def __call__(self, rows: Any) -> np.ndarray:
        self.prediction_count += len(rows)
        return self._predict_function(np.asarray(rows))


def measure_time_at_equal_error(
    workload: MatrixWorkload,
    build_explainer: Callable[[PredictFunction], ExplainFunction],
    budgets: Iterable[int],
    reference_values: np.ndarray,
    n_rows: int,
) -> Timing:
    """Estimate a baseline's time to reach the error limit on all explained rows, from `n_rows` rows.

    Try `budgets` in order until the limit is reached or a trial exceeds `MAX_TRIAL_SECONDS`. Extrapolate
    by assuming that the error is proportional to 1 / sqrt(time), and return the shortest estimate.
    """
    predict_function, rows = (
        CountingPredictor(build_predict_function(workload)),
        to_numeric_array(workload.explained_rows[:n_rows]),
    )
    explain_rows, timings = build_explainer(predict_function), []
    for budget in budgets:
        if not timings:
            explain_rows(rows[:1], budget)
        predict_function.prediction_count, start_time = 0, process_time()
        values = explain_rows(rows, budget)
        seconds, error = process_time() - start_time, estimate_true_error(values, reference_values)
        scale_factor = max((error / (TOLERANCE_FACTOR * TOLERANCE_BY_SIZE[workload.size])) ** 2, 1)
        baseline_cost, note = (
            BaselineCost(scale_factor * predict_function.prediction_count / n_rows),
            f"scaled from {n_rows} rows at {error:.1%}",
        )
        timings.append(
            Timing(scale_factor * seconds * len(workload.explained_rows) / n_rows, None, baseline_cost, note)
        )
        if scale_factor == 1 or seconds > MAX_TRIAL_SECONDS:
            break
    return min(timings, key=lambda timing: timing.seconds)


def check_sampling_error(
    workload: MatrixWorkload, result: Any, baseline_cost: BaselineCost | None, reference_values: np.ndarray
) -> CheckResult:
    max_error = TOLERANCE_FACTOR * TOLERANCE_BY_SIZE[workload.size]
    if baseline_cost and baseline_cost.bias > max_error:
        return CheckResult(True, f"error {baseline_cost.bias:.0%}", is_baseline_correct=False)
    actual_error = estimate_true_error(result.values.to_numpy(), reference_values)
    reported_error = np.linalg.norm(result.errors[:REFERENCE_ROW_COUNT]) / np.linalg.norm(
        reference_values.mean(0)
    )
    return CheckResult(
        result.converged and actual_error <= max_error,
        f"error {actual_error:.1%}, reported as {reported_error:.1%}",
    )
