"""SAGE as a staged computation: one exact pass over the rows, then sampling rounds until convergence."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from shapward.array_types import FloatArray
from shapward.estimators.sample_size import compute_next_rounds, count_shards
from shapward.execution.computation import Computation, FinishedShards, Shard, ShardOutput, Stage
from shapward.methods.model_inputs import ModelInputs
from shapward.methods.sage.estimators.base import SageEstimate
from shapward.methods.sage.estimators.permutation import PermutationEstimator
from shapward.methods.sage.estimators.regression import RegressionEstimator
from shapward.methods.sage.games.base import LossGame
from shapward.methods.sage.loss_target import LossTarget
from shapward.methods.sage.options import SageOptions
from shapward.methods.sage.result import SageResult

_ROW_SHARD, _BACKGROUND_SHARD, _PERMUTATION_SHARD, _REGRESSION_SHARD = range(4)
_ROWS_PER_SHARD = 8_192
_MAX_GROWTH_FACTOR = 4
"""Maximum growth of the round count per stage. In the first epoch, errors fall faster than 1 / sqrt(n)."""

_MAX_TRIAL_COST_FRACTION = 1 / 3
"""The regression estimator is tried if its first stage costs less than this fraction of an epoch."""

_RELATIVE_ROUNDING_ERROR = 1e-6
"""Rounding error of the kernels' float32 sums, relative to the largest value."""

_RELATIVE_ZERO_THRESHOLD = 1e-12
"""Values below this fraction of the base loss are rounding errors of a constant model, and are set to 0."""


class _SamplingState(NamedTuple):
    base_loss: float
    model_loss: float
    estimate: SageEstimate
    shard_type: int
    round_count: int


