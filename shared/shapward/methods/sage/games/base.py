"""The interface of SAGE's game, whose coalition value is the reduction in loss."""

from abc import ABC, abstractmethod

import numpy as np
import pandas as pd

from shapward.array_types import BoolArray, FloatArray, IntArray


class LossGame(ABC):
    """A loss game with a control variate: a correlated game whose Shapley values are cheap to compute.

    Only the difference between the two games is sampled. Construction is cheap, because fitting is lazy.
    """

    @property
    @abstractmethod
    def block_rows(self) -> int:
        """The number of rows evaluated per call."""

    @property
    @abstractmethod
    def active_players(self) -> IntArray:
        """The players that can affect a prediction. Permutations and values index into this array."""

    @property
    def notes(self) -> list[str]:
        return []

    @property
    def dependence_fit(self) -> pd.DataFrame | None:
        return None

    @abstractmethod
    def estimate_seconds(self, n_prefixes: int) -> float:
        """Estimate the cost of one permutation from the input sizes, to size stages and shards."""

    @abstractmethod
    def evaluate_prefixes(
        self,
        row_indices: IntArray,
        permutations: IntArray,
        prefix_lengths: IntArray,
        rng: np.random.Generator,
    ) -> FloatArray:
        """Return the coalition values of the game and its control variate, summed over `row_indices`.

        The coalitions are the prefixes of `permutations` (n_permutations, n_players) with `prefix_lengths`
        (n_permutations, n_prefixes). The result has shape (n_permutations, n_prefixes, 2). Each value is
        unbiased up to an additive constant. The coalitions of one call may use common random numbers.
        """

    def compute_control_values(self, row_indices: IntArray) -> FloatArray:
        """Return the control variate's exact Shapley values summed over `row_indices`, or 0 if sampled."""
        return np.zeros(len(self.active_players))

    def sample_control_values(self, rng: np.random.Generator) -> FloatArray:
        """Return an unbiased estimate of the control variate's mean Shapley values, or 0 if exact."""
        return np.zeros(len(self.active_players))


def build_prefix_coalitions(permutations: IntArray, prefix_lengths: IntArray) -> BoolArray:
    """Return the prefixes of `permutations` as masks of shape (n_permutations, n_prefixes, n_players)."""
    return np.argsort(permutations)[..., None, :] < prefix_lengths[..., None]
