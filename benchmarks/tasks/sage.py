"""SAGE at its default tolerance, compared with sage-importance or a lower bound of its time."""

from typing import Any

import numpy as np
import pandas as pd
import xgboost
from scipy.special import expit

import shapward
from benchmarks.harness import Comparison, Timing, measure_cpu_time, register_task
from benchmarks.lower_bounds import estimate_sage_lower_bound
from benchmarks.workloads import build_paper_workload, train_cached_model

BASELINE_PERMUTATION_COUNT = 512


@register_task("sage-179", baseline_name="sage floor", target_speedup=1500)
def benchmark_marginal_features() -> Comparison:
    return compare_on_paper_workload()


@register_task("sage-conditional-16", baseline_name="sage floor", target_speedup=400)
def benchmark_conditional_groups() -> Comparison:
    return compare_on_paper_workload(method="conditional", groups=build_paper_workload().groups)


def compare_on_paper_workload(**options: Any) -> Comparison:
    workload = build_paper_workload()
    model = shapward.load_model(workload.model_path)
    common_options = {"outcome": workload.outcome, "background": workload.background, "threads": 1}
    shapward_timing = measure_cpu_time(
        lambda: shapward.sage(model, workload.test, **common_options, **options)
    )
    return Comparison(
        shapward_timing,
        estimate_sage_lower_bound(workload),
        format_precision(shapward_timing),
        shapward_timing.result.converged,
    )


@register_task("sage-logistic", baseline_name="sage-importance", target_speedup=300)
def benchmark_logistic() -> Comparison:
    """Compare on 300 trees of depth 4, 30 features, 5,000 rows and 512 background rows.

    The baseline would take many minutes, so its time is extrapolated from a short run. As in its own
    convergence estimate, the standard errors are assumed to scale as 1 / sqrt(permutation_count).
    """
    rng = np.random.default_rng(0)
    features = pd.DataFrame(rng.normal(size=(13_000, 30)) + 0.6 * rng.normal(size=(13_000, 1))).add_prefix(
        "x"
    )
    margin = (
        features @ (rng.normal(size=30) * 0.8 ** np.arange(30))
        + features["x0"] * features["x1"] / 2
        + np.sin(2 * features["x2"])
    )
    labels = (rng.random(len(features)) < expit(margin)).astype(int)
    parameters = {"objective": "binary:logistic", "max_depth": 4, "eta": 0.05}
    path = train_cached_model("logistic", parameters, 300, features[:8_000], labels[:8_000])
    model, rows, outcome, background = (
        shapward.load_model(path),
        features[8_000:],
        labels[8_000:],
        features[:512],
    )
    shapward_timing = measure_cpu_time(
        lambda: shapward.sage(model, rows, outcome=outcome, background=background, threads=1)
    )

    import sage

    booster = xgboost.Booster({"nthread": 1}, model_file=path)
    imputer = sage.MarginalImputer(booster.inplace_predict, background.to_numpy("float32"))
    estimator = sage.PermutationEstimator(imputer, "cross entropy", random_state=0)

    def run_baseline(permutation_count: int) -> Any:
        settings = {"batch_size": 32, "detect_convergence": False, "bar": False}
        return estimator(
            rows.to_numpy("float32"), outcome.to_numpy(), n_permutations=permutation_count, **settings
        )

    baseline_timing = measure_cpu_time(
        lambda: run_baseline(BASELINE_PERMUTATION_COUNT), warm_up=lambda: run_baseline(32)
    )
    values, standard_errors = (
        shapward_timing.result.values.to_numpy(),
        shapward_timing.result.errors.to_numpy(),
    )
    extrapolation_factor = (
        baseline_timing.result.std.max() / np.ptp(values) / shapward_timing.result.options.tolerance
    ) ** 2
    is_consistent = (
        np.abs(values - baseline_timing.result.values)
        < 5 * np.hypot(standard_errors, baseline_timing.result.std)
    ).all()
    note = f"{format_precision(shapward_timing)}; baseline extrapolated {extrapolation_factor:.0f}-fold"
    return Comparison(
        shapward_timing,
        baseline_timing._replace(seconds=baseline_timing.seconds * extrapolation_factor),
        note,
        is_consistent and shapward_timing.result.converged,
    )


def format_precision(timing: Timing) -> str:
    return f"largest error {timing.result.precision:.1%} of the range"
