"""The LIME estimator: weighted least squares on the predictions near each row (Ribeiro et al., 2016).

Features are independent within a neighbourhood, so each coefficient is a covariance divided by a variance
and no linear system is solved per row. A pilot regression first removes the linear component, which would
otherwise add variance to the other coefficients. A linear model is therefore recovered exactly.
"""

from collections.abc import Callable
from math import ceil
from typing import NamedTuple

import numpy as np

from shapward.array_types import FloatArray, IntArray
from shapward.methods.lime.neighbourhoods import SamplingDistribution

JACKKNIFE_BATCH_COUNT = 32
"""Number of batches of draws for the leave-one-batch-out jackknife standard errors."""

STUDENT_T_CORRECTION = 2.04 / 1.96
"""Ratio of the t (31 degrees of freedom) and normal quantiles, so that ± 1.96 standard errors cover 95%."""

MIN_VARIANCE = 1e-12
"""A column of the design matrix with a variance below this value is treated as constant."""


class PerturbationSample(NamedTuple):
    draws: FloatArray  # (n_draws, n_features)
    z_scores: FloatArray  # (n_draws, n_continuous_features)
    predictions: FloatArray  # (n_draws, n_outputs)


class LocalFits(NamedTuple):
    coefficients: FloatArray  # (n_rows, n_features, n_outputs): per standard deviation, or per indicator
    errors: FloatArray
    r2: FloatArray  # (n_rows, n_outputs)
    local_prediction: FloatArray  # (n_rows, n_outputs)
    draws: IntArray  # (n_rows,)


class PilotRegression:
    """An unweighted regression on a separate sample. It affects the standard errors but not the estimand."""

    def __init__(self, distribution: SamplingDistribution, sample: PerturbationSample) -> None:
        design_matrix = distribution.build_design_matrix(sample.draws)
        self.distribution, self.design_mean = distribution, design_matrix.mean(axis=0)
        self.intercept = np.median(sample.predictions, axis=0)
        design_matrix -= self.design_mean
        gram_matrix = design_matrix.T @ design_matrix
        # The indicators of a feature sum to 1, so the Gram matrix is singular without a ridge term.
        gram_matrix += np.diag(1e-10 * gram_matrix.diagonal() + MIN_VARIANCE)
        self.slopes = np.linalg.solve(gram_matrix, design_matrix.T @ (sample.predictions - self.intercept))

    def compute_contrasts(self) -> FloatArray:
        """Return the slopes, with each indicator contrasted against the other categories of its feature."""
        feature_indices, _, frequencies = self.distribution.indicators
        continuous_count = len(self.slopes) - len(feature_indices)
        indicator_slopes, frequencies = self.slopes[continuous_count:], frequencies[:, None]
        mean_slopes = np.zeros(
            (len(self.distribution.background_distribution.feature_means), indicator_slopes.shape[1])
        )
        np.add.at(mean_slopes, feature_indices, frequencies * indicator_slopes)
        return np.vstack(
            [
                self.slopes[:continuous_count],
                (indicator_slopes - mean_slopes[feature_indices]) / (1 - frequencies).clip(MIN_VARIANCE),
            ]
        )


class WeightedMoments:
    """Weighted means and variances of the design matrix, the predictions and the pilot's residuals."""

    def __init__(self, moment_sums: FloatArray, column_count: int, output_count: int) -> None:
        split_indices = np.cumsum(
            [column_count, column_count, output_count, output_count, output_count, output_count]
        )
        (
            self.design_mean,
            design_square_mean,
            self.residual_mean,
            residual_square_mean,
            prediction_mean,
            prediction_square_mean,
            product_mean,
        ) = np.split(moment_sums[..., 1:] / moment_sums[..., :1], split_indices, axis=-1)
        self.design_variance, self.residual_variance, self.prediction_variance = (
            design_square_mean - self.design_mean**2,
            residual_square_mean - self.residual_mean**2,
            prediction_square_mean - prediction_mean**2,
        )
        covariance = (
            product_mean.reshape(*self.design_mean.shape, output_count)
            - self.design_mean[..., None] * self.residual_mean[..., None, :]
        )
        self.slopes = (
            covariance
            / np.where(self.design_variance > MIN_VARIANCE, self.design_variance, np.inf)[..., None]
        )

    @staticmethod
    def compute_sums(
        pilot: PilotRegression, sample: PerturbationSample, weights: FloatArray | None
    ) -> FloatArray:
        """Return the weighted moment sums of `sample`, of shape (n_batches, n_rows, n_moments)."""
        batch_shape = JACKKNIFE_BATCH_COUNT, len(sample.draws) // JACKKNIFE_BATCH_COUNT, -1
        design_matrix: FloatArray = pilot.distribution.build_design_matrix(sample.draws)
        design_matrix -= pilot.design_mean
        predictions: FloatArray = sample.predictions - pilot.intercept
        design_matrix, predictions, residuals = (
            array.reshape(batch_shape)
            for array in (design_matrix, predictions, predictions - design_matrix @ pilot.slopes)
        )
        batch_weights = (
            (np.ones(len(sample.draws)) if weights is None else weights).reshape(batch_shape).swapaxes(1, 2)
        )
        products = (design_matrix[..., None] * residuals[..., None, :]).reshape(batch_shape)
        output_moments = np.concatenate([residuals, residuals**2, predictions, predictions**2], axis=2)
        return np.concatenate(
            [
                batch_weights.sum(axis=2, keepdims=True),
                batch_weights @ design_matrix,
                batch_weights @ design_matrix**2,
                batch_weights @ output_moments,
                batch_weights @ products,
            ],
            axis=2,
        )


