"""`read_table` on a CSV file, including validation, compared with `pandas.read_csv`."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import shapward
from benchmarks.harness import Comparison, measure_cpu_time, register_task


@register_task("read-csv", baseline_name="pandas.read_csv", target_speedup=0.5)
def benchmark_read_csv() -> Comparison:
    expected_values = np.random.default_rng(0).normal(size=(50_000, 200)).round(4)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "table.csv"
        pd.DataFrame(expected_values).add_prefix("x").to_csv(path, index=False)
        shapward_timing, baseline_timing = (
            measure_cpu_time(lambda: shapward.read_table(path)),
            measure_cpu_time(lambda: pd.read_csv(path)),
        )
    return Comparison(
        shapward_timing,
        baseline_timing,
        "50,000 × 200",
        is_valid=np.array_equal(shapward_timing.result, expected_values),
    )
