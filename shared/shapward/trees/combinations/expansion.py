"""Rewrite splits on feature combinations as equivalent subtrees of single-feature splits.

Each tree is traversed with the *box* of rows that reach the current node: an interval for each numeric
feature and a set of codes for each categorical one. A split that is constant on the box is skipped. Otherwise
the box is divided on one feature, and the same split is examined again in both parts.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import njit

from shapward.array_types import BoolArray, FloatArray, IntArray
from shapward.trees.combinations.split_trees import SplitTrees
from shapward.trees.ensemble import MAX_CATEGORY_TABLE_SIZE, Ensemble

MAX_EXPANDED_NODES = 16_000_000
"""Limit on the nodes of an expansion. With k outputs it is multiplied by 5 / (4 + k), to bound memory."""
MAX_TRUTH_TABLE_SIZE = 1 << 26
"""Limit on the total number of input combinations of all splits."""

_UNDECIDED = -1


class _Splits(NamedTuple):
    """The splits as arrays. A combination's split is a truth table with one *axis* per input."""

    feature: IntArray
    threshold: FloatArray
    category_set: IntArray
    category_sets: BoolArray
    category_counts: IntArray
    table_offsets: IntArray  # (splits,)
    truth_tables: BoolArray
    axes: IntArray  # (splits, max axes): a categorical feature, or the bitwise complement of a split index
    axis_counts: IntArray  # (splits,)


class _Box(NamedTuple):
    bounds: FloatArray  # (features, 2): the interval [lower, upper), of values or of indices into `codes`
    codes: IntArray  # (features, codes): a permutation, partitioned in place


def expand_combinations(trees: SplitTrees) -> tuple[Ensemble, ...] | None:
    """Return ensembles on features that equal `trees`, without covers, or None if a limit is exceeded."""
    if (splits := _tabulate_splits(trees)) is None:
        return None
    source = trees.ensembles[0]
    leaf_values = np.column_stack([ensemble.value for ensemble in trees.ensembles])
    n_features, code_count = len(trees.category_counts), trees.category_sets.shape[1]
    is_categorical = trees.category_counts[:, None] > 0
    box = _Box(
        np.where(is_categorical, trees.category_counts[:, None] * [0.0, 1.0], [-np.inf, np.inf]),
        np.tile(np.arange(code_count, dtype=np.int32), (n_features, 1)),
    )
    is_complete, tree_offsets, feature, right, operand, category_sets = _expand_trees(
        source.tree_offsets,
        source.feature,
        source.right,
        _find_constant_leaves(source.right, leaf_values),
        splits,
        box,
        MAX_EXPANDED_NODES * 5 // (4 + len(trees.ensembles)),
    )
    if not is_complete:
        return None
    is_leaf = feature < 0
    is_category_split = ~is_leaf & (trees.category_counts > 0)[feature]
    numeric_splits = np.where(is_leaf | is_category_split, -1, operand)
    template = Ensemble(
        base_margin=0.0,
        tree_offsets=tree_offsets,
        feature=feature,
        right=right,
        threshold=np.append(trees.threshold, 0.0)[numeric_splits],
        missing_left=np.append(trees.missing_left, False)[numeric_splits],
        category_set=np.where(is_category_split, operand, -1),
        category_sets=category_sets.reshape(-1, code_count),
        value=np.empty(0),
        cover=np.zeros(len(feature)),
    )
    source_leaves = np.where(is_leaf, operand, -1)
    return tuple(
        template._replace(
            base_margin=ensemble.base_margin, value=np.append(ensemble.value, 0.0)[source_leaves]
        )
        for ensemble in trees.ensembles
    )


def _tabulate_splits(trees: SplitTrees) -> _Splits | None:
    """Return the splits with their truth tables, or None if those exceed `MAX_TRUTH_TABLE_SIZE`."""
    shapes = [
        trees.category_counts[list(combination.categorical_features)].tolist()
        + [2] * len(combination.input_splits)
        for combination in trees.combinations
    ]
    total_size = sum(
        len(combination.split_indices) * math.prod(shape)
        for combination, shape in zip(trees.combinations, shapes, strict=True)
    )
    if total_size > MAX_TRUTH_TABLE_SIZE:
        return None
    table_offsets, axis_counts = np.zeros((2, len(trees.feature)), np.int64)
    axes = np.zeros((len(trees.feature), max(map(len, shapes), default=1)), np.int64)
    truth_tables, offset = np.empty(total_size, bool), 0
    for combination, shape in zip(trees.combinations, shapes, strict=True):
        split_indices, table_size = combination.split_indices, math.prod(shape)
        outcomes = combination.evaluate(np.indices(shape, sparse=True))
        truth_tables[offset : offset + outcomes.size] = outcomes.ravel()
        table_offsets[split_indices] = offset + table_size * np.arange(len(split_indices))
        axis_counts[split_indices] = len(shape)
        axes[split_indices, : len(shape)] = [
            *combination.categorical_features,
            *(~split_index for split_index in combination.input_splits),
        ]
        offset += outcomes.size
    return _Splits(
        trees.feature, trees.threshold, trees.category_set, trees.category_sets, trees.category_counts,
        table_offsets, truth_tables, axes, axis_counts,
    )  # fmt: skip


