"""Reads LightGBM's text model."""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from shapward.array_types import BoolArray, FloatArray, IntArray
from shapward.errors import ModelError
from shapward.models.base import Link, Task, TreeModel
from shapward.models.booster_settings import BoosterSettings
from shapward.models.formats.offset_evidence import has_lightgbm_offset_evidence
from shapward.models.formats.thresholds import convert_le_threshold
from shapward.models.limits import check_shape
from shapward.models.schema.category_assignment import find_assignments
from shapward.models.schema.encoding import LIGHTGBM_ZERO_THRESHOLD, InputSchema
from shapward.trees.ensemble import (
    RawNodes,
    build_ensembles,
    check_ensemble_size,
    count_categories,
    require_valid_model,
    unpack_category_sets,
)

Section = dict[str, str]

_OBJECTIVES: dict[str, tuple[Task, Link]] = {
    "binary": ("binary", "logit"),
    "cross_entropy": ("binary", "logit"),
    "cross_entropy_lambda": ("unknown", "softplus"),
    "custom": ("unknown", "identity"),
    "fair": ("regression", "identity"),
    "gamma": ("regression", "log"),
    "huber": ("regression", "identity"),
    "lambdarank": ("ranking", "identity"),
    "mape": ("regression", "identity"),
    "multiclass": ("multiclass", "softmax"),
    "multiclassova": ("multiclass", "logit"),
    "poisson": ("count", "log"),
    "quantile": ("regression", "identity"),
    "rank_xendcg": ("ranking", "identity"),
    "regression": ("regression", "identity"),
    "regression_l1": ("regression", "identity"),
    "tweedie": ("regression", "log"),
}
# Bits 0 and 1 of a split's `decision_type` are these flags. Bits 2 and 3 are the missing type.
_CATEGORICAL_BIT, _DEFAULT_LEFT_BIT = 1, 2
_MISSING_TYPE_NONE, _MISSING_TYPE_ZERO, _MISSING_TYPE_NAN = range(3)
_MAX_ASSIGNMENT_SIZE = 25_000_000


def read_lightgbm(text: str) -> TreeModel:
    body, end_marker, footer = text.partition("\nend of trees")
    require_valid_model(end_marker, "the 'end of trees' marker is absent")
    header, *trees = (_parse_section(block) for block in body.split("\nTree="))
    feature_names = header["feature_names"].split(" ")
    n_outputs = int(header["num_tree_per_iteration"])
    check_shape(len(feature_names), n_outputs)
    require_valid_model(
        len(feature_names) == int(header["max_feature_idx"]) + 1,
        "feature_names does not match max_feature_idx",
    )
    declared_tree_count = len(header["tree_sizes"].split()) if "tree_sizes" in header else len(trees)
    require_valid_model(
        len(trees) == declared_tree_count and declared_tree_count % n_outputs == 0,
        f"the tree count {len(trees)} does not match tree_sizes or num_tree_per_iteration",
    )
    if any(tree.get("is_linear", "0") != "0" for tree in trees):
        raise ModelError(
            "LightGBM's linear trees are not supported. In Python, explain the model as a function: "
            "shapward.load_model(lambda table: booster.predict(table, raw_score=True))."
        )
    check_ensemble_size(len(trees), sum(2 * int(tree["num_leaves"]) - 1 for tree in trees))

    objective, *objective_parameters = header.get("objective", "custom").split()
    if objective not in _OBJECTIVES:
        raise ModelError(f"LightGBM's objective {objective!r} is not supported: its link is unknown.")
    task, link = _OBJECTIVES[objective]
    sigmoid_scale = next(
        (float(parameter[8:]) for parameter in objective_parameters if parameter.startswith("sigmoid:")), 1.0
    )
    require_valid_model(
        0 < sigmoid_scale < np.inf, f"sigmoid must be positive and finite, got {sigmoid_scale}"
    )
    is_averaged = "average_output" in header
    tree_weight = n_outputs / max(len(trees), 1) if is_averaged else 1.0
    ensembles = tuple(
        build_ensembles(_build_nodes(trees[output::n_outputs], tree_weight), np.zeros(1), len(feature_names))[
            0
        ]
        for output in range(n_outputs)
    )

    # An entry is a range for a numeric feature, "none" for an unused one, and codes for a categorical one.
    feature_infos = header["feature_infos"].split(" ")
    require_valid_model(
        len(feature_infos) == len(feature_names), "feature_infos and feature_names differ in length"
    )
    declared_code_counts = {
        j: max(map(int, feature_info.split(":"))) + 1
        for j, feature_info in enumerate(feature_infos)
        if feature_info[0] not in "[n"
    }
    code_counts = count_categories(ensembles, declared_code_counts)
    categorical_features = _find_categorical_features(footer, [j for j, _ in code_counts])
    category_lists = _read_pandas_categories(footer)
    candidates = _find_category_candidates(feature_infos) if category_lists else ()
    assignment, is_certain = _assign_category_lists(category_lists, candidates, categorical_features)
    return TreeModel(
        features=tuple(feature_names),
        objective=objective,
        task=task,
        link="sqrt" if "sqrt" in objective_parameters else link,
        link_scale=sigmoid_scale,
        n_outputs=n_outputs,
        classes=_read_class_labels(header, n_outputs),
        ensembles=ensembles,
        categories={feature_names[j]: categories for j, categories in assignment.items()},
        booster_settings=BoosterSettings(
            unrecorded=frozenset({"offset"}),
            has_offset_evidence=has_lightgbm_offset_evidence(objective, trees, footer),
        ),
        notes=("The margin is the mean of the trees; LightGBM's raw score is their sum.",) * is_averaged,
        input_schema=InputSchema(
            has_feature_names=feature_names != [f"Column_{j}" for j in range(len(feature_names))],
            zero_as_missing_features=_find_zero_as_missing_features(trees),
            unknown_as_missing=True,
            code_counts=tuple(item for item in code_counts if not (is_certain and item[0] in assignment)),
            unassigned_categories=() if is_certain else category_lists,
            category_candidates=candidates,
            provisional_features=() if is_certain else tuple(assignment),
        ),
    )


