"""The sampling distributions of LIME.

Features are drawn independently from the background distribution, and a draw at distance d from the row has
weight exp(−d² / 2w²). Distance is in standard deviations, and is 1 for a different category. The kernel and
the distribution both factorize over features, so their product, the row's neighbourhood, has a closed form.
It is either sampled directly, or one sample of the background distribution is importance-weighted per row.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from shapward.array_types import BoolArray, FloatArray, IntArray

MIN_SAMPLING_PROBABILITY = 0.02
"""Minimum probability that a draw retains, or changes, the row's category, so its effect is estimable."""

MIN_INDICATOR_FREQUENCY = 0.01
"""A category with a lower frequency has an indicator only in the fits of rows with that category."""

MAX_VARIANCE_INFLATION = 8
"""A row uses the shared sample if n_draws / effective sample size is at most this value."""


class DiscreteDistribution(NamedTuple):
    values: FloatArray
    frequencies: FloatArray


class IndicatorFeatures(NamedTuple):
    """Indicators of `feature == value` (NaN denotes missing), with their frequencies in the background."""

    feature_indices: IntArray
    values: FloatArray
    frequencies: FloatArray

    def encode_rows(self, rows: FloatArray) -> BoolArray:
        return _is_equal_with_nan(rows[:, self.feature_indices], self.values)


