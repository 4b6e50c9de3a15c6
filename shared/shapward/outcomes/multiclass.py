"""An outcome with more than two classes, encoded as the index of the model's output. Only SAGE accepts it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from shapward.array_types import FloatArray
from shapward.errors import OptionError, TableError, format_names
from shapward.models.schema.encoding import UNKNOWN_CODE, compute_category_codes
from shapward.outcomes.base import OutcomeType


class MulticlassOutcomeType(OutcomeType):
    sage_loss = "cross-entropy"

    def encode_column(
        self, column: pd.Series, categories: list[Any], positive: Any, classes: Sequence[Any] | None
    ) -> FloatArray:
        if positive is not None:
            raise OptionError(
                f"positive={positive!r} defines two classes, but the model is multiclass. Omit positive."
            )
        classes = classes or ()
        codes = compute_category_codes(column, classes, None)
        if UNKNOWN_CODE in codes:
            raise TableError(
                f"Outcome {str(column.name)!r} contains "
                f"{format_names(column[codes == UNKNOWN_CODE].unique())}, but the model's classes are "
                f"{format_names(classes)}. Pass classes=[labels in the model's output order]."
            )
        return codes.astype(np.float64)


MULTICLASS = MulticlassOutcomeType()
