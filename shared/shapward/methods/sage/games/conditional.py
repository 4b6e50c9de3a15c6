"""The conditional game: unknown features are sampled conditionally on the known features.

The control variate is the same game for the model's linear surrogate under a quadratic loss. Its coalition
value is a quadratic form in the moments of the rows, so its Shapley values require no predictions and no
pass over the rows. If the sampler has no surrogate, the control variate is zero.
"""

from functools import cached_property

import numpy as np
import pandas as pd
from scipy.linalg import blas

from shapward.array_types import FloatArray, IntArray
from shapward.games.linear_surrogate import LinearSurrogate
from shapward.games.prediction_game import PredictionGame
from shapward.games.samplers.gaussian import compute_cholesky_factor
from shapward.methods.sage.games.base import LossGame, build_prefix_coalitions
from shapward.methods.sage.loss_target import LossTarget

_MAX_CONTROL_PAIRS = 16
_ROWS_PER_CHUNK = 8_192


class ConditionalGame(LossGame):
    block_rows = 64

    def __init__(self, loss_target: LossTarget, prediction_game: PredictionGame) -> None:
        self._loss_target, self._prediction_game = loss_target, prediction_game

    @property
    def active_players(self) -> IntArray:
        return self._prediction_game.active_players

    @property
    def dependence_fit(self) -> pd.DataFrame:
        assert self._prediction_game.dependence_fit
        return self._prediction_game.dependence_fit.table

    @property
    def notes(self) -> list[str]:
        return self._prediction_game.notes

    def estimate_seconds(self, n_prefixes: int) -> float:
        return max(n_prefixes - 2, 1) * self._prediction_game.estimate_seconds(2 * self.block_rows)

    def evaluate_prefixes(
        self,
        row_indices: IntArray,
        permutations: IntArray,
        prefix_lengths: IntArray,
        rng: np.random.Generator,
    ) -> FloatArray:
        loss_target = self._loss_target
        coalitions, block_rows = (
            build_prefix_coalitions(permutations, prefix_lengths).reshape(prefix_lengths.size, -1),
            loss_target.rows[row_indices],
        )
        incomplete_mask = ~coalitions.all(axis=1)
        mean_responses = np.empty((2, len(coalitions), len(row_indices), loss_target.model.n_outputs))
        mean_responses[:, ~incomplete_mask] = loss_target.compute_responses(row_indices)
        sampled_responses = self._prediction_game.evaluate_coalitions(
            np.tile(coalitions[incomplete_mask], (len(mean_responses), 1)), block_rows, rng
        )
        mean_responses[:, incomplete_mask] = sampled_responses.reshape(
            len(mean_responses), -1, *sampled_responses.shape[1:]
        )
        losses = loss_target.loss.compute_debiased_loss(
            loss_target.y[row_indices], loss_target.select_predictions(mean_responses, row_indices)
        )

        control_values = (
            self._control_variate.evaluate_permutations(row_indices, permutations, prefix_lengths)
            if self._control_variate
            else np.zeros(prefix_lengths.shape)
        )
        return np.stack([-losses.sum(axis=-1).reshape(prefix_lengths.shape), control_values], axis=-1)

    def sample_control_values(self, rng: np.random.Generator) -> FloatArray:
        return (
            self._control_variate.sample_values(rng)
            if self._control_variate
            else super().sample_control_values(rng)
        )

    @cached_property
    def _control_variate(self) -> "_SurrogateControl | None":
        surrogate = self._prediction_game.surrogate
        return (
            _SurrogateControl(self._loss_target, surrogate, self._prediction_game.base_values)
            if surrogate
            else None
        )


