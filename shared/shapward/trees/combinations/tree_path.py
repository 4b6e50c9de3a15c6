"""Tree-path values and interactions of `SplitTrees`, in CatBoost's convention.

The covers count rows per split outcome, not per feature. So each distinct set of players that a split
credits is one *compound player*, whose value is divided equally among its members. Without combinations,
these are the ordinary tree-path values.

In a symmetric tree all nodes of one depth have the same split, so a row's values depend only on its leaf.
They are computed once per leaf and then looked up.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import sparse

from shapward.array_types import BoolArray, FloatArray, IntArray
from shapward.trees.combinations.split_trees import SplitTrees
from shapward.trees.jit import jit_kernel
from shapward.trees.shapley.explainer import MAX_CACHE_BYTES, ExactTreeExplainer
from shapward.trees.shapley.traversal import build_node_array

MAX_TABULATED_DEPTH = 8
"""A leaf's index must fit in one byte."""
_TILE_ROWS = 1024


class _LeafTables(NamedTuple):
    splits: IntArray  # (trees, depth)
    players: IntArray  # (trees, depth): the compound player, or -1 if it occurs at a lower depth
    values: FloatArray  # (trees, depth, leaves): bit d of a leaf's index is the outcome at depth d
    base_value: float


class SplitTreePathExplainer:
    """Has the interface of `ExactTreeExplainer`, for the output `output_index` of `trees`."""

    def __init__(
        self,
        trees: SplitTrees,
        output_index: int,
        player_of_feature: IntArray,
        n_players: int,
        n_outputs: int,
    ) -> None:
        self._trees, self._ensemble = trees, trees.ensembles[output_index]
        self._n_players, self._n_outputs = n_players, n_outputs
        players = player_of_feature.tolist()
        index_by_members: dict[frozenset[int], int] = {}
        self._compound_of_split = np.array(
            [
                index_by_members.setdefault(frozenset(players[j] for j in features), len(index_by_members))
                for features in trees.credited_features
            ],
            np.int32,
        )
        self._members = [sorted(members) for members in index_by_members]
        self._compound_explainer = ExactTreeExplainer(
            self._ensemble, self._compound_of_split, len(self._members), None, n_outputs
        )
        self._player_weights = _build_weight_matrix(
            [(p, c, 1 / len(members)) for c, members in enumerate(self._members) for p in members],
            (n_players, len(self._members)),
        )

    def partition_by_trees(self) -> list["SplitTreePathExplainer"]:
        return [self]

    @property
    def base_value(self) -> float:
        return (self._leaf_tables or self._compound_explainer).base_value

    @property
    def block_rows(self) -> int:
        return self._trees.block_rows if self._leaf_tables else self._compound_explainer.block_rows

    @property
    def interaction_block_rows(self) -> int:
        return self._compound_explainer.interaction_block_rows

    @property
    def pairs(self) -> IntArray:
        return self._pair_weights[0]

    def compute_values(self, rows: FloatArray) -> FloatArray:
        values = np.empty((len(rows), self._n_players))
        for row_slice, outcomes in self._evaluate_blocks(rows):
            if tables := self._leaf_tables:
                compound_values: FloatArray = np.zeros((len(self._members), outcomes.shape[1]))
                _add_leaf_values(tables, outcomes, np.empty(_TILE_ROWS, np.uint8), compound_values)
            else:
                compound_values = self._compound_explainer.compute_values(outcomes.T).T
            values[row_slice] = (self._player_weights @ compound_values).T
        return values

    def compute_interactions(self, rows: FloatArray) -> tuple[FloatArray, FloatArray]:
        pairs, weights = self._pair_weights
        values = np.empty((len(rows), self._n_players))
        half_interactions = np.empty((len(pairs), len(rows)), np.float32)
        for row_slice, outcomes in self._evaluate_blocks(rows):
            compound_values, compound_interactions = self._compound_explainer.compute_interactions(outcomes.T)
            values[row_slice] = (self._player_weights @ compound_values.T).T
            half_interactions[:, row_slice] = weights @ np.vstack([compound_values.T, compound_interactions])
        return values, half_interactions

    def _evaluate_blocks(self, rows: FloatArray) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield boolean split outcomes. `ExactTreeExplainer` converts them to float64 one tile at a time."""
        for start in range(0, len(rows), self._trees.block_rows):
            row_slice = slice(start, start + self._trees.block_rows)
            yield row_slice, self._trees.evaluate_splits(rows[row_slice])

    @cached_property
    def _pair_weights(self) -> tuple[IntArray, sparse.csr_array]:
        """The pairs of players, and the linear map to them from compound values and compound pairs.

        Entry (c, d) of the compound interaction matrix is divided equally among the pairs of a member of c
        and a member of d. Entry (c, c) is the value of c minus the other entries of its row.
        """
        n_compounds, compound_pairs = len(self._members), self._compound_explainer.pairs.tolist()
        terms = [(c, c, c, 1) for c in range(n_compounds)]
        for column, (c, d) in enumerate(compound_pairs, n_compounds):
            terms += [(column, c, d, 1), (column, d, c, 1), (column, c, c, -1), (column, d, d, -1)]
        entries = [
            ((p, q), column, sign / (len(self._members[c]) * len(self._members[d])))
            for column, c, d, sign in terms
            for p, q in product(self._members[c], self._members[d])
            if p < q
        ]
        index_by_pair = {pair: i for i, pair in enumerate(sorted({entry[0] for entry in entries}))}
        return np.array(list(index_by_pair), np.int32).reshape(-1, 2), _build_weight_matrix(
            [(index_by_pair[pair], column, weight) for pair, column, weight in entries],
            (len(index_by_pair), n_compounds + len(compound_pairs)),
        )

    @cached_property
    def _leaf_tables(self) -> _LeafTables | None:
        """The values of every leaf, or None if the trees are not symmetric or the tables are too large."""
        ensemble, n_trees = self._ensemble, len(self._ensemble.tree_offsets) - 1
        node_depths = build_node_array(ensemble, self._compound_of_split, 0, n_trees)["depth"]
        depth = int(node_depths.max(initial=0))
        table_bytes = 8 * n_trees * depth << depth
        if not 0 < depth <= MAX_TABULATED_DEPTH or table_bytes > MAX_CACHE_BYTES // self._n_outputs:
            return None
        is_split = ensemble.feature >= 0
        node_levels = np.repeat(np.arange(n_trees) * depth, np.diff(ensemble.tree_offsets)) + node_depths
        splits = np.zeros((n_trees, depth), np.int32)
        splits.flat[node_levels[is_split]] = ensemble.feature[is_split]
        if (splits.flat[node_levels[is_split]] != ensemble.feature[is_split]).any():
            return None

        # Give each tree separate columns and players, and explain one synthetic row per leaf index.
        players = self._compound_of_split[splits]
        first_depths = (players[:, :, None] == players[:, None, :]).argmax(axis=2)
        explainer = ExactTreeExplainer(
            ensemble._replace(feature=np.where(is_split, node_levels, -1).astype(np.int32)),
            (np.arange(n_trees)[:, None] * depth + first_depths).ravel(),
            splits.size,
            None,
        )
        leaf_outcomes = (np.arange(1 << depth)[:, None] >> np.arange(depth) & 1).astype(bool)
        values = explainer.compute_values(np.tile(leaf_outcomes, n_trees))
        return _LeafTables(
            splits,
            np.where(first_depths == np.arange(depth), players, -1),
            np.ascontiguousarray(values.T).reshape(n_trees, depth, -1),
            explainer.base_value,
        )


def _build_weight_matrix(entries: list[tuple[int, int, float]], shape: tuple[int, int]) -> sparse.csr_array:
    """Sum (row, column, weight) `entries`. A dense product's rounding would depend on the row count."""
    row_indices, column_indices, weights = np.array(entries).reshape(-1, 3).T
    return sparse.csr_array((weights, (row_indices.astype(int), column_indices.astype(int))), shape)


@jit_kernel
def _add_leaf_values(
    tables: _LeafTables, outcomes: BoolArray, leaf_indices: IntArray, compound_values: FloatArray
) -> None:
    n_trees, n_depths = tables.splits.shape
    for start in range(0, outcomes.shape[1], len(leaf_indices)):
        stop = min(start + len(leaf_indices), outcomes.shape[1])
        for tree in range(n_trees):
            leaf_indices[:] = 0
            for depth in range(n_depths):
                goes_right, bit = outcomes[tables.splits[tree, depth], start:stop], np.uint8(1 << depth)
                for row in range(stop - start):
                    leaf_indices[row] |= bit * goes_right[row]
            for depth in range(n_depths):
                if tables.players[tree, depth] >= 0:
                    sums = compound_values[tables.players[tree, depth], start:stop]
                    leaf_values = tables.values[tree, depth]
                    for row in range(stop - start):
                        sums[row] += leaf_values[leaf_indices[row]]
