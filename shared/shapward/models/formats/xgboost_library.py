"""Predictions of the XGBoost library, for verification."""

import ctypes
import json
import runpy
import weakref
from collections.abc import Sequence
from functools import cache, cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from shapward.array_types import FloatArray
from shapward.errors import ModelError
from shapward.models.base import Model
from shapward.models.formats.xgboost_library_file import build_library_file
from shapward.models.native import NativePrediction, NativePredictor
from shapward.models.schema.encoding import is_numeric_dtype

_OBJECTIVES_WITHOUT_RESPONSE = ("binary:hinge", "binary:logitraw", "multi:softmax")
"""For these, XGBoost predicts a label or the margin."""


def create_live_predictor(source: Any, model: Model) -> NativePredictor | None:
    """Return a predictor that calls `source`, a `Booster` or a scikit-learn wrapper."""
    return NativePredictor("XGBoost", _LivePredictor(source, model)) if _is_verifiable(model) else None


def _is_verifiable(model: Model) -> bool:
    """Return False if `model` takes Shapward's encoding, or XGBoost truncates its non-ASCII categories."""
    is_ascii = all(str(category).isascii() for values in model.categories.values() for category in values)
    return model.training_metadata is None and (is_ascii or _get_library_version() >= [3, 4])


def create_file_predictor(document: dict[str, Any], model: Model) -> NativePredictor | None:
    """Return a predictor for `document`, or None if the installed XGBoost may parse it incorrectly.

    An older library misreads some newer files without an error.
    """
    if not _is_verifiable(model) or list(document["version"])[:2] > _get_library_version():
        return None
    if (content := build_library_file(document)) is None:
        return None
    best_iteration = document["learner"].get("attributes", {}).get("best_iteration", -1)
    return NativePredictor("XGBoost", _FilePredictor(content, model, int(best_iteration) + 1))


class _LivePredictor:
    def __init__(self, source: Any, model: Model) -> None:
        self._source, self._categories = source, [model.categories.get(name) for name in model.features]
        self._has_response = model.objective not in _OBJECTIVES_WITHOUT_RESPONSE

    def __call__(self, table: pd.DataFrame) -> NativePrediction:
        import xgboost

        estimator, table = self._source, table.copy(deep=False)
        for j, dtype in enumerate(table.dtypes):
            if self._categories[j] or not is_numeric_dtype(dtype):
                table.isetitem(j, _to_categorical(table.iloc[:, j], self._categories[j]))
        if isinstance(estimator, xgboost.Booster):
            round_count = int(estimator.attr("best_iteration") or -1) + 1
            options: dict[str, Any] = {"iteration_range": (0, round_count)}
            native_input: Any = xgboost.DMatrix(
                table.set_axis(range(table.shape[1]), axis=1), enable_categorical=True, nthread=1
            )
            predict_response = estimator.predict
        else:
            options, native_input = {}, table.set_axis(range(table.shape[1]), axis=1)
            predict_response = getattr(estimator, "predict_proba", estimator.predict)
            if feature_names := estimator.get_booster().feature_names:
                native_input = native_input.set_axis(feature_names, axis=1)
        options["validate_features"] = False
        return NativePrediction(
            estimator.predict(native_input, output_margin=True, **options),
            predict_response(native_input, **options) if self._has_response else None,
        )


def _to_categorical(column: pd.Series, categories: tuple[Any, ...] | None) -> Any:
    """Return `column` with the categorical dtype. XGBoost recodes it by name if it stores `categories`."""
    if isinstance(column.dtype, pd.CategoricalDtype) and not categories:
        return column
    if isinstance(column.dtype, pd.CategoricalDtype) and column.cat.categories.isin(categories).all():
        return column
    return pd.Categorical(column, categories=categories)


