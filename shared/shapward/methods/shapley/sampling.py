"""Estimation of Shapley values by sampling in stages, until the standard errors meet the tolerance."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from shapward.array_types import FloatArray
from shapward.estimators.estimate import ShapleyEstimate
from shapward.estimators.kernel_regression import PairRegression
from shapward.estimators.paired_coalitions import PairDesign, SampleSize
from shapward.estimators.sample_size import (
    TARGET_ERROR_RATIO,
    compute_growth_factor,
    compute_next_rounds,
    count_shards,
)
from shapward.execution.computation import Computation, FinishedShards, Shard, ShardOutput, Stage
from shapward.games.prediction_game import PredictionGame
from shapward.methods.shapley.dependence_errors import estimate_dependence_variances
from shapward.methods.shapley.options import ShapleyOptions

MAX_BLOCK_ROWS = 1024
TOLERANCE_SAFETY_FACTOR = 0.92
"""Sampling stops slightly below the tolerance, because the actual error varies around the standard error."""

BATCH_COUNT = 16
"""Number of independent batches of surrogate permutations. Their variance gives the standard error."""

PAIR_SHARD, PERMUTATION_SHARD, OPERATOR_SHARD, TOTALS_SHARD = range(4)
"""The shard types:

- (PAIR_SHARD, block index, start round, end round, part index, part count): the game minus the surrogate.
  If either round is truncated, the omitted pair counts of both follow;
