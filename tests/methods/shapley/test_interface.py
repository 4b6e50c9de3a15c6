"""Tests of the public interface of `shapley`: labels, saved files and input validation."""

import csv

import numpy as np
import pandas as pd
import pytest
import xgboost

import shapward
from shapward.models.base import LinearModel
from tests.methods.shapley.oracles import make_correlated_table

TABLE = (
    make_correlated_table(0, 120, 4)
    .assign(site=["a", "b", None] * 40)
    .set_axis([f"p{i}" for i in range(120)])
)
FEATURES = TABLE.iloc[:, :4]


@pytest.fixture(scope="module")
def model():
    return xgboost.XGBRegressor(n_estimators=10, n_jobs=1).fit(FEATURES, FEATURES.prod(axis=1))


@pytest.fixture(scope="module")
def classifier():
    return xgboost.XGBClassifier(n_estimators=5, n_jobs=1).fit(
        FEATURES, pd.qcut(FEATURES["x0"], 3, labels=False)
    )


@pytest.mark.parametrize("method", ["marginal", "conditional", "tree-path", "kernel"])
def test_values_are_invariant_to_column_order(model, method):
    original_values, reversed_values = (
        shapward.shapley(model, input_table, method=method).values
        for input_table in (TABLE, TABLE.iloc[:, ::-1])
    )
    pd.testing.assert_frame_equal(original_values, reversed_values, check_exact=True)
    assert original_values.index.equals(TABLE.index)


def test_groups_accept_index_string_and_numpy_integer(model):
    result = shapward.shapley(model, TABLE, groups={"pair": TABLE.columns[:2], "one": "x2"})
    assert result.groups == {"pair": ["x0", "x1"], "one": ["x2"], "x3": ["x3"]}
    assert len(shapward.shapley(model, TABLE, groups=np.int64(2)).groups) == 2


def test_multiclass_result_has_one_table_per_class(classifier):
    all_classes_result, single_class_result = (
        shapward.shapley(classifier, TABLE, output_index=output_index) for output_index in (None, 1)
    )
    pd.testing.assert_frame_equal(
        all_classes_result.values["1"], single_class_result.values, check_names=False
    )
    margins = classifier.predict(FEATURES, output_margin=True)
    explanation = all_classes_result.to_shap()
    np.testing.assert_allclose(explanation.values.sum(1) + explanation.base_values, margins, atol=1e-5)


@pytest.mark.parametrize("fixture_name", ["model", "classifier"])
def test_result_round_trips_through_save_and_load(request, fixture_name, tmp_path):
    result = shapward.shapley(
        request.getfixturevalue(fixture_name), TABLE, method="conditional", groups=2, by="site"
    )
    result.save(tmp_path)
    loaded_result = shapward.load_result(tmp_path)
    for attribute_name in ("values", "errors", "features", "ranking", "dendrogram"):
        pd.testing.assert_frame_equal(
            getattr(loaded_result, attribute_name), getattr(result, attribute_name), check_names=False
        )
    assert loaded_result.summary() == result.summary()
    assert set(loaded_result.ranking["subgroup"]) == {"(all)", "a", "b", "(missing)"}


def test_csv_escapes_formulas_in_names_and_ids(tmp_path):
    model = LinearModel(
        features=("=1+1", "row"),
        objective="sum",
        task="regression",
        slopes=np.ones((2, 1)),
        intercepts=np.zeros(1),
    )
    table = pd.DataFrame({"=1+1": [1.0, -2.0], "row": [0.0, 4.0]}, index=["@SUM(A1)", "-7"])
    shapward.shapley(model, table).save(tmp_path)
    assert list(csv.reader((tmp_path / "values.csv").read_text().splitlines())) == [
        ["row_id", "'=1+1", "row"],
        ["'@SUM(A1)", "1.5", "-2"],
        ["-7", "-1.5", "2"],
    ]
    assert list(shapward.load_result(tmp_path).values) == ["=1+1", "row"]


@pytest.mark.parametrize(
    ("overrides", "message_pattern"),
    [
        ({"data": TABLE.drop(columns="x2")}, "x2"),
        ({"background": TABLE.assign(x1=["high", *range(119)])}, "background.*x1.*high"),
        ({"data": TABLE[:0]}, "empty"),
        ({"groups": {"a": ["x0", "x1"], "b": ["x1"]}}, "overlap.*x1"),
        ({"groups": {"a": ["weight"]}}, "weight"),
        ({"tolerence": 0.1}, "tolerence"),
        ({"approach": "gaussian"}, "requires method='conditional'"),
        ({"method": "conditional", "background": TABLE[:3]}, "3 row"),
        ({"output_index": 1}, "1 output"),
        ({"by": "sex"}, "sex"),
    ],
)
def test_rejects_invalid_input_with_specific_message(model, overrides, message_pattern):
    with pytest.raises(shapward.ShapwardError, match=message_pattern):
        shapward.shapley(model, **{"data": TABLE, **overrides})


def test_binary_classifier_explains_positive_class():
    model = xgboost.XGBClassifier(n_estimators=3, n_jobs=1).fit(FEATURES, FEATURES["x0"] > 0)
    assert shapward.shapley(model, TABLE, output_index=1).values.equals(shapward.shapley(model, TABLE).values)
    with pytest.raises(shapward.OptionError, match="class 1 only"):
        shapward.shapley(model, TABLE, output_index=0)


def test_multilabel_classifier_has_one_table_per_label():
    model = xgboost.XGBClassifier(n_estimators=3, n_jobs=1).fit(FEATURES, FEATURES.iloc[:, :3] > 0)
    assert list(shapward.shapley(model, TABLE).base_value.index) == ["0", "1", "2"]


def test_groups_accept_model_feature_names_in_different_case(model):
    result = shapward.shapley(model, TABLE.rename(columns=str.upper), groups={"both": ["x0", "x1"]})
    assert result.groups["both"] == ["X0", "X1"]


def test_callable_excludes_repeated_id_column_and_lists_features():
    table = FEATURES[["x0", "x1"]].assign(patient_id=np.arange(120) // 2)
    result = shapward.shapley(lambda input_table: input_table["x0"], table[:40], background=table)
    assert list(result.values) == ["x0", "x1"]
    assert "'x0', 'x1'." in result.notes[0]
