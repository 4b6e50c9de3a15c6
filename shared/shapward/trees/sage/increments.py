"""Compute the increments of an ensemble's restricted prediction as players are added to a coalition.

A tree is a constant plus, at each split, a gain for the rows that reach its light child (the one with less
cover). A hybrid of a row and a background row reaches a node if the row satisfies the splits on known players
and the background row satisfies the others. The hybrids at a node are therefore the product of a row bitset
and a background bitset. Adding a player changes only the subtrees rooted at that player's splits. No table is
built per path, so the cost is linear in the depth.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import njit, uint32, uint64

from shapward.array_types import BoolArray, FloatArray, IntArray
from shapward.trees.ensemble import Ensemble
from shapward.trees.jit import allocate_aligned_zeros, jit_inline, jit_kernel, round_up_to_multiple
from shapward.trees.sage.split_masks import VECTOR_BITS, WORD_BITS, SplitMaskBuilder, SplitMasks
from shapward.trees.simd import LANES, from_bits, load, popcount, reduce_sum, select, splat, store

MAX_ROWS = VECTOR_BITS

_SPLIT_DTYPE = np.dtype(
    [
        ("parent", np.int32),  # -1 at a root
        ("subtree_end", np.uint32),  # one past the last split of its subtree
        ("player", np.uint32),
        ("slot", np.uint32),  # twice the depth, plus one if it is its parent's heavy child
        ("flip_mask", np.uint32),  # all ones if its light child is the right child
        ("gain", np.float32),
    ]
)
_ALL_BITS = 0xFFFFFFFF
_ROWS_AFTER_OFFSET, _BACKGROUND_BEFORE_OFFSET = LANES, 2 * LANES


class _TraversalState(NamedTuple):
    splits: np.ndarray
    player_rank: IntArray  # by player: the step at which it is added
    row_bits: IntArray
    row_mask_index: IntArray
    background_bits: IntArray
    background_mask_index: IntArray
    bitsets: IntArray
    """By slot: bitsets of the node's rows before and after the step, then the same for background rows."""
    bitsets_uint16: IntArray
    """A uint16 view of `bitsets`. Each element masks one vector of floats."""


class MarginIncrements:
    """An ensemble's splits in the layout for SAGE. Each `permutation` must include all players they use."""

    def __init__(self, ensemble: Ensemble, player_of_feature: IntArray) -> None:
        is_split, n_players = ensemble.feature >= 0, int(player_of_feature.max()) + 1
        self.encode_rows = SplitMaskBuilder(ensemble).build_masks
        self._splits = np.zeros(is_split.sum(), _SPLIT_DTYPE)
        self._splits["player"] = player_of_feature[ensemble.feature[is_split]]
        split_index_of_node: IntArray = np.cumsum(is_split) - is_split
        is_subtree_root = _build_split_records(
            ensemble.right, ensemble.value, ensemble.cover, split_index_of_node, n_players, self._splits
        )
        self._subtree_roots, root_players = (
            np.flatnonzero(is_subtree_root),
            self._splits["player"][is_subtree_root],
        )
        player_ends = np.cumsum(np.bincount(root_players, minlength=n_players))
        self._subtree_roots_by_player = np.split(
            self._subtree_roots[np.argsort(root_players, kind="stable")], player_ends[:-1]
        )
        self._n_slots = int(self._splits["slot"].max(initial=0)) + 4

    def compute_mean_increments(
        self, rows: SplitMasks, background: SplitMasks, permutation: IntArray
    ) -> FloatArray:
        """Return the increment of each row's mean margin over `background`, with shape (steps, rows)."""
        increments = allocate_aligned_zeros(
            (len(permutation), round_up_to_multiple(rows.n_rows, LANES)), np.float32
        )
        _add_player_increments(
            *self._create_state(rows, background, permutation), self._subtree_roots, increments, False
        )
        return np.divide(increments[:, : rows.n_rows], background.n_rows, dtype=np.float64)

    def make_margin_updater(
        self, rows: SplitMasks, background: SplitMasks, permutation: IntArray, margins: FloatArray
    ) -> Callable[[int], None]:
        """Return a function that updates the hybrids' `margins`; call it per player of `permutation`.

        `margins` is float32 with shape (rows, background rows padded to a multiple of `LANES`).
        """
        state = self._create_state(rows, background, permutation)
        return lambda player: _add_player_increments(
            *state, self._subtree_roots_by_player[player], margins, True
        )

    def _create_state(
        self, rows: SplitMasks, background: SplitMasks, permutation: IntArray
    ) -> _TraversalState:
        if rows.n_rows > MAX_ROWS:
            raise ValueError(f"rows.n_rows must be at most {MAX_ROWS}, got {rows.n_rows}.")
        player_rank = np.zeros(len(self._subtree_roots_by_player), np.int64)
        player_rank[permutation] = np.arange(len(permutation))
        bitsets = allocate_aligned_zeros((self._n_slots, 2 * (LANES + background.bits.shape[1])), np.uint32)
        return _TraversalState(
            self._splits, player_rank, *rows[:2], *background[:2], bitsets, bitsets.view(np.uint16)
        )


