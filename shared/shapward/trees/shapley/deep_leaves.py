"""Compute marginal Shapley values for leaves with too many players for a lookup table.

Let an explained row be outside the leaf's box on b players, and a background row outside on a other players.
(If both are outside on the same player, no hybrid of the two reaches the leaf.) With leaf value w and
β = a! b! / (a + b)!, the term is w · β / a for each of the a players and −w · β / b for each of the b.

Background rows are sorted by a and packed 32 per word, so that each word has one weight and one population
count processes 32 rows. Each SIMD lane processes one explained row.
"""

from typing import Any, NamedTuple

import numpy as np

from shapward.array_types import FloatArray, IntArray
from shapward.trees.jit import allocate_aligned_zeros, jit_inline, jit_kernel, round_up_to_multiple
from shapward.trees.shapley.accumulators import Accumulators, add_terms, reserve_term
from shapward.trees.shapley.traversal import (
    BACKGROUND_TILE_ROWS,
    ROWS_PER_WORD,
    NodeArray,
    TraversalState,
    compute_patterns,
    find_slots,
    is_inside,
    visit_node,
)
from shapward.trees.simd import (
    LANES,
    convert_dtype,
    load,
    multiply_add,
    popcount,
    select,
    splat,
    store,
    to_bits,
)

UNROLL_FACTOR = 4
"""Number of independent accumulators per loop, which hides the latency of dependent additions."""


class _PackedBackground(NamedTuple):
    """One tile of background rows, sorted and bit-packed for one leaf."""

    outside_bits: IntArray  # int32 (words, slots): the rows outside on each slot
    outside_bits_uint16: IntArray  # the same memory, as uint16
    valid_bits: IntArray  # by word: the bits that are rows, not padding
    outside_counts: IntArray  # by word: a
    sorted_index: IntArray  # by row: its bit in the sorted order
    bucket_ends: IntArray  # by a
    patterns: IntArray  # by row
    sorted_patterns: IntArray  # by bit


class _Matches(NamedTuple):
    """Background words with rows whose hybrids with one of 16 explained rows can reach the leaf."""

    outside_masks: IntArray  # by slot: all ones where the explained row is outside
    beta: FloatArray  # by a
    word_indices: IntArray
    row_bitsets: IntArray
    weights: FloatArray
    slot_row_bitsets: IntArray  # the subset of `row_bitsets` that is outside on one slot
    slot_weight_sums: FloatArray  # by slot
    mixed_pair_terms: FloatArray  # by slot
    accumulator_indices: (
        IntArray  # (slots, slots): accumulator index of each pair, and on the diagonal of each player
    )


def add_deep_leaves(
    nodes: NodeArray,
    background_state: TraversalState,
    n_rows: int,
    n_background: int,
    state: TraversalState,
    accumulators: Accumulators,
) -> None:
    """Add to `accumulators` the contribution of one background tile with `n_rows` of `n_background` rows."""
    n_slots = round_up_to_multiple(int(nodes["n_slots"].max()), UNROLL_FACTOR)
    n_words = BACKGROUND_TILE_ROWS // ROWS_PER_WORD + n_slots + 1 + UNROLL_FACTOR

    def allocate_ints(*shape: int) -> IntArray:
        return allocate_aligned_zeros(shape, np.int32)

    def allocate_vectors(vector_count: int) -> FloatArray:
        return allocate_aligned_zeros((vector_count, LANES), np.float32)

    outside_bits, tile_size = allocate_ints(n_words, n_slots), BACKGROUND_TILE_ROWS
    packed_background = _PackedBackground(
        outside_bits,
        outside_bits.view(np.uint16),
        *map(allocate_ints, (n_words, n_words, tile_size, n_slots + 1, tile_size, n_words * ROWS_PER_WORD)),
    )
    matches = _Matches(
        allocate_ints(n_slots, LANES),
        allocate_vectors(n_slots + 1),
        allocate_ints(n_words + 1),
        allocate_ints(n_words + 1, LANES),
        allocate_vectors(n_words + 1),
        allocate_ints(n_words + 1, LANES),
        allocate_vectors(n_slots),
        allocate_vectors(n_slots),
        np.zeros((n_slots, n_slots), np.uint64),
    )
    _add_leaf_contributions(
        nodes, background_state, n_rows, 1 / n_background, state, accumulators, packed_background, matches
    )


