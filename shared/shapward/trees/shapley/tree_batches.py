"""Partition an ensemble into batches of consecutive trees that are preprocessed together for the kernels."""

import threading
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shapward.array_types import FloatArray, IntArray
from shapward.trees.ensemble import Ensemble
from shapward.trees.shapley.accumulators import Accumulators
from shapward.trees.shapley.background_counts import (
    build_count_tables,
    compute_table_sizes,
    count_rows_per_leaf,
    iterate_background_tiles,
)
from shapward.trees.shapley.deep_leaves import add_deep_leaves
from shapward.trees.shapley.lookup_tables import MAX_TABLE_SLOTS, add_from_tables
from shapward.trees.shapley.quadrature import add_tree_path_values
from shapward.trees.shapley.traversal import NodeArray, TraversalState, build_node_array, prune_nodes

TREE_BATCH_NODES = 1 << 16

LEAF_GROUP_ENTRIES = 1 << 22
"""Approximate number of table entries in one group of a batch's leaves."""


class ExplainerContext(NamedTuple):
    """The inputs shared by all tree batches of an ensemble."""

    ensemble: Ensemble
    player_of_feature: IntArray
    background: FloatArray | None


class _LeafGroup(NamedTuple):
    nodes: NodeArray
    counts: IntArray | None  # None where there are no tables


def split_into_ranges(weights: IntArray | FloatArray, max_weight: float) -> list[tuple[int, int]]:
    """Partition `weights` into ranges that each sum to less than `max_weight`, excluding their first item."""
    boundaries = np.flatnonzero(np.diff(np.cumsum(weights, dtype=np.float64) // max_weight)) + 1
    return list(pairwise([0, *boundaries.tolist(), len(weights)])) if len(weights) else []


def partition_ensemble(context: ExplainerContext, free_bytes: int) -> list["TreeBatch"]:
    """Return the tree batches of `context.ensemble`, marking those that fit in `free_bytes` as cached."""
    batches = [
        TreeBatch(context, *tree_range)
        for tree_range in split_into_ranges(np.diff(context.ensemble.tree_offsets), TREE_BATCH_NODES)
    ]
    for batch in batches:
        free_bytes -= batch.prepared_bytes
        batch.is_cached = free_bytes >= 0
    return batches


def compute_max_table_slots(n_background: int) -> int:
    """Return the largest player count k that uses a table: it costs 2^k, the deep kernel `n_background`."""
    return int(np.clip(n_background.bit_length() + 2, 8, MAX_TABLE_SLOTS))


class TreeBatch:
    def __init__(self, context: ExplainerContext, start_tree: int, end_tree: int) -> None:
        self._context, self._tree_range = context, (start_tree, end_tree)
        self._n_background = 0 if context.background is None else len(context.background)
        self._max_table_slots = compute_max_table_slots(self._n_background) if self._n_background else -1
        self._lock = threading.RLock()
        self._tree_means: FloatArray | None = None
        self._leaf_groups: list[_LeafGroup] | None = None
        nodes = self.build_nodes()
        self.max_depth = int(nodes["depth"].max())
        self.leaf_counts = np.bincount(
            nodes["n_slots"][nodes["feature"] < 0]
        )  # by number of players on the path
        table_leaf_counts = self.leaf_counts[: self._max_table_slots + 1]
        self.prepared_bytes = nodes.nbytes + 4 * int(
            table_leaf_counts @ compute_table_sizes(np.arange(len(table_leaf_counts)))
        )
        self.is_cached = False

    def build_nodes(self) -> NodeArray:
        return build_node_array(self._context.ensemble, self._context.player_of_feature, *self._tree_range)

    def estimate_preparation_seconds(self) -> float:
        """Estimate preprocessing time from counts. It determines block sizes, so it must be deterministic."""
        k = np.arange(len(self.leaf_counts))
        table_entries = compute_table_sizes(k) * (k <= self._max_table_slots)
        ns_per_background_row = np.where(table_entries, np.minimum(0.25 + table_entries / 200, 1.8), 5)
        return 1e-9 * float(
            self.leaf_counts @ (200 + 0.2 * k * table_entries + self._n_background * ns_per_background_row)
        )

    def estimate_seconds_per_row(self, with_pairs: bool) -> float:
        k = np.arange(len(self.leaf_counts))
        if self._n_background:
            kernel_conditions = [k > self._max_table_slots, k > 8, k > 6]
            ns_per_term = np.select(kernel_conditions, [self._n_background / 350, 0.75, 0.45], 0.22)
        else:
            ns_per_term = np.full(len(k), 0.2 + len(k) / 50)
        return 1e-9 * float(self.leaf_counts @ (ns_per_term * (1 + (k * (k + 1) / 2 if with_pairs else k))))

    def get_tree_means(self, nodes: NodeArray | None = None) -> FloatArray:
        """Return each tree's mean over the background, or weighted by cover if there is no background."""
        ensemble, _, background = self._context
        with self._lock:
            if self._tree_means is None:
                nodes = self.build_nodes() if nodes is None else nodes
                path_probability = nodes["path_probability"]
                if background is not None:
                    path_probability = count_rows_per_leaf(nodes, ensemble.category_sets, background) / len(
                        background
                    )
                self._tree_means = np.add.reduceat(
                    path_probability * nodes["value"], np.flatnonzero(nodes["depth"] == 0)
                )
            return self._tree_means

    def add_values(self, tiles: list[tuple[TraversalState, Accumulators]]) -> None:
        """Add this batch's Shapley values to the accumulators of each of `tiles`."""
        ensemble, _, background = self._context
        for nodes, counts in self._get_leaf_groups():
            if background is None:
                for tile in tiles:
                    add_tree_path_values(nodes, *tile)
            elif counts is not None:
                for tile in tiles:
                    add_from_tables(nodes, counts, len(background), *tile)
            else:
                for background_state, n_rows in iterate_background_tiles(
                    nodes, ensemble.category_sets, background
                ):
                    for tile in tiles:
                        add_deep_leaves(nodes, background_state, n_rows, len(background), *tile)

    def _get_leaf_groups(self) -> Iterable[_LeafGroup]:
        if not self.is_cached:
            return self._build_leaf_groups()
        with self._lock:
            if self._leaf_groups is None:
                self._leaf_groups = list(self._build_leaf_groups())
            return self._leaf_groups

    def _build_leaf_groups(self) -> Iterator[_LeafGroup]:
        (ensemble, _, background), (start_tree, end_tree), nodes = (
            self._context,
            self._tree_range,
            self.build_nodes(),
        )
        # Centre the leaves: a constant offset does not change Shapley values but reduces float32 precision.
        nodes["value"] -= np.repeat(
            self.get_tree_means(nodes), np.diff(ensemble.tree_offsets[start_tree : end_tree + 1])
        )
        if background is None:
            yield _LeafGroup(nodes, None)
            return
        has_table = (nodes["feature"] < 0) & (nodes["n_slots"] <= self._max_table_slots)
        for start, stop in split_into_ranges(
            compute_table_sizes(nodes["n_slots"]) * has_table, LEAF_GROUP_ENTRIES
        ):
            leaf_mask = np.zeros(len(nodes), np.bool_)
            leaf_mask[start:stop] = has_table[start:stop]
            if len(group_nodes := prune_nodes(nodes, leaf_mask)):
                yield _LeafGroup(
                    group_nodes, build_count_tables(group_nodes, ensemble.category_sets, background)
                )
        if len(deep_nodes := prune_nodes(nodes, ~has_table)):
            yield _LeafGroup(deep_nodes, None)
