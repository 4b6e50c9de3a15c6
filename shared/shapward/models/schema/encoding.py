"""Encodes table values as the float64 matrix that a model evaluates."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from shapward.array_types import BoolArray, FloatArray, IntArray
from shapward.errors import TableError, format_names
from shapward.models.schema.column_matching import locate_features, normalize_for_matching
from shapward.tables.number_formats import MISSING_TOKENS
from shapward.tables.value_labels import index_labels_by_code

MISSING_CODE, UNKNOWN_CODE = -1, -2
REPLACEMENT_CHARACTER = "\ufffd"
"""Replaces each character of a category name that was truncated in the model file."""
_BOOLEAN_VALUES = {"true": 1.0, "false": 0.0}
LIGHTGBM_ZERO_THRESHOLD = float(np.float32(1e-35))


@dataclass(frozen=True, kw_only=True)
class InputSchema:
    """The training library's input conventions. Features are identified by index, as names may change."""

    has_feature_names: bool = True
    """False if the model stores no feature names, so that columns are matched by position."""
    allows_missing: bool = True
    missing_as_zero: bool = False
    accepts_text: bool = False
    """Whether the model encodes categories itself, so that a table may add new categories."""
    text_features: tuple[int, ...] = ()
    """Features that are categorical regardless of dtype, and for which a table may add new categories."""
    missing_sentinel: float | None = None
    """The number that represents a missing value."""
    feature_sentinels: tuple[tuple[int, float], ...] = ()
    """(feature index, sentinel) for each feature whose missing values the model expects as that number."""
    zero_as_missing_features: tuple[int, ...] = ()
    unknown_as_missing: bool = False
    """Whether a category absent from training is treated as missing (True) or rejected (False)."""
    code_counts: tuple[tuple[int, int], ...] = ()
    """(feature index, code count) for each categorical feature without stored category names."""
    has_ambiguous_codes: bool = False
    """Whether those codes may be ranks of numeric pandas categories, as in XGBoost before 3.1."""
    unassigned_categories: tuple[tuple[Any, ...], ...] = ()
    """Category lists, in feature order, that the model file does not assign to features."""
    category_candidates: tuple[tuple[int, int], ...] = ()
    """(feature index, largest training value or -1 if constant) for each feature that may have a list."""
    provisional_features: tuple[int, ...] = ()
    """Features that have one of those lists until a table determines the assignment."""
    vocabularies: tuple[tuple[Any, ...], ...] = ()
    """The categories of every encoder in a pipeline, whose input features may be unknown."""


def encode_table(
    table: pd.DataFrame,
    features: Sequence[str],
    categories: Mapping[str, Sequence[Any]],
    input_schema: InputSchema,
) -> FloatArray:
    """Encode the `features` of `table` as float64 (n_rows, n_features), following `input_schema`."""
    feature_table = table.iloc[
        :, locate_features(features, table, has_feature_names=input_schema.has_feature_names)
    ]
    numeric_mask = np.array([is_numeric_dtype(dtype) for dtype in feature_table.dtypes], bool)
    numeric_mask &= [name not in categories for name in features]
    if numeric_mask.all():
        rows = np.array(feature_table.to_numpy(np.float64, na_value=np.nan), order="C")
    else:
        rows = np.empty(feature_table.shape)
        rows[:, numeric_mask] = feature_table.iloc[:, numeric_mask].to_numpy(np.float64, na_value=np.nan)
    for j in np.flatnonzero(~numeric_mask).tolist():
        column, column_categories = feature_table.iloc[:, j], categories.get(features[j])
        rows[:, j] = (
            to_numeric(column)
            if column_categories is None
            else _encode_categorical_column(column, column_categories, input_schema)
        )

    if input_schema.missing_sentinel is not None:
        # Libraries compare in float32, and a table may have been stored in it.
        with np.errstate(over="ignore"):
            sentinel_mask = rows.astype(np.float32) == np.float32(input_schema.missing_sentinel)
        rows[sentinel_mask & [name not in categories for name in features]] = np.nan
    for j, sentinel in input_schema.feature_sentinels:
        if features[j] not in categories:
            rows[rows[:, j] == sentinel, j] = np.nan
    for j in input_schema.zero_as_missing_features:
        rows[np.abs(rows[:, j]) <= LIGHTGBM_ZERO_THRESHOLD, j] = np.nan
    _reject_invalid_values(
        feature_table, np.isinf(rows), "an infinite value", "Correct it, or leave the cell empty."
    )
    if input_schema.missing_as_zero:
        rows[np.isnan(rows)] = 0.0
    if not input_schema.allows_missing:
        advice = "The model does not support missing values: impute them as in training, or drop those rows."
        _reject_invalid_values(feature_table, np.isnan(rows), "a missing value", advice)
    return rows


def is_numeric_dtype(dtype: Any) -> bool:
    return dtype.kind in "biuf"


def to_numeric(column: pd.Series) -> FloatArray:
    """Convert `column` to float64, with NaN for empty values. Raise `TableError` for non-numeric text."""
    if is_numeric_dtype(column.dtype):
        return column.to_numpy(np.float64, na_value=np.nan)
    codes, unique_values = pd.factorize(column)
    numbers = np.empty(len(unique_values) + 1)
    numbers[-1] = np.nan
    for code, value in enumerate(unique_values):
        key = _normalize_value(value)
        if isinstance(key, str) and key:
            raise TableError(
                f"Column {str(column.name)!r} has the text {_format_value(value)} in row "
                f"{np.argmax(codes == code) + 1}, but the model requires a number. Correct the value, or "
                "declare it a missing code. If the column is categorical, load the model with "
                "categories={column: [categories in code order]}."
            )
        numbers[code] = np.nan if key == "" else key
    return numbers[codes]


