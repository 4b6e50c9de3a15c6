"""Reads an XGBoost model from its parsed JSON or UBJSON document."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any

import numpy as np
from scipy.special import logit

from shapward.array_types import BoolArray, FloatArray, IntArray
from shapward.errors import ModelError, format_names
from shapward.models.base import LinearModel, Link, Model, Task, TreeModel
from shapward.models.booster_settings import BoosterSettings, UnrecordedSetting
from shapward.models.formats.offset_evidence import has_xgboost_offset_evidence
from shapward.models.formats.thresholds import convert_float32_lt_threshold
from shapward.models.formats.xgboost_library import create_file_predictor
from shapward.models.formats.xgboost_nodes import concatenate_node_field
from shapward.models.limits import check_shape
from shapward.models.schema.column_matching import make_placeholder_names
from shapward.models.schema.encoding import REPLACEMENT_CHARACTER, InputSchema
from shapward.models.training_metadata import (
    METADATA_ATTRIBUTE,
    METADATA_FORMAT_VERSION,
    TRAINED_INPUT_SCHEMA,
    TrainingMetadata,
)
from shapward.trees.ensemble import (
    Ensemble,
    RawNodes,
    build_category_sets,
    build_ensembles,
    check_ensemble_size,
    count_categories,
    require_valid_model,
)

Document = dict[str, Any]

_OBJECTIVES: dict[str, tuple[Task, Link]] = {
    "binary:hinge": ("unknown", "identity"),
    "binary:logistic": ("binary", "logit"),
    "binary:logitraw": ("binary", "logit"),
    "count:poisson": ("count", "log"),
    "multi:softmax": ("multiclass", "softmax"),
    "multi:softprob": ("multiclass", "softmax"),
    "rank:map": ("ranking", "identity"),
    "rank:ndcg": ("ranking", "identity"),
    "rank:pairwise": ("ranking", "identity"),
    "reg:absoluteerror": ("regression", "identity"),
    "reg:expectileerror": ("regression", "identity"),
    "reg:gamma": ("regression", "log"),
    "reg:linear": ("regression", "identity"),
    "reg:logistic": ("binary", "logit"),
    "reg:normal": ("unknown", "identity"),
    "reg:pseudohubererror": ("regression", "identity"),
    "reg:quantileerror": ("regression", "identity"),
    "reg:squarederror": ("regression", "identity"),
    "reg:squaredlogerror": ("regression", "identity"),
    "reg:tweedie": ("regression", "log"),
    "survival:aft": ("survival", "log"),
    "survival:cox": ("survival", "log"),
}


_INDICATOR_THRESHOLD = 2.00001
"""Where XGBoost separates present from missing values in a feature whose maximum is 1."""
_UNSIGNED_DTYPES = {12: np.uint16, 14: np.uint32}
"""By XGBoost's array type. UBJSON has no such types, so it stores these categories as signed integers."""


def read_xgboost(document: Document) -> Model:
    """Convert `document`, a parsed file, to a `Model` that the XGBoost library verifies."""
    model = parse_xgboost_document(document)
    return replace(model, native_predictor=create_file_predictor(document, model))


