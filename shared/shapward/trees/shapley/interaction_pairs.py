"""Find the pairs of players that share a path, which are the only pairs that can interact."""

from typing import Any

import numpy as np

from shapward.array_types import BoolArray, FloatArray, IntArray
from shapward.trees.jit import jit_kernel


@jit_kernel
def mark_pairs(nodes: Any, path_players: IntArray, same_path_mask: BoolArray) -> None:
    """Set `same_path_mask[i, j]` if an edge on player i is a descendant of an edge on player j."""
    for node in nodes:
        path_players[node.depth] = node.player
        if node.is_left and node.previous_depth == 0:
            for depth in range(1, node.depth):
                same_path_mask[node.player, path_players[depth]] = True


def sum_pairs(
    pairs: IntArray, half_interactions: FloatArray, n_players: int
) -> tuple[FloatArray, FloatArray]:
    """Sum `half_interactions` (pairs, rows) by player, as (rows, players), and by pair in absolute value."""
    player_totals, absolute_sums = np.zeros((n_players, half_interactions.shape[1])), np.empty(len(pairs))
    _add_to_players(pairs, half_interactions, player_totals)
    for start in range(0, len(pairs), 64):
        absolute_sums[start : start + 64] = np.abs(half_interactions[start : start + 64]).sum(axis=1)
    return player_totals.T, absolute_sums


@jit_kernel
def _add_to_players(pairs: IntArray, half_interactions: FloatArray, player_totals: FloatArray) -> None:
    for pair in range(len(pairs)):
        for player in pairs[pair]:
            player_total, pair_values = player_totals[player], half_interactions[pair]
            for row in range(len(pair_values)):
                player_total[row] += pair_values[row]
