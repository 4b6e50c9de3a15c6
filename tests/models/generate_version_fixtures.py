"""Saves small models and their predictions under the installed scikit-learn, for test_sklearn_versions.py.

Run `python -m tests.models.generate_version_fixtures` under each version.
"""

import zipfile
from pathlib import Path

import numpy as np
import sklearn
import skops.io
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import SplineTransformer

from tests.models.cohorts import make_cohort, make_target

FIXTURE_DIRECTORY = Path(__file__).with_name("sklearn_versions")
ROW_COUNT = 20


def save_fixtures():
    table, outcome = make_cohort(with_missing=False)
    forest = RandomForestClassifier(2, max_depth=3, random_state=0)
    splines = make_column_transformer((SplineTransformer(), ["age"]), remainder="passthrough")
    cases = {
        "forest": (forest, "binary"),
        "calibration": (
            CalibratedClassifierCV(make_pipeline(splines, forest), cv=2, ensemble=False),
            "binary",
        ),
    }
    if "multi_class" in LogisticRegression().get_params():
        cases["liblinear"] = (LogisticRegression(solver="liblinear"), "three")
        cases["multinomial"] = (LogisticRegression(multi_class="multinomial"), "binary")
    for name, (estimator, target_type) in cases.items():
        estimator.fit(table, make_target(outcome, target_type))
        path = FIXTURE_DIRECTORY / f"{name}-{sklearn.__version__}.skops"
        skops.io.dump(estimator, path, compression=zipfile.ZIP_DEFLATED)
        np.savetxt(path.with_suffix(".txt"), estimator.predict_proba(table[:ROW_COUNT]), "%.10f")


if __name__ == "__main__":
    save_fixtures()