class _SurrogateControl:
    """The control variate: the loss game of the linear surrogate, under a quadratic loss."""

    def __init__(self, loss_target: LossTarget, surrogate: LinearSurrogate, base_value: FloatArray) -> None:
        self._loss_target, self._surrogate = loss_target, surrogate
        self._loss_weights = loss_target.compute_quadratic_loss_weights(base_value)

    def evaluate_permutations(
        self, row_indices: IntArray, permutations: IntArray, prefix_lengths: IntArray
    ) -> FloatArray:
        """Return the coalition values summed over `row_indices`, with the shape of `prefix_lengths`."""
        scores, residuals = (
            self._scores[row_indices],
            self._loss_target.one_hot_target[row_indices] - self._surrogate.intercept,
        )
        return np.array(
            [
                self._evaluate_prefixes(*prefix_arguments, scores, residuals)
                for prefix_arguments in zip(permutations, prefix_lengths, strict=True)
            ]
        )

    def sample_values(self, rng: np.random.Generator) -> FloatArray:
        """Return an unbiased estimate of the Shapley values, averaged over all rows."""
        n_players = self._surrogate.n_players
        values, permutation, prefix_lengths = (
            np.zeros(n_players),
            rng.permutation(n_players),
            np.arange(n_players + 1),
        )
        n_pairs = min(n_players, _MAX_CONTROL_PAIRS)
        for pair_index in range(n_pairs):
            # Most of the variance depends on the first player, which rotating the permutation stratifies.
            rotated_permutation = np.roll(permutation, pair_index * n_players // n_pairs)
            for antithetic_permutation in (rotated_permutation, rotated_permutation[::-1]):
                values[antithetic_permutation] += np.diff(
                    self._evaluate_prefixes(antithetic_permutation, prefix_lengths, *self._moment_factors)
                )
        return values / (2 * n_pairs)

    def _evaluate_prefixes(
        self, permutation: IntArray, prefix_lengths: IntArray, scores: FloatArray, residuals: FloatArray
    ) -> FloatArray:
        """Return the coalition values of the prefixes of `permutation`, summed over rows.

        All prefixes use one Cholesky factor L of the permuted covariance: a row's prediction changes by
        the sum, over the known entries, of `(L.T @ slopes) * (inv(L) @ scores)`.
        """
        surrogate = self._surrogate
        entry_ranks = np.argsort(permutation)[surrogate.player_of_entry]
        entry_order = np.argsort(entry_ranks, kind="stable")
        if not len(entry_order):
            return np.zeros(len(prefix_lengths))
        cholesky_factor = compute_cholesky_factor(surrogate.covariance, entry_order)
        loadings = (entry_ranks[entry_order, None] < prefix_lengths)[..., None] * (
            cholesky_factor.T @ surrogate.slopes[entry_order]
        )[:, None]
        coefficients = blas.dtrsm(
            1.0, cholesky_factor, loadings.reshape(len(entry_order), -1), lower=1, trans_a=1
        )
        prediction_shifts = (scores @ coefficients[np.argsort(entry_order)]).reshape(
            len(scores), len(prefix_lengths), -1
        )
        return (prediction_shifts * (2 * residuals[:, None] - prediction_shifts)).sum(
            axis=0
        ) @ self._loss_weights

    @cached_property
    def _scores(self) -> FloatArray:
        chunks = np.split(
            self._loss_target.rows, range(_ROWS_PER_CHUNK, len(self._loss_target.rows), _ROWS_PER_CHUNK)
        )
        return np.concatenate([self._surrogate.compute_scores(chunk).astype(np.float32) for chunk in chunks])

    @cached_property
    def _moment_factors(self) -> list[FloatArray]:
        """Scores and residuals reduced by QR, whose Gram matrix equals the second moments of all rows."""
        scores, residuals = self._scores, self._loss_target.one_hot_target - self._surrogate.intercept
        r_factor = np.empty((0, scores.shape[1] + residuals.shape[1]))
        for start in range(0, len(scores), _ROWS_PER_CHUNK):
            chunk_slice = slice(start, start + _ROWS_PER_CHUNK)
            r_factor = np.asarray(
                np.linalg.qr(
                    np.vstack([r_factor, np.c_[scores[chunk_slice], residuals[chunk_slice]]]), mode="r"
                )
            )
        return [
            factor_block / np.sqrt(len(scores)) for factor_block in np.hsplit(r_factor, [scores.shape[1]])
        ]
