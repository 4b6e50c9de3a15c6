"""Reads scikit-learn trees, forests and boosted trees from their node arrays, without calling `predict`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn import ensemble, tree
from sklearn.base import is_classifier
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.utils import get_tags

from shapward.array_types import FloatArray
from shapward.errors import ModelError
from shapward.models.base import Link, Task, TreeModel
from shapward.models.formats.sklearn.metadata import (
    get_encoder_categories,
    get_feature_names,
    read_model_fields,
)
from shapward.models.formats.thresholds import convert_float32_le_threshold, convert_le_threshold
from shapward.trees.ensemble import (
    Ensemble,
    RawNodes,
    build_category_sets,
    build_ensembles,
    check_ensemble_size,
    require_valid_model,
    unpack_category_sets,
)

_TREE_TYPES = (
    tree.DecisionTreeClassifier,
    tree.DecisionTreeRegressor,
    tree.ExtraTreeClassifier,
    tree.ExtraTreeRegressor,
)
_FOREST_TYPES = (
    ensemble.RandomForestClassifier,
    ensemble.RandomForestRegressor,
    ensemble.ExtraTreesClassifier,
    ensemble.ExtraTreesRegressor,
)
_BITSET_SPLIT, _HASH_SPLIT = 1, 2
_BAGGING_TYPES = (ensemble.BaggingClassifier, ensemble.BaggingRegressor)
_GRADIENT_BOOSTING_TYPES = (ensemble.GradientBoostingClassifier, ensemble.GradientBoostingRegressor)
_HIST_BOOSTING_TYPES = (ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor)


def read_trees(estimator: Any) -> TreeModel | None:
    """Convert `estimator` to a `TreeModel`, or return None if it is not a sum of trees."""
    estimator_type = type(estimator)
    if estimator_type in _TREE_TYPES:
        return _read_averaged_trees(estimator, [estimator])
    if estimator_type in _FOREST_TYPES:
        return _read_averaged_trees(estimator, estimator.estimators_)
    if estimator_type in _BAGGING_TYPES and all(
        type(tree_estimator) in _TREE_TYPES for tree_estimator in estimator.estimators_
    ):
        return _read_averaged_trees(estimator, estimator.estimators_, estimator.estimators_features_)
    if estimator_type in _GRADIENT_BOOSTING_TYPES and _is_constant_init(estimator.init_):
        return _read_gradient_boosting(estimator)
    return _read_hist_boosting(estimator) if estimator_type in _HIST_BOOSTING_TYPES else None


def _is_constant_init(init_estimator: Any) -> bool:
    return init_estimator == "zero" or (
        type(init_estimator) in (DummyClassifier, DummyRegressor) and init_estimator.strategy != "stratified"
    )


def _read_averaged_trees(
    estimator: Any, tree_estimators: Sequence[Any], feature_subsets: Sequence[Any] | None = None
) -> TreeModel:
    nodes = _build_nodes(tree_estimators)
    if feature_subsets is not None:
        local_features = np.split(np.maximum(nodes.feature, 0), np.cumsum(nodes.tree_sizes)[:-1])
        nodes = nodes._replace(
            feature=np.concatenate(
                [
                    feature_subset[local_indices]
                    for feature_subset, local_indices in zip(feature_subsets, local_features, strict=True)
                ]
            )
        )
    categories = _read_categories(estimator, "categorical")
    if any(
        getattr(tree_estimator, "is_categorical_", None) is not None for tree_estimator in tree_estimators
    ):
        if feature_subsets is not None:
            raise ModelError("Bagged trees with categorical_features are not supported. Use a random forest.")
        nodes = _add_category_sets(nodes, tree_estimators, max(map(len, categories.values())))
    node_values = nodes.value
    if is_classifier(estimator):
        value_sums = node_values.sum(axis=1, keepdims=True)
        node_values = (node_values[:, 1:] if node_values.shape[1] == 2 else node_values) / np.where(
            value_sums > 0, value_sums, 1
        )
    nodes = nodes._replace(value=node_values / len(tree_estimators))
    ensembles = build_ensembles(nodes, np.zeros(node_values.shape[1]), estimator.n_features_in_)
    task: Task = "count" if getattr(estimator, "criterion", None) == "poisson" else "regression"
    allows_missing = get_tags(estimator).input_tags.allow_nan
    model_fields = read_model_fields(
        estimator, len(ensembles), task, allows_missing=allows_missing, unknown_as_missing=True
    )
    return TreeModel(ensembles=ensembles, categories=categories, **model_fields)


def _read_categories(estimator: Any, step_name: str) -> dict[str, tuple[Any, ...]]:
    """Return the categories by feature from the encoder `step_name` of the estimator's preprocessor."""
    if getattr(estimator, "is_categorical_", None) is None:
        return {}
    features, _ = get_feature_names(estimator)
    category_lists = get_encoder_categories(estimator._preprocessor.named_transformers_[step_name])
    return {
        features[j]: categories
        for j, categories in zip(np.flatnonzero(estimator.is_categorical_), category_lists, strict=True)
    }


