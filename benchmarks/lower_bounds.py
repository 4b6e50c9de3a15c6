"""Lower bounds for baselines that are too slow to run: the time of their model predictions alone."""

import math

import numpy as np

from benchmarks.harness import Timing, measure_cpu_time
from benchmarks.workloads import Workload

SHAPR_PREDICTIONS_PER_ROW = 346_000
"""Predictions per explained row that shapr 1.0.8 requests with its default options and 16 groups."""

SAGE_PERMUTATION_COUNT = 27_000
"""Number of (row, permutation) samples until sage-importance 0.0.6 converges on the paper workload."""

SAGE_BACKGROUND_ROW_COUNT = 50


def measure_prediction_time(workload: Workload) -> float:
    """Return XGBoost's CPU seconds per row for its fastest input, a large contiguous float32 matrix."""
    rows = np.ascontiguousarray(workload.train[:10_000], np.float32)
    return measure_cpu_time(lambda: workload.booster.inplace_predict(rows)).seconds / len(rows)


def estimate_shapr_lower_bound(workload: Workload) -> Timing:
    return Timing(
        len(workload.explained_rows) * SHAPR_PREDICTIONS_PER_ROW * measure_prediction_time(workload)
    )


def count_min_shapr_predictions(n_players: int) -> int:
    """Return the predictions per row of shapr's first iteration: 1,000 per non-empty, non-full coalition."""
    return 1000 * (math.ceil(min(200, max(5, n_players, 2**n_players / 10))) - 2)


def estimate_sage_lower_bound(workload: Workload) -> Timing:
    return Timing(
        SAGE_PERMUTATION_COUNT
        * workload.test.shape[1]
        * SAGE_BACKGROUND_ROW_COUNT
        * measure_prediction_time(workload)
    )