class _FilePredictor:
    """Uses XGBoost's C API, because importing its Python package takes as long as a small job."""

    def __init__(self, content: bytes, model: Model, round_count: int) -> None:
        self._content, self._round_count = content, round_count
        self._categories = [model.categories.get(name) for name in model.features]
        self._has_response = model.objective not in _OBJECTIVES_WITHOUT_RESPONSE

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_booster"}

    @cached_property
    def _booster(self) -> ctypes.c_void_p:
        booster = ctypes.c_void_p()
        _call_function("XGBoosterCreate", None, ctypes.c_uint64(0), ctypes.byref(booster))
        weakref.finalize(self, _load_library().XGBoosterFree, booster)
        _call_function("XGBoosterSetParam", booster, b"nthread", b"1")
        _call_function(
            "XGBoosterLoadModelFromBuffer", booster, self._content, ctypes.c_uint64(len(self._content))
        )
        return booster

    def __call__(self, table: pd.DataFrame) -> NativePrediction:
        matrix = _create_matrix(table, self._categories)
        try:
            return NativePrediction(
                self._predict_matrix(matrix, output_margin=True),
                self._predict_matrix(matrix, output_margin=False) if self._has_response else None,
            )
        finally:
            _load_library().XGDMatrixFree(matrix)

    def _predict_matrix(self, matrix: ctypes.c_void_p, *, output_margin: bool) -> FloatArray:
        config = {
            "type": int(output_margin),
            "training": False,
            "iteration_begin": 0,
            "iteration_end": self._round_count,
            "strict_shape": True,
        }
        shape, dimension_count = ctypes.POINTER(ctypes.c_uint64)(), ctypes.c_uint64()
        output = ctypes.POINTER(ctypes.c_float)()
        _call_function(
            "XGBoosterPredictFromDMatrix",
            self._booster,
            matrix,
            json.dumps(config).encode(),
            *map(ctypes.byref, (shape, dimension_count, output)),
        )
        return np.ctypeslib.as_array(output, tuple(shape[: dimension_count.value])).astype(np.float64)


def _create_matrix(table: pd.DataFrame, categories: Sequence[tuple[Any, ...] | None]) -> ctypes.c_void_p:
    """Return a DMatrix of `table`. Categories are passed with their names, by which XGBoost recodes them."""
    table, name_arrays = table.copy(deep=False), {}
    for j, column_categories in enumerate(categories):
        if column_categories:
            column = pd.Categorical(_to_categorical(table.iloc[:, j], column_categories))
            name_arrays[j] = _build_name_arrays(column.categories)
            table.isetitem(j, np.where(column.codes < 0, np.nan, column.codes))
    columns = np.ascontiguousarray(table.to_numpy(np.float32, na_value=np.nan).T)
    interfaces = [
        [name_arrays[j], column] if j in name_arrays else column for j, column in enumerate(columns)
    ]
    matrix = ctypes.c_void_p()
    _call_function(
        "XGDMatrixCreateFromColumnar",
        json.dumps(interfaces, default=lambda array: array.__array_interface__).encode(),
        json.dumps({"missing": np.nan, "nthread": 1}).encode(),
        ctypes.byref(matrix),
    )
    return matrix


def _build_name_arrays(categories: pd.Index) -> np.ndarray | dict[str, np.ndarray]:
    """Return integer `categories` as an array, and others as the buffers of an Arrow string array."""
    if categories.dtype.kind in "iu":
        return np.ascontiguousarray(categories)
    names = [str(category).encode() for category in categories]
    return {
        "offsets": np.cumsum([0, *map(len, names)], dtype=np.int32),
        "values": np.frombuffer(b"".join(names), np.int8),
    }


@cache
def _get_package_directory() -> Path:
    spec = find_spec("xgboost")
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent


@cache
def _get_library_version() -> list[int]:
    """Return the major and minor version of the installed XGBoost."""
    return [int(part) for part in (_get_package_directory() / "VERSION").read_text().split(".")[:2]]


@cache
def _load_library() -> ctypes.CDLL:
    find_lib_path = runpy.run_path(str(_get_package_directory() / "libpath.py"))["find_lib_path"]
    library = ctypes.CDLL(find_lib_path()[0])
    library.XGBGetLastError.restype = ctypes.c_char_p
    return library


def _call_function(name: str, *arguments: Any) -> None:
    if getattr(_load_library(), name)(*arguments):
        raise ModelError(_load_library().XGBGetLastError().decode(errors="replace"))
