"""The marginal game of a tree or linear model, whose margin is updated incrementally as players are added.

The control variate is the mean margin times each row's loss slope. Its Shapley values are those slopes times
the exact Shapley values of the margin.
"""

from abc import abstractmethod
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple, cast

import numpy as np

from shapward.array_types import FloatArray, IntArray
from shapward.methods.sage.games.linear_increments import LinearMarginIncrements
from shapward.methods.sage.games.marginal import MarginalGame, subsample_rows
from shapward.methods.sage.loss_target import LossTarget
from shapward.methods.sage.losses import CrossEntropy
from shapward.methods.sage.options import SageOptions
from shapward.methods.shapley.exact import ExactSolver
from shapward.models.base import LinearModel, TreeModel
from shapward.trees.jit import allocate_aligned_zeros, round_up_to_multiple
from shapward.trees.sage.increments import MarginIncrements
from shapward.trees.sage.response_means import compute_mean_responses
from shapward.trees.shapley.explainer import ExactTreeExplainer
from shapward.trees.simd import LANES

_ZERO_PROBABILITY_THRESHOLD = 2e-6
"""A probability below this value is the float32 rounding error of an exact 0."""

_HALF_SAMPLE_SIZE = 512
"""A large background is sampled twice with this size. The difference estimates the sampling variance."""

_COARSE_SAMPLE_SIZE, _SUBBLOCK_COUNT = 32, 16


class _BackgroundSample(NamedTuple):
    encoded_rows: list[Any]  # one element per output
    margins: FloatArray  # (n_background_rows, n_outputs)


def create_margin_game(
    loss_target: LossTarget, background: FloatArray, player_of_feature: IntArray, options: SageOptions
) -> MarginalGame:
    if loss_target.model.link != "identity":
        return _MeanResponseGame(loss_target, background, player_of_feature, options)
    if isinstance(loss_target.model, LinearModel):
        background = background.mean(axis=0, keepdims=True)
    return _MeanMarginGame(loss_target, background, player_of_feature, options)


