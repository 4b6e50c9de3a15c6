"""Reads a fitted scikit-learn estimator as a `TreeModel` or `LinearModel`, or else a `FunctionModel`."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn import linear_model, svm
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.utils.validation import check_is_fitted

from shapward.errors import ModelError
from shapward.models.base import LinearModel, Link, Model, Task
from shapward.models.callable_model import FunctionModel, convert_labels_to_indicators
from shapward.models.formats.sklearn.metadata import get_class_labels, read_model_fields
from shapward.models.formats.sklearn.trees import read_trees
from shapward.models.formats.sklearn.versions import LegacyLogisticRegression

_LINEAR_TYPES = (svm.LinearSVC, svm.LinearSVR, LinearDiscriminantAnalysis, LegacyLogisticRegression)
_PROBABILITY_LINKS: tuple[tuple[Link, float], ...] = (("logit", 1.0), ("logit", 2.0), ("softmax", 1.0))
_SCORE_LINKS: tuple[tuple[Link, float], ...] = (("identity", 1.0), ("log", 1.0))


def unwrap_estimator(estimator: Any) -> Any:
    """Return the inner estimator of a search object or a `FrozenEstimator`, or else `estimator` itself."""
    if type(estimator).__name__ == "FrozenEstimator":
        return unwrap_estimator(estimator.estimator)
    return unwrap_estimator(estimator.best_estimator_) if hasattr(estimator, "best_estimator_") else estimator


def read_estimator(estimator: Any) -> Model:
    """Convert a fitted `estimator` that is not a pipeline to a `Model`."""
    try:
        check_is_fitted(estimator)
    except NotFittedError:
        raise ModelError(
            f"This {type(estimator).__name__} is not fitted. Call its fit method first."
        ) from None
    return (
        read_trees(estimator)
        or _read_linear_model(estimator)
        or _read_threshold_classifier(estimator)
        or _read_black_box(estimator)
    )


def get_prediction_function(estimator: Any) -> Callable[[Any], Any]:
    """Return the first of `predict_proba`, `decision_function` and `predict` that `estimator` has."""
    if hasattr(estimator, "predict_proba"):
        return estimator.predict_proba
    if getattr(estimator, "decision_function_shape", None) == "ovo":
        estimator = copy(estimator)  # Its scores would be for pairs of classes, not for classes.
        estimator.decision_function_shape = "ovr"
    if hasattr(estimator, "decision_function"):
        return estimator.decision_function
    if not hasattr(estimator, "predict"):
        raise ModelError(
            f"{type(estimator).__name__} has no predict_proba, decision_function or predict method. "
            "Pass a classifier or a regressor."
        )
    return estimator.predict


def _read_linear_model(estimator: Any) -> LinearModel | None:
    """Return `estimator` as a `LinearModel`, or None if no link reproduces its own predictions."""
    is_from_linear_module = type(estimator).__module__.startswith("sklearn.linear_model.")
    if not (is_from_linear_module or type(estimator) in _LINEAR_TYPES) or not hasattr(estimator, "coef_"):
        return None
    coefficients = estimator.coef_.toarray() if hasattr(estimator.coef_, "toarray") else estimator.coef_
    slopes = np.array(np.atleast_2d(coefficients).T, np.float64, order="C")
    n_outputs = slopes.shape[1]
    intercepts = np.broadcast_to(np.asarray(estimator.intercept_, np.float64), n_outputs).copy()
    task: Task = "count" if isinstance(estimator, linear_model.PoissonRegressor) else "regression"
    model_fields = read_model_fields(estimator, n_outputs, task, allows_missing=False)
    if model_fields["classes"] and not hasattr(estimator, "predict_proba"):
        model_fields["task"] = "unknown"  # The decision function's scores are not probabilities.
    return _select_link(LinearModel(slopes=slopes, intercepts=intercepts, **model_fields), estimator)


def _select_link(model: LinearModel, estimator: Any) -> LinearModel | None:
    """Return `model` with the link that reproduces `estimator` on synthetic rows, or None if none does."""
    # The rows have margins of moderate size, at which the links differ and none saturates.
    margins = np.random.default_rng(0).uniform(-3, 3, (8, model.n_outputs))
    rows = np.linalg.lstsq(model.slopes.T, (margins - model.intercepts).T, rcond=1e-6)[0].T
    table = pd.DataFrame(rows, columns=model.features) if model.input_schema.has_feature_names else rows
    expected = np.reshape(get_prediction_function(estimator)(table), (len(rows), -1))[:, -model.n_outputs :]
    links = _PROBABILITY_LINKS if model.task in ("binary", "multiclass") else _SCORE_LINKS
    for link, link_scale in links:
        candidate = replace(model, link=link, link_scale=link_scale)
        if np.allclose(candidate.compute_response(model.predict_margin(rows)), expected, 1e-4, 1e-4):
            return candidate
    return None


def _read_threshold_classifier(estimator: Any) -> Model | None:
    """Return the trees in a tuned or fixed threshold classifier, if they sum to its probabilities."""
    if not isinstance(estimator, FixedThresholdClassifier | TunedThresholdClassifierCV):
        return None
    model = read_trees(unwrap_estimator(getattr(estimator, "estimator_", estimator.estimator)))
    return model if model and model.link == "identity" else None


def _read_black_box(estimator: Any) -> FunctionModel:
    function, classes = get_prediction_function(estimator), get_class_labels(estimator)
    n_outputs = len(classes) if classes and len(classes) > 2 else 1
    model_fields = read_model_fields(estimator, n_outputs)
    has_probabilities, has_scores = (
        hasattr(estimator, name) for name in ("predict_proba", "decision_function")
    )
    if has_scores and not has_probabilities:
        model_fields["task"] = "unknown"
    accepts_dataframe = model_fields["input_schema"].has_feature_names or not model_fields["features"]
    # A stacking or voting estimator may contain pipelines that accept text.
    model_fields["input_schema"] = replace(
        model_fields["input_schema"], accepts_text=accepts_dataframe and _has_nested_estimators(estimator)
    )
    model = FunctionModel(
        function=function,
        input_columns=model_fields["features"] if accepts_dataframe else None,
        **model_fields,
    )
    return convert_labels_to_indicators(model) if classes and not (has_probabilities or has_scores) else model


def _has_nested_estimators(estimator: Any) -> bool:
    is_sklearn_class = type(estimator).__module__.startswith("sklearn.")
    return not is_sklearn_class or any(
        hasattr(estimator, name) for name in ("estimator", "estimators", "regressor")
    )
