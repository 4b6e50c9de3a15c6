"""Tests of conditional Shapley values with categorical columns and missing values."""

import itertools

import numpy as np
import pandas as pd
import pytest
import xgboost

import shapward
from tests.methods.shapley.oracles import (
    assert_within_errors,
    compute_relative_error,
    enumerate_shapley_values,
    make_correlated_table,
)

WARD_EFFECT = {"icu": 2.0, "onco": -1.0, "ward": 0.5}


def compute_conditional_shapley(model, rows, background, **options):
    return shapward.shapley(model, rows, background=background, method="conditional", **options)


def predict_risk(table):
    return table["ward"].map(WARD_EFFECT).astype(float) * (1 + table["smoker"]) + table["grade"] ** 2 / 2


def make_discrete_tables():
    combinations = pd.DataFrame(
        itertools.product(WARD_EFFECT, [0, 1], [0, 1, 2]), columns=["ward", "smoker", "grade"]
    )
    return combinations, combinations.loc[
        combinations.index.repeat(np.random.default_rng(0).integers(1, 6, len(combinations)) ** 2)
    ]


@pytest.mark.parametrize("category_order", list(itertools.permutations(WARD_EFFECT)))
def test_discrete_values_match_enumeration_for_any_category_order(category_order):
    combinations, background = (
        input_table.astype({"ward": pd.CategoricalDtype(category_order)})
        for input_table in make_discrete_tables()
    )
    model = xgboost.XGBRegressor(n_estimators=30, enable_categorical=True, n_jobs=1)
    predictions = model.fit(background, predict_risk(background)).predict(background).astype(float)

    def evaluate_coalition(known_mask):
        return [
            predictions[(background.to_numpy() == row)[:, known_mask].all(1)].mean()
            for row in combinations.to_numpy()
        ]

    result = compute_conditional_shapley(model, combinations, background, tolerance=0.002)

    assert compute_relative_error(result.values, enumerate_shapley_values(evaluate_coalition, 3)) < 0.004


def test_categorical_and_dependent_numeric_feature_match_closed_form():
    rng, category_means = np.random.default_rng(0), np.array([1.5, -1.0, 0.0])
    category_indices = rng.choice(3, 20_000, p=[0.2, 0.3, 0.5])
    background = pd.DataFrame(
        {
            "ward": np.array(list(WARD_EFFECT))[category_indices],
            "crp": rng.normal(category_means[category_indices]),
        }
    )
    rows, effects = background[:40], np.array(list(WARD_EFFECT.values()))
    crp, category_indices = rows["crp"].to_numpy(), category_indices[:40]

    def evaluate_coalition(known_mask):
        posterior = np.eye(3)[category_indices] if known_mask[0] else np.tile([0.2, 0.3, 0.5], (40, 1))
        if known_mask[1]:
            posterior = posterior * np.exp(-((crp[:, None] - category_means) ** 2) / 2)
        return (
            posterior
            * (effects + (crp[:, None] if known_mask[1] else category_means))
            @ np.ones(3)
            / posterior.sum(1)
        )

    model = lambda table: table["ward"].map(WARD_EFFECT).astype(float) + table["crp"]  # noqa: E731
    result = compute_conditional_shapley(model, rows, background, approach="gaussian", tolerance=0.005)
    assert compute_relative_error(result.values, enumerate_shapley_values(evaluate_coalition, 2)) < 0.02


def test_known_missing_value_stays_missing_and_is_not_conditioned_on():
    background, slopes = make_correlated_table(0, 2000, 4), np.array([1.0, -2.0, 1.5, 1.0])
    rows = make_correlated_table(1, 12, 4).mask(np.random.default_rng(2).random((12, 4)) < 0.35)
    mean, covariance = background.mean().to_numpy(), background.cov().to_numpy()

    def predict_rows(table):
        return np.nan_to_num(np.asarray(table), nan=3) ** 2 @ slopes

    def evaluate_coalition(known_mask):
        for row in rows.to_numpy():
            observed_mask = known_mask & ~np.isnan(row)
            regression_slopes = covariance[:, observed_mask] @ np.linalg.inv(
                covariance[np.ix_(observed_mask, observed_mask)]
            )
            second_moments = (mean + regression_slopes @ (row - mean)[observed_mask]) ** 2 + np.diag(
                covariance - regression_slopes @ covariance[observed_mask]
            )
            yield (
                np.where(known_mask & ~observed_mask, 9, second_moments) @ slopes
                if known_mask.any()
                else predict_rows(background).mean()
            )

    result = compute_conditional_shapley(predict_rows, rows, background, approach="gaussian", tolerance=0.003)
    assert_within_errors(
        result, enumerate_shapley_values(lambda known_mask: list(evaluate_coalition(known_mask)), 4)
    )


