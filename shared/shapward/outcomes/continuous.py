"""A real-valued outcome."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from shapward.array_types import FloatArray, IntArray
from shapward.errors import TableError, format_names
from shapward.models.schema.encoding import is_text_column, to_numeric
from shapward.outcomes.base import LabelScaling, TrainableOutcomeType
from shapward.outcomes.binary import BINARY

MAX_CLASS_LIKE_VALUES = 6
"""An outcome with at most this many distinct values gets a note that they may be class codes."""


class ContinuousOutcomeType(TrainableOutcomeType):
    sage_loss = "squared-error"
    training_task = "continuous"
    xgboost_objective = "reg:squarederror"
    primary_metric = "r2"
    primary_metric_label = "R²"

    def encode_column(
        self, column: pd.Series, categories: list[Any], positive: Any, classes: Sequence[Any] | None
    ) -> FloatArray:
        if positive is not None:  # a regression model of a 0/1 indicator
            return BINARY.encode_column(column, categories, positive, classes)
        name = str(column.name)
        if is_text_column(column):
            text_values = [
                category for category in categories if is_text_column(pd.Series([category], dtype=object))
            ]
            raise TableError(
                f"Outcome {name!r} must be numeric, got the text {format_names(text_values, 4)}. "
                "Correct these values, declare them as missing codes, or set positive to the categories "
                "that define a case."
            )
        values = to_numeric(column)
        if np.isinf(values).any():
            raise TableError(
                f"Outcome {name!r} is infinite in row {np.argmax(np.isinf(values)) + 1}. "
                "Replace the value with a finite number or a missing value."
            )
        return values

    def get_strata(self, y: FloatArray) -> IntArray:
        return np.zeros(len(y), np.int64)

    def fit_label_scaling(self, y: FloatArray) -> LabelScaling:
        """Centre the labels to preserve their differences in float32. The base score restores the mean."""
        mean, standard_deviation = float(np.float32(y.mean())), y.std()
        # XGBoost rejects splits with a gain below 1e-6, so very small or large values are rescaled.
        scale = (
            1
            if not standard_deviation or 0.1 < standard_deviation < 1e6
            else 2.0 ** round(np.log2(standard_deviation))
        )
        return LabelScaling(base_score=mean, initial_margin=0, offset=mean, scale=scale)

    def compute_validation_losses(self, labels: FloatArray, margins: FloatArray, scale: float) -> FloatArray:
        return (scale * (labels - margins)) ** 2

    def convert_to_margin(self, prediction: float) -> float:
        return prediction

    def list_training_notes(self, y: FloatArray) -> list[str]:
        if (distinct_count := len(np.unique(y))) > MAX_CLASS_LIKE_VALUES:
            return []
        return [
            f"The outcome's {distinct_count} levels are taken as numbers. If they are classes, name the "
            "cases with `positive`."
        ]


CONTINUOUS = ContinuousOutcomeType()
