"""Reference cases with exact SAGE values for each code path, on nearly linear and nonlinear models."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr
from sklearn.ensemble import GradientBoostingClassifier, GradientBoostingRegressor, RandomForestClassifier

import shapward
from tests.methods.sage.oracle import (
    compute_cross_entropy,
    compute_gaussian_sage,
    compute_marginal_sage,
    compute_squared_error,
    to_frame,
)

SLOPES = np.array([1.5, -1, 0.7, 0.4, 0.2, 0])
QUADRATIC_COEFFICIENTS = np.zeros((6, 6))
(
    QUADRATIC_COEFFICIENTS[0, 1],
    QUADRATIC_COEFFICIENTS[2, 2],
    QUADRATIC_COEFFICIENTS[2, 3],
    QUADRATIC_COEFFICIENTS[1, 4],
) = 1, 0.6, -0.8, 0.7
NONLINEARITIES = {"nearly-linear": 0.1, "non-linear": 1.2}


class ReferenceCase(NamedTuple):
    run_sage: Callable[..., Any]  # Accepts the keyword options of `sage`.
    expected_values: np.ndarray


def make_correlated_rows(seed, n_rows, n_features=6):
    rng = np.random.default_rng(seed)
    return 0.8 * rng.normal(size=(n_rows, n_features)) + 0.6 * rng.normal(size=(n_rows, 1))


def compute_signal(rows, nonlinearity):
    rows = rows[:, :6]
    return rows @ SLOPES + nonlinearity * np.einsum("ri,ij,rj->r", rows, QUADRATIC_COEFFICIENTS, rows)


def simulate_outcome(rows, nonlinearity, is_classification):
    noisy_signal = compute_signal(rows, nonlinearity) + np.random.default_rng(len(rows)).normal(
        size=len(rows)
    )
    return (noisy_signal > 0).astype(int) if is_classification else noisy_signal


def _build_case(model, rows, y, background, expected, **fixed_options):
    def run_sage(**options):
        return shapward.sage(
            model,
            to_frame(rows),
            outcome=y,
            background=to_frame(background),
            threads=1,
            **fixed_options,
            **options,
        )

    return ReferenceCase(run_sage, expected)


def _build_marginal_case(model, predict, nonlinearity, is_classification, n_rows, n_background):
    rows, background = make_correlated_rows(1, n_rows), make_correlated_rows(2, n_background)
    y, loss = (
        simulate_outcome(rows, nonlinearity, is_classification),
        compute_cross_entropy if is_classification else compute_squared_error,
    )
    return _build_case(model, rows, y, background, compute_marginal_sage(predict, rows, y, background, loss))


def _build_estimator_case(estimator, nonlinearity, n_rows, n_background):
    """Fit `estimator` and build a case whose expected values use scikit-learn's predictions."""
    training_rows, is_classification = make_correlated_rows(0, 600), hasattr(estimator, "predict_proba")
    estimator.set_params(random_state=0).fit(
        training_rows, simulate_outcome(training_rows, nonlinearity, is_classification)
    )
    predict = estimator.predict_proba if is_classification else estimator.predict
    return _build_marginal_case(
        shapward.load_model(estimator), predict, nonlinearity, is_classification, n_rows, n_background
    )


def _build_callable_case(nonlinearity, is_classification, n_rows=150, n_background=200):
    def predict(rows):
        margin = compute_signal(np.asarray(rows), nonlinearity)
        return ndtr(margin / 1.5) if is_classification else margin

    return _build_marginal_case(predict, predict, nonlinearity, is_classification, n_rows, n_background)


def _build_conditional_regression_case(nonlinearity, n_features):
    def compute_mean_response(conditional_means, covariance):
        return (
            compute_signal(conditional_means, nonlinearity)[:, None]
            + nonlinearity * (QUADRATIC_COEFFICIENTS * covariance[:6, :6]).sum()
        )

    rows, background = make_correlated_rows(1, 300, n_features), make_correlated_rows(2, 300, n_features)
    y = simulate_outcome(rows, nonlinearity, False)
    expected = compute_gaussian_sage(compute_mean_response, rows, y, background, compute_squared_error)
    model = lambda table: compute_signal(np.asarray(table), nonlinearity)  # noqa: E731
    return _build_case(model, rows, y, background, expected, method="conditional", approach="gaussian")


def _build_conditional_probit_case(nonlinearity):
    """Build a probit case whose slopes increase with `nonlinearity`. Its Gaussian mean is also a probit."""
    slopes = SLOPES * (0.3 + nonlinearity)

    def compute_mean_response(conditional_means, covariance):
        return ndtr(conditional_means @ slopes / np.sqrt(1 + slopes @ covariance @ slopes))[:, None]

    rows, background = make_correlated_rows(1, 300), make_correlated_rows(2, 300)
    y = (np.random.default_rng(3).random(len(rows)) < ndtr(rows @ slopes)).astype(int)
    expected = compute_gaussian_sage(compute_mean_response, rows, y, background, compute_cross_entropy)
    model = lambda table: ndtr(np.asarray(table) @ slopes)  # noqa: E731
    return _build_case(model, rows, y, background, expected, method="conditional", approach="gaussian")


CASE_BUILDERS = {
    "trees": lambda nonlinearity: _build_estimator_case(
        GradientBoostingRegressor(n_estimators=40, max_depth=4), nonlinearity, 300, 30
    ),
    "trees-large-background": lambda nonlinearity: _build_estimator_case(
        GradientBoostingRegressor(n_estimators=15), nonlinearity, 10, 2100
    ),
    "trees-probability": lambda nonlinearity: _build_estimator_case(
        GradientBoostingClassifier(n_estimators=40), nonlinearity, 1500, 8
    ),
    "trees-probability-two-levels": lambda nonlinearity: _build_estimator_case(
        GradientBoostingClassifier(n_estimators=15, learning_rate=1), nonlinearity, 520, 130
    ),
    "forest": lambda nonlinearity: _build_estimator_case(
        RandomForestClassifier(20, min_samples_leaf=2), nonlinearity, 150, 30
    ),
    "function": lambda nonlinearity: _build_callable_case(nonlinearity, False),
    "function-probability": lambda nonlinearity: _build_callable_case(nonlinearity, True),
    "function-few-draws": lambda nonlinearity: _build_callable_case(nonlinearity, False, 700, 40),
    "function-many-blocks": lambda nonlinearity: _build_callable_case(nonlinearity, True, 2100, 12),
    "conditional": lambda nonlinearity: _build_conditional_regression_case(nonlinearity, 10),
    "conditional-probability": _build_conditional_probit_case,
}


@cache
def get_case(case_name, nonlinearity_name):
    return CASE_BUILDERS[case_name](NONLINEARITIES[nonlinearity_name])


def compute_z_scores(case_name, nonlinearity_name, seeds, **options):
    """Return (value - expected) / standard error for each of `seeds` and each player with a nonzero value."""
    run_sage, expected = get_case(case_name, nonlinearity_name)
    results = [run_sage(seed=seed, **options) for seed in seeds]
    assert all(result.converged for result in results)
    return np.array(
        [((result.values - expected) / result.errors)[np.abs(expected) > 1e-9] for result in results]
    )