class _MarginGame(MarginalGame):
    _seconds_per_split: float

    @property
    def _uses_full_background(self) -> bool:
        return len(self._background) <= 4 * _HALF_SAMPLE_SIZE

    @property
    def _has_control_variate(self) -> bool:
        return True

    def estimate_seconds(self, n_prefixes: int) -> float:
        ensembles = self._model.ensembles if isinstance(self._model, TreeModel) else ()
        return 3e-5 * (10 + len(self.active_players)) + self._seconds_per_split * sum(
            len(ensemble.feature) / 2 for ensemble in ensembles
        )

    def compute_control_values(self, row_indices: IntArray) -> FloatArray:
        if not self._has_control_variate:
            return super().compute_control_values(row_indices)
        value_sums = np.zeros(self._player_of_feature.max() + 1)
        for explainer, slopes in zip(
            self._exact_explainers, self._compute_loss_slopes(row_indices).T, strict=True
        ):
            for start in range(0, len(row_indices), explainer.block_rows):
                block_slice = slice(start, start + explainer.block_rows)
                value_sums += slopes[block_slice] @ explainer.compute_values(
                    self._loss_target.rows[row_indices[block_slice]]
                )
        return value_sums[self.active_players]

    def evaluate_prefixes(
        self,
        row_indices: IntArray,
        permutations: IntArray,
        prefix_lengths: IntArray,
        rng: np.random.Generator,
    ) -> FloatArray:
        half_samples = (
            self._encode_background(rng.choice(self._background, _HALF_SAMPLE_SIZE)) for _ in range(2)
        )
        return self._evaluate_rows(
            row_indices,
            [self._full_sample] if self._uses_full_background else list(half_samples),
            permutations,
            prefix_lengths,
        ).sum(axis=2)

    def _evaluate_rows(
        self,
        row_indices: IntArray,
        samples: list[_BackgroundSample],
        permutations: IntArray,
        prefix_lengths: IntArray,
    ) -> FloatArray:
        """Return per-row coalition values against `samples`: (n_permutations, n_prefixes, n_rows, 2)."""
        encoded_rows = [
            increments.encode_rows(self._loss_target.rows[row_indices])
            for increments in self._margin_increments
        ]
        slopes = self._compute_loss_slopes(row_indices) / len(samples) if self._has_control_variate else None
        predictions, control_values = (
            np.empty((len(samples), *prefix_lengths.shape, len(row_indices))),
            np.zeros((*prefix_lengths.shape, len(row_indices))),
        )
        for (sample_index, sample), (permutation_index, permutation) in product(
            enumerate(samples), enumerate(permutations)
        ):
            prefix_predictions, margins = self._predict_prefixes(
                row_indices, encoded_rows, sample, self.active_players[permutation]
            )
            predictions[sample_index, permutation_index] = prefix_predictions[
                prefix_lengths[permutation_index]
            ]
            if slopes is not None:
                control_values[permutation_index] += np.einsum(
                    "sro,ro->sr", margins[prefix_lengths[permutation_index]], slopes
                )
        return np.stack(
            [
                -self._loss_target.loss.compute_debiased_loss(self._loss_target.y[row_indices], predictions),
                control_values,
            ],
            axis=-1,
        )

    @abstractmethod
    def _predict_prefixes(
        self, row_indices: IntArray, encoded_rows: list[Any], sample: _BackgroundSample, permutation: IntArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the predictions and mean margins for every prefix of `permutation`, including the empty one.

        The shapes are (n_prefixes, n_rows) and (n_prefixes, n_rows, n_outputs).
        """

    def _encode_background(self, background: FloatArray) -> _BackgroundSample:
        return _BackgroundSample(
            [increments.encode_rows(background) for increments in self._margin_increments],
            self._model.predict_margin(background),
        )

    def _compute_loss_slopes(self, row_indices: IntArray) -> FloatArray:
        """Return the negative loss gradient (n_rows, n_outputs) midway between the mean and row margins."""
        margin_deviations = self._loss_target.get_margins(row_indices) - self._mean_margins
        perturbations = np.eye(margin_deviations.shape[1])[:, None] * (
            1e-3 * np.abs(margin_deviations).max(axis=1, keepdims=True) + 1e-9
        )
        backward_losses, forward_losses = (
            self._loss_target.compute_losses(
                self._model.compute_response(self._mean_margins + margin_deviations / 2 + perturbation),
                row_indices,
            )
            for perturbation in (-perturbations, perturbations)
        )
        return ((backward_losses - forward_losses) / (2 * perturbations.max(axis=2))).T

    @cached_property
    def _full_sample(self) -> _BackgroundSample:
        return self._encode_background(self._background)

    @cached_property
    def _mean_margins(self) -> FloatArray:
        return self._model.predict_margin(subsample_rows(self._background)).mean(axis=0)

    @cached_property
    def _margin_increments(self) -> list[MarginIncrements | LinearMarginIncrements]:
        model = self._model
        if isinstance(model, TreeModel):
            return [MarginIncrements(ensemble, self._player_of_feature) for ensemble in model.ensembles]
        assert isinstance(model, LinearModel)
        return [
            LinearMarginIncrements(slopes, 0.0, self._player_of_feature, self._background)
            for slopes in model.slopes.T
        ]

    @cached_property
    def _exact_explainers(self) -> list[ExactSolver]:
        if not isinstance(self._model, TreeModel):
            return cast(list[ExactSolver], self._margin_increments)
        player_count = int(self._player_of_feature.max()) + 1
        return [
            ExactTreeExplainer(
                ensemble, self._player_of_feature, player_count, self._background, self._model.n_outputs
            )
            for ensemble in self._model.ensembles
        ]


class _MeanMarginGame(_MarginGame):
    """The game for the identity link (regressors and forests): the mean margin requires only row counts."""

    block_rows, _seconds_per_split = 256, 2e-7

    @property
    def _has_control_variate(self) -> bool:
        # For trees, increments cost less than exact Shapley values, so an epoch is faster without the latter.
        return self._options.estimator == "regression" or isinstance(self._model, LinearModel)

    def _predict_prefixes(
        self, row_indices: IntArray, encoded_rows: list[Any], sample: _BackgroundSample, permutation: IntArray
    ) -> tuple[FloatArray, FloatArray]:
        margins = np.zeros((len(permutation) + 1, len(row_indices), len(encoded_rows)))
        margins[0] = sample.margins.mean(axis=0)
        for output_index, increments in enumerate(self._margin_increments):
            margins[1:, :, output_index] = increments.compute_mean_increments(
                encoded_rows[output_index], sample.encoded_rows[output_index], permutation
            )
        np.cumsum(margins, axis=0, out=margins)
        predictions = self._loss_target.select_predictions(margins, row_indices)
        if isinstance(self._loss_target.loss, CrossEntropy):
            predictions[predictions < _ZERO_PROBABILITY_THRESHOLD] = 0
        return predictions, margins


class _MeanResponseGame(_MarginGame):
    """The game for a nonlinear link: the mean response requires the margin of every hybrid row.

    A large table uses a two-level estimator. Each block is evaluated against a coarse background sample, and
    one subblock also against the full background. Their difference times `_SUBBLOCK_COUNT` removes the bias.
    """

    _seconds_per_split = 6e-7

    @property
    def block_rows(self) -> int:
        return 128 if self._is_large_table else 16

    def evaluate_prefixes(
        self,
        row_indices: IntArray,
        permutations: IntArray,
        prefix_lengths: IntArray,
        rng: np.random.Generator,
    ) -> FloatArray:
        if not self._is_large_table or len(self._background) <= 4 * _COARSE_SAMPLE_SIZE:
            return super().evaluate_prefixes(row_indices, permutations, prefix_lengths, rng)
        coarse_values = self._evaluate_rows(row_indices, [self._coarse_sample], permutations, prefix_lengths)
        subblock_slice = slice(int(rng.integers(_SUBBLOCK_COUNT)), None, _SUBBLOCK_COUNT)
        bias_correction = super().evaluate_prefixes(
            row_indices[subblock_slice], permutations, prefix_lengths, rng
        ) - coarse_values[:, :, subblock_slice].sum(axis=2)
        return coarse_values.sum(axis=2) + _SUBBLOCK_COUNT * bias_correction

    @cached_property
    def _coarse_sample(self) -> _BackgroundSample:
        """`_COARSE_SAMPLE_SIZE` background rows at evenly spaced quantiles of the margin."""
        subsampled_rows = subsample_rows(self._background)
        sorted_rows = subsampled_rows[
            np.argsort(self._model.predict_margin(subsampled_rows)[:, 0], kind="stable")
        ]
        return self._encode_background(
            sorted_rows[
                (2 * np.arange(_COARSE_SAMPLE_SIZE) + 1) * len(subsampled_rows) // (2 * _COARSE_SAMPLE_SIZE)
            ]
        )

    def _predict_prefixes(
        self, row_indices: IntArray, encoded_rows: list[Any], sample: _BackgroundSample, permutation: IntArray
    ) -> tuple[FloatArray, FloatArray]:
        background_row_count, n_outputs = sample.margins.shape
        hybrid_margins = allocate_aligned_zeros(
            (n_outputs, len(row_indices), round_up_to_multiple(background_row_count, LANES)), np.float32
        )
        hybrid_margins[..., :background_row_count] = sample.margins.T[:, None]
        weights = np.zeros(hybrid_margins.shape[2], np.float32)
        weights[:background_row_count] = 1 / background_row_count
        margin_updaters = [
            increments.make_margin_updater(
                encoded_rows[output_index],
                sample.encoded_rows[output_index],
                permutation,
                hybrid_margins[output_index],
            )
            for output_index, increments in enumerate(self._margin_increments)
        ]
        model, loss_target = self._model, self._loss_target
        has_compiled_link = model.link in (("softmax",) if n_outputs > 1 else ("logit", "log"))
        observed_classes = (
            loss_target.output_indices[row_indices]
            if n_outputs > 1
            else 1 - loss_target.complement_mask[row_indices]
        )
        kernel_arguments = weights, observed_classes, model.link == "log", np.float32(model.link_scale)
        predictions = np.empty((len(permutation) + 1, len(row_indices)))
        margins = np.empty((*predictions.shape, n_outputs))
        for prefix_length in range(len(permutation) + 1):
            for update_margins in margin_updaters if prefix_length else ():
                update_margins(permutation[prefix_length - 1])
            compute_mean_responses(
                hybrid_margins, *kernel_arguments, predictions[prefix_length], margins[prefix_length]
            )
            if not has_compiled_link:
                predictions[prefix_length] = loss_target.select_predictions(
                    np.tensordot(weights, model.compute_response(hybrid_margins.T), 1), row_indices
                )
        return predictions, margins
