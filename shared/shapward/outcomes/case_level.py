"""Inference and description of the case level of a binary outcome."""

import re
from typing import Any

import numpy as np
import pandas as pd

from shapward.array_types import FloatArray
from shapward.errors import TableError
from shapward.models.schema.encoding import get_value_labels

CASE_LEVEL_ATTRIBUTE = "case_level"
"""The key in `Series.attrs` of an outcome that is already encoded as 0 and 1: its original case level."""

_CASE_LABEL_PATTERN = re.compile(r"[\W\d]*(yes|y|true|cases?|positive|present)\b.*")
_CONTROL_LABEL_PATTERN = re.compile(r"[\W\d]*(no|n|false|controls?|negative|absent)\b.*")
_CONVENTIONAL_CODES = ([0, 1], [-1, 1])


def infer_binary_classes(column: pd.Series, codes: list[float]) -> list[float]:
    """Return the two sorted `codes` of `column` as [control, case]. Raise TableError if ambiguous."""
    value_labels = get_value_labels(column)
    for classes in (codes, codes[::-1]):
        control_label, case_label = (value_labels.get(code, "").strip().lower() for code in classes)
        if _CONTROL_LABEL_PATTERN.fullmatch(control_label) and _CASE_LABEL_PATTERN.fullmatch(case_label):
            return classes
        if case_label and re.fullmatch(rf"no[tn]?[ _-]{re.escape(case_label)}", control_label):
            return classes
    # Fractional values are measurements, not codes, so the higher one is the higher outcome.
    if codes in _CONVENTIONAL_CODES or any(code % 1 for code in codes):
        return codes
    raise TableError(
        f"Outcome {str(column.name)!r} has the two values "
        f"{' and '.join(_format_level(code, value_labels) for code in codes)}, either of which may be the "
        "case. Set positive to the value that defines a case."
    )


def describe_case_level(column: pd.Series, values: FloatArray) -> str | None:
    """Return the categories of `column` that `values` encodes as 1, or None if `values` are proportions."""
    if CASE_LEVEL_ATTRIBUTE in column.attrs:
        return column.attrs[CASE_LEVEL_ATTRIBUTE]
    if not np.isin(values[~np.isnan(values)], (0, 1)).all():
        return None
    value_labels = get_value_labels(column)
    levels = sorted(_format_level(category, value_labels) for category in column[values == 1].unique())
    return " or ".join(levels) or None


def _format_level(category: Any, value_labels: dict[Any, str]) -> str:
    text = f"{category:.15g}" if isinstance(category, float) else str(category)
    return f"{text} ({value_labels[category]})" if category in value_labels else text