def fit_local_models(
    pilot: PilotRegression,
    rows: FloatArray,
    draw_sample: Callable[[int], PerturbationSample],
    *,
    tolerance: float,
    max_steps: int,
) -> LocalFits:
    """Fit a local model to each of `rows`, adding `draw_sample(1)`, `draw_sample(2)`, ... until convergence.

    Sampling stops when the RMS standard error of the contributions is at most `tolerance` times their RMS,
    or after `max_steps` samples.
    """
    distribution = pilot.distribution
    contribution_scales = distribution.background_distribution.compute_scales(rows)[1][..., None]
    moment_sums = np.zeros(())
    completed_steps, required_steps = 0, 1
    while True:
        for step_index in range(completed_steps + 1, required_steps + 1):
            sample = draw_sample(step_index)
            moment_sums = moment_sums + WeightedMoments.compute_sums(
                pilot, sample, distribution.compute_weights(rows, sample.draws, sample.z_scores)
            )
        completed_steps = required_steps
        fits = _solve_local_fits(pilot, rows, moment_sums, completed_steps * len(sample.draws))
        squared_error, max_squared_error = (
            np.sum((fits.errors * contribution_scales) ** 2),
            tolerance**2 * np.sum((fits.coefficients * contribution_scales) ** 2),
        )
        if squared_error <= max_squared_error or completed_steps == max_steps:
            return fits
        required_steps = (
            max_steps
            if squared_error * completed_steps >= max_squared_error * max_steps
            else ceil(completed_steps * squared_error / max_squared_error)
        )


def _solve_local_fits(
    pilot: PilotRegression, rows: FloatArray, moment_sums: FloatArray, draw_count: int
) -> LocalFits:
    distribution, total_sums = pilot.distribution, moment_sums.sum(axis=0)
    coefficient_indices = np.arange(len(rows))[:, None], distribution.get_design_columns(rows)
    moments = WeightedMoments(total_sums, *pilot.slopes.shape)
    correction = moments.slopes[coefficient_indices]
    jackknife_variance = WeightedMoments(total_sums - moment_sums, *pilot.slopes.shape).slopes.var(axis=0)[
        coefficient_indices
    ]

    # The categories of a feature are mutually exclusive, so scale each indicator's variance by 1 - frequency.
    effective_variance = moments.design_variance.copy()
    continuous_count = len(distribution.background_distribution.continuous_indices)
    effective_variance[:, continuous_count:] *= (
        1 - (moments.design_mean + pilot.design_mean)[:, continuous_count:]
    )
    unexplained_variance = moments.residual_variance - np.einsum(
        "rc,rco->ro", effective_variance, moments.slopes**2
    )
    r2 = 1 - unexplained_variance / np.where(
        moments.prediction_variance > 0, moments.prediction_variance, np.inf
    )

    row_design = distribution.build_design_matrix(rows) - pilot.design_mean
    prediction_correction = np.einsum(
        "rf,rfo->ro", (row_design - moments.design_mean)[coefficient_indices], correction
    )
    return LocalFits(
        coefficients=pilot.compute_contrasts()[coefficient_indices[1]] + correction,
        errors=STUDENT_T_CORRECTION * np.sqrt((JACKKNIFE_BATCH_COUNT - 1) * jackknife_variance),
        r2=r2.clip(0, 1),
        local_prediction=pilot.intercept
        + row_design @ pilot.slopes
        + moments.residual_mean
        + prediction_correction,
        draws=np.full(len(rows), draw_count),
    )