def is_text_column(column: pd.Series) -> bool:
    """Return whether more than half of the non-empty values of `column` are non-numeric text."""
    return compute_text_fraction(column) > 0.5


def compute_text_fraction(column: pd.Series) -> float:
    """Return the fraction of the non-empty values of `column` that are non-numeric text."""
    if is_numeric_dtype(column.dtype):
        return 0.0
    value_counts = column.value_counts()
    keys = [_normalize_value(value) for value in value_counts.index]
    text_count = value_counts[[isinstance(key, str) and key != "" for key in keys]].sum()
    return float(text_count / max(value_counts[[key != "" for key in keys]].sum(), 1))


def compute_category_codes(
    column: pd.Series, categories: Sequence[Any], missing_sentinel: float | None
) -> IntArray:
    """Return each value's index in `categories`, or else MISSING_CODE or UNKNOWN_CODE."""
    code_by_category = {category: code for code, category in enumerate(categories)}
    codes, unique_values = pd.factorize(column)
    labels = get_value_labels(column)
    # Codes 1, 2, 3 may have the value labels "0", "1", "2". Match such categories to the labels.
    numeric_string_categories = {
        category
        for category in categories
        if isinstance(category, str) and not isinstance(_normalize_value(category), str)
    }
    if numeric_string_categories and numeric_string_categories <= set(labels.values()):
        unique_values = pd.Index([labels.get(value, value) for value in unique_values], object)
    category_codes = [code_by_category.get(value, UNKNOWN_CODE) for value in unique_values]
    if UNKNOWN_CODE in category_codes:
        codes_by_key = defaultdict(list)
        for code, category in enumerate(categories):
            codes_by_key[_normalize_value(category)].append(code)
        for i in np.flatnonzero(np.equal(category_codes, UNKNOWN_CODE)):
            key = _normalize_value(unique_values[i])
            if key not in codes_by_key and unique_values[i] in labels:
                key = _normalize_value(labels[unique_values[i]])
            if len(matches := codes_by_key.get(key, [])) > 1:
                raise TableError(
                    f"In column {str(column.name)!r}, {_format_value(unique_values[i])} matches several "
                    f"categories: {format_names(categories[code] for code in matches)}. Use the model's "
                    "exact category name."
                )
            # A token such as "None" that is not a category was parsed as missing in training.
            is_missing = key in ("", missing_sentinel) or (categories and unique_values[i] in MISSING_TOKENS)
            category_codes[i] = matches[0] if matches else MISSING_CODE if is_missing else UNKNOWN_CODE
    row_codes = np.array([*category_codes, MISSING_CODE])[codes]
    if None in code_by_category:
        row_codes[compute_none_mask(column)] = code_by_category[None]
    return row_codes


def compute_none_mask(column: pd.Series) -> BoolArray:
    """Return a mask of the values of `column` that are None, as opposed to NaN or another missing marker."""
    if column.dtype != object:
        return np.zeros(len(column), bool)
    return np.array([value is None for value in column.to_numpy()], bool)


def get_value_labels(column: pd.Series) -> dict[Any, str]:
    """Return the SPSS or Stata value labels of `column`, keyed by numeric code."""
    return index_labels_by_code(column.attrs.get("value_labels", {}).get(column.name, {}))


def build_unknown_category_error(column: pd.Series, row_index: int, categories: Sequence[Any]) -> TableError:
    return TableError(
        f"Column {str(column.name)!r} has {_format_value(column.iloc[row_index])} in row {row_index + 1}, "
        f"which is not one of the model's categories ({format_names(categories)}). Correct the value, or "
        "leave it empty."
    )


def _encode_categorical_column(
    column: pd.Series, categories: Sequence[Any], input_schema: InputSchema
) -> FloatArray:
    codes = compute_category_codes(column, categories, input_schema.missing_sentinel)
    if not input_schema.unknown_as_missing and (codes == UNKNOWN_CODE).any():
        raise build_unknown_category_error(column, int(np.argmax(codes == UNKNOWN_CODE)), categories)
    return np.where(codes < 0, np.nan, codes)


def _normalize_value(value: object) -> float | str:
    """Return the comparison key of `value`: a float, normalized text, or "" for a missing value."""
    text = normalize_for_matching(value)
    try:
        number = float(text.replace("_", " "))  # float() would otherwise parse "1_2" as 12.
    except ValueError:
        return _BOOLEAN_VALUES.get(text, text)
    return "" if np.isnan(number) else number


def _format_value(value: object) -> str:
    return repr(str(value)[:80])


def _reject_invalid_values(
    table: pd.DataFrame, invalid_mask: BoolArray, value_description: str, advice: str
) -> None:
    if invalid_mask.any():
        row_index, column_index = np.unravel_index(np.argmax(invalid_mask), invalid_mask.shape)
        raise TableError(
            f"Column {str(table.columns[column_index])!r} has {value_description} in row {row_index + 1}. "
            f"{advice}"
        )
