"""Cross-validation, selection and fitting of the dependence model of a conditional game.

Approaches are compared by MSEv: the mean of (f(x) - v(S, x))**2 over held-out rows x and coalitions S. It is
the mean squared error of the coalition values v, plus a constant that is the same for all approaches.
"""

from dataclasses import dataclass
from functools import cached_property
from pkgutil import resolve_name

import numpy as np
import pandas as pd

from shapward.array_types import BoolArray, FloatArray, IntArray
from shapward.execution.computation import Computation, FinishedShards, Shard, ShardOutput, Stage
from shapward.games.evaluators import Evaluator, PredictionFunction
from shapward.games.options import GameOptions
from shapward.games.samplers.base import SampleRequest
from shapward.games.samplers.factory import SamplerFactory
from shapward.games.samplers.registry import APPROACHES
from shapward.models.base import Model
from shapward.trees.bitsliced.compiler import DRAWS_PER_LANE

FOLD_COUNT = 4
INITIAL_FOLD_COUNT = 2
MAX_TRAINING_ROWS = 4096
MAX_SELECTION_ROWS = 2048
"""The held-out rows of all folds together, when there are several candidates."""

MAX_REPORTING_ROWS = 256
"""The held-out rows when there is one candidate, whose fit is only reported."""

MAX_TRAINING_ELEMENTS = 200_000
"""Folds are evaluated until their training rows times features reach this. Larger tables need fewer folds,
because the approaches then differ more relative to the noise."""

MIN_PAIRS, MAX_PAIRS = 2, 8
EVALUATION_SECONDS = 0.04
"""The estimated model time per fold and approach, which sets the number of complementary coalition pairs."""

DECISIVE_ERRORS = 2.5
"""A difference in MSEv of this many standard errors needs no further folds, and is reported in a note if
the better approach was not selected."""

VALIDATION_SHARD, FIT_SHARD = range(2)
"""A shard is (VALIDATION_SHARD, candidate index, fold index) or (FIT_SHARD, candidate index, shard index)."""


@dataclass(frozen=True)
class DependenceFit:
    factory: SamplerFactory
    table: pd.DataFrame
    """The result's `dependence_fit`."""
    model: Model
    """The model whose encoding the factory's rows have."""

    @property
    def notes(self) -> list[str]:
        """The factory's notes, and one for each approach that fits clearly better but was not selected."""
        chosen_msev = self.table["msev"][self.table["chosen"]].item()
        better_rows = self.table[
            self.table["msev"] + DECISIVE_ERRORS * self.table["difference_error"] < chosen_msev
        ]
        return self.factory.notes + [
            f"approach={approach!r} fits the dependence better, by {1 - msev / chosen_msev:.1%} of the "
            "held-out error. It was not chosen, because that gain is small for its longer run time."
            for approach, msev in zip(better_rows["approach"], better_rows["msev"], strict=True)
        ]

    def has_encoding_of(self, model: Model) -> bool:
        return (model.features, model.categories) == (self.model.features, self.model.categories)


