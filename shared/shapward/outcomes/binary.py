"""An outcome with two classes, encoded as 1 for a case and 0 for a control, or as a proportion."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logit

from shapward.array_types import FloatArray, IntArray
from shapward.errors import OptionError, TableError, format_names
from shapward.models.schema.encoding import UNKNOWN_CODE, compute_category_codes, is_text_column, to_numeric
from shapward.outcomes.base import LabelScaling, TrainableOutcomeType

_DEFAULT_LABEL_PAIRS = ((0, 1), ("no", "yes"))
"""(control, case) labels that are recognized without `positive`. False and True match 0 and 1."""


class BinaryOutcomeType(TrainableOutcomeType):
    sage_loss = "cross-entropy"
    training_task = "binary"
    xgboost_objective = "binary:logistic"
    primary_metric = "auc"
    primary_metric_label = "AUC"
    margin_units = "log-odds"
    inverted_prediction_note = "It seems to predict the other class. Name that class with `positive`."

    def encode_column(
        self, column: pd.Series, categories: list[Any], positive: Any, classes: Sequence[Any] | None
    ) -> FloatArray:
        # The model's class labels take precedence over `positive`: their order defines the predicted class.
        model_pairs = [tuple(classes)] if classes and tuple(classes) != (0, 1) else []
        for pair in model_pairs if positive is not None else [*model_pairs, *_DEFAULT_LABEL_PAIRS]:
            if UNKNOWN_CODE not in (codes := compute_category_codes(column, pair, None)):
                return codes.astype(np.float64)
        if positive is not None:
            return _encode_positive_categories(column, categories, positive)
        if (
            not is_text_column(column)
            and not (((proportions := to_numeric(column)) < 0) | (proportions > 1)).any()
        ):
            return proportions
        raise TableError(
            f"Outcome {str(column.name)!r} must have two "
            f"classes{f' ({format_names(classes)})' if classes else ''}, got the categories "
            f"{format_names(categories)}. Set positive to the categories that define a case."
        )

    def get_strata(self, y: FloatArray) -> IntArray:
        return (y > 0.5).astype(np.int64)

    def fit_label_scaling(self, y: FloatArray) -> LabelScaling:
        prevalence = float(np.float32(np.clip(y.mean(), 1e-3, 1 - 1e-3)))
        return LabelScaling(base_score=prevalence, initial_margin=self.convert_to_margin(prevalence))

    def compute_validation_losses(self, labels: FloatArray, margins: FloatArray, scale: float) -> FloatArray:
        return np.logaddexp(0, margins) - labels * margins

    def convert_to_margin(self, prediction: float) -> float:
        return float(logit(prediction))

    def get_class_labels(self, column: pd.Series, y: FloatArray) -> tuple[Any, Any] | None:
        """Return (control, case) if `column` has exactly two categories and both are JSON scalars."""
        if column.nunique() != 2:
            return None
        control, case = (column[y == code].tolist()[0] for code in (0, 1))
        are_scalars = all(isinstance(label, bool | int | float | str) for label in (control, case))
        return (control, case) if are_scalars else None

    def count_events(self, y: FloatArray) -> dict[str, int]:
        return {"cases": round(y.sum())}


def _encode_positive_categories(column: pd.Series, categories: list[Any], positive: Any) -> FloatArray:
    positive_categories = list(dict.fromkeys(positive if isinstance(positive, list | tuple) else [positive]))
    codes = compute_category_codes(column, positive_categories, None)
    if absent_categories := [
        category for code, category in enumerate(positive_categories) if code not in codes
    ]:
        raise OptionError(
            f"positive contains {format_names(absent_categories)}, which outcome {str(column.name)!r} does "
            f"not contain. Its categories are {format_names(categories)}."
        )
    if not positive_categories:
        raise OptionError("positive must contain at least one category, got an empty sequence.")
    return (codes >= 0).astype(np.float64)


BINARY = BinaryOutcomeType()
