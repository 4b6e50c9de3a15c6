"""Reads and serializes in-memory model objects."""

import json
from dataclasses import replace
from typing import Any

import numpy as np

from shapward.errors import ModelError
from shapward.models.base import Model
from shapward.models.formats import lightgbm_library, xgboost_library
from shapward.models.formats.catboost.library import serialize_native_model
from shapward.models.formats.detection import parse_model_bytes
from shapward.models.formats.libraries import is_from_library
from shapward.models.formats.lightgbm import add_class_labels
from shapward.models.formats.python_objects import read_python_object


def _serialize_native_model(source: Any) -> tuple[bytes, float | None] | None:
    """Return the bytes and the missing sentinel of a booster or ONNX model, or None for another `source`."""
    if is_from_library("onnx", source) and hasattr(source, "graph"):
        return source.SerializeToString(), None
    if is_from_library("catboost", source):
        return serialize_native_model(source, "cbm"), None
    if type(source).__name__ == "CVBooster":
        raise ModelError(
            "A CVBooster holds one model for each fold. Pass one of them, such as cvbooster.boosters[0], or "
            "a function that averages their predictions."
        )
    is_xgboost = is_from_library("xgboost", source)
    if not is_xgboost and not is_from_library("lightgbm", source):
        return None
    try:
        if not is_xgboost:
            model_text = getattr(source, "booster_", source).model_to_string()
            return add_class_labels(
                model_text, np.asarray(getattr(source, "classes_", ())).tolist()
            ).encode(), None
        content = bytes((source.get_booster() if hasattr(source, "get_booster") else source).save_raw("ubj"))
    except (AttributeError, ValueError):
        raise ModelError(f"This {type(source).__name__} is not a fitted model. Train it first.") from None
    missing_sentinel = getattr(source, "missing", None)
    return content, None if missing_sentinel is None or np.isnan(missing_sentinel) else float(
        missing_sentinel
    )


def serialize_model(source: Any) -> tuple[bytes, float | None]:
    """Serialize `source` to a format without executable code. Return the bytes and the missing sentinel."""
    if native_export := _serialize_native_model(source):
        if _is_xgboost_wrapper(source) and native_export[1] is None:
            # Record that the sentinel is NaN, where XGBoost 1.7 did, so that the upload is not asked for it.
            booster = source.get_booster().copy()
            booster.set_attr(scikit_learn=json.dumps({"missing": None}))
            return bytes(booster.save_raw("ubj")), None
        return native_export
    if not is_from_library("sklearn", source):
        raise ModelError(
            f"A model of type {type(source).__name__} cannot be uploaded, because the service does not "
            "execute user code. Export the model to ONNX, or explain it in this process."
        )
    from shapward.models.formats.sklearn.estimators import unwrap_estimator
    from shapward.models.formats.sklearn.pipelines import flatten_steps
    from shapward.models.formats.sklearn.skops import write_skops

    *steps, final_step = flatten_steps(unwrap_estimator(source))
    if steps or final_step is source:
        return write_skops(unwrap_estimator(source)), None
    return serialize_model(final_step)


def _is_xgboost_wrapper(source: Any) -> bool:
    return is_from_library("xgboost", source) and hasattr(source, "get_booster")


def _attach_library(model: Model, source: Any, content: bytes) -> Model:
    """Return `model`, parsed from `content`, with the booster `source` as its native predictor."""
    if is_from_library("lightgbm", source):
        is_averaged = b"\naverage_output" in content
        return replace(
            model, native_predictor=lightgbm_library.create_live_predictor(source, is_averaged=is_averaged)
        )
    if not is_from_library("xgboost", source):
        return model
    settings = model.booster_settings
    if settings and _is_xgboost_wrapper(source):
        settings = replace(settings, unrecorded=settings.unrecorded - {"sentinel"})
    return replace(
        model,
        native_predictor=xgboost_library.create_live_predictor(source, model),
        booster_settings=settings,
    )


def load_fitted_model(source: Any) -> Model:
    if native_export := _serialize_native_model(source):
        model = _attach_library(parse_model_bytes(native_export[0]), source, native_export[0])
        # A multi-label XGBoost classifier has two `classes_`, whatever its number of outputs.
        labels = tuple(np.asarray(getattr(source, "classes_", ())).tolist())
        classes = labels if len(labels) == max(model.n_outputs, 2) else model.classes
        return replace(
            model,
            classes=classes,
            input_schema=replace(model.input_schema, missing_sentinel=native_export[1]),
        )
    if is_from_library("sklearn", source):
        from shapward.models.formats.sklearn.reader import read_sklearn

        return read_sklearn(source, load_fitted_model)
    if isinstance(source, type) or not (callable(source) or hasattr(source, "predict")):
        raise ModelError(
            f"source of type {type(source).__name__} is not a model. Pass a path, a fitted XGBoost, "
            "LightGBM, CatBoost or "
            "scikit-learn model, or a function from a DataFrame to predictions."
        )
    return read_python_object(source, load_fitted_model)
