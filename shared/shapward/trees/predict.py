"""Predict the margins of an ensemble.

A block of rows traverses each tree in lockstep and without branches, so the CPU overlaps the rows' loads and
has no branch mispredictions. Each row is stored twice, with missing values as NaN and as minus infinity;
a split reads the copy for which the comparison routes missing values in the split's default direction.
"""

from collections.abc import Sequence

import numpy as np
from numba import njit, uint64

from shapward.array_types import BoolArray, FloatArray, IntArray
from shapward.trees.ensemble import Ensemble

_BLOCK_ROWS = 64
_LOCKSTEP_DEPTH = 8
"""Beyond this depth most rows have reached a leaf, so only the remaining rows are processed."""

# The child is looked up by the comparison's result: LLVM turns any arithmetic choice back into a branch.
_NODE_DTYPE = np.dtype([("threshold", "f8"), ("column", "u8"), ("child", "u4", (2,))], align=True)


class Predictor:
    """A callable that maps rows of shape (rows, features) to an ensemble's margins of shape (rows,)."""

    _ensemble: Ensemble
    _n_features: int
    _node_records: np.ndarray
    _tree_depths: IntArray

    def __init__(self, ensemble: Ensemble, other_predictor: "Predictor | None" = None) -> None:
        """Build the node records, or reuse those of `other_predictor` if its ensemble has the same splits."""
        self._ensemble = ensemble
        if other_predictor and other_predictor._ensemble.threshold is ensemble.threshold:
            self._n_features, self._node_records, self._tree_depths = (
                other_predictor._n_features,
                other_predictor._node_records,
                other_predictor._tree_depths,
            )
            return
        is_leaf = ensemble.feature < 0
        self._n_features = int(ensemble.feature.max(initial=-1)) + 1
        # A leaf is its own right child, and its threshold routes every row right.
        self._node_records = np.empty(len(is_leaf), _NODE_DTYPE)
        min_float = np.finfo(np.float64).min
        self._node_records["threshold"] = np.where(
            is_leaf, -np.inf, np.maximum(ensemble.threshold, min_float)
        )
        self._node_records["column"] = (
            np.where(is_leaf, 0, 2 * ensemble.feature + ensemble.missing_left) * _BLOCK_ROWS
        )
        self._node_records["child"][:, 0] = np.where(is_leaf, np.arange(len(is_leaf)), ensemble.right)
        self._node_records["child"][:, 1] = np.arange(1, len(is_leaf) + 1)
        self._tree_depths = _compute_numeric_depths(
            ensemble.tree_offsets, ensemble.right, ensemble.feature, ensemble.category_set
        )

    def __call__(self, rows: FloatArray) -> FloatArray:
        if rows.ndim != 2 or rows.shape[1] < self._n_features:
            raise ValueError(
                f"rows must be 2-D with at least {self._n_features} columns, got shape {rows.shape}."
            )
        ensemble = self._ensemble
        rows = np.require(rows, np.float64, ["C", "W"])
        margins = np.full(len(rows), ensemble.base_margin, np.float64)
        block = np.zeros(2 * max(self._n_features, 1) * _BLOCK_ROWS)
        _add_leaf_values(
            self._node_records, ensemble.tree_offsets, self._tree_depths,
            ensemble.category_set, ensemble.category_sets, ensemble.value,
            rows, self._n_features, block, margins,
        )  # fmt: skip
        return margins


def create_predictors(ensembles: Sequence[Ensemble]) -> list[Predictor]:
    """Return a predictor per ensemble. Ensembles with the same splits as the first share its node records."""
    first_predictor = Predictor(ensembles[0])
    return [first_predictor, *(Predictor(ensemble, first_predictor) for ensemble in ensembles[1:])]


@njit(nogil=True, cache=True)
def _compute_numeric_depths(
    tree_offsets: IntArray, right: IntArray, feature: IntArray, category_set: IntArray
) -> IntArray:
    """Return each tree's depth, or -1 for a tree with a categorical split."""
    depths = np.zeros(len(tree_offsets) - 1, np.int32)
    node_depths = np.zeros(len(right), np.int32)
    for tree in range(len(depths)):
        for node in range(tree_offsets[tree], tree_offsets[tree + 1]):
            if category_set[node] >= 0:
                depths[tree] = -1
                break
            if feature[node] >= 0:
                node_depths[node + 1] = node_depths[right[node]] = node_depths[node] + 1
                depths[tree] = max(depths[tree], node_depths[node] + 1)
    return depths


@njit(nogil=True, cache=True)
def _add_leaf_values(
    node_records: np.ndarray,
    tree_offsets: IntArray,
    depths: IntArray,
    category_set: IntArray,
    category_sets: BoolArray,
    value: FloatArray,
    rows: FloatArray,
    n_features: int,
    block: FloatArray,
    margins: FloatArray,
) -> None:
    # Unsigned indices avoid numba's negative-index check on each load.
    current_node = np.empty(_BLOCK_ROWS, np.uint32)
    active_rows = np.empty(_BLOCK_ROWS, np.uint32)
    for block_start in range(0, len(rows), _BLOCK_ROWS):
        row_count = min(_BLOCK_ROWS, len(rows) - block_start)
        for block_row in range(row_count):
            for feature in range(n_features):
                x = rows[block_start + block_row, feature]
                block[2 * feature * _BLOCK_ROWS + block_row] = x
                block[(2 * feature + 1) * _BLOCK_ROWS + block_row] = x if x == x else -np.inf

        for tree in range(len(depths)):
            depth = depths[tree]
            for block_row in range(row_count):
                current_node[block_row] = tree_offsets[tree]
            for _ in range(min(depth, _LOCKSTEP_DEPTH)):
                for block_row in range(row_count):
                    record = node_records[current_node[block_row]]
                    goes_left = block[record.column + uint64(block_row)] < record.threshold
                    current_node[block_row] = record.child[uint64(goes_left)]

            n_active = 0 if 0 <= depth <= _LOCKSTEP_DEPTH else row_count
            for block_row in range(n_active):
                active_rows[block_row] = block_row
            while n_active:
                next_active_count = 0
                for i in range(n_active):
                    row = active_rows[i]
                    node = current_node[row]
                    record = node_records[node]
                    x = block[record.column + uint64(row)]
                    goes_left = x < record.threshold
                    if depth < 0 and category_set[node] >= 0 and x > -np.inf:
                        goes_left = (
                            0 <= x < category_sets.shape[1] and category_sets[category_set[node], int(x)]
                        )
                    current_node[row] = record.child[uint64(goes_left)]
                    active_rows[uint64(next_active_count)] = row
                    next_active_count += record.child[0] != node
                n_active = next_active_count

            for block_row in range(row_count):
                margins[uint64(block_start + block_row)] += value[current_node[block_row]]
