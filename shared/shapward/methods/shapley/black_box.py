"""Marginal Shapley values of a black-box model, as the mean of one regression per background row.

Each background row has its own coalitions, so the errors of the regressions average out, whereas averaging
the background within each coalition repeats the same error for all of its rows.
"""

import math
from bisect import bisect_left

import numpy as np

from shapward.array_types import FloatArray
from shapward.estimators.balanced_design import MIN_PAIRS_PER_SIZE, BalancedDesign
from shapward.estimators.baseline_regression import estimate_mean_values
from shapward.estimators.estimate import ShapleyEstimate
from shapward.estimators.sample_size import compute_growth_factor
from shapward.execution.computation import Computation, FinishedShards, Shard, ShardOutput, Stage
from shapward.games.baseline_games import BaselineGames
from shapward.methods.shapley.options import ShapleyOptions
from shapward.methods.shapley.sampling import compute_max_variance, format_budget_note

MAX_SHARD_PAIRS = 4096
"""The maximum number of pairs per game in one shard. It suffices to enumerate the games of 13 players."""

MAX_SHARD_GROWTH_FACTOR = 2
"""Sparse interactions reduce the variance faster than 1 / n_pairs, so larger steps would overshoot."""

TARGET_SHARD_CALLS = 500_000
MIN_DEGREES_OF_FREEDOM = 48
"""The minimum residual degrees of freedom for each explained row, for reliable standard errors."""


def estimate_sampling_calls(n_players: int, tolerance: float) -> float:
    """Return the typical number of model calls per explained row that `tolerance` requires."""
    return 0.04 * n_players / tolerance**2


class BlackBoxShapleyComputation(Computation[ShapleyEstimate]):
    """A shard is (block index, replicate index, min pairs per size, max pairs per size).

    A shard adds pairs until its block of rows meets the tolerance, so that it returns only the values and
    no coalition values. If the maximum is insufficient, later stages add independent replicates.
    """

    def __init__(
        self, games: BaselineGames, design: BalancedDesign, rows: FloatArray, options: ShapleyOptions
    ) -> None:
        self._games, self._design, self._options = games, design, options
        n_players, n_background = games.n_players, len(games.background)
        self._pairs_per_round = max(n_players, 16)
        self._initial_pairs_per_size = MIN_PAIRS_PER_SIZE + int(
            2 * MIN_DEGREES_OF_FREEDOM / (n_background * (n_players - 1))
        )
        calls_per_row = max(
            MIN_PAIRS_PER_SIZE * n_players * n_background,
            estimate_sampling_calls(n_players, options.tolerance),
        )
        block_count = min(math.ceil(len(rows) * calls_per_row / TARGET_SHARD_CALLS), len(rows))
        self._row_blocks = np.array_split(rows, block_count)

    def plan_stage(self, finished_shards: FinishedShards) -> Stage:
        max_pairs = self._options.max_rounds * self._pairs_per_round
        max_pairs_per_size = self._find_max_pairs_per_size(min(max_pairs, MAX_SHARD_PAIRS))
        if not finished_shards:
            bounds = min(self._initial_pairs_per_size, max_pairs_per_size), max_pairs_per_size
            return Stage([(block_index, 0, *bounds) for block_index in range(len(self._row_blocks))], 0.97)
        values, variances, base_values, pair_counts = self._combine_replicates(finished_shards)
        if (error_ratio := self._compute_error_ratio(values, variances, base_values)) <= 1:
            return Stage([])
        shards: list[Shard] = []
        for block_index, pair_count in enumerate(pair_counts):
            added_pairs = min(pair_count * (compute_growth_factor(error_ratio) - 1), max_pairs - pair_count)
            replicate_count = math.ceil(added_pairs / MAX_SHARD_PAIRS)
            pairs_per_size = self._find_max_pairs_per_size(added_pairs / max(replicate_count, 1))
            if pairs_per_size >= MIN_PAIRS_PER_SIZE:
                shards += [
                    (block_index, len(finished_shards) + i, pairs_per_size, pairs_per_size)
                    for i in range(replicate_count)
                ]
        return Stage(shards, 0.97)

    def _find_max_pairs_per_size(self, max_pairs: float) -> int:
        return bisect_left(
            range(1, MAX_SHARD_PAIRS),
            True,
            key=lambda count: self._design.count_pairs(count).sum() > max_pairs,
        )

    def run_shard(self, shard: Shard) -> ShardOutput:
        block_index, replicate_index, pairs_per_size, max_pairs_per_size = shard
        games, rows = self._games, self._row_blocks[block_index]
        n_background = len(games.background)
        rng = np.random.default_rng([self._options.seed, 6, block_index, replicate_index])
        permutations = rng.random((n_background, games.n_players)).argsort()
        totals = games.prediction_function(rows) - games.background_predictions[:, None]
        totals, base_values = totals.reshape(n_background, -1), games.background_predictions.mean(0)
        differences = np.empty((*totals.shape, 0))
        while True:
            regression = self._design.get_regression(pairs_per_size)
            new_differences = games.evaluate_pairs(
                rows, regression.pairs[differences.shape[2] :], permutations
            )
            differences = np.concatenate([differences, new_differences], axis=2)
            values, variances = (
                array.reshape(len(rows), -1, games.n_players).swapaxes(1, 2)
                for array in estimate_mean_values(regression, permutations, differences, totals)
            )
            error_ratio = self._compute_error_ratio(values, variances, base_values)
            if error_ratio <= 1 or pairs_per_size == max_pairs_per_size:
                return {
                    "values": values,
                    "variances": variances,
                    "base": base_values,
                    "pairs": np.array(len(regression.pairs)),
                }
            pairs_per_size = self._design.extend_pairs_per_size(
                pairs_per_size,
                min(compute_growth_factor(error_ratio), MAX_SHARD_GROWTH_FACTOR),
                max_pairs_per_size,
            )

    def _compute_error_ratio(
        self, values: FloatArray, variances: FloatArray, base_values: FloatArray
    ) -> float:
        max_variance = compute_max_variance(values, base_values, self._options.tolerance)
        return math.sqrt(variances.mean() / max_variance) if variances.any() else 0.0

    def _combine_replicates(
        self, finished_shards: FinishedShards
    ) -> tuple[FloatArray, FloatArray, FloatArray, list[int]]:
        """Return the values, variances and base values, and the pair count of each block."""
        outputs_by_block: list[list[ShardOutput]] = [[] for _ in self._row_blocks]
        for shard, shard_output in finished_shards:
            outputs_by_block[shard[0]].append(shard_output)
        values, variances, pair_counts = [], [], []
        for block_outputs in outputs_by_block:
            replicate_pair_counts = np.array([shard_output["pairs"] for shard_output in block_outputs])
            weights = replicate_pair_counts / replicate_pair_counts.sum()
            values.append(np.tensordot(weights, [output["values"] for output in block_outputs], 1))
            variances.append(np.tensordot(weights**2, [output["variances"] for output in block_outputs], 1))
            pair_counts.append(int(replicate_pair_counts.sum()))
        return np.concatenate(values), np.concatenate(variances), finished_shards[0][1]["base"], pair_counts

    def merge_shards(self, finished_shards: FinishedShards) -> ShapleyEstimate:
        values, variances, base_values, pair_counts = self._combine_replicates(finished_shards)
        has_converged = self._compute_error_ratio(values, variances, base_values) <= 1
        round_count = math.ceil(max(pair_counts) / self._pairs_per_round)
        notes = () if has_converged else (format_budget_note(round_count),)
        return ShapleyEstimate(values, np.sqrt(variances), base_values, has_converged, round_count, notes)
