"""Exact values of default CatBoost models (1,000 trees of depth 6), against CatBoost's `ShapValues`.

Shapward's time includes loading the file, converting it and verifying it. CatBoost's includes loading it.
"""

from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import shapward
from benchmarks.harness import Comparison, compute_relative_error, measure_cpu_time, register_task

CATEGORY_COUNTS = {"sex": 2, "smoking": 5, "ward": 6, "site": 20, "diagnosis": 100}
TRAINING_ROW_COUNT = 5_000
BACKGROUND_ROW_COUNT = 100
MAX_MARGINAL_BASELINE_ROWS = 1_000
"""With `reference_data`, CatBoost is timed on at most this many rows, and scaled: 10,000 take minutes."""


def simulate_cohort(row_count: int, has_categories: bool) -> tuple[pd.DataFrame, np.ndarray]:
    """Return 15 numeric features, optionally five categorical ones, and a binary outcome."""
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(row_count, 15))
    table = pd.DataFrame(numbers).add_prefix("x")
    score = numbers[:, :8] @ np.linspace(1, 0.1, 8) + numbers[:, 0] * numbers[:, 1]
    if has_categories:
        codes = {name: rng.integers(count, size=row_count) for name, count in CATEGORY_COUNTS.items()}
        for name, count in CATEGORY_COUNTS.items():
            table[name] = [f"{name}-{code}" for code in codes[name]]
            score += rng.normal(size=count)[codes[name]]
        score += rng.normal(size=(6, 5))[codes["ward"], codes["smoking"]]
    return table, (score + rng.logistic(size=row_count) > 0).astype(int)


def compare_catboost_values(has_categories: bool, method: str, row_count: int) -> Comparison:
    import catboost

    table, outcome = simulate_cohort(TRAINING_ROW_COUNT + 10_000, has_categories)
    create_pool = partial(
        catboost.Pool, cat_features=list(CATEGORY_COUNTS) if has_categories else None, thread_count=1
    )
    rows = table[TRAINING_ROW_COUNT:][:row_count]
    background = table[:BACKGROUND_ROW_COUNT] if method == "marginal" else None
    baseline_rows = rows[:MAX_MARGINAL_BASELINE_ROWS] if method == "marginal" else rows
    model = catboost.CatBoostClassifier(verbose=0, thread_count=1, allow_writing_files=False)
    model.fit(create_pool(table[:TRAINING_ROW_COUNT], outcome[:TRAINING_ROW_COUNT]))

    def explain_with_catboost(path: Path, rows: pd.DataFrame) -> np.ndarray:
        reference_data = None if background is None else create_pool(background, outcome[background.index])
        loaded_model = catboost.CatBoost().load_model(str(path))
        return loaded_model.get_feature_importance(
            create_pool(rows, outcome[rows.index]),
            type="ShapValues",
            reference_data=reference_data,
            thread_count=1,
        )

    with TemporaryDirectory() as directory:
        path = Path(directory, "model.cbm")
        model.save_model(str(path))
        shapward_timing = measure_cpu_time(
            lambda: shapward.shapley(path, rows, background=background, method=method, threads=1)
        )
        baseline_timing = measure_cpu_time(
            lambda: explain_with_catboost(path, baseline_rows),
            warm_up=lambda: explain_with_catboost(path, rows[:1]),
        )
    values, reference, quantity = (
        shapward_timing.result.values.to_numpy()[: len(baseline_rows)],
        baseline_timing.result[:, :-1],
        "values",
    )
    if has_categories and method == "marginal":
        # CatBoost treats a feature combination as one player, so only the row sums are comparable.
        values, reference, quantity = values.sum(axis=1), reference.sum(axis=1), "row sums"
    difference = compute_relative_error(values, reference)
    note = f"{quantity} differ by {difference:.0e}; CatBoost timed on {len(baseline_rows):,} rows"
    scaled_timing = baseline_timing._replace(seconds=baseline_timing.seconds * row_count / len(baseline_rows))
    return Comparison(shapward_timing, scaled_timing, note, is_valid=difference < 1e-4)


for feature_type, method, row_count in product(
    ("numeric", "categorical"), ("tree-path", "marginal"), (1_000, 10_000)
):
    register_task(
        f"catboost-{feature_type}-{method}-{row_count}", baseline_name="CatBoost", target_speedup=2
    )(partial(compare_catboost_values, feature_type == "categorical", method, row_count))
