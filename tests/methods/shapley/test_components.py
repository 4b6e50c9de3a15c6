"""Tests of the evaluators, samplers, surrogate and regression against reference implementations."""

import numpy as np
import pytest
from scipy.special import ndtr
from scipy.stats import kstest

from shapward.estimators.kernel_regression import PairRegression
from shapward.estimators.paired_coalitions import PairDesign
from shapward.games.dependence.covariance import fit_moments
from shapward.games.dependence.gaussian_model import GaussianDependenceModel
from shapward.games.evaluators import BitSlicedEvaluator, PredictionFunction, PruningEvaluator
from shapward.games.linear_surrogate import LinearSurrogate
from shapward.games.samplers.base import DrawBatch, SampleRequest
from shapward.games.samplers.coordinate_transforms import (
    FeatureTransforms,
    LinearTransform,
    QuantileTransform,
)
from shapward.games.samplers.empirical import EmpiricalSampler
from shapward.games.samplers.gaussian import GaussianSampler
from shapward.games.samplers.kernel_weights import compute_log_densities
from shapward.games.samplers.latin_hypercube import sample_latin_hypercube
from shapward.games.samplers.marginal import StratifiedBackgroundSampler
from tests.methods.shapley.oracles import (
    compute_gaussian_values,
    enumerate_shapley_values,
    make_correlated_table,
)
from tests.support.random_ensembles import (
    make_random_ensemble,
    make_random_rows,
    make_tree_model,
    predict_reference,
)


@pytest.mark.parametrize("link", ["identity", "softmax"])
@pytest.mark.parametrize("approach", ["gaussian", "copula", "empirical"])
@pytest.mark.parametrize("seed", range(3))
def test_bit_sliced_means_match_tree_traversal(seed, approach, link):
    category_counts = {1: 4, 3: 6}
    ensembles = [
        make_random_ensemble(10 * seed + k, n_trees=12, depth=3 + 3 * k, category_counts=category_counts)
        for k in range(2)
    ]
    model, categorical_mask = (
        make_tree_model(*ensembles, category_counts=category_counts, link=link),
        np.isin(np.arange(5), list(category_counts)),
    )
    rows, rng = make_random_rows(seed, 9, category_counts=category_counts), np.random.default_rng(seed)
    dependence = GaussianDependenceModel(
        make_random_rows(99, 300, category_counts=category_counts),
        categorical_mask,
        use_copula=approach in ("auto", "copula"),
        adapt_column_types=approach == "auto",
    )
    sampler = EmpiricalSampler(dependence, 1.0) if approach == "empirical" else GaussianSampler(dependence)
    batches = list(sampler.draw_rows(rows, [SampleRequest(rng.random(5) < 0.5, 2, 2) for _ in range(3)], rng))

    means = BitSlicedEvaluator(
        PredictionFunction(model, [0, 1], True), model, categorical_mask, 0
    ).compute_means(rows, batches)

    for draws, mean in zip(batches, means, strict=True):
        materialized_rows = draws.materialize_rows(rows, range(18))
        margins = np.column_stack([predict_reference(ensemble, materialized_rows) for ensemble in ensembles])
        mismatch_mask = (
            np.abs(mean - model.compute_response(margins).reshape(18, 32, 2).mean(1)).max(1) > 1e-5
        )
        # A continuous draw may be within one 16-bit quantization step of a threshold. Copied draws are exact.
        assert mismatch_mask.sum() <= (0 if approach == "empirical" else 1)


