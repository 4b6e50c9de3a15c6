"""Reads and writes skops files.

skops validates types but not their content, and scikit-learn's compiled code has no bounds checks. Therefore
only allowlisted estimators are accepted, and the arrays that compiled code indexes are validated first.
"""

import io
import json
import warnings
import zipfile
from collections.abc import Callable, Iterator
from copy import deepcopy
from types import ModuleType
from typing import Any

import numpy as np
import skops.io
from scipy.interpolate import BSpline
from sklearn.base import BaseEstimator
from sklearn.dummy import DummyRegressor
from sklearn.exceptions import InconsistentVersionWarning
from sklearn.feature_selection import SelectFromModel
from sklearn.svm._base import BaseLibSVM
from skops.io.exceptions import UnsupportedTypeException, UntrustedTypesFoundException

from shapward.errors import ModelError, ShapwardError
from shapward.models.base import Model
from shapward.models.formats.libraries import is_from_library
from shapward.models.formats.sklearn.boosters import ParsedBooster
from shapward.models.formats.sklearn.native import add_native_predictor
from shapward.models.formats.sklearn.pipelines import flatten_steps
from shapward.models.formats.sklearn.reader import read_sklearn
from shapward.models.formats.sklearn.skops_schema import (
    BUILDER_NAMES,
    Node,
    convert_node,
    iterate_file_names,
    prepare_node_for_export,
    rewrite_schema,
)
from shapward.models.formats.sklearn.trees import read_trees
from shapward.models.formats.sklearn.versions import (
    LegacyLogisticRegression,
    SavedCalibration,
    add_absent_attributes,
)
from shapward.models.limits import check_file_size
from shapward.trees.ensemble import require_valid_model

_TREE_TYPES = ["sklearn.tree._tree.Tree", "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor"]
_TRUSTED_TYPES = [
    *BUILDER_NAMES,
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
    "sklearn.calibration._TemperatureScaling",
    "functools.partial",
    "numpy.dtype",
    "sklearn._loss.loss.HalfTweedieLoss",
    "sklearn._loss.loss.HalfTweedieLossIdentity",
    "sklearn.calibration._SigmoidCalibration",
    "sklearn.compose._column_transformer.make_column_selector",
    "sklearn.impute._iterative.IterativeImputer",
    "sklearn.impute._iterative._ImputerTriplet",
    "sklearn.neural_network._stochastic_optimizers.AdamOptimizer",
    "sklearn.neural_network._stochastic_optimizers.SGDOptimizer",
    "sklearn.utils._bunch.Bunch",
    "sklearn.utils.validation.check_array",
]
# feature_extraction is excluded because its vectorisers can be configured to open files.
_ALLOWED_SUBPACKAGES = {
    "calibration", "compose", "cross_decomposition", "decomposition", "discriminant_analysis", "dummy",
    "ensemble", "feature_selection", "frozen", "impute", "isotonic", "kernel_ridge", "linear_model",
    "model_selection", "multiclass", "multioutput", "naive_bayes", "neighbors", "neural_network",
    "pipeline", "preprocessing", "svm", "tree",
}  # fmt: skip
_FALLBACK_ADVICE = "Export the model to ONNX, or explain it in Python as an in-memory object."


def read_skops(content: bytes) -> Model:
    estimator = _require_estimator(_load_archive(content))
    for component in _iterate_components(estimator, skip_trees=False):
        if isinstance(component, BaseEstimator):
            add_absent_attributes(component)
            if "n_jobs" in vars(component):
                component.n_jobs = 1
    if model := _read_fitted_trees(estimator):
        return add_native_predictor(model, estimator, estimator)
    for component in _iterate_components(estimator, skip_trees=True):
        _check_component(component)
    return _read_validated_estimator(estimator)


def _read_validated_estimator(estimator: Any) -> Model:
    if isinstance(estimator, ParsedBooster):
        return estimator.model
    return read_sklearn(_require_estimator(estimator), _read_validated_estimator)


def _require_estimator(value: Any) -> BaseEstimator:
    if not isinstance(value, BaseEstimator):
        raise ModelError(f"The skops file contains a {type(value).__name__}, not a scikit-learn estimator.")
    return value


def write_skops(estimator: Any) -> bytes:
    """Serialize `estimator` with skops, and verify that `read_skops` accepts the result."""
    try:
        content = _rewrite_archive(
            skops.io.dumps(_replace_unsavable_objects(estimator)),
            prepare_node_for_export,
            zipfile.ZIP_DEFLATED,
        )
    except (UnsupportedTypeException, TypeError, RecursionError) as error:
        raise ModelError(f"skops cannot save this model ({error}). {_FALLBACK_ADVICE}") from None
    read_skops(content)
    return content


def _replace_unsavable_objects(estimator: Any) -> Any:
    """Return `estimator`, copied if it has SciPy distributions or a selector that ranks by a booster."""
    replacements: dict[int, Any] = {}
    for component in _iterate_components(estimator, skip_trees=False):
        if isinstance(component, BaseEstimator) and hasattr(component, "param_distributions"):
            replacements[id(component.param_distributions)] = {}
        elif isinstance(component, SelectFromModel):
            ranker = getattr(component, "estimator_", None)
            if is_from_library("xgboost", ranker) or is_from_library("lightgbm", ranker):
                # The selector reads only these attributes, which a parsed booster lacks.
                replacements[id(ranker)] = DummyRegressor()
                for name in ("feature_importances_", "n_features_in_"):
                    setattr(replacements[id(ranker)], name, getattr(ranker, name))
    return deepcopy(estimator, replacements) if replacements else estimator


