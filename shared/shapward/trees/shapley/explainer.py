"""Exact Shapley values and interactions of a tree ensemble, in bounded memory."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from shapward.array_types import FloatArray, IntArray
from shapward.errors import ModelError
from shapward.trees.ensemble import Ensemble
from shapward.trees.jit import round_up_to_multiple
from shapward.trees.shapley.accumulators import Accumulators, create_accumulators
from shapward.trees.shapley.interaction_pairs import mark_pairs
from shapward.trees.shapley.traversal import ROWS_PER_WORD, create_traversal_state
from shapward.trees.shapley.tree_batches import (
    ExplainerContext,
    TreeBatch,
    partition_ensemble,
    split_into_ranges,
)

MAX_CACHE_BYTES = 256 << 20
"""Maximum size of the preprocessed trees that one model caches between blocks of rows."""

BLOCK_BYTES = 64 << 20
BLOCK_SECONDS = 1.5
PARTITION_SECONDS = 0.5
TILE_ROWS = 256


class ExactTreeExplainer:
    """Computes marginal values for `background` (rows, features), or tree-path values if it is None.

    Instances are thread-safe. A row's values are independent of the other rows in the call. Each instance
    caches at most `MAX_CACHE_BYTES // n_outputs` bytes, because a model has one instance per output.
    """

    def __init__(
        self,
        ensemble: Ensemble,
        player_of_feature: IntArray,
        n_players: int,
        background: FloatArray | None,
        n_outputs: int = 1,
    ) -> None:
        if background is None and (ensemble.feature >= 0).any() and not ensemble.cover.any():
            raise ModelError(
                "method='tree-path' requires node covers, but the model has no training weights. "
                "Use method='marginal' with a background."
            )
        self._context = ExplainerContext(ensemble, player_of_feature, background)
        self._n_players, self._cache_bytes = n_players, MAX_CACHE_BYTES // n_outputs

    @cached_property
    def _tree_batches(self) -> list[TreeBatch]:
        return partition_ensemble(self._context, self._cache_bytes)

    def partition_by_trees(self) -> list["ExactTreeExplainer"]:
        """Return explainers for disjoint tree ranges, whose values and base values sum to this one's.

        Partitioning by trees distributes preprocessing over shards, whereas partitioning by rows repeats it.
        """
        ensemble, player_of_feature, background = self._context
        partitions = []
        for start, stop in split_into_ranges(
            np.array([batch.estimate_preparation_seconds() for batch in self._tree_batches]),
            PARTITION_SECONDS,
        ):
            offset_ensemble = ensemble._replace(base_margin=0.0) if start else ensemble
            partitions.append(
                ExactTreeExplainer(offset_ensemble, player_of_feature, self._n_players, background)
            )
            partitions[-1]._tree_batches = self._tree_batches[start:stop]
        return partitions or [self]

    @property
    def base_value(self) -> float:
        """The mean margin over the background, or over the training cover."""
        return float(
            self._context.ensemble.base_margin
            + sum(batch.get_tree_means().sum() for batch in self._tree_batches)
        )

    @cached_property
    def pairs(self) -> IntArray:
        """The sorted pairs (i, j), i < j, that share a path. All other interactions are zero."""
        same_path_mask = np.zeros((self._n_players, self._n_players), np.bool_)
        for batch in self._tree_batches:
            mark_pairs(batch.build_nodes(), np.empty(batch.max_depth + 1, np.int32), same_path_mask)
        return np.argwhere(np.triu(same_path_mask | same_path_mask.T, 1)).astype(np.int32, order="C")

    @cached_property
    def block_rows(self) -> int:
        """The number of rows per `compute_values` call that takes an estimated one to two seconds."""
        return self._compute_block_rows(with_pairs=False)

    @cached_property
    def interaction_block_rows(self) -> int:
        return self._compute_block_rows(with_pairs=True)

    def compute_values(self, rows: FloatArray) -> FloatArray:
        """Return the Shapley values of encoded `rows`, as float64 with shape (rows, players)."""
        values = np.empty((len(rows), self._n_players))
        for row_slice, accumulators in self._accumulate_tiles(
            rows, np.zeros((0, 0), np.int32), self._n_players
        ):
            values[row_slice] = (accumulators.float64_totals + accumulators.float32_sums).T[
                : len(values[row_slice])
            ]
        return values

    def compute_interactions(self, rows: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the Shapley values of `rows`, and half of each pair's interaction: float32 (pairs, rows)."""
        n_players, (first_players, second_players) = self._n_players, self.pairs.T
        pair_index = np.zeros((n_players, n_players), np.int32)
        pair_index[first_players, second_players] = pair_index[second_players, first_players] = (
            n_players + np.arange(len(first_players))
        )
        values, half_interactions = (
            np.empty((len(rows), n_players)),
            np.empty((len(first_players), len(rows)), np.float32),
        )
        for row_slice, accumulators in self._accumulate_tiles(
            rows, pair_index, n_players + len(first_players)
        ):
            float32_sums, float64_totals = (
                array[:, : len(values[row_slice])]
                for array in (accumulators.float32_sums, accumulators.float64_totals)
            )
            values[row_slice] = (float64_totals[:n_players] + float32_sums[:n_players]).T
            np.add(
                float64_totals[n_players:],
                float32_sums[n_players:],
                out=half_interactions[:, row_slice],
                casting="same_kind",
            )
        return values, half_interactions

    def _accumulate_tiles(
        self, rows: FloatArray, pair_index: IntArray, n_accumulators: int
    ) -> Iterator[tuple[slice, Accumulators]]:
        depth = max((batch.max_depth for batch in self._tree_batches), default=0)
        tile_rows = self._compute_tile_rows(n_accumulators, depth)
        row_slices = [slice(start, start + tile_rows) for start in range(0, len(rows), tile_rows)]
        # One tile per pass fits the CPU cache; more tiles amortize the preprocessing of uncached batches.
        tiles_per_pass = (
            1
            if all(batch.is_cached for batch in self._tree_batches)
            else self._compute_max_rows(n_accumulators) // tile_rows + 1
        )
        for first_tile in range(0, len(row_slices), tiles_per_pass):
            pass_slices = row_slices[first_tile : first_tile + tiles_per_pass]
            states = [
                create_traversal_state(rows[row_slice], self._context.ensemble.category_sets, depth)
                for row_slice in pass_slices
            ]
            accumulators = [
                create_accumulators(n_accumulators, state.columns.shape[1], pair_index) for state in states
            ]
            for batch in self._tree_batches:
                batch.add_values(list(zip(states, accumulators, strict=True)))
            yield from zip(pass_slices, accumulators, strict=True)

    def _compute_max_rows(self, n_accumulators: int) -> int:
        return BLOCK_BYTES // (8 * len(self._context.player_of_feature) + 12 * n_accumulators)

    def _compute_tile_rows(self, n_accumulators: int, depth: int) -> int:
        """Return a tile size that fits the CPU cache, reduced if pairs or `depth` exceed `BLOCK_BYTES`."""
        max_rows = self._compute_max_rows(n_accumulators)
        if self._context.background is None:
            max_rows = min(
                max_rows, TILE_ROWS, BLOCK_BYTES // (4 * (depth + 1) * min(depth + 1, self._n_players))
            )
        else:
            rows_in_cache = (1 << 20) // (8 * len(self._context.player_of_feature) + 4 * n_accumulators)
            max_rows = min(max_rows, 2048, round_up_to_multiple(rows_in_cache + 1, TILE_ROWS))
        return max(max_rows // ROWS_PER_WORD, 1) * ROWS_PER_WORD

    def _compute_block_rows(self, with_pairs: bool) -> int:
        # Preprocessing that is repeated for each block should take less time than the block's rows.
        uncached_seconds = sum(
            batch.estimate_preparation_seconds() for batch in self._tree_batches if not batch.is_cached
        )
        seconds_per_row = sum(batch.estimate_seconds_per_row(with_pairs) for batch in self._tree_batches)
        rows_by_time = max(BLOCK_SECONDS, 2 * uncached_seconds) / max(seconds_per_row, 1e-9)
        rows_by_memory = BLOCK_BYTES / (8 * (self._n_players + (len(self.pairs) if with_pairs else 0)))
        row_count = int(min(rows_by_time, rows_by_memory)) + 1
        return row_count // TILE_ROWS * TILE_ROWS or round_up_to_multiple(row_count, ROWS_PER_WORD)
