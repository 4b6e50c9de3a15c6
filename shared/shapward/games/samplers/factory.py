"""The interface between the prediction game and one approach to conditional sampling."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shapward.array_types import BoolArray, FloatArray, IntArray
from shapward.execution.computation import ShardOutput
from shapward.games.evaluators import PredictionFunction
from shapward.games.linear_surrogate import LinearSurrogate
from shapward.games.options import GameOptions
from shapward.games.samplers.base import Sampler


class CoalitionCost(NamedTuple):
    """Estimated CPU seconds. A lane is one set of draws for one explained row."""

    per_coalition: float
    per_lane: float


class SamplerFactory(ABC):
    """One approach's model of the dependence between features. Only `create_sampler` must be implemented.

    Every process that runs a shard has its own instance, so results may depend only on the constructor's
    arguments. Do a quick fit in a `cached_property`, and a slow one in `fit_parameters`.
    """

    fit_shard_count = 0
    """The number of `fit_parameters` calls. Each is one shard."""

    def __init__(self, background: FloatArray, categorical_mask: BoolArray, options: GameOptions) -> None:
        """Store the encoded `background` (n_rows, n_features) and its `categorical_mask` (n_features,)."""
        self.background, self.categorical_mask, self.options = background, categorical_mask, options
        self.parameters: Sequence[ShardOutput] = ()
        """The outputs of `fit_parameters`, which are assigned before a sampler is created."""

    @abstractmethod
    def create_sampler(self, prediction_function: PredictionFunction) -> Sampler: ...

    def fit_parameters(self, shard_index: int) -> ShardOutput:
        return {}

    def estimate_cost(self, evaluation_cost: CoalitionCost) -> CoalitionCost:
        """Return `evaluation_cost` plus the sampling cost. It sets shard sizes: do not use timings."""
        return evaluation_cost

    def fit_surrogate(
        self, prediction_function: PredictionFunction, player_of_feature: IntArray
    ) -> LinearSurrogate | None:
        """Return a control variate, or None. It reduces the variance without changing expected values."""
        return None

    @property
    def member_count(self) -> int:
        """The size of the ensemble, if the sampler is one. Its members' spread is the model's uncertainty."""
        return 1

    @property
    def is_auto_candidate(self) -> bool:
        """Whether `approach="auto"` compares this approach with the others on this background."""
        return False

    @property
    def selection_penalty(self) -> float:
        """The standard errors by which this approach must beat the first candidate's MSEv to be selected.

        The default is low, because a wrong choice between close candidates costs little either way.
        """
        return 0.5

    @property
    def min_relative_improvement(self) -> float:
        """The fraction of MSEv by which a slow approach must also beat the first candidate."""
        return 0.0

    @property
    def is_exact(self) -> bool:
        """Whether the sampler reproduces the background's own conditional distributions, without a model."""
        return False

    @property
    def informative_features(self) -> BoolArray:
        """Mask (n_features,) of the features whose value can change the draws of another feature."""
        return np.ones(self.background.shape[1], bool)

    @property
    def notes(self) -> list[str]:
        """Diagnostic messages about the fit, which are added to the result's `notes`."""
        return []
