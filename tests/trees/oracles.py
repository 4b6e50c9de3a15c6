"""Shapley values and interactions from their definitions, over all coalitions."""

from itertools import combinations
from math import comb

import numpy as np

from tests.support.random_ensembles import is_routed_left


def compute_coalition_values(ensemble, player_of_feature, n_players, rows, background):
    """Return v(S) with shape (coalitions, rows), where the index S is a bit mask of players.

    If `background` is None, splits on unknown players are weighted by cover.
    """
    coalitions = np.arange(1 << n_players)[:, None, None]

    def compute_expectation(node):
        feature = ensemble.feature[node]
        if feature < 0:
            return np.full((1, 1, 1), ensemble.value[node])
        row_goes_left = np.array([is_routed_left(ensemble, node, value) for value in rows[:, feature]])[
            :, None
        ]
        if background is None:
            unknown_left_probability = ensemble.cover[node + 1] / ensemble.cover[node]
        else:
            unknown_left_probability = np.array(
                [is_routed_left(ensemble, node, value) for value in background[:, feature]]
            )
        left_probability = np.where(
            coalitions >> player_of_feature[feature] & 1, row_goes_left, unknown_left_probability
        ).astype(float)
        return left_probability * compute_expectation(node + 1) + (
            1 - left_probability
        ) * compute_expectation(ensemble.right[node])

    base_margins = np.full((len(coalitions), len(rows)), ensemble.base_margin)
    return sum((compute_expectation(root).mean(axis=2) for root in ensemble.tree_offsets[:-1]), base_margins)


def _compute_interaction_index(coalition_values, players):
    n_players = len(coalition_values).bit_length() - 1
    coalitions = np.arange(len(coalition_values))
    for player in players:
        coalition_values = coalition_values[coalitions | 1 << player] - coalition_values
    n_other_players = n_players - len(players)
    disjoint_coalitions = coalitions[coalitions & sum(1 << player for player in players) == 0]
    size_weights = np.array(
        [
            1 / ((n_other_players + 1) * comb(n_other_players, coalition_size))
            for coalition_size in range(n_other_players + 1)
        ]
    )
    return size_weights[np.bitwise_count(disjoint_coalitions)] @ coalition_values[disjoint_coalitions]


def compute_shapley_values(coalition_values):
    return np.column_stack(
        [
            _compute_interaction_index(coalition_values, [i])
            for i in range(len(coalition_values).bit_length() - 1)
        ]
    )


def compute_interaction_values(coalition_values):
    """Return (rows, players, players): half-interactions, with main effects on the diagonal."""
    values = compute_shapley_values(coalition_values)
    n_players = values.shape[1]
    interactions = np.zeros((len(values), n_players, n_players))
    for i, j in combinations(range(n_players), 2):
        interactions[:, i, j] = interactions[:, j, i] = (
            _compute_interaction_index(coalition_values, [i, j]) / 2
        )
    interactions[:, range(n_players), range(n_players)] = values - interactions.sum(axis=2)
    return interactions
