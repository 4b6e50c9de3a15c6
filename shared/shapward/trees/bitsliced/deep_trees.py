"""Bit-sliced means for deep trees, in which most nodes are reached by no draw of a block.

Only splits that at least one draw reaches are visited, breadth-first, and each computes its mask on demand.
`compiler` defines the terms. Categorical splits and per-draw margins are not supported.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numba
import numpy as np

from shapward.array_types import BoolArray, FloatArray, IntArray
from shapward.trees import simd
from shapward.trees.bitsliced.compiler import (
    ALL_DRAWS_MASK,
    DRAWS_PER_LANE,
    MISSING_CODE,
    QuantizedThresholds,
    sort_splits_by_depth,
)
from shapward.trees.bitsliced.kernels import accumulate_vector, add_weighted_popcount
from shapward.trees.bitsliced.quantization import (
    TABLE_WORDS,
    WORK_BUFFER_WORDS,
    build_comparison_table,
    compute_less_than_mask,
)
from shapward.trees.ensemble import Ensemble
from shapward.trees.jit import allocate_aligned_zeros
from shapward.trees.simd import LANES

MAX_DEEP_TREE_FEATURES = 10_000
"""Each feature requires a 4 kB comparison table and a 16-bit index."""

_SPLIT_DTYPE = np.dtype(
    [
        ("threshold", "f8"),
        ("gain", "f4"),
        ("left", "u4"),
        ("right", "u4"),
        ("feature", "u2"),
        ("missing_left", "u2"),
    ]
)
_FRONTIER_CAPACITY = LANES * DRAWS_PER_LANE + 1
"""Each draw reaches at most one split per depth. One extra entry receives discarded branch-free writes."""


class DeepTrees(NamedTuple):
    splits: np.ndarray  # by tree, breadth-first; child indices are relative to the root, and 0 means a leaf
    roots: IntArray
    outputs: IntArray  # output index of each root


def build_deep_trees(ensembles: Sequence[Ensemble]) -> DeepTrees:
    split_arrays, split_counts_by_output = [], []
    for ensemble in ensembles:
        nodes, rightmost_values = sort_splits_by_depth(ensemble)
        node_tree = np.repeat(np.arange(len(ensemble.tree_offsets) - 1), np.diff(ensemble.tree_offsets))[
            nodes
        ]
        nodes, split_counts = (
            nodes[np.argsort(node_tree, kind="stable")],
            np.unique(node_tree, return_counts=True)[1],
        )
        index_in_tree, right_child = np.zeros(len(ensemble.right), np.uint32), ensemble.right[nodes]
        index_in_tree[nodes] = np.arange(len(nodes)) - np.repeat(
            split_counts.cumsum() - split_counts, split_counts
        )
        gain = rightmost_values[nodes + 1] - rightmost_values[right_child]
        fields = (
            ensemble.threshold[nodes],
            gain,
            index_in_tree[nodes + 1],
            index_in_tree[right_child],
            ensemble.feature[nodes],
        )
        split_arrays.append(
            np.asarray(np.rec.fromarrays([*fields, ensemble.missing_left[nodes]], _SPLIT_DTYPE)).view(
                _SPLIT_DTYPE
            )
        )
        split_counts_by_output.append(split_counts)
    split_counts, outputs = (
        np.concatenate(split_counts_by_output),
        np.repeat(np.arange(len(split_counts_by_output)), list(map(len, split_counts_by_output))),
    )
    return DeepTrees(np.concatenate(split_arrays), split_counts.cumsum() - split_counts, outputs)


def allocate_deep_scratch(n_features: int) -> IntArray:
    return allocate_aligned_zeros(
        (
            WORK_BUFFER_WORDS
            + TABLE_WORDS
            + 2 * _FRONTIER_CAPACITY * LANES
            + n_features * (TABLE_WORDS + 4 * LANES),
        ),
        np.uint32,
    )


@numba.njit(nogil=True, cache=True)
def run_deep_trees(
    trees: DeepTrees,
    scratch: IntArray,
    thresholds: QuantizedThresholds,
    known_mask: BoolArray,
    rows: FloatArray,
    centres: FloatArray,
    draw_pool: FloatArray,
    pool_indices: IntArray,
    out: FloatArray,
) -> None:
    """Add each lane's mean gain to `out`. The parameters are as in `run_program`.

    Each split evaluates its feature both as known and as sampled, which is faster than branching. Known
    features share the first comparison table, which is all zeros, and sampled features have NaN in `values`.
    """
    splits, codes, n_features, empty_mask = (
        trees.splits,
        thresholds.codes,
        len(known_mask),
        simd.splat(np.uint32(0)),
    )
    work_buffer, remaining_scratch, full_mask = (
        scratch[:WORK_BUFFER_WORDS],
        scratch[WORK_BUFFER_WORDS:],
        simd.splat(np.uint32(ALL_DRAWS_MASK)),
    )
    tables, remaining_scratch = (
        remaining_scratch[: (n_features + 1) * TABLE_WORDS],
        remaining_scratch[(n_features + 1) * TABLE_WORDS :],
    )
    values, missing_masks = (
        remaining_scratch[: 2 * n_features * LANES].view(np.float64),
        remaining_scratch[2 * n_features * LANES :],
    )
    node_masks, frontier, lane_rows = (
        remaining_scratch[4 * n_features * LANES :],
        np.empty(2 * _FRONTIER_CAPACITY, np.uint32),
        np.empty(LANES, np.int64),
    )
    for block in range(out.shape[1]):
        for lane in range(LANES):
            lane_rows[lane] = (block * LANES + lane) % len(rows)
        unknown_index = 0
        for j in range(n_features):
            for lane in range(LANES):
                values[j * LANES + lane] = rows[lane_rows[lane], j] if known_mask[j] else np.nan
            if known_mask[j]:
                x = simd.load(values, j * LANES)
                missing_mask = simd.select(x == x, empty_mask, full_mask)
            else:
                build_comparison_table(
                    centres,
                    draw_pool,
                    pool_indices,
                    lane_rows,
                    block,
                    unknown_index,
                    thresholds.scale[j],
                    work_buffer,
                    tables[(j + 1) * TABLE_WORDS :],
                )
                missing_mask, unknown_index = (
                    full_mask ^ compute_less_than_mask(tables, (j + 1) * TABLE_WORDS, MISSING_CODE),
                    unknown_index + 1,
                )
            simd.store(missing_masks, 2 * j * LANES, empty_mask)
            simd.store(missing_masks, (2 * j + 1) * LANES, missing_mask)

        for tree in range(len(trees.roots)):
            root, gain_sum, start, end = trees.roots[tree], simd.splat(np.float32(0)), 0, 1
            frontier[0] = 0
            simd.store(node_masks, 0, full_mask)
            while start < end:
                next_end = _FRONTIER_CAPACITY - start
                for i in range(start, end):
                    split_index = np.uint64(root + frontier[np.uint64(i)])
                    split, node_mask = splits[split_index], simd.load(node_masks, i * LANES)
                    feature, is_sampled = np.int64(split.feature), not known_mask[split.feature]
                    condition_mask = simd.select(
                        simd.load(values, feature * LANES) < simd.splat(split.threshold),
                        full_mask,
                        compute_less_than_mask(
                            tables, (feature + 1) * TABLE_WORDS * is_sampled, codes[split_index] * is_sampled
                        ),
                    )
                    left_mask = node_mask & (
                        condition_mask | simd.load(missing_masks, (2 * feature + split.missing_left) * LANES)
                    )
                    simd.prefetch(splits, root + split.left)
                    simd.prefetch(codes, root + split.left)
                    gain_sum = add_weighted_popcount(left_mask, split.gain, gain_sum)
                    for child, child_mask in ((split.left, left_mask), (split.right, node_mask ^ left_mask)):
                        frontier[np.uint64(next_end)] = child
                        simd.store(node_masks, next_end * LANES, child_mask)
                        next_end += (child != 0) & (simd.to_bits(child_mask != empty_mask) != 0)
                start, end = _FRONTIER_CAPACITY - start, next_end
            offset = (trees.outputs[tree] * out.shape[1] + block) * LANES
            accumulate_vector(out, offset, gain_sum * simd.splat(np.float32(1 / DRAWS_PER_LANE)))
