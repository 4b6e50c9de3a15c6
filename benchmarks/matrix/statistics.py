"""Benchmarks of the methods that take Shapley values: `patterns`, `validity` and `interaction_graph`."""

from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

import shapward
from benchmarks.harness import Timing, measure_cpu_time
from benchmarks.matrix import workloads
from benchmarks.matrix.cases import BenchmarkJob, CheckResult, register_cases
from benchmarks.matrix.workloads import OUTCOME_COLUMN, MatrixWorkload, WorkloadSize
from benchmarks.tasks.patterns import run_clesh

SELECTED_FEATURE_COUNT = 10
HELD_OUT_OPTIONS = {"outcome": OUTCOME_COLUMN, "rows": "held-out"}


@workloads.cache_on_disk
def _compute_shapley_values(workload_name: str, size: WorkloadSize) -> pd.DataFrame:
    workload = workloads.build_workload(workload_name, size)
    return shapward.shapley(workload.model_bytes, workload.test, background=workload.background).values


@workloads.cache_on_disk
def _compute_interaction_tensor(workload_name: str, size: WorkloadSize) -> np.ndarray:
    workload = workloads.build_workload(workload_name, size)
    return shapward.interactions(workload.model_bytes, workload.explained_rows).dense()


def get_shapley_values(workload: MatrixWorkload) -> pd.DataFrame:
    return _compute_shapley_values(workload.name, workload.size)[: len(workload.test)]


def get_interaction_tensor(workload: MatrixWorkload) -> np.ndarray:
    return _compute_interaction_tensor(workload.name, workload.size)[: len(workload.explained_rows)]


def get_value_inputs(workload: MatrixWorkload) -> dict[str, Any]:
    return {"data": workload.labelled_table, "values": get_shapley_values(workload)}


def get_tensor_inputs(workload: MatrixWorkload) -> dict[str, Any]:
    return {"data": workload.explained_rows, "tensor": get_interaction_tensor(workload)}


def time_clesh(workload: MatrixWorkload) -> Timing:
    return run_clesh(workload.test, get_shapley_values(workload), manual_num=SELECTED_FEATURE_COUNT)


def check_selected_features(workload: MatrixWorkload, result: Any, baseline_result: Any) -> CheckResult:
    top_features = get_shapley_values(workload).abs().mean().nlargest(SELECTED_FEATURE_COUNT).index
    return CheckResult(result.selected == list(top_features), "Shapward also runs outcome tests")


def time_statsmodels(workload: MatrixWorkload) -> Timing:
    """Time the paper's two regressions per feature, plus the joint spline regression for `adjusted`."""
    import statsmodels.api as sm
    from patsy import cr

    outcome, values = workload.outcome.to_numpy(), get_shapley_values(workload)
    is_binary = len(np.unique(outcome)) == 2

    def compute_p_value(columns: np.ndarray) -> float:
        design_matrix = sm.add_constant(columns)
        return (
            sm.Logit(outcome, design_matrix).fit(disp=0).llr_pvalue
            if is_binary
            else sm.OLS(outcome, design_matrix).fit().f_pvalue
        )

    def run_regressions(table: pd.DataFrame) -> list[tuple[float, float]]:
        columns = table.to_numpy().T
        spline_bases = [cr(column, df=4, constraints="center") for column in columns]
        compute_p_value(np.hstack(spline_bases))
        return [
            (compute_p_value(column), compute_p_value(spline_basis))
            for column, spline_basis in zip(columns, spline_bases, strict=True)
        ]

    return measure_cpu_time(
        lambda: run_regressions(values), warm_up=lambda: run_regressions(values.iloc[:, :1])
    )


def check_p_values(workload: MatrixWorkload, result: Any, baseline_result: Any) -> CheckResult:
    if baseline_result is None:
        return CheckResult(False, "not compared")
    linear_p_values = np.array(baseline_result)[:, 0]
    return CheckResult(
        np.allclose(result["p_linear"], linear_p_values, rtol=1e-4, atol=1e-100), "equal p-values"
    )


def time_scipy(workload: MatrixWorkload) -> Timing:
    """Time the Spearman and Pearson correlations of each edge, as defined in the interaction graph paper."""
    from scipy.stats import pearsonr, spearmanr

    tensor, feature_matrix = get_interaction_tensor(workload), workload.explained_rows.to_numpy()
    feature_names = list(workload.explained_rows)

    def compute_correlations(feature_count: int) -> dict[tuple[str, str], tuple[float, float]]:
        correlations = {}
        for pair in combinations(range(feature_count), 2):
            for source, target in (pair, pair[::-1]):
                effect = tensor[:, source, target] * np.sign(tensor[:, target, target])
                if effect.any():
                    test_results = (
                        spearmanr(feature_matrix[:, source], effect),
                        pearsonr(feature_matrix[:, source], effect),
                    )
                    correlations[feature_names[source], feature_names[target]] = (
                        test_results[0].statistic,
                        test_results[1].statistic,
                    )
        return correlations

    return measure_cpu_time(
        lambda: compute_correlations(len(feature_names)), warm_up=lambda: compute_correlations(2)
    )


def check_edge_correlations(workload: MatrixWorkload, result: Any, baseline_result: Any) -> CheckResult:
    if baseline_result is None:
        return CheckResult(False, "not compared")
    edges = result.edges.dropna(subset="spearman").set_index(["source", "target"])[["spearman", "pearson"]]
    max_difference = np.abs(edges.to_numpy() - [baseline_result[edge] for edge in edges.index]).max()
    return CheckResult(max_difference < 1e-4, f"equal to {max_difference:.0e}")


register_cases(
    BenchmarkJob(
        "patterns",
        "patterns",
        {**HELD_OUT_OPTIONS, "manual_num": SELECTED_FEATURE_COUNT},
        get_value_inputs,
        baselines={"cle-sh": time_clesh},
        validator=check_selected_features,
    ),
    small_workloads=["products"],
    large_workloads=["classifier"],
    extra_workloads=["forest", "leafwise"],
)
register_cases(
    BenchmarkJob(
        "validity",
        "validity",
        HELD_OUT_OPTIONS,
        get_value_inputs,
        baselines={"statsmodels": time_statsmodels},
        validator=check_p_values,
    ),
    small_workloads=["categories"],
    large_workloads=["missing", "classifier"],
    extra_workloads=["paper"],
)
register_cases(
    BenchmarkJob(
        "graph",
        "interaction_graph",
        input_builder=get_tensor_inputs,
        baselines={"scipy": time_scipy},
        validator=check_edge_correlations,
    ),
    small_workloads=["leafwise"],
    large_workloads=["products"],
    extra_workloads=["classifier", "forest"],
)
