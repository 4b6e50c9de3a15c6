"""Tests of the estimator that fits one regression per background row."""

import itertools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import shapward
from shapward.estimators.balanced_design import BalancedDesign
from shapward.estimators.baseline_regression import estimate_mean_values
from shapward.games.baseline_games import BaselineGames
from shapward.games.evaluators import PredictionFunction
from shapward.methods.shapley import black_box
from tests.methods.shapley.oracles import (
    NonlinearModel,
    assert_within_errors,
    compute_marginal_values,
    enumerate_shapley_values,
    make_correlated_table,
)


@pytest.mark.parametrize("pairs_per_size", [3, 4, 100])
@pytest.mark.parametrize("n_players", [2, 3, 6, 7])
def test_mean_over_all_permutations_is_the_shapley_value(n_players, pairs_per_size):
    coalition_values, bit_weights = (
        np.random.default_rng(0).normal(size=2**n_players),
        2 ** np.arange(n_players),
    )
    design, permutations = (
        BalancedDesign(n_players, 0),
        np.array(list(itertools.permutations(range(n_players)))),
    )
    pairs = design.generate_pairs(pairs_per_size)[:, permutations].swapaxes(0, 1)

    values, _ = design.get_regression(pairs_per_size).fit_games(
        coalition_values[pairs @ bit_weights] - coalition_values[~pairs @ bit_weights],
        np.full(len(permutations), coalition_values[-1] - coalition_values[0]),
    )

    np.testing.assert_allclose(
        np.take_along_axis(values, permutations, 1).mean(0),
        enumerate_shapley_values(lambda known_mask: coalition_values[[known_mask @ bit_weights]], n_players)[
            0
        ],
        atol=2e-4,
    )


def test_design_is_independent_of_earlier_requests():
    design = BalancedDesign(20, seed=1)
    prefix, pairs = design.generate_pairs(3), design.generate_pairs(9)
    np.testing.assert_array_equal(pairs, BalancedDesign(20, seed=1).generate_pairs(9))
    np.testing.assert_array_equal(prefix, pairs[: len(prefix)])


def test_pair_differences_match_direct_evaluation_with_groups_and_missing_values():
    rng, player_of_feature = np.random.default_rng(0), np.array([2, 0, 1, 0, 3])
    rows, background, pairs = rng.normal(size=(2, 5)), rng.normal(size=(3, 5)), rng.random((4, 4)) < 0.5
    rows[0, 1] = background[1, 2] = np.nan
    permutations = rng.random((3, 4)).argsort()

    def predict(batch):
        return np.sin(np.nan_to_num(np.asarray(batch), nan=2) @ weights)

    weights = rng.normal(size=(5, 2))
    model = shapward.load_model(predict, features=list("abcde")).bind_tables(
        pd.DataFrame(rows, columns=list("abcde"))
    )
    games = BaselineGames(PredictionFunction(model, [0, 1], False), background, player_of_feature)

    differences = games.evaluate_pairs(rows, pairs, permutations)

    for i, j in np.ndindex(2, 3):
        known_mask = pairs[:, permutations[j]][:, player_of_feature]
        expected = predict(np.where(known_mask, rows[i], background[j])) - predict(
            np.where(known_mask, background[j], rows[i])
        )
        np.testing.assert_allclose(differences[j, 2 * i : 2 * i + 2], expected.T, atol=1e-12)


def test_pairwise_interactions_are_exact_after_three_calls_per_player_and_background_row():
    table, call_counts = make_correlated_table(0, 53, 30).to_numpy(), []
    rows, background, weights = table[:3], table[3:], np.random.default_rng(0).normal(size=(30, 30))

    def predict(batch):
        call_counts.append(len(batch))
        return np.einsum("ij,ij->i", np.asarray(batch) @ weights, batch)

    result = shapward.shapley(predict, rows, background=background)

    gradients = (rows[:, None] + background) @ (weights + weights.T) / 2
    np.testing.assert_allclose(result.values, ((rows[:, None] - background) * gradients).mean(1), atol=1e-9)
    assert sum(call_counts) <= 3 * 30 * len(rows) * len(background)


def test_replicates_of_several_blocks_reach_the_tolerance(monkeypatch):
    monkeypatch.setattr(black_box, "MAX_SHARD_PAIRS", 100)
    monkeypatch.setattr(black_box, "TARGET_SHARD_CALLS", 1)
    model, rows, background = (
        NonlinearModel(11, 6),
        make_correlated_table(1, 6, 11),
        make_correlated_table(0, 20, 11),
    )

    result = shapward.shapley(model, rows, background=background, tolerance=0.002)

    assert result.rounds * 16 > 2 * black_box.MAX_SHARD_PAIRS
    assert 0.001 <= np.linalg.norm(result.errors) / np.linalg.norm(result.values) <= 0.002
    assert_within_errors(result, compute_marginal_values(model, rows.values, background.values))


def test_max_rounds_limits_sampling():
    table = make_correlated_table(0, 20, 30)
    result = shapward.shapley(
        NonlinearModel(30, 6), table[:2], background=table, tolerance=1e-4, max_rounds=5
    )
    assert (result.converged, result.rounds) == (False, 5)
    assert "budget of 5 rounds" in result.notes[-1]


def test_sparse_interactions_reduce_the_error_of_the_regression():
    design, rng = BalancedDesign(20, seed=0), np.random.default_rng(0)
    regression, permutations = design.get_regression(10), rng.random((5, 20)).argsort()
    signs, coefficients = (
        2.0 * regression.pairs[:, permutations].swapaxes(0, 1) - 1,
        rng.normal(size=(5, 8, 1)),
    )
    differences = coefficients * signs[:, None, :, :3].prod(3)
    expected = np.where(np.arange(20) < 3, coefficients.mean(0) / 3, 0)

    values, _ = estimate_mean_values(regression, permutations, differences, coefficients[..., 0])

    unadjusted_values = regression.fit_games(differences.reshape(40, -1), coefficients.ravel())[0]
    unadjusted_values = np.take_along_axis(
        unadjusted_values.reshape(5, 8, 20), permutations[:, None], 2
    ).mean(0)
    assert np.linalg.norm(values - expected) < 0.2 * np.linalg.norm(unadjusted_values - expected)


@pytest.mark.parametrize(("tolerance", "max_calls_per_row"), [(0.3, 11_000), (0.01, 40_000)])
def test_pilot_selects_the_estimator_with_fewer_calls(tolerance, max_calls_per_row):
    model, rows, background = (
        NonlinearModel(8, 6),
        make_correlated_table(1, 16, 8),
        make_correlated_table(0, 600, 8),
    )
    call_counts = []

    def predict(batch):
        call_counts.append(len(batch))
        return model(batch)

    result = shapward.shapley(predict, rows, background=background, tolerance=tolerance)

    assert sum(call_counts) <= max_calls_per_row * len(rows)
    assert_within_errors(result, compute_marginal_values(model, rows.values, background.values))


def test_values_are_independent_of_the_thread_count(monkeypatch):
    monkeypatch.setattr(black_box, "TARGET_SHARD_CALLS", 1)
    table = make_correlated_table(0, 8, 16)
    model = replace(shapward.load_model(NonlinearModel(16, 6), features=list(table)), thread_safe=True)
    serial_result, parallel_result = (shapward.shapley(model, table, threads=threads) for threads in (1, 4))
    pd.testing.assert_frame_equal(serial_result.values, parallel_result.values, check_exact=True)
