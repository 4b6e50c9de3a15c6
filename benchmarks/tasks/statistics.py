"""The statistical routines that Shapward implements itself, against their library equivalents.

Sizes and call counts approximate one job with 179 features. Only `statistics-import` times imports.
"""

import math
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy import special, stats
from scipy.interpolate import CubicSpline

from benchmarks.harness import Comparison, Timing, measure_cpu_time, register_task
from shapward.array_types import FloatArray
from shapward.groups.association import _compute_cramers_v_squared, measure_association
from shapward.methods.train import metrics
from shapward.outcomes.binary import BINARY
from shapward.statistics import hypothesis_tests, linear_algebra, logistic, regression, splines
from shapward.statistics.features import Feature
from shapward.statistics.interaction_graph.correlations import CorrelationCalculator

FEATURE_COUNT = 179
WIDE_FEATURE_COUNT = 1_000
PAIR_COUNT = FEATURE_COUNT * (FEATURE_COUNT - 1) // 2
ROW_COUNT = 39_625
TEST_ROW_COUNT = 3_963


def compare_calls(
    implementation: Callable[[], Any], baseline: Callable[[], Any], call_count: int, tolerance: float = 1e-8
) -> Comparison:
    """Time 1% of the calls, scale the times to `call_count` calls, and compare the results."""
    timed_count = math.ceil(call_count / 100)
    actual_timing = measure_cpu_time(lambda: [implementation() for _ in range(timed_count)])
    baseline_timing = measure_cpu_time(lambda: [baseline() for _ in range(timed_count)])
    difference = np.abs(np.subtract(actual_timing.result, baseline_timing.result)).max()
    return Comparison(
        actual_timing._replace(seconds=actual_timing.seconds * call_count / timed_count),
        baseline_timing._replace(seconds=baseline_timing.seconds * call_count / timed_count),
        f"{timed_count} of {call_count:,} calls timed; max difference {difference:.0e}",
        bool(difference < tolerance),
    )


def simulate_regression() -> tuple[FloatArray, FloatArray]:
    """Return a spline basis of one feature, and a continuous outcome that depends weakly on it."""
    rng = np.random.default_rng(0)
    feature = rng.normal(size=ROW_COUNT)
    basis = linear_algebra.orthonormalize_columns(splines.build_natural_spline_basis(feature, 4))
    return basis, 0.02 * feature + rng.logistic(size=ROW_COUNT)


@register_task("statistics-logistic", baseline_name="statsmodels", target_speedup=2)
def compare_logistic_fits() -> Comparison:
    import statsmodels.api as sm

    basis, latent_outcome = simulate_regression()
    outcome, design_matrix = (latent_outcome > 0).astype(float), sm.add_constant(basis)
    return compare_calls(
        lambda: logistic.fit_logits(outcome, basis),
        lambda: sm.Logit(outcome, design_matrix).fit(disp=False).fittedvalues,
        2 * FEATURE_COUNT,
        tolerance=1e-4,
    )


@register_task("statistics-ols", baseline_name="statsmodels", target_speedup=5)
def compare_f_tests() -> Comparison:
    import statsmodels.api as sm

    basis, outcome = simulate_regression()
    design_matrix = sm.add_constant(basis)
    return compare_calls(
        lambda: regression.compute_linear_p_value(outcome, basis),
        lambda: sm.OLS(outcome, design_matrix).fit().f_pvalue,
        2 * FEATURE_COUNT,
    )


@register_task("statistics-bootstrap", baseline_name="sklearn, statsm.", target_speedup=5)
def compare_bootstrap_metrics() -> Comparison:
    """The baseline is timed on one resample, and its results are compared with the point estimates."""
    import statsmodels.api as sm
    from sklearn.metrics import brier_score_loss, log_loss, roc_auc_score

    rng = np.random.default_rng(0)
    logits = rng.normal(size=TEST_ROW_COUNT)
    outcome, probabilities = (rng.logistic(size=TEST_ROW_COUNT) < logits).astype(float), special.expit(logits)

    def compute_library_metrics() -> list[float]:
        return [
            *(metric(outcome, probabilities) for metric in (roc_auc_score, brier_score_loss, log_loss)),
            sm.Logit(outcome, sm.add_constant(logits)).fit(disp=False).params[1],
            sm.Logit(outcome, np.ones(TEST_ROW_COUNT), offset=logits).fit(disp=False).params[0],
        ]

    actual_timing = measure_cpu_time(
        lambda: metrics.build_metrics_table(outcome, probabilities, BINARY, np.arange(TEST_ROW_COUNT), 0)
    )
    baseline_timing = measure_cpu_time(compute_library_metrics)
    return Comparison(
        actual_timing,
        baseline_timing._replace(seconds=baseline_timing.seconds * metrics.RESAMPLE_COUNT),
        f"baseline: one resample × {metrics.RESAMPLE_COUNT}",
        np.allclose(actual_timing.result["value"], baseline_timing.result, atol=1e-6),
    )


