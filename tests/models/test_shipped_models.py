"""Compound models, in memory and exported, against the predictions of their own libraries."""

import io
import subprocess
import sys
import zipfile

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import skops.io
import xgboost as xgb
from scipy import stats
from skl2onnx import to_onnx
from sklearn import ensemble, feature_selection, model_selection, preprocessing
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.experimental import enable_halving_search_cv, enable_iterative_imputer  # noqa: F401
from sklearn.frozen import FrozenEstimator
from sklearn.impute import IterativeImputer, SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge, TweedieRegressor
from sklearn.metrics import make_scorer
from sklearn.pipeline import make_pipeline

from shapward import ModelError, TableError, load_model, read_table, shapley
from shapward.models import export_model
from tests.models.cohorts import assert_close, make_cohort, make_target
from tests.models.test_sklearn import SMALL_ENSEMBLE_PARAMS, predict_with_sklearn


def make_xgboost(**parameters):
    return xgb.XGBClassifier(n_estimators=5, n_jobs=1, **parameters)


def make_lightgbm():
    return lgb.LGBMClassifier(n_estimators=5, min_child_samples=5, n_jobs=1, verbose=-1)


def make_forest():
    return ensemble.RandomForestClassifier(max_depth=4, **SMALL_ENSEMBLE_PARAMS)


def make_encoder(**options):
    return make_column_transformer(
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), make_column_selector("ward")),
        remainder=SimpleImputer(add_indicator=True),
        **options,
    )


def make_category_passthrough():
    scaler = (preprocessing.StandardScaler(), ["age"])
    return make_column_transformer(scaler, remainder="passthrough").set_output(transform="pandas")


def assert_explains(estimator, table, expected):
    """Assert that the values of `estimator`, in memory and exported, sum to `expected` without a fallback."""
    for model in (estimator, export_model(estimator).content):
        result = shapley(model, table[:12], background=table[:4], output="response", threads=1)
        assert not [note for note in result.notes if "disagrees" in note or "not verified" in note]
        values = result.values
        totals = values.T.groupby(level=0).sum().T if values.columns.nlevels > 1 else values.sum(axis=1)
        assert_close(totals.to_numpy() + np.asarray(result.base_value), expected[:12])


CATEGORY_CASES = {
    "xgboost pipeline": ("binary", make_pipeline(make_encoder(), make_xgboost())),
    "sparse xgboost pipeline": ("three", make_pipeline(make_encoder(sparse_threshold=1), make_xgboost())),
    "lightgbm pipeline": ("three", make_pipeline(make_encoder(), make_lightgbm())),
    "lightgbm regressor": (
        "positive",
        make_pipeline(make_encoder(), lgb.LGBMRegressor(objective="poisson", n_estimators=5, verbose=-1)),
    ),
    "calibrated lightgbm": ("binary", CalibratedClassifierCV(make_lightgbm(), cv=2)),
    "calibrated xgboost": ("three", CalibratedClassifierCV(make_xgboost(enable_categorical=True), cv=2)),
    "calibrated passthrough": (
        "binary",
        CalibratedClassifierCV(make_pipeline(make_category_passthrough(), make_lightgbm()), cv=2),
    ),
    "calibrated pipeline": (
        "binary",
        CalibratedClassifierCV(make_pipeline(make_encoder(), make_xgboost()), method="isotonic", cv=2),
    ),
    "stacked boosters": (
        "binary",
        ensemble.StackingClassifier(
            [("a", make_lightgbm()), ("b", make_xgboost(enable_categorical=True))], cv=2
        ),
    ),
    "tuned threshold": ("binary", model_selection.TunedThresholdClassifierCV(make_lightgbm(), cv=2)),
    "fixed threshold": (
        "binary",
        model_selection.FixedThresholdClassifier(make_pipeline(make_encoder(), make_forest()), threshold=0.2),
    ),
    "iterative imputer": (
        "number",
        make_pipeline(make_encoder().set_params(remainder=IterativeImputer(max_iter=2, tol=1)), Ridge()),
    ),
}


