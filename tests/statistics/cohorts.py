"""Small cohorts whose Shapley values are known in closed form."""

import numpy as np
import pandas as pd
from scipy.special import expit


def make_cohort(row_count=600, seed=0):
    """Return features, Shapley values and an outcome. The values depend on `noise`; the outcome does not."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(
        {
            "glucose": rng.normal(100, 15, row_count),
            "age": rng.uniform(30, 80, row_count),
            "sodium": rng.normal(140, 3, row_count),
            "sex": rng.choice(["female", "male"], row_count),
            "stage": rng.integers(1, 5, row_count),
            "noise": rng.normal(size=row_count),
        }
    )
    values = pd.DataFrame(
        {
            "glucose": 3 * expit((data["glucose"] - 110) / 2),
            "age": -0.04 * data["age"],
            "sodium": 0.05 * (data["sodium"] - 140) ** 2,
            "sex": 0.9 * (data["sex"] == "male"),
            "stage": 0.7 * (data["stage"] == 4),
            "noise": 0.2 * data["noise"],
        }
    )
    values -= values.mean()
    outcome = values.drop(columns="noise").sum(axis=1) + rng.normal(size=row_count)
    return data, values + rng.normal(0, 0.01, values.shape), outcome.rename("risk")


def make_product_tensor(data, strength=1.0):
    """Return the interaction values of a + b + `strength` · a · b + c, for independent centred features."""
    feature_matrix = data.to_numpy(float)
    tensor = feature_matrix[:, :, None] * np.eye(feature_matrix.shape[1])
    tensor[:, 0, 1] = tensor[:, 1, 0] = strength * feature_matrix[:, 0] * feature_matrix[:, 1] / 2
    return tensor


def make_normal_table(row_count, column_names="abc", seed=0):
    return pd.DataFrame(
        np.random.default_rng(seed).normal(size=(row_count, len(column_names))), columns=list(column_names)
    )


def get_effect_findings(result):
    return result.findings[result.findings["kind"] == "effect"].set_index("feature")


def get_interaction_findings(result):
    return result.findings[result.findings["kind"] == "interaction"]
