"""The mixture model's representation of a table: a discrete *state* and a continuous *score* per feature.

A feature's states are its point masses (categories, frequent values such as zero, and "missing") and, if it
has other values, one continuous state. Its score is defined only in the continuous state.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from shapward.array_types import BoolArray, FloatArray, IntArray
from shapward.games.dependence.covariance import find_uncorrelated_blocks
from shapward.games.samplers.coordinate_transforms import FeatureTransforms

MAX_DISCRETE_VALUES = 5
"""A numeric feature with at most this many distinct values has no continuous state."""

MIN_POINT_MASS_FRACTION = 0.2
MAX_KURTOSIS = 5
"""Scores are moved towards normal scores until their kurtosis is at most this, which limits outliers."""

GRID_SIZE = 2048
CONTINUOUS_STATE = -np.inf
"""The entry of `MixtureEncoder.state_coordinates` for a state whose value comes from the score."""

MIN_TESTED_STATE_ROWS = 5
MAX_TESTED_STATES = 128


@dataclass(frozen=True)
class ColumnSupport:
    """The distinct values of one feature, divided into point masses and continuous values."""

    point_masses: FloatArray  # sorted, with NaN last if the feature has missing values
    continuous_values: FloatArray  # sorted
    continuous_counts: IntArray

    @classmethod
    def from_column(cls, column: FloatArray, is_categorical: bool) -> "ColumnSupport":
        values, counts = np.unique(column, return_counts=True)
        is_point_mass = np.isnan(values) | (counts > MIN_POINT_MASS_FRACTION * np.sum(~np.isnan(column)))
        if is_categorical or np.sum(~np.isnan(values)) <= MAX_DISCRETE_VALUES or np.sum(~is_point_mass) < 2:
            is_point_mass[:] = True
        return cls(values[is_point_mass], values[~is_point_mass], counts[~is_point_mass])

    def encode_states(self, column: FloatArray) -> IntArray:
        """Return the state of each value in `column`: a point mass, the continuous state, or -1 if unseen."""
        state_count = len(self.point_masses)
        indices = np.searchsorted(self.point_masses, column)
        matches = np.append(self.point_masses, np.inf)[indices]
        is_point_mass = (matches == column) | (np.isnan(matches) & np.isnan(column))
        is_continuous = ~np.isnan(column) & (len(self.continuous_values) > 0)
        return np.where(is_point_mass, indices, np.where(is_continuous, state_count, -1))

    def compute_scores(self, min_rank_weight: float) -> FloatArray:
        """Return standardized scores for `continuous_values`: a blend of the values and their normal scores.

        The weight of the normal scores is the smallest from `min_rank_weight` to 1 that meets MAX_KURTOSIS.
        """
        fractions = self.continuous_counts / self.continuous_counts.sum()

        def standardize_values(values: FloatArray) -> FloatArray:
            centred_values = values - fractions @ values
            scaled_values = centred_values / np.abs(centred_values).max()
            return scaled_values / np.sqrt(fractions @ scaled_values**2)

        linear_scores = standardize_values(self.continuous_values)
        normal_scores = standardize_values(ndtri(fractions.cumsum() - fractions / 2))
        for rank_weight in np.arange(min_rank_weight, 1.01, 0.25):
            scores = standardize_values((1 - rank_weight) * linear_scores + rank_weight * normal_scores)
            if fractions @ np.square(scores**2) <= MAX_KURTOSIS:
                break
        return scores


class MixtureEncoder:
    """Maps rows to scores and states, and holds the tables that map draws back to observed values."""

    def __init__(
        self, supports: list[ColumnSupport], transforms: FeatureTransforms, min_rank_weights: FloatArray
    ) -> None:
        """Build the lookup tables for the features in `supports`.

        `transforms` define the coordinates of draws. `min_rank_weights` has one entry per feature.
        """
        self._supports = supports
        self.has_score = np.array([len(support.continuous_values) > 0 for support in supports])
        self.has_state = np.array([len(support.point_masses) > 0 for support in supports])
        self._value_scores = {
            int(j): supports[j].compute_scores(min_rank_weights[j]) for j in np.flatnonzero(self.has_score)
        }

        self.grid_coordinates = np.empty((len(self._value_scores), GRID_SIZE), np.float32)
        """The coordinate of the nearest observed value, for equally spaced scores within `score_ranges`."""
        self.score_ranges = np.empty((len(self._value_scores), 2), np.float32)
        self.rounding_variances = np.empty(len(self._value_scores))
        """Sheppard's correction for the spacing of the scores. It stops a component collapsing on ties."""
        for i, (j, scores) in enumerate(self._value_scores.items()):
            grid_scores = scores[0] + np.ptp(scores) * (np.arange(GRID_SIZE) + 0.5) / GRID_SIZE
            nearest_indices = np.searchsorted((scores[1:] + scores[:-1]) / 2, grid_scores)
            self.grid_coordinates[i] = transforms[j].to_coordinates(  # type: ignore[attr-defined]
                supports[j].continuous_values[nearest_indices]
            )
            self.score_ranges[i] = scores[0], scores[-1]
            self.rounding_variances[i] = np.median(np.diff(scores)) ** 2 / 12

        coordinates_by_feature = [
            np.append(
                transforms[j].to_coordinates(supports[j].point_masses),  # type: ignore[attr-defined]
                [CONTINUOUS_STATE] * int(self.has_score[j]),
            )
            for j in np.flatnonzero(self.has_state)
        ]
        self.state_coordinates = np.concatenate([[], *coordinates_by_feature]).astype(np.float32)
        self.state_offsets = np.cumsum([0, *map(len, coordinates_by_feature)])
        """The states of all features are numbered consecutively. This has each feature's first number."""

    def encode_rows(self, rows: FloatArray) -> tuple[FloatArray, IntArray]:
        """Return the scores (NaN where undefined) and the state numbers (-1 where unseen) of `rows`.

        A value outside the background's range gets the score of the nearest observed value.
        """
        scores = np.empty((len(rows), len(self._value_scores)))
        for i, (j, value_scores) in enumerate(self._value_scores.items()):
            scores[:, i] = np.interp(rows[:, j], self._supports[j].continuous_values, value_scores)
        states = np.empty((len(rows), len(self.state_offsets) - 1), np.int64)
        for i, j in enumerate(np.flatnonzero(self.has_state).tolist()):
            feature_states = self._supports[j].encode_states(rows[:, j])
            states[:, i] = np.where(feature_states < 0, -1, feature_states + self.state_offsets[i])
            if self.has_score[j]:
                is_point_mass = feature_states != len(self._supports[j].point_masses)
                scores[is_point_mass, self.has_score[:j].sum()] = np.nan
        return scores, states


