"""The estimator that replaces XGBoost and LightGBM in a skops file."""

import math
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils import ClassifierTags, RegressorTags
from sklearn.utils.metaestimators import available_if

from shapward.array_types import FloatArray
from shapward.errors import ModelError
from shapward.models.base import Model
from shapward.models.formats import ubjson
from shapward.models.formats.lightgbm import read_lightgbm
from shapward.models.formats.xgboost import parse_xgboost_document
from shapward.models.formats.xgboost_library import create_file_predictor
from shapward.models.native import NativePredictor
from shapward.models.pipeline_model import encode_step_output


class ParsedBooster(BaseEstimator):
    """Implements the prediction methods that pipelines, calibrations, votes and stacks call.

    `has_decision_function` is None if the file does not record whether the original had that method.
    `library_predictor` takes encoded rows and supplies the probabilities with the library's own rounding,
    because an isotonic calibration can have a step between adjacent float32 values.
    """

    def __init__(
        self,
        model: Model,
        *,
        sparse_as_missing: bool,
        has_decision_function: bool | None,
        library_predictor: NativePredictor | None = None,
    ) -> None:
        self.model = model
        self.library_predictor = library_predictor
        self.sparse_as_missing = sparse_as_missing
        self.has_decision_function = has_decision_function
        self.n_features_in_ = len(model.features)
        if model.classes:
            self.classes_ = np.array(model.classes)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        if self.model.classes:
            return replace(tags, estimator_type="classifier", classifier_tags=ClassifierTags())
        return replace(tags, estimator_type="regressor", regressor_tags=RegressorTags())

    def fit(self, *_: Any) -> None:
        """Raise `ModelError`. scikit-learn accepts only objects with this method as fitted estimators."""
        raise ModelError("A booster that was read from a file cannot be refitted.")

    def predict(self, table: Any) -> Any:
        if self.model.classes:
            return self.classes_[self.predict_proba(table).argmax(axis=1)]
        return _squeeze_single_output(self.model.compute_response(self._predict_margin(table)))

    @available_if(lambda self: self.model.classes)
    def predict_proba(self, table: Any) -> FloatArray:
        rows = self._encode_rows(table)
        prediction = self.library_predictor and self.library_predictor.predict(pd.DataFrame(rows, copy=False))
        if prediction and prediction.response is not None:
            response = np.asarray(prediction.response)
        else:
            response = self.model.compute_response(self.model.predict_margin(rows))
        return np.hstack([1 - response, response]) if self.model.n_outputs == 1 else response

    @available_if(lambda self: self.model.classes and self.has_decision_function is not False)
    def decision_function(self, table: Any) -> FloatArray:
        return _squeeze_single_output(self._predict_margin(table))

    def _predict_margin(self, table: Any) -> FloatArray:
        return self.model.predict_margin(self._encode_rows(table))

    def _encode_rows(self, table: Any) -> FloatArray:
        return encode_step_output(self.model, table, sparse_as_missing=self.sparse_as_missing)


def _squeeze_single_output(output: FloatArray) -> FloatArray:
    return output[:, 0] if output.shape[1] == 1 else output


def build_xgboost_estimator(snapshot: bytes, missing: Any, is_classifier: bool) -> ParsedBooster:
    """Parse `snapshot`, the UBJSON state of a `Booster`. XGBoost's classes are always 0, 1, ..."""
    document = ubjson.decode_document(bytes(snapshot))["Model"]
    model = parse_xgboost_document(document)
    sentinel = float(missing) if isinstance(missing, Real) and not math.isnan(missing) else None
    settings = model.booster_settings
    model = replace(
        model,
        booster_settings=settings and replace(settings, unrecorded=settings.unrecorded - {"sentinel"}),
        classes=tuple(range(max(model.n_outputs, 2))) if is_classifier else None,
        input_schema=replace(model.input_schema, missing_sentinel=sentinel),
    )
    predictor = create_file_predictor(document, replace(model, categories={})) if is_classifier else None
    return ParsedBooster(
        model, sparse_as_missing=True, has_decision_function=False, library_predictor=predictor
    )


def build_lightgbm_estimator(text: str, classes: Any, has_decision_function: bool | None) -> ParsedBooster:
    """Parse `text`, a LightGBM text model. `classes` is None for a regressor."""
    model = replace(read_lightgbm(text), classes=None if classes is None else tuple(classes.tolist()))
    return ParsedBooster(model, sparse_as_missing=False, has_decision_function=has_decision_function)
