"""The mixture approach: independent Gibbs chains, whose exported mixtures form the sampler's ensemble."""

from functools import cached_property

import numpy as np

from shapward.array_types import BoolArray, IntArray
from shapward.execution.computation import ShardOutput
from shapward.games.dependence.covariance import MIN_ROWS_PER_COLUMN
from shapward.games.dependence.mixture.category_shifts import MIN_SHIFTED_STATES
from shapward.games.dependence.mixture.encoding import ColumnSupport, MixtureEncoder, find_dependent_features
from shapward.games.dependence.mixture.gibbs import MAX_UNREDUCED_SCORES, GibbsChain
from shapward.games.dependence.mixture.parameters import Mixture, pack_mixtures, unpack_mixtures
from shapward.games.evaluators import PredictionFunction
from shapward.games.linear_surrogate import LinearSurrogate
from shapward.games.samplers.base import Sampler
from shapward.games.samplers.coordinate_transforms import FeatureTransforms, create_observed_transform
from shapward.games.samplers.factory import CoalitionCost, SamplerFactory
from shapward.games.samplers.gaussian_factories import CopulaFactory
from shapward.games.samplers.mixture import MixtureMember, MixtureSampler

MIN_RANK_WEIGHTS = (0.0, 0.5)
"""Chains alternate between these scalings of the columns. Neither is better on all populations."""

BURN_IN_SWEEPS = 64
SWEEPS_PER_MEMBER = 6
MEMBERS_PER_CHAIN = 4

MAX_BURN_IN_ROWS = 4096
MAX_CHAIN_ROWS = 16_384
"""Each chain takes its own random sample of a larger background."""

MIN_WIDE_IMPROVEMENT = 0.04
"""On a wide table the mixture can take ten times as long, so it must lower MSEv by this fraction."""

MAX_AUTO_FEATURES = 600
"""Above this, `auto` does not try the mixture, because each member has its own dense covariance."""


