import json

import numpy as np
import pandas as pd
import pytest
import xgboost as xgb

from shapward import OptionError, TableError, load_model
from shapward.models.loading import export_model
from tests.models.cohorts import (
    WARDS,
    assert_close,
    make_cohort,
    make_target,
    make_threshold_rows,
    predict_response,
)

CASES = [
    ("number", {"objective": "reg:squarederror"}),
    ("number", {"objective": "reg:absoluteerror"}),
    ("number", {"objective": "reg:pseudohubererror"}),
    ("number", {"objective": "reg:quantileerror", "quantile_alpha": [0.2, 0.8]}),
    ("positive", {"objective": "reg:squaredlogerror"}),
    ("positive", {"objective": "reg:gamma"}),
    ("positive", {"objective": "reg:tweedie"}),
    ("positive", {"objective": "count:poisson"}),
    ("positive", {"objective": "survival:cox"}),
    ("positive", {"objective": "survival:aft"}),
    ("binary", {"objective": "binary:logistic"}),
    ("binary", {"objective": "reg:logistic", "base_score": 0.2}),
    ("binary", {"objective": "binary:logitraw", "base_score": 0.2}),
    ("binary", {"objective": "binary:hinge"}),
    ("binary", {"objective": "rank:pairwise"}),
    ("binary", {"objective": "rank:ndcg"}),
    ("binary", {"objective": "rank:map"}),
    ("three", {"objective": "multi:softprob", "num_class": 3}),
    ("three", {"objective": "multi:softmax", "num_class": 3, "num_parallel_tree": 2, "subsample": 0.7}),
    ("three", {"objective": "multi:softprob", "num_class": 3, "multi_strategy": "multi_output_tree"}),
    ("three", {"objective": "multi:softprob", "num_class": 3, "booster": "dart", "rate_drop": 0.5}),
    ("two outcomes", {}),
    ("two outcomes", {"multi_strategy": "multi_output_tree"}),
    ("number", {"tree_method": "exact", "gamma": 8}),
    ("number", {"grow_policy": "lossguide", "max_depth": 0, "max_leaves": 80}),
]


def train_booster(params, table, outcome, **options):
    matrix = xgb.DMatrix(table, outcome, enable_categorical=True, **options)
    if params.get("objective") == "survival:aft":
        matrix.set_info(label_lower_bound=outcome, label_upper_bound=outcome)
    return xgb.train({"nthread": 1, "tree_method": "hist"} | params, matrix, 5)


def predict_xgboost_margin(booster, table, **options):
    return booster.predict(xgb.DMatrix(table, enable_categorical=True, **options), output_margin=True)


@pytest.mark.parametrize(("target_type", "params"), CASES, ids=lambda case: str(case)[:70])
def test_margins_and_responses_match_xgboost(target_type, params):
    table, outcome = make_cohort()
    booster = train_booster(params, table, make_target(outcome, target_type))
    for source in (booster, booster.save_raw("json")):
        model = load_model(source)
        rows = make_threshold_rows(model, table)
        assert_close(model.predict(rows), predict_xgboost_margin(booster, rows))
    if model.objective not in ("binary:logitraw", "binary:hinge", "multi:softmax"):
        assert_close(predict_response(model, rows), booster.predict(xgb.DMatrix(rows)))


@pytest.mark.parametrize("params", [{}, {"objective": "multi:softprob", "num_class": 3}])
def test_linear_booster_treats_missing_as_zero(params):
    table, outcome = make_cohort()
    booster = xgb.train(
        {"booster": "gblinear"} | params, xgb.DMatrix(table, make_target(outcome, "three")), 5
    )
    assert_close(load_model(booster).predict(table), predict_xgboost_margin(booster, table))


@pytest.mark.parametrize("max_cat_to_onehot", [1, 10])
@pytest.mark.parametrize("categories", [WARDS, [30, 10, 20, 50, 40]])
def test_categories_are_matched_by_name(max_cat_to_onehot, categories):
    table, outcome = make_cohort(with_ward=True)
    table["ward"] = table["ward"].cat.rename_categories(categories)
    booster = train_booster({"max_cat_to_onehot": max_cat_to_onehot}, table, outcome)
    assert_close(
        load_model(booster).predict(table.astype({"ward": object})), predict_xgboost_margin(booster, table)
    )


