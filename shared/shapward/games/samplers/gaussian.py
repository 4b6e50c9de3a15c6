"""Conditional Gaussian sampling (the paper's eq. 6 to 8), on standardised values or normal scores.

Each draw copies discrete features and missingness from a donor row (see `hot_deck`). The continuous features
are then sampled conditionally on the copied and the known features.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numba
import numpy as np
from scipy.linalg import blas, lapack

from shapward.array_types import BoolArray, FloatArray, IntArray
from shapward.games.dependence.gaussian_model import GaussianDependenceModel
from shapward.games.dependence.missing_value_kernels import add_missing_value_draws
from shapward.games.samplers.base import DrawBatch, SampleRequest, assign_streams
from shapward.games.samplers.hot_deck import HotDeckSampler
from shapward.games.samplers.kernel_weights import compute_log_densities
from shapward.games.samplers.latin_hypercube import sample_latin_hypercube
from shapward.trees import simd
from shapward.trees.bitsliced.compiler import DRAWS_PER_LANE


class _ConditionalGaussian(NamedTuple):
    """The conditional distribution for one coalition. Entries are ordered as copied, known, drawn."""

    known_mask: BoolArray
    copied_indices: IntArray
    known_indices: IntArray
    cholesky_factor: FloatArray
    slopes: FloatArray  # (unknown features, copied + known entries), zero for features that are not drawn
    noise: FloatArray  # float32 (sets, unknown features, draws), zero for features that are not drawn


class GaussianSampler:
    def __init__(
        self, dependence: GaussianDependenceModel, additive_effects: FloatArray | None = None
    ) -> None:
        """Create the sampler. `additive_effects` (n_background, n_features) stratify the donor selection."""
        self._dependence = dependence
        entry_indices = np.arange(len(dependence.feature_of_entry))
        is_flag, is_continuous = (
            entry_indices >= dependence.n_scores,
            entry_indices < dependence.continuous_mask.sum(),
        )
        is_matched = dependence.exact_match_mask[dependence.feature_of_entry] & ~is_flag
        # Each entry has one role if its feature is known, and another if it is unknown.
        role_copied, role_known, role_drawn, role_ignored = range(4)
        roles_if_unknown = np.where(
            is_continuous, role_drawn, np.where(dependence.correlated_mask, role_copied, role_ignored)
        )
        is_informative = (is_continuous | dependence.correlated_mask) & ~is_flag
        self._entry_roles = (
            np.where(is_matched, role_copied, np.where(is_informative, role_known, role_ignored)),
            roles_if_unknown,
        )
        self._is_informative_contrast = (
            ~is_continuous & dependence.informative_mask[dependence.feature_of_entry]
        )
        self._hot_deck_sampler = HotDeckSampler(dependence, additive_effects)

    def draw_rows(
        self, rows: FloatArray, requests: Iterable[SampleRequest], rng: np.random.Generator
    ) -> Iterator[DrawBatch]:
        dependence = self._dependence
        scores = dependence.compute_scores(rows)
        imputed_scores, missing_counts = np.nan_to_num(scores).astype(np.float32), np.isnan(scores).sum(0)
        category_indices = self._hot_deck_sampler.encode_categories(rows)
        for known_mask, _, repeat_count, _ in requests:
            n_sets, stream_of_lane = assign_streams(len(rows), repeat_count)
            conditional = self._compute_conditional(known_mask, n_sets, rng)
            slopes = conditional.slopes[:, len(conditional.copied_indices) :].astype(np.float32)
            centres = imputed_scores[:, conditional.known_indices] @ slopes.T
            if dependence.is_numeric_complete and not missing_counts[conditional.known_indices].any():
                if not dependence.varying_mask.all():
                    centres += np.where(dependence.varying_mask, 0, dependence.donor_table.coordinates[0])[
                        ~known_mask
                    ]
                yield DrawBatch(known_mask, dependence.transforms, centres, conditional.noise, stream_of_lane)
            else:
                draw_pool = self._draw_with_donors(
                    conditional, scores[:, conditional.known_indices], category_indices, stream_of_lane, rng
                )
                yield DrawBatch(
                    known_mask, dependence.transforms, centres, draw_pool, np.arange(len(draw_pool))
                )

    def _compute_conditional(
        self, known_mask: BoolArray, n_sets: int, rng: np.random.Generator
    ) -> _ConditionalGaussian:
        dependence = self._dependence
        entry_roles = np.where(known_mask[dependence.feature_of_entry], *self._entry_roles)
        entry_order, (copied_end, known_end, drawn_end) = (
            entry_roles.argsort(kind="stable"),
            np.bincount(entry_roles, minlength=3)[:3].cumsum().tolist(),
        )
        cholesky_factor, drawn_mask = (
            compute_cholesky_factor(dependence.covariance, entry_order[:drawn_end]),
            dependence.continuous_mask[~known_mask],
        )
        slopes, noise_factor = (
            np.zeros((len(drawn_mask), known_end)),
            np.zeros((len(drawn_mask), drawn_end - known_end), np.float32),
        )
        slopes[drawn_mask], noise_factor[drawn_mask] = (
            _solve_triangular_right(
                cholesky_factor[known_end:, :known_end], cholesky_factor[:known_end, :known_end]
            ),
            cholesky_factor[known_end:, known_end:],
        )
        noise = noise_factor @ sample_latin_hypercube(n_sets, drawn_end - known_end, rng)
        return _ConditionalGaussian(
            known_mask,
            entry_order[:copied_end],
            entry_order[copied_end:known_end],
            cholesky_factor,
            slopes,
            noise,
        )

    def _draw_with_donors(
        self,
        conditional: _ConditionalGaussian,
        known_scores: FloatArray,
        category_indices: IntArray,
        stream_of_lane: IntArray,
        rng: np.random.Generator,
    ) -> FloatArray:
        """Return the draws (n_lanes, n_unknown, n_draws), excluding the linear effect of `known_scores`."""
        dependence, (known_mask, copied_indices, _, cholesky_factor, slopes, noise) = (
            self._dependence,
            conditional,
        )
        copied_end, known_end = len(copied_indices), len(slopes.T)
        strata = self._hot_deck_sampler.build_strata(known_mask, copied_indices, slopes[:, :copied_end])
        copied_scores = dependence.background_scores[strata.representative_rows[:, None], copied_indices]
        whitening_matrix = _solve_triangular_right(
            np.eye(known_end - copied_end), cholesky_factor[copied_end:known_end, copied_end:known_end]
        )
        stratum_means = (
            copied_scores
            @ _solve_triangular_right(
                cholesky_factor[copied_end:known_end, :copied_end], cholesky_factor[:copied_end, :copied_end]
            ).T
        )
        precision = whitening_matrix.T @ whitening_matrix

        log_weights, products = compute_log_densities(known_scores, stratum_means, precision)
        prior = strata.weights
        if len(prior) > 1 and self._is_informative_contrast[conditional.known_indices].any():
            prior = self._hot_deck_sampler.calibrate_priors(
                prior, conditional.known_indices, stratum_means, precision
            )
        stratum_indices, donor_indices = self._hot_deck_sampler.select_donors(
            strata,
            log_weights,
            prior,
            known_mask,
            category_indices,
            len(stream_of_lane) // len(known_scores),
            rng,
        )

        draw_pool, unknown_indices = (
            np.empty((len(stream_of_lane), *noise.shape[1:]), np.float32),
            np.flatnonzero(~known_mask),
        )
        stratum_shifts, table = (
            (slopes[:, :copied_end] @ copied_scores.T).astype(np.float32, order="C"),
            dependence.donor_table.coordinates,
        )
        feature_masks = self._hot_deck_sampler.copied_mask, dependence.continuous_mask
        _fill_draw_pool(
            unknown_indices,
            *feature_masks,
            table,
            donor_indices,
            stratum_shifts,
            stratum_indices,
            noise,
            stream_of_lane,
            draw_pool,
        )
        if max_missing_count := np.isnan(known_scores).sum(1).max():
            missing_value_noise = sample_latin_hypercube(len(noise), max_missing_count, rng)
            add_missing_value_draws(
                products,
                stratum_indices,
                np.array(slopes[:, copied_end:], order="C"),
                missing_value_noise,
                stream_of_lane,
                draw_pool,
            )
        return draw_pool


@numba.njit(nogil=True, cache=True)
def _fill_draw_pool(
    unknown_indices: IntArray,
    copied_mask: BoolArray,
    continuous_mask: BoolArray,
    table: FloatArray,
    donor_indices: IntArray,
    stratum_shifts: FloatArray,
    stratum_indices: IntArray,
    noise: FloatArray,
    stream_of_lane: IntArray,
    draw_pool: FloatArray,
) -> None:
    """Fill `draw_pool` with the categories and NaNs of the donors, or else stratum shift plus `noise`."""
    for lane in range(len(draw_pool)):
        for vector_offset in range(0, DRAWS_PER_LANE, simd.LANES):
            row_offsets = simd.load(donor_indices, lane * DRAWS_PER_LANE + vector_offset) * simd.splat(
                np.uint32(table.shape[1])
            )
            stratum_vector = simd.load(stratum_indices, lane * DRAWS_PER_LANE + vector_offset)
            for unknown_index, j in enumerate(unknown_indices):
                draw_vector = zero_vector = simd.splat(np.float32(0))
                if copied_mask[j]:
                    draw_vector = simd.gather(table, row_offsets + simd.splat(np.uint32(j)))
                if continuous_mask[j]:
                    draw_vector = zero_vector * draw_vector + simd.gather(
                        stratum_shifts,
                        stratum_vector + simd.splat(np.uint32(unknown_index * stratum_shifts.shape[1])),
                    )
                    draw_vector += simd.load(
                        noise,
                        (stream_of_lane[lane] * len(unknown_indices) + unknown_index) * DRAWS_PER_LANE
                        + vector_offset,
                    )
                simd.store(
                    draw_pool,
                    (lane * len(unknown_indices) + unknown_index) * DRAWS_PER_LANE + vector_offset,
                    draw_vector,
                )


def compute_cholesky_factor(covariance: FloatArray, entry_indices: IntArray) -> FloatArray:
    """Return the lower Cholesky factor of `covariance` restricted to `entry_indices`, in that order."""
    if not len(entry_indices):
        return np.empty((0, 0))
    return lapack.dpotrf(
        covariance.take(entry_indices, 0).take(entry_indices, 1).T, lower=True, overwrite_a=True
    )[0]


def _solve_triangular_right(matrix: FloatArray, cholesky_factor: FloatArray) -> FloatArray:
    """Return `matrix @ inv(cholesky_factor)` for a lower triangular `cholesky_factor`."""
    return blas.dtrsm(1.0, cholesky_factor, matrix, side=1, lower=1) if matrix.size else matrix
