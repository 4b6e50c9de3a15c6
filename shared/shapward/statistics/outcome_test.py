"""Tests against the observed outcome that assign the evidence grade `model`, `associated` or `adjusted`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import special

from shapward.array_types import FloatArray, IntArray
from shapward.execution.computation import ShardOutput
from shapward.outcomes.base import Outcome, TrainableOutcomeType
from shapward.outcomes.continuous import CONTINUOUS
from shapward.statistics.features import MIN_CATEGORY_ROWS, Feature
from shapward.statistics.linear_algebra import (
    compute_gram_matrix,
    compute_residual_basis,
    normalize_vector,
    orthonormalize_columns,
)
from shapward.statistics.regression import compute_q_values, compute_score_statistic
from shapward.statistics.regression_families import REGRESSION_FAMILIES, RegressionFamily
from shapward.statistics.smoothed_effects import (
    PAIR_POLYNOMIAL_DEGREE,
    SPLINE_DF,
    EffectStatistic,
    build_adjustment_basis,
    estimate_pair_effect,
    estimate_univariate_effect,
)

MIN_TEST_ROWS = 20
MAX_TESTED_PAIRS = 10
MAX_ADJUSTMENT_COLUMNS = 400
MAX_PAIR_COVARIATES = 30
MAX_PAIR_COLUMNS = 100
_BATCH_SIZE = 32
_RIDGE = 2e-6
"""Exceeds the rounding error of the float32 design matrix, so that duplicate columns can be inverted."""

PASSED, NOT_PASSED, NOT_TESTED = "passed", "not passed", "not tested"


@dataclass(frozen=True, eq=False)
class OutcomeTest:
    """One-sided tests of the players' smoothed univariate effects, on the rows with a non-missing outcome."""

    values: FloatArray  # shape (n_rows, n_players)
    player_features: Sequence[Sequence[Feature]]
    outcome: Outcome | None
    row_origin: str | None
    is_conditional: bool

    @cached_property
    def skip_reason(self) -> str | None:
        """The reason why no test can run, or None if the tests can run."""
        if self.outcome is None:
            return "no outcome was given"
        if self.row_origin == "training":
            return "the model was trained on these rows"
        if len(self.observed_outcome) < MIN_TEST_ROWS:
            return f"fewer than {MIN_TEST_ROWS} rows have an outcome"
        if (
            len(self.observed_outcome) - np.unique(self.observed_outcome, return_counts=True)[1].max()
            < MIN_CATEGORY_ROWS
        ):
            return f"fewer than {MIN_CATEGORY_ROWS} rows differ from the rest in their outcome"
        return None

    @cached_property
    def observed_indices(self) -> IntArray:
        return self.outcome.observed_indices if self.outcome else np.empty(0, int)

    @cached_property
    def observed_outcome(self) -> FloatArray:
        return self.outcome.values[self.observed_indices] if self.outcome else np.empty(0)

    @property
    def outcome_type(self) -> TrainableOutcomeType:
        """The type of `outcome`, or `CONTINUOUS` if `outcome` is None, in which case no test runs."""
        return self.outcome.trainable_type if self.outcome else CONTINUOUS

    @property
    def family(self) -> RegressionFamily:
        return REGRESSION_FAMILIES[self.outcome_type]

    @property
    def is_out_of_fold(self) -> bool:
        return self.row_origin == "out-of-fold"

    def compute_univariate_tests(self, players: range) -> ShardOutput:
        """Test the smoothed univariate effects of `players`.

        Return `effects` (n_players, n_rows) and `tests` (n_players, 3): p-value, basis dimension, test count.
        """
        effects, test_results = (
            np.zeros((len(players), len(self.observed_outcome))),
            np.full((len(players), 3), np.nan),
        )
        for i, player in enumerate(() if self.skip_reason else players):
            statistics = estimate_univariate_effect(
                self.values[self.observed_indices, player], self._get_features(player), self.is_out_of_fold
            )
            if statistics:
                p_values = [
                    statistic.compute_p_value(self._compute_z(statistic.effect)) for statistic in statistics
                ]
                best_statistic = statistics[int(np.argmin(p_values))]
                effects[i], test_results[i] = (
                    best_statistic.effect,
                    (min(p_values), best_statistic.basis_dimension, best_statistic.test_count),
                )
        return {"effects": effects, "tests": test_results}

    def grade_evidence(
        self,
        shard_outputs: Sequence[ShardOutput],
        fdr: float,
        pairs: Sequence[tuple[int, int]] = (),
        pair_values: Mapping[tuple[int, int], FloatArray] | None = None,
    ) -> pd.DataFrame:
        """Return the evidence grade of each player, then of each of `pairs`, at one joint `fdr`.

        `shard_outputs` contains the results of `compute_univariate_tests` for all players, in order.
        `pair_values` maps a pair to its interaction values.
        """
        effects = np.concatenate([shard_output["effects"] for shard_output in shard_outputs])
        test_results = np.concatenate([shard_output["tests"] for shard_output in shard_outputs])
        p_values = test_results[:, 0]
        pair_p_values = [np.nan] * len(pairs)
        if pairs and not self.skip_reason:
            covariates = self._build_main_effect_covariates(effects, p_values)
            warm_start = self.family.fit_warm_start(self.observed_outcome, list(covariates.values()))
            pair_p_values = [
                self._compute_pair_p_value(pair, (pair_values or {}).get(pair), covariates, warm_start)
                for pair in pairs
            ]
        all_p_values = np.concatenate([p_values, pair_p_values])
        tested_mask = ~np.isnan(all_p_values)
        # Which features the fold models use depends on the outcomes, so unused features count as tests.
        nonconstant_mask = np.array(
            [
                any(len(feature.distinct_values) > 1 for feature in features)
                for features in self.player_features
            ]
            + [False] * len(pairs)
        )
        untested_p_values = np.where(nonconstant_mask & self.is_out_of_fold, 1.0, np.nan)
        q_values = np.where(
            tested_mask, compute_q_values(np.where(tested_mask, all_p_values, untested_p_values)), np.nan
        )
        associated_mask = q_values < fdr

        p_adjusted = np.full(len(all_p_values), np.nan)
        if not self.is_conditional and self.can_adjust(p_values):
            p_adjusted[: len(p_values)] = self._compute_adjusted_p_values(
                effects, test_results, associated_mask[: len(p_values)]
            )
        # Both tests must reject, so the larger p-value is used, and is corrected over all tests.
        joint_p_values = np.where(
            np.isnan(q_values) & np.isnan(untested_p_values),
            np.nan,
            np.nan_to_num(np.maximum(all_p_values, p_adjusted), nan=1),
        )
        q_adjusted = np.where(np.isnan(p_adjusted), np.nan, compute_q_values(joint_p_values))
        reason = self.skip_reason or "its contribution or its features hardly vary"
        return pd.DataFrame(
            {
                "evidence": np.select(
                    [q_adjusted < fdr, associated_mask], ["adjusted", "associated"], "model"
                ),
                "outcome_test": np.select([associated_mask, tested_mask], [PASSED, NOT_PASSED], NOT_TESTED),
                "reason": pd.array(np.where(tested_mask, None, reason), "string"),  # type: ignore[call-overload]
                "p_outcome": all_p_values,
                "q_outcome": q_values,
                "p_adjusted": p_adjusted,
                "q_adjusted": q_adjusted,
            }
        ).join(self._compute_correlations(effects, p_values))

    def can_adjust(self, p_values: FloatArray) -> bool:
        return 2 * np.isfinite(p_values).sum() <= len(self.observed_outcome)

    def compute_performance(self) -> dict[str, Any] | None:
        """Test the outcome's association with the row sums of `values` (predictions minus a constant)."""
        if self.skip_reason:
            return None
        predictions = self.values[self.observed_indices].sum(axis=1)
        # Out of fold, each outcome is both a target and training data of other folds: the variance doubles.
        z = self._compute_z(normalize_vector(predictions)) / np.sqrt(1 + self.is_out_of_fold)
        metrics = {
            "rows": len(predictions),
            "correlation": float(normalize_vector(predictions) @ self._normalized_outcome),
        }
        metrics |= self.family.compute_discrimination(self.observed_outcome, predictions)
        return metrics | {"p": float(special.ndtr(-z)), "better_than_chance": bool(special.ndtr(-z) < 0.05)}

    def _get_features(self, player: int) -> Sequence[Feature]:
        if len(self.observed_indices) == len(self.values):
            return self.player_features[player]
        return [feature.select_rows(self.observed_indices) for feature in self.player_features[player]]

    @cached_property
    def _normalized_outcome(self) -> FloatArray:
        return normalize_vector(self.observed_outcome)

    def _compute_z(self, effect: FloatArray) -> float:
        return compute_score_statistic(effect, self._normalized_outcome, 1 / len(self.observed_outcome), 1)

    def _compute_correlations(self, effects: FloatArray, p_values: FloatArray) -> pd.DataFrame:
        correlations = np.where(
            np.isnan(p_values), np.nan, np.nan if self.skip_reason else effects @ self._normalized_outcome
        )
        fisher_z = np.arctanh(np.clip(correlations, -1 + 1e-12, 1 - 1e-12))
        half_width = special.ndtri(0.975) / np.sqrt(max(len(self.observed_outcome) - 3, 1))
        return pd.DataFrame(
            {
                "r": correlations,
                "r_low": np.tanh(fisher_z - half_width),
                "r_high": np.tanh(fisher_z + half_width),
            }
        )

    def _compute_adjusted_p_values(
        self, effects: FloatArray, test_results: FloatArray, associated_mask: np.ndarray
    ) -> FloatArray:
        """Return the p-value of each associated player's effect, adjusted for all other players' effects.

        A proxy would absorb the error in the model's estimate of a true effect. The design therefore also
        has spline bases of the associated players, by descending z up to the column limit. One regression
        is sufficient for all tests: a block of its inverse Gram matrix gives the residuals of one player's
        columns on all other columns.
        """
        p_adjusted = np.full(len(effects), np.nan)
        if not associated_mask.any():
            return p_adjusted
        candidates = sorted(
            np.flatnonzero(associated_mask).tolist(), key=lambda j: -self._compute_z(effects[j])
        )
        design_matrix, columns_by_player = self._build_adjustment_design(effects, candidates)
        inverse_gram = np.linalg.inv(compute_gram_matrix(design_matrix) + _RIDGE * np.eye(len(design_matrix)))
        coefficients = inverse_gram @ (design_matrix @ self._normalized_outcome.astype(np.float32))
        full_model_residuals = self._normalized_outcome - coefficients.astype(np.float32) @ design_matrix
        # Reading the design matrix dominates the run time, so it is read once per batch of players.
        for batch in np.array_split(candidates, math.ceil(len(candidates) / _BATCH_SIZE)):
            combination_weights = []
            for column_indices in map(columns_by_player.__getitem__, batch):
                residual_weights = np.linalg.solve(
                    inverse_gram[np.ix_(column_indices, column_indices)], inverse_gram[column_indices]
                )
                combination_weights += [residual_weights[0], coefficients[column_indices] @ residual_weights]
            combinations = (
                (np.array(combination_weights, np.float32) @ design_matrix)
                .astype(float)
                .reshape(len(batch), 2, -1)
            )
            for j, (residual_effect, player_fit) in zip(batch, combinations, strict=True):
                residuals = full_model_residuals + player_fit
                z = compute_score_statistic(
                    residual_effect,
                    residuals,
                    float(residuals.var()),
                    len(design_matrix) - len(columns_by_player[j]) + 1,
                )
                is_duplicate = residual_effect @ residual_effect < 1e-4
                p_adjusted[j] = (
                    1
                    if is_duplicate
                    else EffectStatistic(effects[j], *test_results[j, 1:]).compute_p_value(z)
                )
        return p_adjusted

    def _build_adjustment_design(
        self, effects: FloatArray, candidates: list[int]
    ) -> tuple[NDArray[np.float32], dict[int, list[int]]]:
        """Return the design (n_columns, n_rows) and each player's column indices, smoothed effect first."""
        nonzero_players = np.flatnonzero(effects.any(axis=1))
        design_matrix = np.empty(
            (
                len(nonzero_players) + min(len(self.observed_outcome) // 5, MAX_ADJUSTMENT_COLUMNS),
                len(self.observed_outcome),
            ),
            np.float32,
        )
        design_matrix[: len(nonzero_players)], column_count = effects[nonzero_players], len(nonzero_players)
        columns_by_player = {int(j): [column_index] for column_index, j in enumerate(nonzero_players)}
        for j in candidates:
            if column_count + SPLINE_DF * len(self.player_features[j]) <= len(design_matrix):
                residual_basis = compute_residual_basis(
                    build_adjustment_basis(self._get_features(j)), effects[j], 1e-2
                )
                if column_count + len(residual_basis) <= len(design_matrix):
                    design_matrix[column_count : column_count + len(residual_basis)] = residual_basis
                    columns_by_player[j] += range(
                        column_count, column_count := column_count + len(residual_basis)
                    )
        return design_matrix[:column_count], columns_by_player

    def _build_main_effect_covariates(
        self, effects: FloatArray, p_values: FloatArray
    ) -> dict[int, FloatArray]:
        """Return covariates of the players with p < 0.05: splines up to the column limit, then effects."""
        covariates, column_budget = {}, min(len(self.observed_outcome) // 10, MAX_PAIR_COLUMNS)
        for player in np.argsort(p_values, kind="stable")[
            : min(np.sum(p_values < 0.05), MAX_PAIR_COVARIATES)
        ].tolist():
            covariates[player] = effects[player][:, None]
            if SPLINE_DF * len(self.player_features[player]) <= column_budget:
                basis = build_adjustment_basis(self._get_features(player), PAIR_POLYNOMIAL_DEGREE)
                if basis.shape[1] <= column_budget:
                    covariates[player], column_budget = basis, column_budget - basis.shape[1]
        return covariates

    def _compute_pair_p_value(
        self,
        pair: tuple[int, int],
        pair_values: FloatArray | None,
        covariates: Mapping[int, FloatArray],
        warm_start: FloatArray | None,
    ) -> float:
        """Return the p-value of the interaction of `pair`, adjusted for its splines and for `covariates`.

        `warm_start` is the result of `RegressionFamily.fit_warm_start` on `covariates`.
        """
        first_feature, second_feature = (self._get_features(player)[0] for player in pair)
        contribution = (self.values[:, pair].sum(axis=1) if pair_values is None else pair_values)[
            self.observed_indices
        ]
        pair_basis = build_adjustment_basis([first_feature, second_feature], PAIR_POLYNOMIAL_DEGREE)
        if pair_values is None or self.is_out_of_fold:
            statistics = estimate_pair_effect(
                contribution, first_feature, second_feature, pair_basis, self.is_out_of_fold
            )
        else:
            statistics = [EffectStatistic(normalize_vector(contribution))]
        other_covariates = [columns for player, columns in covariates.items() if player not in pair]
        main_effect_basis = orthonormalize_columns(np.hstack([pair_basis, *other_covariates]))
        if not statistics or 2 * main_effect_basis.shape[1] > len(self.observed_outcome):
            return np.nan
        compute_z = self.family.make_score_test(self.observed_outcome, main_effect_basis, warm_start)
        min_p_value = min(statistic.compute_p_value(compute_z(statistic.effect)) for statistic in statistics)
        # Out of fold, pair selection depends on the tested outcomes, so correct for all candidate pairs.
        selection_factor = (
            math.comb(len(self.player_features), 2) / MAX_TESTED_PAIRS if self.is_out_of_fold else 1
        )
        return min(min_p_value * max(selection_factor, 1), 1.0)
