"""Hot-deck sampling: copy the categories and missingness of unknown features from a background row (donor).

Rows with identical copied values form a *stratum*. A stratum is sampled in proportion to its size times the
likelihood of the known features.
"""

from typing import NamedTuple

import numba
import numpy as np

from shapward.array_types import BoolArray, FloatArray, IntArray
from shapward.games.dependence.gaussian_model import GaussianDependenceModel
from shapward.games.samplers.kernel_weights import compute_log_densities, sample_centres, to_weights
from shapward.trees.bitsliced.compiler import DRAWS_PER_LANE

MISMATCH_PENALTY = 1e4
"""Subtracted from a stratum's log weight per mismatched category, so only the best matches are sampled."""

MAX_DONORS = 4096
"""Donors are subsampled to this many rows if the strata exceed this count and no feature is matched."""

MIN_DONORS_PER_CATEGORY = 32
"""The subsample oversamples rare categories to this count, so that their proportions remain accurate."""

CALIBRATION_ITERATIONS = 4
MAX_CALIBRATION_ELEMENTS = 10_000_000


class Strata(NamedTuple):
    """Strata, and the donors within each, sorted by effect on the prediction for systematic sampling."""

    donor_indices: IntArray  # grouped by stratum
    start_offsets: IntArray
    donor_counts: IntArray
    representative_rows: IntArray  # one donor per stratum
    weights: FloatArray  # the number of background rows that each stratum represents


class HotDeckSampler:
    def __init__(self, dependence: GaussianDependenceModel, additive_effects: FloatArray | None) -> None:
        self._dependence, table = dependence, dependence.donor_table.coordinates
        self._exact_match_features, has_missing = (
            np.flatnonzero(dependence.exact_match_mask),
            np.isnan(table).any(0),
        )
        self.copied_mask: BoolArray = ~dependence.continuous_mask | has_missing
        """Mask of the features whose category or missingness is copied from a donor."""
        self._copied_features = copied_features = np.flatnonzero(self.copied_mask)

        # Hash the copied values with random multipliers, so that identical rows are weighted only once.
        hash_multipliers = np.random.default_rng(0).integers(2**62, size=(2, len(copied_features), 1))
        missing_mask, category_indices = (
            np.isnan(table.T[copied_features]),
            np.zeros((len(copied_features), len(table)), np.int32),
        )
        for j, scorer in dependence.category_scorers.items():
            category_indices[np.searchsorted(copied_features, j)] = scorer.background_indices
        has_indicator = np.isin(copied_features, dependence.feature_of_entry[dependence.n_scores :])[:, None]
        hashes = category_indices * hash_multipliers[0] + (missing_mask & has_indicator) * hash_multipliers[1]
        self._category_indices = category_indices[dependence.exact_match_mask[copied_features]]
        self._donor_rows: IntArray = np.arange(len(table))
        self._donor_weights: FloatArray = np.ones(len(table))
        if not len(self._exact_match_features) and len(np.unique(hashes.sum(0))) > MAX_DONORS:
            self._donor_rows, self._donor_weights = _sample_donors(hashes)
        self._hashes = hashes.take(self._donor_rows, 1)

        self._copied_effects: FloatArray = np.zeros(self._hashes.shape, np.float32)
        self._slopes = np.zeros(len(self.copied_mask))
        if additive_effects is not None:
            copied_effects = additive_effects.T[copied_features] * (
                missing_mask | ~dependence.continuous_mask[copied_features, None]
            )
            self._copied_effects = copied_effects.take(self._donor_rows, 1)
            continuous_mask, sample_rows = dependence.continuous_mask, self._donor_rows[:MAX_DONORS]
            observed_effects = (additive_effects[sample_rows] * ~np.isnan(table[sample_rows]))[
                :, continuous_mask
            ]
            self._slopes[continuous_mask] = (
                dependence.background_scores[sample_rows, : continuous_mask.sum()] * observed_effects
            ).mean(0)

    def encode_categories(self, rows: FloatArray) -> IntArray:
        """Return the category indices of `rows`, with shape (n_exact_match_features, n_rows)."""
        category_indices = [
            self._dependence.category_scorers[j].encode_categories(rows[:, j])
            for j in self._exact_match_features.tolist()
        ]
        return np.array(category_indices, np.int32).reshape(len(category_indices), len(rows))

    def build_strata(
        self, known_mask: BoolArray, copied_indices: IntArray, copied_slopes: FloatArray
    ) -> Strata:
        """Group the donors into strata for the coalition `known_mask`.

        `copied_slopes` (n_unknown, n_copied) is the effect of the copied entries on the continuous draws.
        """
        stratum_keys = self._hashes[
            (~known_mask | self._dependence.exact_match_mask)[self._copied_features]
        ].sum(0)
        _, stratum_indices, donor_counts = np.unique(stratum_keys, return_inverse=True, return_counts=True)
        representative_rows, direct_effects = (
            np.empty(len(donor_counts), int),
            ~known_mask[self._copied_features] @ self._copied_effects,
        )
        representative_rows[stratum_indices] = self._donor_rows
        indirect_effects = self._dependence.background_scores[
            representative_rows[:, None], copied_indices
        ] @ (self._slopes[~known_mask] @ copied_slopes)
        stratum_order = (
            np.bincount(stratum_indices, direct_effects) / donor_counts + indirect_effects
        ).argsort()
        donor_order = (
            stratum_order.argsort()[stratum_indices]
            + direct_effects / (4 * np.abs(direct_effects).max() or 1)
        ).argsort()
        donor_counts, weights = (
            donor_counts[stratum_order],
            np.bincount(stratum_indices, self._donor_weights)[stratum_order].astype(np.float32),
        )
        return Strata(
            self._donor_rows[donor_order],
            donor_counts.cumsum() - donor_counts,
            donor_counts,
            representative_rows[stratum_order],
            weights,
        )

    def calibrate_priors(
        self,
        stratum_weights: FloatArray,
        known_indices: IntArray,
        stratum_means: FloatArray,
        precision: FloatArray,
    ) -> FloatArray:
        """Return priors for which the mean posterior over background rows matches `stratum_weights`.

        This is iterative proportional fitting. Categories are not Gaussian, so uncalibrated priors would
        undersample some strata for all rows and bias every Shapley value.
        """
        sample_scores = self._dependence.sample_scores
        sample_scores = sample_scores[
            :: 1 + len(sample_scores) * len(stratum_weights) // MAX_CALIBRATION_ELEMENTS, known_indices
        ]
        likelihood, prior = (
            to_weights(compute_log_densities(sample_scores, stratum_means, precision)[0]),
            stratum_weights,
        )
        for _ in range(CALIBRATION_ITERATIONS):
            prior = stratum_weights / np.maximum((1 / (likelihood @ prior)) @ likelihood, 1e-12)
            prior = np.maximum(prior / prior.max(), 1e-9)
        return prior

    def select_donors(
        self,
        strata: Strata,
        log_weights: FloatArray,
        prior: FloatArray,
        known_mask: BoolArray,
        category_indices: IntArray,
        repeat_count: int,
        rng: np.random.Generator,
    ) -> tuple[IntArray, IntArray]:
        """Sample stratum and donor indices (n_lanes, n_draws) from `log_weights` (n_rows, n_strata)."""
        if (known_match_mask := known_mask[self._exact_match_features]).any():
            stratum_categories = self._category_indices[known_match_mask].take(strata.representative_rows, 1)
            _penalize_mismatches(category_indices[known_match_mask], stratum_categories, log_weights)
        log_weights += np.log(prior)
        stratum_indices, relative_positions = sample_centres(to_weights(log_weights), repeat_count, rng)
        donor_indices = np.empty(stratum_indices.shape, np.uint32)
        _select_stratum_donors(
            strata.donor_indices,
            strata.start_offsets,
            strata.donor_counts,
            stratum_indices,
            relative_positions,
            donor_indices,
        )
        return stratum_indices, donor_indices


