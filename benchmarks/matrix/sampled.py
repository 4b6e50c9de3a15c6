"""Sampled Shapley values: conditional values, values of probabilities, and values of black-box models."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import shapward
from benchmarks.harness import Timing, measure_cpu_time
from benchmarks.lower_bounds import SHAPR_PREDICTIONS_PER_ROW, count_min_shapr_predictions
from benchmarks.matrix import workloads
from benchmarks.matrix.baselines import build_predict_function, to_numeric_array
from benchmarks.matrix.cases import (
    BenchmarkJob,
    CheckResult,
    get_explanation_inputs,
    measure_scaled_time,
    register_cases,
)
from benchmarks.matrix.equal_error import (
    TOLERANCE_BY_SIZE,
    BaselineCost,
    CountingPredictor,
    ExplainFunction,
    check_sampling_error,
    measure_time_at_equal_error,
)
from benchmarks.matrix.model_calls import explain_with_oddshap
from benchmarks.matrix.workloads import MatrixWorkload, WorkloadSize
from benchmarks.reference_values import (
    REFERENCE_ROW_COUNT,
    PredictFunction,
    compute_background_reference,
    compute_enumeration_reference,
    compute_gaussian_reference,
    estimate_true_error,
)
from shapward.methods.model_inputs import build_model_inputs

BASELINE_ROW_COUNTS = {"small": REFERENCE_ROW_COUNT, "large": 3}


def get_feature_inputs(workload: MatrixWorkload) -> dict[str, Any]:
    return get_explanation_inputs(workload) | {"tolerance": TOLERANCE_BY_SIZE[workload.size]}


def get_group_inputs(workload: MatrixWorkload) -> dict[str, Any]:
    """Return inputs with groups for a large workload, so that the reference can enumerate all coalitions."""
    return get_feature_inputs(workload) | ({"groups": workload.groups} if workload.size == "large" else {})


@workloads.cache_on_disk
def compute_conditional_reference(workload_name: str, size: WorkloadSize, approach: str) -> np.ndarray:
    workload = workloads.build_workload(workload_name, size)
    model_inputs = build_model_inputs(
        workload.model_bytes,
        workload.explained_rows[:REFERENCE_ROW_COUNT],
        workload.background,
        groups=get_group_inputs(workload).get("groups"),
    )
    if approach == "gaussian" and size == "small":
        return compute_gaussian_reference(
            model_inputs, build_predict_function(workload, use_margin=True), sample_budget=2000
        )
    return compute_enumeration_reference(model_inputs, approach, sample_budget=2000)


@workloads.cache_on_disk
def compute_marginal_reference(workload_name: str, size: WorkloadSize) -> np.ndarray:
    workload = workloads.build_workload(workload_name, size)
    return compute_background_reference(
        to_numeric_array(workload.explained_rows[:REFERENCE_ROW_COUNT]),
        to_numeric_array(workload.background),
        build_predict_function(workload),
    )


def estimate_shapr_lower_bound(workload: MatrixWorkload) -> Timing:
    is_paper_workload = (workload.name, workload.size) == ("paper", "large")
    predictions_per_row = (
        SHAPR_PREDICTIONS_PER_ROW if is_paper_workload else count_min_shapr_predictions(len(workload.groups))
    )
    predict_function, rows = (
        build_predict_function(workload),
        np.resize(to_numeric_array(workload.train).astype("f4"), (10_000, workload.train.shape[1])),
    )
    seconds_per_prediction = measure_cpu_time(lambda: predict_function(rows)).seconds / len(rows)
    return Timing(
        len(workload.explained_rows) * predictions_per_row * seconds_per_prediction,
        result=BaselineCost(predictions_per_row),
        note="lower bound",
    )


def build_permutation_explainer(
    workload: MatrixWorkload, predict_function: PredictFunction
) -> ExplainFunction:
    import shap

    explainer = shap.PermutationExplainer(predict_function, build_masker(workload), seed=0)
    return lambda rows, permutation_count: (
        explainer(rows, max_evals=permutation_count * (2 * rows.shape[1] + 1), silent=True).values
    )


def build_kernel_explainer(workload: MatrixWorkload, predict_function: PredictFunction) -> ExplainFunction:
    import shap

    explainer = shap.KernelExplainer(predict_function, to_numeric_array(workload.background))
    return lambda rows, round_count: explainer.shap_values(
        rows, nsamples=4 * round_count * rows.shape[1], l1_reg=0, silent=True
    )


def build_shapiq_explainer(workload: MatrixWorkload, predict_function: PredictFunction) -> ExplainFunction:
    import shapiq

    background = to_numeric_array(workload.background)
    explainer = shapiq.TabularExplainer(
        predict_function, background, index="SV", max_order=1, sample_size=len(background), random_state=0
    )
    return lambda rows, round_count: np.array(
        [explainer.explain(row, budget=4 * round_count * len(row)).get_n_order_values(1) for row in rows]
    )


def build_oddshap_explainer(workload: MatrixWorkload, predict_function: PredictFunction) -> ExplainFunction:
    # OddSHAP needs 10 coalitions per regressor, and omits players below that budget.
    return lambda rows, round_count: explain_with_oddshap(
        predict_function, rows, to_numeric_array(workload.background), 12 * round_count * rows.shape[1]
    )


def time_sampling_baseline(
    build_explainer: Callable[[MatrixWorkload, PredictFunction], ExplainFunction], workload: MatrixWorkload
) -> Timing:
    reference_values = compute_marginal_reference(workload.name, workload.size)
    return measure_time_at_equal_error(
        workload,
        partial(build_explainer, workload),
        (1, 4, 16, 64),
        reference_values,
        BASELINE_ROW_COUNTS[workload.size],
    )


def time_tree_explainer(workload: MatrixWorkload) -> Timing | None:
    """Time shap's TreeExplainer on probabilities. It rescales margin values, which is fast but biased."""
    import shap

    if workload.name != "classifier":
        return None
    explainer = shap.TreeExplainer(workload.native_model, build_masker(workload), model_output="probability")
    timing = measure_scaled_time(
        explainer.shap_values, workload.explained_rows, BASELINE_ROW_COUNTS[workload.size]
    )
    return timing._replace(
        result=BaselineCost(
            0, estimate_true_error(timing.result, compute_marginal_reference(workload.name, workload.size))
        )
    )


