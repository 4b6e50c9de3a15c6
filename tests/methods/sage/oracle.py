"""Brute-force SAGE: enumerate every coalition, row and background row."""

from math import comb

import numpy as np
import pandas as pd


def to_frame(rows):
    return pd.DataFrame(rows, columns=[f"x{j}" for j in range(rows.shape[1])])


def compute_squared_error(y, mean_response):
    return (y - mean_response[:, 0]) ** 2


def compute_cross_entropy(y, mean_response):
    probabilities = (
        np.column_stack([1 - mean_response, mean_response]) if mean_response.shape[1] == 1 else mean_response
    )
    return -np.log(np.maximum(probabilities[np.arange(len(y)), y.astype(int)], 1e-12))


def compute_poisson_deviance(y, mean_response):
    return 2 * (y * np.log(np.maximum(y, 1) / mean_response[:, 0]) - y + mean_response[:, 0])


def compute_shapley_values(evaluate_coalition, n_players):
    """Return the exact Shapley values of `evaluate_coalition`, which takes a boolean mask of the players."""
    coalitions = (np.arange(1 << n_players)[:, None] >> np.arange(n_players) & 1).astype(bool)
    coalition_values = np.array([evaluate_coalition(coalition) for coalition in coalitions])
    values = np.zeros(n_players)
    for coalition, player in zip(*np.nonzero(~coalitions), strict=True):
        weight = 1 / (n_players * comb(n_players - 1, int(coalitions[coalition].sum())))
        values[player] += weight * (coalition_values[coalition | 1 << player] - coalition_values[coalition])
    return values


def compute_marginal_sage(predict, rows, y, background, loss, player_of_feature=None):
    """Return exact marginal SAGE values. `predict` returns responses of shape (n_rows, n_outputs)."""
    player_of_feature = (
        np.arange(rows.shape[1]) if player_of_feature is None else np.asarray(player_of_feature)
    )

    def evaluate_coalition(coalition):
        hybrid_rows = np.where(coalition[player_of_feature], rows[:, None], background).reshape(
            -1, rows.shape[1]
        )
        return -loss(y, predict(hybrid_rows).reshape(len(rows), len(background), -1).mean(axis=1)).mean()

    return compute_shapley_values(evaluate_coalition, player_of_feature.max() + 1)


def assert_within_errors(result, expected):
    assert np.ptp(expected) > 20 * result.errors.max(), "result.errors exceeds 1/20 of the range of expected"
    np.testing.assert_array_less(np.abs(result.values - expected), 4.5 * result.errors + 1e-12)


def compute_gaussian_sage(compute_mean_response, rows, y, background, loss, player_of_feature=None):
    """Return exact conditional SAGE values under a Gaussian fitted to `background`.

    `compute_mean_response(conditional_means, covariance)` returns the model's expected response.
    """
    player_of_feature = (
        np.arange(rows.shape[1]) if player_of_feature is None else np.asarray(player_of_feature)
    )
    feature_means, covariance = background.mean(axis=0), np.cov(background.T)

    def evaluate_coalition(coalition):
        known_mask = coalition[player_of_feature]
        if not known_mask.any():
            base_response = compute_mean_response(background, 0 * covariance).mean(axis=0)
            return -loss(y, np.tile(base_response, (len(rows), 1))).mean()
        slopes = np.linalg.solve(covariance[np.ix_(known_mask, known_mask)], covariance[known_mask])
        conditional_means = feature_means + (rows - feature_means)[:, known_mask] @ slopes
        return -loss(
            y, compute_mean_response(conditional_means, covariance - covariance[:, known_mask] @ slopes)
        ).mean()

    return compute_shapley_values(evaluate_coalition, player_of_feature.max() + 1)
