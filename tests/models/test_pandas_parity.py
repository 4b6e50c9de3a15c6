"""Tests that a model trained on a file read by pandas gives equal predictions with `read_table`."""

import numpy as np
import pandas as pd
import pyreadstat
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from skl2onnx import to_onnx
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.ensemble import VotingRegressor
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from xgboost import XGBRegressor

from shapward import load_model, read_table
from shapward.models.loading import export_model
from tests.models.cohorts import assert_close

RNG = np.random.default_rng(0)
CODED_TABLE = pd.DataFrame(
    {"ecog": RNG.integers(1, 4, 120), "pain": RNG.integers(3, size=120), "age": RNG.random(120)}
)
VALUE_LABELS = {"ecog": {1: "0", 2: "1", 3: "2"}, "pain": {0: "None", 1: "mild", 2: "severe"}}
OUTCOME = (CODED_TABLE["ecog"] == 2) + 2 * (CODED_TABLE["pain"] == 0) + CODED_TABLE["age"]


def make_one_hot_pipeline(final_step):
    encoder = OneHotEncoder(handle_unknown="ignore")
    return make_pipeline(
        make_column_transformer((encoder, ["ecog", "pain"]), remainder="passthrough"), final_step
    )


@pytest.fixture(params=["csv", "sav", "dta"])
def saved_table(request, tmp_path):
    path = tmp_path / f"cohort.{request.param}"
    if request.param == "csv":
        CODED_TABLE.assign(pain=CODED_TABLE["pain"].map(VALUE_LABELS["pain"])).to_csv(path, index=False)
        return path, pd.read_csv(path).astype({"ecog": "category", "pain": "category"})
    if request.param == "sav":
        pyreadstat.write_sav(CODED_TABLE, str(path), variable_value_labels=VALUE_LABELS)
        return path, pd.read_spss(path)
    CODED_TABLE.to_stata(path, write_index=False, value_labels=VALUE_LABELS)
    return path, pd.read_stata(path)


@pytest.mark.parametrize(
    "estimator",
    [
        XGBRegressor(n_estimators=5, enable_categorical=True, n_jobs=1),
        LGBMRegressor(n_estimators=5, n_jobs=1, verbose=-1),
        make_one_hot_pipeline(Ridge()),
        make_pipeline(
            FunctionTransformer(lambda table: table.assign(age=table["age"] ** 2)),
            make_one_hot_pipeline(Ridge()),
        ),
        VotingRegressor([("a", make_one_hot_pipeline(Ridge())), ("b", make_one_hot_pipeline(Ridge(9)))]),
        TransformedTargetRegressor(make_one_hot_pipeline(Ridge())),
    ],
)
def test_numeric_and_missing_like_labels_match_pandas(saved_table, estimator):
    path, table = saved_table
    assert_close(load_model(estimator.fit(table, OUTCOME)).predict(path), estimator.predict(table))


def test_calibrated_pipeline_and_bound_method_match_pandas(saved_table):
    path, table = saved_table
    classifier = CalibratedClassifierCV(make_one_hot_pipeline(RidgeClassifier()), cv=2).fit(
        table, OUTCOME > 1
    )
    for source in (classifier, classifier.predict_proba):
        model = load_model(source)
        assert_close(model.predict(path), classifier.predict_proba(table)[:, 1])
        assert list(model.categories) == ["ecog", "pain"]


def test_exported_lightgbm_classifier_preserves_class_labels():
    classifier = LGBMClassifier(n_estimators=2, n_jobs=1, verbose=-1).fit(CODED_TABLE, CODED_TABLE["ecog"])
    assert load_model(export_model(classifier).content).classes == (1, 2, 3)


def test_reads_categories_from_onnx_encoder(tmp_path):
    pyreadstat.write_sav(
        CODED_TABLE, str(tmp_path / "a.sav"), variable_value_labels={"pain": VALUE_LABELS["pain"]}
    )
    table = CODED_TABLE.assign(pain=CODED_TABLE["pain"].map(VALUE_LABELS["pain"])).astype(
        {"pain": object, "age": np.float32}
    )
    pipeline = make_one_hot_pipeline(Ridge()).fit(table, OUTCOME)
    model = load_model(to_onnx(pipeline, table[:1]))
    assert model.categories == {"ecog": (1, 2, 3), "pain": ("None", "mild", "severe")}
    assert_close(
        model.predict(read_table(tmp_path / "a.sav").assign(ecog=[9, *CODED_TABLE["ecog"][1:]])),
        pipeline.predict(table.assign(ecog=[9, *CODED_TABLE["ecog"][1:]])),
    )
