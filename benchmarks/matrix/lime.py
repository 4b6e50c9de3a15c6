"""LIME compared with the `lime` package, configured for the same neighbourhoods (no discretization)."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import Timing
from benchmarks.matrix import workloads
from benchmarks.matrix.baselines import build_predict_function, to_numeric_array
from benchmarks.matrix.cases import BenchmarkJob, CheckResult, register_cases
from benchmarks.matrix.equal_error import (
    BaselineCost,
    ExplainFunction,
    check_sampling_error,
    measure_time_at_equal_error,
)
from benchmarks.matrix.sampled import get_feature_inputs
from benchmarks.matrix.workloads import MatrixWorkload, WorkloadSize
from benchmarks.reference_values import REFERENCE_ROW_COUNT, PredictFunction

REFERENCE_DRAW_COUNT = 50_000


def build_lime_explainer(
    workload: MatrixWorkload, predict_function: PredictFunction, seed: int = 0
) -> ExplainFunction:
    """Return an explain function: the `lime` slopes times each row's offset from the background mean."""
    from lime.lime_tabular import LimeTabularExplainer

    background, categorical_mask = (
        to_numeric_array(workload.background),
        (workload.background.dtypes == "category").to_numpy(),
    )
    explainer = LimeTabularExplainer(
        background,
        mode="regression",
        categorical_features=np.flatnonzero(categorical_mask).tolist(),
        discretize_continuous=False,
        feature_selection="none",
        random_state=seed,
    )

    def explain_row(row: np.ndarray, draw_count: int) -> np.ndarray:
        slopes = sorted(
            explainer.explain_instance(row, predict_function, num_samples=draw_count).local_exp[1]
        )
        z_scores = (row - background.mean(0)) / background.std(0)
        return np.array(slopes)[:, 1] * np.where(categorical_mask, (background != row).mean(0), z_scores)

    return lambda rows, draw_count: np.array([explain_row(row, draw_count) for row in rows])


@workloads.cache_on_disk
def compute_package_reference(workload_name: str, size: WorkloadSize) -> np.ndarray:
    """Return two high-budget runs of the `lime` package, shape (2, n_rows, n_features).

    The package needs a separate reference: unlike Shapward, it samples outside the background's range.
    """
    workload = workloads.build_workload(workload_name, size)
    rows = to_numeric_array(workload.explained_rows[:REFERENCE_ROW_COUNT])
    return np.array(
        [
            build_lime_explainer(workload, build_predict_function(workload), seed)(rows, REFERENCE_DRAW_COUNT)
            for seed in (1, 2)
        ]
    )


@workloads.cache_on_disk
def compute_least_squares_reference(workload_name: str, size: WorkloadSize) -> np.ndarray:
    """Return two least-squares fits per row, on draws from its neighbourhood as the manual defines it."""
    workload, rng = workloads.build_workload(workload_name, size), np.random.default_rng(1)
    background, predict_function = to_numeric_array(workload.background), build_predict_function(workload)
    mean, standard_deviation = np.nanmean(background, axis=0), np.nanstd(background, axis=0)
    categorical_mask, kernel_width = (
        (workload.background.dtypes == "category").to_numpy(),
        0.75 * len(mean) ** 0.5,
    )

    def fit_surrogate(row: np.ndarray) -> np.ndarray:
        offsets_from_mean = (row - mean) / standard_deviation
        z_scores = rng.normal(
            np.nan_to_num(offsets_from_mean) / (1 + kernel_width**2),
            kernel_width / np.hypot(1, kernel_width),
            (REFERENCE_DRAW_COUNT, len(row)),
        )
        draws = (mean + standard_deviation * z_scores).clip(
            np.nanmin(background, axis=0), np.nanmax(background, axis=0)
        )
        design_matrix = np.c_[(draws - mean) / standard_deviation, np.ones(REFERENCE_DRAW_COUNT)]
        for j in np.flatnonzero(categorical_mask | np.isnan(row)):
            observed_values = background[~np.isnan(background[:, j]), j]
            match_fraction = (observed_values == row[j]).mean()
            match_probability = match_fraction / (
                match_fraction + (1 - match_fraction) * np.exp(-0.5 / kernel_width**2)
            )
            design_matrix[:, j] = match_mask = rng.random(REFERENCE_DRAW_COUNT) < (
                np.clip(match_probability, 0.02, 0.98) if match_fraction else 0.5
            )
            draws[:, j], offsets_from_mean[j] = (
                np.where(
                    match_mask,
                    row[j],
                    rng.choice(observed_values[observed_values != row[j]], REFERENCE_DRAW_COUNT),
                ),
                1 - match_fraction,
            )
        return (
            np.linalg.solve(design_matrix.T @ design_matrix, design_matrix.T @ predict_function(draws))[:-1]
            * offsets_from_mean
        )

    return np.array(
        [
            [fit_surrogate(row) for row in to_numeric_array(workload.explained_rows[:REFERENCE_ROW_COUNT])]
            for _ in range(2)
        ]
    )


def time_lime_package(workload: MatrixWorkload) -> Timing | None:
    if workload.background.isna().any(axis=None):
        return None
    reference_values = compute_package_reference(workload.name, workload.size)
    return measure_time_at_equal_error(
        workload,
        partial(build_lime_explainer, workload),
        (5000, 20_000),
        reference_values,
        REFERENCE_ROW_COUNT,
    )


def check_lime_result(
    workload: MatrixWorkload, result: Any, baseline_cost: BaselineCost | None
) -> CheckResult:
    return check_sampling_error(
        workload, result, baseline_cost, compute_least_squares_reference(workload.name, workload.size)
    )


register_cases(
    BenchmarkJob(
        "lime",
        "lime",
        input_builder=get_feature_inputs,
        validator=check_lime_result,
        baselines={"lime": time_lime_package},
    ),
    small_workloads=["forest", "categories", "missing", "onnx"],
    large_workloads=["leafwise"],
    extra_workloads=["products"],
)