@pytest.mark.parametrize("case", CATEGORY_CASES)
def test_compound_model_explains_table_read_from_csv(case, tmp_path):
    target_type, estimator = CATEGORY_CASES[case]
    table, outcome = make_cohort(with_ward=True)
    estimator.fit(table, make_target(outcome, target_type))
    table.to_csv(tmp_path / "cohort.csv", index=False)
    assert_explains(estimator, read_table(tmp_path / "cohort.csv"), predict_with_sklearn(estimator, table))


def test_calibrated_booster_with_numeric_categories_accepts_integer_column():
    table, outcome = make_cohort(with_missing=False, with_ward=True)
    table["ward"] = table["ward"].cat.rename_categories([50, 10, 40, 20, 30])
    estimator = CalibratedClassifierCV(make_lightgbm(), cv=2).fit(table, np.where(outcome > 0, "y", "n"))
    assert_explains(estimator, table.astype({"ward": int}), estimator.predict_proba(table)[:, 1])


NUMERIC_CASES = {
    "splines": ("binary", make_pipeline(preprocessing.SplineTransformer(), LogisticRegression())),
    "selectors": (
        "binary",
        make_pipeline(
            feature_selection.SelectKBest(feature_selection.mutual_info_classif, k="all"),
            feature_selection.RFE(LogisticRegression(), n_features_to_select=3),
            feature_selection.SelectFromModel(make_xgboost(), threshold="median"),
            feature_selection.SelectFromModel(make_lightgbm(), threshold="median"),
            LogisticRegression(),
        ),
    ),
    "tweedie": ("positive", TweedieRegressor(power=1.5)),
    "tweedie identity": ("number", make_pipeline(preprocessing.StandardScaler(), TweedieRegressor(power=0))),
    "nested random search": (
        "binary",
        make_pipeline(
            preprocessing.StandardScaler(),
            model_selection.RandomizedSearchCV(
                make_xgboost(),
                {"max_depth": stats.randint(2, 4)},
                n_iter=2,
                cv=model_selection.ShuffleSplit(1, random_state=0),
                scoring=make_scorer(lambda actual, predicted: np.mean(actual == predicted)),
            ),
        ),
    ),
    "calibrated halving search": (
        "binary",
        CalibratedClassifierCV(
            model_selection.HalvingGridSearchCV(LogisticRegression(), {"C": [1, 2]}, cv=2), cv=2
        ),
    ),
    "tuned forest": ("binary", model_selection.TunedThresholdClassifierCV(make_forest(), cv=2)),
    "sentinel": ("binary", make_pipeline(preprocessing.Binarizer(), make_xgboost(missing=0))),
}


@pytest.mark.parametrize("case", NUMERIC_CASES)
def test_numeric_compound_model_matches_library(case):
    target_type, estimator = NUMERIC_CASES[case]
    table, outcome = make_cohort(with_missing=False)
    estimator.fit(table, make_target(outcome, target_type))
    assert_explains(estimator, table, predict_with_sklearn(estimator, table))


def test_imblearn_models_are_exported_without_training_rows():
    imblearn = pytest.importorskip("imblearn", reason="imbalanced-learn excludes scikit-learn 1.10")
    table, outcome = make_cohort(with_missing=False)
    pipeline = imblearn.pipeline.make_pipeline(
        preprocessing.StandardScaler(), imblearn.over_sampling.SMOTE(random_state=0), make_xgboost()
    )
    forest = imblearn.ensemble.BalancedRandomForestClassifier(**SMALL_ENSEMBLE_PARAMS)
    bagging = imblearn.ensemble.EasyEnsembleClassifier(n_estimators=2, estimator=make_forest())
    for estimator in (CalibratedClassifierCV(pipeline, cv=2), forest, bagging, pipeline):
        estimator.fit(table, make_target(outcome, "binary"))
        assert_explains(estimator, table, estimator.predict_proba(table)[:, 1])
    with zipfile.ZipFile(io.BytesIO(export_model(pipeline).content)) as archive:
        assert b"_fit_X" not in archive.read("schema.json")
        arrays = [np.load(archive.open(name)) for name in archive.namelist() if name.endswith(".npy")]
    assert max(array.size for array in arrays) <= table.shape[1]


