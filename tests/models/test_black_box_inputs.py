"""The names, missing markers and outputs of models that are called."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from sklearn import ensemble, linear_model, svm, tree
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from shapward import load_model, shapley
from shapward.models.base import LinearModel
from tests.models.cohorts import assert_close, make_cohort, make_target, predict_response
from tests.models.test_shipped_models import assert_explains


def make_ward_table(wards):
    return pd.DataFrame({"ward": pd.Series(wards * 12, dtype=object), "age": np.arange(12.0 * len(wards))})


def fit_ward_pipeline(table, *steps):
    encoder = make_pipeline(*steps, OneHotEncoder(handle_unknown="ignore"))
    transformer = make_column_transformer((encoder, ["ward"]), remainder="passthrough")
    outcome = pd.factorize(table["ward"].map(repr))[0] ** 2
    return make_pipeline(transformer, linear_model.Ridge()).fit(table, outcome)


@pytest.mark.parametrize("steps", [[], [SimpleImputer(strategy="constant")]], ids=["encoder", "imputer"])
@pytest.mark.parametrize("markers", [[None], [np.nan], [None, np.nan]], ids=str)
def test_pipeline_receives_missing_markers_as_given(markers, steps):
    table = make_ward_table(["renal", *markers, "cardiac"])
    pipeline = fit_ward_pipeline(table, *steps)
    assert_explains(pipeline, table, pipeline.predict(table))
    assert_close(load_model(lambda rows: pipeline.predict(rows)).predict(table), pipeline.predict(table))


def test_pipeline_fitted_on_none_receives_none_for_empty_cells():
    table = make_ward_table(["renal", None, "cardiac"])
    pipeline = fit_ward_pipeline(table)
    assert_explains(pipeline, make_ward_table(["renal", np.nan, "cardiac"]), pipeline.predict(table))


@pytest.mark.parametrize("has_constant", [False, True])
def test_statsmodels_design_is_matched_by_name(has_constant):
    table, outcome = make_cohort(with_missing=False)
    design = sm.add_constant(table) if has_constant else table
    results = sm.Logit(outcome > 0, design).fit(disp=0)
    for source in (results, results.predict):
        assert_close(
            load_model(source).predict(table.iloc[:, ::-1].assign(y=outcome)), results.predict(design)
        )


def test_statsmodels_formula_features_are_its_variables():
    table, outcome = make_cohort(with_missing=False, with_ward=True)
    table = table.assign(site=np.arange(len(table)) % 3, y=outcome, a=1.0)
    results = smf.ols("y ~ np.exp(age) + Q('body mass') * ward + C(site)", table).fit()
    model = load_model(results)
    assert model.features == ("age", "ward", "body mass", "site")
    assert set(model.categories) == {"ward", "site"}
    assert_close(model.predict(table.iloc[:, ::-1].astype({"ward": str})), results.predict(table))


@pytest.mark.parametrize(("names", "expected"), [(["b", "a"], [2, 4]), (["f0", "f1"], [1, 3])])
def test_stored_names_are_used_unless_placeholders(names, expected):
    class FirstColumn:
        feature_names = names

        def predict(self, table):
            return np.asarray(table)[:, 0]

    assert load_model(FirstColumn()).predict(pd.DataFrame({"a": [1, 3], "b": [2, 4]})).tolist() == expected


@pytest.mark.parametrize("labels", [[2, 7], [5, 1, 9], ["low", "mid", "high"]], ids=str)
def test_label_only_classifier_is_explained_as_class_indicators(labels):
    table, outcome = make_cohort(with_missing=False)
    target = np.array(labels)[make_target(outcome, "binary" if len(labels) == 2 else "three")]
    voters = [("a", tree.DecisionTreeClassifier(max_depth=3)), ("b", linear_model.LogisticRegression())]
    estimator = ensemble.VotingClassifier(voters).fit(table, target)
    expected = (estimator.predict(table)[:, None] == estimator.classes_).astype(float)
    expected = expected[:, 1] if len(labels) == 2 else expected
    assert_close(load_model(estimator.predict).predict(table), expected)
    assert_explains(estimator, table, expected)
    assert shapley(estimator, table[:3], threads=1).value_units is None


def test_pairwise_svm_scores_are_converted_to_class_scores():
    table, outcome = make_cohort(with_missing=False)
    target = make_target(outcome, "three")
    estimator = make_pipeline(StandardScaler(), svm.SVC(decision_function_shape="ovo")).fit(table, target)
    expected = make_pipeline(StandardScaler(), svm.SVC()).fit(table, target).decision_function(table)
    assert_explains(estimator, table, expected)


def test_logistic_link_is_derived_from_predict_proba(monkeypatch):
    """Simulates scikit-learn 1.6's binary multinomial and one-vs-rest probabilities."""
    table, outcome = make_cohort(with_missing=False)
    binary, multiclass = (
        linear_model.LogisticRegression().fit(table, make_target(outcome, target_type))
        for target_type in ("binary", "three")
    )
    odds = np.exp(2 * binary.decision_function(table))

    def predict_multinomial(rows):
        scores = np.exp(np.outer(binary.decision_function(rows), [-1, 1]))
        return scores / scores.sum(axis=1, keepdims=True)

    monkeypatch.setattr(binary, "predict_proba", predict_multinomial)
    monkeypatch.setattr(multiclass, "predict_proba", multiclass._predict_proba_lr)
    assert isinstance(load_model(binary), LinearModel)
    assert_close(predict_response(load_model(binary), table), odds / (1 + odds))
    assert_close(predict_response(load_model(multiclass), table), multiclass._predict_proba_lr(table))
