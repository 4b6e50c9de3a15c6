"""SAGE compared with sage-importance, whose time is extrapolated to Shapward's standard error."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from sklearn.metrics import log_loss, mean_squared_error

import shapward
from benchmarks.harness import Timing
from benchmarks.matrix.baselines import build_predict_function, extrapolate_time, to_numeric_array
from benchmarks.matrix.cases import BenchmarkJob, CheckResult, get_labelled_inputs, register_cases
from benchmarks.matrix.workloads import MatrixWorkload

BASELINE_BACKGROUND_ROW_COUNT = 100
"""A larger background would only slow the baseline. The bias from this small background is ignored."""

BATCH_SIZE = 32


@dataclass(frozen=True)
class SageBenchmark:
    method: str

    def build_job(self, label: str) -> BenchmarkJob:
        baseline_name = "sage-importance" if self.method == "marginal" else "sage-importance's marginal"
        return BenchmarkJob(
            label,
            "sage",
            {"method": self.method},
            get_labelled_inputs,
            baselines={baseline_name: self.time_baseline},
            validator=self.check_result,
        )

    def check_result(self, workload: MatrixWorkload, result: Any, baseline_result: Any) -> CheckResult:
        """Check the loss against scikit-learn, and the values against a replicate and `baseline_result`."""
        loss_function = log_loss if workload.outcome.dtype.kind == "i" else mean_squared_error
        is_correct = np.isclose(
            result.model_loss,
            loss_function(
                workload.outcome, build_predict_function(workload)(to_numeric_array(workload.test))
            ),
            1e-4,
        )
        replicate = _compute_replicate(workload, self.method)
        distance = _compute_standardized_distance(result, replicate.values, replicate.errors)
        is_correct &= (
            result.converged
            and distance < 2
            and (
                baseline_result is None
                or _compute_standardized_distance(result, baseline_result.values, baseline_result.std) < 2
            )
        )
        return CheckResult(
            bool(is_correct), f"error {result.precision:.1%} of the range, {distance:.1f} SE from a replicate"
        )

    def time_baseline(self, workload: MatrixWorkload) -> Timing:
        """Estimate the time that sage-importance needs to reach Shapward's standard error.

        Its samples are independent, so its standard errors are calibrated and scale as 1 / sqrt(n).
        """
        import sage

        imputer = sage.MarginalImputer(
            build_predict_function(workload),
            to_numeric_array(workload.background[:BASELINE_BACKGROUND_ROW_COUNT]),
        )
        loss_name = "cross entropy" if workload.outcome.dtype.kind == "i" else "mse"
        rows, outcome = to_numeric_array(workload.test), workload.outcome.to_numpy()
        estimator = sage.PermutationEstimator(imputer, loss_name, random_state=0)

        def run_estimator(batch_count: int) -> Any:
            return estimator(
                rows, outcome, BATCH_SIZE, False, n_permutations=batch_count * BATCH_SIZE, bar=False
            )

        trial_result, replicate = (
            run_estimator(trial_batch_count := 8),
            _compute_replicate(workload, self.method),
        )
        required_batch_count = (
            trial_batch_count
            * (
                _compute_error_to_range_ratio(trial_result.values, trial_result.std)
                / _compute_error_to_range_ratio(replicate.values, replicate.errors)
            )
            ** 2
        )
        timing = extrapolate_time(
            run_estimator, max(round(required_batch_count), 1), f"of {required_batch_count:,.0f} batches"
        )
        return timing._replace(result=trial_result if self.method == "marginal" else None)


@cache
def _compute_replicate(workload: MatrixWorkload, method: str) -> Any:
    return shapward.sage(**get_labelled_inputs(workload), method=method, seed=1, threads=1)


def _compute_error_to_range_ratio(values: Any, standard_errors: Any) -> float:
    return float(np.linalg.norm(standard_errors) / np.ptp(values))


def _compute_standardized_distance(result: Any, values: Any, standard_errors: Any) -> float:
    """Return the distance of `result.values` from `values`, divided by their combined standard error."""
    return float(
        np.linalg.norm(result.values - values) / np.linalg.norm(np.hypot(result.errors, standard_errors))
    )


WORKLOAD_NAMES = [
    "classifier",
    "multiclass",
    "forest",
    "leafwise",
    "categories",
    "missing",
    "products",
    "paper",
]
WORKLOAD_NAMES += ["onnx", "onnx-trees"]

register_cases(
    SageBenchmark("marginal").build_job("sage"),
    small_workloads=["onnx", "multiclass"],
    large_workloads=["classifier", "onnx"],
    extra_workloads=WORKLOAD_NAMES,
)
register_cases(
    SageBenchmark("conditional").build_job("sage-conditional"),
    small_workloads=["missing"],
    large_workloads=["classifier"],
    extra_workloads=WORKLOAD_NAMES,
)
