"""Tree-path values and interactions at any depth, by Gauss-Legendre quadrature.

Let z be the product of the cover ratios of a path's edges on one player, and o be 1 if the row follows them
all, else 0. With f(t) = z + t (o − z) and g = (o − z) / f, a leaf's term for player i is the integral over
[0, 1] of w · g_i · ∏ f, and for a pair that of w · g_i · g_j · ∏ f. For k players these are polynomials of
degree below k, so k / 2 points are exact. Products are computed top-down and their sums bottom-up; each edge
contributes its subtree sum times the change in its player's g. The cost is O(nodes · points).
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from shapward.array_types import FloatArray, IntArray
from shapward.trees.jit import allocate_aligned_zeros, jit_inline, jit_kernel
from shapward.trees.shapley.accumulators import Accumulators, add_terms, reserve_term
from shapward.trees.shapley.traversal import NodeArray, TraversalState, find_slots, is_inside, visit_node
from shapward.trees.simd import LANES, load, multiply_add, select, splat, store

MIN_PRODUCT = np.float32(1e-24)
"""Lower bound on products, because arithmetic on subnormal numbers is a hundred times slower."""


class _PathState(NamedTuple):
    points: FloatArray  # (3, points): t, its weight, and g outside
    node_indices: IntArray  # by depth
    inverse_f: FloatArray  # (depth, points): 1 / f inside
    g: FloatArray  # (depth, points): g inside
    factors: FloatArray  # (2, points): for the rows that stay inside at an edge, and for those that leave
    product: FloatArray  # (depth, width * points)
    subtree_sums: FloatArray  # (depth, width * points): the sum over the leaves so far
    edge_terms: FloatArray  # (width * points + width,)


@cache
def _compute_quadrature_points(n_points: int) -> FloatArray:
    roots, weights = np.polynomial.legendre.leggauss(n_points)
    return np.array([(1 + roots) / 2, weights / 2, -2 / (1 - roots)], np.float32)


def add_tree_path_values(nodes: NodeArray, state: TraversalState, accumulators: Accumulators) -> None:
    """Add the tree-path values of the unpruned trees in `nodes` to `accumulators`."""
    n_points = max((int(nodes["n_slots"].max()) + 1) // 2, 1)
    n_depths, tile_width, points = (
        len(state.inside_bits),
        state.columns.shape[1],
        _compute_quadrature_points(n_points),
    )
    inverse_f, g = np.ones((n_depths, n_points), np.float32), np.zeros((n_depths, n_points), np.float32)
    product, subtree_sums = allocate_aligned_zeros((2, n_depths, tile_width * n_points), np.float32)
    product[0] = np.tile(np.repeat(points[1], LANES), tile_width // LANES)
    factors, edge_terms = (
        np.zeros((2, n_points), np.float32),
        allocate_aligned_zeros((tile_width * (n_points + 1),), np.float32),
    )
    path = _PathState(
        points, np.zeros(n_depths, np.int64), inverse_f, g, factors, product, subtree_sums, edge_terms
    )
    _add_tree_contributions(nodes, state, accumulators, path)


@jit_inline
def _propagate_products(node: Any, state: TraversalState, path: _PathState) -> None:
    depth, previous_depth, z, one = node.depth, node.previous_depth, node.zero_fraction, np.float32(1)
    n_points, inside_factors, exit_factors = path.points.shape[1], path.factors[0], path.factors[1]
    for point in range(n_points):
        t, previous_inverse_f = path.points[0, point], path.inverse_f[previous_depth, point]
        f = z + t * (one - z)
        path.inverse_f[depth, point] = one / f
        path.g[depth, point] = (one - z) * path.inverse_f[depth, point]
        inside_factors[point], exit_factors[point] = (
            f * previous_inverse_f,
            z * (one - t) * previous_inverse_f,
        )
    is_leaf = node.feature < 0
    parent_values, node_values = (
        path.product[depth - 1],
        path.subtree_sums[depth] if is_leaf else path.product[depth],
    )
    ratio, min_product, value = (
        splat(node.cover_ratio),
        splat(MIN_PRODUCT),
        splat(np.float32(node.value if is_leaf else 1)),
    )
    for vector_index in range(state.columns.shape[1] // LANES):
        inside_mask, previous_inside_mask = (
            is_inside(state, depth, vector_index),
            is_inside(state, previous_depth, vector_index),
        )
        for point in range(n_points):
            offset = (vector_index * n_points + point) * LANES
            factor = select(
                inside_mask,
                splat(inside_factors[point]),
                select(previous_inside_mask, splat(exit_factors[point]), ratio),
            )
            product = load(parent_values, offset) * factor
            store(node_values, offset, select(product < min_product, min_product, product) * value)


@jit_inline
def _accumulate_edge(node: Any, state: TraversalState, accumulators: Accumulators, path: _PathState) -> None:
    depth, previous_depth, zero = node.depth, node.previous_depth, splat(np.float32(0))
    n_points, inside_factors, exit_factors = path.points.shape[1], path.factors[0], path.factors[1]
    for point in range(n_points):
        previous_g = path.g[previous_depth, point]
        inside_factors[point], exit_factors[point] = (
            path.g[depth, point] - previous_g,
            path.points[2, point] - previous_g,
        )
    accumulator, node_values, parent_values = (
        accumulators.float32_sums[reserve_term(accumulators, node.player)],
        path.subtree_sums[depth],
        path.subtree_sums[depth - 1],
    )
    for vector_index in range(state.columns.shape[1] // LANES):
        inside_term = exit_term = zero
        for point in range(n_points):
            offset = (vector_index * n_points + point) * LANES
            subtree_sums = load(node_values, offset)
            inside_term = multiply_add(subtree_sums, splat(inside_factors[point]), inside_term)
            exit_term = multiply_add(subtree_sums, splat(exit_factors[point]), exit_term)
            store(
                parent_values,
                offset,
                subtree_sums if node.is_left else subtree_sums + load(parent_values, offset),
            )
        exit_term = select(is_inside(state, previous_depth, vector_index), exit_term, zero)
        add_terms(
            accumulator,
            vector_index * LANES,
            select(is_inside(state, depth, vector_index), inside_term, exit_term),
        )


@jit_inline
def _add_interactions(node: Any, state: TraversalState, accumulators: Accumulators, path: _PathState) -> None:
    """Add the change in g at `node` times each other player's g. `_accumulate_edge` must run first."""
    depth, n_points, tile_width = node.depth, path.points.shape[1], state.columns.shape[1]
    inside_factors, exit_factors, zero = path.factors[0], path.factors[1], splat(np.float32(0))
    node_values, half = path.subtree_sums[depth], splat(np.float32(0.5))
    for vector_index in range(tile_width // LANES):
        inside_mask, previous_inside_mask = (
            is_inside(state, depth, vector_index),
            is_inside(state, node.previous_depth, vector_index),
        )
        outside_term = zero
        for point in range(n_points):
            offset = (vector_index * n_points + point) * LANES
            delta_g = select(
                inside_mask,
                splat(inside_factors[point]),
                select(previous_inside_mask, splat(exit_factors[point]), zero),
            )
            edge_terms = load(node_values, offset) * half * delta_g
            store(path.edge_terms, offset, edge_terms)
            outside_term = multiply_add(edge_terms, splat(path.points[2, point]), outside_term)
        store(path.edge_terms, tile_width * n_points + vector_index * LANES, outside_term)
    find_slots(depth, state)
    for slot in range(node.n_slots):
        if slot == node.slot:
            continue
        accumulator = accumulators.float32_sums[
            reserve_term(accumulators, accumulators.pair_index[node.player, state.player_of_slot[slot]])
        ]
        last_edge_depth = state.last_edge_depth[slot]
        g = path.g[last_edge_depth]
        for vector_index in range(tile_width // LANES):
            term = zero
            for point in range(n_points):
                term = multiply_add(
                    load(path.edge_terms, (vector_index * n_points + point) * LANES), splat(g[point]), term
                )
            outside_term = load(path.edge_terms, tile_width * n_points + vector_index * LANES)
            add_terms(
                accumulator,
                vector_index * LANES,
                select(is_inside(state, last_edge_depth, vector_index), term, outside_term),
            )


@jit_kernel
def _add_tree_contributions(
    nodes: Any, state: TraversalState, accumulators: Accumulators, path: _PathState
) -> None:
    for node_index in range(len(nodes)):
        node = nodes[node_index]
        visit_node(node, state)
        if node.depth == 0:
            continue
        path.node_indices[node.depth] = node_index
        _propagate_products(node, state, path)
        next_depth = nodes[node_index + 1].depth if node_index + 1 < len(nodes) else 0
        for depth in range(node.depth, max(next_depth, 1) - 1, -1):
            edge = nodes[path.node_indices[depth]]
            _accumulate_edge(edge, state, accumulators, path)
            if len(accumulators.pair_index):
                _add_interactions(edge, state, accumulators, path)