- (PERMUTATION_SHARD, start count, end count): the surrogate's operator, from permutation pairs in each batch;
- (OPERATOR_SHARD,): the surrogate's exact operator;
- (TOTALS_SHARD, block index): the predictions minus the base values.
"""


def compute_max_variance(values: FloatArray, base_values: FloatArray, tolerance: float) -> float:
    """Return the mean variance of `values` at which sampling stops."""
    # The rounding error term lets a run converge when all values are zero.
    rounding_error = 1e-12 * np.abs(base_values).max()
    return (TOLERANCE_SAFETY_FACTOR * tolerance) ** 2 * (values**2).mean() + rounding_error**2


def format_budget_note(round_count: int) -> str:
    return (
        f"Sampling ended on its budget of {round_count:,} rounds before it met the tolerance. The standard "
        "errors say how far it got."
    )


@dataclass(frozen=True)
class _InterimEstimate:
    """The current values of the active players, and the mean variances from pairs and from permutations."""

    values: FloatArray
    variances: FloatArray
    pair_variance: float
    permutation_variance: float
    max_variance: float
    sample_size: SampleSize
    permutation_count: int
    size_variances: FloatArray

    @property
    def has_converged(self) -> bool:
        return bool(self.pair_variance + self.permutation_variance <= self.max_variance)


class SampledShapleyComputation(Computation[ShapleyEstimate]):
    def __init__(
        self, game: PredictionGame, rows: FloatArray, n_players: int, options: ShapleyOptions
    ) -> None:
        self._game, self._rows, self._n_players = game, rows, n_players
        self._tolerance, self._max_rounds, self._seed = options.tolerance, options.max_rounds, options.seed
        self._row_blocks = np.array_split(rows, math.ceil(len(rows) / MAX_BLOCK_ROWS))
        self._cached_estimate: tuple[int, _InterimEstimate] | None = None

    @cached_property
    def _design(self) -> PairDesign:
        return PairDesign(len(self._game.active_players), self._game.is_stochastic, self._seed)

    def plan_stage(self, finished_shards: FinishedShards) -> Stage:
        if not finished_shards:
            return self._plan_first_stage()
        estimate = self._get_estimate(finished_shards)
        if estimate.has_converged:
            return Stage([])
        # Allocate time to pairs and to permutations in proportion to sqrt(variance * cost).
        variances = np.array([estimate.pair_variance, estimate.permutation_variance])
        spent_seconds = np.array(
            [
                len(self._row_blocks) * self._estimate_pair_seconds(self._count_pairs(estimate.sample_size)),
                self._estimate_permutation_seconds(estimate.permutation_count),
            ]
        )
        allocation_weights = np.sqrt(variances * spent_seconds)
        error_ratios = np.sqrt(
            allocation_weights
            * allocation_weights.sum()
            / (np.maximum(spent_seconds, 1e-12) * estimate.max_variance)
        )
        shards: list[Shard] = []
        if error_ratios[0] > TARGET_ERROR_RATIO:
            shards = self._plan_pair_shards(
                estimate.sample_size, self._extend_sample(estimate, error_ratios[0])
            )
        if error_ratios[1] > TARGET_ERROR_RATIO and (shards or error_ratios[0] <= TARGET_ERROR_RATIO):
            shards += self._plan_permutation_shards(
                estimate.permutation_count,
                compute_next_rounds(estimate.permutation_count, error_ratios[1], self._max_rounds),
            )
        return Stage(shards, 0.97)

    def _extend_sample(self, estimate: _InterimEstimate, error_ratio: float) -> SampleSize:
        """Return the next stage's sample size. After a truncated round, it ends within that round."""
        end_round, omitted_count = estimate.sample_size
        growth_factor = compute_growth_factor(error_ratio)
        if not omitted_count:
            end_round = self._design.extend_rounds(end_round, growth_factor, self._max_rounds)
        # Truncation depends on the tolerance, so the upper limit of `growth_factor` does not apply.
        variance_ratio = max(growth_factor, (error_ratio / TARGET_ERROR_RATIO) ** 2)
        return self._design.truncate_stage(
            estimate.sample_size, end_round, estimate.size_variances, variance_ratio
        )

    def _plan_first_stage(self) -> Stage:
        shards: list[Shard] = [(TOTALS_SHARD, block_index) for block_index in range(len(self._row_blocks))]
        if len(self._game.active_players) < 2:
            return Stage(shards)
        if (surrogate := self._game.surrogate) is not None:
            shards += (
                [(OPERATOR_SHARD,)] if surrogate.is_enumerable() else self._plan_permutation_shards(0, 4)
            )
        end = SampleSize(min(self._design.initial_rounds, self._max_rounds))
        return Stage(shards + self._plan_pair_shards(SampleSize(0), end), 0.25)

    def _count_pairs(self, sample_size: SampleSize) -> int:
        return int(self._design.count_pairs(*sample_size).sum())

    def _estimate_pair_seconds(self, n_pairs: int) -> float:
        return 2 * n_pairs * self._game.estimate_seconds(len(self._row_blocks[0]))

    def _plan_pair_shards(self, start: SampleSize, end: SampleSize) -> list[Shard]:
        n_pairs = self._count_pairs(end) - self._count_pairs(start)
        part_count = min(count_shards(self._estimate_pair_seconds(n_pairs), len(self._row_blocks)), n_pairs)
        omitted_counts = start.omitted_count, end.omitted_count
        suffix = omitted_counts if any(omitted_counts) else ()
        return [
            (PAIR_SHARD, block_index, start.round_count, end.round_count, part_index, part_count, *suffix)
            for block_index in range(len(self._row_blocks))
            for part_index in range(part_count)
        ]

    def _estimate_permutation_seconds(self, permutation_count: int) -> float:
        feature_count = self._rows.shape[1]
        return (
            2 * BATCH_COUNT * permutation_count * (4e-5 + 1e-8 * feature_count**2 + 3e-11 * feature_count**3)
        )

    def _plan_permutation_shards(self, start_count: int, end_count: int) -> list[Shard]:
        part_count = min(
            count_shards(self._estimate_permutation_seconds(end_count - start_count)), end_count - start_count
        )
        boundaries = [
            start_count + (end_count - start_count) * part_index // max(part_count, 1)
            for part_index in range(part_count + 1)
        ]
        return [
            (PERMUTATION_SHARD, *boundaries[part_index : part_index + 2]) for part_index in range(part_count)
        ]

    def run_shard(self, shard: Shard) -> ShardOutput:
        shard_type, *shard_arguments = shard
        game, rng = self._game, np.random.default_rng([self._seed, 2, *shard])
        if shard_type == TOTALS_SHARD:
            return {
                "totals": game.prediction_function(self._row_blocks[shard_arguments[0]]) - game.base_values
            }
        if shard_type == PAIR_SHARD:
            return self._evaluate_pairs(self._row_blocks[shard_arguments[0]], shard_arguments[1:], rng)
        assert game.surrogate is not None
        if shard_type == OPERATOR_SHARD:
            return {"operators": game.surrogate.compute_exact_operator()[None]}
        permutation_count = shard_arguments[1] - shard_arguments[0]
        return {
            "operators": np.array(
                [game.surrogate.estimate_operator(permutation_count, rng) for _ in range(BATCH_COUNT)]
            )
        }

    def _evaluate_pairs(
        self, rows: FloatArray, design_arguments: list[int], rng: np.random.Generator
    ) -> ShardOutput:
        pairs = self._design.generate_pairs(*design_arguments)
        member_indices = rng.integers(self._game.member_count, size=len(pairs))
        coalition_values = self._game.evaluate_coalitions(
            np.vstack([pairs, ~pairs]), rows, rng, np.tile(member_indices, 2)
        )
        differences = np.subtract(*np.split(coalition_values, 2))
        if (surrogate := self._game.surrogate) is not None:
            unique_pairs, pair_indices = np.unique(pairs, axis=0, return_inverse=True)
            slopes = np.array(
                [
                    surrogate.compute_coefficients(coalition) - surrogate.compute_coefficients(~coalition)
                    for coalition in unique_pairs
                ]
            )
            differences -= np.tensordot(slopes, surrogate.compute_scores(rows), (1, 1)).transpose(0, 2, 1)[
                pair_indices
            ]
        return {
            "pairs": pairs,
            "members": member_indices,
            "differences": differences.astype(np.float32) if self._game.is_stochastic else differences,
        }

    def _get_estimate(self, finished_shards: FinishedShards) -> _InterimEstimate:
        if self._cached_estimate is None or self._cached_estimate[0] != len(finished_shards):
            self._cached_estimate = len(finished_shards), self._compute_estimate(finished_shards)
        return self._cached_estimate[1]

    def _compute_estimate(self, finished_shards: FinishedShards) -> _InterimEstimate:
        totals = [
            shard_output["totals"] for shard, shard_output in finished_shards if shard[0] == TOTALS_SHARD
        ]
        if (n_active := len(self._game.active_players)) < 2:
            values = np.concatenate(totals)[:, None][:, :n_active]
            return _InterimEstimate(
                values, np.zeros_like(values), 0, 0, 0, SampleSize(0), 0, np.zeros((2, 0))
            )
        outputs_by_block = self._group_pair_outputs(finished_shards)
        operators, permutation_count, sample_size = np.zeros(()), 0, SampleSize(0)
        for shard, shard_output in finished_shards:
            if shard[0] == PAIR_SHARD:
                sample_size = SampleSize(shard[3], *shard[7:])
            elif shard[0] == OPERATOR_SHARD:
                operators = shard_output["operators"]
            elif shard[0] == PERMUTATION_SHARD:
                operators = (
                    operators * permutation_count + shard_output["operators"] * (shard[2] - permutation_count)
                ) / shard[2]
                permutation_count = shard[2]
        regression = PairRegression(
            self._design, np.concatenate([shard_output["pairs"] for shard_output in outputs_by_block[0]])
        )

        shape = len(self._rows), n_active, totals[0].shape[1]
        values, variances, permutation_variance, start_row = np.zeros(shape), np.zeros(shape), 0.0, 0
        size_variances = np.zeros((2, len(self._design.coalition_sizes)))
        for rows, block_totals, block_outputs in zip(self._row_blocks, totals, outputs_by_block, strict=True):
            row_slice, start_row = slice(start_row, start_row + len(rows)), start_row + len(rows)
            if (surrogate := self._game.surrogate) is not None:
                batch_values = np.tensordot(surrogate.compute_scores(rows), operators, (1, 1))
                values[row_slice] = batch_values.mean(1)
                variances[row_slice] = batch_values.var(1) / (BATCH_COUNT - 1)
                permutation_variance += variances[row_slice].sum() / variances.size
            differences = np.concatenate(
                [shard_output["differences"] for shard_output in block_outputs], dtype=np.float64
            )
            *regression_estimates, block_size_variances = regression.estimate_values(
                differences.reshape(len(differences), -1), (block_totals - values[row_slice].sum(1)).ravel()
            )
            size_variances += block_size_variances
            for accumulator, increment in zip((values, variances), regression_estimates, strict=True):
                accumulator[row_slice] += increment.reshape(n_active, len(rows), -1).transpose(1, 0, 2)
        max_variance = compute_max_variance(values, self._game.base_values, self._tolerance)
        pair_variance = max(variances.mean() - permutation_variance, 0)
        return _InterimEstimate(
            values,
            variances,
            pair_variance,
            permutation_variance,
            max_variance,
            sample_size,
            permutation_count,
            size_variances,
        )

    def merge_shards(self, finished_shards: FinishedShards) -> ShapleyEstimate:
        estimate = self._get_estimate(finished_shards)
        values, errors = np.zeros((2, len(self._rows), self._n_players, estimate.values.shape[2]))
        values[:, self._game.active_players], errors[:, self._game.active_players] = (
            estimate.values,
            np.sqrt(estimate.variances),
        )
        notes, round_count = self._game.notes, estimate.sample_size.round_count
        if not estimate.has_converged:
            notes.append(format_budget_note(round_count))
        shapley_estimate = ShapleyEstimate(
            values, errors, self._game.base_values, estimate.has_converged, round_count, tuple(notes)
        )
        if not self._game.dependence_fit:
            return shapley_estimate
        dependence_variances = estimate_dependence_variances(
            self._game,
            self._design,
            self._row_blocks,
            self._group_pair_outputs(finished_shards),
            estimate.variances,
            self._seed,
        )
        total_errors = np.zeros_like(errors)
        total_errors[:, self._game.active_players] = np.sqrt(estimate.variances + dependence_variances)
        return replace(
            shapley_estimate, total_errors=total_errors, dependence_fit=self._game.dependence_fit.table
        )

    def _group_pair_outputs(self, finished_shards: FinishedShards) -> list[list[ShardOutput]]:
        """Return the outputs of the pair shards for each row block."""
        outputs_by_block: list[list[ShardOutput]] = [[] for _ in self._row_blocks]
        for shard, shard_output in finished_shards:
            if shard[0] == PAIR_SHARD:
                outputs_by_block[shard[1]].append(shard_output)
        return outputs_by_block
