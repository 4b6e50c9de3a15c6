"""Calls a scikit-learn estimator on the user's rows, to verify the parsed model."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from shapward.models.base import Model
from shapward.models.callable_model import ClassIndicators, FunctionModel
from shapward.models.formats.sklearn.estimators import get_prediction_function
from shapward.models.native import NativePrediction, NativePredictor


def add_native_predictor(model: Model, estimator: Any, first_step: Any) -> Model:
    """Return `model` with a predictor that calls `estimator`, whose input goes to `first_step`."""
    fitted_columns = getattr(first_step, "feature_names_in_", None)
    if isinstance(model, FunctionModel) and not model.features:
        return replace(model, native_predictor=None)

    def predict(table: pd.DataFrame) -> NativePrediction:
        table = table.set_axis(model.features, axis="columns")
        if isinstance(model, FunctionModel):
            table = model.restore_fitted_types(table)
        function = get_prediction_function(estimator)
        if model.classes and function == getattr(estimator, "predict", None):
            function = ClassIndicators(function, model.classes)
        output = function(
            table.to_numpy() if fitted_columns is None else table.reindex(columns=fitted_columns)
        )
        # Decision scores have the identity link, so every output is a response.
        return NativePrediction(response=np.asarray(output))

    return replace(model, native_predictor=NativePredictor("scikit-learn", predict))