@pytest.mark.parametrize("use_callable", [False, True])
def test_unused_independent_feature_is_zero_with_missing_values(use_callable):
    rng, table = np.random.default_rng(0), make_correlated_table(0, 3000, 4)
    table.loc[table["x0"] + rng.normal(size=3000) > 0.5, ["x1", "x2"]] = np.nan
    outcome = table.sum(axis=1) + 3 * table["x1"].isna()
    model = xgboost.XGBRegressor(n_estimators=50, max_depth=3, n_jobs=1).fit(table.assign(noise=0.0), outcome)
    table["noise"] = rng.normal(size=3000)

    result = compute_conditional_shapley(
        model.predict if use_callable else model, table[:40], table, tolerance=0.01
    )

    mean_abs_values = result.values.abs().mean()
    assert mean_abs_values["noise"] <= (0.02 * mean_abs_values.max() if use_callable else 0)


@pytest.mark.parametrize("approach", ["auto", "gaussian", "empirical", "combined"])
def test_heart_disease_values_are_additive_and_centred(shared_directory, approach):
    table = shapward.read_table(shared_directory / "data" / "clinical" / "heart_disease_uci.csv")
    features = table.iloc[:, 1:-1].apply(lambda x: x.astype("category" if x.dtype == "str" else float))
    model = xgboost.XGBClassifier(n_estimators=60, max_depth=3, enable_categorical=True, n_jobs=1)
    model.fit(features, table.iloc[:, -1] > 0)

    result = compute_conditional_shapley(model, table, table, approach=approach, tolerance=0.12)

    margins = model.predict(features, output_margin=True)
    np.testing.assert_allclose(result.values.sum(axis=1) + result.base_value, margins, atol=1e-4)
    assert result.converged
    assert "chest_pain_type" in result.ranking["player"][:3].to_list()
    # Values of background rows have mean zero, unless the sampler distorts missingness or categories.
    assert result.values.mean().abs().max() < 0.08


def test_integer_coded_values_match_enumeration():
    codes = {"ward": {"icu": 2, "onco": 0, "ward": 1}}
    combinations, background = (
        input_table.assign(ward=input_table["ward"].map(codes["ward"]))
        for input_table in make_discrete_tables()
    )

    def predict_rows(table):
        return np.array([-1, 0.5, 2])[table["ward"]] * (1 + table["smoker"]) + table["grade"] ** 2 / 2

    def evaluate_coalition(known_mask):
        match_masks = [
            (background.to_numpy() == row)[:, known_mask].all(1) for row in combinations.to_numpy()
        ]
        return [predict_rows(background[rows]).mean() for rows in match_masks]

    result = compute_conditional_shapley(predict_rows, combinations, background, tolerance=0.002)

    assert compute_relative_error(result.values, enumerate_shapley_values(evaluate_coalition, 3)) < 0.004


@pytest.mark.parametrize("dose_varies", [False, True])
def test_imbalanced_column_does_not_bias_values(dose_varies):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(2000, 3)), columns=["dose", "age", "noise"])
    table["dose"] = (table["dose"] > 1.3) * (1 + dose_varies * rng.random(2000))

    result = compute_conditional_shapley(
        lambda input_table: 3 * input_table["dose"] + input_table["age"], table[:400], table
    )

    assert abs(result.values["noise"].mean()) < 0.015


@pytest.mark.parametrize("approach", ["auto", "copula", "empirical"])
def test_draws_stay_within_observed_support(approach):
    table = make_correlated_table(0, 200, 2).assign(
        crp=lambda input_table: np.exp(2 * input_table["x0"]), site=np.arange(200) % 3 + 1
    )

    def predict_rows(table):
        return np.log(table["crp"]) + table["site"].map({1: 0, 2: 5, 3: 1})

    result = compute_conditional_shapley(predict_rows, table[:20], table, approach=approach, tolerance=0.05)

    np.testing.assert_allclose(result.values.sum(axis=1) + result.base_value, predict_rows(table[:20]))


