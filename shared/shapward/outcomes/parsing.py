"""Selection, row alignment and numeric encoding of the outcome column."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from shapward.errors import OptionError, TableError, format_names
from shapward.models.schema.column_matching import find_matching_columns, has_default_columns
from shapward.models.schema.encoding import (
    MISSING_CODE,
    compute_category_codes,
    is_numeric_dtype,
    is_text_column,
    to_numeric,
)
from shapward.outcomes.base import Outcome, OutcomeType
from shapward.outcomes.binary import BINARY
from shapward.outcomes.case_level import describe_case_level, infer_binary_classes
from shapward.outcomes.continuous import CONTINUOUS
from shapward.tables import validate_missing_codes


def get_outcome_column(data: pd.DataFrame, outcome: Any) -> pd.Series:
    """Return `outcome` (a column name, Series or array) as a Series aligned with the rows of `data`."""
    if isinstance(outcome, pd.DataFrame) and outcome.shape[1] == 1:
        outcome = outcome.iloc[:, 0]
    if isinstance(outcome, str):
        column_indices = find_matching_columns([outcome], data.columns)[0]
        if len(column_indices) != 1:
            count_text = "more than one" if column_indices else "no"
            raise TableError(
                f"outcome={outcome!r} matches {count_text} column of data. The columns are "
                f"{format_names(data.columns)}."
            )
        validate_missing_codes(data, [data.columns[column_indices[0]]])
        return data.iloc[:, column_indices[0]]
    if np.ndim(outcome) != 1:
        raise OptionError(
            "outcome must be a column name or a 1-dimensional Series or array, got "
            f"{type(outcome).__name__} with {np.ndim(outcome)} dimensions."
        )
    # A default index may come from an array or from reset_index(); aligning by label would permute the rows.
    has_default_index = data.index.name is None and data.index.equals(pd.RangeIndex(len(data)))
    is_positional = has_default_index and (has_default_columns(data) or len(outcome) != len(data))
    column = _align_to_index(
        pd.Series(outcome), data.index, isinstance(outcome, pd.Series) and not is_positional
    )
    return column.rename("outcome") if column.name is None else column


def attach_outcome(data: pd.DataFrame, outcome: Any) -> tuple[pd.DataFrame, str]:
    """Return `data` with `outcome` as a column, and that column's name. The input is not modified."""
    if isinstance(outcome, str):
        return data, outcome
    table, column = data.copy(deep=False), get_outcome_column(data, outcome)
    name = str(column.name)
    while name in table and not table[name].array.equals(column.array):
        name += " (outcome)"
    table[name] = column.array
    return table, name


def read_outcome(
    column: pd.Series,
    outcome_type: OutcomeType | None = None,
    *,
    positive: Any = None,
    classes: Sequence[Any] | None = None,
) -> Outcome:
    """Encode `column` as `outcome_type`. If that is None, infer a binary or continuous type from the values.

    `positive` lists the categories that define a case. `classes` are the model's labels, in the order of its
    outputs; a multiclass outcome needs them.
    """
    name = str(column.name)
    observed_mask = (
        column.notna().to_numpy()
        if is_numeric_dtype(column.dtype)
        else compute_category_codes(column, (), None) != MISSING_CODE
    )
    if not observed_mask.any():
        raise TableError(f"Outcome {name!r} is missing in every row. At least one value is required.")
    categories = list(column[observed_mask].unique())
    if outcome_type is None:
        outcome_type = BINARY if positive is not None or len(categories) == 2 else CONTINUOUS
        if positive is None and len(categories) == 2 and not classes and not is_text_column(column):
            classes = infer_binary_classes(column, sorted(set(to_numeric(column[observed_mask]))))

    values = np.where(
        observed_mask, outcome_type.encode_column(column, categories, positive, classes), np.nan
    )
    notes = []
    if missing_count := len(column) - int(observed_mask.sum()):
        notes.append(
            f"{missing_count:,} of {len(column):,} rows have no value of {name!r}, and are left out."
        )
    case_level = (
        describe_case_level(column, values) if outcome_type is BINARY or positive is not None else None
    )
    if case_level:
        notes.append(f"A case is a row whose {name!r} is {case_level}.")
    return Outcome(name, outcome_type, values, tuple(notes), case_level)


def _align_to_index(column: pd.Series, index: pd.Index, align_by_label: bool) -> pd.Series:
    """Align `column` with `index`: by label if `align_by_label`, or by position for a default index."""
    if column.index.equals(index):
        return column
    if align_by_label and column.index.is_unique and index.isin(column.index).all():
        return column.reindex(index)
    if len(column) != len(index):
        raise TableError(
            f"outcome has {len(column):,} values, but the data has {len(index):,} rows. "
            "Pass one value per row."
        )
    default_index = pd.RangeIndex(len(index))
    if index.equals(default_index) or column.index.equals(default_index):
        return column.set_axis(index)
    raise TableError(
        "The outcome's index does not match the index of data. Use the same index labels, or pass "
        "outcome.to_numpy() if their rows are in the same order."
    )