@njit(nogil=True, cache=True)
def _build_split_records(
    right: IntArray,
    value: FloatArray,
    cover: FloatArray,
    split_index_of_node: IntArray,
    n_players: int,
    splits: np.ndarray,
) -> BoolArray:
    """Fill `splits` in place and return the mask of splits that have no ancestor on the same player."""
    heavy_path_value = value.copy()  # the value of the leaf reached by always taking the heavy child
    subtree_end = split_index_of_node.copy()
    for node in range(len(right) - 1, -1, -1):
        if right[node] >= 0:
            split, light_child, heavy_child = splits[split_index_of_node[node]], node + 1, right[node]
            subtree_end[node] = subtree_end[right[node]]
            split.parent, split.subtree_end = -1, subtree_end[node]
            if cover[light_child] > cover[heavy_child]:
                light_child, heavy_child, split.flip_mask = heavy_child, light_child, _ALL_BITS
            heavy_path_value[node], split.gain = (
                heavy_path_value[heavy_child],
                heavy_path_value[light_child] - heavy_path_value[heavy_child],
            )
            for child in (light_child, heavy_child):
                if right[child] >= 0:
                    splits[split_index_of_node[child]].parent = split_index_of_node[node]
                    splits[split_index_of_node[child]].slot = child == heavy_child
    is_subtree_root = np.zeros(len(splits), np.bool_)
    player_subtree_end = np.zeros(n_players, np.int64)
    for split_index in range(len(splits)):
        split = splits[split_index]
        if split.parent >= 0:
            split.slot += (splits[split.parent].slot | 1) + 1
        if player_subtree_end[split.player] <= split_index:
            is_subtree_root[split_index], player_subtree_end[split.player] = True, split.subtree_end
    return is_subtree_root


@jit_kernel
def _add_player_increments(
    splits: np.ndarray,
    player_rank: IntArray,
    row_bits: IntArray,
    row_mask_index: IntArray,
    background_bits: IntArray,
    background_mask_index: IntArray,
    bitsets: IntArray,
    bitsets_uint16: IntArray,
    subtree_roots: IntArray,
    out: FloatArray,
    is_per_hybrid: bool,
) -> None:
    """Add to `out` the increment of each subtree in `subtree_roots` when its root's player is added.

    `out` has shape (rows, background rows) if `is_per_hybrid`. Otherwise it has shape (steps, rows) and
    contains sums over the background.
    """
    # Numba dispatches separate array arguments from Python much faster than a tuple.
    state = _TraversalState(
        splits,
        player_rank,
        row_bits,
        row_mask_index,
        background_bits,
        background_mask_index,
        bitsets,
        bitsets_uint16,
    )
    for subtree_root in subtree_roots:
        step = player_rank[splits[uint64(subtree_root)].player]
        _initialize_subtree_root(state, uint64(subtree_root), step)
        for split_index in range(uint64(subtree_root), uint64(splits[uint64(subtree_root)].subtree_end)):
            light_slot, gain = uint64((splits[split_index].slot | 1) + 1), splits[split_index].gain
            n_before, n_after = _propagate_to_children(state, split_index, light_slot, step)
            if is_per_hybrid:
                _update_hybrid_margins(state, light_slot, gain, out)
            else:
                _update_row_sums(
                    state, light_slot, gain * np.float32(n_before), gain * np.float32(n_after), out, step
                )


@jit_inline
def _initialize_subtree_root(state: _TraversalState, subtree_root: int, step: int) -> None:
    """Fill the bitsets of `subtree_root`. No ancestor uses its player, so `step` does not change them."""
    splits, bitsets, n_words = state.splits, state.bitsets, state.background_bits.shape[1]
    slot_offset = splits[subtree_root].slot * bitsets.shape[1]
    row_bitset = load(state.row_bits, 0)
    for word in range(0, n_words, LANES):
        background_bitset, child = load(state.background_bits, word), subtree_root
        while splits[child].parent >= 0:
            parent_index = uint64(splits[child].parent)
            flip_mask = splat(uint32(splits[parent_index].flip_mask ^ (_ALL_BITS * (splits[child].slot & 1))))
            known_mask = uint32(_ALL_BITS * (state.player_rank[splits[parent_index].player] < step))
            row_bitset &= (
                load(state.row_bits, state.row_mask_index[parent_index] * LANES) ^ flip_mask
            ) | splat(uint32(known_mask ^ _ALL_BITS))
            background_bitset &= (
                load(state.background_bits, state.background_mask_index[parent_index] * n_words + word)
                ^ flip_mask
            ) | splat(known_mask)
            child = parent_index
        store(bitsets, slot_offset + _BACKGROUND_BEFORE_OFFSET + word, background_bitset)
        store(bitsets, slot_offset + _BACKGROUND_BEFORE_OFFSET + n_words + word, background_bitset)
    store(bitsets, slot_offset, row_bitset)
    store(bitsets, slot_offset + _ROWS_AFTER_OFFSET, row_bitset)


