"""The flat array representation of a tree model that all kernels use, for every training library."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from shapward.array_types import BoolArray, FloatArray, IntArray
from shapward.errors import LimitError, ModelError

MAX_TREES = 1_000_000
MAX_NODES = 50_000_000
MAX_DEPTH = 2_000
MAX_CATEGORY_CODE = 1 << 20
MAX_CATEGORY_TABLE_SIZE = 1 << 28
"""Limit on the number of categorical splits times the number of category codes."""


class Ensemble(NamedTuple):
    """Trees for one output: the margin is `base_margin` plus the value of the leaf reached in each tree.

    Nodes are in preorder, so a split's left child is the next node. Rows are float64, with NaN for a
    missing value and a category code for a categorical value. At a split on `feature`, a row goes left:
    - if the value is missing, when `missing_left`;
    - if `category_set >= 0`, when `category_sets[category_set, code]` (codes outside that table go right);
    - otherwise, when `value < threshold`. Model readers adjust thresholds so that this float64 comparison
      matches the training library's comparison, which may use float32 or `<=`.
    """

    base_margin: float
    tree_offsets: IntArray  # int32 (trees + 1,): tree t is nodes tree_offsets[t] to tree_offsets[t + 1]
    feature: IntArray  # int32 (nodes,): -1 at a leaf
    right: IntArray  # int32 (nodes,): the right child, as an index into all nodes
    threshold: FloatArray  # float64 (nodes,)
    missing_left: BoolArray  # (nodes,)
    category_set: IntArray  # int32 (nodes,): -1 at a numeric split or a leaf
    category_sets: BoolArray  # (sets, codes)
    value: FloatArray  # float64 (nodes,): zero at a split
    cover: FloatArray  # float64 (nodes,): the training weight that reached the node


class RawNodes(NamedTuple):
    """Unvalidated nodes as a library stores them: concatenated by tree, root first, otherwise in any order.

    Fields shared with `Ensemble` have the same meaning.
    """

    tree_sizes: IntArray  # (trees,)
    left: IntArray  # (nodes,): index relative to the tree's root; -1 at a leaf
    right: IntArray
    feature: IntArray
    threshold: FloatArray
    missing_left: BoolArray
    value: FloatArray  # (nodes,) or (nodes, outputs)
    cover: FloatArray
    category_set: IntArray | None = None
    category_sets: BoolArray | None = None


def build_ensembles(nodes: RawNodes, base_margins: FloatArray, n_features: int) -> tuple[Ensemble, ...]:
    """Validate `nodes` and return one ensemble per column of `nodes.value`, sharing all other arrays.

    Kernels do not check bounds, so every model reader must call this function. Nodes that are unreachable
    from a root, which pruning can produce, are removed.
    """
    node_count = len(nodes.left)
    check_ensemble_size(len(nodes.tree_sizes), node_count)
    category_set = np.full(node_count, -1) if nodes.category_set is None else nodes.category_set
    category_sets = np.zeros((0, 1), bool) if nodes.category_sets is None else nodes.category_sets
    values = nodes.value if nodes.value.ndim == 2 else nodes.value[:, None]
    node_arrays = (nodes.left, nodes.right, nodes.feature, nodes.threshold, nodes.missing_left, nodes.cover)
    require_valid_model(
        all(array.shape == (node_count,) for array in (*node_arrays, category_set)),
        f"not all node arrays have shape ({node_count},)",
    )
    require_valid_model(
        values.shape == (node_count, len(base_margins)),
        f"leaf values have shape {values.shape}, expected {(node_count, len(base_margins))}",
    )
    require_valid_model(
        ((nodes.tree_sizes > 0) & (nodes.tree_sizes <= node_count)).all(),
        f"a tree size is outside [1, {node_count}]",
    )
    require_valid_model(
        nodes.tree_sizes.sum() == node_count,
        f"tree sizes sum to {nodes.tree_sizes.sum()}, expected {node_count} nodes",
    )

    tree_offsets, source_indices, right = _sort_preorder(nodes.tree_sizes, nodes.left, nodes.right)
    is_split = right >= 0
    feature = np.where(is_split, nodes.feature[source_indices], 0)
    require_valid_model(
        ((feature >= 0) & (feature < max(n_features, 1))).all(),
        f"a split's feature index is outside [0, {n_features})",
    )
    category_set = np.where(is_split, category_set[source_indices], -1)
    require_valid_model(
        ((category_set >= -1) & (category_set < len(category_sets))).all(),
        f"a split's category set index is outside [-1, {len(category_sets)})",
    )
    threshold = np.where(is_split & (category_set < 0), nodes.threshold[source_indices], 0.0)
    require_valid_model(not np.isnan(threshold).any(), "a split threshold is NaN")
    cover = nodes.cover[source_indices].astype(np.float64, copy=False)
    require_valid_model(
        np.isfinite(cover).all() and np.isfinite(base_margins).all(), "a cover or base margin is not finite"
    )
    leaf_values = [
        np.where(is_split, 0.0, column[source_indices]).astype(np.float64, copy=False) for column in values.T
    ]
    require_valid_model(
        all(np.isfinite(column).all() for column in leaf_values), "a leaf value is not finite"
    )

    template = Ensemble(
        base_margin=0.0,
        tree_offsets=tree_offsets,
        feature=np.where(is_split, feature, -1).astype(np.int32),
        right=right,
        threshold=threshold.astype(np.float64, copy=False),
        missing_left=is_split & (nodes.missing_left[source_indices] != 0),
        category_set=category_set.astype(np.int32),
        category_sets=np.array(category_sets, bool, order="C"),
        value=np.empty(0),
        cover=np.maximum(cover, 0.0),
    )
    return tuple(
        template._replace(base_margin=float(base_margin), value=output_values)
        for base_margin, output_values in zip(base_margins, leaf_values, strict=True)
    )


def require_valid_model(condition: object, reason: str) -> None:
    """Raise `ModelError` with `reason` if `condition` is false."""
    if not condition:
        raise ModelError(f"The model is malformed: {reason}. Save it again from the library that trained it.")


def check_ensemble_size(n_trees: int, n_nodes: int) -> None:
    if n_trees > MAX_TREES or n_nodes > MAX_NODES:
        raise LimitError(
            f"The model has {n_trees:,} trees and {n_nodes:,} nodes; the limits are {MAX_TREES:,} trees and "
            f"{MAX_NODES:,} nodes. Train a smaller model."
        )


def build_category_sets(n_sets: int, set_indices: IntArray, codes: IntArray, min_width: int = 1) -> BoolArray:
    """Return a boolean table with `n_sets` rows that is true at each `(set_indices[i], codes[i])`."""
    require_valid_model((codes >= 0).all(), "a category code is negative")
    width = max(int(codes.max(initial=0)) + 1, min_width)
    if n_sets * width > MAX_CATEGORY_TABLE_SIZE:
        raise LimitError(
            f"The model has {n_sets:,} categorical splits on codes up to {width - 1:,}; their product must "
            f"not exceed {MAX_CATEGORY_TABLE_SIZE:,}. Encode categories consecutively from 0 and retrain."
        )
    table = np.zeros((n_sets, width), bool)
    table[set_indices, codes] = True
    return table


def unpack_category_sets(words: IntArray, lengths: IntArray) -> BoolArray:
    """Return the category table for concatenated bitsets `words`; set i has `lengths[i]` 32-bit words."""
    bit_indices = np.flatnonzero(np.unpackbits(words.astype("<u4").view(np.uint8), bitorder="little"))
    end_bits = 32 * np.cumsum(lengths, dtype=np.int64)
    set_indices = np.searchsorted(end_bits, bit_indices, side="right")
    return build_category_sets(
        len(lengths), set_indices, bit_indices - (end_bits - 32 * lengths)[set_indices]
    )


def count_categories(
    ensembles: Sequence[Ensemble], declared_counts: Mapping[int, int]
) -> tuple[tuple[int, int], ...]:
    """Return (feature, category count) pairs: `declared_counts`, increased to cover the codes in splits."""
    category_counts = dict(declared_counts)
    for ensemble in ensembles:
        is_categorical = ensemble.category_set >= 0
        code_limits = ensemble.category_sets.shape[1] - ensemble.category_sets[:, ::-1].argmax(axis=1)
        for j, code_limit in zip(
            ensemble.feature[is_categorical].tolist(),
            code_limits[ensemble.category_set[is_categorical]].tolist(),
            strict=True,
        ):
            category_counts[j] = max(category_counts.get(j, 0), code_limit)
    require_valid_model(
        max(category_counts.values(), default=0) <= MAX_CATEGORY_CODE,
        f"a category code exceeds {MAX_CATEGORY_CODE:,}",
    )
    return tuple(sorted(category_counts.items()))


def _sort_preorder(
    tree_sizes: IntArray, left: IntArray, right: IntArray
) -> tuple[IntArray, IntArray, IntArray]:
    """Return the preorder tree offsets, and each node's source index and right child (-1 at a leaf)."""
    roots = np.cumsum(tree_sizes, dtype=np.int64) - tree_sizes
    is_split = left != -1
    node_tree_size = np.repeat(tree_sizes, tree_sizes)
    is_in_range = (left > 0) & (left < node_tree_size) & (right > 0) & (right < node_tree_size)
    require_valid_model((is_in_range | ~is_split).all(), "a child index is out of range")
    root_offset = np.repeat(roots, tree_sizes)
    left, right = left + root_offset, right + root_offset

    # If no node has two parents and no root has a parent, the nodes reachable from the roots are acyclic.
    is_child = np.zeros(len(left), bool)
    is_child[left[is_split]] = is_child[right[is_split]] = True
    require_valid_model(is_child.sum() == 2 * is_split.sum(), "a node has two parents, or a tree has a cycle")

    splits_by_depth: list[tuple[IntArray, IntArray, IntArray]] = []
    frontier = roots
    while len(parents := frontier[is_split[frontier]]):
        if len(splits_by_depth) == MAX_DEPTH:
            raise LimitError(f"A tree is deeper than the limit of {MAX_DEPTH:,}. Retrain with a lower depth.")
        splits_by_depth.append((parents, left[parents], right[parents]))
        frontier = np.column_stack(splits_by_depth[-1][1:]).ravel()

    subtree_size = np.ones(len(left), np.int32)
    for parents, left_children, right_children in reversed(splits_by_depth):
        subtree_size[parents] = 1 + subtree_size[left_children] + subtree_size[right_children]
    tree_offsets = np.concatenate([[0], np.cumsum(subtree_size[roots])]).astype(np.int32)
    source_indices, new_right = np.empty(tree_offsets[-1], np.int64), np.full(tree_offsets[-1], -1, np.int32)
    new_index = np.empty(len(left), np.int32)
    new_index[roots], source_indices[tree_offsets[:-1]] = tree_offsets[:-1], roots
    for parents, left_children, right_children in splits_by_depth:
        parent_index = new_index[parents]
        right_index = parent_index + 1 + subtree_size[left_children]
        new_index[left_children], new_index[right_children] = parent_index + 1, right_index
        source_indices[parent_index + 1], source_indices[right_index], new_right[parent_index] = (
            left_children,
            right_children,
            right_index,
        )
    return tree_offsets, source_indices, new_right
