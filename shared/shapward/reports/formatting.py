"""Display labels and number formatting for reports."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from shapward.reports.options import ReportOptions

NOT_TESTED_LABEL = "not tested"

EVIDENCE_LABELS = {"adjusted": "Holds after adjusting", "associated": "Associated", "model": "Model only"}


@dataclass(frozen=True)
class ReportLabels:
    column_labels: Mapping[str, str] = field(default_factory=dict)
    column_units: Mapping[str, str] = field(default_factory=dict)
    value_units: str = "model units"

    @classmethod
    def from_options(cls, options: ReportOptions, value_units: str | None) -> "ReportLabels":
        return cls(value_units=value_units or cls.value_units).apply_options(options)

    def apply_options(self, options: ReportOptions) -> "ReportLabels":
        """Return a copy in which the labels and units of `options` override the current ones."""
        return ReportLabels(
            {**self.column_labels, **options.labels},
            {**self.column_units, **options.units},
            options.value_units or self.value_units,
        )

    def get_label(self, column: Any) -> str:
        return self.column_labels.get(str(column), str(column))

    def format_axis_label(self, column: str) -> str:
        return (
            f"{self.get_label(column)} ({unit})"
            if (unit := self.column_units.get(column))
            else self.get_label(column)
        )

    def append_value_units(self, quantity_label: str) -> str:
        return f"{quantity_label} ({self.value_units})"


def format_number(value: Any) -> str:
    """Format `value` with at least three significant digits, or as a dash if it is missing."""
    if pd.isna(value):
        return "–"
    text = f"{value:,.0f}" if 99.95 <= abs(value) < 1e9 else f"{value:#.3g}" if value else "0"
    return text.replace("-", "−")


def format_score(value: Any) -> str:
    """Format a `value` in [−1, 1], such as a correlation, with two decimals."""
    return "–" if pd.isna(value) else f"{np.round(value, 2) + 0.0:.2f}".replace("-", "−")


def format_interval(lower_bound: Any, upper_bound: Any, formatter: Any = format_number) -> str:
    return (
        "–"
        if pd.isna(lower_bound) or pd.isna(upper_bound)
        else f"{formatter(lower_bound)} to {formatter(upper_bound)}"
    )


def format_p_value(p: Any) -> str:
    if pd.isna(p):
        return NOT_TESTED_LABEL
    return "< 1e−300" if p < 1e-300 else (f"{p:.1e}" if p < 0.001 else f"{p:#.3g}").replace("-", "−")


def format_p_value_statement(symbol: str, p: Any) -> str:
    """Format `p` with its `symbol` for use in a sentence, as in `p = 0.012`."""
    text = format_p_value(p)
    return text if pd.isna(p) else f"{symbol} {text}" if text[0] == "<" else f"{symbol} = {text}"


def format_list(names: Any) -> str:
    """Join `names` as `a, b and c`."""
    *leading_names, last_name = names
    return f"{', '.join(leading_names)} and {last_name}" if leading_names else last_name