def test_matches_non_ascii_categories():
    table, outcome = make_cohort(with_ward=True)
    table["ward"] = table["ward"].cat.rename_categories(["rénal", "cardio", "腫瘍", "ICU", "neuro"])
    booster = train_booster({}, table, outcome)
    assert_close(
        load_model(booster).predict(table.astype({"ward": object})), predict_xgboost_margin(booster, table)
    )


def test_model_without_category_names_requires_codes_or_override():
    table, outcome = make_cohort(with_ward=True)
    booster = train_booster({}, table, outcome)
    document = json.loads(booster.save_raw("json"))
    del document["learner"]["gradient_booster"]["model"]["cats"]
    legacy_content, expected = json.dumps(document).encode(), predict_xgboost_margin(booster, table)
    codes = table["ward"].cat.codes.replace(-1, np.nan)

    assert_close(load_model(legacy_content, categories={"ward": WARDS}).predict(table), expected)
    assert_close(load_model(legacy_content).predict(table.assign(ward=codes)), expected)
    with pytest.raises(TableError, match="categories="):
        load_model(legacy_content).predict(table)
    for labels in (codes + 1, codes * 10):
        with pytest.raises(TableError, match="labels and not codes"):
            load_model(legacy_content).predict(table.assign(ward=labels))
    with pytest.raises(OptionError, match="every category"):
        load_model(legacy_content, categories={"ward": WARDS[:2]})
    with pytest.raises(OptionError, match="categories stored in the model"):
        load_model(booster, categories={"ward": sorted(WARDS)})


@pytest.mark.parametrize("strategy", ["one_output_per_tree", "multi_output_tree"])
def test_early_stopping_uses_best_iteration_and_adds_note(strategy):
    table, outcome = make_cohort()
    classes = make_target(outcome, "three")
    estimator = xgb.XGBClassifier(
        early_stopping_rounds=3, learning_rate=0.9, multi_strategy=strategy, n_jobs=1
    )
    estimator.fit(table[:200], classes[:200], eval_set=[(table[200:], classes[200:])], verbose=False)
    model = load_model(estimator)
    assert_close(predict_response(model, table), estimator.predict_proba(table))
    assert "stopped early" in model.notes[0]


@pytest.mark.parametrize("sentinel", [-999, 0, -99.9])
def test_export_preserves_missing_sentinel(sentinel):
    table, outcome = make_cohort()
    table = table.fillna(sentinel)
    estimator = xgb.XGBRegressor(n_estimators=5, missing=sentinel, n_jobs=1).fit(table, outcome)
    export = export_model(estimator)
    assert_close(load_model(estimator).predict(table), estimator.predict(table))
    assert_close(load_model(export.content, missing=export.missing).predict(table), estimator.predict(table))


def test_reads_missing_sentinel_from_legacy_file():
    table, outcome = make_cohort()
    booster = train_booster({}, table, outcome)
    booster.set_attr(scikit_learn='{"missing": -99}')
    assert_close(
        load_model(booster.save_raw()).predict(table.fillna(-99)), predict_xgboost_margin(booster, table)
    )


def test_model_without_trees_predicts_base_score():
    table, outcome = make_cohort()
    booster = xgb.train({"base_score": 3.0}, xgb.DMatrix(table, outcome), 0)
    assert (load_model(booster).predict(table) == 3).all()


def test_reference_models_match_expected_margins(shared_directory):
    model_directories = sorted((shared_directory / "reference/models").iterdir())
    assert len(model_directories) > 20
    for model_directory in model_directories:
        margins = load_model(next(model_directory.glob("model.*"))).predict(
            pd.read_csv(model_directory / "data.csv")
        )
        assert_close(margins, pd.read_csv(model_directory / "expected.csv").to_numpy().squeeze())
