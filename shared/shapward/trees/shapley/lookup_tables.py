"""Compute marginal Shapley values from per-leaf lookup tables, in time linear in rows plus background rows.

A leaf with k players defines the game v(S) = w · [S ⊆ a] · p[S] for a row with pattern a, where p[S] is the
fraction of background rows inside on all slots not in S. For weights c by coalition size, let Z_c(T) be the
sum of c(|S|) · w · p[S] over the subsets S of T. Grouping coalitions by whether they contain i and j gives

    value(i)         = Z_1(a) − Z_2(a − i)
    interaction(i,j) = Z_3(a) − Z_4(a − i) − Z_4(a − j) + Z_5(a − i − j)

so all Shapley values of a leaf require two tables, and all its interactions three more.
"""

from math import comb
from typing import Any, NamedTuple

import numpy as np

from shapward.array_types import FloatArray, IntArray
from shapward.trees.jit import allocate_aligned_zeros, jit_inline, jit_kernel
from shapward.trees.shapley.accumulators import Accumulators, add_terms, reserve_term
from shapward.trees.shapley.background_counts import MIN_TABLE_SIZE, compute_leaf_table_size, sum_subsets
from shapward.trees.shapley.traversal import (
    NodeArray,
    TraversalState,
    compute_patterns,
    find_slots,
    visit_node,
)
from shapward.trees.simd import (
    LANES,
    convert_dtype,
    gather_from_table,
    get_lane_indices,
    load,
    permute_lanes,
    popcount,
    splat,
    store,
)

MAX_TABLE_SLOTS = 18


def _compute_coalition_weights() -> FloatArray:
    """Return the five weights c, with shape (leaf players, table, coalition size); halved for pairs."""
    weights = np.zeros((MAX_TABLE_SLOTS + 1, 5, MAX_TABLE_SLOTS + LANES), np.float32)

    def compute_shapley_weight(n: int, s: int) -> float:
        return 1 / (n * comb(n - 1, s)) if 0 <= s < n else 0.0

    for k in range(MAX_TABLE_SLOTS + 1):
        for s in range(k + 1):
            weight_with_both, weight_with_one, weight_with_neither = (
                compute_shapley_weight(k - 1, s - n_included) / 2 for n_included in (2, 1, 0)
            )
            weight_with_player = compute_shapley_weight(k, s - 1)
            weights[k, :, s] = (
                weight_with_player,
                weight_with_player + compute_shapley_weight(k, s),
                weight_with_both,
                weight_with_both + weight_with_one,
                weight_with_both + 2 * weight_with_one + weight_with_neither,
            )
    return weights


COALITION_WEIGHTS = _compute_coalition_weights()


class _Scratch(NamedTuple):
    weights: FloatArray
    table: FloatArray
    patterns: IntArray
    terms: FloatArray  # (slots + 2, width): zeros, the terms of the full pattern, then the terms of each slot


def add_from_tables(
    nodes: NodeArray, counts: IntArray, n_background: int, state: TraversalState, accumulators: Accumulators
) -> None:
    """Add the values of the leaves in `nodes` to `accumulators`. `counts` is from `build_count_tables`."""
    n_slots, tile_width = nodes["n_slots"].max(), state.columns.shape[1]
    table = allocate_aligned_zeros((max(1 << n_slots, MIN_TABLE_SIZE),), np.float32)
    patterns, terms = (
        allocate_aligned_zeros((tile_width,), np.int32),
        allocate_aligned_zeros((n_slots + 2, tile_width), np.float32),
    )
    _add_leaf_contributions(
        nodes,
        counts,
        1 / n_background,
        state,
        accumulators,
        _Scratch(COALITION_WEIGHTS, table, patterns, terms),
    )


@jit_kernel
def _build_subset_sum_table(counts: IntArray, scale: float, weights: FloatArray, table: FloatArray) -> None:
    lane_popcounts = popcount(get_lane_indices())
    for offset in range(0, len(table), LANES):
        weight = permute_lanes(load(weights, popcount(offset)), lane_popcounts) * splat(np.float32(scale))
        store(table, offset, convert_dtype(load(counts, offset), np.float32) * weight)
    sum_subsets(table)


