"""A model is compared with its own library, or a column of predictions, before it is explained."""

import subprocess
import sys
from dataclasses import replace

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost

import shapward
from shapward.client.export_verification import check_export
from shapward.errors import ModelError, OptionError
from shapward.methods.shapley.online import OnlineExplainer
from shapward.methods.shapley.options import ShapleyOptions
from shapward.models import export_model, load_model
from shapward.models.native import NativePrediction, NativePredictor
from shapward.models.verification_sample import MAX_SAMPLE_ROWS, select_sample_indices


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"age": rng.normal(60, 10, 300), "dose": rng.uniform(1, 5, 300)})
    return table.assign(ward=pd.Categorical(rng.choice(["icu", "renal", "surgery"], 300)))


def fit_classifier(table, estimator_class=xgboost.XGBClassifier):
    outcome = (table["age"] / 10 + table["dose"] + 2 * (table.get("ward") == "icu") > 9.5).astype(int)
    return estimator_class(n_estimators=8, max_depth=3, enable_categorical=True, n_jobs=1).fit(table, outcome)


def sum_values(result):
    return (result.values.sum(axis=1) + result.base_value).to_numpy()


def corrupt_trees(model):
    return replace(model, ensembles=tuple(trees._replace(value=-trees.value) for trees in model.ensembles))


class RecalibratedClassifier(xgboost.XGBClassifier):
    def predict_proba(self, X, **options):
        risk = super().predict_proba(X, **options)[:, 1] ** 2
        return np.column_stack([1 - risk, risk])


@pytest.mark.parametrize("columns", [["age", "dose"], ["age", "dose", "ward"]])
@pytest.mark.parametrize("source", ["live", "booster", "json", "ubj", "lightgbm"])
def test_misread_model_is_called_instead(table, columns, source):
    table = table[columns]
    if source == "lightgbm":
        estimator = lightgbm.LGBMClassifier(n_estimators=8, verbose=-1, n_jobs=1).fit(
            table, table["age"] > 60
        )
        expected, model = estimator.predict(table, raw_score=True), load_model(estimator)
    else:
        estimator = fit_classifier(table)
        expected, booster = estimator.predict(table, output_margin=True), estimator.get_booster()
        model = load_model({"live": estimator, "booster": booster}.get(source) or booster.save_raw(source))
    text_table = table.astype({"ward": str} if "ward" in table else {})

    assert not shapward.shapley(model, table[:5], background=text_table[:20]).notes
    result = shapward.shapley(corrupt_trees(model), table[:5], background=table[:20])
    np.testing.assert_allclose(sum_values(result), expected[:5], atol=1e-4)
    assert any("by calling it" in note for note in result.notes)


def test_response_is_called_if_only_the_link_differs(table):
    estimator = fit_classifier(table, RecalibratedClassifier)
    result = shapward.shapley(estimator, table[:5], background=table[:20], output="response")
    np.testing.assert_allclose(sum_values(result), estimator.predict_proba(table[:5])[:, 1], atol=1e-5)


def test_online_explainer_verifies_each_request(table):
    estimator = fit_classifier(table)
    explainer = OnlineExplainer(corrupt_trees(load_model(estimator)), table[:20], ShapleyOptions())
    for i in range(2):
        (explanation,) = explainer.explain_records(table[i : i + 1].to_dict("records"))["explanations"]
        expected = estimator.predict(table[i : i + 1], output_margin=True)[0]
        assert explanation["base_value"] + sum(explanation["values"].values()) == pytest.approx(
            expected, 1e-4
        )


def test_refuses_if_the_encoding_changes_the_prediction():
    def count_nones(rows):
        return np.array([float(value is None) for value in rows.iloc[:, 0]])

    predictor = NativePredictor("the library", lambda rows: NativePrediction(2 + count_nones(rows)))
    model = replace(
        load_model(lambda rows: np.full(len(rows), 2.0), features=["ward"]), native_predictor=predictor
    )
    table = pd.DataFrame({"ward": pd.Series(["icu", np.nan] * 200 + ["renal", None, "icu"], dtype=object)})
    with pytest.raises(ModelError, match=r"disagrees with the library.*row 402"):
        shapward.shapley(model, table)


def test_sample_is_bounded_and_has_each_category_and_missing_pattern(table):
    model = load_model(fit_classifier(table))
    large_table = table[table["ward"] != "renal"].sample(
        9000, replace=True, random_state=0, ignore_index=True
    )
    large_table.loc[1234, "ward"] = "renal"
    large_table.loc[[11, 4321], "age"] = large_table.loc[[13, 4321], "dose"] = np.nan
    indices = select_sample_indices(model, large_table, model.encode_features(large_table))
    assert {11, 13, 1234, 4321} <= set(indices)
    assert len(indices) <= MAX_SAMPLE_ROWS


@pytest.mark.parametrize("decimals", [3, 12])
def test_prediction_column_verifies_a_file(table, decimals):
    estimator = lightgbm.LGBMClassifier(n_estimators=8, verbose=-1, n_jobs=1).fit(table, table["age"] > 60)
    model = load_model(estimator.booster_.model_to_string().encode(), prediction_column="risk")
    probabilities = estimator.predict_proba(table).round(decimals)

    assert list(shapward.shapley(model, table.assign(risk=probabilities[:, 1])).values) == list(table)
    with pytest.raises(ModelError, match="prediction_column='risk'"):
        shapward.shapley(model, table.assign(risk=probabilities[:, 0]))
    with pytest.raises(OptionError, match="prediction_column='risk' is absent"):
        shapward.shapley(model, table)


def test_export_is_verified_against_the_model_in_memory(table):
    estimator = fit_classifier(table)
    check_export(estimator, export_model(estimator), {}, table)
    estimator = fit_classifier(table, RecalibratedClassifier)
    with pytest.raises(ModelError, match="exported model differs"):
        check_export(estimator, export_model(estimator), {}, table)


@pytest.mark.parametrize(
    ("field", "corrupt_field", "is_verified"),
    [
        (b'"parents":[2147483647,0', b'"parents":[2147483647,99', True),
        (b'"split_type":[0', b'"split_type":[99', True),
        (b'"size_leaf_vector":"1"', b'"size_leaf_vector":"-1"', False),
        (b'"num_trees":"8"', b'"num_trees":"2147483647"', False),
        (b'"attributes":{}', b'"attributes":{"best_iteration":"2147483647"}', False),
    ],
)
def test_inconsistent_index_does_not_reach_the_library(table, field, corrupt_field, is_verified):
    table = table[["age", "dose"]]
    estimator = fit_classifier(table)
    content = bytes(estimator.get_booster().save_raw("json"))
    assert field in content
    model = load_model(content.replace(field, corrupt_field, 1))
    assert (model.native_predictor is not None) == is_verified
    result = shapward.shapley(model, table[:5], background=table[:20])
    np.testing.assert_allclose(
        sum_values(result), estimator.predict(table[:5], output_margin=True), atol=1e-5
    )
    assert not result.notes


def test_file_with_categories_is_verified_without_importing_xgboost(table, tmp_path):
    fit_classifier(table).save_model(tmp_path / "model.json")
    table.to_csv(tmp_path / "table.csv", index=False)
    script = (
        "import sys, shapward; result = shapward.shapley('model.json', 'table.csv', background='table.csv'); "
        "assert not result.notes and 'xgboost' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