@njit(nogil=True, cache=True)
def _find_constant_leaves(right: IntArray, leaf_values: FloatArray) -> IntArray:
    """Return for each node a descendant leaf if its subtree has constant `leaf_values`, else -1."""
    leaves = np.arange(len(right))
    for node in range(len(right) - 1, -1, -1):
        if right[node] >= 0:
            left_leaf, right_leaf = leaves[node + 1], leaves[right[node]]
            leaves[node] = left_leaf if right_leaf >= 0 else -1
            for output in range(leaf_values.shape[1]):
                if leaf_values[left_leaf, output] != leaf_values[right_leaf, output]:
                    leaves[node] = -1
    return leaves


@njit(inline="always")
def _mix_hash(state: Any, value: Any) -> Any:
    state = (state + np.uint64(value) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    return state ^ (state >> np.uint64(29))


@njit(inline="always")
def _examine_single_split(split: int, splits: _Splits, box: _Box) -> tuple[int, float]:
    """Return the outcome of `split` on `box`, or `_UNDECIDED`, and the bound at which it divides `box`."""
    feature = splits.feature[split]
    lower, upper = box.bounds[feature, 0], box.bounds[feature, 1]
    middle = splits.threshold[split]
    if splits.category_set[split] >= 0:
        left_end = int(lower)
        for i in range(int(lower), int(upper)):
            code = box.codes[feature, i]
            if splits.category_sets[splits.category_set[split], code]:
                box.codes[feature, i], box.codes[feature, left_end] = box.codes[feature, left_end], code
                left_end += 1
        middle = float(left_end)
    return 0 if upper <= middle else 1 if lower >= middle else _UNDECIDED, middle


@njit(inline="always")
def _list_table_offsets(split: int, splits: _Splits, box: _Box, offsets: IntArray, lengths: IntArray) -> int:
    """Write the offsets of the truth table's entries in `box`, and its axis `lengths`. Return the count."""
    offsets[0], count = 0, 1
    for axis in range(splits.axis_counts[split]):
        feature = splits.axes[split, axis]
        if feature >= 0:
            start, radix = int(box.bounds[feature, 0]), splits.category_counts[feature]
            length = int(box.bounds[feature, 1]) - start
        else:
            outcome, _ = _examine_single_split(~feature, splits, box)
            start, radix, length = max(outcome, 0), 2, 2 if outcome == _UNDECIDED else 1
        for i in range(count - 1, -1, -1):
            offset = offsets[i] * radix
            for k in range(length):
                offsets[i * length + k] = offset + (
                    box.codes[feature, start + k] if feature >= 0 else start + k
                )
        lengths[axis] = length
        count *= length
    return count


@njit(inline="always")
def _examine_combination(
    split: int, splits: _Splits, box: _Box, offsets: IntArray, lengths: IntArray
) -> tuple[int, int, float]:
    """Return the outcome of `split` on `box`, or `_UNDECIDED` with the axis and the bound to divide it at.

    The chosen axis has the fewest distinct slices, but more than one. Slices are compared by hash; a
    collision enlarges the expansion and cannot change its values.
    """
    count = _list_table_offsets(split, splits, box, offsets, lengths)
    table_offset, right_count = splits.table_offsets[split], 0
    for i in range(count):
        right_count += splits.truth_tables[table_offset + offsets[i]]
    if right_count == 0 or right_count == count:
        return int(right_count > 0), 0, 0.0

    best_axis, best_score, best_hashes, stride = 0, 2 * count + 1, np.zeros(0, np.uint64), 1
    for axis in range(splits.axis_counts[split] - 1, -1, -1):
        length = lengths[axis]
        if length > 1 and best_score > 2:
            hashes = np.zeros(length, np.uint64)
            for start in range(0, count, length * stride):
                for k in range(length):
                    for i in range(start + k * stride, start + (k + 1) * stride):
                        hashes[k] = _mix_hash(hashes[k], splits.truth_tables[table_offset + offsets[i]])
            slice_count = 2 if length == count else len(np.unique(hashes))
            score = slice_count if slice_count > 1 else 2 * count
            if score < best_score:
                best_axis, best_score, best_hashes = splits.axes[split, axis], score, hashes
        stride *= length
    if best_axis < 0:
        return _UNDECIDED, best_axis, _examine_single_split(~best_axis, splits, box)[1]

    # Sort the codes by slice, and divide them at the boundary between slices that is nearest to the middle.
    start, length, order = int(box.bounds[best_axis, 0]), len(best_hashes), np.argsort(best_hashes)
    codes = box.codes[best_axis, start : start + length]
    codes[:] = codes[order]
    boundary = 0
    for k in range(1, length):
        if best_hashes[order[k]] != best_hashes[order[k - 1]] and abs(2 * k - length) < abs(
            2 * boundary - length
        ):
            boundary = k
    return _UNDECIDED, best_axis, float(start + max(boundary, 1))


@njit(inline="always")
def _add_category_set(codes: IntArray, code_count: int, category_sets: Any, index_by_hash: Any) -> int:
    """Return the index of a set in the flat list `category_sets` that contains exactly `codes`."""
    set_hash = np.uint64(0)
    for code in codes:
        set_hash += _mix_hash(_mix_hash(np.uint64(0), code), 0)
    if set_hash in index_by_hash:
        set_index, set_size = index_by_hash[set_hash]
        is_equal = set_size == len(codes)
        for code in codes:
            is_equal &= category_sets[set_index * code_count + code]
        if is_equal:
            return set_index
    set_index = len(category_sets) // code_count
    for _ in range(code_count):
        category_sets.append(False)
    for code in codes:
        category_sets[set_index * code_count + code] = True
    index_by_hash[set_hash] = (set_index, len(codes))
    return set_index


@njit(nogil=True, cache=True)
def _expand_trees(
    source_offsets: IntArray,
    source_splits: IntArray,
    source_right: IntArray,
    constant_leaves: IntArray,
    splits: _Splits,
    box: _Box,
    max_nodes: int,
) -> tuple[bool, IntArray, IntArray, IntArray, IntArray, BoolArray]:
    """Return whether the limits were met, the tree offsets, three node arrays and the flat category sets.

    The node arrays are the feature, the right child and the operand: a leaf's source node, a numeric split's
    index or a category set's index.
    """
    code_count = box.codes.shape[1]
    offsets = np.empty(len(splits.truth_tables) + 1, np.int32)
    lengths = np.empty(splits.axes.shape[1], np.int64)
    tree_offsets = np.zeros(len(source_offsets), np.int32)
    features, right, operands = [np.int32(0)][:0], [np.int32(0)][:0], [np.int32(0)][:0]
    category_sets, index_by_hash = [False] * code_count, {np.uint64(0): (0, 0)}
    is_complete = True
    for tree in range(len(source_offsets) - 1):
        # A frame sets the bounds of a feature, then expands a source node (if >= 0) as a child of a parent.
        stack: Any = [(np.int64(source_offsets[tree]), -1, 0, box.bounds[0, 0], box.bounds[0, 1])]
        while stack and is_complete:
            node, parent, feature, lower, upper = stack.pop()
            box.bounds[feature, 0], box.bounds[feature, 1] = lower, upper
            if node < 0:
                continue
            if parent >= 0:
                right[parent] = np.int32(len(right))
            axis: Any = 0
            outcome, middle = 0, 0.0
            while constant_leaves[node] < 0:
                split: Any = np.int64(source_splits[node])
                if splits.feature[split] >= 0:
                    axis = ~split
                    outcome, middle = _examine_single_split(split, splits, box)
                else:
                    outcome, axis, middle = _examine_combination(split, splits, box, offsets, lengths)
                if outcome == _UNDECIDED:
                    break
                node = source_right[node] if outcome else node + 1

            feature, operand = -1, constant_leaves[node]
            if outcome == _UNDECIDED:
                feature, operand = np.int64(axis if axis >= 0 else splits.feature[~axis]), ~axis
                lower, upper = box.bounds[feature, 0], box.bounds[feature, 1]
                if splits.category_counts[feature]:
                    operand = _add_category_set(
                        box.codes[feature, int(lower) : int(middle)], code_count, category_sets, index_by_hash
                    )
                stack.append((-1, -1, feature, lower, upper))
                stack.append((node, len(right), feature, middle, upper))
                stack.append((node, -1, feature, lower, middle))
            features.append(np.int32(feature))
            right.append(np.int32(-1))
            operands.append(np.int32(operand))
            is_complete = len(right) <= max_nodes and len(category_sets) <= MAX_CATEGORY_TABLE_SIZE
        tree_offsets[tree + 1] = len(right)
    return (
        is_complete, tree_offsets, np.array(features), np.array(right), np.array(operands),
        np.array(category_sets),
    )  # fmt: skip
