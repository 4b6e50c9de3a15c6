"""Sampling of background rows by kernel distance in the known features (the paper's eq. 9 and 10)."""

from collections.abc import Iterable, Iterator

import numba
import numpy as np
from scipy.spatial import KDTree

from shapward.array_types import FloatArray
from shapward.games.dependence.gaussian_model import GaussianDependenceModel
from shapward.games.samplers.base import DrawBatch, Sampler, SampleRequest, copy_rows
from shapward.games.samplers.kernel_weights import compute_log_densities, sample_centres, to_weights

RETAINED_WEIGHT_FRACTION = 0.95
MAX_NEIGHBOURS = 5000
MAX_EMPIRICAL_PLAYERS = 3
"""The combined approach's largest coalition, in players, for the empirical sampler."""

MAX_BLOCK_ELEMENTS = 200_000


class EmpiricalSampler:
    def __init__(self, dependence: GaussianDependenceModel, bandwidth: float) -> None:
        self._dependence, self._bandwidth = dependence, bandwidth
        self._centres = _impute_by_predictive_matching(dependence)

    def draw_rows(
        self, rows: FloatArray, requests: Iterable[SampleRequest], rng: np.random.Generator
    ) -> Iterator[DrawBatch]:
        dependence = self._dependence
        scores, feature_of_entry = (
            dependence.compute_scores(rows),
            dependence.feature_of_entry[: dependence.n_scores],
        )
        rows_per_block = max(16, MAX_BLOCK_ELEMENTS // len(dependence.background_scores))
        for known_mask, _, repeat_count, _ in requests:
            known_indices = np.flatnonzero(known_mask[feature_of_entry])
            centres = self._centres[:, known_indices]
            precision = np.linalg.inv(dependence.covariance[np.ix_(known_indices, known_indices)])
            n_known = np.maximum(
                (~np.isnan(rows[:, known_mask & dependence.varying_mask])).sum(1, keepdims=True), 1
            )
            donor_blocks = []
            for start_index in range(0, len(rows), rows_per_block):
                row_slice = slice(start_index, start_index + rows_per_block)
                log_weights, _ = compute_log_densities(scores[row_slice, known_indices], centres, precision)
                # Eq. 9 divides by n_known, and the bandwidth is proportional to sqrt(n_known).
                log_weights /= ((self._bandwidth * n_known[row_slice]) ** 2).astype(np.float32)
                _truncate_weights(weights := to_weights(log_weights))
                donor_blocks.append(
                    sample_centres(weights, repeat_count, rng)[0].reshape(repeat_count, len(weights), -1)
                )
            donor_indices = np.concatenate(np.concatenate(donor_blocks, axis=1))
            transforms, table = dependence.donor_table.transforms, dependence.donor_table.coordinates
            yield copy_rows(
                known_mask, transforms, table, donor_indices, len(rows), np.arange(len(donor_indices))
            )


def _impute_by_predictive_matching(dependence: GaussianDependenceModel) -> FloatArray:
    """Return the background scores of `dependence`, imputed by predictive mean matching.

    With mean imputation, incomplete rows would rarely be neighbours when the feature is known.
    """
    scores, precision = dependence.background_scores.copy(), np.linalg.inv(dependence.covariance)
    is_score = np.arange(len(precision)) < dependence.n_scores
    for j in np.unique(dependence.feature_of_entry[is_score]):
        missing_mask, entry_indices = (
            np.isnan(dependence.donor_table.coordinates[:, j]),
            np.flatnonzero(is_score & (dependence.feature_of_entry == j)),
        )
        if missing_mask.any():
            feature_scores = dependence.background_scores[:, entry_indices]
            predicted_scores = feature_scores - dependence.background_scores @ precision[
                :, entry_indices
            ] @ np.linalg.inv(precision[entry_indices][:, entry_indices])
            # Jitter breaks ties between donors. All donors tie if the feature is uncorrelated with the rest.
            predicted_scores += np.random.default_rng(0).normal(0, 0.05, predicted_scores.shape)
            donor_indices = KDTree(predicted_scores[~missing_mask]).query(predicted_scores[missing_mask])[1]
            scores[np.ix_(missing_mask, entry_indices)] = feature_scores[~missing_mask][donor_indices]
    return scores


@numba.njit(nogil=True, cache=True, fastmath={"reassoc"})
def _truncate_weights(weights: FloatArray) -> None:
    """Set small `weights` to zero in place, retaining `RETAINED_WEIGHT_FRACTION` of each row's total.

    Each row's maximum must be 1. Bisection finds the threshold without sorting and treats ties equally, so
    the result is independent of the background's row order. It retains about `MAX_NEIGHBOURS` at most.
    """
    for i in range(len(weights)):
        row_weights, total_weight = weights[i], np.float32(0)
        for centre_index in range(len(row_weights)):
            total_weight += row_weights[centre_index]
        lower_bound, upper_bound = (
            np.float32((1 - RETAINED_WEIGHT_FRACTION) * total_weight / len(row_weights)),
            np.float32(1),
        )
        for _ in range(14):
            threshold, retained_weight, neighbour_count = (
                np.sqrt(lower_bound * upper_bound),
                np.float32(0),
                np.float32(0),
            )
            for centre_index in range(len(row_weights)):
                retained_weight += (
                    row_weights[centre_index] if row_weights[centre_index] >= threshold else np.float32(0)
                )
                neighbour_count += np.float32(1) if row_weights[centre_index] >= threshold else np.float32(0)
            if (
                retained_weight >= RETAINED_WEIGHT_FRACTION * total_weight
                or neighbour_count >= MAX_NEIGHBOURS
            ):
                lower_bound = threshold
            else:
                upper_bound = threshold
        for centre_index in range(len(row_weights)):
            row_weights[centre_index] = (
                row_weights[centre_index] if row_weights[centre_index] >= lower_bound else np.float32(0)
            )


class CombinedSampler:
    """Sampler that is empirical up to `MAX_EMPIRICAL_PLAYERS` known players, and parametric above that."""

    def __init__(self, empirical_sampler: Sampler, parametric_sampler: Sampler) -> None:
        self._empirical_sampler, self._parametric_sampler = empirical_sampler, parametric_sampler

    def draw_rows(
        self, rows: FloatArray, requests: Iterable[SampleRequest], rng: np.random.Generator
    ) -> Iterator[DrawBatch]:
        requests = list(requests)
        empirical_draws = self._empirical_sampler.draw_rows(
            rows, (request for request in requests if request.n_players <= MAX_EMPIRICAL_PLAYERS), rng
        )
        parametric_draws = self._parametric_sampler.draw_rows(
            rows, (request for request in requests if request.n_players > MAX_EMPIRICAL_PLAYERS), rng
        )
        for request in requests:
            yield next(empirical_draws if request.n_players <= MAX_EMPIRICAL_PLAYERS else parametric_draws)