def parse_xgboost_document(document: Document) -> Model:
    learner = document["learner"]
    model_parameters, booster = learner["learner_model_param"], learner["gradient_booster"]
    objective = learner["objective"]["name"]
    if objective not in _OBJECTIVES:
        raise ModelError(f"XGBoost's objective {objective!r} is not supported: its link is unknown.")
    task, link = _OBJECTIVES[objective]
    n_features = int(model_parameters["num_feature"])
    n_outputs = max(int(model_parameters["num_class"]), int(model_parameters.get("num_target", 1)), 1)
    check_shape(n_features, n_outputs)
    if objective == "reg:expectileerror" and n_outputs > 1:
        raise ModelError("A model of several expectiles is not a sum of trees. Train one for each expectile.")
    if objective == "reg:quantileerror" and n_outputs > 1 and list(document["version"]) >= [3, 4]:
        link = "sort"
    feature_names = learner.get("feature_names")
    features = tuple(feature_names) if feature_names else make_placeholder_names(n_features)
    require_valid_model(
        len(features) == n_features, f"feature_names has {len(features)} entries, expected {n_features}"
    )
    base_margins = _parse_base_margins(model_parameters["base_score"], objective, n_outputs)
    attributes = learner.get("attributes", {})
    # Only XGBoost 1.7 saves the sentinel, and only from its scikit-learn wrapper.
    wrapper_parameters = json.loads(attributes.get("scikit_learn", "{}"))
    sentinel = float(np.float64(wrapper_parameters.get("missing")))
    unrecorded: frozenset[UnrecordedSetting] = frozenset({"sentinel", "sparse", "offset"})
    booster_settings = BoosterSettings(
        unrecorded=unrecorded - {"sentinel"} if "missing" in wrapper_parameters else unrecorded,
        sparse_as_missing=True,
        has_offset_evidence=has_xgboost_offset_evidence(
            document, booster.get("gbtree", booster)["model"].get("trees", ())
        ),
        replaced_intercept=float(base_margins[0]),
    )
    input_schema = InputSchema(
        has_feature_names=bool(feature_names), missing_sentinel=None if np.isnan(sentinel) else sentinel
    )
    model_fields: dict[str, Any] = {
        "features": features,
        "objective": objective,
        "task": task,
        "link": link,
        "n_outputs": n_outputs,
        "booster_settings": booster_settings,
    }

    if booster["name"] == "gblinear":
        weights = np.asarray(booster["model"]["weights"], np.float32).reshape(n_features + 1, n_outputs)
        # The linear booster adds the first intercept to every output.
        slopes, intercepts = weights[:-1].astype(np.float64), weights[-1] + base_margins[0]
        return LinearModel(
            slopes=slopes,
            intercepts=intercepts,
            input_schema=replace(input_schema, allows_missing=False, missing_as_zero=True),
            **model_fields,
        )

    booster_model = booster.get("gbtree", booster)["model"]
    used_tree_count, notes = _count_used_trees(booster_model, attributes, n_outputs)
    if link == "sort":
        notes += ("XGBoost sorts the quantiles of each row in the response, and not in the margin.",)
    weights = booster.get("weight_drop", booster_model.get("weight_drop", []))
    ensembles = _read_ensembles(
        booster_model, used_tree_count, np.asarray(weights, np.float32), base_margins, n_features
    )
    thresholds = np.concatenate([trees.threshold[trees.feature >= 0] for trees in ensembles])
    if len(thresholds) and np.allclose(thresholds, _INDICATOR_THRESHOLD, rtol=1e-6):
        model_fields["booster_settings"] = replace(booster_settings, has_only_indicator_splits=True)
    category_lists = [
        _read_category_names(entry, list(document["version"]))
        for entry in booster_model.get("cats", {}).get("enc", [])
    ]
    categories = {
        features[j]: feature_categories
        for j, feature_categories in enumerate(category_lists)
        if feature_categories
    }
    declared_code_counts = {
        j: 0 for j, feature_type in enumerate(learner.get("feature_types", [])) if feature_type == "c"
    }
    code_counts = count_categories(ensembles, declared_code_counts)
    input_schema = replace(
        input_schema,
        code_counts=tuple((j, code_count) for j, code_count in code_counts if features[j] not in categories),
        has_ambiguous_codes="cats" not in booster_model,
    )
    model = TreeModel(
        ensembles=ensembles, categories=categories, notes=notes, input_schema=input_schema, **model_fields
    )
    return (
        _apply_training_metadata(model, attributes[METADATA_ATTRIBUTE])
        if METADATA_ATTRIBUTE in attributes
        else model
    )


def _parse_base_margins(base_score: str, objective: str, n_outputs: int) -> FloatArray:
    """Convert `base_score` to margins. It is a response for log and logit links, except with logitraw."""
    scores = np.array(base_score.strip("[]").split(","), np.float32).astype(np.float64)
    link = _OBJECTIVES[objective][1]
    if link == "log":
        scores = np.log(scores)
    elif link == "logit" and objective != "binary:logitraw":
        scores = logit(scores)
    return np.broadcast_to(scores, n_outputs)


def _count_used_trees(
    booster_model: Document, attributes: Document, n_outputs: int
) -> tuple[int, tuple[str, ...]]:
    """Return the number of trees up to `best_iteration`, and a note if later trees are excluded."""
    n_trees = len(booster_model["trees"])
    if "best_iteration" not in attributes:
        return n_trees, ()
    trees_per_round = n_outputs * int(booster_model["gbtree_model_param"].get("num_parallel_tree", 1))
    round_offsets = booster_model.get("iteration_indptr", range(0, n_trees + 1, trees_per_round))
    best_round_count, total_round_count = int(attributes["best_iteration"]) + 1, len(round_offsets) - 1
    require_valid_model(best_round_count > 0, f"best_iteration is negative ({best_round_count - 1})")
    if best_round_count >= total_round_count:
        return n_trees, ()
    return int(round_offsets[best_round_count]), (
        f"The model stopped early: its best {best_round_count} of {total_round_count} rounds are used.",
    )


