"""The game whose coalition value is the expected prediction given the known features (the paper's eq. 4)."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from shapward.array_types import BoolArray, FloatArray, IntArray
from shapward.errors import LimitError, TableError
from shapward.execution.computation import Computation, ResultT
from shapward.execution.task_graph import TaskGraph, TaskList
from shapward.games.dependence_fit import DependenceFit, DependenceFitComputation
from shapward.games.evaluators import PredictEvaluator, PredictionFunction, choose_evaluator
from shapward.games.linear_surrogate import LinearSurrogate
from shapward.games.options import GameOptions
from shapward.games.samplers.base import Sampler, SampleRequest
from shapward.games.samplers.factory import CoalitionCost, SamplerFactory
from shapward.games.samplers.marginal import (
    FullBackgroundSampler,
    StratifiedBackgroundSampler,
    fit_additive_effects,
)
from shapward.models.base import LinearModel, Model, TreeModel
from shapward.models.schema.leakage_detection import check_target_leakage
from shapward.trees.bitsliced.compiler import DRAWS_PER_LANE
from shapward.trees.simd import LANES

MIN_BACKGROUND_ROWS = 10
MAX_FEATURES = 2000
"""Conditioning has cubic cost in the feature count, and the regression in the player count."""

MAX_LANES = 2048
MAX_LANES_PER_ROW = 8


class PredictionGame:
    """Coalition values for one model and background. Fitting is lazy. Thread-safe if the model is.

    Coalitions range over `active_players` only, in that order. The other players affect neither predictions
    nor draws, so their Shapley value is exactly zero.
    """

    def __init__(
        self,
        prediction_function: PredictionFunction,
        background: FloatArray,
        player_of_feature: IntArray,
        options: GameOptions,
    ) -> None:
        is_conditional = options.method == "conditional"
        if is_conditional and len(background) < MIN_BACKGROUND_ROWS:
            raise TableError(
                f"method='conditional' requires a background of at least {MIN_BACKGROUND_ROWS} rows, "
                f"got {len(background)} row(s). Several hundred rows are recommended."
            )
        if is_conditional and len(player_of_feature) > MAX_FEATURES:
            raise LimitError(
                f"method='conditional' supports at most {MAX_FEATURES:,} features. Use fewer features."
            )
        if player_of_feature.max() >= MAX_FEATURES:
            raise LimitError(
                f"Sampling supports at most {MAX_FEATURES:,} players. Combine features with `groups`."
            )
        if is_conditional:
            check_target_leakage(prediction_function.model, background)
        self.prediction_function = prediction_function
        self._background, self._player_of_feature, self._options = background, player_of_feature, options
        self._categorical_mask = find_categorical_features(prediction_function.model)
        self._evaluator = choose_evaluator(prediction_function, self._categorical_mask)
        self.dependence_fit: DependenceFit | None = None
        """None in the marginal game. A conditional game must have it before it is evaluated."""

    def create_fit_computation(self) -> DependenceFitComputation:
        return DependenceFitComputation(
            self.prediction_function,
            self._evaluator,
            self._background,
            self._categorical_mask,
            self._player_of_feature,
            self._options,
        )

    def prepend_fit(self, create_computation: Callable[[], Computation[ResultT]]) -> Computation[ResultT]:
        """Return `create_computation()`, preceded by the stages that set `dependence_fit` if it is needed."""
        if self._options.method != "conditional" or self.dependence_fit:
            return create_computation()

        def create_fitted_computation(dependence_fit: DependenceFit) -> Computation[ResultT]:
            self.dependence_fit = dependence_fit
            return create_computation()

        tasks = TaskList()
        main_task = tasks.add_task(
            create_fitted_computation, tasks.add_task(self.create_fit_computation, cost=1), cost=3
        )
        task_graph: TaskGraph[ResultT] = TaskGraph(tasks, lambda get_result: get_result(main_task))
        task_graph.thread_safe = self.prediction_function.model.thread_safe
        return task_graph

    @property
    def _sampler_factory(self) -> SamplerFactory | None:
        if self._options.method != "conditional":
            return None
        assert self.dependence_fit, "dependence_fit must be set before a conditional game is evaluated"
        return self.dependence_fit.factory

    @property
    def member_count(self) -> int:
        """The size of the sampler's ensemble. The game is the mean of its members' games."""
        return self._sampler_factory.member_count if self._sampler_factory else 1

    @cached_property
    def background_predictions(self) -> FloatArray:
        return self.prediction_function(self._background)

    @cached_property
    def base_values(self) -> FloatArray:
        """The value of the empty coalition, with shape (n_outputs,)."""
        return self.background_predictions.mean(0)

    @cached_property
    def active_players(self) -> IntArray:
        relevant_mask = find_used_features(self.prediction_function.model)
        if self._sampler_factory:
            relevant_mask = relevant_mask | self._sampler_factory.informative_features
        return np.unique(self._player_of_feature[relevant_mask])

    @cached_property
    def is_stochastic(self) -> bool:
        """Whether coalition values are sampled. `PredictEvaluator` enumerates a small marginal background."""
        n_rows = len(self._background)
        is_small = n_rows <= 128 or n_rows * 2 ** len(self.active_players) <= 2**15
        return self._sampler_factory is not None or not (
            is_small and isinstance(self._evaluator, PredictEvaluator)
        )

    @cached_property
    def surrogate(self) -> LinearSurrogate | None:
        """The control variate of a conditional game, if its approach has one."""
        return (
            self._sampler_factory.fit_surrogate(self.prediction_function, self._active_player_of_feature)
            if self._sampler_factory
            else None
        )

    @property
    def notes(self) -> list[str]:
        return self.dependence_fit.notes if self.dependence_fit else []

    def estimate_seconds(self, n_rows: int) -> float:
        """Estimate the CPU seconds of one coalition for `n_rows` rows. It uses counts only, not timings."""
        fixed_seconds, seconds_per_lane = self._coalition_cost
        return fixed_seconds + self._count_lanes_per_row(n_rows) * n_rows * seconds_per_lane

    @cached_property
    def _coalition_cost(self) -> CoalitionCost:
        cost = CoalitionCost(
            1e-4,
            self._evaluator.seconds_per_draw
            * (DRAWS_PER_LANE if self.is_stochastic else len(self._background)),
        )
        return self._sampler_factory.estimate_cost(cost) if self._sampler_factory else cost

    def _count_lanes_per_row(self, n_rows: int) -> int:
        """Return the lanes per row: more than 1 if SIMD lanes would be idle or the fixed cost dominates."""
        if isinstance(self._evaluator, PredictEvaluator):
            return 1
        fixed_seconds, seconds_per_lane = self._coalition_cost
        return max(
            1, LANES // n_rows, min(int(fixed_seconds / (n_rows * seconds_per_lane)), MAX_LANES_PER_ROW)
        )

    def evaluate_coalitions(
        self,
        coalitions: BoolArray,
        rows: FloatArray,
        rng: np.random.Generator,
        member_indices: IntArray | None = None,
    ) -> FloatArray:
        """Return unbiased coalition values for `rows`, with shape (n_coalitions, n_rows, n_outputs).

        `coalitions` is a mask of shape (n_coalitions, n_active_players). A sampled value uses at least 32 new
        draws per row. Duplicate coalitions give independent estimates and share one matrix factorization.
        `member_indices` selects each coalition's ensemble member. By default they are random.
        """
        if member_indices is None:
            member_indices = rng.integers(self.member_count, size=len(coalitions))
        coalition_values = np.empty(
            (len(coalitions), len(rows), len(self.prediction_function.output_indices))
        )
        coalition_sizes = coalitions.sum(1)
        coalition_values[coalition_sizes == 0] = self.base_values
        if (is_grand_coalition := coalition_sizes == coalitions.shape[1]).any():
            coalition_values[is_grand_coalition] = self.prediction_function(rows)
        indices_by_coalition: dict[tuple[bytes, int], list[int]] = {}
        for i in np.flatnonzero((coalition_sizes > 0) & ~is_grand_coalition).tolist():
            indices_by_coalition.setdefault((coalitions[i].tobytes(), member_indices[i]), []).append(i)
        lanes_per_row = self._count_lanes_per_row(len(rows))
        max_group_size = max(1, MAX_LANES // (lanes_per_row * len(rows)))
        index_groups = [
            duplicate_indices[i : i + max_group_size]
            for duplicate_indices in indices_by_coalition.values()
            for i in range(0, len(duplicate_indices), max_group_size)
        ]
        requests = (
            self._build_request(
                coalitions[index_group[0]], lanes_per_row * len(index_group), member_indices[index_group[0]]
            )
            for index_group in index_groups
        )
        means = self._evaluator.compute_means(rows, self._sampler.draw_rows(rows, requests, rng))
        for index_group, mean in zip(index_groups, means, strict=True):
            coalition_values[index_group] = mean.reshape(len(index_group), lanes_per_row, len(rows), -1).mean(
                1
            )
        return coalition_values

    def _build_request(self, coalition: BoolArray, repeat_count: int, member_index: int) -> SampleRequest:
        known_mask = np.append(coalition, True)[self._active_player_of_feature]
        informative_mask = (
            known_mask & self._sampler_factory.informative_features if self._sampler_factory else known_mask
        )
        return SampleRequest(
            known_mask,
            len(set(self._player_of_feature[informative_mask].tolist())),
            repeat_count,
            member_index,
        )

    @cached_property
    def _active_player_of_feature(self) -> IntArray:
        """The index into `active_players` of each feature's player, or -1 if that player is inactive."""
        return np.where(
            np.isin(self._player_of_feature, self.active_players),
            np.searchsorted(self.active_players, self._player_of_feature),
            -1,
        )

    @cached_property
    def _sampler(self) -> Sampler:
        if self._sampler_factory:
            return self._sampler_factory.create_sampler(self.prediction_function)
        if not self.is_stochastic:
            return FullBackgroundSampler(self._background, self._categorical_mask)
        rng = np.random.default_rng([self._options.seed, 0, 0])
        effects = fit_additive_effects(
            self._background, self._categorical_mask, self.prediction_function, rng
        )
        return StratifiedBackgroundSampler(self._background, self._categorical_mask, effects)


def find_categorical_features(model: Model) -> BoolArray:
    categorical_mask = np.array([feature in model.categories for feature in model.features])
    for ensemble in model.ensembles if isinstance(model, TreeModel) else ():
        categorical_mask[ensemble.feature[ensemble.category_set >= 0]] = True
    return categorical_mask


def find_used_features(model: Model) -> BoolArray:
    if isinstance(model, LinearModel):
        return (model.slopes != 0).any(1)
    used_mask = np.full(len(model.features), not isinstance(model, TreeModel))
    for ensemble in model.ensembles if isinstance(model, TreeModel) else ():
        used_mask[ensemble.feature[ensemble.feature >= 0]] = True
    return used_mask
