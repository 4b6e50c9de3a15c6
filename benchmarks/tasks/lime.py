"""LIME compared with the `lime` package, configured for the same neighbourhoods (no discretization)."""

import numpy as np

import shapward
from benchmarks.harness import Comparison, compute_relative_error, measure_cpu_time, register_task
from benchmarks.workloads import build_paper_workload
from shapward.methods.lime.options import LimeOptions

BASELINE_ROW_COUNT = 25
"""Number of rows on which `lime` is timed. It processes rows independently, so its time scales linearly."""


@register_task("lime-defaults", baseline_name="lime", target_speedup=2)
def benchmark_default_tolerance() -> Comparison:
    return compare_with_lime_package(tolerance=LimeOptions().tolerance)


@register_task("lime-equal-error", baseline_name="lime", target_speedup=25)
def benchmark_equal_error() -> Comparison:
    return compare_with_lime_package(tolerance=0.08)


def compare_with_lime_package(tolerance: float) -> Comparison:
    workload = build_paper_workload()
    model, rows, background = (
        shapward.load_model(workload.model_path),
        workload.explained_rows,
        workload.background,
    )
    shapward_timing = measure_cpu_time(
        lambda: shapward.lime(model, rows, background=background, tolerance=tolerance, threads=1)
    )

    from lime.lime_tabular import LimeTabularExplainer

    explainer = LimeTabularExplainer(
        background.to_numpy(), mode="regression", discretize_continuous=False, random_state=0
    )

    def compute_baseline_slopes(row_count: int) -> list[list[float]]:
        explanations = (
            explainer.explain_instance(row, workload.booster.inplace_predict, num_features=len(row))
            for row in rows[:row_count].to_numpy()
        )
        return [[slope for _, slope in sorted(explanation.local_exp[1])] for explanation in explanations]

    baseline_timing = measure_cpu_time(
        lambda: compute_baseline_slopes(BASELINE_ROW_COUNT), warm_up=lambda: compute_baseline_slopes(1)
    )
    reference_result = shapward.lime(
        model,
        rows[:BASELINE_ROW_COUNT],
        background=background,
        tolerance=0.008,
        max_draws=10**6,
        seed=1,
        threads=1,
    )
    standard_deviation = background.std(ddof=0).to_numpy()
    reference_slopes = reference_result.effects.to_numpy() * standard_deviation
    shapward_error = compute_relative_error(
        shapward_timing.result.effects[:BASELINE_ROW_COUNT] * standard_deviation, reference_slopes
    )
    baseline_error = compute_relative_error(np.array(baseline_timing.result), reference_slopes)
    return Comparison(
        shapward_timing,
        baseline_timing._replace(seconds=baseline_timing.seconds * len(rows) / BASELINE_ROW_COUNT),
        f"error {shapward_error:.1%}, baseline {baseline_error:.1%} (scaled from {BASELINE_ROW_COUNT} rows)",
        is_valid=shapward_error <= baseline_error,
    )