class SageComputation(Computation[SageResult]):
    """Computes SAGE values. A shard is a type and a range of rows, background rows or estimator rounds.

    The regression estimator samples rows with replacement, so row variance that the control variate leaves
    affects every round. The permutation estimator removes it after one epoch (a pass over all rows). With
    `estimator="auto"`, a conditional game starts with regression, and switches to permutations when the
    estimated remaining time exceeds that of one epoch.
    """

    def __init__(
        self, options: SageOptions, model_inputs: ModelInputs, loss_target: LossTarget, game: LossGame
    ) -> None:
        self._options, self._model_inputs, self._loss_target, self._game = (
            options,
            model_inputs,
            loss_target,
            game,
        )
        self._permutation_estimator = PermutationEstimator(game, len(loss_target.rows), options.seed)
        self._estimators = {
            _PERMUTATION_SHARD: self._permutation_estimator,
            _REGRESSION_SHARD: RegressionEstimator(game, len(loss_target.rows), options.seed),
        }
        self.thread_safe = model_inputs.model.thread_safe

    def plan_stage(self, finished_shards: FinishedShards) -> Stage:
        if not finished_shards:
            shards = _split_into_shards(_ROW_SHARD, len(self._loss_target.rows)) + _split_into_shards(
                _BACKGROUND_SHARD, len(self._model_inputs.background)
            )
            if len(self._game.active_players) > 1:
                shards += self._plan_initial_rounds(self._select_initial_shard_type())
            return Stage(shards, 0.25)
        *_, estimate, shard_type, completed_rounds = self._compute_state(finished_shards)
        if (error_ratio := estimate.compute_precision() / self._options.tolerance) <= 1:
            return Stage([])
        estimator = self._estimators[shard_type]
        required_rounds = compute_next_rounds(completed_rounds, error_ratio, self._options.max_rounds)
        stop_round = min(
            required_rounds,
            _MAX_GROWTH_FACTOR * completed_rounds,
            estimator.get_round_limit(completed_rounds) or required_rounds,
        )
        if shard_type == _REGRESSION_SHARD and self._options.estimator == "auto":
            remaining_seconds = estimator.estimate_seconds(0, completed_rounds) * (error_ratio**2 - 1)
            if remaining_seconds > self._permutation_estimator.estimate_epoch_seconds():
                return Stage(self._plan_initial_rounds(_PERMUTATION_SHARD), 0.3)
        return Stage(
            self._plan_rounds(shard_type, completed_rounds, stop_round)
            if stop_round > completed_rounds
            else [],
            0.25 + 0.7 * stop_round / required_rounds,
        )

    def run_shard(self, shard: Shard) -> ShardOutput:
        shard_type, start, stop = shard
        if shard_type in self._estimators:
            return self._estimators[shard_type].sample_rounds(start, stop)
        if shard_type == _BACKGROUND_SHARD:
            return {
                "response": self._loss_target.response_function(
                    self._model_inputs.background[start:stop]
                ).sum(axis=0)
            }
        row_indices = np.arange(start, stop)
        loss_sum = self._loss_target.compute_losses(
            self._loss_target.compute_responses(row_indices), row_indices
        ).sum(keepdims=True)
        if len(self._game.active_players) < 2:
            return {"loss": loss_sum}
        return {"loss": loss_sum, "control": self._game.compute_control_values(row_indices)}

    def merge_shards(self, finished_shards: FinishedShards) -> SageResult:
        state, players, options = (
            self._compute_state(finished_shards),
            self._model_inputs.players,
            self._options,
        )
        player_index = pd.Index(players.names, name="player")
        precision = state.estimate.compute_precision()
        notes = [*self._model_inputs.notes, *self._loss_target.notes, *self._game.notes]
        if precision > options.tolerance:
            notes.append(
                f"Sampling ended on its budget of {state.round_count:,} rounds, with the largest error at "
                f"{precision:.3g} of the values' range, above the tolerance. Raise max_rounds to go on."
            )
        if state.model_loss > state.base_loss * (1 + 1e-9):
            notes.append(
                "On these rows the model does worse than its own mean prediction. Check that the outcome is "
                "the one that it was trained on, in the same units or with the same class as the case."
            )
        resolved_options = {
            "loss": self._loss_target.loss.name,
            "estimator": self._estimators[state.shard_type].name,
        }
        return SageResult(
            values=pd.Series(state.estimate.values, player_index, name="value"),
            errors=pd.Series(state.estimate.errors, player_index, name="error"),
            converged=precision <= options.tolerance,
            precision=precision,
            rounds=state.round_count,
            rows=len(self._loss_target.rows),
            base_loss=state.base_loss,
            model_loss=state.model_loss,
            groups=players.get_members(self._model_inputs.model.features),
            dendrogram=players.dendrogram,
            dependence_fit=self._game.dependence_fit,
            options=options.model_copy(update=resolved_options),
            notes=tuple(notes),
        )

    def _select_initial_shard_type(self) -> int:
        if self._options.estimator != "auto":
            return _REGRESSION_SHARD if self._options.estimator == "regression" else _PERMUTATION_SHARD
        regression_estimator = self._estimators[_REGRESSION_SHARD]
        is_trial_within_budget = (
            _MAX_TRIAL_COST_FRACTION * self._permutation_estimator.estimate_epoch_seconds()
            > regression_estimator.estimate_seconds(0, regression_estimator.initial_rounds)
        )
        return (
            _REGRESSION_SHARD
            if self._options.method == "conditional" and is_trial_within_budget
            else _PERMUTATION_SHARD
        )

    def _plan_initial_rounds(self, shard_type: int) -> list[Shard]:
        return self._plan_rounds(
            shard_type, 0, min(self._estimators[shard_type].initial_rounds, self._options.max_rounds)
        )

    def _plan_rounds(self, shard_type: int, start: int, stop: int) -> list[Shard]:
        shard_count = int(
            np.clip(count_shards(self._estimators[shard_type].estimate_seconds(start, stop)), 1, stop - start)
        )
        boundaries = (
            start + (stop - start) * shard_index // shard_count for shard_index in range(shard_count + 1)
        )
        return [(shard_type, shard_start, shard_stop) for shard_start, shard_stop in pairwise(boundaries)]

    def _compute_state(self, finished_shards: FinishedShards) -> _SamplingState:
        def get_outputs(shard_type: int) -> list[ShardOutput]:
            return [shard_output for shard, shard_output in finished_shards if shard[0] == shard_type]

        def average_outputs(shard_type: int, array_name: str, row_count: int) -> FloatArray:
            return (
                np.sum([shard_output[array_name] for shard_output in get_outputs(shard_type)], axis=0)
                / row_count
            )

        n_rows, players = len(self._loss_target.rows), self._game.active_players
        mean_response = average_outputs(_BACKGROUND_SHARD, "response", len(self._model_inputs.background))
        base_loss = float(
            self._loss_target.compute_losses(np.tile(mean_response, (n_rows, 1)), np.arange(n_rows)).mean()
        )
        model_loss = float(average_outputs(_ROW_SHARD, "loss", n_rows)[0])
        values, errors = np.zeros((2, len(self._model_inputs.players.names)))
        if len(players) < 2:
            values[players] = base_loss - model_loss
            return _SamplingState(base_loss, model_loss, SageEstimate(values, errors), _PERMUTATION_SHARD, 0)
        shard_type, _, round_count = finished_shards[-1][0]
        values[players], errors[players] = self._estimators[shard_type].estimate_values(
            get_outputs(shard_type), average_outputs(_ROW_SHARD, "control", n_rows), base_loss - model_loss
        )
        if max(np.abs(values).max(), errors.max()) < _RELATIVE_ZERO_THRESHOLD * base_loss:
            values[:] = errors[:] = 0
        errors = np.hypot(errors, _RELATIVE_ROUNDING_ERROR * np.abs(values).max() * (values != 0))
        return _SamplingState(base_loss, model_loss, SageEstimate(values, errors), shard_type, round_count)


def _split_into_shards(shard_type: int, n_rows: int) -> list[Shard]:
    return [
        (shard_type, start, min(start + _ROWS_PER_SHARD, n_rows))
        for start in range(0, n_rows, _ROWS_PER_SHARD)
    ]