def find_dependent_features(rows: FloatArray, supports: list[ColumnSupport]) -> BoolArray:
    """Return a mask of the features that are associated with any other feature at the 1% level.

    Each feature is expanded into its state indicators and the first two powers of its normal score, so that
    the test also detects non-monotonic dependence.
    """
    bases = []
    for column, support in zip(rows.T, supports, strict=True):
        states = support.encode_states(column)
        state_counts = np.bincount(states)
        frequent_states = np.argsort(-state_counts, kind="stable")[:MAX_TESTED_STATES]
        terms = [states == state for state in frequent_states if state_counts[state] >= MIN_TESTED_STATE_ROWS]
        if len(support.continuous_values):
            scores = np.interp(column, support.continuous_values, support.compute_scores(1))
            scores[states != len(support.point_masses)] = 0
            terms += [scores, scores**2]
        design = np.array(terms, float).reshape(-1, len(rows)).T
        design -= design.mean(axis=0)
        eigenvalues, eigenvectors = np.linalg.eigh(design.T @ design)
        bases.append((design @ eigenvectors[:, eigenvalues > 1e-6]).astype(np.float32))
    feature_of_term = np.repeat(np.arange(len(bases)), [basis.shape[1] for basis in bases])
    is_independent = find_uncorrelated_blocks(
        np.hstack(bases), feature_of_term, np.ones(len(feature_of_term), bool)
    )
    return np.isin(np.arange(len(bases)), feature_of_term[~is_independent])
