"""Traverse all paths of a tree for a tile of rows, represented as bitsets.

A leaf is a box on the distinct players of its path. These are assigned *slots* 0, 1, ... in order of first
occurrence. A row's *pattern* at a leaf is the set of slots on which the row is inside the box. Only this
module evaluates split conditions; the Shapley kernels read the resulting bitsets.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shapward.array_types import BoolArray, FloatArray, IntArray
from shapward.trees.ensemble import Ensemble
from shapward.trees.jit import allocate_aligned_zeros, jit_inline, jit_kernel, round_up_to_multiple
from shapward.trees.simd import LANES, convert_dtype, from_bits, gather, load, select, splat, store, to_bits

NODE_DTYPE = np.dtype(
    [
        ("threshold", "f8"),
        ("value", "f8"),
        ("path_probability", "f8"),  # the fraction of the root's cover that reaches this node
        ("cover_ratio", "f4"),  # the fraction of the parent's cover that reaches this node
        ("zero_fraction", "f4"),  # the product of the cover ratios of this player's edges on the path
        ("feature", "i4"),  # -1 at a leaf
        ("category_set", "i4"),
        ("depth", "i4"),
        ("n_slots", "i4"),  # distinct players on the path
        ("player", "i4"),  # of the edge into this node, like the next two
        ("slot", "i4"),
        ("previous_depth", "i4"),  # the depth of that player's last edge before this one, or 0
        ("missing_left", "?"),
        ("is_left", "?"),
    ],
    align=True,
)
NodeArray = NDArray[np.void]
"""`NODE_DTYPE` records of complete or pruned trees, in preorder."""

ROWS_PER_WORD = 32
"""The width of a tile is padded to a multiple of this many rows."""

BACKGROUND_TILE_ROWS = 1024


class TraversalState(NamedTuple):
    """A tile of rows and its state along the current path. Bitsets store 16 rows per element."""

    columns: FloatArray  # (features, width)
    category_sets: IntArray  # uint8
    left_bits: IntArray  # (depth, bitset): the rows that the split at this depth sends left
    inside_bits: IntArray  # (depth, bitset): the rows that follow all edges so far of this edge's player
    edges: IntArray  # (depth, 2): the slot and the player of each edge
    last_edge_depth: IntArray  # by slot: the depth of its last edge
    player_of_slot: IntArray


def create_traversal_state(rows: FloatArray, category_sets: BoolArray, max_depth: int) -> TraversalState:
    """Return the initial state of `rows` (rows, features) for trees of depth at most `max_depth`."""
    columns = allocate_aligned_zeros(
        (rows.shape[1], round_up_to_multiple(len(rows), ROWS_PER_WORD)), np.float64
    )
    columns[:, : len(rows)] = rows.T
    n_bits = round_up_to_multiple(len(rows), LANES * LANES)
    left_bits, inside_bits = allocate_aligned_zeros((2, max_depth + 1, n_bits // LANES), np.uint16)
    inside_bits[0] = np.packbits(np.arange(n_bits) < len(rows), bitorder="little").view(np.uint16)
    last_edge_depth, player_of_slot = np.zeros((2, max_depth + 1), np.int32)
    edges = np.zeros((max_depth + 1, 2), np.int32)
    category_sets_uint8 = np.require(category_sets, np.bool_, ["C", "W"]).view(np.uint8)
    return TraversalState(
        columns, category_sets_uint8, left_bits, inside_bits, edges, last_edge_depth, player_of_slot
    )


def build_node_array(
    ensemble: Ensemble, player_of_feature: IntArray, start_tree: int, end_tree: int
) -> NodeArray:
    """Return the node records of trees `start_tree` to `end_tree` (exclusive) of `ensemble`."""
    node_slice = slice(ensemble.tree_offsets[start_tree], ensemble.tree_offsets[end_tree])
    nodes = np.zeros(node_slice.stop - node_slice.start, NODE_DTYPE)
    for field in ("threshold", "value", "feature", "category_set", "missing_left"):
        nodes[field] = getattr(ensemble, field)[node_slice]
    _trace_paths(
        nodes,
        (ensemble.right[node_slice] - node_slice.start).astype(np.int32),
        np.array(ensemble.cover[node_slice], np.float64),
        np.array(player_of_feature, np.int32),
        np.empty(len(nodes), np.int32),
    )
    return nodes


@jit_kernel
def _trace_paths(
    nodes: Any, right: IntArray, cover: FloatArray, player_of_feature: IntArray, path: IntArray
) -> None:
    for node_index in range(len(nodes)):
        node = nodes[node_index]
        path[node.depth] = node_index
        if node.depth == 0:
            node.path_probability, node.zero_fraction = 1.0, 1.0
        if node.feature < 0:
            continue
        player, previous_depth = player_of_feature[node.feature], node.depth
        while previous_depth > 0 and nodes[path[previous_depth]].player != player:
            previous_depth -= 1
        previous_node = nodes[path[previous_depth]]
        children_cover = cover[node_index + 1] + cover[right[node_index]]
        for side in range(2):
            child_index = right[node_index] if side else node_index + 1
            child, cover_ratio = (
                nodes[child_index],
                cover[child_index] / children_cover if children_cover > 0 else 0.5,
            )
            child.depth, child.is_left = node.depth + 1, side == 0
            child.player, child.previous_depth = player, previous_depth
            child.slot = previous_node.slot if previous_depth else node.n_slots
            child.n_slots = node.n_slots + (previous_depth == 0)
            child.cover_ratio, child.zero_fraction = cover_ratio, previous_node.zero_fraction * cover_ratio
            child.path_probability = node.path_probability * cover_ratio


def prune_nodes(nodes: NodeArray, leaf_mask: BoolArray) -> NodeArray:
    """Return the leaves of `nodes` selected by `leaf_mask` (nodes,), and their ancestors."""
    retained_mask = leaf_mask & (nodes["feature"] < 0)
    _mark_paths(nodes, retained_mask, np.zeros(len(nodes) + 1, np.bool_))
    return nodes if retained_mask.all() else nodes.take(np.flatnonzero(retained_mask))


@jit_kernel
def _mark_paths(nodes: Any, retained_mask: BoolArray, is_marked_at_depth: BoolArray) -> None:
    for node_index in range(len(nodes) - 1, -1, -1):
        depth = nodes[node_index].depth
        retained_mask[node_index] |= is_marked_at_depth[depth + 1]
        is_marked_at_depth[depth + 1] = False
        is_marked_at_depth[depth] |= retained_mask[node_index]


@jit_inline
def visit_node(node: Any, state: TraversalState) -> None:
    """Update `state` for `node`, which must be the next node in preorder."""
    depth, stride = node.depth, state.inside_bits.shape[1]
    if depth:
        state.edges[depth, 0], state.edges[depth, 1] = node.slot, node.player
        flip_mask = splat(np.uint16(0 if node.is_left else 0xFFFF))
        for offset in range(0, stride, LANES):
            edge_mask = load(state.left_bits, (depth - 1) * stride + offset) ^ flip_mask
            store(
                state.inside_bits,
                depth * stride + offset,
                load(state.inside_bits, node.previous_depth * stride + offset) & edge_mask,
            )
    if node.feature >= 0:
        evaluate_split(node, state)


@jit_inline
def evaluate_split(node: Any, state: TraversalState) -> None:
    """Write the bitset of rows that go left at `node` to `state.left_bits[node.depth]`."""
    columns, left_bits, tile_width = state.columns, state.left_bits[node.depth], state.columns.shape[1]
    start, threshold = node.feature * tile_width, splat(node.threshold)
    if node.category_set >= 0:
        category_set, zero = state.category_sets[node.category_set], splat(0.0)
        missing_left_mask = 0xFFFF if node.missing_left else 0
        for vector_index in range(tile_width // LANES):
            codes = load(columns, start + vector_index * LANES)
            is_valid_code = (zero <= codes) & (codes < splat(np.float64(len(category_set))))
            is_member = gather(
                category_set, convert_dtype(select(is_valid_code, codes, zero), np.int32)
            ) != splat(np.uint8(0))
            left_bits[vector_index] = (
                to_bits(is_valid_code & is_member) | to_bits(codes != codes) & missing_left_mask
            )
    elif node.missing_left:
        for vector_index in range(tile_width // LANES):
            left_bits[vector_index] = ~to_bits(threshold <= load(columns, start + vector_index * LANES))
    else:
        for vector_index in range(tile_width // LANES):
            left_bits[vector_index] = to_bits(load(columns, start + vector_index * LANES) < threshold)


@jit_inline
def find_slots(depth: int, state: TraversalState) -> None:
    """Fill `state.last_edge_depth` and `state.player_of_slot` for the current path down to `depth`."""
    for edge in range(1, depth + 1):
        slot = np.uint32(state.edges[edge, 0])
        state.last_edge_depth[slot], state.player_of_slot[slot] = edge, state.edges[edge, 1]


@jit_inline
def is_inside(state: TraversalState, depth: int, vector_index: int) -> Any:
    """Return a boolean vector: whether each of the 16 rows of `vector_index` is inside at `depth`."""
    return from_bits(state.inside_bits[np.uint64(depth), np.uint64(vector_index)])


@jit_inline
def compute_patterns(state: TraversalState, start_slot: int, end_slot: int, patterns: IntArray) -> None:
    """Write each row's int32 pattern on slots `start_slot` to `end_slot` (at most 32) to `patterns`.

    `find_slots` must be called first.
    """
    for vector_index in range(0, state.columns.shape[1] // LANES, 2):
        low_patterns = high_patterns = splat(np.int32(0))
        bit = splat(np.int32(1))
        for slot in range(start_slot, end_slot):
            depth = state.last_edge_depth[np.uint64(slot)]
            low_patterns = select(is_inside(state, depth, vector_index), low_patterns | bit, low_patterns)
            high_patterns = select(
                is_inside(state, depth, vector_index + 1), high_patterns | bit, high_patterns
            )
            bit += bit
        store(patterns, vector_index * LANES, low_patterns)
        store(patterns, vector_index * LANES + LANES, high_patterns)
