"""Simulates the false discovery rate and power, for the tests and the accuracy benchmark.

Each run draws a cohort, trains a small XGBoost model, and explains 500 rows: held out from 500 others, or
pooled from five folds. A run's seed depends only on its design, `has_signal` and `run_index`.
"""

from collections.abc import Iterable
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
import xgboost
from threadpoolctl import threadpool_limits

import shapward

ROW_COUNT, FOLD_COUNT, TREE_COUNT = 500, 5, 30
FEATURES = [f"x{i}" for i in range(15)]
SIGNAL_FEATURES = FEATURES[:3]
PROXY_FEATURES = FEATURES[3:6]
GROUPS = {"real": FEATURES[:6], "noise 1": FEATURES[6:8], "noise 2": FEATURES[8:11], "noise 3": FEATURES[11:]}

# The standard deviation of a true effect, by outcome type. Both give a correlation of about 0.2.
EFFECT_SIZES = {"continuous": 0.215, "binary": 0.5}


class Design(NamedTuple):
    outcome_type: str
    feature_dependence: str
    row_origin: str


DESIGNS = [
    Design(*design_fields)
    for design_fields in product(
        ("continuous", "binary"), ("independent", "correlated"), ("held-out", "out-of-fold")
    )
]


def draw_cohort(design: Design, has_signal: bool, n_rows: int, rng: np.random.Generator) -> pd.DataFrame:
    """Draw a cohort. With `has_signal`, the outcome depends on x0 (linear), x1 (step) and x2 (U-shaped).

    Among correlated features, x3 to x5 are proxies of these (r = 0.8), and the rest correlate 0.5 with
    each other. The last four are skewed, binary, ordinal, and partly missing.
    """
    x = rng.standard_normal((n_rows, len(FEATURES)))
    if design.feature_dependence == "correlated":
        x[:, 3:6] = 0.8 * x[:, :3] + 0.6 * x[:, 3:6]
        x[:, 6:] = (x[:, 6:] + rng.standard_normal((n_rows, 1))) / np.sqrt(2)
    x[:, 11], x[:, 12], x[:, 13] = np.exp(x[:, 11]), x[:, 12] > 1, np.clip(x[:, 13].round(), -2, 2)
    x[rng.random(n_rows) < 0.1, 14] = np.nan
    effects = x[:, 0] + np.sign(x[:, 1]) + (np.abs(x[:, 2]) - 0.798) / 0.603
    margin = has_signal * EFFECT_SIZES[design.outcome_type] * effects
    if design.outcome_type == "binary":
        y = margin - 0.9 + rng.logistic(size=n_rows) > 0
    else:
        y = margin + rng.standard_normal(n_rows)
    return pd.DataFrame(x, columns=FEATURES).assign(y=y.astype(float))


def explain_cohort(
    design: Design, has_signal: bool, run_index: int
) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame | None]:
    """Return the explained rows, their values by feature and, if `has_signal`, their values by group."""
    rng = np.random.default_rng([DESIGNS.index(design), has_signal, run_index])
    is_held_out = design.row_origin == "held-out"
    cohort = draw_cohort(design, has_signal, ROW_COUNT * (1 + is_held_out), rng)
    x, y = cohort[FEATURES].to_numpy(), cohort["y"].to_numpy()
    objective = "binary:logistic" if design.outcome_type == "binary" else "reg:squarederror"
    booster_parameters = {"objective": objective, "max_depth": 3, "eta": 0.15, "max_bin": 32, "nthread": 1}
    feature_values, group_values = [], []
    for fold_indices in np.array_split(np.arange(ROW_COUNT), 1 if is_held_out else FOLD_COUNT):
        training_matrix = xgboost.DMatrix(
            np.delete(x, fold_indices, 0), np.delete(y, fold_indices), feature_names=FEATURES, nthread=1
        )
        booster = xgboost.train(booster_parameters, training_matrix, TREE_COUNT)
        fold_matrix = xgboost.DMatrix(x[fold_indices], feature_names=FEATURES, nthread=1)
        feature_values.append(booster.predict(fold_matrix, pred_contribs=True)[:, :-1])
        if has_signal:
            explained_rows = cohort.iloc[fold_indices]
            group_values.append(
                shapward.shapley(booster, explained_rows, method="tree-path", groups=GROUPS, threads=1).values
            )
    values = pd.DataFrame(np.vstack(feature_values), columns=FEATURES)
    return cohort[:ROW_COUNT], values, pd.concat(group_values, ignore_index=True) if has_signal else None


def simulate_null_run(design: Design, run_index: int) -> dict[str, float]:
    """Return, for each method, whether it reports any discovery for a pure-noise outcome."""
    data, values, _ = explain_cohort(design, False, run_index)
    findings = shapward.patterns(data, values, "y", design.row_origin, threads=1).findings
    table = shapward.validity(data, values, "y", rows=design.row_origin, threads=1).table
    return {
        "noise: patterns": (findings["evidence"] != "model").any(),
        "noise: validity": (table["evidence"] != "model").any(),
        "noise: paper's test": (table["q_smooth"] < 0.05).any(),
    }


def simulate_signal_run(design: Design, run_index: int) -> dict[str, float]:
    """Return the false discovery proportions and the fractions of true effects that are detected.

    A proxy is associated with the outcome, so only the grade `adjusted` is false. All interactions are false.
    """
    data, values, group_values = explain_cohort(design, True, run_index)
    findings = shapward.patterns(data, values, "y", design.row_origin, threads=1).findings
    table = shapward.validity(data, values, "y", rows=design.row_origin, threads=1).table
    group_table = shapward.validity(
        data, group_values, "y", rows=design.row_origin, groups=GROUPS, threads=1
    ).table
    associated_features = (
        SIGNAL_FEATURES + PROXY_FEATURES if design.feature_dependence == "correlated" else SIGNAL_FEATURES
    )
    discoveries = findings[findings["evidence"] != "model"]
    return {
        "FDR: patterns": _compute_true_fraction(
            (discoveries["kind"] == "interaction") | ~discoveries["feature"].isin(associated_features)
        ),
        "FDR: validity": _compute_true_fraction(
            ~table.index[table["evidence"] != "model"].isin(associated_features)
        ),
        "FDR: groups": _compute_true_fraction(
            group_table.index[group_table["evidence"] != "model"] != "real"
        ),
        "proxy adjusted": _compute_true_fraction(table["evidence"][PROXY_FEATURES] == "adjusted")
        if associated_features != SIGNAL_FEATURES
        else np.nan,
        "power: patterns": _compute_true_fraction(
            [name in set(discoveries["feature"][discoveries["kind"] == "effect"]) for name in SIGNAL_FEATURES]
        ),
        "power: validity": _compute_true_fraction(table["evidence"][SIGNAL_FEATURES] != "model"),
        "power: adjusted": _compute_true_fraction(table["evidence"][SIGNAL_FEATURES] == "adjusted"),
        "power: group": group_table["evidence"]["real"] != "model",
    }


def simulate_design(design: Design, run_count: int) -> pd.DataFrame:
    """Return a row of metrics for each of `run_count` runs of `design`."""
    with threadpool_limits(1):
        return pd.DataFrame(
            [
                simulate_null_run(design, run_index) | simulate_signal_run(design, run_index)
                for run_index in range(run_count)
            ],
            dtype=float,
        )


def _compute_true_fraction(flags: Iterable[bool]) -> float:
    flags = list(flags)
    return sum(flags) / max(len(flags), 1)
