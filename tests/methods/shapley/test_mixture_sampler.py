"""The mixture's conditional draws against closed forms, for given parameters."""

import itertools

import numpy as np
import pytest
from scipy import stats

from shapward.games.dependence.mixture.encoding import ColumnSupport, MixtureEncoder
from shapward.games.dependence.mixture.parameters import Mixture
from shapward.games.samplers.base import SampleRequest
from shapward.games.samplers.coordinate_transforms import FeatureTransforms, create_observed_transform
from shapward.games.samplers.mixture import MixtureMember, MixtureSampler

SCORE_COUNT, FACTOR_COUNT, COMPONENT_COUNT = 5, 2, 3
STATE_COUNTS = (3, 2)
"""Two categorical columns follow the numeric ones. The first has shifts."""

# Evenly spaced values with variance 1 are their own scores, and the mixture stays well inside their range.
GRID = np.linspace(-1, 1, 4001) / np.linspace(-1, 1, 4001).std()


@pytest.fixture(scope="module")
def mixture():
    rng = np.random.default_rng(0)
    precision_roots = rng.normal(size=(COMPONENT_COUNT, FACTOR_COUNT, 6))
    residual_root = rng.normal(size=(SCORE_COUNT, 8)) * 0.04
    return Mixture(
        weights=np.array([0.5, 0.3, 0.2]),
        means=rng.normal(size=(FACTOR_COUNT, COMPONENT_COUNT)),
        precisions=(precision_roots @ precision_roots.mT).T,
        state_probabilities=np.vstack([rng.dirichlet(np.ones(n), COMPONENT_COUNT).T for n in STATE_COUNTS]),
        state_shifts=np.vstack([rng.normal(size=(3, FACTOR_COUNT)), np.zeros((2, FACTOR_COUNT))]),
        offsets=rng.normal(size=SCORE_COUNT) * 0.05,
        loadings=rng.normal(size=(SCORE_COUNT, FACTOR_COUNT)) * 0.12,
        residual_covariance=residual_root @ residual_root.T,
    )


def draw_rows(mixture, row, known_mask, repeat_count):
    columns = [GRID] * SCORE_COUNT + [np.arange(len(GRID)) % n * 1.0 for n in STATE_COUNTS]
    categorical_mask = np.arange(len(columns)) >= SCORE_COUNT
    transforms = FeatureTransforms(map(create_observed_transform, columns, categorical_mask))
    supports = list(map(ColumnSupport.from_column, columns, categorical_mask))
    encoder = MixtureEncoder(supports, transforms, np.zeros(len(columns)))
    sampler = MixtureSampler([MixtureMember(mixture, encoder, transforms)])
    request = SampleRequest(known_mask, known_mask.sum(), repeat_count)
    (batch,) = sampler.draw_rows(row[None], [request], np.random.default_rng(1))
    return batch.materialize_rows(row[None], range(repeat_count))


def compute_conditional_moments(mixture, row, known_mask):
    """Enumerate components and categories, and condition each dense Gaussian on the observed known scores."""
    observed = np.flatnonzero((known_mask & ~np.isnan(row))[:SCORE_COUNT])
    weights, first_moments, second_moments = [], [], []
    for k, *categories in itertools.product(range(COMPONENT_COUNT), *map(range, STATE_COUNTS)):
        if (known_mask[SCORE_COUNT:] & (row[SCORE_COUNT:] != categories)).any():
            continue
        states = np.add(categories, [0, STATE_COUNTS[0]])
        mean = mixture.offsets + mixture.loadings @ (
            mixture.means[:, k] + mixture.state_shifts[states].sum(0)
        )
        covariance = mixture.loadings @ np.linalg.inv(mixture.precisions[..., k]) @ mixture.loadings.T
        covariance += mixture.residual_covariance
        observed_covariance = covariance[np.ix_(observed, observed)]
        likelihood = (
            stats.multivariate_normal.pdf(row[observed], mean[observed], observed_covariance)
            if len(observed)
            else 1
        )
        weights.append(mixture.weights[k] * mixture.state_probabilities[states, k].prod() * likelihood)
        slopes = covariance[:, observed] @ np.linalg.inv(observed_covariance)
        first_moments.append(np.r_[mean + slopes @ (row[observed] - mean[observed]), categories])
        conditional_covariance = np.pad(covariance - slopes @ covariance[observed], (0, len(categories)))
        second_moments.append(conditional_covariance + np.outer(first_moments[-1], first_moments[-1]))
    mean = np.average(first_moments, 0, weights)
    return mean, np.average(second_moments, 0, weights) - np.outer(mean, mean)


@pytest.mark.parametrize("missing_indices", [[], [0], [0, 2]])
@pytest.mark.parametrize("known_indices", [[], [0], [0, 1, 2], [0, 1, 2, 5], [0, 2, 6], [0, 1, 2, 3, 4]])
def test_draws_have_the_conditional_mean_and_covariance(mixture, known_indices, missing_indices):
    row, known_mask = np.array([0.1, -0.15, 0.05, 0.1, -0.1, 2, 1]), np.isin(np.arange(7), known_indices)
    row[missing_indices] = np.nan
    expected_mean, expected_covariance = compute_conditional_moments(mixture, row, known_mask)

    draws = draw_rows(mixture, row, known_mask, 8000)

    np.testing.assert_array_equal(draws[:, known_mask], np.tile(row[known_mask], (len(draws), 1)))
    scales = np.sqrt(np.diag(expected_covariance)[~known_mask])
    standardized_draws = (draws - expected_mean)[:, ~known_mask] / scales
    np.testing.assert_allclose(standardized_draws.mean(axis=0), 0, atol=0.02)
    np.testing.assert_allclose(
        standardized_draws.T @ standardized_draws / len(draws),
        expected_covariance[np.ix_(~known_mask, ~known_mask)] / np.outer(scales, scales),
        atol=0.04,
    )
