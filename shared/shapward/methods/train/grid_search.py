"""The hyperparameter grids, and candidate selection by validation loss."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from shapward.array_types import FloatArray
from shapward.errors import LimitError, OptionError
from shapward.methods.train.options import TrainOptions

MAX_CANDIDATES = 2000
RELATIVE_LOSS_TOLERANCE = 0.01
"""A loss is comparable to the minimum if it is within this fraction of it, or within one standard error."""

_SMALL_GRID: dict[str, Sequence[float]] = {
    "learning_rate": [0.05],
    "max_depth": [3, 4, 5],
    "reg_alpha": [0],
    "reg_lambda": [1],
    "subsample": [0.8],
    "colsample_bytree": [1],
    "colsample_bynode": [0.8],
}
_PAPER_GRID: dict[str, Sequence[float]] = {
    **_SMALL_GRID,
    "learning_rate": [0.001, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2],
    "max_depth": [3, 4, 5, 6, 7, 8],
    "reg_alpha": [0, 0.001, 0.1, 1],
    "reg_lambda": [0.001, 0.1, 1],
    "subsample": [0.6, 0.8],
}


def list_candidates(options: TrainOptions) -> list[dict[str, float]]:
    grid = dict(_PAPER_GRID if options.search == "paper" else _SMALL_GRID)
    for name in grid:
        if (option_value := getattr(options, name)) == []:
            raise OptionError(f"{name} must contain at least one value, got [].")
        if option_value is not None:
            grid[name] = (
                list(dict.fromkeys(option_value)) if isinstance(option_value, list) else [option_value]
            )
    if (candidate_count := math.prod(map(len, grid.values()))) > MAX_CANDIDATES:
        raise LimitError(
            f"The hyperparameter grid has {candidate_count:,} candidates; the maximum is {MAX_CANDIDATES:,}. "
            "Pass fewer values per hyperparameter."
        )
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def select_candidate(candidates: Sequence[dict[str, float]], losses: Sequence[FloatArray]) -> int:
    """Return the index of the shallowest of `candidates` whose mean loss is comparable to the minimum.

    `losses[i]` has the loss of candidate i for each validation row.
    """
    mean_losses = [float(row_losses.mean()) for row_losses in losses]
    best_index = int(np.argmin(mean_losses))

    def is_comparable(i: int) -> bool:
        standard_error = np.std(losses[i] - losses[best_index]) / np.sqrt(len(losses[i]))
        return mean_losses[i] - mean_losses[best_index] <= max(
            RELATIVE_LOSS_TOLERANCE * mean_losses[best_index], standard_error
        )

    return min(
        filter(is_comparable, range(len(mean_losses))),
        key=lambda i: (candidates[i]["max_depth"], mean_losses[i]),
    )
