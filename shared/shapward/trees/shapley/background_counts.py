"""Count the background rows inside each leaf's box, for each subset of the leaf's players."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shapward.array_types import BoolArray, FloatArray, IntArray
from shapward.trees.jit import allocate_aligned_zeros, jit_inline, jit_kernel
from shapward.trees.shapley.traversal import (
    BACKGROUND_TILE_ROWS,
    ROWS_PER_WORD,
    NodeArray,
    TraversalState,
    compute_patterns,
    create_traversal_state,
    evaluate_split,
    find_slots,
    visit_node,
)
from shapward.trees.simd import (
    LANES,
    get_lane_indices,
    load,
    permute_lanes,
    popcount,
    reduce_sum,
    select,
    splat,
    store,
)

MIN_TABLE_SIZE = 32

MAX_POPCOUNT_SLOTS = 9
"""Up to this many slots, one population count per subset is faster than a histogram of patterns."""


def compute_table_sizes(n_slots: IntArray) -> IntArray:
    """Return the number of table entries for leaves with `n_slots` players."""
    return np.maximum(1 << np.minimum(n_slots, 40).astype(np.int64), MIN_TABLE_SIZE)


@jit_inline
def compute_leaf_table_size(leaf: Any) -> int:
    return max(1 << leaf.n_slots, MIN_TABLE_SIZE)


def iterate_background_tiles(
    nodes: NodeArray, category_sets: BoolArray, background: FloatArray
) -> Iterator[tuple[TraversalState, int]]:
    """Yield the traversal state and row count of each tile of `background`."""
    depth = nodes["depth"].max(initial=0)
    for start in range(0, len(background), BACKGROUND_TILE_ROWS):
        rows = background[start : start + BACKGROUND_TILE_ROWS]
        yield create_traversal_state(rows, category_sets, depth), len(rows)


def count_rows_per_leaf(nodes: NodeArray, category_sets: BoolArray, background: FloatArray) -> IntArray:
    """Return the number of `background` rows that reach each leaf, with shape (nodes,)."""
    counts = np.zeros(len(nodes), np.int64)
    for state, _ in iterate_background_tiles(nodes, category_sets, background):
        _add_leaf_row_counts(nodes, state, counts)
    return counts


@jit_kernel
def _add_leaf_row_counts(nodes: Any, state: TraversalState, counts: IntArray) -> None:
    stride = state.inside_bits.shape[1]
    for index in range(len(nodes)):
        node = nodes[index]
        parent_offset, flip_mask = (
            max(node.depth - 1, 0) * stride,
            splat(np.uint16(0 if node.is_left else 0xFFFF)),
        )
        for offset in range(0, stride, LANES):
            node_mask = load(state.inside_bits, parent_offset + offset)
            if node.depth:
                node_mask &= load(state.left_bits, parent_offset + offset) ^ flip_mask
            if node.feature < 0:
                counts[index] += reduce_sum(popcount(node_mask))
            else:
                store(state.inside_bits, node.depth * stride + offset, node_mask)
        if node.feature >= 0:
            evaluate_split(node, state)


def build_count_tables(nodes: NodeArray, category_sets: BoolArray, background: FloatArray) -> IntArray:
    """Return the concatenated leaf tables: entry S counts `background` rows inside on all slots not in S.

    With S the known slots, a leaf adds value · [S ⊆ pattern] · count[S] / rows to the coalition value.
    """
    counts = allocate_aligned_zeros(
        (compute_table_sizes(nodes["n_slots"][nodes["feature"] < 0]).sum(),), np.int32
    )
    scratch = allocate_aligned_zeros((2, BACKGROUND_TILE_ROWS), np.int32)
    remaining_rows = len(background)
    for state, n_rows in iterate_background_tiles(nodes, category_sets, background):
        remaining_rows -= n_rows
        _add_tile_counts(
            nodes, state, state.inside_bits.view(np.int32), n_rows, remaining_rows == 0, counts, *scratch
        )
    return counts


@jit_kernel
def _add_tile_counts(
    nodes: Any,
    state: TraversalState,
    inside_words: IntArray,
    n_rows: int,
    is_last_tile: bool,
    counts: IntArray,
    low_buffer: IntArray,
    high_buffer: IntArray,
) -> None:
    table_start = 0
    for node in nodes:
        visit_node(node, state)
        if node.feature >= 0:
            continue
        find_slots(node.depth, state)
        table = counts[table_start : table_start + compute_leaf_table_size(node)]
        table_start += len(table)
        if node.n_slots <= MAX_POPCOUNT_SLOTS:
            _count_subsets(node.n_slots, state, inside_words, table, low_buffer, high_buffer)
            continue
        compute_patterns(state, 0, node.n_slots, low_buffer)
        for row in range(n_rows):
            table[np.uint32(low_buffer[row] ^ (len(table) - 1))] += 1
        if is_last_tile:
            sum_subsets(table)


@jit_inline
def _count_subsets(
    n_slots: int,
    state: TraversalState,
    inside_words: IntArray,
    table: IntArray,
    low_bitsets: IntArray,
    high_bitsets: IntArray,
) -> None:
    """Add one tile's counts to `table`. Lanes enumerate subsets of slots 0-3, `high_bitsets` the others."""
    n_words, stride = state.columns.shape[1] // ROWS_PER_WORD, BACKGROUND_TILE_ROWS // ROWS_PER_WORD
    lane, empty_mask, full_mask = get_lane_indices(), splat(np.int32(0)), splat(np.int32(-1))
    for word in range(n_words):
        row_bitsets = full_mask
        for slot in range(4):
            known_mask = select(lane & splat(np.int32(1 << slot)) != empty_mask, full_mask, empty_mask)
            row_bitsets &= known_mask | splat(
                inside_words[np.uint32(state.last_edge_depth[slot] if slot < n_slots else 0), word]
            )
        store(low_bitsets, word * LANES, row_bitsets)
    n_high_subsets = len(table) // LANES
    for word in range(n_words):
        high_bitsets[(n_high_subsets - 1) * stride + word] = inside_words[0, word]
    for slot in range(4, max(n_slots, 5)):
        slot_bit, depth = 1 << (slot - 4), state.last_edge_depth[slot] if slot < n_slots else 0
        for subset in range(n_high_subsets - slot_bit, n_high_subsets):
            for word in range(n_words):
                high_bitsets[(subset - slot_bit) * stride + word] = (
                    high_bitsets[subset * stride + word] & inside_words[depth, word]
                )
    for subset in range(0, n_high_subsets, 2):
        even_counts, odd_counts = load(table, subset * LANES), load(table, subset * LANES + LANES)
        for word in range(n_words):
            row_bitsets = load(low_bitsets, word * LANES)
            even_counts += popcount(row_bitsets & splat(high_bitsets[subset * stride + word]))
            odd_counts += popcount(row_bitsets & splat(high_bitsets[(subset + 1) * stride + word]))
        store(table, subset * LANES, even_counts)
        store(table, subset * LANES + LANES, odd_counts)


@jit_inline
def sum_subsets(table: Any) -> None:
    """Replace each entry of `table` by the sum over its subsets (the zeta transform), in place."""
    lane = get_lane_indices()
    for offset in range(0, len(table), 2 * LANES):
        low_entries, high_entries = load(table, offset), load(table, offset + LANES)
        for slot in range(4):
            subset_lane = lane & splat(np.int32(~(1 << slot)))
            low_entries = select(
                subset_lane != lane, low_entries + permute_lanes(low_entries, subset_lane), low_entries
            )
            high_entries = select(
                subset_lane != lane, high_entries + permute_lanes(high_entries, subset_lane), high_entries
            )
        store(table, offset, low_entries)
        store(table, offset + LANES, high_entries + low_entries)
    stride = 2 * LANES
    while stride < len(table):
        for index in range(0, len(table) // 2, LANES):
            offset = index + (index & -stride)
            store(table, offset + stride, load(table, offset + stride) + load(table, offset))
        stride *= 2
