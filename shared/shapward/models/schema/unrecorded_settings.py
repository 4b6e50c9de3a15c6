"""Rejects tables that indicate a sentinel, sparse training or an offset that the model does not record."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from shapward.array_types import FloatArray
from shapward.errors import ModelError, format_names
from shapward.models.base import Model, TreeModel

_MAX_SENTINEL_COUNT = 3
_MAX_SPARSE_CHECK_ROWS = 10_000
_MIN_SPARSE_ZERO_COUNT = 3
_MIN_ROWS_FOR_MINIMUM = 100
"""With fewer positive values, the minimum of a continuous column does not estimate that of training."""
_BOUND_TOLERANCE = 1e-4
"""XGBoost separates missing from present values at `2 * maximum + 1e-5`, or just below zero."""
_OFFSET_NAME_PATTERN = re.compile(r"(log|ln)?_?(offset|base_?margin|init_?score)|(log|ln)_?exposure")
_EXPOSURE_NAME_PATTERN = re.compile(r"(log|ln)?_?(exposure|(person|patient)_?(years|months|days|time))")


class _FeatureSplits(NamedTuple):
    thresholds: FloatArray
    had_missing_values: bool
    """Whether the splits show that the feature had missing values in training."""


def check_unrecorded_settings(
    model: Model, tables: Sequence[pd.DataFrame], encoded_tables: Sequence[FloatArray]
) -> None:
    """Raise `ModelError`, naming the option to set, if the prediction may depend on an unrecorded setting."""
    if model.booster_settings is None:
        return
    unrecorded = model.booster_settings.unrecorded
    if "offset" in unrecorded:
        _check_offset(model, tables[0], model.booster_settings.has_offset_evidence)
    if "sentinel" in unrecorded:
        resolved_columns = {name for table in tables for name in table.attrs.get("settled", ())}
        _check_sentinel(model, encoded_tables, resolved_columns)
    if "sparse" in unrecorded and isinstance(model, TreeModel):
        _check_sparse_training(model, encoded_tables)


def _check_offset(model: Model, table: pd.DataFrame, has_offset_evidence: bool) -> None:
    patterns = [_OFFSET_NAME_PATTERN, *[_EXPOSURE_NAME_PATTERN] * (model.task == "count")]
    features = set(model.features)
    offset_columns = [
        name
        for name in map(str, table.columns)
        if name not in features
        and any(pattern.fullmatch(re.sub(r"[ .-]", "_", name.lower())) for pattern in patterns)
    ]
    if has_offset_evidence or offset_columns:
        cause = (
            "its first tree does not start from the model's intercept"
            if has_offset_evidence
            else f"the table has the unused column {format_names(offset_columns)}"
        )
        raise ModelError(
            f"The model was probably trained with an offset (base_margin or init_score): {cause}. Load or "
            "upload it with offset_column set to the column of offsets, on the margin's scale, or with "
            "offset_column='none' if it has no offset."
        )


def _check_sentinel(model: Model, encoded_tables: Sequence[FloatArray], resolved_columns: set[str]) -> None:
    minima = np.fmin.reduce([np.fmin.reduce(rows, initial=0) for rows in encoded_tables])
    for j in np.flatnonzero((minima < 0) & (minima == np.rint(minima))).tolist():
        if model.features[j] in resolved_columns:
            continue
        column = np.concatenate([rows[:, j] for rows in encoded_tables])
        codes, counts = np.unique(column[column < 0], return_counts=True)
        if len(codes) > _MAX_SENTINEL_COUNT or counts.max() < 2 or (codes != np.rint(codes)).any():
            continue
        measurements = np.unique(column[column >= 0])
        if len(measurements) < 2 or not _is_feature_used(model, j):
            continue
        is_separated = measurements[0] - codes[-1] > np.median(np.diff(measurements))
        if is_separated or _is_sentinel_below_counts(model, j, column, codes):
            code = codes[counts.argmax()]
            raise ModelError(
                f"Column {model.features[j]!r} has {counts.max()} values of {code:g} below non-negative "
                "values, and this XGBoost model does not record its missing-value sentinel. Load or upload "
                f"it with missing={code:g} if that was the sentinel in training, or with missing='none' if "
                f"{code:g} was an ordinary number."
            )


def _is_feature_used(model: Model, j: int) -> bool:
    return not isinstance(model, TreeModel) or any((trees.feature == j).any() for trees in model.ensembles)


def _is_sentinel_below_counts(model: Model, j: int, column: FloatArray, codes: FloatArray) -> bool:
    """Return whether a column of -1, 0, 1, 2, ... had missing values in training, and no split at -1."""
    maximum = float(np.nanmax(column))
    if not isinstance(model, TreeModel) or len(codes) > 1 or maximum < 2 or np.isnan(column).any():
        return False
    thresholds, had_missing_values = _get_feature_splits(model, j, maximum)
    return had_missing_values and not np.isclose(thresholds[:, None], [0, codes[0] / 2], atol=1e-7).any()


def _check_sparse_training(model: TreeModel, encoded_tables: Sequence[FloatArray]) -> None:
    rows = np.concatenate([rows[:: 1 + len(rows) // _MAX_SPARSE_CHECK_ROWS] for rows in encoded_tables])
    if not len(rows):
        return
    is_sparse_by_feature = dict(_classify_features_with_zeros(model, rows))
    sparse_features = [name for name, is_sparse in is_sparse_by_feature.items() if is_sparse]
    zero_count = (rows[:, np.isin(model.features, sparse_features)] == 0).sum()
    if 2 * len(sparse_features) > len(is_sparse_by_feature) and zero_count >= _MIN_SPARSE_ZERO_COUNT:
        raise ModelError(
            "The model was probably trained on a sparse matrix, whose absent entries XGBoost reads as "
            f"missing: it expects missing values in {format_names(sparse_features)}, where the table has "
            "zeros. Pass the sparse matrix, or load or upload the model with missing=0. If zero was an "
            "ordinary number in training, use missing='none'."
        )


def _classify_features_with_zeros(model: TreeModel, rows: FloatArray) -> Iterator[tuple[str, bool]]:
    """Yield each used numeric feature that has zeros, and whether they were probably missing in training."""
    # An occasional zero in a measurement is no evidence of a sparse column.
    for j in np.flatnonzero((rows == 0).mean(axis=0) >= 0.1).tolist():
        column = rows[:, j]
        if model.features[j] in model.categories or not _is_feature_used(model, j):
            continue
        positive_values = column[column > 0]
        thresholds, had_missing_values = _get_feature_splits(model, j, positive_values.max(initial=1))
        if (column == np.rint(column)).all():
            smallest_value = 1.0
        else:
            smallest_value = positive_values.min() if len(positive_values) >= _MIN_ROWS_FOR_MINIMUM else 0.0
        has_split_at_zero = ((thresholds > 0) & (thresholds <= smallest_value)).any()
        yield model.features[j], had_missing_values and not (has_split_at_zero or np.isnan(column).any())


def _get_feature_splits(model: TreeModel, j: int, maximum: float) -> _FeatureSplits:
    """Return the splits on feature `j`. XGBoost uses one default direction if no value is missing."""
    thresholds, missing_left = (
        np.concatenate([getattr(trees, name)[trees.feature == j] for trees in model.ensembles])
        for name in ("threshold", "missing_left")
    )
    distances = np.concatenate([-thresholds, thresholds - 2 * maximum])
    has_bound_split = ((distances > 1e-7) & (distances < _BOUND_TOLERANCE)).any()
    return _FeatureSplits(thresholds, bool(has_bound_split or len(np.unique(missing_left)) == 2))
