"""Reads the symmetric and non-symmetric trees of a CatBoost JSON document."""

from itertools import chain
from typing import Any

import numpy as np

from shapward.array_types import FloatArray, IntArray
from shapward.trees.combinations.split_trees import SPLIT_THRESHOLD
from shapward.trees.ensemble import (
    Ensemble,
    RawNodes,
    build_ensembles,
    check_ensemble_size,
    require_valid_model,
)

Tree = dict[str, Any]


def read_ensembles(document: dict[str, Any], n_splits: int) -> tuple[Ensemble, ...]:
    """Return one ensemble per output, whose `feature` is a split index, with the scale and bias applied."""
    is_symmetric = "oblivious_trees" in document
    trees = document["oblivious_trees" if is_symmetric else "trees"]
    require_valid_model(trees, "it has no trees")
    nodes = _read_symmetric_trees(trees) if is_symmetric else _read_nested_trees(trees)
    require_valid_model((nodes.feature[nodes.left >= 0] < n_splits).all(), "a split_index is out of range")
    scale, bias = document.get("scale_and_bias", (1, 0))
    base_margins = np.broadcast_to(np.array(bias or 0, np.float64), nodes.value.shape[1])
    return build_ensembles(nodes._replace(value=nodes.value * scale), base_margins, n_splits)


def _build_nodes(
    tree_sizes: IntArray,
    left: IntArray,
    right: IntArray,
    splits: IntArray,
    values: FloatArray,
    cover: FloatArray,
) -> RawNodes:
    """Build the nodes. `values` has one row per leaf; the other node arrays have one element per node."""
    require_valid_model(values.ndim == 2 and values.size, "a leaf has no value")
    check_ensemble_size(len(tree_sizes), len(left) * values.shape[1])
    node_values = np.zeros((len(left), values.shape[1]))
    node_values[left < 0] = values
    threshold, missing_left = np.full(len(left), SPLIT_THRESHOLD), np.zeros(len(left), bool)
    return RawNodes(tree_sizes, left, right, splits, threshold, missing_left, node_values, cover)


def _read_symmetric_trees(trees: list[Tree]) -> RawNodes:
    """Number the nodes breadth first. Split i sets bit i of the leaf index, so the last is the root."""
    split_lists = [[split["split_index"] for split in reversed(tree["splits"] or ())] for tree in trees]
    leaf_counts = [1 << len(splits) for splits in split_lists]
    check_ensemble_size(len(trees), 2 * sum(leaf_counts) - len(trees))
    n_outputs = len(trees[0]["leaf_values"]) // leaf_counts[0]
    weight_lists = [
        tree.get("leaf_weights") or [0] * leaf_count
        for tree, leaf_count in zip(trees, leaf_counts, strict=True)
    ]
    require_valid_model(
        [len(tree["leaf_values"]) for tree in trees] == [count * n_outputs for count in leaf_counts]
        and list(map(len, weight_lists)) == leaf_counts,
        "leaf_values or leaf_weights does not match the depth of its tree",
    )
    values = np.fromiter(chain.from_iterable(tree["leaf_values"] for tree in trees), np.float64)

    tree_sizes, depths = 2 * np.array(leaf_counts) - 1, np.array(list(map(len, split_lists)))
    roots = np.cumsum(tree_sizes) - tree_sizes
    left, splits = np.full((2, tree_sizes.sum()), -1)
    cover = np.empty(len(left))
    for depth in np.unique(depths).tolist():
        tree_indices = np.flatnonzero(depths == depth)
        split_nodes = roots[tree_indices, None] + np.arange((1 << depth) - 1)
        left[split_nodes] = 2 * np.arange((1 << depth) - 1) + 1
        splits[split_nodes] = np.repeat(
            np.array([split_lists[t] for t in tree_indices], np.int64), 1 << np.arange(depth), axis=1
        )
        weights = np.array([weight_lists[t] for t in tree_indices], np.float64)
        cover[roots[tree_indices, None] + np.arange((2 << depth) - 1)] = np.hstack(
            [weights.reshape(len(weights), 1 << level, -1).sum(axis=2) for level in range(depth + 1)]
        )
    return _build_nodes(tree_sizes, left, left + 1, splits, values.reshape(sum(leaf_counts), -1), cover)


def _read_nested_trees(trees: list[Tree]) -> RawNodes:
    tree_sizes, records, cover, values = [], [], [], []
    for tree in trees:
        nodes, tree_records = [tree], []
        for node in nodes:  # Breadth first: the loop also visits the appended children.
            if "split" in node:
                tree_records.append((len(nodes), node["split"]["split_index"]))
                nodes += [node["left"], node["right"]]
            else:
                tree_records.append((-1, -1))
                values.append(node["value"])
        weights = [node.get("weight", 0) for node in nodes]
        for i, (left_child, _) in reversed(list(enumerate(tree_records))):
            if left_child >= 0:
                weights[i] = weights[left_child] + weights[left_child + 1]
        tree_sizes.append(len(nodes))
        records += tree_records
        cover += weights
    left, splits = np.array(records, np.int64).T
    leaf_values = np.array(values, np.float64).reshape(len(values), -1)
    return _build_nodes(
        np.array(tree_sizes), left, left + 1, splits, leaf_values, np.array(cover, np.float64)
    )
