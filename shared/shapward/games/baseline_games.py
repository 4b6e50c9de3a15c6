"""Baseline games: one explained row against one background row. Their mean is the marginal game."""

from functools import cached_property

import numpy as np

from shapward.array_types import BoolArray, FloatArray, IntArray
from shapward.games.evaluators import MAX_BATCH_ELEMENTS, PredictionFunction
from shapward.trees.jit import jit_kernel


class BaselineGames:
    """The games v(S) = f(row on S, background row elsewhere). Thread-safe if the model is."""

    def __init__(
        self, prediction_function: PredictionFunction, background: FloatArray, player_of_feature: IntArray
    ) -> None:
        self.prediction_function, self._player_of_feature = prediction_function, player_of_feature
        self.background = np.require(background, float, ["C", "W"])
        self.n_players = int(player_of_feature.max()) + 1

    @cached_property
    def background_predictions(self) -> FloatArray:
        return self.prediction_function(self.background)

    def evaluate_pairs(self, rows: FloatArray, pairs: BoolArray, permutations: IntArray) -> FloatArray:
        """Return v(S) - v(complement of S), with shape (n_background, n_rows * n_outputs, n_pairs).

        For background row b, player j is in coalition i if `pairs[i, permutations[b, j]]`.
        """
        rows, n_features = np.require(rows, float, ["C", "W"]), rows.shape[1]
        column_of_feature = np.ascontiguousarray(permutations[:, self._player_of_feature])
        shape = len(self.background), len(rows), len(pairs)
        differences = np.empty((np.prod(shape), len(self.prediction_function.output_indices)))
        batch_size = min(max(1, MAX_BATCH_ELEMENTS // (4 * n_features)), len(differences))
        row_buffer = np.empty((2 * batch_size, n_features))
        for start in range(0, len(differences), batch_size):
            batch_differences = differences[start : start + batch_size]
            spliced_rows = row_buffer[: 2 * len(batch_differences)]
            # Copy bit patterns as integers, so that the selection compiles without branches.
            _write_spliced_rows(
                rows.view(np.int64),
                self.background.view(np.int64),
                pairs.view(np.uint8),
                column_of_feature.view(np.uint64),
                start,
                spliced_rows.view(np.int64),
            )
            predictions = self.prediction_function(spliced_rows)
            np.subtract(predictions[::2], predictions[1::2], out=batch_differences)
        return differences.reshape(*shape, -1).swapaxes(2, 3).reshape(shape[0], -1, len(pairs))


@jit_kernel
def _write_spliced_rows(
    rows: IntArray,
    background: IntArray,
    pairs: IntArray,
    column_of_feature: IntArray,
    start: int,
    spliced_rows: IntArray,
) -> None:
    """Write two rows for each flat index from `start` into the shape (n_background, n_rows, n_pairs)."""
    for i in range(len(spliced_rows) // 2):
        game_index, pair_index = divmod(start + i, len(pairs))
        background_index, row_index = divmod(game_index, len(rows))
        row, baseline = rows[row_index], background[background_index]
        pair, column_indices = pairs[pair_index], column_of_feature[background_index]
        coalition_row, complement_row = spliced_rows[2 * i], spliced_rows[2 * i + 1]
        for j in range(len(row)):
            swapped_bits = (row[j] ^ baseline[j]) & -np.int64(pair[column_indices[j]])
            coalition_row[j], complement_row[j] = baseline[j] ^ swapped_bits, row[j] ^ swapped_bits
