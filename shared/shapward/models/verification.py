"""Compares a parsed model with its own library, or with a column of predictions, on the user's rows."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from shapward.array_types import BoolArray, FloatArray
from shapward.errors import ModelError, OptionError, format_names
from shapward.models.base import LinearModel, Model, TreeModel
from shapward.models.callable_model import validate_output
from shapward.models.native import NativePrediction, NativePredictor
from shapward.models.offset_model import OffsetModel, add_offset
from shapward.models.schema.column_matching import find_matching_columns
from shapward.models.schema.encoding import to_numeric
from shapward.models.schema.unrecorded_settings import check_unrecorded_settings
from shapward.models.verification_sample import (
    build_native_input,
    decode_rows,
    select_feature_columns,
    select_sample_indices,
)

_FLOAT32_TOLERANCE = 1e-4
_MAX_ROUNDED_DECIMALS = 6


class _Sample(NamedTuple):
    row_indices: np.ndarray
    rows: FloatArray
    native_input: pd.DataFrame
    prediction: NativePrediction


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class NativeModel(Model):
    """A model that is evaluated by its own library, because the parsed model disagrees with it."""

    function: Callable[[FloatArray], ArrayLike | None]

    def predict_margin(self, rows: FloatArray) -> FloatArray:
        if not len(rows):
            return np.empty((0, self.n_outputs))
        return validate_output(np.asarray(self.function(rows), np.float64).reshape(len(rows), -1), self)


def verify_model(
    model: Model,
    tables: Sequence[pd.DataFrame],
    encoded_tables: Sequence[FloatArray],
    *,
    requires_prediction_column: bool = False,
    calls_library: bool = True,
) -> Model:
    """Return the bound `model` if it predicts `tables` as its library does, or else a model that calls it.

    Raise `ModelError` if neither agrees with the library, if `model.prediction_column` disagrees, or if the
    tables indicate a training setting that the model does not record.
    """
    booster = model.booster if isinstance(model, OffsetModel) else model
    booster_tables = [rows[:, : len(booster.features)] for rows in encoded_tables]
    verified_model = _verify_against_library(booster, tables, booster_tables) if calls_library else booster
    if isinstance(model, OffsetModel):
        verified_model = add_offset(verified_model, model.offset_column, model.prediction_column)
    has_predictions = [
        _check_prediction_column(verified_model, table, rows)
        for table, rows in zip(tables, encoded_tables, strict=True)
    ]
    if model.prediction_column is not None and requires_prediction_column and not any(has_predictions):
        raise OptionError(
            f"prediction_column={model.prediction_column!r} is absent or empty in the data and the "
            f"background. The data has {format_names(tables[0].columns)}."
        )
    if not has_predictions[0]:
        check_unrecorded_settings(booster, tables, booster_tables)
    return verified_model


def verify_export(model: Model, exported_model: Model, table: pd.DataFrame) -> None:
    """Raise `ModelError` unless `exported_model` and the in-memory `model` agree on a sample of `table`."""
    responses = []
    row_indices = None
    for candidate in (model, exported_model):
        candidate = candidate.bind_tables(table)
        rows = candidate.encode_features(table)
        if not isinstance(candidate, OffsetModel):
            candidate = _verify_against_library(candidate, [table], [rows])
        row_indices = select_sample_indices(candidate, table, rows) if row_indices is None else row_indices
        responses.append(candidate.compute_response(candidate.predict_margin(rows[row_indices])))
    expected, actual = responses
    assert row_indices is not None
    if actual.shape != expected.shape:
        mismatch = f"it has {actual.shape[1]} output(s), expected {expected.shape[1]}"
    else:
        tolerance = _FLOAT32_TOLERANCE * np.abs(expected).max(initial=0)
        mismatch = _describe_mismatch(actual, expected, np.abs(actual - expected) > tolerance, row_indices)
    if mismatch:
        raise ModelError(
            f"The exported model differs from the model in memory: {mismatch}. The file cannot hold custom "
            "code, such as an overridden predict method. Explain the model in this process."
        )


def _verify_against_library(
    model: Model, tables: Sequence[pd.DataFrame], encoded_tables: Sequence[FloatArray]
) -> Model:
    if (predictor := model.native_predictor) is None:
        return model
    samples = []
    for table, rows in zip(tables, encoded_tables, strict=True):
        if not len(rows):
            continue
        try:
            samples.append(_predict_sample(model, predictor, table, rows))
        except _RejectedRowsError as error:
            note = f"The predictions are not verified, because {predictor.library} rejects the rows: {error}"
            model = replace(model, notes=tuple(dict.fromkeys((*model.notes, note))))
    if not (mismatch := _find_mismatch(model, samples, predictor.tolerance)):
        return model
    for output in ("margin", "response"):
        if getattr(samples[0].prediction, output) is None:
            continue
        native_model = _build_native_model(model, predictor, samples[0].native_input[:0], output)
        expected_samples = [
            sample._replace(prediction=sample.prediction._replace(margin=None))
            if output == "response"
            else sample
            for sample in samples
        ]
        try:
            if not _find_mismatch(native_model, expected_samples, predictor.tolerance):
                return native_model
        except _RejectedRowsError:
            break
    raise ModelError(
        f"The parsed model disagrees with {predictor.library} on this table: {mismatch}. "
        "Check that the columns have the dtypes, categories and missing values that they had in training, "
        "and the options missing, categories and features."
    )


class _RejectedRowsError(ModelError):
    """The model's library raised an exception for the rows."""


def _call_library(predictor: NativePredictor, native_input: pd.DataFrame) -> NativePrediction:
    try:
        with warnings.catch_warnings(action="ignore"):
            return predictor.predict(native_input)
    except MemoryError:
        raise
    except Exception as error:
        raise _RejectedRowsError(
            f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
        ) from error


