"""A non-negative outcome of a count model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from shapward.array_types import FloatArray
from shapward.errors import TableError
from shapward.outcomes.continuous import ContinuousOutcomeType


class CountOutcomeType(ContinuousOutcomeType):
    """SAGE uses the Poisson deviance. A study of a pretrained count model evaluates it as continuous."""

    sage_loss = "poisson-deviance"

    def encode_column(
        self, column: pd.Series, categories: list[Any], positive: Any, classes: Sequence[Any] | None
    ) -> FloatArray:
        values = super().encode_column(column, categories, positive, classes)
        # With `positive`, the values are class codes, and a negative code marks a missing value.
        if positive is None and (values < 0).any():
            raise TableError(
                f"Outcome {str(column.name)!r} is negative in row {np.argmax(values < 0) + 1}. "
                "A count model requires values of at least 0."
            )
        return values


COUNT = CountOutcomeType()
