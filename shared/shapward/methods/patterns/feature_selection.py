"""Feature ranking, and selection of the number of important features (CLE-SH, section 2)."""

import numpy as np
import pandas as pd

from shapward.array_types import FloatArray
from shapward.methods.patterns.options import PatternsOptions
from shapward.statistics.hypothesis_tests import compare_paired


def rank_features(values: FloatArray, options: PatternsOptions) -> pd.DataFrame:
    """Rank the players of `values` (n_rows, n_players) by descending mean |value|, indexed by player.

    Column `cut` marks a rank that differs significantly from the next. Adjacent ranks are tested only up
    to the first such cutoff after `options.candidate_num_max`.
    """
    mean_abs = np.abs(values).mean(axis=0)
    ranked_players = np.argsort(-mean_abs, kind="stable")
    test_names: list[str | None] = [None] * len(ranked_players)
    adjacent_p_values = np.full(len(ranked_players), np.nan)
    for i in range(len(ranked_players) - 1):
        current_magnitudes, next_magnitudes = np.abs(values[:, ranked_players[i : i + 2]]).T
        test_names[i], adjacent_p_values[i] = compare_paired(
            current_magnitudes, next_magnitudes, options.selection_test
        )
        if i >= options.candidate_num_max and adjacent_p_values[i] < options.p_feature_selection:
            break
    ranks = np.arange(1, len(ranked_players) + 1)
    cutoff_mask = (adjacent_p_values < options.p_feature_selection) | (ranks == len(ranked_players))
    selected_count = options.manual_num or _choose_feature_count(
        list(ranks[cutoff_mask]), options.candidate_num_min, options.candidate_num_max
    )
    columns = {
        "rank": ranks,
        "mean_abs": mean_abs[ranked_players],
        "test": pd.array(test_names, "string"),
        "p_next": adjacent_p_values,
    }
    return pd.DataFrame(
        columns | {"cut": cutoff_mask, "selected": ranks <= selected_count}, index=ranked_players
    )


def _choose_feature_count(cutoffs: list[int], min_count: int, max_count: int) -> int:
    """Return the cutoff in [`min_count`, `max_count`] that is farthest from the next, the lowest on ties."""
    distances_by_cutoff = {
        cutoff: distance
        for cutoff, distance in zip(cutoffs, np.diff(cutoffs), strict=False)
        if min_count <= cutoff <= max_count and distance > 1
    }
    if distances_by_cutoff:
        return max(distances_by_cutoff, key=distances_by_cutoff.__getitem__)
    return cutoffs[-1] if cutoffs[-1] <= max_count else min_count
