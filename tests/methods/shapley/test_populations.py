"""The population generator against a closed form and against its own joint distribution."""

from itertools import combinations
from math import factorial

import numpy as np
import pytest
from scipy import stats

from tests.methods.shapley import populations


def test_true_values_of_linear_model_match_gaussian_closed_form():
    rng = np.random.default_rng(0)
    population = populations.create_gaussian(8, rng)
    covariance = population.distribution.covariances[0]
    coefficients, rows = rng.normal(size=8), population.draw_rows(3, rng)

    def compute_conditional_mean(known):
        return rows[:, known] @ np.linalg.solve(covariance[known][:, known], covariance[known] @ coefficients)

    expected = np.zeros((3, 8))
    for player in range(8):
        for size in range(8):
            weight = factorial(size) * factorial(7 - size) / factorial(8)
            for others in combinations(set(range(8)) - {player}, size):
                gain = compute_conditional_mean([*others, player]) - compute_conditional_mean([*others])
                expected[:, player] += weight * gain

    actual, _ = populations.compute_true_values(
        population, lambda inputs: inputs @ coefficients, rows, np.arange(8), rng
    )
    # Antithetic draws have no Monte Carlo error for a linear model.
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("kind", populations.KINDS)
@pytest.mark.parametrize("known_columns", [(0, 3, 6), (1, 2, 4, 5, 7)])
def test_conditional_resampling_preserves_joint_distribution(kind, known_columns):
    rng = np.random.default_rng(0)
    population = populations.KINDS[kind](8, rng)
    rows = population.draw_rows(2000, rng)
    known = np.isin(np.arange(8), known_columns)
    draw = population.distribution.create_sampler(rows)
    resampled = rows.copy()
    resampled[:, ~known] = draw(known, np.flatnonzero(~known), 2, populations.BalancedNoise(rng))[:, 0]

    ranks = stats.rankdata(np.nan_to_num(np.vstack([rows, resampled]), nan=-1e9), axis=0)
    scores = np.column_stack([np.ones(len(ranks)), stats.zscore(ranks), stats.zscore(ranks) ** 2])
    differences = np.subtract(*np.split(scores[:, :, None] * scores[:, None], 2))
    standard_errors = differences.std(axis=0) / np.sqrt(len(rows))
    assert (np.abs(differences.mean(axis=0)) <= 4.5 * standard_errors + 1e-9).all()
