"""The base class of the SAGE estimators, the control variate coefficient and the precision measure."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from shapward.array_types import FloatArray, IntArray
from shapward.execution.computation import ShardOutput
from shapward.methods.sage.games.base import LossGame

_MIN_RANGE_FRACTION = 0.1
"""Lower bound on the range of the values, as a fraction of the largest, since equal values have range 0."""


class SageEstimate(NamedTuple):
    values: FloatArray
    errors: FloatArray

    def compute_precision(self) -> float:
        """Return the largest standard error divided by the range of the values, capped at 1."""
        value_range = max(np.ptp(self.values), _MIN_RANGE_FRACTION * np.abs(self.values).max())
        return float(self.errors.max() / max(value_range, self.errors.max())) if self.errors.any() else 0.0


class SageEstimator(ABC):
    """Estimates the Shapley values of a `LossGame` from independently seeded sampling rounds."""

    name: ClassVar[str]

    def __init__(self, game: LossGame, n_rows: int, seed: int) -> None:
        self.game, self._n_rows, self._seed = game, n_rows, seed
        self._n_blocks = -(-n_rows // game.block_rows)

    @property
    @abstractmethod
    def initial_rounds(self) -> int:
        """The number of rounds in the first stage, sufficient for reliable standard errors."""

    @abstractmethod
    def get_round_limit(self, completed_rounds: int) -> int | None:
        """Return the maximum stop round of a stage that starts at `completed_rounds`, or None."""

    @abstractmethod
    def estimate_seconds(self, start: int, stop: int) -> float: ...

    @abstractmethod
    def sample_rounds(self, start: int, stop: int) -> ShardOutput: ...

    @abstractmethod
    def estimate_values(
        self, round_outputs: Sequence[ShardOutput], control_values: FloatArray, loss_reduction: float
    ) -> SageEstimate:
        """Estimate the values from all `round_outputs` and the exact `control_values`.

        The values sum to `loss_reduction`, the value of the grand coalition.
        """

    def _get_block_indices(self, block_index: int) -> IntArray:
        return self._shuffled_row_indices[block_index % self._n_blocks :: self._n_blocks]

    def _create_rng(self, round_index: int) -> np.random.Generator:
        return np.random.default_rng([self._seed, 3, round_index])

    @cached_property
    def _shuffled_row_indices(self) -> IntArray:
        return np.random.default_rng([self._seed, 4]).permutation(self._n_rows)


def compute_control_weight(covariance: float, variance: float) -> float:
    """Return the variance-minimizing control variate coefficient, clipped to [0, 1.5].

    The coefficient of an uncorrelated control variate is near 0, so it adds no variance.
    """
    return float(np.clip(covariance / variance, 0, 1.5)) if variance > 0 else 0.0
