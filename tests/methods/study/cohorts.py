"""Small tables with known effects."""

import numpy as np
import pandas as pd

FAST_OPTIONS = {"max_depth": 3, "learning_rate": 0.3, "n_estimators": 60, "early_stopping_rounds": 8}


def make_cohort_table(row_count=400, seed=0):
    """Return a table in which `stay` depends on `age`, `weight * pulse` and `habit`, but not on `salt`."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(row_count, 4)).round(4), columns=["age", "weight", "pulse", "salt"])
    table["habit"] = rng.choice(["never", "former", "smoker"], row_count)
    signal = 2 * table.age + 1.5 * (table.weight + 2) * (table.pulse + 2) / 2 + 2 * (table.habit == "smoker")
    table["stay"] = (signal + rng.normal(size=row_count)).round(3)
    table.insert(0, "patient_id", [f"P{row_index:04}" for row_index in range(row_count)])
    table.attrs["id_column"] = "patient_id"
    return table


def get_warning_kinds(result):
    return [warning.kind for warning in result.cautions]


def get_exclusion_reasons(result):
    return dict(result.left_out.itertuples(index=False))
