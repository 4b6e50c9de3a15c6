"""Interaction values of pipelines, against enumeration of coalitions and against XGBoost."""

from itertools import combinations, product
from math import factorial

import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestRegressor
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, PolynomialFeatures, SplineTransformer, StandardScaler

from shapward import ModelError, interactions
from shapward.models import export_model
from tests.models.cohorts import assert_close, make_cohort


def enumerate_interactions(predict, row, background):
    """Return the upper triangle of the interaction values of the one-row table `row`."""
    n = row.shape[1]
    coalitions = list(product([0, 1], repeat=n))
    tables = [
        background.assign(**{name: row[name].iloc[0] for name in row.columns[np.array(coalition, bool)]})
        for coalition in coalitions
    ]
    values = predict(pd.concat(tables)).reshape(len(coalitions), -1).mean(axis=1, dtype=float)
    matrix = np.zeros((n, n))
    for j, k in combinations(range(n), 2):
        for coalition, value in zip(coalitions, values, strict=True):
            size = sum(coalition) - coalition[j] - coalition[k]
            weight = factorial(size) * factorial(n - size - 2) / (2 * factorial(n - 1))
            matrix[j, k] += weight * value * (1 if coalition[j] == coalition[k] else -1)
    return matrix


def test_columnwise_pipeline_matches_enumeration():
    table, outcome = make_cohort(with_ward=True)
    table = table.astype({"ward": object})
    transformer = make_column_transformer(
        (OneHotEncoder(), ["ward"]),
        (SplineTransformer(n_knots=3), ["sbp"]),
        remainder=make_pipeline(SimpleImputer(add_indicator=True), StandardScaler()),
    )
    pipeline = make_pipeline(
        transformer, SelectKBest(f_regression, k=13), xgb.XGBRegressor(n_estimators=8, n_jobs=1)
    )
    pipeline.fit(table, outcome)
    expected = [enumerate_interactions(pipeline.predict, table.iloc[[i]], table[10:30]) for i in range(3)]
    for model in (pipeline, export_model(pipeline).content):
        result = interactions(model, table[:3], background=table[10:30], threads=1)
        assert_close(np.triu(result.dense(), 1), expected)
        assert_close(result.values.sum(axis=1) + result.base_value, pipeline.predict(table[:3]))


@pytest.mark.parametrize("row_count", [1, 40])
def test_tree_path_values_match_xgboost_on_transformed_rows(row_count):
    table, outcome = make_cohort()
    transformer = make_column_transformer((StandardScaler(), list(table.columns[::-1])))
    pipeline = make_pipeline(transformer, xgb.XGBRegressor(n_estimators=8, n_jobs=1)).fit(table, outcome)
    rows = xgb.DMatrix(transformer.transform(table[:row_count]))
    expected = pipeline[-1].get_booster().predict(rows, pred_interactions=True)[:, -2::-1, -2::-1]
    assert_close(interactions(pipeline, table[:row_count], threads=1).dense(), expected)


@pytest.mark.parametrize("step", [PCA(), PolynomialFeatures(), KNNImputer()], ids=str)
def test_rejects_step_that_combines_players(step):
    table, outcome = make_cohort(with_missing=isinstance(step, KNNImputer))
    pipeline = make_pipeline(step, RandomForestRegressor(3, random_state=0)).fit(table, outcome)
    with pytest.raises(ModelError, match=r"combines .*`groups`"):
        interactions(pipeline, table, background=table[:20], threads=1)


def test_accepts_step_that_combines_features_of_one_player():
    table, outcome = make_cohort(with_missing=False)
    transformer = make_column_transformer((PCA(), ["sbp", "crp"]), remainder="passthrough")
    pipeline = make_pipeline(transformer, RandomForestRegressor(3, random_state=0)).fit(table, outcome)
    result = interactions(
        pipeline, table[:5], background=table[:20], groups={"labs": ["sbp", "crp"]}, threads=1
    )
    assert_close(result.values.sum(axis=1) + result.base_value, pipeline.predict(table[:5]))
