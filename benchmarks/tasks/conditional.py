"""Conditional Gaussian values compared with shapr's lower bound, with the true error on the first rows.

The reference values take minutes to compute, so they are cached in `.cache`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

import shapward
from benchmarks.harness import Comparison, compute_relative_error, measure_cpu_time, register_task
from benchmarks.lower_bounds import estimate_shapr_lower_bound
from benchmarks.reference_values import (
    GAUSSIAN_OPTIONS,
    REFERENCE_ROW_COUNT,
    compute_enumeration_reference,
    compute_permutation_reference,
)
from benchmarks.workloads import CACHE_DIRECTORY, build_paper_workload
from shapward.methods.model_inputs import ModelInputs, build_model_inputs


@register_task("conditional-16", baseline_name="shapr floor", target_speedup=250)
def benchmark_grouped() -> Comparison:
    return compare_with_shapr(build_paper_workload().groups, 0.02, compute_enumeration_reference)


@register_task("conditional-179", baseline_name="shapr floor", target_speedup=30)
def benchmark_ungrouped() -> Comparison:
    return compare_with_shapr(None, 0.05, compute_permutation_reference)


@register_task("conditional-auto", baseline_name="copula", target_speedup=0.5)
def benchmark_auto() -> Comparison:
    """Compare the default approach, with its selection and fit, with the copula alone."""
    workload = build_paper_workload()
    model = shapward.load_model(workload.model_path)

    def explain_rows(approach: str, row_count: int | None = None) -> Any:
        return shapward.shapley(
            model,
            workload.explained_rows[:row_count],
            background=workload.background,
            method="conditional",
            approach=approach,
            groups=workload.groups,
            threads=1,
        )

    auto_timing = measure_cpu_time(lambda: explain_rows("auto"), warm_up=lambda: explain_rows("auto", 2))
    copula_timing = measure_cpu_time(
        lambda: explain_rows("copula"), warm_up=lambda: explain_rows("copula", 2)
    )
    approach = auto_timing.result.dependence_fit.query("chosen")["approach"].item()
    return Comparison(auto_timing, copula_timing, f"selected {approach}")


def compare_with_shapr(
    groups: Any, tolerance: float, compute_reference: Callable[[ModelInputs], np.ndarray]
) -> Comparison:
    workload = build_paper_workload()
    model = shapward.load_model(workload.model_path)

    def explain_rows(rows: Any, **options: Any) -> Any:
        return shapward.shapley(
            model, rows, background=workload.background, threads=1, **GAUSSIAN_OPTIONS, **options
        )

    shapward_timing = measure_cpu_time(
        lambda: explain_rows(workload.explained_rows, groups=groups, tolerance=tolerance),
        warm_up=lambda: explain_rows(workload.explained_rows[:2], groups=2),
    )
    cache_path = CACHE_DIRECTORY / f"{workload.model_path.stem}-{compute_reference.__name__}.npy"
    if not cache_path.exists():
        np.save(
            cache_path,
            compute_reference(
                build_model_inputs(
                    model, workload.explained_rows[:REFERENCE_ROW_COUNT], workload.background, groups=groups
                )
            ),
        )
    first_replicate, second_replicate = np.load(cache_path)
    reference_values, actual_values = (
        (first_replicate + second_replicate) / 2,
        shapward_timing.result.values[:REFERENCE_ROW_COUNT],
    )
    reference_error = compute_relative_error(first_replicate, reference_values)
    actual_error = compute_relative_error(actual_values, reference_values)
    reported_error = np.linalg.norm(shapward_timing.result.errors[:REFERENCE_ROW_COUNT]) / np.linalg.norm(
        reference_values
    )
    note = (
        f"error {actual_error:.1%}, reported as {reported_error:.1%}; reference error {reference_error:.1%}"
    )
    return Comparison(
        shapward_timing,
        estimate_shapr_lower_bound(workload),
        note,
        is_valid=actual_error**2 - reference_error**2 <= tolerance**2,
    )
