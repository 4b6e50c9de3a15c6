"""Loss functions of an outcome and a scalar prediction.

For a classifier the prediction is the probability of the observed class, so every loss is elementwise.
"""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np
from scipy.special import xlogy

from shapward.array_types import FloatArray

MIN_PREDICTION = 1e-12
"""Lower bound on a predicted probability or mean count, which keeps the loss finite."""


class Loss(ABC):
    name: ClassVar[str]

    @abstractmethod
    def __call__(self, y: FloatArray, predictions: FloatArray) -> FloatArray: ...

    @abstractmethod
    def compute_curvature(self, y: FloatArray, predictions: FloatArray) -> FloatArray:
        """Return half the second derivative of the loss with respect to `predictions`."""

    def compute_debiased_loss(self, y: FloatArray, estimates: FloatArray) -> FloatArray:
        """Return the bias-corrected loss of the mean of `estimates`, which are independent along axis 0.

        A single estimate is treated as exact. For two estimates a and b, squared error gives the unbiased
        (y - a)(y - b). For the other losses, the bias decreases from O(1 / n_draws) to O(1 / n_draws²).
        """
        mean_estimate = estimates.mean(axis=0)
        return self(y, mean_estimate) - self.compute_curvature(y, mean_estimate) * estimates.var(
            axis=0
        ) / max(len(estimates) - 1, 1)


class SquaredError(Loss):
    name = "squared-error"

    def __call__(self, y: FloatArray, predictions: FloatArray) -> FloatArray:
        return (y - predictions) ** 2

    def compute_curvature(self, y: FloatArray, predictions: FloatArray) -> FloatArray:
        return np.ones_like(predictions)


class CrossEntropy(Loss):
    """Cross-entropy loss. `y` is 1 unless the outcome is a proportion between two classes."""

    name = "cross-entropy"

    def __call__(self, y: FloatArray, predictions: FloatArray) -> FloatArray:
        return -y * np.log(np.clip(predictions, MIN_PREDICTION, 1)) - (1 - y) * np.log(
            np.clip(1 - predictions, MIN_PREDICTION, 1)
        )

    def compute_curvature(self, y: FloatArray, predictions: FloatArray) -> FloatArray:
        return (
            y / np.maximum(predictions, MIN_PREDICTION) ** 2
            + (1 - y) / np.maximum(1 - predictions, MIN_PREDICTION) ** 2
        ) / 2


class PoissonDeviance(Loss):
    name = "poisson-deviance"

    def __call__(self, y: FloatArray, predictions: FloatArray) -> FloatArray:
        clipped_mean = np.maximum(predictions, MIN_PREDICTION)
        return 2 * (xlogy(y, y) - y * np.log(clipped_mean) - y + clipped_mean)

    def compute_curvature(self, y: FloatArray, predictions: FloatArray) -> FloatArray:
        return y / np.maximum(predictions, MIN_PREDICTION) ** 2


LOSSES_BY_NAME = {loss.name: loss for loss in (SquaredError(), CrossEntropy(), PoissonDeviance())}