def _rewrite_archive(content: bytes, rewrite_node: Callable[[Node], Node], compression: int) -> bytes:
    """Return the archive `content` with a rewritten schema, and only the members that it refers to."""
    buffer = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(content)) as source,
        zipfile.ZipFile(buffer, "w", compression, compresslevel=1) as target,
    ):
        schema = rewrite_schema(json.loads(source.read("schema.json")), rewrite_node)
        target.writestr("schema.json", json.dumps(schema))
        for file_name in dict.fromkeys(iterate_file_names(schema)):
            target.writestr(file_name, source.read(file_name))
    return buffer.getvalue()


def _load_archive(content: bytes) -> Any:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if "schema.json" not in archive.namelist():
                raise ModelError(
                    "The zip archive has no schema.json, so it is not a skops file. Extract it if it "
                    "contains a model. PyTorch and Keras models must be exported to ONNX."
                )
            check_file_size(sum(member.file_size for member in archive.infolist()))
        content = _rewrite_archive(content, convert_node, zipfile.ZIP_STORED)
        with warnings.catch_warnings(action="ignore", category=InconsistentVersionWarning):
            return skops.io.loads(content, trusted=_TRUSTED_TYPES)
    except ShapwardError:
        raise
    except UntrustedTypesFoundException:
        untrusted_types = sorted(set(skops.io.get_untrusted_types(data=content)) - set(_TRUSTED_TYPES))
        raise ModelError(
            f"The model contains types that are not trusted: {', '.join(untrusted_types[:8])}. "
            f"{_FALLBACK_ADVICE}"
        ) from None
    except Exception as error:  # Decompression and deserialization can raise any exception type.
        raise ModelError(
            f"The skops file is corrupt, or from another version of scikit-learn ({type(error).__name__}: "
            f"{str(error)[:120]}). Save it again, or export the model to ONNX."
        ) from None


def _iterate_components(root: Any, *, skip_trees: bool) -> Iterator[Any]:
    """Yield every object reachable from `root`. `skip_trees` omits the inside of validated tree models."""
    visited_ids, stack = set(), [root]
    while stack:
        component = stack.pop()
        if id(component) in visited_ids or isinstance(component, type):
            continue
        visited_ids.add(id(component))
        yield component
        if isinstance(component, dict):
            stack += component.values()
        elif isinstance(component, list | tuple) or (
            isinstance(component, np.ndarray) and component.dtype == object
        ):
            stack += list(component)
        elif isinstance(component, ParsedBooster | BSpline | ModuleType):
            continue
        elif hasattr(component, "__dict__") and not (skip_trees and _read_fitted_trees(component)):
            stack += vars(component).values()


def _read_fitted_trees(component: Any) -> Model | None:
    is_fitted = isinstance(component, BaseEstimator) and "n_features_in_" in vars(component)
    return read_trees(component) if is_fitted else None


def _check_component(component: Any) -> None:
    component_type = type(component)
    is_disallowed = (
        isinstance(component, BaseEstimator)
        and not isinstance(component, ParsedBooster | LegacyLogisticRegression)
        and component_type.__module__.split(".")[1] not in _ALLOWED_SUBPACKAGES
    )
    if is_disallowed or f"{component_type.__module__}.{component_type.__name__}" in _TREE_TYPES:
        raise ModelError(
            f"The type {component_type.__name__} is not allowed in a skops file. {_FALLBACK_ADVICE}"
        )
    if isinstance(component, SavedCalibration) and not component.prefers_probabilities:
        _check_calibrated_booster(component.estimator)
    if isinstance(component, BaseLibSVM) and hasattr(component, "support_"):
        _check_support_vectors(component)


def _check_calibrated_booster(estimator: Any) -> None:
    """Reject a calibration whose input depends on the version of LightGBM, which the file does not record."""
    final_step = flatten_steps(estimator)[-1]
    if isinstance(final_step, ParsedBooster) and final_step.has_decision_function is None:
        raise ModelError(
            "The file does not record whether the calibration was fitted on LightGBM's probabilities or on "
            "its raw scores, which depends on LightGBM's version. Upload the model with Client, or save "
            "shapward.models.export_model(model).content."
        )


def _check_support_vectors(svm_estimator: Any) -> None:
    n_vectors, n_classes = len(svm_estimator.support_), len(svm_estimator._n_support)
    n_pairs = n_classes * (n_classes - 1) // 2
    is_consistent = (
        svm_estimator.kernel in ("linear", "poly", "rbf", "sigmoid")
        and not svm_estimator._sparse
        and svm_estimator.support_vectors_.shape == (n_vectors, svm_estimator.n_features_in_)
        and svm_estimator._dual_coef_.shape == (n_classes - 1, n_vectors)
        and svm_estimator._intercept_.shape == (n_pairs,)
        and svm_estimator._probA.shape == svm_estimator._probB.shape
        and len(svm_estimator._probA) in (0, n_pairs)
        and (svm_estimator._n_support >= 0).all()
        and svm_estimator.n_support_.sum() == n_vectors
    )
    require_valid_model(is_consistent, "its support vectors are sparse, precomputed or inconsistent")