def test_exported_booster_loads_without_lightgbm(tmp_path):
    table, outcome = make_cohort(with_ward=True)
    booster = FrozenEstimator(make_lightgbm().fit(table, outcome > 0))
    estimator = CalibratedClassifierCV(booster).fit(table, outcome > 0)
    (tmp_path / "model.skops").write_bytes(export_model(estimator).content)
    table.to_csv(tmp_path / "cohort.csv", index=False)
    script = (
        "import sys; sys.modules['lightgbm'] = None; import shapward; "
        "print(*shapward.load_model('model.skops').predict('cohort.csv'))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert_close(np.array(output.split(), float), estimator.predict_proba(table)[:, 1])


def test_pipeline_saved_by_skops_directly_loads():
    table, outcome = make_cohort(with_ward=True)
    pipeline = make_pipeline(make_encoder(), make_lightgbm())
    search = model_selection.GridSearchCV(pipeline, {"lgbmclassifier__num_leaves": [4]}, cv=2)
    search.fit(table, outcome > 0)
    assert_close(
        load_model(skops.io.dumps(search)).predict(table),
        search.best_estimator_.predict(table, raw_score=True),
    )


def test_rejects_export_of_user_code():
    table, outcome = make_cohort(with_missing=False)
    pipeline = make_pipeline(preprocessing.FunctionTransformer(pd.DataFrame.abs), make_xgboost())
    with pytest.raises(ModelError, match="not trusted"):
        export_model(pipeline.fit(table, outcome > 0))


@pytest.mark.parametrize("target_type", ["binary", "three"])
def test_exported_isotonic_calibration_keeps_xgboost_float32_rounding(target_type):
    table, outcome = make_cohort(with_ward=True, n_rows=8000)
    target = make_target(outcome + np.random.default_rng(1).normal(size=len(table)), target_type)
    booster = xgb.XGBClassifier(n_estimators=30, max_depth=4, enable_categorical=True, n_jobs=1)
    estimator = CalibratedClassifierCV(booster, method="isotonic", cv=2).fit(table, target)
    expected = estimator.predict_proba(table)
    actual = load_model(export_model(estimator).content).predict(table)
    np.testing.assert_allclose(actual, expected[:, 1] if target_type == "binary" else expected, atol=1e-6)


@pytest.mark.parametrize("model_type", ["imputer", "onnx", "calibrated xgboost"])
def test_sentinel_of_a_step_is_a_missing_value(model_type):
    table, outcome = make_cohort()
    coded_table = table.fillna(-999)
    estimator = (
        CalibratedClassifierCV(make_xgboost(missing=-999), cv=2)
        if model_type == "calibrated xgboost"
        else make_pipeline(SimpleImputer(missing_values=-999.0), LogisticRegression())
    ).fit(coded_table, outcome > 0)
    source = to_onnx(estimator, coded_table.to_numpy(np.float32)) if model_type == "onnx" else estimator
    for model in (load_model(source), load_model(export_model(source).content)):
        for data in (coded_table, table):
            result = shapley(model, data[:30], background=data[:3], output="response")
            assert not any("librar" in note or "verified" in note for note in result.notes)
            assert_close(
                result.values.sum(axis=1) + result.base_value, estimator.predict_proba(coded_table[:30])[:, 1]
            )
            np.testing.assert_array_equal(model.bind_tables(data).encode_features(data), table)
        with pytest.raises(TableError, match="-9999"):
            model.predict(table.fillna(-9999))


@pytest.mark.parametrize("is_array", [False, True])
def test_pipeline_rounds_float32_input_as_in_training(is_array):
    table, outcome = make_cohort(with_missing=False)
    table = table.astype(np.float32)
    table = table.to_numpy() if is_array else table.assign(sbp=(10 * table["sbp"]).astype(np.int16))
    estimator = make_pipeline(preprocessing.StandardScaler(), xgb.XGBRegressor(n_estimators=20, n_jobs=1))
    assert_close(load_model(estimator.fit(table, outcome)).predict(table), estimator.predict(table))
