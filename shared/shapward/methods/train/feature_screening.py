"""Detection of columns to exclude from the features: ids, outcome duplicates and unsupported types."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import rankdata

from shapward.array_types import FloatArray, IntArray
from shapward.methods.train.text_columns import is_date_column
from shapward.models.schema.encoding import (
    MISSING_CODE,
    compute_category_codes,
    compute_text_fraction,
    is_numeric_dtype,
    is_text_column,
    to_numeric,
)
from shapward.outcomes.base import OutcomeType
from shapward.outcomes.binary import BINARY
from shapward.outcomes.continuous import CONTINUOUS
from shapward.outcomes.count import COUNT
from shapward.statistics.features import MIN_CATEGORY_ROWS
from shapward.statistics.linear_algebra import normalize_vector
from shapward.statistics.regression import compute_auc
from shapward.tables.id_columns import SITE_PATTERN, is_id_header
from shapward.tables.value_labels import index_labels_by_code

ID_REASON, OUTCOME_DUPLICATE_REASON = "an id", "a twin of the outcome"
MIN_DUPLICATE_CORRELATION = 0.995
MAX_CATEGORIES = 256
_MIN_SCREENING_ROWS = 20
_MAX_BINS = 20


def find_categories(column: pd.Series) -> list[Any] | None:
    """Return the sorted categories of `column`, or None if it is numeric."""
    if not isinstance(column.dtype, pd.CategoricalDtype) and not is_text_column(column):
        return None
    categories = pd.Series(column[compute_category_codes(column, (), None) != MISSING_CODE].unique()).tolist()
    builtin_categories = (
        category if isinstance(category, bool | int | float) else str(category) for category in categories
    )
    return sorted(builtin_categories, key=lambda category: (isinstance(category, str), category))


def find_confounder_categories(column: pd.Series) -> list[Any] | None:
    """Return the categories of the confounder `column`, or None if it is numeric.

    Integer site numbers, ids and labelled codes are categorical, because a linear term cannot model them.
    """
    name = str(column.name)
    value_labels = column.attrs.get("value_labels", {}).get(name, {})
    is_labelled = value_labels and column.dropna().isin(list(index_labels_by_code(value_labels))).all()
    is_coded = (
        SITE_PATTERN.search(name) or is_id_header(name) or is_labelled
    ) and column.nunique() <= MAX_CATEGORIES
    is_integer = is_numeric_dtype(column.dtype) and not (column.dropna().to_numpy(float) % 1).any()
    return find_categories(column.astype("category") if is_coded and is_integer else column)


def is_id_column(name: str, column: pd.Series, row_ids: pd.Index) -> bool:
    """Return whether `column` is an id: by `name`, near-unique text, sequential integers or `row_ids`."""
    if is_id_header(name):
        return column.nunique() > 2
    values = column.dropna()
    if len(values) < _MIN_SCREENING_ROWS or values.dtype.kind in "bmM":
        return False
    if compute_text_fraction(values):
        return is_text_column(values) and values.nunique() > 0.9 * len(values) and not is_date_column(values)
    numeric_values = to_numeric(values)
    if not np.isfinite(numeric_values).all() or (numeric_values % 1).any():
        return False
    if (
        is_numeric_dtype(row_ids.dtype)
        and np.array_equal(numeric_values, row_ids)
        and values.nunique() > len(values) / 10
    ):
        return True
    # Sorted ids mostly differ by 1, since sites assign them in ranges. Unique measurements differ by more.
    differences = np.diff(np.sort(numeric_values))
    return bool(differences.all() and (np.median(differences) == 1 or (np.diff(numeric_values) > 0).all()))


def get_unsupported_reason(column: pd.Series) -> str | None:
    if column.isna().all():
        return "empty"
    if is_date_column(column):
        return "a date or a time"
    category_count = len(find_categories(column) or ())
    if category_count > MAX_CATEGORIES or category_count > max(column.count() / 2, _MIN_SCREENING_ROWS):
        return "text of too many levels"
    return None


def _compute_binned_r2(y: FloatArray, bin_sizes: IntArray, bin_sums: FloatArray) -> float:
    """Return the R² of leave-one-out bin means. `bin_sizes` and `bin_sums` describe each row's bin."""
    predictions = np.where(bin_sizes > 1, (bin_sums - y) / np.maximum(bin_sizes - 1, 1), y.mean())
    return float(1 - np.mean((y - predictions) ** 2) / y.var())


