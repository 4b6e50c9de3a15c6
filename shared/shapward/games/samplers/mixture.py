"""Conditional sampling from an ensemble of mixtures, which are draws from one posterior."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from shapward.array_types import BoolArray, FloatArray, IntArray
from shapward.games.dependence.mixture.encoding import CONTINUOUS_STATE, MixtureEncoder
from shapward.games.dependence.mixture.parameters import Mixture
from shapward.games.samplers import mixture_kernels
from shapward.games.samplers.base import DrawBatch, SampleRequest, assign_streams
from shapward.games.samplers.coordinate_transforms import FeatureTransforms
from shapward.games.samplers.latin_hypercube import sample_latin_hypercube
from shapward.trees.bitsliced.compiler import DRAWS_PER_LANE
from shapward.trees.jit import round_up_to_multiple
from shapward.trees.simd import LANES

MAX_EXPANDED_COMPONENTS = 512


class _Components(NamedTuple):
    """The mixture's components, each combined with categories of the unknown features that have shifts."""

    indices: IntArray  # into the mixture's components
    log_weights: FloatArray
    means: FloatArray  # (factors, components)
    states: IntArray  # (expanded features, components)


class MixtureMember:
    """One mixture, with the terms of its density that do not depend on the coalition."""

    def __init__(self, mixture: Mixture, encoder: MixtureEncoder, transforms: FeatureTransforms) -> None:
        self.encoder, self._mixture, self._transforms = encoder, mixture, transforms
        self._log_determinants = np.linalg.slogdet(mixture.precisions.T)[1]
        # The last row is for state -1: an unseen category is not conditioned on.
        self._log_probabilities = np.pad(np.log(mixture.state_probabilities), ((0, 1), (0, 0)))
        self._state_shifts = np.pad(mixture.state_shifts, ((0, 1), (0, 0)))
        # Each feature's probabilities sum to 1, so subtracting its index restarts the cumulative sum.
        feature_of_state = np.repeat(np.arange(encoder.has_state.sum()), np.diff(encoder.state_offsets))
        self._cumulative_probabilities = np.array(
            mixture.state_probabilities.cumsum(axis=0).T - feature_of_state, np.float32, order="C"
        )
        self._state_ranges = np.c_[encoder.state_offsets[:-1], encoder.state_offsets[1:]]
        self._has_shifts = np.isin(
            np.arange(len(self._state_ranges)), feature_of_state[mixture.state_shifts.any(axis=1)]
        )

    def draw_batch(
        self, scores: FloatArray, states: IntArray, request: SampleRequest, rng: np.random.Generator
    ) -> DrawBatch:
        """Draw the unknown features of the rows whose encoding is `scores` and `states`."""
        encoder, known_mask = self.encoder, request.known_mask
        n_streams, stream_of_lane = assign_streams(len(scores), request.repeat_count)
        has_known_state, has_known_score = known_mask[encoder.has_state], known_mask[encoder.has_score]
        expanded_mask = self._has_shifts & ~has_known_state
        components = self._expand_components(expanded_mask, rng)
        log_likelihoods = self._log_probabilities[states[:, has_known_state]].sum(axis=1)
        row_shifts = self._state_shifts[states[:, self._has_shifts & has_known_state]].sum(axis=1)
        drawn_scores, drawn_components = self._sample_scores(
            scores,
            self._mixture.offsets + row_shifts @ self._mixture.loadings.T,
            has_known_score,
            components,
            log_likelihoods.take(components.indices, axis=1),
            request.repeat_count,
            rng,
        )

        draw_pool = np.empty((len(stream_of_lane), int(np.sum(~known_mask)), DRAWS_PER_LANE), np.float32)
        mixture_kernels.write_score_coordinates(
            drawn_scores,
            np.flatnonzero(~has_known_score),
            np.flatnonzero(encoder.has_score[~known_mask]),
            encoder.score_ranges,
            encoder.grid_coordinates,
            draw_pool,
        )
        pool_indices = (np.cumsum(~known_mask) - 1)[encoder.has_state]
        if (table_mask := ~has_known_state & ~expanded_mask).any():
            mixture_kernels.write_state_coordinates(
                components.indices[drawn_components],
                ndtr(sample_latin_hypercube(n_streams, int(table_mask.sum()), rng)),
                stream_of_lane,
                self._state_ranges[table_mask],
                pool_indices[table_mask],
                self._cumulative_probabilities,
                encoder.state_coordinates,
                draw_pool,
            )
        for pool_index, component_states in zip(pool_indices[expanded_mask], components.states, strict=True):
            coordinates = np.tile(encoder.state_coordinates[component_states][drawn_components], 2)
            np.copyto(draw_pool[:, pool_index], coordinates, where=coordinates != CONTINUOUS_STATE)
        centres = np.zeros((len(scores), draw_pool.shape[1]), np.float32)
        return DrawBatch(known_mask, self._transforms, centres, draw_pool, np.arange(len(draw_pool)))

    def _expand_components(self, expanded_mask: BoolArray, rng: np.random.Generator) -> _Components:
        """Combine each component with each category of the masked features.

        Beyond MAX_EXPANDED_COMPONENTS the combinations are subsampled, with weights that compensate. Sampling
        in proportion to the square root of the weight keeps rare categories represented.
        """
        mixture = self._mixture
        indices, weights = np.arange(len(mixture.weights)), mixture.weights
        states = np.empty((0, len(indices)), np.int64)
        for first_state, end_state in self._state_ranges[expanded_mask]:
            weights = (weights * mixture.state_probabilities[first_state:end_state, indices]).ravel()
            inclusion_probabilities = np.ones(len(weights))
            if len(weights) > MAX_EXPANDED_COMPONENTS:
                inclusion_probabilities = np.minimum(
                    np.sqrt(weights) * MAX_EXPANDED_COMPONENTS / np.sqrt(weights).sum(), 1
                )
            is_included = np.diff(np.floor(inclusion_probabilities.cumsum() + rng.random()), prepend=0) > 0
            categories, parents = np.divmod(np.flatnonzero(is_included), len(indices))
            indices, states = indices[parents], np.vstack([states[:, parents], first_state + categories])
            weights = weights[is_included] / inclusion_probabilities[is_included]
        # The kernel works on whole vectors of components. The padding has negligible weight.
        padded_positions = np.arange(round_up_to_multiple(len(indices), LANES)) % len(indices)
        weights = np.append(weights, weights[padded_positions[len(indices) :]] * 1e-30)
        indices, states = indices[padded_positions], states[:, padded_positions]
        means = mixture.means[:, indices] + self._state_shifts[states].sum(axis=0).T
        return _Components(indices, np.log(weights), means, states)

    def _sample_scores(
        self,
        scores: FloatArray,
        row_offsets: FloatArray,
        known_mask: BoolArray,
        components: _Components,
        log_likelihoods: FloatArray,
        repeat_count: int,
        rng: np.random.Generator,
    ) -> tuple[FloatArray, IntArray]:
        """Condition the residuals, which all components share, and run `mixture_kernels.sample_scores`."""
        mixture, n_known = self._mixture, int(known_mask.sum())
        n_streams, stream_of_lane = assign_streams(len(scores), repeat_count)
        score_order = np.argsort(~known_mask, kind="stable")
        root = np.linalg.cholesky(mixture.residual_covariance[score_order][:, score_order])
        whitener = np.linalg.inv(root[:n_known, :n_known])
        precision, slopes = whitener.T @ whitener, whitener.T @ root[n_known:, :n_known].T

        known_scores = (scores - row_offsets)[:, known_mask]
        missing_mask = np.ascontiguousarray(np.isnan(known_scores))
        known_scores[missing_mask] = 0
        known_loadings = mixture.loadings[known_mask]
        weighted_loadings = precision @ known_loadings
        measurement = mixture_kernels.Measurement(
            missing_mask=missing_mask,
            precision=precision,
            weighted_loadings=weighted_loadings,
            weighted_scores=known_scores @ precision,
            information=known_loadings.T @ weighted_loadings,
            linear_terms=known_scores @ weighted_loadings,
            slopes=slopes,
        )
        noise = mixture_kernels.Noise(
            factors=sample_latin_hypercube(n_streams, len(mixture.means), rng),
            missing_scores=sample_latin_hypercube(n_streams, missing_mask.sum(axis=1).max(), rng),
            residuals=root[n_known:, n_known:].astype(np.float32)
            @ sample_latin_hypercube(n_streams, len(root) - n_known, rng),
            stream_of_lane=stream_of_lane,
            strata_offsets=rng.random(len(stream_of_lane)),
        )
        precisions = mixture.precisions.take(components.indices, axis=2)
        linear_terms = np.einsum("ijk,jk->ik", precisions, components.means, order="C")
        log_normalizers = self._log_determinants[components.indices] - (components.means * linear_terms).sum(
            axis=0
        )
        return mixture_kernels.sample_scores(
            precisions,
            linear_terms,
            np.ascontiguousarray(log_likelihoods + components.log_weights + log_normalizers / 2),
            measurement,
            (row_offsets[:, ~known_mask] + known_scores @ slopes).astype(np.float32, order="C"),
            mixture.loadings[~known_mask] - slopes.T @ known_loadings,
            noise,
        )


class MixtureSampler:
    """Ensemble sampler that dispatches each `SampleRequest` to the `MixtureMember` that it indexes."""

    def __init__(self, members: Sequence[MixtureMember]) -> None:
        self._members = members

    def draw_rows(
        self, rows: FloatArray, requests: Iterable[SampleRequest], rng: np.random.Generator
    ) -> Iterator[DrawBatch]:
        encoders = dict.fromkeys(member.encoder for member in self._members)
        encoded_rows = {encoder: encoder.encode_rows(rows) for encoder in encoders}
        for request in requests:
            member = self._members[request.member_index]
            yield member.draw_batch(*encoded_rows[member.encoder], request, rng)
