"""The marginal game of a black-box model: hybrid rows are materialized and passed to the model.

The control variate is an additive approximation of the model.
"""

from functools import cached_property

import numpy as np

from shapward.array_types import BoolArray, FloatArray, IntArray
from shapward.games.evaluators import MAX_BATCH_ELEMENTS
from shapward.games.prediction_game import find_categorical_features
from shapward.games.samplers.marginal import fit_additive_effects
from shapward.methods.sage.games.base import build_prefix_coalitions
from shapward.methods.sage.games.marginal import MarginalGame, subsample_rows
from shapward.methods.sage.losses import SquaredError

_SMALL_DRAW_COUNT, _DEFAULT_DRAW_COUNT, _MAX_FULL_BACKGROUND_ROWS = 8, 64, 128


class BlackBoxGame(MarginalGame):
    @property
    def _uses_full_background(self) -> bool:
        return self._draws_per_row is None

    @property
    def block_rows(self) -> int:
        return 64 if self._draws_per_row == _SMALL_DRAW_COUNT else 16

    @cached_property
    def _draws_per_row(self) -> int | None:
        """The background draws per row, or None for all. Only squared error is unbiased with few draws."""
        is_unbiased = isinstance(self._loss_target.loss, SquaredError)
        if is_unbiased and self._is_large_table and len(self._background) > 2 * _SMALL_DRAW_COUNT:
            return _SMALL_DRAW_COUNT
        return _DEFAULT_DRAW_COUNT if len(self._background) > _MAX_FULL_BACKGROUND_ROWS else None

    def estimate_seconds(self, n_prefixes: int) -> float:
        hybrid_count = self.block_rows * (self._draws_per_row or len(self._background))
        return 5e-4 + n_prefixes * hybrid_count * (2e-6 + 1e-8 * len(self._player_of_feature))

    def compute_control_values(self, row_indices: IntArray) -> FloatArray:
        return self._additive_approximation[row_indices].sum(axis=0)

    def evaluate_prefixes(
        self,
        row_indices: IntArray,
        permutations: IntArray,
        prefix_lengths: IntArray,
        rng: np.random.Generator,
    ) -> FloatArray:
        coalitions = build_prefix_coalitions(permutations, prefix_lengths)
        unique_coalitions, inverse_indices = np.unique(
            coalitions.reshape(prefix_lengths.size, -1), axis=0, return_inverse=True
        )
        known_mask, background_row_count = (
            unique_coalitions[:, self._player_of_feature],
            len(self._background),
        )
        if self._draws_per_row:
            estimates = self._predict_hybrids(
                row_indices,
                known_mask,
                rng.integers(background_row_count, size=(self._draws_per_row, len(row_indices))),
            )
        else:
            estimates = self._predict_hybrids(
                row_indices, known_mask, np.arange(background_row_count)[:, None]
            ).mean(axis=0, keepdims=True)
        losses = self._loss_target.loss.compute_debiased_loss(
            self._loss_target.y[row_indices], estimates
        ).sum(axis=-1)
        return np.stack(
            [
                -losses[inverse_indices.reshape(prefix_lengths.shape)],
                coalitions @ self.compute_control_values(row_indices),
            ],
            axis=-1,
        )

    def _predict_hybrids(
        self, row_indices: IntArray, known_mask: BoolArray, donor_indices: IntArray
    ) -> FloatArray:
        """Predict hybrids of `row_indices` and background rows `donor_indices` (n_draws, n_rows or 1).

        The result has shape (n_draws, n_coalitions, n_rows).
        """
        loss_target, donor_rows = self._loss_target, self._background[donor_indices]
        responses = np.empty((len(known_mask), len(donor_indices), len(row_indices), self._model.n_outputs))
        empty_mask, full_mask = ~known_mask.any(axis=1), known_mask.all(axis=1)
        responses[empty_mask] = loss_target.response_function(
            donor_rows.reshape(donor_indices.size, -1)
        ).reshape(*donor_indices.shape, -1)
        responses[full_mask] = loss_target.compute_responses(row_indices)
        partial_indices = np.flatnonzero(~empty_mask & ~full_mask)
        batch_size = max(MAX_BATCH_ELEMENTS // (len(donor_indices) * loss_target.rows[row_indices].size), 1)
        for start in range(0, len(partial_indices), batch_size):
            batch_indices = partial_indices[start : start + batch_size]
            hybrid_rows = np.where(
                known_mask[batch_indices, None, None], loss_target.rows[row_indices], donor_rows
            )
            responses[batch_indices] = loss_target.response_function(
                hybrid_rows.reshape(-1, known_mask.shape[1])
            ).reshape(*hybrid_rows.shape[:3], -1)
        return loss_target.select_predictions(responses, row_indices).swapaxes(0, 1)

    @cached_property
    def _additive_approximation(self) -> FloatArray:
        """The Shapley values (n_rows, n_players) under an additive model and a quadratic loss."""
        loss_target = self._loss_target
        rng = np.random.default_rng([self._options.seed, 5])
        effects = fit_additive_effects(
            loss_target.rows, find_categorical_features(self._model), loss_target.response_function, rng
        )
        mean_response = loss_target.response_function(subsample_rows(self._background)).mean(axis=0)
        slopes = loss_target.compute_quadratic_loss_weights(mean_response) * (
            2 * (loss_target.one_hot_target - mean_response) - effects.sum(axis=1)
        )
        membership_matrix = self._player_of_feature[:, None] == self.active_players
        return np.einsum("rfo,ro->rf", effects, slopes) @ membership_matrix