def add_class_labels(text: str, classes: Sequence[Any]) -> str:
    """Return `text` with a `class_labels` header line, because LightGBM does not save `classes`."""
    return text.replace("\n", f"\nclass_labels={json.dumps(classes)}\n", 1) if classes else text


def _read_class_labels(header: Section, n_outputs: int) -> tuple[Any, ...] | None:
    classes = tuple(json.loads(header.get("class_labels", "[]")))
    has_scalar_labels = all(isinstance(label, str | int | float) for label in classes)
    require_valid_model(
        has_scalar_labels and len(set(classes)) in (0, max(n_outputs, 2)),
        f"class_labels must contain {max(n_outputs, 2)} distinct scalars",
    )
    return classes or None


def _parse_section(block: str) -> Section:
    return dict(line.rstrip("\r").partition("=")[::2] for line in block.split("\n"))


def _concatenate_field(trees: Sequence[Section], key: str, expected_counts: IntArray, dtype: type) -> Any:
    """Concatenate the field `key` of all `trees`. Tree t must have `expected_counts[t]` values in it."""
    field_texts = [
        tree[key].strip()
        for tree, expected_count in zip(trees, expected_counts, strict=True)
        if expected_count
    ]
    actual_counts = [field_text.count(" ") + 1 for field_text in field_texts]
    require_valid_model(
        actual_counts == expected_counts[expected_counts != 0].tolist(),
        f"the array {key} has an unexpected length",
    )
    return (
        np.loadtxt([" ".join(field_texts)], dtype, comments=None, ndmin=1)
        if field_texts
        else np.empty(0, dtype)
    )


def _count_splits(trees: Sequence[Section]) -> IntArray:
    return np.array([int(tree["num_leaves"]) - 1 for tree in trees], np.int64)


