"""Additive effects of categorical features on the mixture's factors.

Components alone would need one for each combination of, say, site and diagnosis. A shift per category is
estimated from all of its rows, whatever their component, so rare and thin categories keep their dependence.
"""

import numpy as np
from scipy import sparse

from shapward.array_types import FloatArray, IntArray

MAX_SHIFTED_FEATURES = 3
"""A sampler enumerates the categories of these features together, so their number is bounded."""

MIN_SHIFTED_STATES = 3
"""Two components represent a binary feature as well as a shift does."""

PRIOR_VARIANCE_FRACTION = 0.1
"""The covariance of a feature's shifts is shrunk, with the weight of one category, to this fraction of the
factors' covariance."""


class CategoryShifts:
    """A hierarchical Gaussian shift for each state of the features that explain the most variance."""

    def __init__(
        self, factors: FloatArray, states: IntArray, state_offsets: IntArray, covariance: FloatArray
    ) -> None:
        """Select the features by forward selection. `covariance` is that of `factors` (n_rows, n_factors)."""
        self._state_offsets, self._covariance = state_offsets, covariance
        self.shifts = np.zeros((state_offsets[-1], factors.shape[1]))
        self.feature_indices: list[int] = []
        """Indices into the columns of `states`."""
        residuals = factors - factors.mean(axis=0)
        candidates = np.flatnonzero(np.diff(state_offsets) >= MIN_SHIFTED_STATES).tolist()
        while candidates and len(self.feature_indices) < MAX_SHIFTED_FEATURES:
            precision = np.linalg.inv(residuals.T @ residuals / len(residuals) + 1e-3 * covariance)
            gains, state_means = [], []
            for i in candidates:
                row_counts = np.bincount(states[:, i], minlength=state_offsets[-1])
                sums = _sum_rows(residuals, states[:, i], state_offsets[-1])
                state_means.append(sums / np.maximum(row_counts, 1)[:, None])
                parameter_count = (np.count_nonzero(row_counts) - 1) * len(precision)
                # The penalty is below Akaike's 2 per parameter, because the prior shrinks the shifts.
                gains.append(np.sum(sums @ precision * state_means[-1]) - 1.5 * parameter_count)
            if gains[best_index := int(np.argmax(gains))] <= 0:
                break
            self.feature_indices.append(candidates.pop(best_index))
            self.shifts += state_means[best_index]
            residuals = residuals - state_means[best_index][states[:, self.feature_indices[-1]]]

    def sum_shifts(self, states: IntArray) -> FloatArray:
        """Return the total shift for each row of `states`, with shape (n_rows, n_factors)."""
        row_shifts = np.zeros((len(states), self.shifts.shape[1]))
        for i in self.feature_indices:
            row_shifts += self.shifts.take(states[:, i], axis=0)
        return row_shifts

    def sample_shifts(
        self,
        residuals: FloatArray,
        states: IntArray,
        components: IntArray,
        precisions: FloatArray,
        rng: np.random.Generator | None,
    ) -> None:
        """Redraw each feature's shifts. `residuals` are the factors minus component means and shifts."""
        n_components, n_factors = precisions.shape[:2]
        for i in self.feature_indices:
            shifts = self.shifts[self._state_offsets[i] : self._state_offsets[i + 1]]
            categories = states[:, i] - self._state_offsets[i]
            groups, group_count = categories * n_components + components, len(shifts) * n_components
            residuals = residuals + shifts.take(categories, axis=0)
            row_counts = np.bincount(groups, minlength=group_count).reshape(len(shifts), n_components)
            sums = _sum_rows(residuals, groups, group_count).reshape(len(shifts), n_components * n_factors)
            prior_covariance = (shifts.T @ shifts + PRIOR_VARIANCE_FRACTION * self._covariance) / (
                len(shifts) + 1
            )
            shifts[:] = sample_gaussians(
                np.linalg.inv(prior_covariance) + np.tensordot(row_counts, precisions, 1),
                sums @ precisions.reshape(n_components * n_factors, n_factors),
                rng,
            )
            residuals = residuals - shifts.take(categories, axis=0)


def sample_gaussians(
    precisions: FloatArray, linear_terms: FloatArray, rng: np.random.Generator | None
) -> FloatArray:
    """Return a draw for each precision and linear term (precision @ mean), or the mean if `rng` is None."""
    right_sides = linear_terms[..., None]
    if rng:
        right_sides = right_sides + np.linalg.cholesky(precisions) @ rng.normal(size=right_sides.shape)
    return np.linalg.solve(precisions, right_sides)[..., 0]


def _sum_rows(rows: FloatArray, groups: IntArray, group_count: int) -> FloatArray:
    indicators = sparse.csc_array(
        (np.ones(len(rows)), groups, np.arange(len(rows) + 1)), (group_count, len(rows))
    )
    return indicators @ rows
