"""The regression estimator (the paper's eq. 13): each coalition pair is evaluated on a random block of rows.

Every coalition contributes to the estimate of every player. With many players and stochastic coalition
values, it therefore requires fewer evaluations than the permutation estimator.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from shapward.array_types import BoolArray, FloatArray
from shapward.estimators.kernel_regression import PairRegression
from shapward.estimators.paired_coalitions import PairDesign
from shapward.execution.computation import ShardOutput
from shapward.methods.sage.estimators.base import SageEstimate, SageEstimator, compute_control_weight

_CONTROL_SAMPLES_PER_ROUND = 6


class RegressionEstimator(SageEstimator):
    name = "regression"

    @cached_property
    def _design(self) -> PairDesign:
        return PairDesign(len(self.game.active_players), True, self._seed)

    @property
    def initial_rounds(self) -> int:
        return self._design.initial_rounds + 2 * (len(self.game.active_players) < 32)

    def get_round_limit(self, completed_rounds: int) -> int | None:
        return self._design.max_rounds

    def estimate_seconds(self, start: int, stop: int) -> float:
        n_pairs = (self._design.count_pairs(stop) - self._design.count_pairs(start)).sum()
        return float(2 * n_pairs * self.game.estimate_seconds(3))

    def sample_rounds(self, start: int, stop: int) -> ShardOutput:
        pairs, rng = self._design.generate_pairs(start, stop), self._create_rng(start)
        differences = np.array(
            [self._evaluate_pair_difference(coalition, rng) for coalition in pairs]
        ).reshape(len(pairs), 2)
        control_samples = [
            self.game.sample_control_values(rng) for _ in range(_CONTROL_SAMPLES_PER_ROUND * (stop - start))
        ]
        return {"pairs": pairs, "differences": differences, "controls": np.array(control_samples)}

    def _evaluate_pair_difference(self, coalition: BoolArray, rng: np.random.Generator) -> FloatArray:
        """Return v(`coalition`) - v(complement) for the game and for its control variate."""
        permutation, coalition_size, n_players = np.argsort(~coalition), coalition.sum(), len(coalition)
        prefix_lengths = np.array(
            [[0, coalition_size, n_players], [0, n_players - coalition_size, n_players]]
        )
        row_indices = self._get_block_indices(int(rng.integers(self._n_blocks)))
        (empty_value, coalition_value, grand_coalition_value), (_, complement_value, _) = (
            self.game.evaluate_prefixes(
                row_indices, np.array([permutation, permutation[::-1]]), prefix_lengths, rng
            )
        )
        # A term that depends only on coalition size changes no value. This one removes the block's total.
        return (
            (
                coalition_value
                - complement_value
                - (2 * coalition_size / n_players - 1) * (grand_coalition_value - empty_value)
            )
            * self._n_blocks
            / self._n_rows
        )

    def estimate_values(
        self, round_outputs: Sequence[ShardOutput], control_values: FloatArray, loss_reduction: float
    ) -> SageEstimate:
        pairs, differences, control_samples = (
            np.concatenate([shard_output[array_name] for shard_output in round_outputs])
            for array_name in ("pairs", "differences", "controls")
        )
        control_values, control_mean_variances = (
            control_values + control_samples.mean(axis=0),
            control_samples.var(axis=0) / (len(control_samples) - 1),
        )
        regression = PairRegression(self._design, pairs)
        _, variances, _ = regression.estimate_values(
            np.c_[differences, np.subtract(*differences.T)], np.zeros(3)
        )
        game_variance, control_variance, difference_variance = variances.sum(axis=0)
        control_weight = compute_control_weight(
            (game_variance + control_variance - difference_variance) / 2,
            control_variance + control_mean_variances.sum(),
        )
        residual_total = np.array([loss_reduction - control_weight * control_values.sum()])
        values, variances, _ = regression.estimate_values(
            differences @ np.array([[1], [-control_weight]]), residual_total
        )
        # Losses are heavy-tailed, so standard errors from few pairs are biased low.
        errors = np.sqrt(variances[:, 0] + control_weight**2 * control_mean_variances) * (1 + 8 / len(pairs))
        return SageEstimate(values[:, 0] + control_weight * control_values, errors)
