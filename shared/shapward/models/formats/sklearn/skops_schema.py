"""Rewrites the object graph in a skops file's schema.json, before any object is constructed.

A node is a JSON object with `__loader__`, `__module__`, `__class__` and `content`. skops audits the types
of the rewritten graph, so a rewrite cannot bypass the list of trusted types.
"""

import json
import sys
from collections.abc import Callable, Iterator
from typing import Any

from sklearn._loss._loss import CyHalfBinomialLoss

from shapward.models.formats.sklearn import boosters, versions

Node = dict[str, Any]

_BUILDERS: tuple[Callable[..., Any], ...] = (
    boosters.build_lightgbm_estimator,
    boosters.build_xgboost_estimator,
    versions.build_spline,
    versions.build_tree,
    versions.LegacyLogisticRegression,
    versions.SavedCalibration,
)
BUILDER_NAMES = [f"{builder.__module__}.{builder.__name__}" for builder in _BUILDERS]
"""The names that `convert_node` adds to a schema."""

# These may contain user functions or training rows, and no prediction method reads them.
_TRAINING_ATTRIBUTES = {
    "_curve_scorer", "base_sampler_", "cv", "cv_results_", "memory", "pipelines_", "sampler", "sampler_",
    "samplers_", "score_func", "scorer_", "scoring",
}  # fmt: skip
_HIST_BOOSTING_MODULE = "sklearn.ensemble._hist_gradient_boosting.gradient_boosting"
_SAMPLER_MODULES = ("imblearn.base", "imblearn.combine", "imblearn.over_sampling", "imblearn.under_sampling")
# These imbalanced-learn classes differ from their scikit-learn base classes only in training.
_IMBLEARN_BASE_CLASSES = {
    "BalancedBaggingClassifier": ("sklearn.ensemble._bagging", "BaggingClassifier"),
    "BalancedRandomForestClassifier": ("sklearn.ensemble._forest", "RandomForestClassifier"),
    "EasyEnsembleClassifier": ("sklearn.ensemble._bagging", "BaggingClassifier"),
    "Pipeline": ("sklearn.pipeline", "Pipeline"),
    "RUSBoostClassifier": ("sklearn.ensemble._weight_boosting", "AdaBoostClassifier"),
}


def rewrite_schema(schema: Node, rewrite_node: Callable[[Node], Node]) -> Node:
    """Return `schema` with `rewrite_node` applied to each node, parents first."""

    def visit(value: Any) -> Any:
        if isinstance(value, list):
            return [visit(item) for item in value]
        if not isinstance(value, dict) or value.get("__loader__") == "JsonNode":
            return value
        node = rewrite_node(value) if isinstance(value.get("__loader__"), str) else value
        return {key: item if key == "key_types" else visit(item) for key, item in node.items()}

    return visit(schema) | {key: schema[key] for key in ("protocol", "_skops_version") if key in schema}


def iterate_file_names(value: Any) -> Iterator[str]:
    """Yield the names of the archive members that the schema `value` refers to."""
    if isinstance(value, dict):
        if isinstance(value.get("file"), str):
            yield value["file"]
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from iterate_file_names(item)


def prepare_node_for_export(node: Node) -> Node:
    """Remove the training state of `node`, and record behaviour that depends on the LightGBM version."""
    node = _remove_training_state(node)
    if node["__module__"] == "lightgbm.sklearn":
        estimator_class = getattr(sys.modules[node["__module__"]], node["__class__"])
        return node | {"has_decision_function": hasattr(estimator_class, "decision_function")}
    return node


