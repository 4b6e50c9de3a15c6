"""The regression family that tests each outcome type."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from shapward.array_types import FloatArray
from shapward.outcomes.base import OutcomeType
from shapward.outcomes.binary import BINARY
from shapward.outcomes.continuous import CONTINUOUS
from shapward.outcomes.count import COUNT
from shapward.statistics.linear_algebra import orthonormalize_columns
from shapward.statistics.logistic import fit_logits
from shapward.statistics.regression import (
    compute_auc,
    compute_linear_p_value,
    compute_linear_score,
    compute_logistic_p_value,
    compute_logistic_score,
)

ScoreTest = Callable[[FloatArray], float]
"""Maps an effect of shape (n_rows,) to its z statistic."""


class RegressionFamily(ABC):
    """`y` has shape (n_rows,). `basis` has shape (n_rows, n_columns), with centred orthonormal columns."""

    @abstractmethod
    def compute_p_value(self, y: FloatArray, basis: FloatArray) -> float:
        """Test the regression of `y` on `basis` against the intercept-only model."""

    @abstractmethod
    def make_score_test(self, y: FloatArray, basis: FloatArray, warm_start: FloatArray | None) -> ScoreTest:
        """Return a score test adjusted for `basis`. `warm_start` is the result of `fit_warm_start`."""

    def fit_warm_start(self, y: FloatArray, covariates: Sequence[FloatArray]) -> FloatArray | None:
        """Return initial values for iterative fits on similar `covariates`, or None if there are none."""
        return None

    def compute_discrimination(self, y: FloatArray, predictions: FloatArray) -> dict[str, float]:
        """Return the metrics that are reported in addition to the correlation."""
        return {}


class LinearFamily(RegressionFamily):
    def compute_p_value(self, y: FloatArray, basis: FloatArray) -> float:
        return compute_linear_p_value(y, basis)

    def make_score_test(self, y: FloatArray, basis: FloatArray, warm_start: FloatArray | None) -> ScoreTest:
        return partial(compute_linear_score, outcome=y, basis=basis)


class LogisticFamily(RegressionFamily):
    def compute_p_value(self, y: FloatArray, basis: FloatArray) -> float:
        return compute_logistic_p_value(y, basis)

    def make_score_test(self, y: FloatArray, basis: FloatArray, warm_start: FloatArray | None) -> ScoreTest:
        logits = fit_logits(y, basis, warm_start)
        return partial(compute_logistic_score, outcome=y, basis=basis, logits=logits)

    def fit_warm_start(self, y: FloatArray, covariates: Sequence[FloatArray]) -> FloatArray | None:
        return fit_logits(y, orthonormalize_columns(np.hstack(covariates))) if covariates else None

    def compute_discrimination(self, y: FloatArray, predictions: FloatArray) -> dict[str, float]:
        return {"auc": compute_auc(y, predictions)}


REGRESSION_FAMILIES: dict[OutcomeType, RegressionFamily] = {
    CONTINUOUS: LinearFamily(),
    COUNT: LinearFamily(),
    BINARY: LogisticFamily(),
}
