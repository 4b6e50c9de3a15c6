"""Reads the inputs of a fitted statsmodels result, whose `predict` ignores the column names of a design."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from shapward.models.callable_model import FunctionModel, read_function


def read_statsmodels(results: Any) -> FunctionModel:
    """Wrap `results.predict` in a model whose features are the columns that `results` was fitted on."""
    data = results.model.data
    if getattr(results.model, "formula", None) is not None:
        return _read_formula_fit(results.predict, str(results.model.formula), getattr(data, "frame", None))
    design = getattr(data, "orig_exog", None)
    if not isinstance(design, pd.DataFrame | pd.Series):
        return read_function(results.predict)
    design = pd.DataFrame(design).rename(columns=str)
    # `add_constant` adds this column to the design, and the user's table need not have it.
    constants = {"const": 1.0} if "const" in design and (design["const"] == 1).all() else {}
    columns = list(design.columns)
    return read_function(
        lambda table: results.predict(table.assign(**constants)[columns].astype(np.float64)),
        features=tuple(name for name in columns if name not in constants),
    )


def _read_formula_fit(predict: Callable[[Any], Any], formula: str, training_data: Any) -> FunctionModel:
    """Find the variables of `formula`, and which are categorical, by calling `predict` on modified rows."""
    if training_data is None:
        return read_function(predict)
    training_table = pd.DataFrame(training_data)
    training_table = training_table[[name for name in training_table if str(name) in formula]].dropna()
    sample_table = training_table.head(3)

    def predict_or_none(table: pd.DataFrame) -> np.ndarray | None:
        try:
            return np.asarray(predict(table))
        except Exception:  # The exception type depends on the formula engine.
            return None

    if (expected := predict_or_none(sample_table)) is None:
        return read_function(predict)
    features, categories = [], {}
    for name, column in training_table.items():
        if np.array_equal(predict_or_none(sample_table.drop(columns=name)), expected):  # type: ignore[arg-type]
            continue
        features.append(name)
        values = column.drop_duplicates().sort_values().tolist()
        # A numeric variable is categorical if the formula rejects a value between two observed values.
        if (
            column.dtype.kind not in "iuf"
            or predict_or_none(sample_table.assign(**{name: np.mean(values[:2])})) is None
        ):
            categories[name] = tuple(values)
    return replace(read_function(predict, features=tuple(features)), categories=categories)
