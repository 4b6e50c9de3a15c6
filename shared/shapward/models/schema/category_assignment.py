"""Assigns LightGBM's `pandas_categorical` lists, which are in column order but name no column."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from shapward.array_types import FloatArray
from shapward.errors import TableError, format_names
from shapward.models.schema.encoding import (
    UNKNOWN_CODE,
    InputSchema,
    compute_category_codes,
    is_text_column,
    to_numeric,
)

CATEGORIES_ADVICE = "Pass categories={column: [categories]}, in the order used in training."
_FORBIDDEN_COST = 1e12


def find_assignments(costs: FloatArray) -> tuple[list[int], list[int]] | None:
    """Return the first and the last increasing assignment of lists to columns with the lowest total cost.

    `costs` has shape (n_lists, n_columns). Return None if every assignment has an infinite cost.
    """
    first_assignment, last_assignment = _solve_assignment(costs), _solve_assignment(costs[::-1, ::-1])
    if first_assignment is None or last_assignment is None:
        return None
    return first_assignment, [costs.shape[1] - 1 - j for j in reversed(last_assignment)]


def _solve_assignment(costs: FloatArray) -> list[int] | None:
    if costs.shape[0] > costs.shape[1]:
        return None
    totals, previous_totals = [], np.zeros(costs.shape[1])
    for list_costs in costs:
        totals.append(previous_totals + list_costs)
        previous_totals = np.concatenate([[np.inf], np.minimum.accumulate(totals[-1])[:-1]])
    if totals and np.isinf(totals[-1].min()):
        return None
    assignment = [costs.shape[1]]
    for list_totals in reversed(totals):
        assignment.append(int(list_totals[: assignment[-1]].argmin()))
    return assignment[:0:-1]


def assign_category_lists(
    features: Sequence[str],
    tables: Sequence[pd.DataFrame],
    declared_categories: Mapping[str, tuple[Any, ...]],
    input_schema: InputSchema,
) -> dict[str, tuple[Any, ...]]:
    """Return the assignment of category lists that minimizes the count of unknown values in `tables`."""
    category_lists, candidates = input_schema.unassigned_categories, input_schema.category_candidates
    categorical_features = dict(input_schema.code_counts)
    # LightGBM itself assigns the lists to the columns with a categorical dtype.
    dtype_mask = [isinstance(dtype, pd.CategoricalDtype) for dtype in tables[0].dtypes]
    uses_dtypes = sum(dtype_mask) == len(category_lists)
    costs = np.full((len(category_lists), len(candidates)), np.inf)
    for position, (j, max_code) in enumerate(candidates):
        columns, declared = [table.iloc[:, j] for table in tables], declared_categories.get(features[j])
        if declared is not None:
            unassigned_cost = _FORBIDDEN_COST * (declared in category_lists)
        elif (uses_dtypes and dtype_mask[j]) or any(map(is_text_column, columns)):
            unassigned_cost = _FORBIDDEN_COST
        else:
            numbers = np.concatenate([to_numeric(column) for column in columns])
            unassigned_cost = float(((numbers > max_code) | (numbers % 1 > 0)).sum()) * (max_code >= 0)
        for i, categories in enumerate(category_lists):
            if max_code >= len(categories):
                continue
            if declared is None:
                cost = sum(
                    (compute_category_codes(column, categories, None) == UNKNOWN_CODE).sum()
                    for column in columns
                )
            else:
                cost = 0 if declared == categories else 0.5 if len(declared) == len(categories) else np.inf
            # A list 0, 1, ... encodes any column unchanged, so a categorical feature takes it in a tie.
            preference = 0.25 * (j in categorical_features and _is_identity(categories))
            costs[i, position] = cost - unassigned_cost - preference
    if assignments := find_assignments(costs):
        # Two assignments are equivalent if they encode the features that the trees use identically.
        first_encoding, last_encoding = (
            {
                position: categories
                for position, categories in zip(assignment, category_lists, strict=True)
                if candidates[position][1] >= 0 and not _is_identity(categories)
            }
            for assignment in assignments
        )
        if first_encoding == last_encoding:
            return {
                features[candidates[position][0]]: categories
                for position, categories in zip(assignments[0], category_lists, strict=True)
            }
    raise TableError(
        f"The model's category lists {format_names(map(list, category_lists), 4)} cannot be assigned to the "
        f"table's columns. {CATEGORIES_ADVICE}"
    )


def _is_identity(categories: tuple[Any, ...]) -> bool:
    return categories == tuple(range(len(categories)))
