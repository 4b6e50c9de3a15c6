"""Rewrites a parsed XGBoost file for the XGBoost library, which verifies the reading.

The library loads UBJSON six times as fast as JSON. It also dereferences indices without a bounds check, so
each index that the reader ignores is either checked or derived here.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from shapward.array_types import IntArray
from shapward.models.formats import ubjson
from shapward.models.formats.xgboost_nodes import concatenate_node_field
from shapward.trees.ensemble import MAX_CATEGORY_CODE

_Tree = Mapping[str, Any]
_NODE_DTYPES = {
    "left_children": ">i4",
    "right_children": ">i4",
    "split_indices": ">i4",
    "split_conditions": ">f4",
    "default_left": "u1",
}
_CATEGORY_DTYPES = {
    "categories": ">i4",
    "categories_nodes": ">i4",
    "categories_segments": ">i8",
    "categories_sizes": ">i8",
}
_ROOT_PARENT = 2**31 - 1


def build_library_file(document: Mapping[str, Any]) -> bytes | None:
    """Return `document` as UBJSON without the training statistics, or None if an index is inconsistent."""
    learner = document["learner"]
    booster, parameters = learner["gradient_booster"], learner["learner_model_param"]
    tree_booster = booster.get("gbtree", booster)
    booster_model = tree_booster["model"]
    try:
        if "trees" in booster_model:
            if not (
                _are_trees_consistent(booster_model, learner)
                and _are_categories_consistent(booster_model.get("cats"), int(parameters["num_feature"]))
            ):
                return None
            trees = list(_encode_trees(booster_model["trees"], parameters["num_feature"]))
            tree_booster = tree_booster | {"model": booster_model | {"trees": trees}}
            booster = booster | {"gbtree": tree_booster} if "gbtree" in booster else tree_booster
        return ubjson.encode_value({**document, "learner": learner | {"gradient_booster": booster}})
    except (LookupError, TypeError, ValueError, OverflowError):
        return None


def _encode_trees(trees: Sequence[_Tree], num_feature: str) -> Iterator[bytes]:
    node_counts = np.array([len(tree["left_children"]) for tree in trees], np.int64)
    tree_starts = np.cumsum(node_counts) - node_counts
    fields = {
        key: concatenate_node_field(trees, key, dtype, node_counts) for key, dtype in _NODE_DTYPES.items()
    }
    fields["parents"] = _compute_parents(fields, tree_starts, node_counts).astype(">i4")
    buffers = [
        (ubjson.encode_key(key) + ubjson.get_array_prefix(values.dtype), values.tobytes(), values.itemsize)
        for key, values in fields.items()
    ]

    @cache
    def encode_parameters(node_count: int, deleted_count: str, leaf_size: str) -> bytes:
        tree_parameters = {
            "num_nodes": str(node_count),
            "num_deleted": deleted_count,
            "num_feature": num_feature,
            "size_leaf_vector": leaf_size,
        }
        unused_keys = ["loss_changes", "sum_hessian", *["base_weights"] * (int(leaf_size) <= 1)]
        return ubjson.encode_members(
            {"tree_param": tree_parameters} | dict.fromkeys(unused_keys, np.zeros(node_count, ">f4"))
        )

    @cache
    def encode_numeric_split_types(node_count: int) -> bytes:
        return _encode_category_splits({}, node_count)

    id_key = ubjson.encode_key("id")
    for tree_index, (tree, start, node_count) in enumerate(
        zip(trees, tree_starts.tolist(), node_counts.tolist(), strict=True)
    ):
        length, leaf_size = ubjson.encode_integer(node_count), tree["tree_param"]["size_leaf_vector"]
        parts = [b"{", id_key, ubjson.encode_integer(tree_index)]
        for prefix, buffer, item_size in buffers:
            parts += prefix, length, buffer[start * item_size : (start + node_count) * item_size]
        parts.append(encode_parameters(node_count, tree["tree_param"].get("num_deleted", "0"), leaf_size))
        if int(leaf_size) > 1:
            weights = {
                key: np.asarray(tree[key], ">f4") for key in ("base_weights", "leaf_weights") if key in tree
            }
            parts.append(ubjson.encode_members(weights))
        has_categories = len(tree.get("categories_nodes", ()))
        parts.append(
            _encode_category_splits(tree, node_count)
            if has_categories
            else encode_numeric_split_types(node_count)
        )
        yield b"".join([*parts, b"}"])


def _compute_parents(
    fields: Mapping[str, IntArray], tree_starts: IntArray, node_counts: IntArray
) -> IntArray:
    """Return each node's parent within its tree. Raise `IndexError` for a child outside the tree."""
    split_nodes = np.flatnonzero(fields["left_children"] != -1)
    starts, sizes = (np.repeat(values, node_counts)[split_nodes] for values in (tree_starts, node_counts))
    parents = np.zeros(node_counts.sum(), np.int64)
    for key in ("left_children", "right_children"):
        children = fields[key][split_nodes]
        if ((children <= 0) | (children >= sizes)).any():
            raise IndexError(key)
        parents[starts + children] = split_nodes - starts
    parents[tree_starts] = _ROOT_PARENT
    return parents


def _encode_category_splits(tree: _Tree, node_count: int) -> bytes:
    """Encode the categorical splits of `tree`. Raise `IndexError` unless they have XGBoost's layout."""
    fields = {key: np.asarray(tree.get(key, ()), dtype) for key, dtype in _CATEGORY_DTYPES.items()}
    codes, nodes, segments, sizes = fields.values()
    split_types = np.zeros(node_count, np.uint8)
    split_types[nodes] = 1
    if not (
        np.array_equal(np.flatnonzero(split_types), nodes)
        and len(sizes) == len(nodes)
        and ((sizes > 0) & (sizes <= len(codes))).all()
        and np.array_equal(np.append(segments, len(codes)), np.append(0, np.cumsum(sizes)))
        and ((codes >= 0) & (codes <= MAX_CATEGORY_CODE)).all()
    ):
        raise IndexError("categories")
    return ubjson.encode_members(fields | {"split_type": split_types})


def _are_trees_consistent(booster_model: Mapping[str, Any], learner: Mapping[str, Any]) -> bool:
    trees, parameters = booster_model["trees"], learner["learner_model_param"]
    round_offsets = np.asarray(booster_model.get("iteration_indptr", [0, len(trees)]))
    leaf_sizes = {int(tree["tree_param"]["size_leaf_vector"]) for tree in trees}
    return bool(
        trees
        and int(booster_model["gbtree_model_param"]["num_trees"]) == len(trees)
        and int(learner.get("attributes", {}).get("best_iteration", 0)) < len(trees)
        and [tree["id"] for tree in trees] == list(range(len(trees)))
        and leaf_sizes
        in ({0}, {1}, {max(int(parameters["num_class"]), int(parameters.get("num_target", 1)))})
        and (round_offsets[0], round_offsets[-1]) == (0, len(trees))
        and (np.diff(round_offsets) > 0).all()
    )


def _are_categories_consistent(container: Mapping[str, Any] | None, n_features: int) -> bool:
    if not container or not container["enc"]:
        return True
    counts = [
        max(len(entry["offsets"]) - 1, 0) if "offsets" in entry else len(entry["values"])
        for entry in container["enc"]
    ]
    segments = np.cumsum([0, *counts])
    return (
        len(counts) == n_features
        and np.array_equal(container["feature_segments"], segments)
        and len(container["sorted_idx"]) == segments[-1]
        and all(
            np.array_equal(np.sort(indices), np.arange(len(indices)))
            for indices in np.split(np.asarray(container["sorted_idx"]), segments[1:-1])
        )
    )
