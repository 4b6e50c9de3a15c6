"""Missing codes apply to later tables, and the synchronous explainer rejects extrapolation."""

import numpy as np
import pandas as pd
import pyreadstat
import pytest
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import shapward
from shapward.methods.shapley.online import OnlineExplainer
from shapward.methods.shapley.options import ShapleyOptions
from shapward.tables import load_table, write_frame

ROW = {"gcs": 14, "glucose": 100, "height": 1.7, "male": 1, "unit": "ICU"}
MISSING_CODES = {"gcs": [-1], "unit": ["unknown"]}


@pytest.fixture(scope="module")
def raw_table():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "gcs": rng.choice([-1, *range(3, 16)], 300),
            "glucose": rng.lognormal(4.7, 0.35, 300),
            "height": rng.normal(1.7, 0.1, 300),
            "male": rng.integers(0, 2, 300),
            "unit": rng.choice(["ICU", "renal", "unknown"], 300),
        }
    )
    return table.assign(risk=3 * table["gcs"].between(3, 6) + rng.normal(size=300))


@pytest.fixture(scope="module")
def table(raw_table):
    return shapward.read_table(raw_table, missing_codes=MISSING_CODES)


@pytest.fixture(scope="module")
def trained_model(table):
    return shapward.train(table, "risk", n_estimators=20, max_depth=3, folds=3, threads=1).model


def explain_row(model, background, row, **keywords):
    options = ShapleyOptions.parse({"method": "tree-path"} if background is None else {})
    return OnlineExplainer(shapward.load_model(model), background, options).explain_records([row], **keywords)


def test_trained_model_applies_its_missing_codes(raw_table, table, trained_model):
    np.testing.assert_array_equal(trained_model.predict(raw_table), trained_model.predict(table))
    expected = explain_row(trained_model, None, ROW | {"gcs": None, "unit": None})
    assert explain_row(trained_model, None, ROW | {"gcs": -1, "unit": "unknown"}) == expected
    assert explain_row(trained_model, None, ROW | {"gcs": 3, "unit": None}) != expected


def test_stored_background_applies_its_missing_codes(raw_table, table, tmp_path):
    features = ["gcs", "glucose"]
    model = xgboost.XGBRegressor(n_estimators=5, n_jobs=1).fit(table[features], table["risk"])
    write_frame(table, tmp_path / "table.parquet")
    background = load_table(tmp_path / "table.parquet")
    (explanation,) = explain_row(model, background, {"GCS": -1, "glucose": 100})["explanations"]
    assert explanation["margin"] == pytest.approx(model.predict([[np.nan, 100]])[0], abs=1e-5)
    expected = shapward.shapley(model, table, background=table).values
    for data, reference in ((raw_table, background), (background, raw_table)):
        pd.testing.assert_frame_equal(shapward.shapley(model, data, background=reference).values, expected)


def test_codes_declared_in_an_spss_background_apply(raw_table, table, tmp_path):
    model = xgboost.XGBRegressor(n_estimators=5, n_jobs=1).fit(table[["gcs"]], table["risk"])
    pyreadstat.write_sav(raw_table, str(tmp_path / "table.sav"), missing_ranges={"gcs": [-1]})
    (explanation,) = explain_row(model, shapward.read_table(tmp_path / "table.sav"), {"gcs": -1})[
        "explanations"
    ]
    assert explanation["margin"] == pytest.approx(model.predict([[np.nan]])[0], abs=1e-5)


def test_codes_of_a_recomputed_column_do_not_apply(table):
    background = table.assign(gcs=np.sign(table["gcs"].fillna(9) - 9))
    model = LinearRegression().fit(background[["gcs"]], background["risk"])
    (explanation,) = explain_row(model, background, {"gcs": -1})["explanations"]
    assert explanation["margin"] == pytest.approx(model.intercept_ - model.coef_[0])


@pytest.mark.parametrize(
    "change",
    [{"glucose": 5.5}, {"glucose": 0}, {"height": 170}, {"gcs": -3}, {"male": 2}, {"unit": "burns"}],
    ids=str,
)
def test_extrapolation_is_rejected_unless_allowed(table, trained_model, change):
    (name,) = change
    with pytest.raises(shapward.TableError, match=f"'{name}'.*allow_extrapolation"):
        explain_row(trained_model, table, ROW | change)
    notes = explain_row(trained_model, table, ROW | change, allow_extrapolation=True)["notes"]
    assert any(f"'{name}' is" in note for note in notes)


@pytest.mark.parametrize(
    "change", [{"glucose": 450}, {"glucose": 25}, {"height": 2.2}, {"unit": "icu"}], ids=str
)
def test_extreme_patient_is_accepted(table, trained_model, change):
    assert explain_row(trained_model, table, ROW | change)["notes"] == []


def test_confounder_is_checked_before_adjustment(table):
    result = shapward.train(
        table, "risk", confounders=["height"], n_estimators=3, max_depth=3, folds=3, threads=1
    )
    assert explain_row(result.model, table, ROW)["explanations"]
    with pytest.raises(shapward.TableError, match=r"^'height' is 170"):
        explain_row(result.model, table, ROW | {"height": 170})


def test_pipeline_rejects_a_category_that_its_encoder_would_ignore(raw_table):
    encoder = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["unit"]), remainder="passthrough"
    )
    model = make_pipeline(encoder, LinearRegression()).fit(raw_table[["glucose", "unit"]], raw_table["risk"])
    with pytest.raises(shapward.TableError, match="'burns'"):
        explain_row(model, raw_table, ROW | {"unit": "burns"})


def test_feature_order_never_comes_from_keys(table):
    model = xgboost.XGBRegressor(n_estimators=5, n_jobs=1).fit(
        table[["gcs", "glucose"]].to_numpy(), table["risk"]
    )
    with pytest.raises(shapward.TableError, match="features="):
        explain_row(model, None, {"glucose": 100, "gcs": 4})
    for row in ({"f1": 100, "f0": 4}, {"1": 100, "0": 4}):
        (explanation,) = explain_row(model, None, row)["explanations"]
        assert explanation["margin"] == pytest.approx(model.predict([[4, 100]])[0], abs=1e-5)
