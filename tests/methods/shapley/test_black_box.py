"""Tests of sampled marginal Shapley values, on the margin and response scales."""

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression

import shapward
from tests.methods.shapley.oracles import (
    NonlinearModel,
    assert_within_errors,
    compute_marginal_values,
    make_correlated_table,
    to_dataframe,
)
from tests.support.random_ensembles import (
    make_random_ensemble,
    make_random_rows,
    make_tree_model,
    predict_reference,
)


def test_small_game_is_enumerated_exactly():
    model, rows, background = (
        NonlinearModel(6, 3),
        make_correlated_table(1, 5, 6),
        make_correlated_table(0, 40, 6),
    )
    result = shapward.shapley(model, rows, background=background, method="kernel")
    np.testing.assert_allclose(
        result.values, compute_marginal_values(model, rows.values, background.values), atol=1e-9
    )
    assert not result.errors.to_numpy().any()


def test_large_background_is_sampled():
    model, rows, background = (
        NonlinearModel(8, 3),
        make_correlated_table(1, 10, 8),
        make_correlated_table(0, 600, 8),
    )
    result = shapward.shapley(model, rows, background=background)
    assert result.errors.to_numpy().all()
    assert_within_errors(result, compute_marginal_values(model, rows.values, background.values))


def test_features_with_small_slopes_keep_exact_values():
    slopes, background = np.geomspace(1, 1e-4, 40), make_correlated_table(0, 50, 40)
    result = shapward.shapley(
        lambda batch: batch.to_numpy() @ slopes, background[:3], background=background, method="kernel"
    )
    np.testing.assert_allclose(result.values, (background[:3] - background.mean()) * slopes, atol=1e-9)


def test_grouped_linear_values_are_exact():
    table = make_correlated_table(0, 100, 3)
    model = LinearRegression().fit(table, table @ [1, 2, 3])
    values = shapward.shapley(model, table, groups={"ends": ["x0", "x2"]}).values
    np.testing.assert_allclose(values, (table - table.mean()) @ np.array([[1, 0], [0, 2], [3, 0]]))


def test_sampled_values_match_exact_tree_values():
    model = make_tree_model(
        make_random_ensemble(0, n_features=14, n_trees=40, category_counts={2: 5}),
        n_features=14,
        category_counts={2: 5},
    )
    table = to_dataframe(make_random_rows(0, 500, n_features=14, category_counts={2: 5}))
    exact_result, sampled_result = (
        shapward.shapley(model, table[:40], background=table, method=method)
        for method in ("marginal", "kernel")
    )
    assert_within_errors(sampled_result, exact_result.values.to_numpy())
    assert sampled_result.base_value == pytest.approx(exact_result.base_value)


@pytest.mark.parametrize(("link", "n_outputs"), [("logit", 1), ("softmax", 3)])
def test_response_values_match_enumeration(link, n_outputs):
    ensembles = [make_random_ensemble(seed) for seed in range(n_outputs)]
    model, background = make_tree_model(*ensembles, link=link), make_random_rows(0, 150)

    def predict_probabilities(rows):
        return model.compute_response(
            np.column_stack([predict_reference(ensemble, rows) for ensemble in ensembles])
        )

    result = shapward.shapley(
        model, to_dataframe(background[:4]), background=to_dataframe(background), output="response"
    )

    expected = compute_marginal_values(predict_probabilities, background[:4], background)
    assert_within_errors(result, expected.transpose(0, 2, 1).reshape(4, -1))
    np.testing.assert_allclose(result.base_value, predict_probabilities(background).mean(0))


@pytest.mark.parametrize("method", ["kernel", "conditional"])
def test_handles_single_player_and_constant_model(method):
    table = make_correlated_table(0, 200, 3)
    single_player_result = shapward.shapley(
        NonlinearModel(3, 1), table, method=method, groups={"all": list(table)}
    )
    np.testing.assert_allclose(
        single_player_result.values["all"], NonlinearModel(3, 1)(table) - single_player_result.base_value
    )
    constant_model_result = shapward.shapley(lambda batch: np.full(len(batch), 7.1), table, method=method)
    assert constant_model_result.converged
    np.testing.assert_allclose(constant_model_result.values, 0, atol=1e-9)
