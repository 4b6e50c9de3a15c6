"""Logistic regression by Newton's method, with one iteration loop and interchangeable step rules.

Every model has an intercept, which is coefficient 0 and is not a column of `predictors`.
The solver is not statsmodels', because jobs fit hundreds to thousands of models
(benchmarks `statistics-logistic` and `statistics-bootstrap`).
"""

from typing import NamedTuple, Protocol

import numpy as np
from scipy import special

from shapward.array_types import FloatArray
from shapward.statistics.linear_algebra import compute_residuals

_BLOCK_ELEMENT_COUNT = 100_000
"""The Hessian is accumulated over blocks of this size, which fit in the CPU cache."""
_RIDGE = 1e-12
_DEVIANCE_TOLERANCE = 1e-6
_MAX_STEP_HALVINGS = 30
_MIN_HESSIAN_DETERMINANT = 1e-14
_FULL_SAMPLE_STEP_TOLERANCE = 1e-5
_RESAMPLE_STEP_TOLERANCE = 0.03
"""The error after a Newton step is about the step's square, so large samples need one step."""


def fit_logits(
    outcome: FloatArray, basis: FloatArray, initial_logits: FloatArray | None = None
) -> FloatArray:
    """Return the fitted logits on a centred orthonormal `basis`. They are finite for separable classes too.

    `initial_logits` is a warm start, used if its projection has a lower deviance than the null model.
    """
    candidate_logits = [compute_null_logits(outcome)]
    if initial_logits is not None:
        candidate_logits.append(initial_logits - compute_residuals(initial_logits, basis))
    deviance, logits = min(
        ((compute_deviance(outcome, start_logits), start_logits) for start_logits in candidate_logits),
        key=lambda candidate: candidate[0],
    )
    step_rule = _LineSearch(outcome, deviance, is_warm_start=initial_logits is not None)
    return _run_newton(basis, outcome, 1.0, logits, compute_probabilities(logits), step_rule).logits


class BootstrapLogisticRegression:
    """Refits one model for many sets of row weights, starting from the full-sample solution.

    `predictors` has shape (n_rows, n_predictors) and may have no columns. `offset` has shape (n_rows,).
    """

    def __init__(self, predictors: FloatArray, outcome: FloatArray, offset: FloatArray) -> None:
        self._predictors, self._outcome = predictors, outcome
        step_rule = _Damping(_FULL_SAMPLE_STEP_TOLERANCE)
        self._full_fit = _run_newton(
            predictors, outcome, 1 / len(outcome), offset, compute_probabilities(offset), step_rule
        )
        self._probabilities = compute_probabilities(self._full_fit.logits)

    def fit_coefficients(self, weights: FloatArray) -> FloatArray:
        """Return the coefficients for `weights` that sum to 1.

        They are NaN if the classes are separable or a predictor is constant.
        """
        if self._full_fit.has_converged:
            step_rule = _Damping(_RESAMPLE_STEP_TOLERANCE)
            refit = _run_newton(
                self._predictors,
                self._outcome,
                weights,
                self._full_fit.logits,
                self._probabilities,
                step_rule,
            )
            if refit.has_converged:
                return self._full_fit.coefficient_change + refit.coefficient_change
        return np.full(self._predictors.shape[1] + 1, np.nan)


def compute_probabilities(logits: FloatArray) -> FloatArray:
    """Return the logistic function of `logits` via vectorised `tanh`, with absolute error about 1e-16."""
    return 0.5 + 0.5 * np.tanh(0.5 * logits)


def compute_null_logits(outcome: FloatArray) -> FloatArray:
    """Return the logits of the intercept-only model of `outcome`."""
    return np.full(len(outcome), special.logit(outcome.mean()))


def compute_deviance(outcome: FloatArray, logits: FloatArray) -> float:
    """Return -2 times the log-likelihood of `outcome` under `logits`."""
    magnitudes = np.abs(logits)
    return float(2 * np.log1p(np.exp(-magnitudes)).sum() + magnitudes.sum() + (1 - 2 * outcome) @ logits)


def compute_weighted_residuals(values: FloatArray, basis: FloatArray, weights: FloatArray) -> FloatArray:
    """Return the weighted least-squares residuals of `values` on an intercept and an orthonormal `basis`."""
    hessian = _compute_hessian(basis, weights, _RIDGE)
    return values - _compute_linear_predictor(
        basis, np.linalg.solve(hessian, _compute_gradient(basis, weights * values))
    )


class _StepRule(Protocol):
    """The step size and the stopping criterion of `_run_newton`."""

    max_iterations: int
    ridge: float
    reuse_hessian: bool

    def is_singular(self, hessian: FloatArray) -> bool: ...

    def choose_step_size(
        self, logits: FloatArray, step: FloatArray, logit_step: FloatArray
    ) -> tuple[float, bool]:
        """Return the fraction of `step` to apply, and whether the fit has then converged."""


class _NewtonResult(NamedTuple):
    logits: FloatArray
    coefficient_change: FloatArray  # relative to the initial logits
    has_converged: bool


