"""Weighted least squares on coalition pairs (the paper's eq. 2): Shapley values and their variances."""

from typing import NamedTuple

import numpy as np
import scipy.sparse

from shapward.array_types import BoolArray, FloatArray, IntArray
from shapward.estimators.paired_coalitions import PairDesign


class RegressionEstimate(NamedTuple):
    values: FloatArray
    """The Shapley values, with shape (n_players, n_games)."""
    variances: FloatArray
    size_variances: FloatArray
    """The sum of `variances`, split by term (residual, repeat) and coalition size: shape (2, n_sizes)."""


class PairRegression:
    """Regression of the value difference `v(S) - v(complement of S)` on each player's membership in S.

    The difference cancels all pairwise interactions. Effects that depend only on the coalition size have
    separate regressors, so that they do not inflate the residual variance.

    The distinct pairs of a size have equal weights. With the finite-population correction c, a size's
    variance is (1 - c) times that of the residuals, which contain both the pair selection and the draws, plus
    c times that between repeats, which contains only the draws.
    """

    def __init__(self, design: PairDesign, pairs: BoolArray) -> None:
        n_players, coalition_sizes = design.n_players, pairs.sum(1)
        pair_counts = np.bincount(coalition_sizes - 1, minlength=len(design.coalition_sizes))
        size_indices, distinct_counts = coalition_sizes - 1, design.count_distinct_pairs(pair_counts)
        self._size_has_repeats = (pair_counts > distinct_counts)[size_indices]
        _, self._pair_indices, group_sizes = np.unique(
            np.packbits(pairs[self._size_has_repeats], axis=1),
            axis=0,
            return_inverse=True,
            return_counts=True,
        )
        repeat_counts = np.ones(len(pairs), int)
        repeat_counts[self._size_has_repeats] = group_sizes[self._pair_indices]
        self._averaging_matrix = scipy.sparse.coo_array(
            (1 / group_sizes[self._pair_indices], (self._pair_indices, np.arange(len(self._pair_indices)))),
            (len(group_sizes), len(self._pair_indices)),
        ).tocsr()

        pair_weights = (design.kernel_weights / distinct_counts)[size_indices] / repeat_counts
        centred_sizes = 2 * coalition_sizes / n_players - 1
        self._design_matrix = np.c_[
            2 * pairs - 1 - centred_sizes[:, None],
            centred_sizes,
            centred_sizes**3,
            1 / coalition_sizes - 1 / (n_players - coalition_sizes),
        ]
        weighted_transpose = self._design_matrix.T * pair_weights
        self._solution_operator = (
            np.linalg.pinv(weighted_transpose @ self._design_matrix, rcond=1e-11, hermitian=True)
            @ weighted_transpose
        )
        self._n_players, self._size_indices, self._size_count = n_players, size_indices, len(pair_counts)

        leverage = repeat_counts * np.einsum("ij,ji->i", self._design_matrix, self._solution_operator)
        corrections = design.compute_corrections(pair_counts)[size_indices]
        squared_operator = self._solution_operator[:n_players] ** 2
        self._leverage_factors = 1 / np.maximum(1 - leverage, 0.01)
        self._bessel_factors = repeat_counts / np.maximum(repeat_counts - 1, 1)
        self._residual_weights = squared_operator * (
            (1 - corrections) * repeat_counts * self._leverage_factors
        )
        # A pair that occurs once is assigned the mean variance between the repeats of its size.
        repeat_weights = squared_operator * corrections
        self._is_fully_repeated = np.zeros(len(pairs), bool)
        for size_index in np.flatnonzero(pair_counts > distinct_counts):
            size_mask = size_indices == size_index
            is_repeated, is_single = size_mask & (repeat_counts > 1), size_mask & (repeat_counts == 1)
            repeat_weights[:, is_repeated] += repeat_weights[:, is_single].sum(1)[:, None] / is_repeated.sum()
            self._is_fully_repeated[size_mask] = not is_single.any()
        self._repeat_weights = (repeat_weights * self._bessel_factors)[:, self._size_has_repeats]

    def estimate_values(self, differences: FloatArray, total_values: FloatArray) -> RegressionEstimate:
        """Return the Shapley values and their variances.

        `differences` has shape (n_pairs, n_games). The values sum to `total_values` (n_games,), which is
        the value of the grand coalition minus that of the empty coalition.
        """
        coefficients, residuals, deviations = self._fit_differences(differences)
        shapley_values = coefficients[: self._n_players]
        shapley_values += (total_values - shapley_values.sum(0)) / self._n_players
        residuals[self._size_has_repeats] -= deviations
        residuals **= 2
        deviations **= 2
        terms = (
            (self._residual_weights, residuals, self._size_indices),
            (self._repeat_weights, deviations, self._size_indices[self._size_has_repeats]),
        )
        size_variances = [
            np.bincount(size_indices, weights.sum(0) * squares.sum(1), self._size_count)
            for weights, squares, size_indices in terms
        ]
        variances = self._residual_weights @ residuals + self._repeat_weights @ deviations
        return RegressionEstimate(shapley_values, variances, np.array(size_variances))

    def estimate_member_variances(
        self, differences: FloatArray, member_indices: IntArray, member_count: int
    ) -> tuple[FloatArray, FloatArray]:
        """Return the variance of the values between an ensemble's members, and the variance of that estimate.

        Both have shape (n_players, n_games). Each pair was evaluated by the random member in
        `member_indices`. Two pairs' residuals covary only if they have the same member, so the sum of those
        products is the variance divided by `member_count`.
        """
        _, residuals, deviations = self._fit_differences(differences)
        residuals[self._is_fully_repeated] = deviations[self._is_fully_repeated[self._size_has_repeats]]
        operator = self._solution_operator[: self._n_players]
        inflation_factors = np.where(self._is_fully_repeated, self._bessel_factors, self._leverage_factors)
        # The finite-population correction does not apply to the random assignment of members.
        noise_variances = 2 * member_count * ((operator**2 * inflation_factors) @ residuals**2) ** 2
        residuals *= np.where(self._is_fully_repeated, self._bessel_factors, 1)[:, None]
        cross_products = -(operator**2 @ residuals**2)
        for member_index in range(member_count):
            member_mask = member_indices == member_index
            cross_products += (operator[:, member_mask] @ residuals[member_mask]) ** 2
        return member_count * cross_products, noise_variances

    def _fit_differences(self, differences: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return coefficients, residuals and, for sizes with repeats, deviations from each pair's mean."""
        coefficients = self._solution_operator @ differences
        deviations = differences[self._size_has_repeats]
        deviations -= (self._averaging_matrix @ deviations)[self._pair_indices]
        return coefficients, differences - self._design_matrix @ coefficients, deviations