def convert_node(node: Node) -> Node:
    """Return a node that the installed libraries can construct, and that predicts as `node` does."""
    node = _remove_training_state(node)
    module, class_name, attributes = node["__module__"], node["__class__"], _get_attributes(node)
    if node["__loader__"] == "TreeNode":
        return _make_call_node(node, versions.build_tree, node["__reduce__"]["args"], node["content"])
    if node["__loader__"] == "LossNode" and module in ("_loss", "sklearn._loss._loss"):
        return node | {"__module__": CyHalfBinomialLoss.__module__}
    if node["__loader__"] != "ObjectNode":
        return node
    if class_name == "_RemainderColsList":
        return attributes["data"]
    if module == "scipy.interpolate._bsplines" and class_name == "BSpline":
        # SciPy 1.18 stores the state in a delegate, and 1.17 prefixes two names with an underscore.
        attributes = attributes or _get_attributes(node["content"]["content"][0])
        state = {name.lstrip("_"): value for name, value in attributes.items()}
        return _make_call_node(
            node, versions.build_spline, *(state[name] for name in ("t", "c", "k", "extrapolate"))
        )
    if module == "sklearn.linear_model._logistic" and "multi_class" in attributes:
        return node | {"__module__": versions.__name__, "__class__": "LegacyLogisticRegression"}
    if module == "sklearn.calibration" and class_name == "_CalibratedClassifier":
        version = _get_attributes(attributes["calibrators"]["content"][0])["_sklearn_version"]
        arguments = (attributes[name] for name in ("estimator", "calibrators", "classes", "method"))
        return _make_call_node(node, versions.SavedCalibration, *arguments, version)
    if module in ("xgboost.sklearn", "lightgbm.sklearn"):
        return _convert_booster(node, attributes)
    return node


def _convert_booster(node: Node, attributes: dict[str, Node]) -> Node:
    booster_attributes = _get_attributes(attributes.get("_Booster", {}))
    is_classifier = node["__class__"].endswith("Classifier")
    if not booster_attributes:  # The unfitted template of a meta-estimator, of which only the tags are read.
        class_name = "HistGradientBoosting" + ("Classifier" if is_classifier else "Regressor")
        return _make_node("ObjectNode", _HIST_BOOSTING_MODULE, class_name, _make_json_node(None))
    handle = booster_attributes.get("_handle") or booster_attributes["handle"]
    if node["__module__"] == "xgboost.sklearn":
        return _make_call_node(
            node,
            boosters.build_xgboost_estimator,
            handle,
            attributes["missing"],
            _make_json_node(is_classifier),
        )
    has_decision_function = _make_json_node(node.get("has_decision_function"))
    return _make_call_node(
        node, boosters.build_lightgbm_estimator, handle, attributes["_classes"], has_decision_function
    )


def _remove_training_state(node: Node) -> Node:
    """Replace a search by its best estimator and a sampler by "passthrough". Clear training attributes."""
    module, attributes = node["__module__"], _get_attributes(node)
    if not attributes or not module.startswith(("sklearn.", "imblearn.")):
        return node
    if module.startswith(_SAMPLER_MODULES):
        return _make_json_node("passthrough")
    if module.startswith("sklearn.model_selection._search"):
        return _remove_training_state(attributes.get("best_estimator_", attributes["estimator"]))
    if module.startswith("imblearn.") and node["__class__"] in _IMBLEARN_BASE_CLASSES:
        node = node | dict(
            zip(("__module__", "__class__"), _IMBLEARN_BASE_CLASSES[node["__class__"]], strict=True)
        )
    cleared_attributes = dict.fromkeys(_TRAINING_ATTRIBUTES & attributes.keys(), _make_json_node(None))
    return node | {"content": node["content"] | {"content": attributes | cleared_attributes}}


def _get_attributes(node: Node) -> dict[str, Node]:
    """Return the attribute nodes of `node`, or {} if its state is not a dictionary."""
    has_attributes = (
        node.get("__loader__") == "ObjectNode" and node.get("content", {}).get("__loader__") == "DictNode"
    )
    return node["content"]["content"] if has_attributes else {}


def _make_json_node(value: object) -> Node:
    return _make_node("JsonNode", "builtins", "str", json.dumps(value)) | {"is_json": True}


def _make_call_node(original_node: Node, builder: Callable[..., Any], *arguments: Node) -> Node:
    """Return a node that replaces `original_node` by the result of `builder(*arguments)`."""
    content = _make_node("TupleNode", "builtins", "tuple", list(arguments))
    node = _make_node("ConstructorFromReduceNode", builder.__module__, builder.__name__, content)
    return node | {"__id__": original_node.get("__id__")}


def _make_node(loader: str, module: str, class_name: str, content: Any) -> Node:
    return {"__loader__": loader, "__module__": module, "__class__": class_name, "content": content}
