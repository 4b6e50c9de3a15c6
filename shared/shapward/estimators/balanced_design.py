"""A nearly orthogonal design of coalition pairs, with a regression that is unbiased at every sample size.

The design is applied to many games, each with an independent random permutation of the players. Averaging
over games reduces their variance but not their bias, so the O(1 / n_pairs) bias of the kernel regression
must be removed. Under a random permutation, a linear estimator's expectation depends only on the sum of
its leverages at each coalition size. It is the Shapley value if that sum is 1 for each of the sizes
1, ..., n_players - 1. `BalancedRegression` calibrates its weights to meet this condition.
"""

import itertools
import math
import threading
from bisect import bisect_left
from functools import lru_cache

import numpy as np

from shapward.array_types import BoolArray, FloatArray, IntArray

MIN_PAIRS_PER_SIZE = 3
"""A pair has two sizes and a leverage below 1, so a leverage sum of 2 requires more than 2 pairs."""

CANDIDATE_COUNT = 48
MAX_ENUMERATED_CANDIDATES = 2048
"""A size with at most this many pairs is sampled without replacement, so that it can become complete."""

LEVERAGE_TOLERANCE = 1e-4
MAX_CALIBRATION_ITERATIONS = 200

CALIBRATION_GAME_COUNT = 256
HEAVY_TAIL_CORRECTION = 1.05
"""A few residuals dominate each variance estimate. This factor restores the coverage of ±1.96 errors."""


