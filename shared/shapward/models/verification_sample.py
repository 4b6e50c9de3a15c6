"""Selects the rows on which a model is verified, and converts them to the input of its library."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from shapward.array_types import FloatArray, IntArray
from shapward.models.base import Model, TreeModel
from shapward.models.callable_model import FunctionModel, decode_categories
from shapward.models.schema.column_matching import locate_features
from shapward.models.schema.encoding import UNKNOWN_CODE, compute_category_codes, is_numeric_dtype

MAX_SAMPLE_ROWS = 1024
_SPREAD_ROW_COUNT = 128
_MIN_OPTIONAL_ROWS = 16
_MAX_OPTIONAL_TREE_VISITS = 50_000
"""Rows beyond one for each category and each column's missing value are limited to this number divided by
the tree count, so that verification does not slow down exact values of a large ensemble."""
_MAX_SCANNED_ROWS = 20_000
"""Extremes and combinations of missing values are searched in about this many evenly spaced rows."""


def select_feature_columns(model: Model, table: pd.DataFrame) -> pd.DataFrame:
    has_feature_names = model.input_schema.has_feature_names
    column_indices = locate_features(model.features, table, has_feature_names=has_feature_names)
    return table if column_indices == list(range(table.shape[1])) else table.iloc[:, column_indices]


def select_sample_indices(model: Model, table: pd.DataFrame, rows: FloatArray) -> IntArray:
    """Return at most `MAX_SAMPLE_ROWS` sorted row indices. `rows` is the encoding of `table`."""
    tree_count = (
        sum(len(trees.tree_offsets) - 1 for trees in model.ensembles) if isinstance(model, TreeModel) else 0
    )
    optional_count = max(_MAX_OPTIONAL_TREE_VISITS // max(tree_count, 1), _MIN_OPTIONAL_ROWS)
    spread_count = min(optional_count, _SPREAD_ROW_COUNT)
    if len(rows) <= spread_count:
        return np.arange(len(rows))
    candidates = [
        np.linspace(0, len(rows) - 1, spread_count).astype(np.intp),
        *_generate_required_indices(model, select_feature_columns(model, table), rows),
    ]
    if optional_count > spread_count:
        candidates.append(
            np.concatenate(list(_generate_unusual_indices(rows)))[: optional_count - spread_count]
        )
    return np.sort(pd.unique(np.concatenate(candidates))[:MAX_SAMPLE_ROWS])


def _generate_required_indices(
    model: Model, feature_table: pd.DataFrame, rows: FloatArray
) -> Iterator[IntArray]:
    """Yield a row index for each column's missing value and each category, in order of priority."""
    missing_mask = np.isnan(rows)
    yield np.array([missing_mask[:, j].argmax() for j in np.flatnonzero(missing_mask.any(axis=0))], np.intp)
    category_indices = []
    for j, dtype in enumerate(feature_table.dtypes):
        if model.features[j] in model.categories or not is_numeric_dtype(dtype):
            column = feature_table.iloc[:, j].reset_index(drop=True)
            category_indices.append(column.drop_duplicates().index.to_numpy(np.intp))
            if dtype == object:  # noqa: E721
                # A pipeline may treat None and NaN differently.
                yield column[column.isna()].map(type).drop_duplicates().index.to_numpy(np.intp)
    yield from sorted(category_indices, key=len)


def _generate_unusual_indices(rows: FloatArray) -> Iterator[IntArray]:
    """Yield the indices of each column's extremes, and of distinct combinations of missing values."""
    step = 1 + len(rows) // _MAX_SCANNED_ROWS
    scanned_rows, missing_mask = rows[::step], np.isnan(rows[::step])
    for extremes in (np.fmin.reduce(scanned_rows), np.fmax.reduce(scanned_rows)):
        yield step * (scanned_rows == extremes).argmax(axis=0)
    pattern_hashes = missing_mask @ np.random.default_rng(0).random(rows.shape[1])
    yield step * np.unique(pattern_hashes, return_index=True)[1][:_SPREAD_ROW_COUNT]


def build_native_input(model: Model, feature_table: pd.DataFrame, rows: FloatArray) -> pd.DataFrame:
    """Return `feature_table` with only the conversions that the library of `model` does not apply.

    Those are a declared sentinel, `categories` for a model trained on codes, and another spelling of a
    category. `rows` is the encoding of `feature_table`.
    """
    native_input, schema = feature_table.copy(deep=False), model.input_schema
    has_sentinel = schema.missing_sentinel is not None or (
        model.booster_settings and model.booster_settings.sparse_as_missing
    )
    accepts_text = isinstance(model, FunctionModel) and schema.accepts_text
    missing_columns = np.logical_or.reduce(np.isnan(rows)) | schema.missing_as_zero
    rows, feature_sentinels = model.restore_sentinels(rows), dict(schema.feature_sentinels)
    for j, dtype in enumerate(feature_table.dtypes):
        categories = model.categories.get(model.features[j])
        if categories is not None and j in model.coded_features:
            native_input.isetitem(j, rows[:, j])
        elif categories is not None:
            column = feature_table.iloc[:, j]
            respelled_mask = (column.notna() & ~column.isin(categories)).to_numpy()
            if respelled_mask.any():
                codes = compute_category_codes(column, categories, schema.missing_sentinel)
                if (respelled_mask := respelled_mask & (codes != UNKNOWN_CODE)).any():
                    values = column.to_numpy(object, copy=True)
                    values[respelled_mask] = decode_categories(rows[respelled_mask, j], categories)
                    native_input.isetitem(j, pd.Series(values, column.index).infer_objects())
        elif (
            (has_sentinel and missing_columns[j])
            or (j in feature_sentinels and feature_table.iloc[:, j].hasnans)
            or not (is_numeric_dtype(dtype) or accepts_text)
        ):
            native_input.isetitem(j, rows[:, j].astype(dtype if dtype == np.float32 else np.float64))
    return native_input


def decode_rows(model: Model, rows: FloatArray, template: pd.DataFrame) -> pd.DataFrame:
    """Convert the encoded `rows` to a table with the column labels and categorical dtypes of `template`."""
    table = pd.DataFrame(model.restore_sentinels(rows), columns=template.columns, copy=True)
    for j, dtype in enumerate(template.dtypes):
        if model.features[j] in model.categories and j not in model.coded_features:
            values = decode_categories(rows[:, j], model.categories[model.features[j]])
            table.isetitem(j, pd.Categorical(values) if isinstance(dtype, pd.CategoricalDtype) else values)
    return table