class MixtureFactory(SamplerFactory):
    fit_shard_count = 8

    def fit_parameters(self, shard_index: int) -> ShardOutput:
        """Run Gibbs chain `shard_index` on the dependent features. Return its ensemble members' arrays."""
        rng = np.random.default_rng([self.options.seed, 3, shard_index])
        scaling_index, dependent_mask = shard_index % len(MIN_RANK_WEIGHTS), self._dependent_mask
        encoder = self._create_encoder(scaling_index, dependent_mask)
        scores, states = encoder.encode_rows(
            self.background[rng.permutation(len(self.background))[:MAX_CHAIN_ROWS]]
        )
        score_mask, state_mask = dependent_mask[encoder.has_score], dependent_mask[encoder.has_state]
        # The chain numbers the states of the dependent features consecutively.
        state_counts = np.diff(encoder.state_offsets)
        chain_offsets = np.cumsum([0, *state_counts[state_mask]])
        chain = GibbsChain(
            scores[:, score_mask],
            states[:, state_mask] - encoder.state_offsets[:-1][state_mask] + chain_offsets[:-1],
            chain_offsets,
            encoder.rounding_variances[score_mask],
            min(len(scores), MAX_BURN_IN_ROWS),
            rng,
        )
        chain.run_sweeps(BURN_IN_SWEEPS)
        chain.extend_rows()
        mixtures = []
        for _ in range(MEMBERS_PER_CHAIN):
            chain.run_sweeps(SWEEPS_PER_MEMBER)
            mixtures.append(
                _add_independent_features(
                    chain.export_mixture(), score_mask, np.repeat(state_mask, state_counts), states
                )
            )
        return {"scaling_index": np.array(scaling_index), "dependent_mask": dependent_mask} | pack_mixtures(
            mixtures
        )

    def create_sampler(self, prediction_function: PredictionFunction) -> Sampler:
        return self._sampler

    def estimate_cost(self, evaluation_cost: CoalitionCost) -> CoalitionCost:
        n_features = self.background.shape[1]
        return CoalitionCost(
            evaluation_cost.per_coalition + 4e-4 + 2e-10 * n_features**3,
            evaluation_cost.per_lane + 5e-7 + 7e-8 * n_features,
        )

    def fit_surrogate(
        self, prediction_function: PredictionFunction, player_of_feature: IntArray
    ) -> LinearSurrogate | None:
        return self._copula_factory.fit_surrogate(prediction_function, player_of_feature)

    @property
    def member_count(self) -> int:
        return MEMBERS_PER_CHAIN * len(self.parameters)

    @property
    def is_auto_candidate(self) -> bool:
        return self.background.shape[1] <= MAX_AUTO_FEATURES

    @property
    def selection_penalty(self) -> float:
        """Positive on a wide table, where the mixture is several times slower than a copula.

        It is negative if a feature has several categories. A copula only approximates those, and its errors
        are largest in rare rows, which have little weight in MSEv.
        """
        if self.background.shape[1] > MAX_UNREDUCED_SCORES:
            return 2.5
        has_categories = any(len(support.point_masses) >= MIN_SHIFTED_STATES for support in self._supports)
        return -1.0 if has_categories else super().selection_penalty

    @property
    def min_relative_improvement(self) -> float:
        return MIN_WIDE_IMPROVEMENT if self.background.shape[1] > MAX_UNREDUCED_SCORES else 0.0

    @property
    def informative_features(self) -> BoolArray:
        return self.parameters[0]["dependent_mask"]

    @property
    def notes(self) -> list[str]:
        if len(self.background) >= MIN_ROWS_PER_COLUMN * self.background.shape[1]:
            return []
        return ["Covariances were shrunk, because the background has fewer than five rows a feature."]

    @cached_property
    def _sampler(self) -> Sampler:
        scaling_indices = [int(chain_output["scaling_index"]) for chain_output in self.parameters]
        encoders = {i: self._create_encoder(i, self.informative_features) for i in set(scaling_indices)}
        return MixtureSampler(
            [
                MixtureMember(mixture, encoders[scaling_index], self._transforms)
                for scaling_index, chain_output in zip(scaling_indices, self.parameters, strict=True)
                for mixture in unpack_mixtures(chain_output)
            ]
        )

    @cached_property
    def _copula_factory(self) -> CopulaFactory:
        return CopulaFactory(
            self.background[:: -(-len(self.background) // MAX_BURN_IN_ROWS)],
            self.categorical_mask,
            self.options,
        )

    @cached_property
    def _supports(self) -> list[ColumnSupport]:
        return list(map(ColumnSupport.from_column, self.background.T, self.categorical_mask))

    @cached_property
    def _transforms(self) -> FeatureTransforms:
        return FeatureTransforms(map(create_observed_transform, self.background.T, self.categorical_mask))

    @cached_property
    def _dependent_mask(self) -> BoolArray:
        row_indices = np.random.default_rng([self.options.seed, 3]).permutation(len(self.background))
        return find_dependent_features(self.background[row_indices[:MAX_CHAIN_ROWS]], self._supports)

    def _create_encoder(self, scaling_index: int, dependent_mask: BoolArray) -> MixtureEncoder:
        """Create the encoder for `scaling_index`. Features outside `dependent_mask` use normal scores.

        A single Gaussian then reproduces the distribution of each independent feature.
        """
        min_rank_weights = np.where(dependent_mask, MIN_RANK_WEIGHTS[scaling_index], 1)
        return MixtureEncoder(self._supports, self._transforms, min_rank_weights)


def _add_independent_features(
    mixture: Mixture, score_mask: BoolArray, state_mask: BoolArray, states: IntArray
) -> Mixture:
    """Extend `mixture`, which covers the masked scores and states, with independent ones for the others."""
    state_frequencies = np.bincount(states.ravel(), minlength=len(state_mask)) / len(states) + 1e-12
    state_probabilities = np.repeat(state_frequencies[:, None], len(mixture.weights), axis=1)
    state_probabilities[state_mask] = mixture.state_probabilities
    state_shifts = np.zeros((len(state_mask), len(mixture.means)))
    state_shifts[state_mask] = mixture.state_shifts
    offsets, loadings = np.zeros(len(score_mask)), np.zeros((len(score_mask), len(mixture.means)))
    offsets[score_mask], loadings[score_mask] = mixture.offsets, mixture.loadings
    residual_covariance = np.eye(len(score_mask))
    residual_covariance[np.ix_(score_mask, score_mask)] = mixture.residual_covariance
    return mixture._replace(
        state_probabilities=state_probabilities,
        state_shifts=state_shifts,
        offsets=offsets,
        loadings=loadings,
        residual_covariance=residual_covariance,
    )
