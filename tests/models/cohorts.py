"""Small training tables with rounded values, missing values and a categorical column."""

import numpy as np
import pandas as pd

WARDS = ["renal", "cardio", "onco", "ICU", "neuro"]


def make_cohort(*, with_missing=True, with_ward=False, n_rows=300):
    """Return a table of `n_rows` rows and a continuous outcome that depends on every column."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(n_rows, 4)).round(1), columns=["age", "body mass", "sbp", "crp"])
    outcome = table["age"] + table["body mass"] * table["sbp"] + 0.3 * rng.normal(size=n_rows)
    if with_missing:
        table.loc[rng.random(n_rows) < 0.2, "crp"] = np.nan
        table.loc[rng.random(n_rows) < 0.1, "age"] = np.nan
        outcome += table["crp"].isna()
    if with_ward:
        codes = rng.integers(-1 if with_missing else 0, 5, n_rows)
        table.insert(1, "ward", pd.Categorical.from_codes(codes, WARDS))
        outcome += np.array([2, -1, 0, 3, -2, 1])[codes]
    return table, outcome.to_numpy()


def make_target(outcome, target_type):
    return {
        "number": outcome,
        "positive": np.exp(outcome / 3),
        "binary": (outcome > 0.5).astype(int),
        "three": np.digitize(outcome, [-0.5, 0.7]),
        "two outcomes": np.column_stack([outcome, outcome**2]),
    }[target_type]


def make_threshold_rows(model, table):
    """Return `table` plus copies with values at and just below the thresholds, in float64 and float32."""
    rng = np.random.default_rng(1)
    ensemble = model.ensembles[0]
    tables = [table]
    for perturb_threshold in (
        lambda threshold: threshold,
        lambda threshold: np.nextafter(threshold, -np.inf),
        lambda threshold: threshold.astype(np.float32),
        lambda threshold: np.nextafter(threshold.astype(np.float32), np.float32(-np.inf)),
    ):
        table_copy = table.copy()
        for j, name in enumerate(table):
            thresholds = ensemble.threshold[
                (ensemble.feature == j) & (ensemble.category_set < 0) & (abs(ensemble.threshold) < 1e30)
            ]
            if len(thresholds) and table[name].dtype == float:
                table_copy[name] = perturb_threshold(rng.choice(thresholds, len(table))).astype(float)
        tables.append(table_copy)
    return pd.concat(tables, ignore_index=True)


def predict_response(model, table):
    bound_model = model.bind_tables(table)
    return bound_model.compute_response(
        bound_model.predict_margin(bound_model.encode_features(table))
    ).squeeze()


def assert_close(actual, expected, tolerance=1e-5):
    assert np.std(expected) > 1e-3
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
