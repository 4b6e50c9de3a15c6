"""Measure the fraction of sampled Shapley values within 1.96 standard errors of a reference.

    python -m benchmarks.accuracy.shapley_coverage

The reference is a run with a different seed and 1/8 of the standard error. The tests compare such runs
with closed forms, and run a subset of this benchmark.
"""

import numpy as np
import pandas as pd
import xgboost
from threadpoolctl import threadpool_limits

import shapward

SEED_COUNT, ROW_COUNT, TOLERANCE = 30, 16, 0.06

CONDITIONAL_OPTIONS = {"method": "conditional"}
CASES = {
    "gaussian, 4 players": (4, CONDITIONAL_OPTIONS | {"approach": "gaussian"}),
    "gaussian, 12 players": (12, CONDITIONAL_OPTIONS | {"approach": "gaussian"}),
    "copula, 12 players": (12, CONDITIONAL_OPTIONS | {"approach": "copula"}),
    "copula, 32 players": (32, CONDITIONAL_OPTIONS | {"approach": "copula"}),
    "empirical, 8 players": (8, CONDITIONAL_OPTIONS | {"approach": "empirical"}),
    "combined, 8 players": (8, CONDITIONAL_OPTIONS | {"approach": "combined"}),
    "discrete-copula, mixed types, 8 players": (8, CONDITIONAL_OPTIONS | {"approach": "discrete-copula"}),
    "kernel, 12 players": (12, {"method": "kernel"}),
    "marginal probability, 12 players": (12, {"output": "response"}),
    "called, 12 players, 10 background rows": (12, {}),
    "called, 32 players, 40 background rows": (32, {}),
}


def fit_simulated_model(
    n_features: int, is_nonlinear: bool, has_mixed_types: bool
) -> tuple[xgboost.XGBClassifier, pd.DataFrame]:
    rng = np.random.default_rng(n_features)
    features = 0.6 * rng.normal(size=(2000, 2)) @ rng.normal(size=(2, n_features)) + rng.normal(
        size=(2000, n_features)
    )
    signal = (
        np.sin(2 * features[:, 0]) * features[:, 1]
        + features[:, 1] * features[:, 2] * np.sign(features[:, 3])
        if is_nonlinear
        else features.sum(1)
    )
    table = pd.DataFrame(features).add_prefix("x")
    if has_mixed_types:
        table = table.mask(rng.random(features.shape) < 0.1)
        table["x1"] = pd.qcut(table["x1"], 4, labels=["c", "a", "d", "b"]).cat.as_unordered()
    model = xgboost.XGBClassifier(
        n_estimators=60, max_depth=5 if is_nonlinear else 1, enable_categorical=True, n_jobs=1
    )
    return model.fit(table, signal + rng.logistic(size=2000) / 2 > 0), table


def measure_coverage(case_name: str, is_nonlinear: bool) -> float:
    n_features, options = CASES[case_name]
    classifier, table = fit_simulated_model(
        n_features, is_nonlinear, has_mixed_types="mixed types" in case_name
    )
    model, background = shapward.load_model(classifier), table[-400:]
    if case_name.startswith("called"):
        model = shapward.load_model(lambda rows: classifier.predict_proba(rows)[:, 1], features=list(table))
        background = table[-int(case_name.split()[3]) :]

    def estimate_values(seed: int, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
        result = shapward.shapley(
            model,
            table[:ROW_COUNT],
            background=background,
            seed=seed,
            tolerance=tolerance,
            threads=1,
            **options,
        )
        return result.values.to_numpy(), result.errors.to_numpy()

    values, standard_errors = np.array(
        [estimate_values(seed, TOLERANCE) for seed in range(SEED_COUNT)]
    ).swapaxes(0, 1)
    reference_values, _ = estimate_values(
        SEED_COUNT, np.sqrt((standard_errors**2).mean() / (values**2).mean()) / 8
    )
    return float((np.abs(values - reference_values) <= 1.96 * standard_errors)[standard_errors > 0].mean())


if __name__ == "__main__":
    print("| Case | Nearly linear | Strongly non-linear |\n|---|---|---|")
    with threadpool_limits(1):
        for case_name in CASES:
            print(
                f"| {case_name} | {measure_coverage(case_name, False):.1%} | "
                f"{measure_coverage(case_name, True):.1%} |"
            )