def _add_category_sets(nodes: RawNodes, tree_estimators: Sequence[Any], n_categories: int) -> RawNodes:
    """Add category sets to `nodes`. Since scikit-learn 1.10 a split uses a bitset or (extra trees) a hash."""
    split_kinds = np.concatenate([tree_estimator.tree_.split_kind for tree_estimator in tree_estimators])
    categorical_mask = np.isin(split_kinds, (_BITSET_SPLIT, _HASH_SPLIT))
    bitset_words = np.concatenate(
        [tree_estimator.tree_._left_cat_bitset for tree_estimator in tree_estimators]
    )[categorical_mask]
    category_sets = build_category_sets(len(bitset_words), np.empty(0, int), np.empty(0, int), n_categories)
    hash_mask = split_kinds[categorical_mask] == _HASH_SPLIT
    for code in range(n_categories):
        hash_values = bitset_words[:, 0] ^ np.uint32(code)
        for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1)):  # The lowbias32 hash.
            hash_values = (hash_values ^ (hash_values >> shift)) * np.uint32(factor)
        category_sets[:, code] = (
            np.where(hash_mask, hash_values, bitset_words[:, code % 256 // 32] >> code % 32) & 1
        )
    return nodes._replace(
        category_set=np.where(categorical_mask, np.cumsum(categorical_mask) - 1, -1),
        category_sets=category_sets,
    )


def _read_gradient_boosting(estimator: Any) -> TreeModel:
    stages = estimator.estimators_
    nodes_by_output = [_build_nodes(tree_estimators) for tree_estimators in stages.T]
    model_fields = read_model_fields(
        estimator, len(nodes_by_output), allows_missing=get_tags(estimator).input_tags.allow_nan
    )
    base_values = _compute_initial_margin(estimator)
    ensembles: tuple[Ensemble, ...] = ()
    for output, output_nodes in enumerate(nodes_by_output):
        scaled_nodes = output_nodes._replace(value=output_nodes.value * estimator.learning_rate)
        ensembles += build_ensembles(scaled_nodes, base_values[output : output + 1], estimator.n_features_in_)
    link_scale = 2.0 if estimator.loss == "exponential" else 1.0
    return TreeModel(
        ensembles=ensembles,
        link=_infer_link(estimator, len(nodes_by_output)),
        link_scale=link_scale,
        **model_fields,
    )


def _compute_initial_margin(estimator: Any) -> FloatArray:
    return estimator._raw_predict_init(np.zeros((1, estimator.n_features_in_), np.float32))[0]


def _infer_link(estimator: Any, n_outputs: int) -> Link:
    if is_classifier(estimator):
        return "logit" if n_outputs == 1 else "softmax"
    return "log" if type(estimator._loss.link).__name__ == "LogLink" else "identity"


def _build_nodes(tree_estimators: Sequence[Any]) -> RawNodes:
    trees = [tree_estimator.tree_ for tree_estimator in tree_estimators]
    # The node arrays are views of length `node_count`, even if that exceeds the allocated `capacity`.
    require_valid_model(
        all(0 < fitted_tree.node_count <= fitted_tree.capacity for fitted_tree in trees),
        "node_count is outside 1..capacity",
    )
    check_ensemble_size(len(trees), sum(fitted_tree.node_count for fitted_tree in trees))
    if any(min(fitted_tree.n_outputs, fitted_tree.max_n_classes) > 1 for fitted_tree in trees):
        raise ModelError("Multi-output classifiers are not supported. Fit one model per outcome.")

    def concatenate_attribute(name: str) -> Any:
        return np.concatenate([getattr(fitted_tree, name) for fitted_tree in trees])

    node_values = concatenate_attribute("value")
    return RawNodes(
        tree_sizes=np.array([fitted_tree.node_count for fitted_tree in trees]),
        left=concatenate_attribute("children_left"),
        right=concatenate_attribute("children_right"),
        feature=concatenate_attribute("feature"),
        threshold=convert_float32_le_threshold(concatenate_attribute("threshold")),
        missing_left=concatenate_attribute("missing_go_to_left"),
        value=node_values.reshape(len(node_values), -1),
        cover=concatenate_attribute("weighted_n_node_samples"),
    )


def _read_hist_boosting(estimator: Any) -> TreeModel:
    n_outputs = estimator.n_trees_per_iteration_
    task: Task = "count" if estimator.loss == "poisson" else "regression"
    model_fields = read_model_fields(estimator, n_outputs, task, allows_missing=True, unknown_as_missing=True)
    columns, categories = np.arange(estimator.n_features_in_), _read_categories(estimator, "encoder")
    if categories:
        # The preprocessor moves the categorical columns to the front.
        categorical_features = np.flatnonzero(estimator.is_categorical_)
        columns = np.concatenate([categorical_features, np.delete(columns, categorical_features)])
    base_values = np.ravel(estimator._baseline_prediction)
    ensembles: tuple[Ensemble, ...] = ()
    for output in range(n_outputs):
        nodes = _build_hist_nodes([stage[output] for stage in estimator._predictors])
        require_valid_model((nodes.feature >= 0).all(), "a split has a negative feature_idx")
        nodes = nodes._replace(feature=columns[nodes.feature])
        ensembles += build_ensembles(nodes, base_values[output : output + 1], len(columns))
    return TreeModel(
        ensembles=ensembles, link=_infer_link(estimator, n_outputs), categories=categories, **model_fields
    )


def _build_hist_nodes(trees: Sequence[Any]) -> RawNodes:
    records = np.concatenate([fitted_tree.nodes for fitted_tree in trees])
    node_counts = np.array([len(fitted_tree.nodes) for fitted_tree in trees])
    n_sets = np.array([len(fitted_tree.raw_left_cat_bitsets) for fitted_tree in trees])
    bitset_words = np.concatenate([fitted_tree.raw_left_cat_bitsets for fitted_tree in trees])
    categorical_mask = (records["is_categorical"] != 0) & (records["is_leaf"] == 0)
    local_set_indices = records["bitset_idx"].astype(np.int64)
    require_valid_model(
        (local_set_indices < np.repeat(n_sets, node_counts))[categorical_mask].all(),
        "a split's bitset_idx is out of range",
    )
    return RawNodes(
        tree_sizes=node_counts,
        left=np.where(records["is_leaf"], -1, records["left"].astype(np.int64)),
        right=records["right"].astype(np.int64),
        feature=records["feature_idx"],
        threshold=convert_le_threshold(records["num_threshold"]),
        missing_left=records["missing_go_to_left"],
        value=records["value"],
        cover=records["count"],
        category_set=np.where(
            categorical_mask, local_set_indices + np.repeat(np.cumsum(n_sets) - n_sets, node_counts), -1
        ),
        category_sets=unpack_category_sets(
            bitset_words.ravel(), np.full(len(bitset_words), bitset_words.shape[1])
        ),
    )
