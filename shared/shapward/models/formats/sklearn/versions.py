"""Rebuilds, for the installed scikit-learn and SciPy, the objects whose state differs between versions."""

import inspect
import re
from typing import Any

import numpy as np
from scipy.interpolate import BSpline
from scipy.special import logit, softmax
from sklearn.base import BaseEstimator
from sklearn.calibration import _CalibratedClassifier
from sklearn.ensemble._forest import BaseForest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import SplineTransformer
from sklearn.svm._base import BaseLibSVM
from sklearn.tree import BaseDecisionTree
from sklearn.tree._tree import NODE_DTYPE, Tree

from shapward.array_types import FloatArray
from shapward.errors import ModelError
from shapward.models.limits import MAX_FEATURES

_SUPPORTS_CATEGORICAL_SPLITS = "split_kind" in NODE_DTYPE.names


def build_tree(arguments: tuple[Any, ...], state: dict[str, Any]) -> Tree:
    """Build a `Tree` from its saved state. Version 1.10 added a fourth argument and two node fields."""
    n_features, n_classes, n_outputs, *category_arguments = arguments
    if not _SUPPORTS_CATEGORICAL_SPLITS:
        if any((category_counts >= 0).any() for category_counts in category_arguments):
            raise ModelError(
                "Trees with categorical_features require scikit-learn 1.10 or later, which is not installed. "
                "Upgrade it, or encode the categories in a pipeline."
            )
        category_arguments = []
    elif not category_arguments:
        if n_features > MAX_FEATURES:
            raise ModelError(f"A tree has n_features={n_features}, above the limit of {MAX_FEATURES:,}.")
        category_arguments = [np.full(n_features, -1, np.intp)]
    nodes = np.zeros(len(state["nodes"]), NODE_DTYPE)
    for field_name in set(NODE_DTYPE.names) & set(state["nodes"].dtype.names):
        nodes[field_name] = state["nodes"][field_name]
    if _SUPPORTS_CATEGORICAL_SPLITS and "split_kind" not in state["nodes"].dtype.names:
        nodes["split_kind"] = np.where(nodes["left_child"] < 0, -1, 0)
    tree = Tree(n_features, n_classes, n_outputs, *category_arguments)
    tree.__setstate__(state | {"nodes": nodes})
    return tree


def build_spline(knots: FloatArray, coefficients: FloatArray, degree: int, extrapolate: Any) -> BSpline:
    """Build a `BSpline` with its constructor, which validates the arrays that compiled code indexes."""
    return BSpline(knots, coefficients, degree, extrapolate)


class LegacyLogisticRegression(LogisticRegression):
    """A logistic model saved before scikit-learn 1.8, whose probabilities depend on `multi_class`."""

    def predict_proba(self, table: Any) -> FloatArray:
        is_one_vs_rest = self.multi_class in ("ovr", "warn") or (
            self.multi_class != "multinomial" and (len(self.classes_) == 2 or self.solver == "liblinear")
        )
        if is_one_vs_rest:
            return self._predict_proba_lr(table)
        scores = self.decision_function(table)
        return softmax(np.column_stack([-scores, scores]) if scores.ndim == 1 else scores, axis=1)


class SavedCalibration(_CalibratedClassifier):
    """A calibration fold that feeds its calibrators as the version that fitted them did.

    Before 1.10, they receive `decision_function` if it exists, and otherwise probabilities. From 1.10 they
    receive `predict_proba` if it exists, converted to logits unless the method is isotonic.
    """

    def __init__(self, estimator: Any, calibrators: Any, classes: Any, method: str, version: str) -> None:
        super().__init__(estimator, calibrators, classes=classes, method=method)
        self.prefers_probabilities = tuple(map(int, re.findall(r"\d+", version)[:2])) >= (1, 10)

    def predict_proba(self, table: Any) -> FloatArray:
        has_scores = hasattr(self.estimator, "decision_function") and not (
            self.prefers_probabilities and hasattr(self.estimator, "predict_proba")
        )
        output = (
            self.estimator.decision_function(table) if has_scores else self.estimator.predict_proba(table)
        )
        output = np.column_stack([-output, output]) if output.ndim == 1 else output
        if not has_scores and self.prefers_probabilities and self.method != "isotonic":
            epsilon = np.finfo(output.dtype).eps
            output = (logit if self.method == "sigmoid" else np.log)(np.clip(output, epsilon, 1 - epsilon))
        elif not has_scores and self.method == "temperature":
            output = np.log(output + 1e-12)
        if self.method == "temperature":
            return softmax(self.calibrators[0].beta_ * output, axis=1)
        if len(self.classes) == 2:
            probability = self.calibrators[0].predict(output[:, 1])
            return np.column_stack([1 - probability, probability])
        probabilities = np.zeros((len(output), len(self.classes)))
        class_indices = np.searchsorted(self.classes, self.estimator.classes_)
        for class_index, column, calibrator in zip(class_indices, output.T, self.calibrators, strict=True):
            probabilities[:, class_index] = calibrator.predict(column)
        probabilities[~probabilities.any(axis=1)] = 1
        return probabilities / probabilities.sum(axis=1, keepdims=True)


def add_absent_attributes(estimator: BaseEstimator) -> None:
    """Set the attributes that the installed version reads and the version that saved `estimator` lacked."""
    defaults = {
        name: parameter.default
        for name, parameter in inspect.signature(type(estimator).__init__).parameters.items()
        if parameter.default is not parameter.empty
    }
    if isinstance(estimator, BaseDecisionTree | BaseForest):
        defaults |= (
            {"is_categorical_": None, "_preprocessor": None} if hasattr(estimator, "n_outputs_") else {}
        )
    elif isinstance(estimator, SimpleImputer) and hasattr(estimator, "_fit_dtype"):
        defaults["_fill_dtype"] = estimator._fit_dtype
    elif isinstance(estimator, SplineTransformer) and hasattr(estimator, "bsplines_"):
        defaults["_unique_knot_mask"] = np.zeros(len(estimator.bsplines_), bool)
    elif isinstance(estimator, BaseLibSVM):
        # From 1.9, the default of `probability` is "deprecated", which earlier versions would read as True.
        estimator.probability = defaults["_effective_probability"] = (
            vars(estimator).get("probability") is True
        )
    for name, value in defaults.items():
        vars(estimator).setdefault(name, value)
