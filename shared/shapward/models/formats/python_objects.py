"""Reads a function, a bound method, or an object with `predict_proba` or `predict`, as a black box."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from shapward.models.base import Model
from shapward.models.callable_model import convert_labels_to_indicators, read_function
from shapward.models.formats.libraries import is_from_library
from shapward.models.formats.statsmodels import read_statsmodels
from shapward.models.formats.stored_names import get_stored_names


def read_python_object(source: Any, read_booster: Callable[[Any], Model]) -> Model:
    function = getattr(source, "predict_proba", getattr(source, "predict", source))
    owner = getattr(source, "__self__", source)
    is_predict_method = function == getattr(owner, "predict", None)
    if is_predict_method and is_from_library("statsmodels", owner) and hasattr(owner, "model"):
        return read_statsmodels(owner)
    model = read_function(function, features=get_stored_names(owner))
    if is_from_library("sklearn", owner):
        from shapward.models.formats.sklearn.pipelines import add_encoder_categories

        model = add_encoder_categories(model, owner, read_booster)
    if is_predict_method and getattr(owner, "classes_", None) is not None:
        from shapward.models.formats.sklearn.metadata import get_class_labels

        return convert_labels_to_indicators(replace(model, classes=get_class_labels(owner)))
    return model