def _build_nodes(trees: Sequence[Section], tree_weight: float) -> RawNodes:
    """Build `RawNodes` with each tree's splits before its leaves. The file encodes leaf i as child ~i."""
    n_splits = _count_splits(trees)
    require_valid_model((n_splits >= 0).all(), "a tree has num_leaves < 1")
    leaf_values = _concatenate_field(trees, "leaf_value", n_splits + 1, np.float64)
    node_counts = 2 * n_splits + 1
    split_mask = np.repeat(
        np.tile([True, False], len(trees)), np.column_stack([n_splits, n_splits + 1]).ravel()
    )

    def read_split_field(key: str, dtype: type) -> Any:
        return _concatenate_field(trees, key, n_splits, dtype)

    def merge_node_values(split_entries: Any, leaf_entries: Any) -> Any:
        node_entries = np.empty(len(split_mask), np.result_type(split_entries, leaf_entries))
        node_entries[split_mask], node_entries[~split_mask] = split_entries, leaf_entries
        return node_entries

    def read_child_indices(key: str) -> IntArray:
        child_indices, leaf_offsets = read_split_field(key, np.int32), np.repeat(n_splits, n_splits)
        require_valid_model((child_indices < leaf_offsets).all(), f"an index in {key} is out of range")
        return merge_node_values(
            np.where(child_indices < 0, leaf_offsets + ~child_indices, child_indices), -1
        )

    decision_types, threshold = (
        read_split_field("decision_type", np.int32),
        read_split_field("threshold", np.float64),
    )
    categorical_mask = decision_types & _CATEGORICAL_BIT != 0
    # With missing type "none", NaN is compared as zero. A categorical split sends NaN to the right.
    missing_left = np.where(
        decision_types >> 2 == _MISSING_TYPE_NONE, threshold >= 0, decision_types & _DEFAULT_LEFT_BIT != 0
    )
    category_set_indices, category_sets = _read_category_sets(trees, n_splits, threshold, categorical_mask)
    # Old versions write no `leaf_count` for a tree that is a single leaf.
    trees_with_leaf_counts = [
        tree if split_count else {"leaf_count": "1"}
        for tree, split_count in zip(trees, n_splits, strict=True)
    ]
    leaf_counts = _concatenate_field(trees_with_leaf_counts, "leaf_count", n_splits + 1, np.float64)
    return RawNodes(
        tree_sizes=node_counts,
        left=read_child_indices("left_child"),
        right=read_child_indices("right_child"),
        feature=merge_node_values(read_split_field("split_feature", np.int32), 0),
        threshold=merge_node_values(_convert_thresholds(threshold), 0.0),
        missing_left=merge_node_values(missing_left & ~categorical_mask, False),
        value=merge_node_values(0.0, leaf_values * tree_weight),
        cover=merge_node_values(read_split_field("internal_count", np.float64), leaf_counts),
        category_set=merge_node_values(category_set_indices, -1),
        category_sets=category_sets,
    )


def _convert_thresholds(threshold: FloatArray) -> FloatArray:
    """Convert `threshold` from `<=` to `<`. LightGBM treats |value| <= LIGHTGBM_ZERO_THRESHOLD as zero."""
    near_zero_threshold = np.where(
        threshold < 0, -LIGHTGBM_ZERO_THRESHOLD, convert_le_threshold(np.array(LIGHTGBM_ZERO_THRESHOLD))
    )
    return np.where(
        np.abs(threshold) <= LIGHTGBM_ZERO_THRESHOLD, near_zero_threshold, convert_le_threshold(threshold)
    )


def _read_category_sets(
    trees: Sequence[Section], n_splits: IntArray, threshold: FloatArray, categorical_mask: BoolArray
) -> tuple[IntArray, BoolArray]:
    """Return each split's category set index (-1 if numeric) and the membership table of the sets.

    The `threshold` of a categorical split is the index of a bitset within its tree.
    """
    n_sets = np.array([int(tree["num_cat"]) for tree in trees], np.int64)
    boundaries = _concatenate_field(trees, "cat_boundaries", n_sets + (n_sets != 0), np.int32)
    last_boundary_indices = np.cumsum(n_sets[n_sets != 0] + 1) - 1
    n_words = np.zeros_like(n_sets)
    n_words[n_sets != 0] = boundaries[last_boundary_indices]
    bitset_words = _concatenate_field(trees, "cat_threshold", n_words, np.uint32)
    bitset_lengths = np.delete(np.diff(boundaries, append=0), last_boundary_indices)
    require_valid_model(
        (bitset_lengths >= 0).all() and bitset_lengths.sum() == len(bitset_words),
        "cat_boundaries has overlapping ranges",
    )
    local_set_indices = np.where(categorical_mask, threshold, 0)
    require_valid_model(
        ((local_set_indices >= 0) & (local_set_indices < np.repeat(n_sets, n_splits)))[
            categorical_mask
        ].all(),
        "a categorical split's threshold is outside the range of num_cat",
    )
    set_offsets = np.repeat(np.cumsum(n_sets) - n_sets, n_splits)
    return np.where(
        categorical_mask, set_offsets + local_set_indices.astype(np.int64), -1
    ), unpack_category_sets(bitset_words, bitset_lengths)


