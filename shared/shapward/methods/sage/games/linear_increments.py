"""Margin increments of a linear model, with the interface of `trees.sage.increments.MarginIncrements`."""

from collections.abc import Callable

import numpy as np

from shapward.array_types import FloatArray, IntArray
from shapward.methods.shapley.exact import LinearSolver


class LinearMarginIncrements(LinearSolver):
    encode_rows = LinearSolver.compute_values
    """A row is encoded as its Shapley values, which equal its margin increments in every permutation."""

    def compute_mean_increments(
        self, rows: FloatArray, background: FloatArray, permutation: IntArray
    ) -> FloatArray:
        return (rows - background.mean(axis=0)).T[permutation]

    def make_margin_updater(
        self, rows: FloatArray, background: FloatArray, permutation: IntArray, margins: FloatArray
    ) -> Callable[[int], None]:
        row_terms, background_terms = (
            np.ascontiguousarray(terms.T, np.float32) for terms in (rows, background)
        )

        def update_margins(player: int) -> None:
            margins[:, : len(background)] += row_terms[player, :, None] - background_terms[player]

        return update_margins