@jit_inline
def _add_table_entries(
    table: FloatArray,
    patterns: IntArray,
    excluded_slots: int,
    first_addend: FloatArray,
    second_addend: FloatArray,
    out: FloatArray,
) -> None:
    slot_mask = splat(np.int32(~excluded_slots))
    for offset in range(0, len(patterns), LANES):
        store(
            out,
            offset,
            load(first_addend, offset)
            + (load(second_addend, offset) + gather_from_table(table, load(patterns, offset) & slot_mask)),
        )


@jit_inline
def _dispatch_table_lookup(
    table: FloatArray,
    patterns: IntArray,
    excluded_slots: int,
    first_addend: FloatArray,
    second_addend: FloatArray,
    out: FloatArray,
) -> None:
    """Set `out = first_addend + second_addend + table[patterns & ~excluded_slots]`.

    Branching on the table size lets LLVM specialize `gather_from_table` to one method per branch.
    """
    if len(table) == 32:
        _add_table_entries(table[:32], patterns, excluded_slots, first_addend, second_addend, out)
    elif len(table) == 64:
        _add_table_entries(table[:64], patterns, excluded_slots, first_addend, second_addend, out)
    else:
        _add_table_entries(table, patterns, excluded_slots, first_addend, second_addend, out)


@jit_inline
def _add_leaf_values(
    n_slots: int,
    counts: IntArray,
    scale: float,
    state: TraversalState,
    accumulators: Accumulators,
    scratch: _Scratch,
) -> None:
    weights, table, patterns = scratch.weights[n_slots], scratch.table[: len(counts)], scratch.patterns
    zeros, pattern_terms = scratch.terms[0], scratch.terms[1]
    _build_subset_sum_table(counts, scale, weights[0], table)
    _dispatch_table_lookup(table, patterns, 0, zeros, zeros, pattern_terms)
    _build_subset_sum_table(counts, -scale, weights[1], table)
    for slot in range(n_slots):
        accumulator = accumulators.float32_sums[reserve_term(accumulators, state.player_of_slot[slot])]
        _dispatch_table_lookup(table, patterns, 1 << slot, accumulator, pattern_terms, accumulator)


@jit_inline
def _add_leaf_interactions(
    n_slots: int,
    counts: IntArray,
    scale: float,
    state: TraversalState,
    accumulators: Accumulators,
    scratch: _Scratch,
) -> None:
    weights, table, patterns = scratch.weights[n_slots], scratch.table[: len(counts)], scratch.patterns
    zeros, pattern_terms, slot_terms = scratch.terms[0], scratch.terms[1], scratch.terms[2:]
    _build_subset_sum_table(counts, scale / 2, weights[2], table)
    _dispatch_table_lookup(table, patterns, 0, zeros, zeros, pattern_terms)
    _build_subset_sum_table(counts, -scale, weights[3], table)
    for slot in range(n_slots):
        _dispatch_table_lookup(table, patterns, 1 << slot, zeros, pattern_terms, slot_terms[slot])
    _build_subset_sum_table(counts, scale, weights[4], table)
    for slot in range(n_slots):
        for other_slot in range(slot):
            _dispatch_table_lookup(
                table,
                patterns,
                1 << slot | 1 << other_slot,
                slot_terms[slot],
                slot_terms[other_slot],
                pattern_terms,
            )
            accumulator = accumulators.float32_sums[
                reserve_term(
                    accumulators,
                    accumulators.pair_index[state.player_of_slot[slot], state.player_of_slot[other_slot]],
                )
            ]
            for offset in range(0, len(patterns), LANES):
                add_terms(accumulator, offset, load(pattern_terms, offset))


@jit_kernel
def _add_leaf_contributions(
    nodes: Any,
    counts: IntArray,
    row_weight: float,
    state: TraversalState,
    accumulators: Accumulators,
    scratch: _Scratch,
) -> None:
    start = 0
    for node in nodes:
        visit_node(node, state)
        if node.feature >= 0:
            continue
        leaf_counts, scale = counts[start : start + compute_leaf_table_size(node)], node.value * row_weight
        start += len(leaf_counts)
        find_slots(node.depth, state)
        compute_patterns(state, 0, node.n_slots, scratch.patterns)
        _add_leaf_values(node.n_slots, leaf_counts, scale, state, accumulators, scratch)
        if len(accumulators.pair_index):
            _add_leaf_interactions(node.n_slots, leaf_counts, scale, state, accumulators, scratch)