def _sample_donors(hashes: IntArray) -> tuple[IntArray, FloatArray]:
    """Return at most about `2 * MAX_DONORS` shuffled row indices and their inverse probability weights."""
    base_probability, required_probabilities = MAX_DONORS / hashes.shape[1], np.zeros(hashes.shape[1])
    for feature_hashes in hashes:
        _, category_indices, category_counts = np.unique(
            feature_hashes, return_inverse=True, return_counts=True
        )
        required_probabilities = np.maximum(
            required_probabilities, (MIN_DONORS_PER_CATEGORY / category_counts)[category_indices]
        )
    extra_probabilities = np.clip(required_probabilities, base_probability, 1) - base_probability
    inclusion_probabilities = base_probability + extra_probabilities * MAX_DONORS / max(
        extra_probabilities.sum(), MAX_DONORS
    )
    sampling_keys = np.random.default_rng(0).random(len(inclusion_probabilities)) / inclusion_probabilities
    row_indices = sampling_keys.argsort()[: np.count_nonzero(sampling_keys < 1)]
    return row_indices, 1 / inclusion_probabilities[row_indices]


@numba.njit(nogil=True, cache=True)
def _penalize_mismatches(
    row_categories: IntArray, stratum_categories: IntArray, log_weights: FloatArray
) -> None:
    """Subtract `MISMATCH_PENALTY` from `log_weights` (n_rows, n_strata) for each differing category.

    `row_categories` is (n_features, n_rows) and `stratum_categories` is (n_features, n_strata). A missing
    row category (-1) matches every stratum.
    """
    for i in range(len(log_weights)):
        row_log_weights = log_weights[i]
        for j in range(len(row_categories)):
            category, feature_categories = row_categories[j, i], stratum_categories[j]
            for stratum_index in range(len(row_log_weights) if category >= 0 else 0):
                row_log_weights[stratum_index] -= (
                    np.float32(MISMATCH_PENALTY)
                    if feature_categories[stratum_index] != category
                    else np.float32(0)
                )


@numba.njit(nogil=True, cache=True)
def _select_stratum_donors(
    sorted_donors: IntArray,
    start_offsets: IntArray,
    donor_counts: IntArray,
    stratum_indices: IntArray,
    relative_positions: FloatArray,
    donor_indices: IntArray,
) -> None:
    for lane in range(len(stratum_indices)):
        for j in range(DRAWS_PER_LANE):
            stratum_index = stratum_indices[lane, j]
            member_index = min(
                max(int(relative_positions[lane, j] * donor_counts[stratum_index]), 0),
                donor_counts[stratum_index] - 1,
            )
            donor_indices[lane, j] = sorted_donors[np.uint64(start_offsets[stratum_index] + member_index)]
