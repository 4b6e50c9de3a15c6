"""Numeric encoding of a feature column, with its category labels."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from shapward.array_types import BoolArray, FloatArray, IntArray
from shapward.errors import TableError
from shapward.statistics.average_ranks import compute_average_ranks
from shapward.tables.value_labels import index_labels_by_code

MIN_CATEGORY_ROWS = 5
"""A category with fewer rows is listed in tables, but excluded from tests and sentences."""

MAX_CATEGORIES = 30
"""If a text column has more categories, the least frequent are merged into `OTHER_LABEL`."""

MISSING_LABEL = "(missing)"
OTHER_LABEL = "(other)"


@dataclass(frozen=True, eq=False)
class Feature:
    name: str
    values: FloatArray  # shape (n_rows,), NaN where missing; text categories are coded from 0
    labels: Mapping[float, str] = field(default_factory=dict)
    is_categorical: bool = False
    """True if `values` contains category codes instead of measurements."""
    is_ordered: bool = True

    @cached_property
    def observed_mask(self) -> BoolArray:
        return ~np.isnan(self.values)

    @property
    def _observed_values(self) -> FloatArray:
        return self.values if self.observed_mask.all() else self.values.compress(self.observed_mask)

    @cached_property
    def distinct_values(self) -> FloatArray:
        return np.unique(self._observed_values)

    @cached_property
    def z_scores(self) -> FloatArray:
        """The z-scores, rounded to 9 decimals so that they are invariant to a change of units."""
        observed_values = self._observed_values
        return np.round((self.values - observed_values.mean()) / observed_values.std(), 9)

    @cached_property
    def rank_encoding(self) -> tuple[FloatArray, IntArray]:
        """The distinct average ranks, and each row's index into them. Missing values get the middle rank."""
        distinct_ranks, observed_rank_indices = compute_average_ranks(self._observed_values)
        if self.observed_mask.all():
            return distinct_ranks, observed_rank_indices
        middle_rank = (len(observed_rank_indices) + 1) / 2
        middle_index = int(np.searchsorted(distinct_ranks, middle_rank))
        if middle_rank not in distinct_ranks[middle_index : middle_index + 1]:
            distinct_ranks, observed_rank_indices = (
                np.insert(distinct_ranks, middle_index, middle_rank),
                observed_rank_indices + (observed_rank_indices >= middle_index),
            )
        rank_indices = np.full(len(self.values), middle_index)
        rank_indices[np.flatnonzero(self.observed_mask)] = observed_rank_indices
        return distinct_ranks, rank_indices

    @property
    def ranks(self) -> FloatArray:
        distinct_ranks, rank_indices = self.rank_encoding
        return distinct_ranks[rank_indices]

    def select_rows(self, row_indices: IntArray) -> "Feature":
        return replace(self, values=self.values[row_indices])

    def infer_type(self, cont_bound: int) -> str:
        if len(self.distinct_values) < 2:
            return "constant" if self.observed_mask.all() or not self.observed_mask.any() else "binary"
        if len(self.distinct_values) == 2:
            return "binary"
        return (
            "continuous" if len(self.distinct_values) > cont_bound and not self.is_categorical else "discrete"
        )

    def get_label(self, value: float) -> str:
        return self.labels.get(value, f"{value:.10g}")

    def get_missing_category_mask(self) -> dict[str, BoolArray]:
        return {} if self.observed_mask.all() else {MISSING_LABEL: ~self.observed_mask}

    def get_category_masks(self) -> dict[str, BoolArray]:
        """Return a row mask for each category label, followed by the mask of missing values if any."""
        category_names = [self.get_label(value) for value in self.distinct_values]
        if len({*category_names, MISSING_LABEL}) <= len(category_names):
            category_names = [
                f"{name} [{value}]" for name, value in zip(category_names, self.distinct_values, strict=True)
            ]
        category_masks = {
            name: self.values == value
            for name, value in zip(category_names, self.distinct_values, strict=True)
        }
        return category_masks | self.get_missing_category_mask()


def read_feature(table: pd.DataFrame, name: str, labels: Mapping[str, str] | None = None) -> Feature:
    """Encode column `name` of `table`. `labels` maps a category's text to its display label."""
    column = table[name].infer_objects()
    is_categorical, is_ordered = False, True
    if column.dtype.kind in "mM":
        raise TableError(
            f"Column {name!r} has dtype {column.dtype}; dates and durations are not supported. "
            "Pass the numeric values that were the model's input."
        )
    if pd.api.types.is_bool_dtype(column):
        values, labels_by_code = column.to_numpy(float, na_value=np.nan), {0.0: "False", 1.0: "True"}
    elif pd.api.types.is_numeric_dtype(column):
        values = column.to_numpy(float, na_value=np.nan)
        stored_codes = table.attrs.get("value_labels", {}).get(name, {})
        labels_by_code = {
            code: f"{label} ({str(code).removesuffix('.0')})"
            if isinstance(stored_codes[label], list)
            else label
            for code, label in index_labels_by_code(stored_codes).items()
        }
    else:
        values, labels_by_code, is_ordered = _encode_categories(column)
        is_categorical = True
    if np.isinf(values).any():
        raise TableError(
            f"Column {name!r} contains an infinite value. Replace it with a finite or missing value."
        )
    feature = Feature(name, values, labels_by_code, is_categorical, is_ordered)
    if not labels:
        return feature
    custom_labels = {
        value: labels.get(feature.get_label(value), feature.get_label(value))
        for value in feature.distinct_values
    }
    return replace(feature, labels=custom_labels)


def _encode_categories(column: pd.Series) -> tuple[FloatArray, dict[float, str], bool]:
    has_categorical_dtype = isinstance(column.dtype, pd.CategoricalDtype)
    if not has_categorical_dtype:
        column = column.astype("string")
        _reject_mixed_numeric_text(column)
    is_ordered = has_categorical_dtype and column.cat.ordered
    codes, categories = pd.factorize(column, sort=True)
    values = np.where(codes < 0, np.nan, codes)
    labels_by_code = {float(code): str(category) for code, category in enumerate(categories)}
    if len(categories) > MAX_CATEGORIES:
        rare_codes = np.argsort(-np.bincount(codes[codes >= 0]), kind="stable")[MAX_CATEGORIES - 1 :]
        values[np.isin(codes, rare_codes)] = len(categories)
        labels_by_code[float(len(categories))], is_ordered = OTHER_LABEL, False
    return values, labels_by_code, is_ordered or len(categories) <= 2


def _reject_mixed_numeric_text(column: pd.Series) -> None:
    """Raise TableError if `column` is mostly numeric but has text such as `<5`, making it categorical."""
    distinct_values = pd.Series(column.dropna().unique())
    is_number = pd.to_numeric(distinct_values, errors="coerce").notna()
    if is_number.sum() > 10 and 0.5 < is_number.mean() < 1:
        raise TableError(
            f"Numeric column {column.name!r} contains the text {distinct_values[~is_number].iloc[0]!r}. "
            "Replace it with a number or a missing value."
        )