@register_task("statistics-spline", baseline_name="SciPy", target_speedup=1.2)
def compare_spline_bases() -> Comparison:
    distinct_values, indices = np.unique(np.random.default_rng(0).normal(size=ROW_COUNT), return_inverse=True)
    knots = np.quantile(distinct_values, np.linspace(0, 1, 5))
    return compare_calls(
        lambda: splines.build_indexed_spline_basis(distinct_values, indices, 4),
        lambda: CubicSpline(knots, np.eye(5)[:, 1:], bc_type="natural")(distinct_values).take(
            indices, axis=0
        ),
        3 * FEATURE_COUNT,
    )


@register_task("statistics-svd", baseline_name="NumPy", target_speedup=2)
def compare_singular_values() -> Comparison:
    columns = np.asfortranarray(np.random.default_rng(0).normal(size=(ROW_COUNT, 4)))
    return compare_calls(
        lambda: linear_algebra.compute_principal_axes(columns)[1],
        lambda: np.linalg.svd(columns, full_matrices=False)[1],
        4 * FEATURE_COUNT,
    )


@register_task("statistics-tukey", baseline_name="SciPy", target_speedup=10)
def compare_tukey_tests() -> Comparison:
    samples = list(np.random.default_rng(0).normal(size=(4, 200)))

    def compute_scipy_lower_limits() -> FloatArray:
        return stats.tukey_hsd(*samples).confidence_interval().low.T[np.triu_indices(len(samples), 1)]

    return compare_calls(
        lambda: [estimate.low for _, _, estimate, _ in hypothesis_tests.compute_tukey_hsd(samples, 0.05)],
        compute_scipy_lower_limits,
        10,
        tolerance=1e-5,
    )


@register_task("statistics-correlations", baseline_name="SciPy", target_speedup=5)
def compare_edge_correlations() -> Comparison:
    rng = np.random.default_rng(0)
    columns, main_effects = rng.normal(size=(2, TEST_ROW_COUNT, 2))
    interaction = rng.normal(size=TEST_ROW_COUNT).astype(np.float32)
    trends = CorrelationCalculator([Feature("a", columns[:, 0]), Feature("b", columns[:, 1])], main_effects)
    return compare_calls(
        lambda: trends.measure_pairs(np.array([[0, 1]]), [interaction])[0, 1:],
        lambda: [
            correlation_function(
                columns[:, source], interaction * np.sign(main_effects[:, 1 - source])
            ).statistic
            for source in (0, 1)
            for correlation_function in (stats.spearmanr, stats.pearsonr)
        ],
        PAIR_COUNT,
        tolerance=1e-6,
    )


@register_task("statistics-association", baseline_name="pandas", target_speedup=1.5)
def compare_association_matrices() -> Comparison:
    rows = np.random.default_rng(0).normal(size=(TEST_ROW_COUNT, WIDE_FEATURE_COUNT))
    return compare_calls(
        lambda: measure_association(rows, np.zeros(WIDE_FEATURE_COUNT, bool)),
        lambda: pd.DataFrame(rows).rank().corr().abs().to_numpy(),
        1,
    )


@register_task("statistics-contingency", baseline_name="SciPy", target_speedup=5)
def compare_contingency_statistics() -> Comparison:
    contingency_table = np.random.default_rng(0).integers(5, 50, (4, 4)).astype(float)

    def compute_scipy_statistic() -> float:
        test_result = stats.chi2_contingency(contingency_table, correction=False)
        null_mean = test_result.dof / (contingency_table.sum() - 1)
        return (test_result.statistic / contingency_table.sum() - null_mean) / (
            len(contingency_table) - 1 - null_mean
        )

    return compare_calls(
        lambda: _compute_cramers_v_squared(contingency_table), compute_scipy_statistic, PAIR_COUNT
    )


@register_task("statistics-import", baseline_name="with scipy.stats", target_speedup=1.2)
def compare_import_times() -> Comparison:
    """`validity` needs only ranks and the FDR adjustment from `scipy.stats`."""

    def measure_import(modules: str) -> Timing:
        command = [sys.executable, "-c", f"import time, {modules}; print(time.process_time())"]
        return Timing(float(np.median([float(subprocess.check_output(command)) for _ in range(3)])))

    module = "shapward.methods.validity.api"
    return Comparison(measure_import(module), measure_import(f"{module}, scipy.stats"))
