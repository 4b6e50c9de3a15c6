"""Tests that sampling stops with a reported error between half the tolerance and the tolerance."""

import numpy as np
import pytest
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.linear_model import LogisticRegression

import shapward
from shapward.estimators.kernel_regression import PairRegression
from shapward.estimators.paired_coalitions import PairDesign
from tests.methods.shapley.oracles import NonlinearModel, enumerate_shapley_values, make_correlated_table


def assert_stops_near_tolerance(compute_relative_error, reduction_factors=(1.5, 2.5)):
    """Request tolerances below the error of the first stage, so that further stages are required."""
    initial_error = compute_relative_error(0.5)
    for reduction_factor in reduction_factors:
        tolerance = initial_error / reduction_factor
        assert tolerance / 2 <= compute_relative_error(tolerance) <= tolerance


def bind_shapley(model, n_players, n_background, **options):
    rows, background = (
        make_correlated_table(1, 3, n_players),
        make_correlated_table(0, n_background, n_players),
    )

    def compute_relative_error(tolerance):
        result = shapward.shapley(model, rows, background=background, tolerance=tolerance, **options)
        return np.linalg.norm(result.errors) / np.linalg.norm(result.values)

    return compute_relative_error


@pytest.mark.parametrize("n_players", [12, 30, 179])
def test_deterministic_design_excludes_enumerated_sizes_from_the_variance(n_players):
    design = PairDesign(n_players, is_stochastic=False, seed=0)
    round_count = design.extend_rounds(4, variance_ratio=24, max_rounds=10_000)
    assert 1 < design.count_pairs(round_count).sum() / design.count_pairs(4).sum() <= 24


@pytest.mark.parametrize("n_background", [20, 300])
@pytest.mark.parametrize("n_players", [11, 30])
def test_linear_classifier_probabilities(n_players, n_background):
    table = make_correlated_table(0, 300, n_players)
    model = LogisticRegression().fit(table, table.sum(axis=1) > 0)
    assert_stops_near_tolerance(bind_shapley(model, n_players, n_background, output="response"), (1.5, 4))


@pytest.mark.parametrize("n_background", [3, 60])
@pytest.mark.parametrize("n_players", [12, 30])
def test_black_box_model(n_players, n_background):
    weights = np.random.default_rng(0).normal(size=(n_players, 5)) / np.sqrt(n_players)

    def predict(batch):
        return np.tanh(batch.to_numpy() @ weights).sum(1)

    assert_stops_near_tolerance(bind_shapley(predict, n_players, n_background), (1.5, 4))


@pytest.mark.parametrize("approach", ["gaussian", "copula", "empirical", "combined", "mixture"])
@pytest.mark.parametrize("n_players", [6, 14])
def test_conditional_approach(n_players, approach):
    model = NonlinearModel(n_players, 3)
    assert_stops_near_tolerance(bind_shapley(model, n_players, 100, method="conditional", approach=approach))


@pytest.mark.parametrize("approach", ["empirical", "combined"])
@pytest.mark.parametrize(("n_players", "reduction_factors"), [(8, (2, 3, 5)), (10, (4, 6, 9)), (13, (14,))])
def test_conditional_approach_near_full_enumeration(n_players, reduction_factors, approach):
    model = NonlinearModel(n_players, 3)
    assert_stops_near_tolerance(
        bind_shapley(model, n_players, 100, method="conditional", approach=approach), reduction_factors
    )


@pytest.mark.parametrize("options", [{"method": "kernel"}, {"output": "response"}], ids=str)
@pytest.mark.parametrize("n_players", [10, 13])
def test_trees_near_full_enumeration(n_players, options):
    table = make_correlated_table(2, 400, n_players)
    outcome = NonlinearModel(n_players, 3)(table)
    model = GradientBoostingClassifier(n_estimators=15, max_depth=4, random_state=0)
    model.fit(table, outcome > np.median(outcome))
    assert_stops_near_tolerance(bind_shapley(model, n_players, 100, **options), (4, 7, 12))


def test_truncated_rounds_add_one_pair_at_a_time():
    design = PairDesign(8, is_stochastic=True, seed=0)
    pair_chunks = [design.generate_pairs(0, 4)]
    for round_count in range(5, 12):
        increment = design.count_pairs(round_count).sum() - design.count_pairs(round_count - 1).sum()
        for omitted_count in reversed(range(increment)):
            pair_chunks.append(
                design.generate_pairs(round_count, round_count, 0, 1, omitted_count + 1, omitted_count)
            )
            distinct_counts = np.bincount(np.unique(np.concatenate(pair_chunks), axis=0).sum(1) - 1)
            assert len(pair_chunks[-1]) == 1
            np.testing.assert_array_equal(
                design.count_distinct_pairs(design.count_pairs(round_count, omitted_count)), distinct_counts
            )
    assert sorted(map(bytes, np.concatenate(pair_chunks))) == sorted(map(bytes, design.generate_pairs(0, 11)))


@pytest.mark.parametrize("draw_deviation", [0.05, 3])
@pytest.mark.parametrize("last_size_pair_count", [100, 140, 155, 200])
def test_truncated_round_has_unbiased_values_and_variances(last_size_pair_count, draw_deviation):
    """With 9 players, coalition size 4 has 126 pairs and is the last to be enumerated."""
    rng, bit_weights, seed_count = np.random.default_rng(0), 2 ** np.arange(9), 100
    coalition_values = rng.normal(size=(2**9, 30))
    expected = enumerate_shapley_values(lambda known_mask: coalition_values[known_mask @ bit_weights], 9).T
    estimates = []
    for seed in range(seed_count):
        design = PairDesign(9, is_stochastic=True, seed=seed)
        round_count = next(i for i in range(100) if design.count_pairs(i)[-1] == 2 * 126)
        pairs = design.generate_pairs(0, round_count, end_omitted_count=2 * 126 - last_size_pair_count)
        differences = coalition_values[pairs @ bit_weights] - coalition_values[~pairs @ bit_weights]
        differences += rng.normal(scale=draw_deviation, size=differences.shape)
        total_values = coalition_values[-1] - coalition_values[0]
        estimates.append(PairRegression(design, pairs).estimate_values(differences, total_values)[:2])

    values, variances = np.swapaxes(estimates, 0, 1)

    assert np.mean((values - expected) ** 2) == pytest.approx(variances.mean(), rel=0.1)
    assert np.mean((values.mean(0) - expected) ** 2) < 1.5 * variances.mean() / seed_count
    assert 0.92 <= np.mean(np.abs(values - expected) <= 1.96 * np.sqrt(variances)) <= 0.97


@pytest.mark.parametrize("estimator", ["permutation", "regression"])
def test_sage(estimator):
    model, table = NonlinearModel(8, 3), make_correlated_table(0, 100, 8)
    assert_stops_near_tolerance(
        lambda tolerance: (
            shapward.sage(
                model, table, outcome=model(table), estimator=estimator, tolerance=tolerance
            ).precision
        )
    )


def test_lime():
    model, table = NonlinearModel(8, 3), make_correlated_table(0, 100, 8)
    assert_stops_near_tolerance(
        lambda tolerance: shapward.lime(model, table[:3], background=table, tolerance=tolerance).precision
    )
