"""Detects id and outcome columns among the features that were inferred for a function.

The conditional method attributes to every column that it conditions on, even if the function does not use it.
That is correct for a proxy and wrong for an outcome. The data cannot distinguish them with certainty, so
likely ids and outcomes are rejected until the user specifies `features`.
"""

import re
from dataclasses import replace

import numpy as np

from shapward.array_types import FloatArray
from shapward.errors import ModelError, TableError, format_names
from shapward.models.base import Model
from shapward.models.callable_model import FunctionModel
from shapward.tables.id_columns import has_id_cardinality, is_id_header

_MAX_ROWS, _MAX_SAMPLE_ROWS, _MAX_DISCRETE_VALUES = 2000, 64, 12
_OUTCOME_NAME_PATTERN = re.compile(
    r"(.*[ _.-])?(outcome|target|label|endpoint|prediction|y_true|y_pred)([ _.-].*)?", re.I
)


def check_target_leakage(model: Model, background: FloatArray) -> None:
    if not (isinstance(model, FunctionModel) and model.has_inferred_features):
        return
    rows = background[:: 1 + len(background) // _MAX_ROWS]
    predictions, sample_rows = model.predict_margin(rows), rows[:: 1 + len(rows) // _MAX_SAMPLE_ROWS]
    expected_margins = model.predict_margin(sample_rows)
    used_mask = np.array(
        [_is_column_used(model, sample_rows, expected_margins, j) for j in range(rows.shape[1])]
    )
    leakage_candidates = [
        name
        for j, name in enumerate(model.features)
        if not used_mask[j]
        and (
            _is_id_column(name, rows[:, j], name in model.categories)
            or _OUTCOME_NAME_PATTERN.fullmatch(name)
            or _is_likely_outcome(rows[:, j], name in model.categories, predictions, rows[:, used_mask])
        )
        and _can_drop_column(model, sample_rows, expected_margins, j)
    ]
    if leakage_candidates:
        raise TableError(
            f"The function does not read {format_names(leakage_candidates)}, which may be an id or the "
            "outcome. The conditional method would treat it as a feature and attribute to it. Remove it from "
            "the table, or specify the features: load_model(function, features=[...])."
        )


def _is_column_used(model: FunctionModel, rows: FloatArray, expected_margins: FloatArray, j: int) -> bool:
    """Return whether permuting column `j` of `rows` changes the margins from `expected_margins`."""
    permuted_rows = rows.copy()
    permuted_rows[:, j] = np.random.default_rng(0).permutation(rows[:, j])
    return not _has_expected_output(model, permuted_rows, expected_margins)


def _can_drop_column(model: FunctionModel, rows: FloatArray, expected_margins: FloatArray, j: int) -> bool:
    """Return whether the margins are unchanged without column `j`.

    A column that the function accesses is a feature, even if its weight is zero.
    """
    name, function = model.features[j], model.function
    return _has_expected_output(
        replace(model, function=lambda table: function(table.drop(columns=name))), rows, expected_margins
    )


def _has_expected_output(model: FunctionModel, rows: FloatArray, expected_margins: FloatArray) -> bool:
    try:
        return np.allclose(model.predict_margin(rows), expected_margins, rtol=1e-9, atol=0)
    except ModelError:
        return False


def _is_id_column(name: str, column: FloatArray, is_categorical: bool) -> bool:
    distinct_count, is_integer = len(np.unique(column)), bool((column == np.rint(column)).all())
    is_increasing_sequence = is_integer and bool((np.diff(column) > 0).all())
    return is_increasing_sequence or (
        (is_categorical or is_id_header(name)) and has_id_cardinality(distinct_count, len(column))
    )


def _is_likely_outcome(
    column: FloatArray, is_categorical: bool, predictions: FloatArray, features: FloatArray
) -> bool:
    """Return whether `predictions` explain `column` about as well as all `features` together do.

    That indicates an outcome, whereas a proxy depends on a subset of the features. With fewer than three
    features the two are indistinguishable. Proxies of correlated features also correlate with the prediction,
    so a continuous `column`, or its logarithm, must also have the scale of the prediction.
    """
    if features.shape[1] < 3:
        return False
    if not is_categorical and len(np.unique(column[~np.isnan(column)])) > _MAX_DISCRETE_VALUES:
        column_variants = [column, np.log1p(column)] if np.nanmin(column) >= 0 else [column]
        if not any(
            _has_similar_scale(column_variant, output)
            for column_variant in column_variants
            for output in predictions.T
        ):
            return False
    target = _standardize_columns(column[:, None] == np.unique(column) if is_categorical else column[:, None])
    prediction_r2, features = (
        _compute_adjusted_r2(target, _standardize_columns(predictions)),
        _standardize_columns(features),
    )
    max_feature_r2 = max(_compute_adjusted_r2(target, feature[:, None]) for feature in features.T)
    chance_r2 = 12 * predictions.shape[1] / len(column)
    return prediction_r2 > max(chance_r2, 1.1 * max_feature_r2, 0.85 * _compute_adjusted_r2(target, features))


def _has_similar_scale(column: FloatArray, prediction: FloatArray) -> bool:
    """Return whether `column` has a mean within 1 SD of that of `prediction`, and a slope of 1/3 to 3."""
    column, prediction = column[observed_mask := ~np.isnan(column)], prediction[observed_mask]
    (column_variance, covariance), (_, prediction_variance) = np.cov(column, prediction)
    return (
        abs(column.mean() - prediction.mean()) < column_variance**0.5
        and prediction_variance / 3 < covariance < 3 * prediction_variance
    )


def _standardize_columns(columns: FloatArray) -> FloatArray:
    """Return the z-scores of `columns`, with zero for missing values."""
    masked_columns = np.ma.masked_invalid(columns.astype(float))
    return ((masked_columns - masked_columns.mean(0)) / masked_columns.std(0)).filled(0)


def _compute_adjusted_r2(target: FloatArray, design: FloatArray) -> float:
    """Return the adjusted R² of `target` regressed on `design`, or 0 with under two rows per column."""
    if len(design) < 2 * design.shape[1] or not target.any():
        return 0.0
    residual_fraction = ((target - design @ np.linalg.lstsq(design, target)[0]) ** 2).sum() / (
        target**2
    ).sum()
    return 1 - residual_fraction * (len(design) - 1) / (len(design) - 1 - design.shape[1])
