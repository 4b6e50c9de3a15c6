"""Exact tree values and interactions, compared with XGBoost, LightGBM, Woodelf, shapiq and shap."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.harness import Timing, compute_relative_error
from benchmarks.matrix.baselines import build_predict_function, extrapolate_time, to_numeric_array
from benchmarks.matrix.cases import (
    BenchmarkJob,
    CheckResult,
    get_explanation_inputs,
    get_tree_path_inputs,
    register_cases,
)
from benchmarks.matrix.workloads import MatrixWorkload

MAX_RELATIVE_ERROR = 1e-4


@dataclass(frozen=True)
class TreeBenchmark:
    """A tree method and its baselines.

    Each baseline returns values for the first rows, with shape (n_rows, n_features), or
    (n_rows, n_features, n_features) if `has_interactions`.
    """

    is_marginal: bool
    has_interactions: bool

    def build_job(self, label: str) -> BenchmarkJob:
        baselines = {"its library": self.time_native_library, "Woodelf": self.time_woodelf}
        baselines |= {"shapiq": self.time_shapiq, "shap": self.time_shap}
        return BenchmarkJob(
            label,
            "interactions" if self.has_interactions else "shapley",
            {"method": "marginal" if self.is_marginal else "tree-path"},
            get_explanation_inputs if self.is_marginal else get_tree_path_inputs,
            baselines=baselines,
            validator=self.check_result,
        )

    def check_result(self, workload: MatrixWorkload, result: Any, baseline_values: Any) -> CheckResult:
        """Check that values sum to the margins and equal `baseline_values`. shapiq resolves a mismatch."""
        predict_margins = build_predict_function(workload, use_margin=True)
        margins = predict_margins(to_numeric_array(workload.explained_rows))
        base_value = (
            predict_margins(to_numeric_array(workload.background)).mean()
            if self.is_marginal
            else result.base_value
        )
        if (
            difference := compute_relative_error(result.values.sum(axis=1), margins - base_value)
        ) > MAX_RELATIVE_ERROR:
            return CheckResult(False, f"sums differ from the margins by {difference:.0e}")
        baseline_values = (
            self._compute_shapiq_reference(workload, 0)[None] if baseline_values is None else baseline_values
        )
        values = (
            result.dense(slice(len(baseline_values)))
            if self.has_interactions
            else result.values[: len(baseline_values)].to_numpy()
        )
        if (difference := compute_relative_error(values, baseline_values)) <= MAX_RELATIVE_ERROR:
            return CheckResult(True, f"equal to {difference:.0e}")
        worst_row_index = (
            np.abs(values - baseline_values).reshape(len(baseline_values), -1).max(axis=1).argmax()
        )
        is_correct = (
            compute_relative_error(
                values[worst_row_index], self._compute_shapiq_reference(workload, worst_row_index)
            )
            <= MAX_RELATIVE_ERROR
        )
        return CheckResult(is_correct, f"differs by {difference:.0e}", is_baseline_correct=not is_correct)

    def _compute_shapiq_reference(self, workload: MatrixWorkload, row_index: int) -> np.ndarray:
        return self.time_shapiq(
            replace(workload, explained_rows=workload.explained_rows[row_index : row_index + 1])
        ).result[0]

    def time_native_library(self, workload: MatrixWorkload) -> Timing | None:
        import lightgbm
        import xgboost

        def explain_with_xgboost(rows: pd.DataFrame) -> np.ndarray:
            matrix = xgboost.DMatrix(rows, enable_categorical=True, nthread=1)
            if self.has_interactions:
                return workload.native_model.predict(matrix, pred_interactions=True)[:, :-1, :-1]
            return workload.native_model.predict(matrix, pred_contribs=True)[:, :-1]

        if self.is_marginal:
            return None
        if isinstance(workload.native_model, xgboost.Booster):
            return _extrapolate_over_rows(explain_with_xgboost, workload.explained_rows)
        if isinstance(workload.native_model, lightgbm.Booster) and not self.has_interactions:
            return _extrapolate_over_rows(
                lambda rows: workload.native_model.predict(rows, pred_contrib=True)[:, :-1],
                workload.explained_rows,
            )
        return None

    def time_shap(self, workload: MatrixWorkload) -> Timing | None:
        import shap

        if self.has_interactions or (self.is_marginal and workload.name == "categories"):
            return None  # shap's interactions delegate to XGBoost, or are over 10× slower than shapiq's.
        # By default, shap subsamples the background to 100 rows.
        masker = shap.maskers.Independent(to_numeric_array(workload.background), len(workload.background))
        explainer = shap.TreeExplainer(workload.native_model, masker if self.is_marginal else None)
        return _extrapolate_over_rows(
            explainer.shap_values,
            to_numeric_array(workload.explained_rows) if self.is_marginal else workload.explained_rows,
        )

    def time_shapiq(self, workload: MatrixWorkload) -> Timing:
        import shapiq

        explainer = shapiq.TreeExplainer(
            workload.native_model,
            mode="interventional" if self.is_marginal else "pathdependent",
            reference_dataset=_round_to_split_dtype(workload, workload.background)
            if self.is_marginal
            else None,
            max_order=1 + self.has_interactions,
            index="SII" if self.has_interactions else "SV",
            backend="shapiq",
        )
        timing = _extrapolate_over_rows(
            explainer.explain_X, _round_to_split_dtype(workload, workload.explained_rows)
        )
        values = np.array([explanation.get_n_order_values(1) for explanation in timing.result])
        if not self.has_interactions:
            return timing._replace(result=values)
        half_interactions = np.array([explanation.get_n_order_values(2) for explanation in timing.result]) / 2
        return timing._replace(
            result=half_interactions
            + (values - half_interactions.sum(2))[..., None] * np.eye(values.shape[1])
        )

    def time_woodelf(self, workload: MatrixWorkload) -> Timing | None:
        """Time Woodelf, extrapolating linearly in the tree count. A partial result is not checked."""
        from woodelf import WoodelfExplainer

        if workload.name == "categories" or (workload.name, workload.size) == ("forest", "large"):
            return None  # Woodelf rejects categorical splits, and needs over 40 s per large forest tree.
        rows, background = (
            table.astype(_get_split_dtype(workload))
            for table in (workload.explained_rows, workload.background)
        )
        explainer = WoodelfExplainer(workload.native_model, background if self.is_marginal else None)
        explain_rows = explainer.shap_interaction_values if self.has_interactions else explainer.shap_values
        explain_rows(rows[:2], 1, verbose=False)  # The first call parses the model.
        n_trees = len(explainer.model.trees)
        timing = extrapolate_time(
            lambda tree_count: explain_rows(rows, tree_count, verbose=False), n_trees, "trees"
        )
        return timing._replace(result=None) if timing.note else timing


def _get_split_dtype(workload: MatrixWorkload) -> str:
    """Return the dtype of the model's split comparisons. Baselines need input of this dtype to match ties."""
    return "float64" if workload.name == "leafwise" else "float32"