@pytest.mark.parametrize("depth", [0, 2, 13])
def test_pruning_means_match_tree_traversal(depth):
    ensembles = [make_random_ensemble(k, n_trees=4, depth=depth) for k in range(2)]
    model, categorical_mask, rows = make_tree_model(*ensembles), np.zeros(5, bool), make_random_rows(0, 19)
    sampler, rng = (
        StratifiedBackgroundSampler(make_random_rows(1, 300), categorical_mask, np.zeros((300, 5, 2))),
        np.random.default_rng(0),
    )
    batches = list(sampler.draw_rows(rows, [SampleRequest(rng.random(5) < 0.4, 2, 1) for _ in range(4)], rng))

    means = PruningEvaluator(
        PredictionFunction(model, [0, 1], False), model, categorical_mask, 0
    ).compute_means(rows, batches)

    for draws, mean in zip(batches, means, strict=True):
        margins = [
            predict_reference(ensemble, draws.materialize_rows(rows, range(19))) for ensemble in ensembles
        ]
        np.testing.assert_allclose(mean.T, np.reshape(margins, (2, 19, 32)).mean(2), atol=1e-5)


@pytest.mark.parametrize("depth", [1, 4, 9])
def test_bit_sliced_predictions_are_exact_at_thresholds(depth):
    category_counts = {1: 4, 3: 37}
    ensembles = [
        make_random_ensemble(k, n_trees=12, depth=depth, category_counts=category_counts) for k in range(2)
    ]
    model, categorical_mask = (
        make_tree_model(*ensembles, category_counts=category_counts),
        np.isin(np.arange(5), list(category_counts)),
    )
    rows = make_random_rows(0, 700, category_counts=category_counts)
    rows[::3, 0] = np.resize(ensembles[0].threshold[ensembles[0].feature == 0], len(rows[::3]))

    predictions = BitSlicedEvaluator(
        PredictionFunction(model, [0, 1], False), model, categorical_mask, 0
    ).predict_rows(rows)

    np.testing.assert_allclose(
        predictions.T, [predict_reference(ensemble, rows) for ensemble in ensembles], atol=1e-5
    )


def test_latin_hypercube_noise_is_normal_and_stratified():
    noise = sample_latin_hypercube(4000, 2, np.random.default_rng(0))
    assert (np.sort(np.floor(32 * ndtr(noise.astype(float)))) == np.arange(32)).mean() > 0.999
    for draw_index in (0, 7, 15):
        assert kstest(noise[:, 0, draw_index], "norm").pvalue > 0.001
        assert abs(np.corrcoef(np.abs(noise[:, :, draw_index]).T)[0, 1]) < 0.05


def test_materialized_rows_follow_column_quantiles():
    background = np.c_[np.random.default_rng(0).lognormal(size=200), np.arange(200) % 4]
    rng, placeholder_row = np.random.default_rng(1), np.zeros((1, 2))
    transforms = FeatureTransforms(
        QuantileTransform(np.sort(x), LinearTransform(0.1, 2.0), bool(j)) for j, x in enumerate(background.T)
    )
    draw_pool = rng.normal(size=(1, 2, 32)).astype("f4")

    rows = DrawBatch(
        np.zeros(2, bool), transforms, placeholder_row.astype("f4"), draw_pool, np.zeros(1, int)
    ).materialize_rows(placeholder_row, range(1))

    probabilities = ndtr(0.1 + 2 * draw_pool[0].astype(float))
    np.testing.assert_allclose(rows[:, 0], np.quantile(background[:, 0], probabilities[0]), rtol=1e-4)
    np.testing.assert_array_equal(
        rows[:, 1], np.quantile(background[:, 1], probabilities[1], method="nearest")
    )