def _predict_sample(
    model: Model, predictor: NativePredictor, table: pd.DataFrame, rows: FloatArray
) -> _Sample:
    row_indices = select_sample_indices(model, table, rows)
    rows = rows[row_indices]
    native_input = build_native_input(model, select_feature_columns(model, table.iloc[row_indices]), rows)
    try:
        return _Sample(row_indices, rows, native_input, _call_library(predictor, native_input))
    except _RejectedRowsError:
        # A text file loses the categorical dtype that boosters require.
        native_input = native_input.copy(deep=False)
        for j, name in enumerate(model.features):
            if name in model.categories and j not in {
                *dict(model.input_schema.code_counts),
                *model.coded_features,
            }:
                native_input.isetitem(j, native_input.iloc[:, j].astype("category"))
        return _Sample(row_indices, rows, native_input, _call_library(predictor, native_input))


def _build_native_model(
    model: Model, predictor: NativePredictor, template: pd.DataFrame, output: str
) -> NativeModel:
    note = (
        f"Shapward's reading of the model disagrees with {predictor.library}, so the library's {output} is "
        "explained by calling it."
    )
    model_fields = {field.name: getattr(model, field.name) for field in fields(Model)}
    model_fields |= {"notes": (*model.notes, note), "thread_safe": False}
    if output == "response":
        model_fields |= {"link": "identity", "link_scale": 1.0, "booster_settings": None}
    return NativeModel(
        function=lambda rows: getattr(_call_library(predictor, decode_rows(model, rows, template)), output),
        **model_fields,
    )


def _find_mismatch(model: Model, samples: Sequence[_Sample], tolerance: float) -> str:
    """Return a description of the first disagreement between `model` and `samples`, or ""."""
    for sample in samples:
        margin = model.predict_margin(sample.rows)
        margin_tolerance = tolerance * _estimate_margin_scale(model, sample.rows, margin)
        response = model.compute_response(margin)
        response_tolerance = margin_tolerance * np.fmax(np.abs(response), 1) ** (model.link != "identity")
        for output, actual, output_tolerance in (
            ("margin", margin, margin_tolerance),
            ("response", response, response_tolerance),
        ):
            if (native_output := getattr(sample.prediction, output)) is None:
                continue
            expected = np.asarray(native_output, np.float64).reshape(len(actual), -1)
            expected = expected[:, 1:] if (actual.shape[1], expected.shape[1]) == (1, 2) else expected
            if expected.shape != actual.shape:
                return f"the {output} has {actual.shape[1]} output(s), expected {expected.shape[1]}"
            # An infinite prediction is an overflow of the library's float32.
            mismatch_mask = (np.abs(actual - expected) > output_tolerance) & np.isfinite(expected)
            if mismatch := _describe_mismatch(actual, expected, mismatch_mask, sample.row_indices):
                return f"in the {output}, {mismatch}"
    return ""


def _estimate_margin_scale(model: Model, rows: FloatArray, margin: FloatArray) -> float:
    """Return the magnitude of the terms of `margin`, which bounds its rounding error if they cancel."""
    scales = [np.abs(margin).max(), float(model.link != "identity" or model.classes is not None)]
    if isinstance(model, TreeModel):
        scales += [abs(trees.base_margin) + np.abs(trees.value).max(initial=0) for trees in model.ensembles]
    elif isinstance(model, LinearModel):
        scales.append((np.abs(rows) @ np.abs(model.slopes)).max())
    return float(max(scales))


def _describe_mismatch(
    actual: FloatArray, expected: FloatArray, mismatch_mask: BoolArray, row_indices: np.ndarray
) -> str:
    if not mismatch_mask.any():
        return ""
    i, k = np.argwhere(mismatch_mask)[0]
    return (
        f"row {row_indices[i] + 1} has {actual[i, k]:.6g}, expected {expected[i, k]:.6g} "
        f"({mismatch_mask.any(axis=1).sum()} of {len(actual)} sampled rows differ)"
    )


def _check_prediction_column(model: Model, table: pd.DataFrame, rows: FloatArray) -> bool:
    """Return whether `table` has predictions. Raise `ModelError` unless they are one of `model`'s outputs."""
    if model.prediction_column is None:
        return False
    (column_indices,) = find_matching_columns([model.prediction_column], table.columns)
    if not column_indices:
        return False
    predictions = to_numeric(table.iloc[:, column_indices[0]])
    row_indices = np.flatnonzero(~np.isnan(predictions))
    if not len(row_indices):
        return False
    row_indices = row_indices[select_sample_indices(model, table.iloc[row_indices], rows[row_indices])]
    expected, margin = predictions[row_indices, None], model.predict_margin(rows[row_indices])
    outputs = np.column_stack([model.compute_response(margin), margin])
    # A text file may hold rounded predictions. Whole numbers are class labels or too coarse to verify.
    rounding_error = next(
        (
            0.5 * 10.0**-decimals
            for decimals in range(1, _MAX_ROUNDED_DECIMALS + 1)
            if np.allclose(expected, expected.round(decimals), rtol=1e-13, atol=0)
        ),
        0.0,
    )
    tolerance = rounding_error + _FLOAT32_TOLERANCE * np.abs(outputs).max(axis=0)
    mismatch_mask = np.abs(outputs - expected) > tolerance
    k = [int(mismatch_mask.sum(axis=0).argmin())]
    if mismatch := _describe_mismatch(outputs[:, k], expected, mismatch_mask[:, k], row_indices):
        raise ModelError(
            f"The model does not reproduce prediction_column={model.prediction_column!r}: {mismatch}. The "
            "column must hold this model's response or margin. If it does, check the options missing, "
            "offset_column, categories and features."
        )
    return True