class BackgroundDistribution:
    """The marginal distribution of each feature in the background, excluding missing values.

    A continuous feature is normal, clipped to the background's range. Categorical, binary and constant
    features are in `discrete_distributions`. `rows` is used only to detect that a feature is not binary.
    """

    def __init__(
        self, background: FloatArray, rows: FloatArray, categorical_mask: BoolArray, kernel_width: float
    ) -> None:
        self.categorical_mask, self.kernel_precision = categorical_mask, kernel_width**-2
        self.empirical_distributions = [_compute_value_frequencies(column) for column in background.T]
        self.feature_means = np.array(
            [frequencies @ values for values, frequencies in self.empirical_distributions]
        )
        self.discrete_distributions = {
            j: distribution
            for j, distribution in enumerate(self.empirical_distributions)
            if categorical_mask[j]
            or len(distribution.values) == 1
            or (
                len(distribution.values) == 2
                and (np.isin(rows[:, j], distribution.values) | np.isnan(rows[:, j])).all()
            )
        }
        self.continuous_indices = np.array(
            [j for j in range(len(categorical_mask)) if j not in self.discrete_distributions], np.intp
        )
        self.standard_deviations = np.nanstd(background[:, self.continuous_indices], axis=0)
        self.lower_bounds = np.array(
            [self.empirical_distributions[j].values[0] for j in self.continuous_indices]
        )
        self.upper_bounds = np.array(
            [self.empirical_distributions[j].values[-1] for j in self.continuous_indices]
        )

    def standardize_rows(self, rows: FloatArray) -> FloatArray:
        """Return the z-scores of the continuous features of `rows`, with 0 for missing values."""
        z_scores = (
            rows[:, self.continuous_indices] - self.feature_means[self.continuous_indices]
        ) / self.standard_deviations
        return np.where(np.isnan(z_scores), 0, z_scores)

    def get_value_frequencies(self, rows: FloatArray) -> FloatArray:
        """Return the background frequency of each value in `rows`, with 0 for continuous features."""
        row_frequencies = np.zeros(rows.shape)
        for j, (values, frequencies) in self.discrete_distributions.items():
            value_indices = np.searchsorted(values, rows[:, j]).clip(max=len(values) - 1)
            row_frequencies[:, j] = frequencies[value_indices] * _is_equal_with_nan(
                rows[:, j], values[value_indices]
            )
        return row_frequencies

    def compute_scales(self, rows: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the factors that convert the coefficients of `rows` to effects and to contributions."""
        contribution_scales = 1 - self.get_value_frequencies(rows)
        deviations = rows - self.feature_means
        effect_scales = np.ones(rows.shape)
        np.divide(
            contribution_scales,
            deviations,
            out=effect_scales,
            where=~self.categorical_mask & (np.abs(deviations) > 0),
        )
        observed_mask = ~np.isnan(rows[:, self.continuous_indices])
        effect_scales[:, self.continuous_indices] = np.where(observed_mask, 1 / self.standard_deviations, 1)
        contribution_scales[:, self.continuous_indices] = np.where(
            observed_mask, self.standardize_rows(rows), 1
        )
        return effect_scales, contribution_scales

    def compute_retention_probabilities(self, frequencies: FloatArray) -> FloatArray:
        """Return the probability that a draw retains the row's category: 0.5 where `frequencies` is 0."""
        probabilities = expit(logit(frequencies) + self.kernel_precision / 2).clip(
            MIN_SAMPLING_PROBABILITY, 1 - MIN_SAMPLING_PROBABILITY
        )
        return np.where(frequencies == 0, 0.5, probabilities)

    def build_indicators(self, row: FloatArray | None = None) -> IndicatorFeatures:
        """Return indicators for the frequent categories, and the categories and missing values of `row`."""
        indicators = []
        for j, (values, frequencies) in self.discrete_distributions.items():
            row_value_mask = _is_equal_with_nan(values, row[j]) if row is not None else False
            selected_mask = (frequencies >= MIN_INDICATOR_FREQUENCY) | row_value_mask | (len(values) == 2)
            indicators += [
                (j, value, frequency)
                for value, frequency in zip(values[selected_mask], frequencies[selected_mask], strict=True)
            ]
        if row is not None:
            unseen_mask = self.get_value_frequencies(row[None])[0] == 0
            unseen_mask[self.continuous_indices] = np.isnan(row[self.continuous_indices])
            indicators += [(j, row[j], 0.0) for j in np.flatnonzero(unseen_mask).tolist()]
        feature_indices, value, frequency = np.array(indicators).reshape(-1, 3).T
        return IndicatorFeatures(feature_indices.astype(np.intp), value, frequency)

    def compute_out_of_range_mask(self, rows: FloatArray) -> BoolArray:
        """Return a mask (n_rows, n_continuous) of neighbourhood means outside the background's range."""
        neighbourhood_means = self.feature_means[
            self.continuous_indices
        ] + self.standard_deviations * self.standardize_rows(rows) / (1 + 1 / self.kernel_precision)
        return (neighbourhood_means < self.lower_bounds) | (neighbourhood_means > self.upper_bounds)


@dataclass(frozen=True, eq=False)
class SamplingDistribution:
    """A sampling distribution, with the indicator features of the linear model fitted to its draws."""

    background_distribution: BackgroundDistribution
    z_score_means: FloatArray  # (n_continuous_features,)
    z_score_scale: float
    lower_bounds: FloatArray
    upper_bounds: FloatArray
    discrete_distributions: dict[int, DiscreteDistribution]
    indicators: IndicatorFeatures

    def draw_rows(self, draw_count: int, rng: np.random.Generator) -> tuple[FloatArray, FloatArray]:
        """Return `draw_count` rows, and the z-scores of their continuous features before clipping.

        Consecutive draws are antithetic pairs, which cancels the symmetric component of the model.
        """
        continuous_indices, feature_means = (
            self.background_distribution.continuous_indices,
            self.background_distribution.feature_means,
        )
        # The arrays are feature-major because they are written one feature at a time.
        noise, z_scores = (
            self.z_score_scale * rng.standard_normal((len(continuous_indices), draw_count // 2)),
            np.empty((len(continuous_indices), draw_count)),
        )
        z_scores[:, ::2], z_scores[:, 1::2] = (
            self.z_score_means[:, None] + noise,
            self.z_score_means[:, None] - noise,
        )
        rows = np.empty((len(feature_means), draw_count))
        rows[continuous_indices] = (
            (
                feature_means[continuous_indices]
                + self.background_distribution.standard_deviations * z_scores.T
            )
            .clip(self.lower_bounds, self.upper_bounds)
            .T
        )
        for j, (values, frequencies) in self.discrete_distributions.items():
            uniform_draws = rng.random(draw_count // 2)
            cumulative_frequencies = frequencies.cumsum()[:-1]
            rows[j, ::2], rows[j, 1::2] = (
                values[cumulative_frequencies.searchsorted(uniform_draws)],
                values[cumulative_frequencies.searchsorted(1 - uniform_draws)],
            )
        return rows.T, z_scores.T

    def build_design_matrix(self, rows: FloatArray) -> FloatArray:
        return np.hstack(
            [self.background_distribution.standardize_rows(rows), self.indicators.encode_rows(rows)]
        )

    def get_design_columns(self, rows: FloatArray) -> IntArray:
        """Return the design matrix column of each value in `rows`, of shape (n_rows, n_features)."""
        continuous_indices = self.background_distribution.continuous_indices
        column_indices = np.empty(rows.shape, np.intp)
        column_indices[:, continuous_indices] = np.arange(len(continuous_indices))
        row_indices, indicator_indices = np.nonzero(self.indicators.encode_rows(rows))
        column_indices[row_indices, self.indicators.feature_indices[indicator_indices]] = (
            len(continuous_indices) + indicator_indices
        )
        return column_indices

    def compute_weights(self, rows: FloatArray, draws: FloatArray, z_scores: FloatArray) -> FloatArray | None:
        """Return the importance weights (n_draws, n_rows) of `draws`, or None if they are uniform."""
        return None


class SharedSamplingDistribution(SamplingDistribution):
    """The background distribution, whose draws and predictions are reused across rows."""

    @classmethod
    def from_background(cls, background_distribution: BackgroundDistribution) -> "SharedSamplingDistribution":
        discrete_distributions = {
            j: DiscreteDistribution(
                values,
                frequencies.clip(MIN_SAMPLING_PROBABILITY, 1 - MIN_SAMPLING_PROBABILITY)
                if len(values) == 2
                else frequencies,
            )
            for j, (values, frequencies) in background_distribution.discrete_distributions.items()
        }
        z_score_means = np.zeros(len(background_distribution.continuous_indices))
        return cls(
            background_distribution,
            z_score_means,
            1.0,
            background_distribution.lower_bounds,
            background_distribution.upper_bounds,
            discrete_distributions,
            background_distribution.build_indicators(),
        )

    def compute_weights(self, rows: FloatArray, draws: FloatArray, z_scores: FloatArray) -> FloatArray:
        retention_probabilities, sampling_probabilities = self._compute_indicator_probabilities()
        log_odds_ratios = self.indicators.encode_rows(rows) * (
            logit(retention_probabilities) - logit(sampling_probabilities)
        )
        precision_products = (
            self.background_distribution.kernel_precision
            * np.c_[self.background_distribution.standardize_rows(rows), np.full(len(rows), -0.5)]
        )
        log_weights = (
            np.c_[z_scores, (z_scores**2).sum(axis=1), self.indicators.encode_rows(draws)]
            @ np.c_[precision_products, log_odds_ratios].T
        )
        return np.exp(log_weights, out=log_weights)

    def has_sufficient_overlap(self, rows: FloatArray) -> BoolArray:
        """Return a mask of the `rows` with E[weight²] / E[weight]² at most `MAX_VARIANCE_INFLATION`."""
        background_distribution, kernel_precision = (
            self.background_distribution,
            self.background_distribution.kernel_precision,
        )
        indicator_mask = self.indicators.encode_rows(rows)
        retention_probabilities, sampling_probabilities = self._compute_indicator_probabilities()
        log_inflation = (
            len(background_distribution.continuous_indices)
            * (np.log1p(kernel_precision) - np.log1p(2 * kernel_precision) / 2)
            + (background_distribution.standardize_rows(rows) ** 2).sum(axis=1)
            * kernel_precision**2
            / ((1 + kernel_precision) * (1 + 2 * kernel_precision))
            + indicator_mask
            @ np.log(
                retention_probabilities**2 / sampling_probabilities
                + (1 - retention_probabilities) ** 2 / (1 - sampling_probabilities)
            )
        )
        unsupported_mask = np.isnan(
            rows[:, background_distribution.continuous_indices]
        ) | background_distribution.compute_out_of_range_mask(rows)
        supported_mask = ~unsupported_mask.any(axis=1) & (
            indicator_mask.sum(axis=1) == len(background_distribution.discrete_distributions)
        )
        return supported_mask & (log_inflation <= np.log(MAX_VARIANCE_INFLATION))

    def _compute_indicator_probabilities(self) -> tuple[FloatArray, FloatArray]:
        """Return each indicator's probability in a matching row's neighbourhood and in this distribution."""
        feature_indices, _, indicator_frequencies = self.indicators
        value_counts = np.array([len(self.discrete_distributions[j].values) for j in feature_indices])
        retention_probabilities = self.background_distribution.compute_retention_probabilities(
            indicator_frequencies
        )
        sampling_probabilities = np.where(
            value_counts == 2,
            indicator_frequencies.clip(MIN_SAMPLING_PROBABILITY, 1 - MIN_SAMPLING_PROBABILITY),
            indicator_frequencies,
        )
        return retention_probabilities, np.where(
            value_counts == 1, retention_probabilities, sampling_probabilities
        )  # A constant feature must have a log weight of 0.


def build_neighbourhood(
    background_distribution: BackgroundDistribution, row: FloatArray
) -> SamplingDistribution:
    """Return the neighbourhood of `row`. Missing is a category, drawn only where `row` has NaN."""
    indicators = background_distribution.build_indicators(row)
    discrete_distributions = {}
    for indicator_index in np.flatnonzero(indicators.encode_rows(row[None])[0]):
        j = indicators.feature_indices[indicator_index]
        values, frequencies = background_distribution.empirical_distributions[j]
        alternative_mask = ~_is_equal_with_nan(values, row[j])
        retention_probability = background_distribution.compute_retention_probabilities(
            indicators.frequencies[indicator_index]
        )
        discrete_distributions[j] = DiscreteDistribution(
            np.append(values[alternative_mask], row[j]),
            np.append(
                (1 - retention_probability)
                * frequencies[alternative_mask]
                / frequencies[alternative_mask].sum(),
                retention_probability,
            ),
        )
    out_of_range_mask, continuous_values = (
        background_distribution.compute_out_of_range_mask(row[None])[0],
        row[background_distribution.continuous_indices],
    )
    lower_bounds = np.where(
        out_of_range_mask,
        np.fmin(background_distribution.lower_bounds, continuous_values),
        background_distribution.lower_bounds,
    )
    upper_bounds = np.where(
        out_of_range_mask,
        np.fmax(background_distribution.upper_bounds, continuous_values),
        background_distribution.upper_bounds,
    )
    variance = 1 / (1 + background_distribution.kernel_precision)
    z_score_means = background_distribution.standardize_rows(row[None])[0] * (1 - variance)
    return SamplingDistribution(
        background_distribution,
        z_score_means,
        variance**0.5,
        lower_bounds,
        upper_bounds,
        discrete_distributions,
        indicators,
    )


def _compute_value_frequencies(column: FloatArray) -> DiscreteDistribution:
    """Return the distribution of the non-missing values of `column`, or of NaN if all are missing."""
    observed_values = column[~np.isnan(column)]
    values, counts = np.unique(observed_values if len(observed_values) else column, return_counts=True)
    return DiscreteDistribution(values, counts / counts.sum())


def _is_equal_with_nan(left_values: FloatArray, right_values: FloatArray) -> BoolArray:
    return (left_values == right_values) | (np.isnan(left_values) & np.isnan(right_values))