def _read_ensembles(
    booster_model: Document,
    used_tree_count: int,
    weights: FloatArray,
    base_margins: FloatArray,
    n_features: int,
) -> tuple[Ensemble, ...]:
    trees = booster_model["trees"]
    check_ensemble_size(len(trees), sum(len(tree["left_children"]) for tree in trees))
    tree_outputs = np.asarray(booster_model["tree_info"], np.int64)
    weights = weights if len(weights) else np.ones(len(trees))
    require_valid_model(
        len(tree_outputs) == len(weights) == len(trees) >= used_tree_count >= 0,
        "tree_info, weight_drop or iteration_indptr does not match the tree count",
    )
    require_valid_model(
        ((tree_outputs >= 0) & (tree_outputs < len(base_margins))).all(),
        "an output index in tree_info is out of range",
    )
    if trees and int(trees[0]["tree_param"].get("size_leaf_vector", 1)) > 1:
        check_ensemble_size(
            used_tree_count,
            sum(len(tree["left_children"]) for tree in trees[:used_tree_count]) * len(base_margins),
        )
        return build_ensembles(
            _build_nodes(trees[:used_tree_count], weights[:used_tree_count], len(base_margins)),
            base_margins,
            n_features,
        )
    ensembles: tuple[Ensemble, ...] = ()
    for output in range(len(base_margins)):
        tree_indices = np.flatnonzero(tree_outputs[:used_tree_count] == output)
        nodes = _build_nodes([trees[tree_index] for tree_index in tree_indices], weights[tree_indices], 1)
        ensembles += build_ensembles(nodes, base_margins[output : output + 1], n_features)
    return ensembles


def _build_nodes(trees: list[Document], weights: FloatArray, n_outputs: int) -> RawNodes:
    node_counts = np.array([len(tree["left_children"]) for tree in trees], np.int64)

    def concatenate_field(key: str, dtype: type) -> Any:
        return concatenate_node_field(trees, key, dtype, node_counts)

    left_children, right_children = (
        concatenate_field("left_children", np.int64),
        concatenate_field("right_children", np.int64),
    )
    split_conditions = concatenate_field("split_conditions", np.float32)
    node_values = (
        split_conditions[:, None]
        if n_outputs == 1
        else np.concatenate([_read_vector_leaves(tree, n_outputs) for tree in trees])
    )
    has_cover = all("sum_hessian" in tree for tree in trees)
    category_set_indices, category_sets = _read_category_sets(trees, node_counts)
    # XGBoost sends the categories in a set to the right child and `RawNodes` to the left, so swap them.
    swap_mask = (category_set_indices >= 0) & (left_children != -1)
    return RawNodes(
        tree_sizes=node_counts,
        left=np.where(swap_mask, right_children, left_children),
        right=np.where(swap_mask, left_children, right_children),
        feature=concatenate_field("split_indices", np.int64),
        threshold=convert_float32_lt_threshold(split_conditions),
        missing_left=concatenate_field("default_left", bool) ^ swap_mask,
        value=node_values * np.repeat(weights.astype(np.float64), node_counts)[:, None],
        cover=concatenate_field("sum_hessian", np.float32) if has_cover else np.zeros(len(left_children)),
        category_set=category_set_indices,
        category_sets=category_sets,
    )


def _read_vector_leaves(tree: Document, n_outputs: int) -> FloatArray:
    """Return node values (n_nodes, n_outputs). Since XGBoost 3.2, `right_children` indexes `leaf_weights`."""
    if "leaf_weights" not in tree:
        return np.asarray(tree["base_weights"], np.float32).reshape(len(tree["left_children"]), n_outputs)
    leaf_mask = np.asarray(tree["left_children"]) == -1
    weight_rows = np.asarray(tree["right_children"])[leaf_mask]
    require_valid_model((weight_rows >= 0).all(), "a leaf has a negative index into leaf_weights")
    node_values = np.zeros((len(leaf_mask), n_outputs), np.float32)
    node_values[leaf_mask] = np.asarray(tree["leaf_weights"], np.float32).reshape(-1, n_outputs)[weight_rows]
    return node_values


