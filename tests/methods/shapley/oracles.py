"""Reference Shapley values by enumeration, and games with closed-form coalition values."""

import itertools
import math

import numpy as np
import pandas as pd


def enumerate_shapley_values(value_function, n_players):
    """Return Shapley values (n_rows, n_players, ...). `value_function` maps a mask to (n_rows, ...)."""
    coalition_values = {
        known_mask: np.asarray(value_function(np.array(known_mask)))
        for known_mask in itertools.product([False, True], repeat=n_players)
    }
    values = []
    for j in range(n_players):
        weighted_contributions = [
            (coalition_values[(*known_mask[:j], True, *known_mask[j + 1 :])] - coalition_values[known_mask])
            / math.comb(n_players - 1, sum(known_mask))
            for known_mask in coalition_values
            if not known_mask[j]
        ]
        values.append(sum(weighted_contributions) / n_players)
    return np.stack(values, axis=1)


def compute_marginal_values(predict, rows, background):
    def evaluate_coalition(known_mask):
        return [predict(np.where(known_mask, row, background)).mean(0) for row in rows]

    return enumerate_shapley_values(evaluate_coalition, rows.shape[1])


def compute_gaussian_values(compute_expectation, rows, background, base_value=None, player_of_feature=None):
    """Return conditional Gaussian values. `compute_expectation(means, covariance)` is the mean prediction."""
    rows, background = np.asarray(rows), np.asarray(background)
    mean, covariance = background.mean(0), np.cov(background.T)
    player_of_feature = np.arange(len(mean)) if player_of_feature is None else np.asarray(player_of_feature)

    def evaluate_coalition(coalition):
        known_mask = coalition[player_of_feature]
        if base_value is not None and not known_mask.any():
            return np.full(len(rows), base_value)
        slopes = covariance[:, known_mask] @ np.linalg.inv(covariance[np.ix_(known_mask, known_mask)])
        return compute_expectation(
            mean + (rows - mean)[:, known_mask] @ slopes.T, covariance - slopes @ covariance[known_mask]
        )

    return enumerate_shapley_values(evaluate_coalition, player_of_feature.max() + 1)


def make_correlated_table(seed, n_rows, n_features):
    rng = np.random.default_rng(seed)
    latent_component = rng.normal(size=(n_rows, 2)) @ np.random.default_rng(0).normal(size=(2, n_features))
    return to_dataframe(0.6 * latent_component + 0.7 * rng.normal(size=(n_rows, n_features)))


def to_dataframe(rows):
    return pd.DataFrame(rows, columns=[f"x{j}" for j in range(rows.shape[1])])


class NonlinearModel:
    """A linear model plus `nonlinearity` times four cosine terms, with a closed-form Gaussian expectation."""

    def __init__(self, n_features, nonlinearity):
        rng = np.random.default_rng(1)
        self.slopes, self.nonlinearity = rng.normal(size=n_features), nonlinearity
        self.directions = rng.normal(size=(n_features, 4)) * (rng.random((n_features, 4)) < 0.5) * 0.7

    def __call__(self, table):
        return self.compute_expectation(np.asarray(table), np.zeros((len(self.slopes),) * 2))

    def compute_expectation(self, means, covariance):
        damping = np.exp(-np.diag(self.directions.T @ covariance @ self.directions) / 2)
        return means @ self.slopes + self.nonlinearity * np.cos(means @ self.directions + 1) @ damping


def compute_relative_error(values, expected):
    return np.linalg.norm(np.asarray(values) - np.asarray(expected)) / np.linalg.norm(expected)


def assert_within_errors(result, expected):
    """Assert that `result` converged and differs from `expected` by at most 1.7 standard errors in norm."""
    differences = result.values.to_numpy() - expected
    assert np.linalg.norm(differences) <= 1.7 * np.linalg.norm(result.errors) + 1e-9
    assert result.converged
    assert result.precision <= result.options.tolerance
