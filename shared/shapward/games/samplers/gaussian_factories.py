"""The approaches of Aas et al. (2021), which all use the Gaussian dependence model and its surrogate."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from shapward.array_types import BoolArray, FloatArray, IntArray
from shapward.games.dependence.column_types import ColumnTypes, classify_columns
from shapward.games.dependence.gaussian_model import GaussianDependenceModel
from shapward.games.evaluators import PredictionFunction
from shapward.games.linear_surrogate import (
    LinearSurrogate,
    fit_surrogate,
    sample_crossover_rows,
    sample_unconditional_rows,
)
from shapward.games.samplers.base import Sampler
from shapward.games.samplers.empirical import CombinedSampler, EmpiricalSampler
from shapward.games.samplers.factory import CoalitionCost, SamplerFactory
from shapward.games.samplers.gaussian import GaussianSampler
from shapward.games.samplers.marginal import fit_additive_effects


class GaussianFactory(SamplerFactory):
    use_copula = False
    adapt_column_types = False

    def create_sampler(self, prediction_function: PredictionFunction) -> Sampler:
        if self._dependence.is_numeric_complete:
            return GaussianSampler(self._dependence)
        effects = fit_additive_effects(
            self.background, self.categorical_mask, prediction_function, self._create_rng()
        )
        return GaussianSampler(self._dependence, effects[..., 0])

    def estimate_cost(self, evaluation_cost: CoalitionCost) -> CoalitionCost:
        per_coalition, per_lane = self._add_factorization_cost(evaluation_cost)
        if self._dependence.is_numeric_complete:
            return CoalitionCost(per_coalition, per_lane)
        return CoalitionCost(per_coalition + 1e-3, per_lane + 2e-6 + 1e-7 * self.background.shape[1])

    def fit_surrogate(
        self, prediction_function: PredictionFunction, player_of_feature: IntArray
    ) -> LinearSurrogate:
        return fit_surrogate(
            self._dependence, self._sample_surrogate_rows(), prediction_function, player_of_feature
        )

    @property
    def informative_features(self) -> BoolArray:
        return self._dependence.informative_mask

    @property
    def notes(self) -> list[str]:
        if not (shrinkage := self._dependence.shrinkage):
            return []
        return [
            f"Correlations were shrunk by {shrinkage:.1%} towards zero, because the background has fewer "
            "than five rows a feature, or columns that repeat or add up to others."
        ]

    @cached_property
    def _dependence(self) -> GaussianDependenceModel:
        return GaussianDependenceModel(
            self.background,
            self.categorical_mask,
            use_copula=self.use_copula,
            adapt_column_types=self.adapt_column_types,
        )

    def _add_factorization_cost(self, cost: CoalitionCost) -> CoalitionCost:
        return CoalitionCost(cost.per_coalition + 1e-10 * self.background.shape[1] ** 3, cost.per_lane)

    def _sample_surrogate_rows(self) -> Iterator[FloatArray]:
        return sample_unconditional_rows(self._dependence, self._create_rng())

    def _create_rng(self) -> np.random.Generator:
        return np.random.default_rng([self.options.seed, 0, 0])


class CopulaFactory(GaussianFactory):
    use_copula = True

    @property
    def is_auto_candidate(self) -> bool:
        return True

    @property
    def min_relative_improvement(self) -> float:
        """The MSEv reduction required against `DiscreteCopulaFactory`.

        The published copula samples rare binary features incorrectly.
        """
        return 0.05


class DiscreteCopulaFactory(CopulaFactory):
    adapt_column_types = True

    @property
    def is_auto_candidate(self) -> bool:
        """Whether it is exact, or differs from the published copula on this background."""
        published_types = classify_columns(self.background, self.categorical_mask, adapt_column_types=False)
        return self.is_exact or not all(
            np.array_equal(getattr(self._column_types, name), getattr(published_types, name))
            for name in ColumnTypes._fields
        )

    @property
    def is_exact(self) -> bool:
        return np.array_equal(self._column_types.exact_match_mask, self._column_types.varying_mask)

    @cached_property
    def _column_types(self) -> ColumnTypes:
        return classify_columns(self.background, self.categorical_mask, adapt_column_types=True)


class EmpiricalFactory(GaussianFactory):
    """Factory of `EmpiricalSampler`. The Gaussian model defines the Mahalanobis distance and surrogate."""

    def create_sampler(self, prediction_function: PredictionFunction) -> Sampler:
        return EmpiricalSampler(self._dependence, self.options.bandwidth)

    def estimate_cost(self, evaluation_cost: CoalitionCost) -> CoalitionCost:
        per_coalition, per_lane = self._add_factorization_cost(evaluation_cost)
        return CoalitionCost(per_coalition, per_lane + 8e-9 * len(self.background))

    @property
    def informative_features(self) -> BoolArray:
        """Mask of all non-constant features, because even an uncorrelated feature changes the distances."""
        return self._dependence.varying_mask

    def _sample_surrogate_rows(self) -> Iterator[FloatArray]:
        return sample_crossover_rows(self._dependence, self.background, self._create_rng())


class CombinedFactory(EmpiricalFactory):
    def create_sampler(self, prediction_function: PredictionFunction) -> Sampler:
        dependence = self._dependence
        if self.options.combined_with == "copula":
            dependence = GaussianDependenceModel(self.background, self.categorical_mask, use_copula=True)
        return CombinedSampler(super().create_sampler(prediction_function), GaussianSampler(dependence))