def _read_category_sets(trees: list[Document], node_counts: IntArray) -> tuple[IntArray, BoolArray]:
    category_set_indices = np.full(node_counts.sum(), -1)
    codes_by_set: list[Sequence[int]] = []
    for tree, node_offset, node_count in zip(
        trees, np.cumsum(node_counts) - node_counts, node_counts, strict=True
    ):
        if not len(tree.get("categories_nodes", ())):
            continue
        require_valid_model(
            sum(map(abs, map(int, tree["categories_sizes"]))) <= len(tree["categories"]),
            "categories_sizes sums to more than the length of categories",
        )
        segments = zip(
            tree["categories_nodes"], tree["categories_segments"], tree["categories_sizes"], strict=True
        )
        for node, segment_start, segment_length in segments:
            require_valid_model(
                0 <= node < node_count
                and 0 <= segment_start <= segment_start + segment_length <= len(tree["categories"]),
                "an entry of categories_nodes or categories_segments is out of range",
            )
            category_set_indices[node_offset + node] = len(codes_by_set)
            codes_by_set.append(tree["categories"][segment_start : segment_start + segment_length])
    set_indices = np.repeat(np.arange(len(codes_by_set)), [len(codes) for codes in codes_by_set])
    return category_set_indices, build_category_sets(
        len(codes_by_set), set_indices, np.fromiter(chain.from_iterable(codes_by_set), np.int64)
    )


def _read_category_names(entry: Document, version: list[int]) -> tuple[Any, ...]:
    """Return one feature's categories, stored since XGBoost 3.1 as integers or an Arrow string array."""
    values = np.asarray(entry["utf8_bytes" if "utf8_bytes" in entry else "values"], np.int64)
    if "offsets" not in entry:
        return tuple(values.astype(_UNSIGNED_DTYPES.get(entry.get("type", 0), np.int64)).tolist())
    utf8_bytes, offsets = values.astype(np.uint8).tobytes(), [int(offset) for offset in entry["offsets"]]
    require_valid_model(
        offsets == sorted(offsets) and all(0 <= offset <= len(utf8_bytes) for offset in offsets),
        "the offsets of the category names are unsorted or out of range",
    )
    if version >= [3, 4]:
        return tuple(utf8_bytes[start:end].decode() for start, end in pairwise(offsets))
    # Earlier versions use the character count as the byte count, which can truncate the last names.
    characters = utf8_bytes.decode(errors="ignore").ljust(len(utf8_bytes), REPLACEMENT_CHARACTER)
    return tuple(characters[start:end] for start, end in pairwise(offsets))


def _apply_training_metadata(model: Model, metadata_json: str) -> Model:
    """Return `model` with the feature names, categories and `TrainingMetadata` from `metadata_json`."""
    training_metadata = TrainingMetadata.model_validate_json(metadata_json)
    if training_metadata.format > METADATA_FORMAT_VERSION:
        raise ModelError(
            f"The model was trained by a newer Shapward (metadata format {training_metadata.format}, "
            f"supported up to {METADATA_FORMAT_VERSION}). Upgrade to read it."
        )
    n_features, confounder_step = len(model.features), training_metadata.confounders
    require_valid_model(
        len(set(training_metadata.features)) == len(training_metadata.features) == n_features,
        f"the metadata field 'features' must have {n_features} distinct names",
    )
    require_valid_model(
        set(training_metadata.levels) <= set(training_metadata.features),
        "the metadata field 'levels' has an unknown key",
    )
    require_valid_model(
        not confounder_step or all(len(row) == n_features for row in confounder_step.slopes),
        f"the confounder slopes must have {n_features} columns",
    )
    require_valid_model(
        len(training_metadata.rows) % 4 == len(training_metadata.ids) % 4 == 0,
        "the row or id digests are truncated",
    )
    note = (
        confounder_step
        and f"The features are taken after regressing out {format_names(confounder_step.columns)}."
    )
    return replace(
        model,
        features=tuple(training_metadata.features),
        categories={name: tuple(categories) for name, categories in training_metadata.levels.items()},
        classes=training_metadata.classes,
        input_schema=TRAINED_INPUT_SCHEMA,
        training_metadata=training_metadata,
        booster_settings=None,
        notes=(note,) if note else (),
    )