class DependenceFitComputation(Computation[DependenceFit]):
    """Validates the candidate approaches, then fits the selected one to all rows."""

    def __init__(
        self,
        prediction_function: PredictionFunction,
        evaluator: Evaluator,
        background: FloatArray,
        categorical_mask: BoolArray,
        player_of_feature: IntArray,
        options: GameOptions,
    ) -> None:
        self._prediction_function, self._evaluator, self._options = prediction_function, evaluator, options
        self._background, self._categorical_mask = background, categorical_mask
        self._player_of_feature = player_of_feature
        self.thread_safe = prediction_function.model.thread_safe

    def plan_stage(self, finished_shards: FinishedShards) -> Stage:
        fold_count = self._count_folds()
        if not finished_shards:
            return self._plan_validation(range(min(fold_count, INITIAL_FOLD_COUNT)), 0.3)
        last_shard_type, _, last_index = finished_shards[-1][0]
        if last_shard_type == FIT_SHARD:
            return Stage([])
        row_losses = self._collect_row_losses(finished_shards)
        selected_index = self._select_candidate(row_losses)
        differences = np.delete(row_losses - row_losses[selected_index], selected_index, axis=0)
        is_decisive = differences.mean(axis=1) > DECISIVE_ERRORS * _compute_standard_errors(differences)
        if last_index + 1 < fold_count and not is_decisive.all():
            return self._plan_validation(range(last_index + 1, fold_count), 0.5)
        shard_count = self._candidates[selected_index][1].fit_shard_count
        return Stage([(FIT_SHARD, selected_index, i) for i in range(shard_count)])

    def _plan_validation(self, fold_indices: range, progress_fraction: float) -> Stage:
        shards = [(VALIDATION_SHARD, i, fold) for i in range(len(self._candidates)) for fold in fold_indices]
        return Stage(shards, progress_fraction)

    def run_shard(self, shard: Shard) -> ShardOutput:
        shard_type, candidate_index, index = shard
        approach, factory = self._candidates[candidate_index]
        if shard_type == FIT_SHARD:
            return factory.fit_parameters(index)
        return {"row_losses": self._validate_fold(approach, index)}

    def merge_shards(self, finished_shards: FinishedShards) -> DependenceFit:
        row_losses = self._collect_row_losses(finished_shards)
        selected_index = self._select_candidate(row_losses)
        factory = self._candidates[selected_index][1]
        factory.parameters = [output for shard, output in finished_shards if shard[0] == FIT_SHARD]
        table = pd.DataFrame(
            {
                "approach": [approach for approach, _ in self._candidates],
                "msev": row_losses.mean(axis=1),
                "error": _compute_standard_errors(row_losses),
                "difference_error": _compute_standard_errors(row_losses - row_losses[selected_index]),
                "chosen": np.arange(len(row_losses)) == selected_index,
            }
        )
        return DependenceFit(factory, table, self._prediction_function.model)

    @cached_property
    def _candidates(self) -> list[tuple[str, SamplerFactory]]:
        """The approaches to compare, in the registry's order, with factories for the whole background."""
        if (approach := self._options.approach) != "auto":
            return [(approach, self._create_factory(approach, self._background))]
        factories = {approach: self._create_factory(approach, self._background) for approach in APPROACHES}
        candidates = [
            (approach, factory) for approach, factory in factories.items() if factory.is_auto_candidate
        ]
        return candidates[:1] if candidates[0][1].is_exact else candidates

    def _count_folds(self) -> int:
        if len(self._candidates) == 1:
            return 1  # There is nothing to select, and one fold is enough to report the fit.
        n_rows, n_features = self._background.shape
        training_elements = min(n_rows * (1 - 1 / FOLD_COUNT), MAX_TRAINING_ROWS) * n_features
        return int(np.clip(MAX_TRAINING_ELEMENTS // training_elements, 1, FOLD_COUNT))

    def _create_factory(self, approach: str, rows: FloatArray) -> SamplerFactory:
        return resolve_name(APPROACHES[approach].factory)(rows, self._categorical_mask, self._options)

    def _validate_fold(self, approach: str, fold_index: int) -> FloatArray:
        """Return the MSEv of `approach` for each held-out row of fold `fold_index`.

        All approaches are evaluated on the same rows and coalitions.
        """
        row_order = np.random.default_rng([self._options.seed, 4]).permutation(len(self._background))
        is_held_out = np.arange(len(row_order)) % FOLD_COUNT == fold_index
        factory = self._create_factory(
            approach, self._background[row_order[~is_held_out][:MAX_TRAINING_ROWS]]
        )
        factory.parameters = [factory.fit_parameters(fold_index)]
        max_rows = (
            MAX_SELECTION_ROWS // self._count_folds() if len(self._candidates) > 1 else MAX_REPORTING_ROWS
        )
        rows = self._background[row_order[is_held_out][:max_rows]]
        sampler, predictions = (
            factory.create_sampler(self._prediction_function),
            self._prediction_function(rows),
        )

        rng = np.random.default_rng([self._options.seed, 5, fold_index])
        # If the model is slow, blocks of rows get different coalitions, so that few per row are enough.
        pair_seconds = 4 * len(rows) * DRAWS_PER_LANE * self._evaluator.seconds_per_draw
        pair_count = int(np.clip(EVALUATION_SECONDS / pair_seconds, MIN_PAIRS, MAX_PAIRS))
        blocks = np.array_split(np.arange(len(rows)), min(MAX_PAIRS // pair_count, len(rows)))
        coalitions_by_block = [self._sample_coalitions(pair_count, rng) for _ in blocks]
        row_losses = np.empty(len(rows))
        for block, coalitions in zip(blocks, coalitions_by_block, strict=True):
            # The product of two independent residuals has no bias from the noise of the draws.
            requests = [
                SampleRequest(
                    coalition[self._player_of_feature],
                    coalition.sum(),
                    1,
                    member_index % factory.member_count,
                )
                for i, coalition in enumerate(coalitions)
                for member_index in (i, i + factory.member_count // 2)
            ]
            means = self._evaluator.compute_means(rows[block], sampler.draw_rows(rows[block], requests, rng))
            residuals = predictions[block] - np.array(list(means))
            row_losses[block] = (residuals[::2] * residuals[1::2]).mean(axis=(0, 2))
        return row_losses

    def _sample_coalitions(self, pair_count: int, rng: np.random.Generator) -> BoolArray:
        """Return `pair_count` coalitions with evenly spread sizes, and their complements.

        None is empty or complete, except that a game with one player gets the empty coalition alone.
        """
        n_players = self._player_of_feature.max() + 1
        if n_players == 1:
            return np.zeros((1, 1), bool)
        sizes = 1 + (np.arange(pair_count) + rng.random()) * (n_players - 1) // (2 * pair_count)
        coalitions = rng.random((pair_count, n_players)).argsort(axis=1) < sizes[:, None]
        return np.vstack([coalitions, ~coalitions])

    def _collect_row_losses(self, finished_shards: FinishedShards) -> FloatArray:
        """Return the MSEv of each candidate and held-out row."""
        return np.array(
            [
                np.concatenate(
                    [
                        output["row_losses"]
                        for shard, output in finished_shards
                        if shard[:2] == (VALIDATION_SHARD, i)
                    ]
                )
                for i in range(len(self._candidates))
            ]
        )

    def _select_candidate(self, row_losses: FloatArray) -> int:
        """Return the index of the candidate with the lowest penalized MSEv in `row_losses`.

        Each penalty is relative to the first candidate.
        """
        differences = row_losses - row_losses[0]
        factories = [factory for _, factory in self._candidates]
        penalties = [factory.selection_penalty for factory in factories] * _compute_standard_errors(
            differences
        )
        required_gains = (
            np.array([factory.min_relative_improvement for factory in factories]) * row_losses[0].mean()
        )
        penalties = np.where(required_gains > 0, np.maximum(penalties, required_gains), penalties)
        penalties[0] = 0
        return int(np.argmin(differences.mean(axis=1) + penalties))


def _compute_standard_errors(row_values: FloatArray) -> FloatArray:
    return row_values.std(axis=1, ddof=1) / np.sqrt(row_values.shape[1])