def _round_to_split_dtype(workload: MatrixWorkload, table: pd.DataFrame) -> np.ndarray:
    return to_numeric_array(table).astype(_get_split_dtype(workload)).astype(np.float64)


def _extrapolate_over_rows(explain_rows: Callable[[Any], Any], rows: Any) -> Timing:
    return extrapolate_time(lambda row_count: explain_rows(rows[:row_count]), len(rows), "rows")


TREE_WORKLOADS = ["classifier", "forest", "leafwise", "categories", "missing", "products", "paper"]

register_cases(
    TreeBenchmark(is_marginal=True, has_interactions=False).build_job("marginal"),
    small_workloads=["forest", "categories"],
    large_workloads=["paper", "leafwise", "onnx-trees"],
    extra_workloads=TREE_WORKLOADS,
)
register_cases(
    TreeBenchmark(is_marginal=False, has_interactions=False).build_job("tree-path"),
    small_workloads=["leafwise"],
    large_workloads=["classifier", "forest"],
    extra_workloads=TREE_WORKLOADS,
)
register_cases(
    TreeBenchmark(is_marginal=False, has_interactions=True).build_job("interactions"),
    small_workloads=["missing"],
    large_workloads=["products"],
    extra_workloads=TREE_WORKLOADS,
)
register_cases(
    TreeBenchmark(is_marginal=True, has_interactions=True).build_job("interactions-marginal"),
    small_workloads=["products"],
    large_workloads=["missing"],
    extra_workloads=TREE_WORKLOADS,
)
