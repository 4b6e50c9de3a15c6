"""The permutation estimator: each round evaluates permutations of the players on a block of rows.

The variance between rows is much larger than that between permutations. The rows are therefore partitioned
into random blocks that are evaluated cyclically, and row sampling adds no error after one epoch (a pass over
all blocks). Each round evaluates two independent permutations, each with its reverse, so the standard errors
after any number of rounds are those of a two-stage sample.

With `_LARGE_BLOCK_COUNT` blocks or more, sampling usually stops within the first epoch. Each permutation then
uses a different block, and the second permutation of a block is deferred to the second epoch.
"""

from collections.abc import Sequence

import numpy as np

from shapward.array_types import FloatArray, IntArray
from shapward.execution.computation import ShardOutput
from shapward.methods.sage.estimators.base import SageEstimate, SageEstimator, compute_control_weight

_REPLICATES_PER_ROUND = 2
_LARGE_BLOCK_COUNT = 128
_INITIAL_ROUND_BOUNDS = (16, 64)
_INITIAL_STAGE_SECONDS = 0.25
"""Time budget of the first stage, which runs as many rounds as fit, to stabilize the standard errors."""


class PermutationEstimator(SageEstimator):
    name = "permutation"

    @property
    def initial_rounds(self) -> int:
        return int(np.clip(_INITIAL_STAGE_SECONDS / self.estimate_seconds(0, 1), *_INITIAL_ROUND_BOUNDS))

    def estimate_epoch_seconds(self) -> float:
        """Estimate the duration of one epoch, which eliminates the row sampling error."""
        return self.estimate_seconds(0, max(self._n_blocks, _INITIAL_ROUND_BOUNDS[0]))

    def get_round_limit(self, completed_rounds: int) -> int | None:
        # The standard errors decrease discontinuously at the end of an epoch.
        if (
            self._n_blocks >= _LARGE_BLOCK_COUNT
            and completed_rounds < self._n_blocks // _REPLICATES_PER_ROUND
        ):
            return self._n_blocks // _REPLICATES_PER_ROUND
        return self._n_blocks if completed_rounds < self._n_blocks else None

    def estimate_seconds(self, start: int, stop: int) -> float:
        return (
            (stop - start)
            * 2
            * _REPLICATES_PER_ROUND
            * self.game.estimate_seconds(len(self.game.active_players) + 1)
        )

    def sample_rounds(self, start: int, stop: int) -> ShardOutput:
        """Sample the marginal contributions in rounds `start` to `stop`.

        The array "gains" has shape (n_replicates, 2, n_players). Axis 1 is the game and its control variate.
        """
        n_players, contributions = len(self.game.active_players), []
        prefix_lengths = np.tile(np.arange(n_players + 1), (2, 1))
        for round_index in range(start, stop):
            rng = self._create_rng(round_index)
            for block_index in self._assign_blocks(
                round_index * _REPLICATES_PER_ROUND + np.arange(_REPLICATES_PER_ROUND)
            ):
                row_indices, permutation = self._get_block_indices(block_index), rng.permutation(n_players)
                coalition_values = self.game.evaluate_prefixes(
                    row_indices, np.array([permutation, permutation[::-1]]), prefix_lengths, rng
                )
                forward_increments, reverse_increments = np.diff(coalition_values, axis=1) * (
                    self._n_blocks / self._n_rows / 2
                )
                contributions.append(
                    (forward_increments + reverse_increments[::-1])[np.argsort(permutation)].T
                )
                contributions[-1][1] -= self.game.sample_control_values(rng)
        return {"gains": np.array(contributions)}

    def estimate_values(
        self, round_outputs: Sequence[ShardOutput], control_values: FloatArray, loss_reduction: float
    ) -> SageEstimate:
        contributions = np.concatenate([shard_output["gains"] for shard_output in round_outputs])
        means, deviations, degrees_of_freedom = self._compute_two_stage_statistics(contributions)
        residuals, control_deviations = deviations[:, 0], deviations[:, 1]
        control_weight = compute_control_weight(
            (residuals * control_deviations).sum(), (control_deviations**2).sum()
        )
        values, residuals = (
            means[0] - control_weight * (means[1] - control_values),
            residuals - control_weight * control_deviations,
        )
        if residuals.any():
            # Enforce efficiency: distribute the difference from the known sum in proportion to the variances.
            variance_fractions = (residuals**2).sum(axis=0) / (residuals**2).sum()
            values += variance_fractions * (loss_reduction - values.sum())
            residuals -= variance_fractions * residuals.sum(axis=1, keepdims=True)
        # Standard errors from few skewed rounds are biased low. Inflate them slightly more than Student's t.
        return SageEstimate(values, np.linalg.norm(residuals, axis=0) * (1 + 3 / degrees_of_freedom))

    def _assign_blocks(self, replicate_indices: IntArray) -> IntArray:
        return (
            replicate_indices
            if self._n_blocks >= _LARGE_BLOCK_COUNT
            else replicate_indices // _REPLICATES_PER_ROUND
        ) % self._n_blocks

    def _compute_two_stage_statistics(self, contributions: FloatArray) -> tuple[FloatArray, FloatArray, int]:
        """Return the mean over blocks, terms whose squares sum to its variance, and degrees of freedom."""
        block_indices = self._assign_blocks(np.arange(len(contributions)))
        replicate_counts = np.bincount(block_indices)[:, None, None]
        sampled_block_count = len(replicate_counts)
        block_means = np.zeros((sampled_block_count, *contributions.shape[1:]))
        np.add.at(block_means, block_indices, contributions)
        block_means /= replicate_counts
        block_deviations = (block_means - block_means.mean(axis=0)) / np.sqrt(
            sampled_block_count * max(sampled_block_count - 1, 1)
        )
        if (
            replicate_counts.min() == 1
        ):  # Without replicates, all variance is treated as permutation variance.
            return block_means.mean(axis=0), block_deviations, sampled_block_count - 1
        within_block_terms = (contributions - block_means[block_indices]) / np.sqrt(
            sampled_block_count * self._n_blocks * replicate_counts * (replicate_counts - 1)
        )[block_indices]
        between_block_terms = block_deviations * np.sqrt(1 - sampled_block_count / self._n_blocks)
        return (
            block_means.mean(axis=0),
            np.concatenate([within_block_terms, between_block_terms]),
            len(contributions) - sampled_block_count,
        )