@jit_inline
def _propagate_to_children(
    state: _TraversalState, split_index: int, light_slot: int, step: int
) -> tuple[int, int]:
    """Fill the children's bitsets; return the light child's background counts before and after `step`."""
    split, bitsets, n_words = state.splits[split_index], state.bitsets, state.background_bits.shape[1]
    flip_mask, split_player_rank = splat(split.flip_mask), state.player_rank[split.player]
    known_before_mask, known_after_mask = (
        uint32(_ALL_BITS * (split_player_rank < step)),
        uint32(_ALL_BITS * (split_player_rank <= step)),
    )
    light_mask = load(state.row_bits, state.row_mask_index[split_index] * LANES) ^ flip_mask
    _partition_bitset(bitsets, split.slot, light_slot, 0, light_mask, known_before_mask ^ _ALL_BITS)
    _partition_bitset(
        bitsets, split.slot, light_slot, _ROWS_AFTER_OFFSET, light_mask, known_after_mask ^ _ALL_BITS
    )
    # Pack both counts into the 16-bit halves of a word, so that one horizontal sum computes both.
    counts = splat(uint32(0))
    for word in range(0, n_words, LANES):
        light_mask = (
            load(state.background_bits, state.background_mask_index[split_index] * n_words + word) ^ flip_mask
        )
        counts += _partition_bitset(
            bitsets, split.slot, light_slot, _BACKGROUND_BEFORE_OFFSET + word, light_mask, known_before_mask
        )
        counts += _partition_bitset(
            bitsets,
            split.slot,
            light_slot,
            _BACKGROUND_BEFORE_OFFSET + n_words + word,
            light_mask,
            known_after_mask,
        ) << splat(uint32(16))
    packed_counts = reduce_sum(counts)
    return packed_counts & 0xFFFF, packed_counts >> 16


@jit_inline
def _partition_bitset(
    bitsets: IntArray, parent_slot: int, light_slot: int, word: int, light_mask: Any, bypass_mask: int
) -> Any:
    """Partition one vector of a bitset by `light_mask`, or copy it to both children if `bypass_mask` is set.

    Return the light child's population count per lane.
    """
    slot_width, bypass_vector = bitsets.shape[1], splat(uint32(bypass_mask))
    parent_bitset = load(bitsets, np.int64(parent_slot) * slot_width + word)
    light_bitset = parent_bitset & (light_mask | bypass_vector)
    store(bitsets, np.int64(light_slot) * slot_width + word, light_bitset)
    store(
        bitsets,
        (np.int64(light_slot) + 1) * slot_width + word,
        (parent_bitset ^ light_bitset) | (parent_bitset & bypass_vector),
    )
    return popcount(light_bitset)


@jit_inline
def _update_row_sums(
    state: _TraversalState,
    slot: int,
    gain_before: float,
    gain_after: float,
    increments: FloatArray,
    step: int,
) -> None:
    for vector_index in range(uint64(increments.shape[1] // LANES)):
        offset = step * increments.shape[1] + np.int64(vector_index) * LANES
        sums = load(increments, offset)
        sums = select(from_bits(state.bitsets_uint16[slot, vector_index]), sums - splat(gain_before), sums)
        after_mask = from_bits(state.bitsets_uint16[slot, vector_index + uint64(2 * _ROWS_AFTER_OFFSET)])
        store(increments, offset, select(after_mask, sums + splat(gain_after), sums))


@jit_inline
def _update_hybrid_margins(state: _TraversalState, slot: int, gain: float, margins: FloatArray) -> None:
    """Update `margins` for the hybrids that enter or leave the node at `slot`.

    For a row that remains at the node, add `gain` for the new background rows. For a row that leaves it,
    subtract `gain` for all previous background rows.
    """
    bitsets, n_words = state.bitsets, state.background_bits.shape[1]
    before_offset = np.int64(slot) * bitsets.shape[1] + _BACKGROUND_BEFORE_OFFSET
    # The root's slot is no longer needed, so reuse it for the bitset of new background rows.
    for word in range(0, n_words, LANES):
        store(
            bitsets,
            _BACKGROUND_BEFORE_OFFSET + word,
            load(bitsets, before_offset + n_words + word) ^ load(bitsets, before_offset + word),
        )
    for word in range((len(margins) + WORD_BITS - 1) // WORD_BITS):
        pending_rows, rows_after = (
            np.int64(bitsets[slot, word]),
            np.int64(bitsets[slot, word + _ROWS_AFTER_OFFSET]),
        )
        while pending_rows:
            bit = pending_rows & -pending_rows
            pending_rows ^= bit
            is_at_node_after = (rows_after & bit) != 0
            source_slot, delta = (
                slot * uint64(not is_at_node_after),
                splat(gain * np.float32(2 * is_at_node_after - 1)),
            )
            row_offset = (WORD_BITS * word + popcount(bit - 1)) * margins.shape[1]
            for vector_index in range(uint64(margins.shape[1] // LANES)):
                offset = row_offset + np.int64(vector_index) * LANES
                sums = load(margins, offset)
                update_mask = from_bits(
                    state.bitsets_uint16[source_slot, uint64(2 * _BACKGROUND_BEFORE_OFFSET) + vector_index]
                )
                store(margins, offset, select(update_mask, sums + delta, sums))