class BalancedRegression:
    """Regression of `v(S) - v(complement of S)` on the centred membership indicators of S."""

    def __init__(self, pairs: BoolArray) -> None:
        n_players, coalition_sizes = pairs.shape[1], pairs.sum(1)
        size_indices, pair_counts = coalition_sizes - 1, np.bincount(coalition_sizes - 1)
        self._centred_sizes = 2 * coalition_sizes / n_players - 1
        self._design_matrix = design_matrix = 2 * pairs - 1 - self._centred_sizes[:, None]
        target_leverages = _count_sizes_per_pair(n_players)
        weights = (target_leverages / pair_counts)[size_indices] / (design_matrix**2).sum(1)
        for _ in range(MAX_CALIBRATION_ITERATIONS):
            weighted_transpose = design_matrix.T * weights
            # The constant term fills the null space of the Gram matrix, which is the vector of ones.
            self._operator = np.linalg.inv(weighted_transpose @ design_matrix + 1 / n_players) @ (
                weighted_transpose
            )
            leverages = np.einsum("ij,ji->i", design_matrix, self._operator)
            leverage_ratios = target_leverages / np.bincount(size_indices, leverages)
            if np.abs(leverage_ratios - 1).max() < LEVERAGE_TOLERANCE:
                break
            weights *= leverage_ratios[size_indices]
        unsampled_fractions = np.maximum(1 - pair_counts / _count_population(n_players), 0)
        self.pairs, self.residual_fractions = pairs, np.maximum(1 - leverages, 0.01)
        self._variance_weights = (
            self._operator**2 * unsampled_fractions[size_indices] / self.residual_fractions
        )
        if unsampled_fractions.any():
            self._calibrate_variances()

    def _calibrate_variances(self) -> None:
        """Scale the sandwich variances to the mean squared error on games with known Shapley values.

        The sandwich assumes independent residuals, whereas a balanced design cancels part of them. Each
        calibration game is an interaction of three random players, the lowest order that causes errors.
        """
        rng = np.random.default_rng(0)
        triples = rng.random((CALIBRATION_GAME_COUNT, self.pairs.shape[1])).argsort()[:, :3]
        errors, residuals = self.fit_triples(triples)
        self._variance_weights *= (
            HEAVY_TAIL_CORRECTION * np.square(errors).sum() / self.compute_variances(residuals).sum()
        )

    def compute_products(self, triples: IntArray) -> FloatArray:
        """Return the product of the ±1 indicators of each of `triples`, with shape (n_triples, n_pairs)."""
        signs = 2 * np.ascontiguousarray(self.pairs.T, np.int8) - 1
        return (signs[triples[:, 0]] * signs[triples[:, 1]] * signs[triples[:, 2]]).astype(np.float32)

    def fit_triples(self, triples: IntArray) -> tuple[FloatArray, FloatArray]:
        """Return the errors of the values and the residuals for the games of `compute_products`."""
        errors, residuals = self.fit_games(self.compute_products(triples), np.ones(len(triples)))
        errors[np.arange(len(triples))[:, None], triples] -= 1 / 3
        return errors, residuals

    def fit_games(self, differences: FloatArray, totals: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the Shapley values (n_games, n_players) and the residuals (n_games, n_pairs).

        `differences` has shape (n_games, n_pairs). Each game's values sum to its entry in `totals`.
        """
        residuals = differences - totals[:, None] * self._centred_sizes
        coefficients = residuals @ self._operator.T
        residuals -= coefficients @ self._design_matrix.T
        return coefficients + totals[:, None] / coefficients.shape[1], residuals

    def compute_variances(self, residuals: FloatArray) -> FloatArray:
        """Return the variances (n_games, n_players) of the values, from the `residuals` of `fit_games`."""
        return np.square(residuals) @ self._variance_weights.T


class BalancedDesign:
    """A sequence of pairs with equally many of each coalition size. Thread-safe.

    Each pair is the random candidate that is most nearly orthogonal to the preceding pairs. A design with
    fewer `pairs_per_size` is a prefix of one with more. The smaller coalition represents each pair.
    """

    def __init__(self, n_players: int, seed: int) -> None:
        self.n_players, self._rng, self._lock = n_players, np.random.default_rng([seed, 5]), threading.Lock()
        self._population_sizes = _count_population(n_players)
        self._pairs: list[BoolArray] = []
        self._generated_pairs_per_size = 0
        self._gram_matrix = np.zeros((n_players, n_players))
        self._unused_pairs: dict[int, BoolArray] = {}
        self.get_regression = lru_cache(16)(self._fit_regression)

    def count_pairs(self, pairs_per_size: int) -> IntArray:
        """Return the pair count of each size 1, ..., n_players // 2, given `pairs_per_size`."""
        requested_counts = np.ceil(pairs_per_size * _count_sizes_per_pair(self.n_players) / 2)
        return np.minimum(requested_counts, self._population_sizes).astype(int)

    def extend_pairs_per_size(self, pairs_per_size: int, variance_ratio: float, upper_bound: int) -> int:
        """Return the smallest `pairs_per_size` up to `upper_bound` that achieves `variance_ratio`."""

        def compute_variance(pairs_per_size: int) -> float:
            # The regression's leverage adds variance, equivalent to the loss of about 1.5 pairs per size.
            unsampled_fractions = 1 - self.count_pairs(pairs_per_size) / self._population_sizes
            return float(_count_sizes_per_pair(self.n_players) @ unsampled_fractions / (pairs_per_size - 1.5))

        max_variance = compute_variance(pairs_per_size) / variance_ratio
        return bisect_left(
            range(upper_bound),
            True,
            lo=pairs_per_size,
            key=lambda count: compute_variance(count) < max_variance,
        )

    def generate_pairs(self, pairs_per_size: int) -> BoolArray:
        """Return the sequence prefix for `pairs_per_size`, as a mask of shape (n_pairs, n_players)."""
        with self._lock:
            for previous_count in range(self._generated_pairs_per_size, pairs_per_size):
                increments = self.count_pairs(previous_count + 1) - self.count_pairs(previous_count)
                for size_index in np.flatnonzero(increments).tolist():
                    self._append_pair(size_index + 1)
                self._generated_pairs_per_size += 1
            return np.array(self._pairs[: self.count_pairs(pairs_per_size).sum()])

    def _fit_regression(self, pairs_per_size: int) -> BalancedRegression:
        return BalancedRegression(self.generate_pairs(pairs_per_size))

    def _append_pair(self, coalition_size: int) -> None:
        is_enumerated = self._population_sizes[coalition_size - 1] <= MAX_ENUMERATED_CANDIDATES
        if is_enumerated:
            if coalition_size not in self._unused_pairs:
                self._unused_pairs[coalition_size] = self._enumerate_pairs(coalition_size)
            candidates = self._unused_pairs[coalition_size][:CANDIDATE_COUNT]
        else:
            candidates = self._rng.random((CANDIDATE_COUNT, self.n_players)).argsort() < coalition_size
        best_index = np.einsum("ij,ij->i", candidates @ self._gram_matrix, candidates).argmin()
        self._pairs.append(candidates[best_index].copy())
        centred_pair = self._pairs[-1] - coalition_size / self.n_players
        self._gram_matrix += np.outer(centred_pair, centred_pair / (centred_pair @ centred_pair))
        if is_enumerated:
            # Move the rejected candidates to the end, so that the next selection has new candidates.
            self._unused_pairs[coalition_size] = np.concatenate(
                [
                    self._unused_pairs[coalition_size][CANDIDATE_COUNT:],
                    candidates[:best_index],
                    candidates[best_index + 1 :],
                ]
            )

    def _enumerate_pairs(self, coalition_size: int) -> BoolArray:
        # For size n_players / 2, the combinations that contain player 0 come first and represent all pairs.
        player_indices = list(itertools.combinations(range(self.n_players), coalition_size))
        pairs = np.zeros((int(self._population_sizes[coalition_size - 1]), self.n_players), bool)
        np.put_along_axis(pairs, np.array(player_indices[: len(pairs)]), True, axis=1)
        return self._rng.permutation(pairs)


def _count_sizes_per_pair(n_players: int) -> IntArray:
    """Return the number of distinct coalition sizes in a pair, for each size 1, ..., n_players // 2."""
    return np.where(2 * np.arange(1, n_players // 2 + 1) == n_players, 1, 2)


def _count_population(n_players: int) -> FloatArray:
    """Return the number of pairs of each size, or infinity if that size is sampled with replacement."""
    pair_counts = (
        math.comb(n_players, size_index + 1) * size_count // 2
        for size_index, size_count in enumerate(_count_sizes_per_pair(n_players).tolist())
    )
    return np.array([count if count <= MAX_ENUMERATED_CANDIDATES else np.inf for count in pair_counts], float)
