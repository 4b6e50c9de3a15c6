"""Exact values, interactions and deep forests, against XGBoost, Woodelf and shap."""

from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import xgboost

import shapward
from benchmarks.harness import Comparison, Timing, compute_relative_error, measure_cpu_time, register_task
from benchmarks.workloads import build_paper_workload

BASELINE_ROW_COUNT = 10
"""Number of rows on which shap is timed. Its time is linear in the rows, and minutes for a deep forest."""


def compare_values(
    shapward_timing: Timing, baseline_timing: Timing, values: Any, reference: Any, note: str = ""
) -> Comparison:
    difference = compute_relative_error(values, reference)
    return Comparison(
        shapward_timing,
        baseline_timing,
        f"values differ by {difference:.0e}{note}",
        is_valid=difference < 1e-4,
    )


def time_xgboost(**predict_options: bool) -> Timing:
    booster, rows = build_paper_workload().booster, build_paper_workload().explained_rows
    return measure_cpu_time(
        lambda: booster.predict(xgboost.DMatrix(rows, nthread=1), **predict_options),
        warm_up=lambda: booster.predict(xgboost.DMatrix(rows[:2], nthread=1), **predict_options),
    )


def time_woodelf(rows: pd.DataFrame, has_interactions: bool) -> Timing:
    from woodelf import WoodelfExplainer

    # Woodelf compares in the input's dtype, so it needs float32 to resolve ties at splits as XGBoost does.
    explainer, float32_rows = (
        WoodelfExplainer(build_paper_workload().booster, build_paper_workload().background.astype("f4")),
        rows.astype("f4"),
    )
    explain_rows = explainer.shap_interaction_values if has_interactions else explainer.shap_values
    return measure_cpu_time(
        lambda: explain_rows(float32_rows, verbose=False),
        warm_up=lambda: explain_rows(float32_rows, tree_limit=5, verbose=False),
    )


def compare_marginal_values(rows: pd.DataFrame) -> Comparison:
    model = shapward.load_model(build_paper_workload().model_path)
    shapward_timing = measure_cpu_time(
        lambda: shapward.shapley(model, rows, background=build_paper_workload().background, threads=1)
    )
    baseline_timing = time_woodelf(rows, has_interactions=False)
    return compare_values(
        shapward_timing, baseline_timing, shapward_timing.result.values[rows.columns], baseline_timing.result
    )


@register_task("marginal-250", baseline_name="Woodelf", target_speedup=25)
def benchmark_marginal_explained_rows() -> Comparison:
    return compare_marginal_values(build_paper_workload().explained_rows)


@register_task("marginal-3963", baseline_name="Woodelf", target_speedup=12)
def benchmark_marginal_test_rows() -> Comparison:
    return compare_marginal_values(build_paper_workload().test)


@register_task("tree-path-250", baseline_name="XGBoost", target_speedup=5)
def benchmark_tree_path() -> Comparison:
    model, rows = (
        shapward.load_model(build_paper_workload().model_path),
        build_paper_workload().explained_rows,
    )
    shapward_timing = measure_cpu_time(lambda: shapward.shapley(model, rows, method="tree-path", threads=1))
    baseline_timing = time_xgboost(pred_contribs=True)
    return compare_values(
        shapward_timing, baseline_timing, shapward_timing.result.values, baseline_timing.result[:, :-1]
    )


@register_task("interactions-250", baseline_name="XGBoost", target_speedup=5)
def benchmark_interactions() -> Comparison:
    model, rows = (
        shapward.load_model(build_paper_workload().model_path),
        build_paper_workload().explained_rows,
    )
    shapward_timing = measure_cpu_time(lambda: shapward.interactions(model, rows, threads=1).dense())
    baseline_timing = time_xgboost(pred_interactions=True)
    return compare_values(
        shapward_timing, baseline_timing, shapward_timing.result, baseline_timing.result[:, :-1, :-1]
    )


@register_task("interactions-marginal-250", baseline_name="Woodelf", target_speedup=25)
def benchmark_marginal_interactions() -> Comparison:
    model, rows, background = (
        shapward.load_model(build_paper_workload().model_path),
        build_paper_workload().explained_rows,
        build_paper_workload().background,
    )
    shapward_timing = measure_cpu_time(
        lambda: shapward.interactions(model, rows, background=background, threads=1).dense()
    )
    baseline_timing = time_woodelf(rows, has_interactions=True)
    return compare_values(shapward_timing, baseline_timing, shapward_timing.result, baseline_timing.result)


@cache
def train_forest(n_trees: int) -> tuple[Any, pd.DataFrame]:
    """Return a forest of `n_trees` unpruned trees (5,000 rows, 20 features), and 1,250 held-out rows."""
    from sklearn.ensemble import RandomForestRegressor

    rng = np.random.default_rng(0)
    features = rng.normal(size=(6250, 20)).astype(np.float32)
    outcome = (
        features[:, :8] @ np.linspace(1, 0.1, 8)
        + features[:, 0] * features[:, 1]
        + np.sin(2 * features[:, 2])
        + rng.normal(size=len(features))
    )
    table = pd.DataFrame(features).add_prefix("x")
    return RandomForestRegressor(n_trees, random_state=0).fit(table[:5000], outcome[:5000]), table[5000:]


def compare_forest_values(n_trees: int, n_rows: int, method: str) -> Comparison:
    import shap

    forest, table = train_forest(n_trees)
    model, rows = shapward.load_model(forest), table[:n_rows]
    background = table[250:] if method == "marginal" else None
    shapward_timing = measure_cpu_time(
        lambda: shapward.shapley(model, rows, background=background, method=method, threads=1)
    )
    # By default, shap subsamples the background to 100 rows.
    masker = None if background is None else shap.maskers.Independent(background, len(background))
    explainer = shap.TreeExplainer(forest, masker)
    baseline_timing = measure_cpu_time(
        lambda: explainer.shap_values(rows[:BASELINE_ROW_COUNT], check_additivity=False),
        warm_up=lambda: explainer.shap_values(rows[:1], tree_limit=1, check_additivity=False),
    )
    scaled_timing = baseline_timing._replace(seconds=baseline_timing.seconds * n_rows / BASELINE_ROW_COUNT)
    note = f"; shap scaled from {BASELINE_ROW_COUNT} rows"
    return compare_values(
        shapward_timing,
        scaled_timing,
        shapward_timing.result.values[:BASELINE_ROW_COUNT],
        baseline_timing.result,
        note,
    )


@register_task("forest-100-marginal", baseline_name="shap", target_speedup=8)
def benchmark_small_forest() -> Comparison:
    return compare_forest_values(100, 250, "marginal")


@register_task("forest-500-marginal", baseline_name="shap", target_speedup=8)
def benchmark_large_forest() -> Comparison:
    return compare_forest_values(500, 200, "marginal")


@register_task("forest-500-tree-path", baseline_name="shap", target_speedup=2)
def benchmark_large_forest_tree_path() -> Comparison:
    return compare_forest_values(500, 200, "tree-path")
