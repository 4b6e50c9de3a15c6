import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest

from shapward import ModelError, TableError, load_model
from tests.models.cohorts import (
    WARDS,
    assert_close,
    make_cohort,
    make_target,
    make_threshold_rows,
    predict_response,
)

BASE_PARAMS = {"verbose": -1, "num_threads": 1, "min_data_in_leaf": 5, "min_data_per_group": 5}
CASES = [
    *[("number", {"objective": name}) for name in ("regression", "l1", "huber", "fair", "quantile", "mape")],
    *[("positive", {"objective": name}) for name in ("poisson", "gamma", "tweedie")],
    *[("binary", {"objective": name}) for name in ("binary", "cross_entropy", "cross_entropy_lambda")],
    ("binary", {"objective": "binary", "sigmoid": 0.4}),
    ("binary", {"objective": "binary", "boosting": "rf", "bagging_freq": 1, "bagging_fraction": 0.6}),
    ("three", {"objective": "multiclass", "num_class": 3}),
    ("three", {"objective": "multiclassova", "num_class": 3, "sigmoid": 2}),
    ("number", {"reg_sqrt": True}),
    ("number", {"boosting": "dart", "drop_rate": 0.5}),
    ("number", {"zero_as_missing": True}),
    ("number", {"use_missing": False}),
    ("number", {"min_gain_to_split": 250, "feature_fraction": 0.3}),
]


def train_booster(params, table, outcome, **options):
    return lgb.train(BASE_PARAMS | params, lgb.Dataset(table, outcome, **options), 6)


@pytest.mark.parametrize(("target_type", "params"), CASES, ids=lambda case: str(case)[:70])
def test_margins_and_responses_match_lightgbm(target_type, params):
    table, outcome = make_cohort(with_ward=True)
    booster = train_booster(params, table, make_target(outcome, target_type))
    model = load_model(booster)
    rows = make_threshold_rows(model, table)
    rows.loc[::7, "sbp"] = np.nan  # This column had no missing values in training.
    assert_close(predict_response(model, rows), booster.predict(rows), 1e-12)
    if params.get("boosting") != "rf":
        assert_close(model.predict(rows), booster.predict(rows, raw_score=True), 1e-12)


def test_reads_crlf_file_and_names_with_spaces():
    table, outcome = make_cohort(with_ward=True)
    booster = train_booster({}, table, outcome)
    model = load_model(booster.model_to_string().replace("\n", "\r\n").encode("utf-8-sig"))
    assert model.bind_tables(table).features == tuple(table)
    assert_close(model.predict(table.astype({"ward": object}).iloc[:, ::-1]), booster.predict(table))


def test_assigns_ordered_and_constant_categories_to_columns():
    table, outcome = make_cohort(with_ward=True)
    stage = pd.cut(outcome, 3, labels=["mild", "moderate", "severe"])
    table = table.assign(stage=stage, site=pd.Categorical(["a"] * len(table)))
    booster = train_booster({}, table, outcome)
    assert_close(
        load_model(booster).predict(table.astype({"ward": object, "stage": object})), booster.predict(table)
    )


def test_integer_codes_are_used_unchanged():
    table, outcome = make_cohort(with_ward=True)
    table["ward"] = table["ward"].cat.codes.replace({3: 70})
    booster = train_booster({}, table, outcome, categorical_feature=["ward"])
    table.loc[:5, "ward"] = 100
    assert_close(load_model(booster).predict(table), booster.predict(table))


def test_unknown_category_is_missing_and_different_encoding_is_rejected():
    table, outcome = make_cohort(with_ward=True)
    booster = train_booster({}, table, outcome)
    table["ward"] = table["ward"].cat.rename_categories({WARDS[0]: "dental"})
    assert_close(load_model(booster).predict(table), booster.predict(table))
    assert "never saw" in load_model(booster).bind_tables(table).notes[-1]
    with pytest.raises(TableError, match="not one of the model's categories"):
        load_model(booster).predict(table.assign(ward=table["ward"].cat.codes))


def test_in_memory_classifier_uses_best_iteration_and_class_labels():
    table, outcome = make_cohort()
    labels = np.where(outcome > 0, 2, 1)
    classifier = lgb.LGBMClassifier(learning_rate=0.9, **BASE_PARAMS)
    classifier.fit(
        table[:200],
        labels[:200],
        eval_X=table[200:],
        eval_y=labels[200:] - 1,
        callbacks=[lgb.early_stopping(3)],
    )
    assert_close(predict_response(load_model(classifier), table), classifier.predict_proba(table)[:, 1])
    assert load_model(classifier).classes == (1, 2)


def test_rejects_linear_trees_and_suggests_function():
    table, outcome = make_cohort()
    with pytest.raises(ModelError, match=r"linear trees.*function"):
        load_model(train_booster({"linear_tree": True}, table, outcome))
