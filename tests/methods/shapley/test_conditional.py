"""Tests of conditional Shapley values on numeric tables against shapr and closed forms."""

import json

import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.linear_model import LinearRegression

import shapward
from tests.methods.shapley.oracles import (
    NonlinearModel,
    assert_within_errors,
    compute_gaussian_values,
    compute_relative_error,
    make_correlated_table,
)

APPROACHES = ["gaussian", "copula", "empirical", "combined"]


def compute_conditional_shapley(model, rows, background, **options):
    return shapward.shapley(model, rows, background=background, method="conditional", **options)


def fit_xgboost(table, outcome):
    return xgboost.XGBRegressor(n_estimators=40, max_depth=3, n_jobs=1).fit(table, outcome)


@pytest.mark.parametrize(
    ("dataset_name", "approach"),
    [*(("saheart", a) for a in APPROACHES), ("ixi", "gaussian"), ("ixi", "copula")],
)
def test_values_match_shapr(shared_directory, dataset_name, approach):
    reference_directory = shared_directory / "reference" / "conditional" / dataset_name
    groups = json.loads((reference_directory / "groups.json").read_text()) if dataset_name == "ixi" else None
    expected = pd.read_csv(reference_directory / f"{approach}.csv")
    input_paths = (
        reference_directory / file_name for file_name in ("model.json", "data.csv", "background.csv")
    )
    result = compute_conditional_shapley(*input_paths, approach=approach, groups=groups, tolerance=0.005)
    assert compute_relative_error(result.values[expected.columns], expected) < 0.02


@pytest.mark.parametrize("player_of_feature", [range(7), [0, 0, 1, 1, 1, 2, 3]])
def test_linear_model_matches_closed_form(player_of_feature):
    background, rows = make_correlated_table(0, 300, 7), make_correlated_table(1, 6, 7)
    model = LinearRegression().fit(background, NonlinearModel(7, 0)(background))
    groups = {
        f"g{player_index}": list(background.columns[np.array(player_of_feature) == player_index])
        for player_index in set(player_of_feature)
    }
    result = compute_conditional_shapley(model, rows, background, approach="gaussian", groups=groups)
    expected = compute_gaussian_values(
        lambda means, _: means @ model.coef_, rows, background, player_of_feature=player_of_feature
    )
    np.testing.assert_allclose(result.values, expected, atol=1e-5)


def test_nonlinear_model_matches_closed_form():
    background, rows, model = (
        make_correlated_table(0, 300, 8),
        make_correlated_table(1, 20, 8),
        NonlinearModel(8, 3),
    )
    result = compute_conditional_shapley(model, rows, background, approach="gaussian", tolerance=0.01)
    assert_within_errors(
        result, compute_gaussian_values(model.compute_expectation, rows, background, model(background).mean())
    )
    np.testing.assert_allclose(result.values.sum(axis=1) + result.base_value, model(rows))


def test_forty_players_match_blockwise_enumeration():
    # Uncorrelated blocks of an additive model are independent games, each small enough to enumerate.
    uncorrelated_rows = (
        np.linalg.qr(np.c_[np.ones(400), np.random.default_rng(0).normal(size=(400, 40))])[0][:, 1:] * 20
    )
    mixing_matrix = np.kron(np.eye(8), np.linalg.cholesky(np.cov(make_correlated_table(0, 300, 5).T)).T)
    background, block_model = (
        pd.DataFrame(uncorrelated_rows @ mixing_matrix).add_prefix("x"),
        NonlinearModel(5, 0.5),
    )
    rows, column_blocks = background[:10] * 1.2, np.split(np.arange(40), 8)

    result = compute_conditional_shapley(
        lambda table: sum(
            block_model(table.to_numpy()[:, column_indices]) for column_indices in column_blocks
        ),
        rows,
        background,
        approach="gaussian",
    )

    expected = np.hstack(
        [
            compute_gaussian_values(
                block_model.compute_expectation,
                rows.iloc[:, column_indices],
                background.iloc[:, column_indices],
            )
            for column_indices in column_blocks
        ]
    )
    assert_within_errors(result, expected + (result.values.sum(axis=1).iloc[0] - expected[0].sum()) / 40)


@pytest.mark.parametrize("approach", APPROACHES)
def test_values_are_invariant_to_feature_scale(approach):
    table = make_correlated_table(0, 400, 6)
    outcome, scale_factors = NonlinearModel(6, 2)(table), np.array([2.0**20, 1, 2.0**-20, 1, 64, 1])
    original_values, rescaled_values = (
        compute_conditional_shapley(
            fit_xgboost(input_table, outcome), input_table[:20], input_table, approach=approach
        ).values
        for input_table in (table, table * scale_factors)
    )
    assert compute_relative_error(rescaled_values, original_values) < 1e-4


def test_auto_equals_copula_on_numeric_table():
    table = np.exp(make_correlated_table(0, 200, 4))
    model = fit_xgboost(table, table.sum(axis=1))
    auto_values, copula_values = (
        compute_conditional_shapley(model, table[:5], table, approach=approach).values
        for approach in ("auto", "copula")
    )
    pd.testing.assert_frame_equal(auto_values, copula_values)


@pytest.mark.parametrize("approach", APPROACHES)
def test_handles_constant_duplicate_and_collinear_columns(approach):
    table = make_correlated_table(0, 300, 4)
    table = table.assign(zero=0.0, twin=table["x0"], both=table["x1"] + table["x2"])
    model = LinearRegression().fit(table[["x0", "x1", "zero"]], 2 * table["x0"] + table["x1"])
    predict_rows = lambda input_table: model.predict(input_table[["x0", "x1", "zero"]])  # noqa: E731

    result = compute_conditional_shapley(predict_rows, table[:30], table, approach=approach, tolerance=0.01)

    assert any("shrunk" in note for note in result.notes)
    assert compute_relative_error(result.values["twin"], result.values["x0"]) < 0.15
    assert result.values["zero"].abs().max() < 0.05


def test_applies_shrinkage_with_fewer_rows_than_features():
    table = make_correlated_table(0, 25, 30)
    model = fit_xgboost(table, NonlinearModel(30, 1)(table))
    result = compute_conditional_shapley(model, make_correlated_table(1, 4, 30), table, groups=5)
    assert result.converged
    assert any("shrunk" in note for note in result.notes)
    assert result.values.abs().to_numpy().max() < np.ptp(model.predict(table))


def test_reports_non_convergence_at_max_rounds():
    table = make_correlated_table(0, 100, 6)
    result = compute_conditional_shapley(
        NonlinearModel(6, 3), table[:3], table, tolerance=1e-4, max_rounds=10
    )
    assert (result.converged, result.rounds) == (False, 10)
    assert any("budget" in note for note in result.notes)


def test_values_depend_on_seed_but_not_thread_count():
    table = make_correlated_table(0, 600, 12)
    model = fit_xgboost(table, NonlinearModel(12, 2)(table))
    single_thread_values, two_thread_values, other_seed_values = (
        compute_conditional_shapley(model, table, table, threads=threads, seed=seed, tolerance=0.05).values
        for threads, seed in [(1, 5), (2, 5), (2, 6)]
    )
    pd.testing.assert_frame_equal(single_thread_values, two_thread_values, check_exact=True)
    assert 0 < compute_relative_error(other_seed_values, single_thread_values) < 0.1
