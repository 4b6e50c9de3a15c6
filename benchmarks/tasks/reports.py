"""Reports of 20 features, as HTML and PDF, against a budget of ten seconds and 10 MB."""

import numpy as np
import pandas as pd

import shapward
from benchmarks.harness import Comparison, Timing, measure_cpu_time, register_task
from shapward.reports.file_names import HTML_FILE_NAME, PDF_FILE_NAME

BUDGET_SECONDS, BUDGET_BYTES = 10, 10_000_000


@register_task("report-500", baseline_name="10 seconds", target_speedup=1)
def benchmark_small_report() -> Comparison:
    return measure_rendering(500)


@register_task("report-60000", baseline_name="10 seconds", target_speedup=1)
def benchmark_large_report() -> Comparison:
    return measure_rendering(60_000)


def measure_rendering(n_rows: int) -> Comparison:
    """Time the rendering of a patterns report and an interactions report whose figures use `n_rows` rows."""
    from xgboost import XGBRegressor

    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(n_rows, 20))).add_prefix("x")
    table[["x1", "x2", "x3", "x4", "x5"]] = rng.integers(4, size=(n_rows, 5))
    outcome = np.tanh(table).sum(axis=1) + table["x0"] * table["x1"] + rng.normal(size=n_rows)
    model = XGBRegressor(n_estimators=100, max_depth=4, n_jobs=1).fit(table[:2000], outcome[:2000])
    interactions_result = shapward.interactions(model, table, threads=1)
    results = [
        shapward.patterns(table, interactions_result, outcome, "training", manual_num=20, threads=1),
        interactions_result,
    ]

    def render_reports() -> int:
        reports = [result.report() for result in results]
        return max(
            sum(len(report.render(file_name)) for report in reports)
            for file_name in (HTML_FILE_NAME, PDF_FILE_NAME)
        )

    shapward_timing = measure_cpu_time(render_reports, warm_up=lambda: None)
    note = f"{shapward_timing.result / 1e6:.1f} MB, imports included"
    return Comparison(
        shapward_timing, Timing(BUDGET_SECONDS), note, is_valid=shapward_timing.result < BUDGET_BYTES
    )
