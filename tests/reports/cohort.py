import numpy as np
import pandas as pd

GRADE_COLUMN, OUTCOME_COLUMN, RARE_CATEGORY = "Стадия", "<i>score</i>", "rare-disease"
SCRIPT_TAG_NAME = "</script><script>x()"
FEATURE_NAMES = [
    SCRIPT_TAG_NAME,
    "$x$ #panic()",
    'a/b\\c & "d"',
    "β-амилоид",
    "=SUM(A1)",
    "_*lead*",
    GRADE_COLUMN,
]


def generate_cohort(row_count=400):
    rng = np.random.default_rng(0)
    numeric_features = rng.normal(size=(row_count, len(FEATURE_NAMES) - 1))
    grade_values = rng.choice(["<b>low", "$mid$", "высокая"], row_count).astype(object)
    grade_values[:3] = RARE_CATEGORY
    table = pd.DataFrame(numeric_features, columns=FEATURE_NAMES[:-1]).assign(
        **{GRADE_COLUMN: pd.Categorical(grade_values)}
    )
    signal = (
        numeric_features @ [2, 1.5, 1, 1, 0.8, 0.8]
        + 2 * numeric_features[:, 0] * (numeric_features[:, 1] > 0)
        + 1.5 * table[GRADE_COLUMN].cat.codes
    )
    table[OUTCOME_COLUMN] = signal + rng.normal(size=row_count)
    table.insert(0, "patient_id", [f"PAT-{i:04}" for i in range(row_count)])
    table.attrs["id_column"] = "patient_id"
    return table
