"""The result type of all estimators of per-row Shapley values."""

from dataclasses import dataclass

import pandas as pd

from shapward.array_types import FloatArray


@dataclass(frozen=True)
class ShapleyEstimate:
    values: FloatArray  # (rows, players, outputs)
    errors: FloatArray
    base_values: FloatArray  # (outputs,)
    converged: bool = True
    round_count: int = 0
    notes: tuple[str, ...] = ()
    total_errors: FloatArray | None = None
    """`errors` combined with the uncertainty of the dependence model, in a conditional game."""
    dependence_fit: pd.DataFrame | None = None