@pytest.mark.parametrize(("category_counts", "n_rows"), [((3, 15), 1000), ((4, 4, 4, 3), 400)])
def test_larger_discrete_tables_match_enumeration(category_counts, n_rows):
    codes = np.random.default_rng(0).integers(category_counts, size=(n_rows, len(category_counts)))
    codes[:, 1] = (codes[:, 1] // 2 + codes[:, 0] * codes[:, -1]) % category_counts[1]
    codes[:4, 1] = range(4)
    table = pd.DataFrame(codes).add_prefix("c").astype({"c0": "category"})

    def predict_rows(table):
        return table["c0"].astype(int) * table["c1"] % 3

    def evaluate_coalition(known_mask):
        return [predict_rows(table[(codes == row)[:, known_mask].all(1)]).mean() for row in codes[:10]]

    result = compute_conditional_shapley(predict_rows, table[:10], table, tolerance=0.005)

    assert (
        compute_relative_error(
            result.values, enumerate_shapley_values(evaluate_coalition, len(category_counts))
        )
        < 0.01
    )


def test_unused_independent_categorical_feature_is_zero():
    rng, table = np.random.default_rng(0), make_correlated_table(0, 1000, 3)
    table["noise"] = pd.Categorical(rng.choice(list("abcde"), 1000))
    model = xgboost.XGBRegressor(n_estimators=10, enable_categorical=True, n_jobs=1)
    model.fit(table.assign(noise=table["noise"].where(table.index < 0)), table["x0"] ** 2 + table["x1"])

    assert not compute_conditional_shapley(model, table[:20], table).values["noise"].any()


def test_empirical_detects_nonlinear_dependence_with_missing_values():
    x = np.linspace(-2, 2, 400)
    table = pd.DataFrame(
        {"x": x, "square": x**2, "gappy": np.where(np.arange(400) % 5, np.sin(99 * x), np.nan)}
    )
    model = xgboost.XGBRegressor(n_estimators=20, n_jobs=1).fit(table.assign(x=0.0, gappy=0.0), x**2)

    mean_abs_values = (
        compute_conditional_shapley(model, table[::20], table, approach="empirical").values.abs().mean()
    )

    assert mean_abs_values["x"] > 0.8 * mean_abs_values["square"]


def test_donor_subsample_approximates_all_donors(monkeypatch):
    rng, table = np.random.default_rng(0), make_correlated_table(0, 3000, 7)
    for column_name in table.columns[1:]:
        table[column_name] = pd.Categorical(rng.permutation(8)[pd.qcut(table[column_name], 8, labels=False)])
    model = xgboost.XGBRegressor(n_estimators=20, max_depth=2, enable_categorical=True, n_jobs=1)
    model.fit(table, make_correlated_table(0, 3000, 7).sum(axis=1))

    all_donor_values = compute_conditional_shapley(model, table[:10], table).values
    monkeypatch.setattr("shapward.games.samplers.hot_deck.MAX_DONORS", 1000)

    assert (
        0
        < compute_relative_error(
            compute_conditional_shapley(model, table[:10], table).values, all_donor_values
        )
        < 0.06
    )


@pytest.mark.parametrize(("n_rows", "n_categories", "n_rare"), [(60_000, 6, 24), (3000, 50, 24)])
def test_rare_category_retains_dependence_in_sparse_table(n_rows, n_categories, n_rare):
    rng, rare_mask = np.random.default_rng(1), np.arange(n_rows) < n_rare
    table = pd.DataFrame(rng.integers(8, size=(n_rows, 5))).add_prefix("other").astype("category")
    table["diagnosis"] = pd.Categorical(np.where(rare_mask, 0, rng.integers(1, n_categories, n_rows)))
    table["marker"] = rng.normal(4.0 * rare_mask)
    model = xgboost.XGBRegressor(n_estimators=1, learning_rate=1, reg_lambda=0, enable_categorical=True)
    model.fit(table, rare_mask)

    result = compute_conditional_shapley(model, table[:n_rare], table, approach="gaussian")

    marker_mean, prevalence = table["marker"][rare_mask].mean(), rare_mask.mean()
    odds = prevalence / (1 - prevalence) * np.exp(marker_mean * table["marker"][:n_rare] - marker_mean**2 / 2)
    assert (
        compute_relative_error(result.values["marker"], (odds / (1 + odds) - prevalence).to_numpy() / 2) < 0.1
    )