def _run_newton(
    predictors: FloatArray,
    outcome: FloatArray,
    weights: FloatArray | float,
    logits: FloatArray,
    probabilities: FloatArray,
    step_rule: _StepRule,
) -> _NewtonResult:
    """Maximise the weighted likelihood, starting from `logits` and their `probabilities`."""
    coefficient_change = np.zeros(predictors.shape[1] + 1)
    for _ in range(step_rule.max_iterations):
        if not step_rule.reuse_hessian:
            hessian = _compute_hessian(
                predictors, weights * probabilities * (1 - probabilities), step_rule.ridge
            )
            if step_rule.is_singular(hessian):
                break
        step = np.linalg.solve(hessian, _compute_gradient(predictors, weights * (outcome - probabilities)))
        logit_step = _compute_linear_predictor(predictors, step)
        step_size, has_converged = step_rule.choose_step_size(logits, step, logit_step)
        logits = logits + step_size * logit_step
        coefficient_change += step_size * step
        if has_converged:
            return _NewtonResult(logits, coefficient_change, True)
        probabilities = compute_probabilities(logits)
    return _NewtonResult(logits, coefficient_change, False)


class _LineSearch:
    """Halves steps until the deviance decreases, and stops on the deviance.

    For hypothesis tests, which need a likelihood even where the coefficients diverge.
    """

    max_iterations = 40
    ridge = _RIDGE

    def __init__(self, outcome: FloatArray, deviance: float, is_warm_start: bool) -> None:
        self._outcome, self._deviance, self._is_warm_start = outcome, deviance, is_warm_start
        self._previous_decrease = 0.0
        self.reuse_hessian = False

    def is_singular(self, hessian: FloatArray) -> bool:
        """Return False, because the ridge term makes `hessian` positive definite."""
        return False

    def choose_step_size(
        self, logits: FloatArray, step: FloatArray, logit_step: FloatArray
    ) -> tuple[float, bool]:
        for halving_count in range(_MAX_STEP_HALVINGS):
            step_size = 0.5**halving_count
            decrease = self._deviance - compute_deviance(self._outcome, logits + step_size * logit_step)
            if decrease > -_DEVIANCE_TOLERANCE:
                break
        else:
            return 0.0, True
        previous_decrease = self._previous_decrease
        self._deviance, self._previous_decrease = self._deviance - decrease, decrease
        # After a warm start, the Hessian is recomputed only if the decrease shrinks by less than 20 times.
        self.reuse_hessian = self._is_warm_start and not 0 < previous_decrease < 20 * decrease
        # Convergence is at least linear, so the next decrease is at most decrease² / previous.
        return (
            step_size,
            decrease < _DEVIANCE_TOLERANCE or decrease**2 < _DEVIANCE_TOLERANCE * previous_decrease,
        )


class _Damping:
    """Limits the mean absolute logit step to 2, and stops on the coefficient step.

    For coefficient estimates, where divergence must be reported as non-convergence.
    """

    max_iterations = 25
    ridge = 0.0
    reuse_hessian = False

    def __init__(self, step_tolerance: float) -> None:
        self._step_tolerance = step_tolerance

    def is_singular(self, hessian: FloatArray) -> bool:
        return not np.linalg.det(hessian) > _MIN_HESSIAN_DETERMINANT

    def choose_step_size(
        self, logits: FloatArray, step: FloatArray, logit_step: FloatArray
    ) -> tuple[float, bool]:
        if np.abs(step).max() < self._step_tolerance:
            return 1.0, True
        return 1 / max(np.abs(logit_step).mean() / 2, 1), False


def _compute_linear_predictor(predictors: FloatArray, coefficients: FloatArray) -> FloatArray:
    return coefficients[0] + predictors.dot(coefficients[1:])


def _compute_gradient(predictors: FloatArray, weighted_residuals: FloatArray) -> FloatArray:
    gradient = np.empty(predictors.shape[1] + 1)
    gradient[0], gradient[1:] = weighted_residuals.sum(), weighted_residuals.dot(predictors)
    return gradient


def _compute_hessian(predictors: FloatArray, weights: FloatArray, ridge: float) -> FloatArray:
    """Return the weighted Gram matrix of the intercept and `predictors`. `ridge` assumes unit norms."""
    row_count, coefficient_count = len(predictors), predictors.shape[1] + 1
    hessian = np.zeros((coefficient_count, coefficient_count))
    hessian[0, 0] = weights.sum() + ridge * row_count
    if coefficient_count > 1:
        hessian[0, 1:] = hessian[1:, 0] = weights.dot(predictors)
        hessian.flat[coefficient_count + 1 :: coefficient_count + 1] = ridge
        block_rows = max(_BLOCK_ELEMENT_COUNT // coefficient_count, 256)
        for start in range(0, row_count, block_rows):
            block = predictors[start : start + block_rows].T * np.sqrt(weights[start : start + block_rows])
            hessian[1:, 1:] += block @ block.T
    return hessian
