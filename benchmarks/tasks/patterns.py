"""`patterns` compared with the CLE-SH authors' package, and its scaling with the row count."""

import io
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import shapward
from benchmarks.harness import Comparison, Timing, measure_cpu_time, register_task

IBD_DIRECTORY = Path(__file__).resolve().parents[3] / "shared" / "data" / "cle-sh" / "IBD"
SCALING_FEATURE_COUNT = 30


@register_task("patterns-ibd", baseline_name="cle-sh", target_speedup=5)
def benchmark_ibd() -> Comparison:
    """Compare on the IBD data set without outcome tests, which cle-sh does not implement."""
    data, values = read_ibd_tables()
    baseline_timing = run_clesh(data, values)
    # cle-sh selects more features than its paper reports, so use its feature count.
    feature_count = len(baseline_timing.result.selected_features)
    shapward_timing = measure_cpu_time(
        lambda: shapward.patterns(data, values, manual_num=feature_count, threads=1)
    )
    return Comparison(shapward_timing, baseline_timing, f"{feature_count} features each")


def run_clesh(data: pd.DataFrame, values: pd.DataFrame, **settings: Any) -> Timing:
    """Time the cle-sh analysis of `data` and `values`, excluding figures."""
    from clesh import Analyzer, CLEConfig

    with redirect_stdout(io.StringIO()):
        return measure_cpu_time(
            lambda: Analyzer(data, values.to_numpy(), CLEConfig(**settings)).analyze(),
            warm_up=lambda: Analyzer(data.iloc[:100, :3], values.to_numpy()[:100, :3]).analyze(),
        )


@register_task("patterns-100000", baseline_name="10 × 10,000 rows", target_speedup=0.7)
def benchmark_row_scaling() -> Comparison:
    """Time `patterns` with outcome tests on resampled, jittered IBD rows. A ratio of 1 is linear scaling."""
    small_timing, large_timing = time_patterns(10_000), time_patterns(100_000)
    return Comparison(large_timing, Timing(10 * small_timing.seconds), f"{SCALING_FEATURE_COUNT} features")


def time_patterns(n_rows: int) -> Timing:
    rng = np.random.default_rng(0)
    ibd_tables = read_ibd_tables()
    tables = [table[ibd_tables[1].abs().mean().nlargest(SCALING_FEATURE_COUNT).index] for table in ibd_tables]
    row_indices = rng.integers(len(tables[0]), size=n_rows)
    data, values = (
        table.iloc[row_indices].reset_index(drop=True) * rng.normal(1, 0.01, (n_rows, table.shape[1]))
        for table in tables
    )
    outcome = values.sum(axis=1) + rng.logistic(size=n_rows) > 0

    def run_patterns(row_count: int) -> object:
        return shapward.patterns(
            data[:row_count], values[:row_count], outcome[:row_count], "held-out", manual_num=12, threads=1
        )

    return measure_cpu_time(lambda: run_patterns(n_rows), warm_up=lambda: run_patterns(500))


def read_ibd_tables() -> tuple[pd.DataFrame, pd.DataFrame]:
    """Read the features and SHAP values of the paper's IBD data set, which cannot be redistributed."""
    return pd.read_csv(IBD_DIRECTORY / "features.csv", index_col=0), pd.read_csv(
        IBD_DIRECTORY / "shap.csv", index_col=0
    )