def test_retains_only_correlated_categorical_contrasts():
    rng = np.random.default_rng(1)
    x, site, ward = rng.normal(size=1000), rng.integers(20, size=1000), rng.integers(20, size=1000)
    quantile_bin = rng.permutation(20)[(x + rng.normal(size=1000)).argsort().argsort() // 50]
    table = np.c_[x, quantile_bin, site, rng.permutation(20)[site], ward]

    dependence = GaussianDependenceModel(table, np.arange(5) > 0, use_copula=True, adapt_column_types=True)

    assert np.bincount(dependence.feature_of_entry, dependence.correlated_mask).tolist() == [1, 1, 19, 19, 0]


@pytest.fixture
def surrogate_and_values():
    background, rows, player_of_feature = (
        make_correlated_table(0, 200, 8),
        make_correlated_table(1, 3, 8),
        np.array([0, 3, 1, 1, 3, 2, 3, 4]),
    )
    slopes = np.random.default_rng(2).normal(size=(8, 2))
    surrogate = LinearSurrogate(
        None, np.zeros(2), slopes, np.cov(background.T), np.arange(8), player_of_feature, 5, np.zeros(2)
    )
    expected = compute_gaussian_values(
        lambda means, _: means @ slopes, rows, background, player_of_feature=player_of_feature
    )
    return surrogate, (rows - background.mean()).to_numpy(), expected


def test_exact_surrogate_operator_matches_enumeration(surrogate_and_values):
    surrogate, scores, expected = surrogate_and_values
    np.testing.assert_allclose(
        np.tensordot(scores, surrogate.compute_exact_operator(), 1), expected, atol=1e-10
    )


def test_sampled_surrogate_operator_approximates_enumeration(surrogate_and_values):
    surrogate, scores, expected = surrogate_and_values
    operator = surrogate.estimate_operator(3000, np.random.default_rng(0))
    np.testing.assert_allclose(np.tensordot(scores, operator, 1), expected, atol=0.03)


@pytest.mark.parametrize("n_players", range(2, 10))
def test_regression_on_all_pairs_matches_enumeration(n_players):
    coalition_values, bit_weights = (
        np.random.default_rng(0).normal(size=(2**n_players, 3)),
        2 ** np.arange(n_players),
    )
    design = PairDesign(n_players, is_stochastic=False, seed=0)
    pairs = design.generate_pairs(0, design.initial_rounds)

    values, variances, _ = PairRegression(design, pairs).estimate_values(
        coalition_values[pairs @ bit_weights] - coalition_values[~pairs @ bit_weights],
        coalition_values[-1] - coalition_values[0],
    )

    np.testing.assert_allclose(
        values.T,
        enumerate_shapley_values(lambda known_mask: coalition_values[known_mask @ bit_weights], n_players),
    )
    assert not variances.any()


@pytest.mark.parametrize("n_players", [6, 40])
def test_stages_and_parts_partition_the_design(n_players):
    design = PairDesign(n_players, is_stochastic=True, seed=1)
    pair_chunks = [
        design.generate_pairs(start_round, end_round, part_index, 3)
        for start_round, end_round in [(0, 4), (4, 30)]
        for part_index in range(3)
    ]
    assert sorted(map(bytes, np.concatenate(pair_chunks))) == sorted(map(bytes, design.generate_pairs(0, 30)))


def test_distances_exclude_missing_features():
    rows, centres = make_random_rows(0, 20, missing_fraction=0.4), make_correlated_table(0, 7, 5).to_numpy()
    covariance = np.cov(make_correlated_table(1, 50, 5).T)
    squared_distances = -2 * compute_log_densities(rows, centres, np.linalg.inv(covariance))[0]
    for row, actual in zip(rows, squared_distances, strict=True):
        observed_mask = ~np.isnan(row)
        differences = (row - centres)[:, observed_mask]
        expected = (
            differences @ np.linalg.inv(covariance[np.ix_(observed_mask, observed_mask)]) * differences
        ).sum(1)
        np.testing.assert_allclose(actual - actual[0], expected - expected[0], atol=1e-4)


def test_covariance_is_unbiased_when_missing_at_random():
    complete_rows = make_correlated_table(0, 20_000, 4).to_numpy()
    complete_rows = (complete_rows - complete_rows.mean(0)) / complete_rows.std(0)
    incomplete_rows = complete_rows.copy()
    incomplete_rows[complete_rows[:, 0] > 0.3, 1] = incomplete_rows[::3, 2] = np.nan
    np.testing.assert_allclose(fit_moments(incomplete_rows, 0.0)[0], np.cov(complete_rows.T), atol=0.03)