def _compute_binned_auc(y: FloatArray, bin_sizes: IntArray, bin_sums: FloatArray) -> float:
    """Return the AUC of whole-bin means. Leave-one-out means would rank a case below its bin's controls."""
    return compute_auc(y, np.where(bin_sizes >= MIN_CATEGORY_ROWS, bin_sums / bin_sizes, y.mean()))


_BINNED_METRICS: dict[OutcomeType, Callable[[FloatArray, IntArray, FloatArray], float]] = {
    CONTINUOUS: _compute_binned_r2,
    COUNT: _compute_binned_r2,
    BINARY: _compute_binned_auc,
}


class OutcomeSimilarity:
    """Measures of the association between a single column and the outcome."""

    def __init__(self, outcome: FloatArray, outcome_type: OutcomeType) -> None:
        self._y, self._ranks = outcome, rankdata(outcome)
        self._compute_metric = _BINNED_METRICS[outcome_type]

    def is_outcome_duplicate(self, values: FloatArray, is_categorical: bool) -> bool:
        """Return whether `values` is the outcome rescaled, rounded or discretized, or the reverse."""
        known_mask = ~np.isnan(values)
        x, y = values[known_mask], self._y[known_mask]
        if (
            len(x) < _MIN_SCREENING_ROWS
            or min(_count_non_modal_values(x), _count_non_modal_values(y)) < MIN_CATEGORY_ROWS
        ):
            return False
        if not is_categorical:
            correlation = abs(
                normalize_vector(rankdata(x))
                @ normalize_vector(self._ranks if known_mask.all() else rankdata(y))
            )
            if correlation >= MIN_DUPLICATE_CORRELATION or (correlation > 0.1 and _is_discretization(y, x)):
                return True
        if len(np.unique(x)) > len(x) / MIN_CATEGORY_ROWS:
            return False
        value_ranges = pd.Series(y).groupby(x).agg(["min", "max"])
        return bool((value_ranges["min"] == value_ranges["max"]).all()) or _is_discretization(x, y)

    def compute_univariate_score(self, values: FloatArray, is_categorical: bool) -> float:
        """Return the R² or AUC of the mean outcome per bin of `values`. Missing values form one bin."""
        known_mask, y = ~np.isnan(values), self._y
        bin_count = int(np.clip(len(y) // 10, 2, _MAX_BINS))
        bin_codes = np.zeros(len(y), int)
        unique_values, bin_indices = np.unique(values[known_mask], return_inverse=True)
        if not is_categorical and len(unique_values) > bin_count:
            bin_indices = np.searchsorted(
                np.quantile(values[known_mask], np.arange(1, bin_count) / bin_count), values[known_mask]
            )
        bin_codes[known_mask] = bin_indices + 1
        bin_sums = np.bincount(bin_codes, y).astype(np.float64)
        return self._compute_metric(y, np.bincount(bin_codes)[bin_codes], bin_sums[bin_codes])


def encode_column(column: pd.Series, categories: list[Any] | None) -> FloatArray:
    if categories is None:
        return to_numeric(column)
    codes = compute_category_codes(column, categories, None)
    return np.where(codes < 0, np.nan, codes)


def _count_non_modal_values(values: FloatArray) -> int:
    """Return the number of `values` that differ from the mode."""
    return len(values) - np.unique(values, return_counts=True)[1].max()


def _is_discretization(classes: FloatArray, numeric_values: FloatArray) -> bool:
    """Return whether `classes` partition `numeric_values` into non-overlapping intervals."""
    if len(np.unique(classes)) > len(classes) / MIN_CATEGORY_ROWS:
        return False
    value_ranges = (
        pd.Series(numeric_values).groupby(classes).agg(["min", "max"]).sort_values("min").to_numpy()
    )
    return bool((value_ranges[:-1, 1] < value_ranges[1:, 0]).all())