@jit_inline
def _sort_background(
    n_slots: int, background_state: TraversalState, n_rows: int, packed_background: _PackedBackground
) -> int:
    """Fill `packed_background.sorted_index` by a counting sort on a, and return the number of words."""
    sorted_index, bucket_ends, one = (
        packed_background.sorted_index,
        packed_background.bucket_ends,
        splat(np.int32(1)),
    )
    for vector_index in range(background_state.columns.shape[1] // LANES):
        outside_count = splat(np.int32(n_slots))
        for slot in range(n_slots):
            outside_count = select(
                is_inside(background_state, background_state.last_edge_depth[slot], vector_index),
                outside_count - one,
                outside_count,
            )
        store(sorted_index, vector_index * LANES, outside_count)
    for a in range(n_slots + 1):
        bucket_ends[a] = 0
    for row in range(n_rows):
        bucket_ends[np.uint32(sorted_index[row])] += 1
    n_words = 0
    for a in range(n_slots + 1):
        bucket_size, bucket_ends[a] = bucket_ends[a], n_words * ROWS_PER_WORD
        for word_start in range(0, bucket_size, ROWS_PER_WORD):
            packed_background.valid_bits[n_words], packed_background.outside_counts[n_words] = (
                (1 << min(bucket_size - word_start, ROWS_PER_WORD)) - 1,
                a,
            )
            n_words += 1
    for word in range(n_words, n_words + UNROLL_FACTOR):
        packed_background.valid_bits[word] = 0
    for row in range(n_rows):
        bucket = np.uint32(sorted_index[row])
        sorted_index[row] = bucket_ends[bucket]
        bucket_ends[bucket] += 1
    return n_words


@jit_inline
def _pack_background(
    n_slots: int,
    background_state: TraversalState,
    n_rows: int,
    n_words: int,
    packed_background: _PackedBackground,
) -> None:
    for start_slot in range(0, n_slots, 32):
        end_slot = min(start_slot + 32, n_slots)
        compute_patterns(background_state, start_slot, end_slot, packed_background.patterns)
        for row in range(n_rows):
            packed_background.sorted_patterns[np.uint32(packed_background.sorted_index[row])] = (
                packed_background.patterns[row]
            )
        for word in range(n_words):
            low_patterns, high_patterns = (
                load(packed_background.sorted_patterns, word * ROWS_PER_WORD),
                load(packed_background.sorted_patterns, word * ROWS_PER_WORD + LANES),
            )
            bit, empty_mask = splat(np.int32(1)), splat(np.int32(0))
            for slot in range(start_slot, end_slot):
                packed_background.outside_bits_uint16[word, np.uint64(2 * slot)] = to_bits(
                    low_patterns & bit == empty_mask
                )
                packed_background.outside_bits_uint16[word, np.uint64(2 * slot + 1)] = to_bits(
                    high_patterns & bit == empty_mask
                )
                bit += bit


@jit_inline
def _get_word_index(matches: _Matches, match_index: int) -> Any:
    """Return the word index of `match_index` as uint32, which avoids numba's negative-index check."""
    return np.uint32(matches.word_indices[np.uint64(match_index)])


@jit_inline
def _count_bits(row_bitsets: Any) -> Any:
    return convert_dtype(popcount(row_bitsets), np.float32)


@jit_inline
def _divide_clamped(numerator: Any, denominator: Any) -> Any:
    """Return `numerator / max(denominator, 1)`. Lanes with a denominator below 1 are never used."""
    one = splat(np.float32(1))
    return numerator / select(denominator < one, one, denominator)


@jit_inline
def _find_matches(
    n_slots: int,
    n_words: int,
    state: TraversalState,
    vector_index: int,
    packed_background: _PackedBackground,
    matches: _Matches,
) -> Any:
    """Fill `matches`, except for its weights, and return the number of matches and b."""
    empty_mask, full_mask, one = splat(np.int32(0)), splat(np.int32(-1)), splat(np.float32(1))
    b = splat(np.float32(0))
    for slot in range(n_slots):
        inside_mask = is_inside(state, state.last_edge_depth[slot], vector_index)
        store(matches.outside_masks, slot * LANES, select(inside_mask, empty_mask, full_mask))
        b = select(inside_mask, b, b + one)
    beta, a = one, one
    for outside_count in range(packed_background.outside_counts[n_words - 1] + 1):
        store(matches.beta, outside_count * LANES, beta)
        beta *= a / (a + b)
        a += one
    n_matches = 0
    for first_word in range(0, n_words, UNROLL_FACTOR):
        words = packed_background.outside_bits[np.uint64(first_word) :]
        conflicts_0 = conflicts_1 = conflicts_2 = conflicts_3 = empty_mask
        for slot in range(n_slots):
            outside_mask = load(matches.outside_masks, slot * LANES)
            conflicts_0 |= outside_mask & splat(words[0, np.uint64(slot)])
            conflicts_1 |= outside_mask & splat(words[1, np.uint64(slot)])
            conflicts_2 |= outside_mask & splat(words[2, np.uint64(slot)])
            conflicts_3 |= outside_mask & splat(words[3, np.uint64(slot)])
        n_matches = _append_match(first_word, conflicts_0, n_matches, packed_background, matches)
        n_matches = _append_match(first_word + 1, conflicts_1, n_matches, packed_background, matches)
        n_matches = _append_match(first_word + 2, conflicts_2, n_matches, packed_background, matches)
        n_matches = _append_match(first_word + 3, conflicts_3, n_matches, packed_background, matches)
    return n_matches, b


@jit_inline
def _append_match(
    word: int, conflict_mask: Any, n_matches: int, packed_background: _PackedBackground, matches: _Matches
) -> int:
    row_bitsets = (conflict_mask ^ splat(np.int32(-1))) & splat(packed_background.valid_bits[np.uint64(word)])
    matches.word_indices[np.uint64(n_matches)] = word
    store(matches.row_bitsets, n_matches * LANES, row_bitsets)
    return n_matches + (to_bits(row_bitsets != splat(np.int32(0))) != 0)


@jit_inline
def _sum_outside_weights(
    n_slots: int,
    n_matches: int,
    row_bitsets: IntArray,
    packed_background: _PackedBackground,
    matches: _Matches,
    totals: FloatArray,
) -> None:
    """Write to `totals`, for each of `n_slots` slots, the weighted count of `row_bitsets` outside on it."""
    for first_slot in range(0, n_slots, UNROLL_FACTOR):
        sum_0 = sum_1 = sum_2 = sum_3 = splat(np.float32(0))
        for match_index in range(n_matches):
            outside_bits = packed_background.outside_bits[
                _get_word_index(matches, match_index), np.uint64(first_slot) :
            ]
            match_rows, weight = (
                load(row_bitsets, match_index * LANES),
                load(matches.weights, match_index * LANES),
            )
            sum_0 = multiply_add(_count_bits(match_rows & splat(outside_bits[0])), weight, sum_0)
            sum_1 = multiply_add(_count_bits(match_rows & splat(outside_bits[1])), weight, sum_1)
            sum_2 = multiply_add(_count_bits(match_rows & splat(outside_bits[2])), weight, sum_2)
            sum_3 = multiply_add(_count_bits(match_rows & splat(outside_bits[3])), weight, sum_3)
        store(totals, first_slot * LANES, sum_0)
        store(totals, (first_slot + 1) * LANES, sum_1)
        store(totals, (first_slot + 2) * LANES, sum_2)
        store(totals, (first_slot + 3) * LANES, sum_3)


@jit_inline
def _add_shapley_values(
    n_slots: int,
    n_matches: int,
    b: Any,
    scale: Any,
    offset: int,
    accumulators: Accumulators,
    packed_background: _PackedBackground,
    matches: _Matches,
) -> None:
    outside_term = zero = splat(np.float32(0))
    for match_index in range(n_matches):
        a = packed_background.outside_counts[_get_word_index(matches, match_index)]
        beta = load(matches.beta, a * LANES)
        outside_term = multiply_add(
            _count_bits(load(matches.row_bitsets, match_index * LANES)), beta, outside_term
        )
        store(matches.weights, match_index * LANES, beta * splat(np.float32(1) / np.float32(max(a, 1))))
    outside_term = zero - _divide_clamped(outside_term, b)
    _sum_outside_weights(
        n_slots, n_matches, matches.row_bitsets, packed_background, matches, matches.slot_weight_sums
    )
    for slot in range(n_slots):
        is_outside = load(matches.outside_masks, slot * LANES) != splat(np.int32(0))
        term = select(is_outside, outside_term, load(matches.slot_weight_sums, slot * LANES))
        add_terms(
            accumulators.float32_sums[matches.accumulator_indices[np.uint64(slot), np.uint64(slot)]],
            offset,
            term * scale,
        )


@jit_inline
def _add_interactions(
    n_slots: int,
    n_matches: int,
    b: Any,
    scale: Any,
    offset: int,
    accumulators: Accumulators,
    packed_background: _PackedBackground,
    matches: _Matches,
) -> None:
    """Add w · β · (a + b) / d for each pair, with d = a (a − 1), −a b or b (b − 1).

    The three cases are that the explained row is outside on neither, one or both players of the pair.
    `matches.weights` must contain β / a, as written by `_add_shapley_values`.
    """
    both_outside_term = zero = splat(np.float32(0))
    one, empty_mask = splat(np.float32(1)), splat(np.int32(0))
    negative_inverse_b = zero - _divide_clamped(one, b)
    for match_index in range(n_matches):
        outside_count = packed_background.outside_counts[_get_word_index(matches, match_index)]
        a_plus_b = splat(np.float32(outside_count)) + b
        both_outside_term = multiply_add(
            _count_bits(load(matches.row_bitsets, match_index * LANES)),
            load(matches.beta, outside_count * LANES) * a_plus_b,
            both_outside_term,
        )
        store(matches.weights, match_index * LANES, load(matches.weights, match_index * LANES) * a_plus_b)
    both_outside_term = _divide_clamped(both_outside_term, b * (b - one))
    _sum_outside_weights(
        n_slots, n_matches, matches.row_bitsets, packed_background, matches, matches.mixed_pair_terms
    )
    for match_index in range(n_matches):
        a_minus_one = np.float32(
            max(packed_background.outside_counts[_get_word_index(matches, match_index)] - 1, 1)
        )
        store(
            matches.weights,
            match_index * LANES,
            load(matches.weights, match_index * LANES) * splat(np.float32(1) / a_minus_one),
        )
    for slot in range(n_slots):
        for match_index in range(n_matches):
            outside_bits = splat(
                packed_background.outside_bits[_get_word_index(matches, match_index), np.uint64(slot)]
            )
            store(
                matches.slot_row_bitsets,
                match_index * LANES,
                load(matches.row_bitsets, match_index * LANES) & outside_bits,
            )
        _sum_outside_weights(
            slot, n_matches, matches.slot_row_bitsets, packed_background, matches, matches.slot_weight_sums
        )
        mixed_term = load(matches.mixed_pair_terms, slot * LANES) * negative_inverse_b
        store(matches.mixed_pair_terms, slot * LANES, mixed_term)
        is_slot_outside = load(matches.outside_masks, slot * LANES) != empty_mask
        for other_slot in range(slot):
            term = select(
                load(matches.outside_masks, other_slot * LANES) != empty_mask,
                select(is_slot_outside, both_outside_term, mixed_term),
                select(
                    is_slot_outside,
                    load(matches.mixed_pair_terms, other_slot * LANES),
                    load(matches.slot_weight_sums, other_slot * LANES),
                ),
            )
            add_terms(
                accumulators.float32_sums[
                    matches.accumulator_indices[np.uint64(slot), np.uint64(other_slot)]
                ],
                offset,
                term * scale,
            )


@jit_kernel
def _add_leaf_contributions(
    nodes: Any,
    background_state: TraversalState,
    n_rows: int,
    row_weight: float,
    state: TraversalState,
    accumulators: Accumulators,
    packed_background: _PackedBackground,
    matches: _Matches,
) -> None:
    for node in nodes:
        for tile_state in (background_state, state):
            visit_node(node, tile_state)
            if node.feature < 0:
                find_slots(node.depth, tile_state)
        if node.feature >= 0:
            continue
        n_slots, scale = node.n_slots, splat(np.float32(node.value * row_weight))
        n_words = _sort_background(n_slots, background_state, n_rows, packed_background)
        _pack_background(n_slots, background_state, n_rows, n_words, packed_background)
        for slot in range(n_slots):
            player = state.player_of_slot[slot]
            matches.accumulator_indices[slot, slot] = player
            reserve_term(accumulators, player)
            for other_slot in range(slot if len(accumulators.pair_index) else 0):
                matches.accumulator_indices[slot, other_slot] = accumulators.pair_index[
                    player, state.player_of_slot[other_slot]
                ]
                reserve_term(accumulators, matches.accumulator_indices[slot, other_slot])
        for vector_index in range(state.columns.shape[1] // LANES):
            n_matches, b = _find_matches(n_slots, n_words, state, vector_index, packed_background, matches)
            _add_shapley_values(
                n_slots, n_matches, b, scale, vector_index * LANES, accumulators, packed_background, matches
            )
            if len(accumulators.pair_index):
                half_scale = scale * splat(np.float32(0.5))
                _add_interactions(
                    n_slots,
                    n_matches,
                    b,
                    half_scale,
                    vector_index * LANES,
                    accumulators,
                    packed_background,
                    matches,
                )