def _find_zero_as_missing_features(trees: Sequence[Section]) -> tuple[int, ...]:
    """Return the indices of the features for which zero is missing.

    Their other splits compare NaN as zero, so replacing zero by NaN is valid for every split.
    """
    n_splits = _count_splits(trees)
    split_features, decision_types = (
        _concatenate_field(trees, key, n_splits, np.int32) for key in ("split_feature", "decision_type")
    )
    numeric_mask = decision_types & _CATEGORICAL_BIT == 0
    zero_missing_features, nan_missing_features = (
        np.unique(split_features[numeric_mask & (decision_types >> 2 == missing_type)])
        for missing_type in (_MISSING_TYPE_ZERO, _MISSING_TYPE_NAN)
    )
    if len(np.intersect1d(zero_missing_features, nan_missing_features)):
        raise ModelError(
            "The trees differ in whether zero is a missing value. Train with one zero_as_missing setting."
        )
    return tuple(zero_missing_features.tolist())


def _find_categorical_features(footer: str, used_features: list[int]) -> list[int]:
    """Return `used_features` and the declared `categorical_feature` indices, which may be constant."""
    declaration_match = re.search(r"^\[categorical_feature: ([0-9,]+)\]", footer, re.MULTILINE)
    return (
        sorted({*used_features, *map(int, declaration_match[1].split(","))})
        if declaration_match
        else used_features
    )


def _find_category_candidates(feature_infos: Sequence[str]) -> tuple[tuple[int, int], ...]:
    """Return (index, largest value) for the features whose training values may have been category codes."""
    candidates = []
    for j, feature_info in enumerate(feature_infos):
        values = [-1.0] if feature_info == "none" else list(map(float, feature_info.strip("[]").split(":")))
        if all(value.is_integer() for value in values) and (feature_info[0] != "[" or min(values) >= 0):
            candidates.append((j, int(max(values))))
    return tuple(candidates)


def _assign_category_lists(
    category_lists: Sequence[tuple[Any, ...]],
    candidates: Sequence[tuple[int, int]],
    categorical_features: Sequence[int],
) -> tuple[dict[int, tuple[Any, ...]], bool]:
    """Return the categories by feature index, and whether the file permits no other assignment.

    An ordered pandas category has a list but is split as a number, and an integer `categorical_feature` has
    no list. So the lists need not belong to `categorical_features`, even if they are equally many.
    """
    if not category_lists:
        return {}, True
    require_valid_model(
        len(category_lists) * len(candidates) <= _MAX_ASSIGNMENT_SIZE, "pandas_categorical has too many lists"
    )
    max_codes = np.array([max_code for _, max_code in candidates], float)
    list_lengths = np.array([len(categories) for categories in category_lists])
    assignments = find_assignments(np.where(max_codes < list_lengths[:, None], 0, np.inf))
    if assignments and assignments[0] == assignments[1]:
        return dict(zip((candidates[i][0] for i in assignments[0]), category_lists, strict=True)), True
    if len(category_lists) == len(categorical_features):
        return dict(zip(categorical_features, category_lists, strict=True)), False
    return {}, False


def _read_pandas_categories(footer: str) -> tuple[tuple[Any, ...], ...]:
    """Return the categories of each pandas categorical training column, ordered or not, in column order."""
    _, marker, line = footer.rpartition("\npandas_categorical:")
    return tuple(map(tuple, json.loads(line) or ())) if marker else ()