def build_masker(workload: MatrixWorkload) -> Any:
    import shap

    return shap.maskers.Independent(
        to_numeric_array(workload.background), max_samples=len(workload.background)
    )


def check_sampled_result(
    options: dict[str, str], workload: MatrixWorkload, result: Any, baseline_cost: BaselineCost | None
) -> CheckResult:
    """Check the error of `result`. A black-box model must also need fewer predictions than the baseline."""
    workload_key, approach = (workload.name, workload.size), options.get("approach")
    reference_values = (
        compute_conditional_reference(*workload_key, approach)
        if approach
        else compute_marginal_reference(*workload_key)
    )
    check_result = check_sampling_error(workload, result, baseline_cost, reference_values)
    if workload.name != "onnx" or not baseline_cost:
        return check_result
    predict_function, rows = (
        CountingPredictor(build_predict_function(workload)),
        workload.explained_rows[:100],
    )
    inputs = get_group_inputs(workload) if approach else get_feature_inputs(workload)
    shapward.shapley(**inputs | {"model": predict_function, "data": rows}, **options)
    predictions_per_row = predict_function.prediction_count / len(rows)
    note = (
        f"{check_result.note}; {predictions_per_row:,.0f} predictions per row, baseline "
        f"{baseline_cost.predictions_per_row:,.0f}"
    )
    return CheckResult(
        check_result.is_correct and predictions_per_row < baseline_cost.predictions_per_row, note
    )


def build_conditional_job(approach: str, target_speedup: float | None = 2) -> BenchmarkJob:
    options = {"method": "conditional", "approach": approach}
    return BenchmarkJob(
        f"conditional-{approach}",
        "shapley",
        options,
        get_group_inputs,
        validator=partial(check_sampled_result, options),
        baselines={"shapr": estimate_shapr_lower_bound},
        target_speedup=target_speedup,
    )


def build_marginal_job(label: str, **options: str) -> BenchmarkJob:
    baselines = {
        "shap Permutation": partial(time_sampling_baseline, build_permutation_explainer),
        "shap Kernel": partial(time_sampling_baseline, build_kernel_explainer),
        "shapiq": partial(time_sampling_baseline, build_shapiq_explainer),
        "OddSHAP": partial(time_sampling_baseline, build_oddshap_explainer),
        "shap Tree": time_tree_explainer,
    }
    return BenchmarkJob(
        label,
        "shapley",
        options,
        get_feature_inputs,
        validator=partial(check_sampled_result, options),
        baselines=baselines,
    )


register_cases(
    build_conditional_job("gaussian"),
    small_workloads=["classifier", "forest", "products"],
    large_workloads=["paper"],
    extra_workloads=["leafwise"],
)
# Model prediction dominates the time of both Shapward and the baseline, so there is no target speedup.
register_cases(build_conditional_job("gaussian", target_speedup=None), small_workloads=["onnx"])
MIXED_TYPE_WORKLOADS = ["categories", "missing"]
register_cases(
    build_conditional_job("auto"),
    small_workloads=["leafwise", *MIXED_TYPE_WORKLOADS],
    large_workloads=MIXED_TYPE_WORKLOADS,
    extra_workloads=["forest"],
)
register_cases(build_conditional_job("empirical"), small_workloads=["classifier"])
register_cases(
    build_marginal_job("probability", output="response"),
    small_workloads=["classifier"],
    large_workloads=["classifier"],
)
register_cases(
    build_marginal_job("kernel", method="kernel"),
    small_workloads=["onnx"],
    large_workloads=["onnx"],
    extra_workloads=["leafwise", "missing"],
)
